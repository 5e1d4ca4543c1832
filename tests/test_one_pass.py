"""With photos of mixed shapes, each rank's step is one pass, and the model is the same on two ranks and resumed."""

import pytest
from lightning.pytorch import Callback

from tests import hooks
from tests.in_process import SGD
from tests.running import disagreement, metrics


class OnePass(Callback):
    def on_train_batch_start(self, trainer, module, step, index):
        (images,) = step.micro_batches
        assert images.is_prior.tolist() == [False, True]


def test_a_step_is_one_pass_at_batch_1_and_a_resume_is_exact(fit, tiny_base):
    settings = {**SGD, **hooks.callback(OnePass), "data.global_batch_size": 1, "trainer.max_steps": 9}
    whole = fit(settings).run
    run = fit({**settings, "trainer.max_steps": 4}).run
    assert "resuming from step 4" in fit({**settings, "output_dir": run}).stderr
    assert disagreement(whole, run, tiny_base()) == 0
    assert metrics(run) == metrics(whole)


def test_two_ranks_take_a_pair_each_and_train_one_ranks_model(fit, tiny_base):
    settings = {**SGD, "data.global_batch_size": 2, "trainer.max_steps": 7}
    alone = fit(settings).run
    together = fit({**settings, **hooks.callback(OnePass)}, ranks=2).run
    assert disagreement(alone, together, tiny_base()) < 1e-4
    losses = [[row["train/loss"] for row in metrics(run)] for run in (alone, together)]
    assert losses[1] == pytest.approx(losses[0], rel=1e-4)
