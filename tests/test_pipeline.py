"""`trainer.strategy: pipeline` gives one process's model, splits its memory, and sends only activations."""

import math

import pytest
import torch
from diffusers import FluxPipeline, FluxTransformer2DModel
from PIL import Image, ImageChops

import true_size
import twin
from lit_dreambooth import DreamBooth
from lit_dreambooth.parallel import stages
from lit_dreambooth.weights.opening import open_family
from tests import hooks
from tests.running import disagreement, metrics, report, weights
from tests.test_sync import Witness
from tests.twins import ON_GPU, needs_twin

SGD = {"model.optimizer": "sgd", "model.learning_rate": 0.3, "model.max_grad_norm": 0.1}
RECIPES = {
    "full": (SGD, 1e-4),
    "lora": ({**SGD, "model.lora_rank": 2, "model.max_grad_norm": 0.01, "model.gradient_checkpointing": True}, 1e-4),
    "adamw": ({"model.ema_decay": 0.9}, 1e-2),
}
SHOWN = {"samples.prompts": ["a sks thing"], "samples.steps": 2, "samples.images_per_prompt": 3}
PIPELINE = {"trainer.strategy": "pipeline"}


def of_stages(count):
    kind = "lit_dreambooth.parallel.pipeline.Pipeline"
    return {"trainer.strategy": {"class_path": kind, "init_args": {"stages": count}}}


@pytest.fixture(scope="module")
def deep_flux(tiny_base, tmp_path_factory):
    pipeline = FluxPipeline.from_pretrained(tiny_base("flux"))
    torch.manual_seed(0)
    pipeline.transformer = FluxTransformer2DModel.from_config(
        pipeline.transformer.config, num_layers=3, num_single_layers=8
    )
    pipeline.save_pretrained(folder := tmp_path_factory.mktemp("deep"))
    return folder


@pytest.fixture(scope="module")
def recipe(fit_here, deep_flux):
    """Gives a recipe's settings, and a check that a run equals one process's."""
    alone = {}

    def find(name, base=deep_flux):
        settings, tolerance = RECIPES[name]
        settings = {**settings, **SHOWN, "model.base": base}
        if (name, base) not in alone:
            alone[name, base] = fit_here(settings)

        def check(run):
            theirs = alone[name, base]
            assert disagreement(theirs, run, base) < tolerance
            for column in ("train/loss", "train/grad_norm"):
                expected = [row[column] for row in metrics(theirs)]
                assert [row[column] for row in metrics(run)] == pytest.approx(expected, rel=tolerance)
            grids = [Image.open(folder / "samples/before-after.png") for folder in (run, theirs)]
            assert max(high for _, high in ImageChops.difference(*grids).getextrema()) <= 3
            if "model.ema_decay" in settings:
                torch.testing.assert_close(*(weights(one / "model-ema") for one in (run, theirs)), atol=1e-5, rtol=0)

        return settings, check

    return find


@pytest.mark.parametrize(
    ("name", "ranks", "count"),
    [
        ("full", 3, 3),
        ("lora", 2, 2),
        ("lora", 3, 3),
        ("full", 4, 2),
        ("lora", 1, 1),
    ],
)
@pytest.mark.slow("lora-3-3", "lora-1-1", "full-3-3")
def test_stages_give_the_model_of_one_process(fit, recipe, name, ranks, count):
    settings, check = recipe(name)
    run = fit({**settings, **(PIPELINE if ranks == count else of_stages(count))}, ranks=ranks).run
    check(run)
    assert report(run)["strategy"] == "pipeline"


def test_sd3_on_two_nodes(fit, recipe, tiny_base):
    settings, check = recipe("full", tiny_base("sd3"))
    check(fit({**settings, **PIPELINE}, ranks=2, nodes=2).run)


def test_a_run_goes_on_under_any_other_strategy(fit, recipe, tmp_path):
    settings, check = recipe("adamw")
    for step, (strategy, ranks) in enumerate([("pipeline", 2), ("fsdp", 2), ("pipeline", 3), ("auto", 1)], start=1):
        stop = hooks.callback(hooks.SignalAt, step=step, rank=ranks - 1) if step < 4 else {}
        fit({**settings, **stop, "output_dir": tmp_path, "trainer.strategy": strategy}, 75 if stop else 0, ranks=ranks)
    check(tmp_path)


