"""The package's GPU path on the twin: every shipped config, and the commands that use a device."""

import json
import math
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml
from lightning.pytorch import Callback
from PIL import Image
from torch import nn

import twin
from tests import hooks
from tests.language_flows import pipelines
from tests.running import ROOT, disagreement, flags, free_port, metrics
from tests.twins import ON_GPU, STEADY_STEP, counted, needs_twin, waits_by_file
from twin import counting

pytestmark = needs_twin

CONFIGS = {file.stem: yaml.safe_load(file.read_text()) for file in sorted(ROOT.glob("configs/*.yaml"))}
RECIPES = [name for name, config in CONFIGS.items() if "base" in config.get("model", {})]
STRATEGIES = [name for name, config in CONFIGS.items() if "trainer" in config and "model" not in config]
SGD = {"model.optimizer": "sgd", "model.learning_rate": 0.1}
FP32 = {**ON_GPU, "trainer.precision": "32-true"}


def test_no_shipped_config_is_left_out():
    assert set(CONFIGS) - {*RECIPES, *STRATEGIES} == {"fast", "style", "sweep", "validation"}


FAMILIES = {"demo:": "sd1", "diffusion-v1": "sd1", "diffusion-2": "sd2", "-xl-": "sdxl", "diffusion-3": "sd3"}
FAMILIES |= {"Kontext": "flux-kontext", "Edit-2511": "qwen-image-edit-2511", "Chroma": "chroma", "Anima": "anima"}
FAMILIES |= {"FLUX.1": "flux", "FLUX.2-klein": "flux2-klein", "FLUX.2-dev": "flux2-dev", "flux-3": "flux3-klein"}
FAMILIES |= {"Z-Image-Turbo": "z-image-distilled", "Z-Image": "z-image", "Krea-2": "krea2"}
FAMILIES |= {"Qwen-Image-2.1": "qwen-image-21", "Qwen-Image": "qwen-image"}


def family_of(recipe):
    """Returns the family of the small model that stands in for the recipe's base."""
    base = CONFIGS[recipe]["model"]["base"]
    families = [family for part, family in FAMILIES.items() if part in base]
    assert families, f"Add a part of the name {base} to FAMILIES."
    return families[0]


def stand_ins(recipe, tiny_base):
    """Returns the settings that put small models in the place of the recipe's."""
    family = family_of(recipe)
    pipelines.need(family)
    settings = {"model.base": tiny_base(family), "model.frozen_lora": None, "model.train_distilled": True}
    if CONFIGS[recipe].get("samples", {}).get("base"):
        settings["samples.base"] = tiny_base(f"{family}-distilled")
    return settings


def steady_step(folder, rank=0):
    """Returns a steady step's counts, having checked that its passes ran on one card of the twin."""
    counts = counting.read(folder, rank)[STEADY_STEP]
    assert counts.operators["_scaled_dot_product_flash_attention_for_cpu_backward"] > 0
    assert len(counts.cards) == 1
    return counts


@pytest.fixture(scope="module")
def shipped(command, tiny_base, mixed_photos, tmp_path_factory):
    """shipped(recipe, strategy) stacks those configs, and changes only what makes a run small. It returns a folder."""

    def run(recipe, strategy=None, settings=None, **layout):
        folder = tmp_path_factory.mktemp(strategy or recipe)
        small = {
            **stand_ins(recipe, tiny_base),
            "model.class_image_steps": 1,
            "data.instance_data": mixed_photos,
            "data.resolution": 32,
            "data.buckets": False,
            "data.class_prompt": "a thing",
            "data.num_class_images": 2,
            "data.global_batch_size": 2,
            "samples.prompts": ["a sks thing"],
            "samples.images_per_prompt": 1,
            "samples.steps": 1,
            "trainer.max_steps": 4,
            "output_dir": folder / "run",
        }
        arguments = [f"--config={name}" for name in (recipe, strategy) if name]
        arguments += flags({**small, **ON_GPU, **counted(folder), **(settings or {})})
        said = command("fit", *arguments, before=twin.start, **layout).wait().succeeded().stderr
        assert "Twin" in said and "bf16-mixed" in said
        assert all(math.isfinite(row["train/loss"]) and row["train/grad_norm"] > 0 for row in metrics(folder / "run"))
        return folder

    return run


