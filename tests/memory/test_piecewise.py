"""bf16 weights with stochastic rounding, and the optimizer's step inside the backward pass."""

import os
import signal
from functools import partial
from importlib.util import find_spec

import pytest
import torch
from lightning.pytorch import Callback
from safetensors.torch import load_file
from torch import nn

import twin
from lit_dreambooth.errors import UserError
from lit_dreambooth.optim import piecewise
from lit_dreambooth.optim.optimizers import OptimizerSpec
from lit_dreambooth.optim.rounding import TABLE_SIZE, StochasticRounding
from tests import hooks, reference
from tests.running import disagreement, metrics, weights
from tests.twins import ON_GPU, counted, needs_twin
from twin import counting

CPU = torch.device("cpu")
BF16 = {"model.weights_dtype": "bf16", "trainer.precision": "bf16-mixed"}
UNCLIPPED = {"model.max_grad_norm": None}
IN_BACKWARD = {**UNCLIPPED, "model.step_in_backward": True}
EIGHT_BIT = pytest.param("adamw8bit", marks=pytest.mark.skipif(not find_spec("bitsandbytes"), reason="needs the extra"))
OPTIMIZERS = ["adamw", "adafactor", "sgd", EIGHT_BIT]
SMALL_PIECE = 4_000


def small_pieces(start=lambda: None):
    start()
    piecewise.PIECE_SIZE = SMALL_PIECE


@pytest.fixture(autouse=True)
def in_small_pieces(monkeypatch):
    monkeypatch.setattr(piecewise, "PIECE_SIZE", SMALL_PIECE)


@pytest.mark.parametrize("value", [1 + 2**-9, -3 - 2**-10, 1.0])
def test_rounding_takes_a_neighbour_and_is_right_on_average(value):
    values = torch.full((TABLE_SIZE,), value)
    StochasticRounding(0, CPU).round_(values, step=3, piece=0)
    assert values.equal(values.bfloat16().float())
    assert values.unique().numel() == (1 if value == 1 else 2) and (values - value).abs().max() < abs(value) * 2**-7
    assert values.double().mean().item() == pytest.approx(value, abs=5e-5)


def test_rounding_follows_the_seed_the_step_and_the_piece_alone():
    def rounded(seed, step, piece):
        StochasticRounding(seed, CPU).round_(values := torch.full((TABLE_SIZE,), 1 + 2**-8), step, piece)
        return values

    assert rounded(0, 1, 2).equal(rounded(0, 1, 2))
    assert not any(rounded(0, 1, 2).equal(rounded(*other)) for other in [(1, 1, 2), (0, 2, 2), (0, 1, 3)])


def test_updates_that_bf16_cannot_hold_add_up_for_each_weight():
    """Rounding to the nearest would leave all weights at 1. Each ends within a random walk of the true sum."""
    weight = nn.Parameter(torch.ones(500, dtype=torch.bfloat16))
    optimizer = OptimizerSpec("sgd", None).build_for({"all.weight": weight}, {"all": 2**-11}, piecewise_seed=0)
    for optimizer.number in range(512):
        weight.grad = torch.ones_like(weight)
        optimizer.step()
    spread = 2**-8 * (512 * 1 / 8 * 7 / 8) ** 0.5
    assert weight.float().mean().item() == pytest.approx(0.75, abs=3 * spread)
    assert weight.float().std().item() < 2 * spread


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_a_step_of_bf16_weights_is_the_librarys_rounded(name):
    torch.manual_seed(0)
    narrow = {f"all.{n}": nn.Parameter(torch.randn(size, 128).bfloat16()) for n, size in enumerate([100, 3, 200, 64])}
    wide = {key: nn.Parameter(weight.detach().float()) for key, weight in narrow.items()}
    ours = OptimizerSpec(name, None).build_for(narrow, {"all": 0.1}, piecewise_seed=0)
    theirs = OptimizerSpec(name, None).build_for(wide, {"all": 0.1})
    for ours.number in range(3):
        for key, weight in narrow.items():
            weight.grad = torch.randn_like(weight)
            wide[key].data, wide[key].grad = weight.detach().float(), weight.grad.float()
        ours.step(), theirs.step()
        for key, weight in narrow.items():
            torch.testing.assert_close(weight.float(), wide[key], rtol=2**-7, atol=1e-6)
            torch.testing.assert_close(ours.state[weight], theirs.state[wide[key]])


class Gradients(Callback):
    """Notes the largest share of the weights that had a gradient at once."""

    most = 0.0

    def on_train_start(self, trainer, module):
        trained = list(module.network.trained().values())

        def look(_):
            held = sum(weight.numel() for weight in trained if weight.grad is not None)
            self.most = max(self.most, held / sum(weight.numel() for weight in trained))

        for weight in trained[::10]:
            weight.register_post_accumulate_grad_hook(look)


@pytest.mark.parametrize(("name", "more"), [("adamw", {}), ("adafactor", BF16), ("adamw", BF16)])
def test_a_step_in_the_backward_pass_gives_the_same_model_and_holds_few_gradients(fit_here, tiny_base, name, more):
    one_pass = {"data.buckets": False, "data.micro_batch_size": 6, "model.gradient_checkpointing": 0.5}
    settings = {**one_pass, **more, **UNCLIPPED, "model.optimizer": name, "model.warmup_steps": 3}
    settings |= {"model.train_text_encoder": True, "model.ema_decay": 0.5}
    after = fit_here(settings)
    inside = fit_here({**settings, **IN_BACKWARD, "trainer.callbacks": [seen := Gradients()]})
    assert disagreement(after, inside, tiny_base()) == 0
    torch.testing.assert_close(*(weights(run / "model-ema") for run in (after, inside)), atol=0, rtol=0)
    norms = [[row["train/grad_norm"] for row in metrics(run)] for run in (after, inside)]
    assert norms[1] == pytest.approx(norms[0], rel=1e-4)
    assert 0 < seen.most < 0.3


