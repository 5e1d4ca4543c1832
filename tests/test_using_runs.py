"""`export`, `generate` and `evaluate`, and single files as a base."""

import hashlib
import json
import os
import shutil
import subprocess
import sys

import pytest
import torch
from diffusers.loaders import single_file_utils as theirs
from PIL import Image
from safetensors import safe_open
from safetensors.torch import load_file, save_file

import true_size
from lit_dreambooth.adapters.lora import Lora
from lit_dreambooth.convert import kinds
from lit_dreambooth.export import lora, single_file
from lit_dreambooth.model.network import Network
from lit_dreambooth.quality.choosing import open_checkpoint
from lit_dreambooth.quality.scoring import score
from lit_dreambooth.run import Run
from lit_dreambooth.storage.tensorfile import Lazy
from lit_dreambooth.weights.opening import open_family
from tests import reference
from tests.running import disagreement, flags, weights
from tests.test_models import LORA, assert_same, trained_output


@pytest.fixture(scope="module")
def export(command, tmp_path_factory):
    def run(folder, kind, *more):
        out = tmp_path_factory.mktemp("export") / ("out" if "diffusers" in kind else "out.safetensors")
        command("export", folder, "--format", kind, "--out", out, *more).wait().succeeded()
        return out

    return run


@pytest.fixture(scope="module")
def lora_run(fit, validating):
    return fit({**LORA, **validating, "model.ema_decay": 0.9, "data.instance_prompt": "a photo of sks thing"}).run


@pytest.mark.parametrize(("family", "dora"), [("sd1", False), ("sd2", True), ("sdxl", False)])
@pytest.mark.slow("sd1-*")
def test_diffusers_loads_each_export_as_the_trained_model(fit, export, tiny_base, monkeypatch, family, dora):
    base = tiny_base(family)
    run = fit({**LORA, "model.base": base, "model.lora_dora": dora}).run
    wanted = trained_output(base, run, dora)
    assert_same(reference.output(reference.load(export(run, "diffusers"))), wanted, base)

    file = export(run, "single-file")
    assert ("v_pred" in load_file(file)) == (family == "sd2")
    pipeline = reference.load(base)
    # diffusers' own loader, part by part: for a whole file it takes only the published models' sizes.
    tensors = load_file(file)
    pipeline.unet.load_state_dict(theirs.convert_ldm_unet_checkpoint(dict(tensors), pipeline.unet.config))
    vae = theirs.convert_ldm_vae_checkpoint(dict(tensors), pipeline.vae.config)
    assert all(value.equal(vae[name]) for name, value in pipeline.vae.state_dict().items())
    for name, prefix in {
        "sd2": [("text_encoder", "cond_stage_model.model.")],
        "sdxl": [("text_encoder_2", "conditioner.embedders.1.model.")],
    }.get(family, []):
        load_text(
            getattr(pipeline, name), theirs.convert_open_clip_checkpoint(getattr(pipeline, name), tensors, prefix)
        )
    if family != "sd2":
        load_text(pipeline.text_encoder, theirs.convert_ldm_clip_checkpoint(tensors))
    assert_same(reference.output(pipeline), wanted, base)

    folder = export(run, "diffusers")
    from_file = fit({"model.base": file, "model.base_config": tiny_base("sdxl") if family == "sdxl" else base})
    assert disagreement(fit({"model.base": folder}).run, from_file.run, folder) == 0


def load_text(model, tensors):
    for name, parameter in model.named_parameters():
        parameter.data.copy_(tensors[name] if name in tensors else tensors[f"text_model.{name}"])


def test_a_single_files_markers_decide_what_it_predicts(fit, export, tiny_base, tmp_path):
    tensors = load_file(export(fit().run, "single-file"))
    save_file({**tensors, "v_pred": torch.zeros(0), "ztsnr": torch.zeros(0)}, file := tmp_path / "v.safetensors")
    run = fit({"model.base": file, "model.base_config": tiny_base()}).run
    scheduler = json.loads((run / "model/scheduler/scheduler_config.json").read_text())
    assert (scheduler["prediction_type"], scheduler["rescale_betas_zero_snr"]) == ("v_prediction", True)
    assert {"v_pred", "ztsnr"} <= set(load_file(export(run, "single-file")))


