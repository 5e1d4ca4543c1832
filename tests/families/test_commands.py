"""A family that the package does not know trains, resumes, samples and exports. diffusers is the reference."""

import json
import os
import re
import shutil
import subprocess
import sys
import tomllib

import pytest
import torch
import yaml
from PIL import Image
from safetensors.torch import load_file

from tests import hooks, reference
from tests.families.installing import install
from tests.running import PATIENCE, ROOT, disagreement, flags, metrics, report, weights
from tests.test_transformers import LORA, SGD, SHOWN, with_weights

TOKENS = 192
PAGE = (ROOT / "docs/new-family.md").read_text()
RECIPES = {"full": {}, "lora": LORA, "int8": {**LORA, "model.quantize": "int8"}}
LAST_WEIGHTS = "checkpoints/step-00000004/weights.safetensors"


def blocks(language):
    return re.findall(rf"```{language}\n(.*?)```", PAGE, re.S)


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """It holds the package of docs/new-family.md."""
    folder = tmp_path_factory.mktemp("site")
    project = tomllib.loads(blocks("toml")[0])["project"]
    (folder / "ovis_family.py").write_text(blocks("python")[0])
    return folder, install(folder, project["name"], **project["entry-points"]["lit_dreambooth.families"])


@pytest.fixture(scope="module")
def installed(site):
    return site[1]


@pytest.fixture(scope="module")
def base(tiny_base):
    return tiny_base("ovis")


@pytest.fixture(scope="module")
def ovis_keys(base):
    return {"model.base": base, "model.max_caption_tokens": TOKENS, "data.resolution": 32, "data.bucket_step": 8}


@pytest.fixture(scope="module")
def train(fit, ovis_keys, installed):
    return lambda settings, **options: fit({**ovis_keys, **settings}, **{"before": installed, **options})


@pytest.fixture(scope="module")
def alone(train):
    runs = {}

    def find(recipe):
        if recipe not in runs:
            runs[recipe] = train({**SGD, **SHOWN, **RECIPES[recipe]}).run
        return runs[recipe]

    return find


@torch.no_grad()
def output(pipeline):
    noisy = torch.randn(1, 24, 16, generator=torch.Generator().manual_seed(0))
    states, _, text_ids, _ = pipeline.encode_prompt("a sks thing", max_sequence_length=TOKENS)
    image_ids = pipeline._prepare_latent_image_ids(1, 4, 6, "cpu", torch.float32)
    return pipeline.transformer(noisy, states, torch.tensor([0.5]), image_ids, text_ids).sample


def with_lora(pipeline, folder):
    pipeline.transformer.load_lora_adapter(load_file(folder / "pytorch_lora_weights.safetensors"))


def test_the_manual_shows_the_family_that_is_tested():
    assert blocks("python")[0] == (ROOT / "tests/families/ovis.py").read_text()


@pytest.mark.parametrize(
    ("recipe", "strategy", "ranks"),
    [("lora", "auto", 1), ("full", "fsdp", 2), ("int8", "ddp", 2)],
)
@pytest.mark.slow("int8-*")
def test_a_stopped_run_goes_on_to_the_same_model(train, alone, base, recipe, strategy, ranks):
    settings = {**SGD, **SHOWN, **RECIPES[recipe]}
    run = train({**settings, **hooks.callback(hooks.SignalAt, step=1)}, status=75).run
    resumed = train({**settings, "output_dir": run, "trainer.strategy": strategy}, ranks=ranks)
    assert "resuming from step 1" in resumed.stderr
    assert disagreement(alone(recipe), run, base) < 1e-4


@pytest.mark.parametrize("way", ["entry point", "script"])
@pytest.mark.slow("script")
def test_the_ranks_that_rank_0_starts_know_the_family(alone, usual, ovis_keys, site, tmp_path, way):
    folder, _ = site
    program = ["-m", "lit_dreambooth"]
    if way == "script":
        shutil.copy(folder / "ovis_family.py", tmp_path)
        (tmp_path / "train.py").write_text(blocks("python")[1])
        program = [tmp_path / "train.py"]
    paths = [ROOT, folder] if way == "entry point" else [ROOT]
    settings = {**usual, **ovis_keys, **SGD, **LORA, "output_dir": tmp_path / "run", "trainer.devices": 2}
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(map(str, paths))}
    done = subprocess.run(
        [sys.executable, *program, "fit", *flags(settings)], env=environment, capture_output=True, timeout=PATIENCE
    )
    assert done.returncode == 0, done.stderr.decode()
    assert report(tmp_path / "run")["strategy"] == "ddp"
    assert disagreement(alone("lora"), tmp_path / "run") < 1e-4


@pytest.mark.parametrize("recipe", ["full", "lora"])
def test_diffusers_loads_the_model_and_draws_what_generate_does(alone, command, installed, base, tmp_path, recipe):
    run = alone(recipe)
    wanted = output(with_weights(base, load_file(run / LAST_WEIGHTS))[0])
    moved = (wanted - output(reference.load(base))).norm()
    pipeline = reference.load(base if recipe == "lora" else run / "model")
    if recipe == "lora":
        with_lora(pipeline, run / "model")
        assert not (run / "model/kohya").exists()
    assert (output(pipeline) - wanted).norm() < 1e-2 * moved

    asked = ["--prompt=a sks thing", "--count=1", "--seed=3", "--steps=3", "--out", tmp_path]
    command("generate", run, *asked, before=installed).wait().succeeded()
    options = {"width": 32, "height": 32, "num_inference_steps": 3, "max_sequence_length": TOKENS}
    theirs = pipeline(prompt="a sks thing", generator=torch.Generator().manual_seed(3), **options).images[0]
    ours = Image.open(tmp_path / "a-sks-thing-3.png")
    assert max(abs(a - b) for a, b in zip(ours.tobytes(), theirs.tobytes(), strict=True)) <= 1