def test_earlier_passes_of_a_step_are_added_in(fit_here, tiny_base):
    assert disagreement(fit_here(UNCLIPPED), fit_here(IN_BACKWARD), tiny_base()) == 0


class KillAt(Callback):
    def on_train_batch_start(self, trainer, *_):
        if trainer.global_step == 3:
            os.kill(os.getpid(), signal.SIGKILL)


@pytest.mark.parametrize("on_twin", [False, pytest.param(True, marks=needs_twin)], ids=["cpu", "twin"])
@pytest.mark.slow("twin")
def test_a_killed_run_ends_with_the_same_bits_and_diffusers_loads_it(fit, tmp_path, on_twin):
    settings = {**BF16, "model.optimizer": "adafactor", "model.ema_decay": 0.5, "checkpoint_every": 1}
    settings |= {"data.cache_dir": tmp_path / "cache", **(ON_GPU if on_twin else {})}
    before = partial(small_pieces, twin.start) if on_twin else small_pieces
    whole = fit(settings, before=before).run
    fit({**settings, **hooks.callback(KillAt), "output_dir": tmp_path / "run"}, status=-9, before=before)
    assert "resuming from step" in fit({**settings, "output_dir": tmp_path / "run"}, before=before).stderr
    for folder in ("model", "model-ema"):
        torch.testing.assert_close(weights(tmp_path / "run" / folder), weights(whole / folder), atol=0, rtol=0)
    saved = load_file(whole / "checkpoints/step-00000004/weights.safetensors")
    assert {value.dtype for value in saved.values()} == {torch.bfloat16}
    assert reference.load(whole / "model").unet.conv_in.weight.equal(saved["unet.conv_in.weight"].float())


class RanksAgree(Callback):
    def on_train_end(self, trainer, module):
        bits = sum(int(one.detach().view(torch.int16).long().sum()) for one in module.network.trained().values())
        assert len(set(trainer.strategy.ranks.share(bits))) == 1


@pytest.mark.parametrize("family", ["sd1", "flux"])
def test_ranks_keep_the_same_bits_and_follow_fp32_weights(fit, fit_here, tiny_base, family):
    settings = {"model.base": tiny_base(family), "model.optimizer": "sgd", "model.learning_rate": 0.3}
    narrow = fit({**settings, **BF16, **hooks.callback(RanksAgree)}, ranks=2, before=small_pieces).run
    losses = [[row["train/loss"] for row in metrics(run)] for run in (narrow, fit_here(settings))]
    assert losses[0] == pytest.approx(losses[1], rel=0.02)


@needs_twin
@pytest.mark.parametrize("name", OPTIMIZERS)
@pytest.mark.slow("adamw", "sgd")
def test_on_the_twin_it_never_waits(fit, fit_here, tmp_path, name):
    settings = {**BF16, **IN_BACKWARD, "model.optimizer": name}
    on_twin = fit({**settings, **ON_GPU, **counted(tmp_path)}, before=partial(small_pieces, twin.start)).run
    losses = [[row["train/loss"] for row in metrics(run)] for run in (on_twin, fit_here(settings))]
    assert losses[0] == pytest.approx(losses[1], rel=0.02)
    assert not counting.read(tmp_path, 0)[3].waits


@needs_twin
def test_cuda_graphs_replay_with_bf16_weights(fit, tiny_base):
    settings = {**BF16, **ON_GPU, "data.buckets": False, "data.micro_batch_size": 6, "trainer.max_steps": 6}
    eager, replayed = (fit({**settings, "model.cuda_graphs": on}, before=twin.start) for on in (False, True))
    assert "CUDA graphs are on" in replayed.stderr
    assert disagreement(eager.run, replayed.run, tiny_base()) == 0


@pytest.mark.parametrize(
    ("settings", "fix"),
    [
        ({"model.weights_dtype": "bf16"}, "needs trainer.precision: bf16-mixed"),
        ({**BF16, "model.lora_rank": 2}, "is for training all weights"),
        ({**BF16, "model.optimizer": "prodigy"}, "Set model.optimizer to adamw"),
        ({**BF16, "trainer.strategy": "fsdp"}, "does not work under fsdp"),
        ({**BF16, "trainer.devices": 2, "sync": "local"}, "needs sync: exact"),
        ({"model.step_in_backward": True}, "Set model.max_grad_norm to null"),
        ({**IN_BACKWARD, "trainer.devices": 2}, "Use one device"),
    ],
)
def test_what_it_rules_out_is_refused_with_the_fix(fit_here, settings, fix):
    with pytest.raises(UserError, match=fix):
        fit_here(settings)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["adamw", "adafactor"])
def test_on_a_gpu_bf16_weights_follow_fp32_ones(fit, name):
    settings = {**ON_GPU, **UNCLIPPED, "trainer.devices": 1, "model.optimizer": name}
    runs = [fit({**settings, **more}, before=small_pieces).run for more in ({}, {**BF16, **IN_BACKWARD})]
    losses = [[row["train/loss"] for row in metrics(run)] for run in runs]
    assert losses[1] == pytest.approx(losses[0], rel=0.03)