@pytest.mark.parametrize(("name", "kind", "count"), [("sd15", "v1", 686), ("sdxl", "xl_base", 1680)])
def test_at_true_size_diffusers_recognises_the_single_file(tmp_path, name, kind, count):
    tensors = single_file.tensors(open_family(str(true_size.write(name, tmp_path))), {}, torch.float16)
    shapes = {key: torch.empty(lazy.shape, device="meta") for key, lazy in tensors.items()}
    assert theirs.infer_diffusers_model_type(shapes) == kind
    assert theirs.is_clip_model(shapes) if name == "sd15" else theirs.is_open_clip_sdxl_model(shapes)
    assert sum(key.startswith("model.diffusion_model.") for key in shapes) == count


KOHYA_KEYS = {"sd15": (792, "b8973aebfbffa87f"), "sdxl": (2940, "3d4cc30652d7b909")}
"""How many names, with shapes, sd-scripts 48d368f writes at rank 4, and their digest. Its SDXL file also has the first
text encoder's last layer, which no gradient reaches."""


@pytest.mark.parametrize("name", KOHYA_KEYS)
def test_the_kohya_files_keys_are_kohyas_own(tmp_path, name):
    family = open_family(str(true_size.write(name, tmp_path)))
    network = Network(family, True, Lora(4, 1, (*kinds.UNET_LAYERS, *kinds.TEXT_LAYERS)), torch.float32)
    tensors = lora.kohya_tensors(family, {key: Lazy.of(weight) for key, weight in network.trained().items()}, 1)
    lines = sorted(f"{key} {lazy.shape}" for key, lazy in tensors.items())
    assert (len(lines), hashlib.sha256("\n".join(lines).encode()).hexdigest()[:16]) == KOHYA_KEYS[name]


def test_the_kohya_file_the_average_a_step_and_the_card(export, lora_run, tiny_base):
    file = export(lora_run, "kohya")
    pipeline = reference.load(tiny_base())
    pipeline.load_lora_weights(file)
    assert_same(reference.output(pipeline), trained_output(tiny_base(), lora_run), tiny_base())
    assert {float(value) for key, value in load_file(file).items() if key.endswith(".alpha")} == {7}
    with safe_open(file, "pt") as opened:
        assert opened.metadata()["modelspec.trigger_phrase"] == "a photo of sks thing"
    card = file.with_suffix(".md").read_text()
    assert "instance_prompt: a photo of sks thing" in card and "model.lora_alpha: 7" in card
    assert str(tiny_base().parent) not in card
    for more, folder in [(["--ema"], "model-ema"), (["--checkpoint=2"], "loras/step-00000002")]:
        found = weights(export(lora_run, "diffusers-lora", *more))
        assert all(value.equal(found[name]) for name, value in weights(lora_run / folder).items())


def test_what_cannot_be_exported_is_refused(command, fit, lora_run, tmp_path):
    full = fit().run
    for run, more, said in [
        (full, ["--format=kohya"], "no LoRA"),
        (full, ["--format=diffusers", "--ema"], "model.ema_decay"),
        (full, ["--format=diffusers", "--checkpoint=best"], "validation.every"),
        (full, ["--format=diffusers", "--checkpoint=3"], "best, last, 4"),
        (tmp_path, ["--format=diffusers"], "is no run"),
        (full, ["--format=diffusers", f"--out={lora_run}"], "--overwrite"),
    ]:
        out = [] if more[-1].startswith("--out") else [f"--out={tmp_path}/out"]
        result = command("export", run, *out, *more).wait()
        assert result.status == 2 and said in result.stderr
    assert not list(tmp_path.iterdir())