def test_a_lora_is_merged_into_a_pipeline(alone, command, installed, base, tmp_path):
    run = alone("lora")
    command("export", run, "--format=diffusers", "--out", tmp_path, before=installed).wait().succeeded()
    adapted = reference.load(base)
    unchanged = output(adapted)
    with_lora(adapted, run / "model")
    merged = reference.load(tmp_path)
    assert (output(merged) - output(adapted)).norm() < 1e-2 * (output(adapted) - unchanged).norm()
    torch.testing.assert_close(merged.vae.state_dict(), adapted.vae.state_dict())
    torch.testing.assert_close(merged.text_encoder.state_dict(), adapted.text_encoder.state_dict())


@pytest.mark.parametrize("kind", ["single-file", "kohya", "comfyui"])
def test_without_original_names_the_other_formats_are_refused(alone, command, installed, tmp_path, kind):
    result = command("export", alone("lora"), f"--format={kind}", "--out", tmp_path, before=installed).wait()
    assert result.status == 2
    assert "Use --format diffusers or diffusers-lora" in result.stderr
    assert not list(tmp_path.iterdir())


def test_with_original_names_single_files_and_kohyas_loras_go_both_ways(alone, train, command, base, tmp_path):
    named = install(tmp_path / "site", ovis="tests.families.others:OvisWithOriginalNames")
    run = alone("lora")
    for kind in ("single-file", "kohya"):
        out = tmp_path / f"{kind}.safetensors"
        command("export", run, f"--format={kind}", "--out", out, before=named).wait().succeeded()
    single_file = tmp_path / "single-file.safetensors"
    assert {"img_in.weight", "transformer_blocks.0.attn.qkv.weight"} <= load_file(single_file).keys()

    parts = {"model.base_config": base, "model.vae": base / "vae/diffusion_pytorch_model.safetensors"}
    parts["model.text_encoders"] = [str(base / "text_encoder/model.safetensors")]
    short = {"trainer.max_steps": 1, "data.class_prompt": None, "data.num_class_images": 100}
    from_file = train({**short, **parts, "model.base": single_file}, before=named).run
    from_lora = train({**short, "model.lora_init": tmp_path / "kohya.safetensors"}, before=named).run
    from_base = train(short, before=named).run
    first_losses = [metrics(one)[0]["train/loss"] for one in (from_file, from_lora, from_base)]
    assert first_losses[0] == pytest.approx(first_losses[1], rel=1e-6)
    assert first_losses[0] != pytest.approx(first_losses[2], rel=1e-4)


def test_it_trains_in_fp16_and_doctor_predicts_its_memory(train, command, usual, ovis_keys, installed, tmp_path):
    settings = {**LORA, "trainer.max_steps": 1, "data.class_prompt": None, "data.num_class_images": 100}
    runs = [train({**settings, "trainer.precision": precision}).run for precision in ("32-true", "16-mixed")]
    exact, half = (metrics(run)[0]["train/loss"] for run in runs)
    assert half == pytest.approx(exact, rel=0.05)
    assert weights(runs[0] / "model").keys() == weights(runs[1] / "model").keys()
    keys = flags({**usual, **ovis_keys, "output_dir": tmp_path})
    shown = command("doctor", *keys, before=installed).wait().succeeded().stdout
    assert "Ovis-Image" in shown
    assert "Memory:" in shown


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"model.train_text_encoder": True}, "model.train_text_encoder: Ovis-Image has no text encoder that trains"),
        ({"trainer.strategy": "tensor_parallel", "trainer.devices": 2}, "has no tensor_plan"),
        ({"model.min_snr_gamma": 5}, "model.min_snr_gamma is not for the loss of Ovis-Image"),
    ],
)
def test_what_the_family_cannot_do_is_refused(train, settings, message):
    assert message in train(settings, status=2).stderr


@pytest.mark.parametrize("asked", [["generate", "--prompt=a"], ["export", "--format=diffusers"]], ids=lambda a: a[0])
def test_a_run_does_not_make_a_command_import_its_family(alone, command, base, tmp_path, monkeypatch, asked):
    """The family is not installed, and the run and its base name it wherever a class can be named."""
    (tmp_path / "planted.py").write_text("open('imported', 'w').close()\nfrom tests.families.ovis import Ovis")
    monkeypatch.chdir(tmp_path)
    own_base = shutil.copytree(base, tmp_path / "base")
    index = json.loads((own_base / "model_index.json").read_text())
    (own_base / "model_index.json").write_text(json.dumps(index | {"_module": "planted", "_family": "planted:Ovis"}))
    run = shutil.copytree(alone("lora"), tmp_path / "run")
    install(run, ovis="planted:Ovis")
    config = yaml.safe_load((run / "config.yaml").read_text())
    config["model"]["base"] = str(own_base)
    config["trainer"]["callbacks"] = [{"class_path": "planted.Ovis"}]
    (run / "config.yaml").write_text(yaml.safe_dump(config))

    importable = install(tmp_path, "unrelated")
    result = command(asked[0], run, *asked[1:], "--out=out", before=importable).wait()
    assert result.status == 2
    assert "Install the package that has its family" in result.stderr
    assert not (tmp_path / "imported").exists()