def test_scores_a_sample_base_and_a_frozen_lora_equal_those_of_one_process(
    fit, fit_here, deep_flux, validating, mixed_photos
):
    settings = {**SGD, "model.base": deep_flux, "model.lora_rank": 2, "trainer.max_steps": 2}
    adapter = fit_here(settings) / "model/pytorch_lora_weights.safetensors"
    settings |= {**validating, "validation.every": 2, "validation.data": mixed_photos, "validation.loss_draws": 3}
    settings |= {"model.frozen_lora": [str(adapter)], "samples.base": deep_flux, "samples.steps": 2}
    runs = [fit(settings).run, fit({**settings, **PIPELINE}, ranks=2).run]
    assert disagreement(*runs, deep_flux) < 1e-4
    alone, staged = (metrics(run)[-1] for run in runs)
    for name in ("val/loss", "val/score"):
        assert staged[name] == pytest.approx(alone[name], rel=0.01)


class Holdings(Witness):
    def on_train_end(self, trainer, module):
        state = [value for one in trainer.optimizers[0].state.values() for value in one.values() if value.ndim]
        held = sum(tensor.nbytes for tensor in (*module.network.parameters(), *state))
        torch.save((self.bytes, held), f"{trainer.default_root_dir}/rank{trainer.global_rank}.pt")


def test_a_stage_holds_its_share_and_sends_only_activations(fit, deep_flux):
    settings = {"model.base": deep_flux, "data.buckets": False, "trainer.max_steps": 7, "checkpoint_every": None}
    run = fit({**settings, **PIPELINE, **hooks.callback(Holdings)}, ranks=3).run
    sent, held = zip(*(torch.load(run / f"rank{rank}.pt") for rank in range(3)), strict=True)
    model = FluxTransformer2DModel.from_pretrained(deep_flux / "transformer")
    assert sum(held) == 12 * model.num_parameters()
    assert held == pytest.approx([sum(held) / 3] * 3, rel=0.25)
    family = open_family(str(deep_flux), None, None, None)
    tokens = (32 // family.downscale // 2) ** 2 + family.embedding_shapes(77)["states"][0]
    crossing = 4 * model.inner_dim * (tokens + 1)  # The timestep's embedding travels with the tokens.
    images = 4 * 2 * report(run)["global_batch_size"]
    assert sent == pytest.approx([images * crossing * neighbours for neighbours in (1, 2, 1)], rel=0.03, abs=30_000)


@pytest.mark.parametrize("count", [2, 4, 8])
def test_at_true_size_fluxs_stages_are_even_and_an_image_crosses_as_28_mb(tmp_path, count):
    units = stages.units_of(open_family(str(true_size.write("flux", tmp_path)), None, None, None))
    cut = stages.balance(units, count)
    assert [unit for some in cut for unit in some] == units
    # A double block has 2.4 times a single one's weights for the same arithmetic, so the two cannot both be even.
    for figure, most in (("weights", 1.2), ("flops", 1.3)):
        sums = [sum(getattr(unit, figure) for unit in some) for some in cut]
        assert max(sums) < most * sum(sums) / count, figure
    assert {round(2 * some[-1].output_values / 1e6) for some in cut[:-1]} == {28}


@needs_twin
@pytest.mark.parametrize(
    "more",
    [
        {"trainer.precision": "bf16-mixed"},
        {"trainer.precision": "16-mixed", "model.lora_rank": 2},
    ],
)
@pytest.mark.slow("more1")
def test_on_the_twin_it_follows_one_card(fit, deep_flux, tmp_path, more):
    settings = {**SGD, **SHOWN, **ON_GPU, **more, "model.base": deep_flux, "data.cache_dir": tmp_path}
    runs = [fit(settings, before=twin.start).run, fit({**settings, **PIPELINE}, ranks=2, before=twin.start).run]
    alone, staged = ([row["train/loss"] for row in metrics(run)] for run in runs)
    assert all(map(math.isfinite, staged)) and staged == pytest.approx(alone, rel=0.03)


class Twice(DreamBooth):
    def losses(self, images):
        return (super().losses(images) + super().losses(images)) / 2


@pytest.mark.parametrize(
    ("family", "more", "said"),
    [
        ("sd1", {}, "skip connections"),
        ("flux", {"model.train_text_encoder": True}, "cuts only the denoiser"),
        ("flux", {"model.lora_rank": 2, "model.quantize": "int8"}, "Set model.quantize to null"),
        ("flux", of_stages(3), "to one of 1, 2"),
        ("flux", {"data.global_batch_size": 1, "data.class_prompt": None}, "too few for 2 devices"),
        ("flux", {"model": f"{__name__}.Twice"}, "calls it again"),
    ],
)
def test_what_cannot_be_cut_is_refused(fit, tiny_base, family, more, said):
    assert said in fit({**PIPELINE, "model.base": tiny_base(family), **more}, ranks=2, status=2).stderr
