"""One config gives one model on any number of ranks, under every strategy. Ranks are real processes."""

import json

import pytest
import torch
from PIL import Image, ImageChops

from tests import hooks
from tests.running import disagreement, metrics, report, weights

HARD = {
    "model.train_text_encoder": True,
    "model.lr_schedule": "linear",
    "model.ema_decay": 0.9,
    "data.global_batch_size": 4,
    "samples.prompts": ["a sks thing"],
    "samples.steps": 2,
}
SGD = {**HARD, "model.optimizer": "sgd", "model.learning_rate": 0.1}
# Settings, family, and the tolerance on the change in the weights.
RECIPES = {
    "sgd": ({**SGD, "model.max_grad_norm": None}, "sd1", 1e-4),
    "sgd-clipped": ({**SGD, "model.max_grad_norm": 0.1}, "sdxl", 1e-4),
    "adamw": (HARD, "sd1", 1e-2),
    "lora": ({**SGD, "model.lora_rank": 2, "model.max_grad_norm": 0.01}, "sdxl", 1e-4),
    "dora": ({**SGD, "model.lora_rank": 2, "model.lora_dora": True, "model.gradient_checkpointing": True}, "sd1", 1e-4),
    "classic": ({**SGD, "data.global_batch_size": 1}, "sd1", 1e-4),
    "bf16": ({**SGD, "trainer.precision": "bf16-mixed"}, "sd1", 0.1),
    "bf16-lora": ({**SGD, "trainer.precision": "bf16-mixed", "model.lora_rank": 2}, "sd1", 0.1),
}


@pytest.fixture(scope="module")
def recipe(fit, tiny_base):
    """A recipe's settings, and a check that a run equals one process's."""
    alone = {}

    def find(name):
        settings, family, tolerance = RECIPES[name]
        settings = {**settings, "model.base": tiny_base(family)}
        if name not in alone:
            alone[name] = fit(settings).run

        def check(run):
            assert disagreement(alone[name], run, tiny_base(family)) < tolerance
            assert [row["step"] for row in metrics(run)] == [1, 2, 3, 4]
            for column in ("train/loss", "train/grad_norm"):
                expected = [row[column] for row in metrics(alone[name])]
                assert [row[column] for row in metrics(run)] == pytest.approx(expected, rel=tolerance)
            ours, theirs, last = weights(run / "model-ema"), weights(alone[name] / "model-ema"), weights(run / "model")
            gaps = [torch.cat([(ours[key] - other[key]).flatten() for key in ours]).norm() for other in (theirs, last)]
            assert gaps[0] < 100 * min(tolerance, 0.01) * gaps[1]
            grids = [Image.open(folder / "samples" / "before-after.png") for folder in (run, alone[name])]
            assert tolerance > 1e-2 or max(high for _, high in ImageChops.difference(*grids).getextrema()) <= 3

        return settings, check

    return find


@pytest.mark.parametrize(
    ("name", "strategy", "ranks", "nodes"),
    [
        ("sgd", "ddp", 1, 1),
        ("sgd", "ddp", 2, 1),
        ("sgd", "fsdp", 1, 1),
        ("sgd", "fsdp", 2, 1),
        ("sgd", "fsdp_hybrid", 4, 2),
        ("sgd", "deepspeed_stage_1", 3, 1),
        ("sgd", "deepspeed_stage_2", 1, 1),
        ("sgd", "deepspeed_stage_2", 2, 1),
        ("sgd", "deepspeed_stage_3", 2, 1),
        ("sgd-clipped", "ddp", 3, 1),
        ("sgd-clipped", "fsdp", 3, 1),
        ("sgd-clipped", "deepspeed_stage_2_offload", 2, 1),
        ("sgd-clipped", "deepspeed_stage_3", 3, 1),
        ("adamw", "fsdp_offload", 2, 1),
        ("adamw", "deepspeed_stage_1_offload", 2, 1),
        ("adamw", "deepspeed_stage_3_offload", 2, 1),
        ("lora", "ddp", 2, 2),
        ("lora", "fsdp", 3, 1),
        ("lora", "deepspeed_stage_2", 2, 1),
        ("dora", "fsdp", 2, 1),
        ("dora", "deepspeed_stage_3", 2, 1),
        ("classic", "ddp", 2, 1),
        ("bf16", "deepspeed_stage_2", 2, 1),
        ("bf16-lora", "fsdp", 2, 1),
        ("bf16-lora", "deepspeed_stage_3", 2, 1),
    ],
)
@pytest.mark.slow(
    "sgd-*_2-1-1",
    "*_1_offload-*",
    "dora-deepspeed*",
    "bf16-lora-deepspeed*",
    "sgd-ddp-*",
    "sgd-fsdp-[12]-1",
    "sgd-*_3-2-1",
    "sgd-*_2-2-1",
    "lora-deepspeed*",
)
def test_ranks_give_the_model_of_one_process(fit, recipe, name, strategy, ranks, nodes):
    settings, check = recipe(name)
    result = fit({**settings, "trainer.strategy": strategy}, ranks=ranks, nodes=nodes)
    check(result.run)
    figures = report(result.run)
    assert (figures["world_size"], figures["strategy"]) == (ranks, strategy)
    assert ranks == 1 or strategy != "ddp" or 0 < figures["communication_share"] <= 1
    assert result.stdout == "" or (torch.__version__ < "2.13" and result.stdout.startswith("[Gloo]"))


@pytest.mark.parametrize(
    "legs",
    [
        [("ddp", 2), ("fsdp", 3), ("deepspeed_stage_2", 2), ("auto", 1)],
        [("auto", 1), ("deepspeed_stage_3", 3), ("ddp", 3), ("fsdp", 2)],
    ],
    ids=lambda legs: "-".join(f"{strategy}x{ranks}" for strategy, ranks in legs),
)
@pytest.mark.slow("autox1-*")
def test_a_run_goes_on_under_other_strategies_and_world_sizes(fit, recipe, tmp_path, legs):
    settings, check = recipe("adamw")
    for step, (strategy, ranks) in enumerate(legs, start=1):
        stop = hooks.callback(hooks.SignalAt, step=step, rank=ranks - 1) if step < 4 else {}
        fit({**settings, **stop, "output_dir": tmp_path, "trainer.strategy": strategy}, 75 if stop else 0, ranks=ranks)
        assert json.loads((tmp_path / f"checkpoints/step-{step:08d}/manifest.json").read_text())["step"] == step
    check(tmp_path)


def test_a_run_goes_on_with_more_ranks_than_images(fit, recipe):
    settings, check = recipe("classic")
    run = fit({**settings, **hooks.callback(hooks.SignalAt, step=2)}, status=75).run
    check(fit({**settings, "output_dir": run}, ranks=3).run)