@pytest.mark.parametrize("name", RECIPES)
@pytest.mark.slow("flux2-dev-*", "flux3-*", "krea2-*", "qwen-image-lora", "sd15-captions-*", "*-full")
@pytest.mark.slow("*-edit-*", "*-kontext-*", "chroma-*", "anima-*")
def test_every_recipe_trains_with_no_host_wait(shipped, name):
    config = CONFIGS[name]
    folder = shipped(name, ranks=1 if config.get("trainer", {}).get("devices", 1) == 1 else 2)
    assert not steady_step(folder).waits


RECIPE_FOR_STRATEGIES = "sd3-lora"
"""Every strategy takes a transformer, and tensor parallelism takes nothing else."""
NO_SAMPLES = {"samples.prompts": []}
OFFLOAD_WAITS = ("torch/distributed/fsdp/", "lit_dreambooth/parallel/")


@pytest.fixture(scope="module")
def one_card(shipped):
    return metrics(shipped(RECIPE_FOR_STRATEGIES, settings=NO_SAMPLES) / "run")


@pytest.mark.parametrize("name", STRATEGIES)
@pytest.mark.slow("deepspeed-[12]-offload", "deepspeed-1", "fsdp-hybrid", "deepspeed-3-offload")
def test_every_strategy_follows_one_card_and_waits_only_where_it_must(shipped, one_card, name):
    ranks, nodes = (4, 2) if "hybrid" in name else (2, 1)
    folder = shipped(RECIPE_FOR_STRATEGIES, name, NO_SAMPLES, ranks=ranks, nodes=nodes)
    rows = metrics(folder / "run")
    if CONFIGS[name].get("sync") == "auto":  # It chooses by the clock, so only the first step's loss is certain.
        assert rows[0]["train/loss"] == pytest.approx(one_card[0]["train/loss"], rel=0.02)
        return
    for key in ("train/loss", "train/grad_norm"):
        assert [row[key] for row in rows] == pytest.approx([row[key] for row in one_card], rel=0.02)

    may_wait = ()
    if "deepspeed" in name:  # Its engine reads the gradients' norm on the host.
        may_wait = ("deepspeed/",)
    elif "offload" in name:  # The host steps the optimizer, so it needs the gradients.
        may_wait = OFFLOAD_WAITS
    for rank in range(ranks):
        counts = steady_step(folder, rank)
        assert list(counts.cards) == [rank % (ranks // nodes)]
        assert not [place for place in counts.waits if not place.startswith(may_wait)]


@pytest.mark.parametrize("mode", ["bf16", "powersgd", "local", "sparse"])
@pytest.mark.slow("bf16", "local")
def test_lossy_exchanges_do_not_wait_between_averages(fit, tmp_path, mode):
    settings = {**ON_GPU, **counted(tmp_path), "sync": mode, "sync_period": 4, "sync_rank": 1, "model.lora_rank": 8}
    run = fit({**settings, "data.class_prompt": None}, ranks=2, before=twin.start).run
    assert all(math.isfinite(row["train/loss"]) for row in metrics(run))
    assert not steady_step(tmp_path).waits


class ReadTheLoss(Callback):
    def on_train_batch_end(self, trainer, module, outputs, *_):
        outputs["figures"][0].item()


def test_a_planted_wait_is_found_and_named(fit, tmp_path):
    fit({**ON_GPU, **counted(tmp_path, hooks.callback(ReadTheLoss)), "data.class_prompt": None}, before=twin.start)
    assert waits_by_file(steady_step(tmp_path)) == {"tests/test_twin_training.py": 1}


@pytest.mark.parametrize("family", ["sd1", "sdxl", "sd3", "flux"])
@pytest.mark.slow("sd1", "sd3")
def test_in_fp32_the_twin_trains_the_cpus_model(fit, tiny_base, tmp_path, family):
    settings = {**SGD, "model.base": tiny_base(family), "model.train_text_encoder": True, "data.random_flip": True}
    on_twin = fit({**settings, **FP32, **counted(tmp_path)}, before=twin.start).run
    assert not steady_step(tmp_path).waits
    assert disagreement(fit(settings).run, on_twin, tiny_base(family)) < 1e-4


@pytest.mark.parametrize("strategy", ["ddp", "fsdp", "deepspeed_stage_2"])
@pytest.mark.slow("deepspeed*", "ddp")
def test_ranks_on_the_cards_asked_for_resume_and_give_the_cpus_model(
    fit, command, usual, tiny_base, tmp_path, strategy
):
    """The ranks get the variables that Lightning and Ray give theirs."""
    settings = {**SGD, "model.optimizer_args": {"momentum": 0.9}, "model.lora_rank": 2, "data.class_prompt": None}
    on_cards = {**usual, **settings, **FP32, "trainer.strategy": strategy, "trainer.devices": [2, 3]}
    on_cards["output_dir"] = tmp_path / "run"

    def run(callbacks, status):
        world = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port(), "WORLD_SIZE": 2, "NODE_RANK": 0}
        arguments = flags({**on_cards, **callbacks})
        ranks = [command("fit", *arguments, env={**world, "LOCAL_RANK": rank}, before=twin.start) for rank in (0, 1)]
        for result in [rank.wait() for rank in ranks]:
            assert result.status == status, result.stderr

    run(counted(tmp_path, hooks.callback(hooks.SignalAt, step=2)), status=75)
    run(counted(tmp_path), status=0)
    for rank, card in enumerate([2, 3]):
        assert {used for counts in counting.read(tmp_path, rank).values() for used in counts.cards} == {card}
    assert disagreement(fit(settings).run, tmp_path / "run") < 1e-4


def test_dora_in_fp16_resumes_to_the_undisturbed_model(fit, tmp_path):
    settings = {**ON_GPU, "trainer.precision": "16-mixed", "model.lora_rank": 2, "model.lora_dora": True}
    settings |= {"model.train_text_encoder": True, "model.ema_decay": 0.9, "model.lora_dropout": 0.1}
    settings |= {"model.gradient_checkpointing": True, "data.class_prompt": None}
    whole = fit({**settings, **counted(tmp_path)}, before=twin.start).run
    assert not steady_step(tmp_path).waits
    run = fit({**settings, **hooks.callback(hooks.SignalAt, step=2)}, status=75, before=twin.start).run
    assert "resuming from step 2" in fit({**settings, "output_dir": run}, before=twin.start).stderr
    assert disagreement(whole, run) == 0


class NoteT5Types(Callback):
    """Writes the types that T5's layers compute in to `t5.json`."""

    def on_train_start(self, trainer, module):
        self.types = set()
        for layer in module.network.get_submodule(module.family.t5).modules():
            if isinstance(layer, nn.Linear | nn.Embedding):
                layer.register_forward_hook(lambda _layer, _inputs, output: self.types.add(str(output.dtype)))

    def on_train_batch_end(self, trainer, *_):
        if trainer.is_global_zero:
            Path(trainer.default_root_dir, "t5.json").write_text(json.dumps(sorted(self.types)))


IN_FP16 = {**ON_GPU, "trainer.precision": "16-mixed", "model.train_text_encoder": True, "model.lora_rank": 2}
IN_FP16 |= {"data.class_prompt": None, "data.buckets": False, "data.global_batch_size": 2, "trainer.max_steps": 2}


@pytest.mark.parametrize(
    ("family", "strategy", "ranks"), [("flux", "auto", 1), ("flux", "fsdp", 2), ("sd3", "tensor_parallel", 2)]
)
@pytest.mark.slow("sd3-*")
def test_t5_stays_in_bf16_under_fp16(fit, tiny_base, family, strategy, ranks):
    settings = {**IN_FP16, **hooks.callback(NoteT5Types), "model.base": tiny_base(family), "trainer.strategy": strategy}
    run = fit(settings, ranks=ranks, before=twin.start).run
    assert json.loads((run / "t5.json").read_text()) == ["torch.bfloat16"]
    assert all(math.isfinite(row["train/loss"]) for row in metrics(run))


def test_deepspeed_trains_in_fp16_but_refuses_to_cast_t5(fit, tiny_base):
    settings = {**IN_FP16, "trainer.strategy": "deepspeed_stage_2"}
    refused = fit({**settings, "model.base": tiny_base("flux")}, status=2, before=twin.start)
    assert "bf16-mixed, or trainer.strategy to fsdp" in refused.stderr
    losses = [[row["train/loss"] for row in metrics(fit(some, before=twin.start).run)] for some in (settings, IN_FP16)]
    assert losses[0] == pytest.approx(losses[1], rel=0.02)


def test_validation_and_generate_agree_with_the_cpu(fit, command, validating, tmp_path):
    settings = {**SGD, "model.lora_rank": 2, "data.class_prompt": None, "config": "validation", **validating}
    on_cpu = fit(settings).run
    on_twin = fit({**settings, **FP32, **counted(tmp_path)}, before=twin.start).run
    assert not steady_step(tmp_path).waits
    scores = [{key: value for key, value in row.items() if key.startswith("val/")} for row in metrics(on_cpu)]
    assert any(scores)
    for expected, row in zip(scores, metrics(on_twin), strict=True):
        assert {key: row[key] for key in expected} == pytest.approx(expected, abs=1e-3)

    def generate(name, settings, **options):
        arguments = ["--prompt=a sks thing", "--count=1", f"--out={tmp_path / name}", *flags(settings)]
        file = command("generate", on_twin, *arguments, **options).wait().succeeded().stdout.strip()
        return np.asarray(Image.open(file), dtype=float)

    expected = generate("cpu", {"trainer.accelerator": "cpu"})
    assert np.abs(generate("fp32", FP32, before=twin.start) - expected).max() <= 1
    assert 0 < np.abs(generate("bf16", {}, before=twin.start) - expected).mean() < 0.1 * expected.std()


@pytest.mark.parametrize(("ranks", "strategy"), [(1, "auto"), (2, "fsdp")])
@pytest.mark.slow("2-fsdp")
def test_doctor_times_the_cards(command, usual, tmp_path, ranks, strategy):
    settings = {**usual, **ON_GPU, "output_dir": tmp_path, "trainer.strategy": strategy, "model.lora_rank": 2}
    result = command("doctor", "--json", *flags(settings), ranks=ranks, before=twin.start).wait().succeeded()
    found = json.loads(result.stdout)
    assert found["devices"]["gpus_seen"] == ["Twin"] * 4 and found["devices"]["memory_bytes"] == 24 << 30
    assert found["memory"]["fits"] and found["speed"]["seconds_per_step"] > 0
    assert not any("timed" in note for note in found["notes"])


class FixedLoss(Callback):
    """Prints the loss of the first step's images and noise, before and after training."""

    def _print(self, module):
        with torch.no_grad():
            print(sum(float(module.losses(images).sum()) for images in self.first.micro_batches))

    def on_train_batch_start(self, trainer, module, step, *_):
        if trainer.global_step == 0:
            self.first = step
            self._print(module)

    def on_train_end(self, trainer, module):
        self._print(module)


@pytest.mark.parametrize("name", ["sd15", "sdxl", "flux", "flux2-klein", "z-image", "qwen-image"])
@pytest.mark.slow("sd*", "flux", "qwen-image", "z-image")
def test_the_main_recipes_learn_with_graphs_on(command, tiny_base, mixed_photos, tmp_path, name):
    settings = {**stand_ins(f"{name}-lora", tiny_base), **ON_GPU, **hooks.callback(FixedLoss), "output_dir": tmp_path}
    settings |= {"data.instance_data": mixed_photos, "data.resolution": 32, "data.buckets": False}
    settings |= {"data.class_prompt": "a thing", "data.num_class_images": 2, "model.class_image_steps": 1}
    settings |= {"samples.prompts": [], "trainer.max_steps": 30, "model.warmup_steps": 0, "model.learning_rate": 1e-2}
    settings |= {"model.cuda_graphs": True}
    result = command("fit", f"--config={name}-lora", *flags(settings), before=twin.start).wait().succeeded()
    before, after = map(float, result.stdout.split())
    assert "CUDA graphs are on" in result.stderr and after < 0.99 * before
