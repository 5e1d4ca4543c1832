"""A scheduler by class path gives the rates that it gives in a plain torch loop, also after a resume."""

import pytest
import torch
from torch.optim import lr_scheduler

from lit_dreambooth.errors import Stopped, UserError
from tests import hooks
from tests.in_process import train_run
from tests.running import metrics

RATE = 0.05
STEPS = 7
SETTINGS = {"model.optimizer": "sgd", "model.learning_rate": RATE, "model.lora_rank": 2, "trainer.max_steps": STEPS}
TORCH = "torch.optim.lr_scheduler"


def halving(step):
    return 0.5**step


def sequence(optimizer):
    first = lr_scheduler.LinearLR(optimizer, total_iters=2)
    return lr_scheduler.SequentialLR(optimizer, [first, lr_scheduler.ExponentialLR(optimizer, 0.5)], [3])


NESTED = [
    {"class_path": f"{TORCH}.LinearLR", "init_args": {"total_iters": 2}},
    {"class_path": f"{TORCH}.ExponentialLR", "init_args": {"gamma": 0.5}},
]
CASES = {
    "StepLR": ({"step_size": 2, "gamma": 0.5}, None),
    "CosineAnnealingWarmRestarts": ({"T_0": 3}, None),
    "OneCycleLR": ({"max_lr": 0.1, "total_steps": STEPS}, None),
    "LambdaLR": ({"lr_lambda": f"{__name__}.halving"}, lambda optimizer: lr_scheduler.LambdaLR(optimizer, halving)),
    "SequentialLR": ({"schedulers": NESTED, "milestones": [3]}, sequence),
}


def rates_over_a_resume(settings, folder):
    with pytest.raises(Stopped):
        train_run(settings, folder, callbacks=[hooks.SignalAt(4)])
    train_run(settings, folder)
    return [row["train/lr"] for row in metrics(folder)]


@pytest.mark.parametrize("name", CASES)
def test_the_rates_are_torchs(usual, tmp_path, name):
    arguments, make = CASES[name]
    optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)], lr=RATE)
    scheduler = make(optimizer) if make else getattr(lr_scheduler, name)(optimizer, **arguments)
    expected = []
    for _ in range(STEPS):
        expected.append(optimizer.param_groups[0]["lr"])
        optimizer.step()
        scheduler.step()
    settings = usual | SETTINGS | {"model.lr_schedule": f"{TORCH}.{name}", "model.lr_schedule_args": arguments}
    assert rates_over_a_resume(settings, tmp_path) == pytest.approx(expected)


def test_a_scheduler_starts_after_the_warm_up(usual, tmp_path):
    schedule = {"model.lr_schedule": lr_scheduler.ExponentialLR, "model.lr_schedule_args": {"gamma": 0.5}}
    rates = rates_over_a_resume(usual | SETTINGS | schedule | {"model.warmup_steps": 2}, tmp_path)
    assert rates == pytest.approx([RATE * share for share in (0.5, 1, 1, 0.5, 0.25, 0.125, 0.0625)])


def test_a_plateau_lowers_the_rate_after_each_epoch_of_no_gain(usual, tmp_path):
    arguments = {"factor": 0.5, "patience": 0, "threshold": 0.99}
    schedule = {"model.lr_schedule": f"{TORCH}.ReduceLROnPlateau", "model.lr_schedule_args": arguments}
    assert rates_over_a_resume(usual | SETTINGS | schedule, tmp_path) == pytest.approx([RATE] * 6 + [RATE / 2])


@pytest.mark.parametrize(
    ("name", "arguments", "message"),
    [
        (f"{TORCH}.Absent", {}, "cannot import"),
        (f"{TORCH}.StepLR", {}, "step_size.*model.lr_schedule_args"),
        (f"{TORCH}.OneCycleLR", {"max_lr": 0.1, "total_steps": 3}, "within the run's 7 steps"),
        (f"{TORCH}.ReduceLROnPlateau", {"monitor": "val/score"}, "validation.every"),
        ("cosine", {"T_max": 3}, "model.lr_schedule_args"),
        ("cosin", None, "cosine_with_restarts"),
    ],
)
def test_a_scheduler_that_cannot_work_is_refused(usual, tmp_path, name, arguments, message):
    with pytest.raises(UserError, match=message):
        train_run(usual | SETTINGS | {"model.lr_schedule": name, "model.lr_schedule_args": arguments}, tmp_path)
    assert not (tmp_path / "metrics.csv").exists()