def test_a_checkpoint_that_a_live_run_prunes_stays_readable(lora_run, tmp_path):
    run = shutil.copytree(lora_run, tmp_path / "run")
    expected = load_file(lora_run / "checkpoints/step-00000004/weights.safetensors")
    _, pinned = open_checkpoint(Run(str(run)), "last", ema=False)
    shutil.rmtree(run)
    assert all(pinned[name].load().equal(value) for name, value in expected.items())


def test_generate_draws_what_diffusers_does_and_overwrites_nothing(command, lora_run, tiny_base, tmp_path):
    arguments = [
        "--prompt=a sks/thing",
        "--negative_prompt=dull",
        "--count=2",
        "--seed=5",
        "--steps=3",
        f"--out={tmp_path}",
    ]
    for _ in range(2):
        command("generate", lora_run, *arguments).wait().succeeded()
    assert len(list(tmp_path.glob("*.png"))) == 4
    pipeline = reference.load(tiny_base())
    pipeline.load_lora_weights(lora_run / "model")
    options = {"negative_prompt": "dull", "num_inference_steps": 3, "generator": torch.Generator().manual_seed(6)}
    expected, ours = pipeline("a sks/thing", **options).images[0], Image.open(tmp_path / "a-sks-thing-6.png")
    assert max(abs(a - b) for a, b in zip(expected.tobytes(), ours.tobytes(), strict=True)) <= 1


def test_evaluate_scores_a_run_and_other_trainers_files_alike(command, export, lora_run, usual, validating, tmp_path):
    (tmp_path / "prompts.txt").write_bytes("\ufeffa {subject} in snow\r\n\r\n# a note\r\n'a' {subject}\r\n".encode())

    def evaluate(target, settings):
        arguments = ["--json", "--prompts", tmp_path / "prompts.txt", *flags(settings)]
        return json.loads(command("evaluate", target, *arguments).wait().succeeded().stdout)

    ours = evaluate(lora_run, {})
    assert (ours.pop("step"), ours.pop("images")) == (4, 12)
    assert ours.pop("encoders")["dino"] == validating["validation.image_encoder"]
    read = {key: value for key, value in usual.items() if key.startswith(("model.base", "data.", "trainer.accel"))}
    outside = {**read, **validating, "data.instance_prompt": "a photo of sks thing"}
    as_lora = evaluate(lora_run / "model/kohya/lora.safetensors", outside)
    assert {name: as_lora[name] for name in ours} == pytest.approx(ours, abs=2e-3)
    merged = evaluate(export(lora_run, "diffusers"), outside)
    assert ours.keys() - merged.keys() == {"pres_of_base"}  # A whole model does not tell what its base drew.
    metrics = ours.keys() - {"pres_of_base", "score"}
    assert all(merged[name] == pytest.approx(ours[name], abs=2e-3) for name in metrics)
    assert merged["score"] == pytest.approx(score(ours, base={}), abs=2e-3)
    assert evaluate(usual["model.base"], outside)["dino"] != pytest.approx(ours["dino"], abs=1e-3)


def test_the_papers_prompt_file_is_read(real_photos):
    from lit_dreambooth.cli.commands.sampling import read_prompts

    prompts = read_prompts(real_photos / "prompts_and_classes.txt")
    assert len(prompts) == 35 and prompts[0] == "a {subject} in the jungle"


def test_a_japanese_prompt_gives_an_image_in_an_ascii_locale(lora_run, tmp_path):
    ascii_only = {**os.environ, "LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    asked = ["generate", lora_run, "--prompt=sks の犬", "--count=1", "--steps=1", f"--out={tmp_path}"]
    subprocess.run([sys.executable, "-m", "lit_dreambooth", *asked], env=ascii_only, check=True)
    assert Image.open(tmp_path / "sks-0.png").text["parameters"].startswith("sks の犬\n")
