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
from diffusers.loaders.single_file_utils import convert_flux2_transformer_checkpoint_to_diffusers
from diffusers.pipelines.flux.pipeline_flux import calculate_shift
from PIL import Image
from safetensors.torch import load_file

from tests import hooks, reference
from tests.families.installing import install
from tests.running import PATIENCE, ROOT, disagreement, flags, metrics, report, weights
from tests.test_loss import ONE_STEP
from tests.test_transformers import LORA, SGD, SHOWN, with_weights

TOKENS = 64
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
    (folder / "klein_family.py").write_text(blocks("python")[0])
    return folder, install(folder, project["name"], **project["entry-points"]["lit_dreambooth.families"])


@pytest.fixture(scope="module")
def installed(site):
    return site[1]


@pytest.fixture(scope="module")
def base(tiny_base):
    return tiny_base("klein")


@pytest.fixture(scope="module")
def klein_keys(base):
    return {"model.base": base, "model.max_caption_tokens": TOKENS, "data.bucket_step": 8}


@pytest.fixture(scope="module")
def train(fit, klein_keys, installed):
    return lambda settings, **options: fit({**klein_keys, **settings}, **{"before": installed, **options})


@pytest.fixture(scope="module")
def alone(train):
    runs = {}

    def find(recipe):
        if recipe not in runs:
            runs[recipe] = train({**SGD, **SHOWN, **RECIPES[recipe]}).run
        return runs[recipe]

    return find


def velocity(pipeline, noisy, sigma, caption):
    """It takes and gives latents in patches, as the pipeline has them."""
    states, text_ids = pipeline.encode_prompt(caption, max_sequence_length=TOKENS)
    image_ids = pipeline._prepare_latent_ids(noisy)
    packed = pipeline.transformer(pipeline._pack_latents(noisy), states, sigma, image_ids, text_ids).sample
    return pipeline._unpack_latents_with_ids(packed, image_ids)


@torch.no_grad()
def output(pipeline):
    noisy = torch.randn(1, 16, 4, 6, generator=torch.Generator().manual_seed(0))
    return velocity(pipeline, noisy, torch.tensor([0.5]), "a sks thing")


def flow_loss(pipeline, micro_batches):
    errors = {False: [], True: []}
    for batch in micro_batches:
        for n, caption in enumerate(batch["captions"]):
            row = {name: value[n : n + 1] for name, value in batch.items() if torch.is_tensor(value)}
            latents = pipeline._encode_vae_image(row["pixels"].permute(0, 3, 1, 2) / 127.5 - 1, None).detach()
            noise = pipeline._patchify_latents(row["noise"])
            sigma = torch.distributions.Normal(0, 1).icdf(row["time_draw"]).sigmoid()
            sigma = pipeline.scheduler.time_shift(calculate_shift(latents[0, 0].numel()), 1.0, sigma)
            predicted = velocity(pipeline, (1 - sigma) * latents + sigma * noise, sigma, caption)
            errors[bool(row["is_prior"])].append((predicted - (noise - latents)).square().mean())
    return sum(torch.stack(some).mean() for some in errors.values())


def test_the_manual_shows_the_family_that_is_tested():
    assert blocks("python")[0] == (ROOT / "tests/families/klein.py").read_text()


@pytest.mark.parametrize("recipe", ["full", "lora"])
def test_loss_and_gradients(train, base, recipe):
    run = train(
        {
            **ONE_STEP,
            **RECIPES[recipe],
            **hooks.callback(hooks.Record),
            "model.gradient_checkpointing": recipe == "full",
        }
    ).run
    micro_batches, before = torch.load(run / "first-step.pt")
    after = load_file(run / "checkpoints/step-00000001/weights.safetensors")
    pipeline, parameters = with_weights(base, before)
    loss = flow_loss(pipeline, micro_batches)
    assert metrics(run)[0]["train/loss"] == pytest.approx(loss.item(), rel=1e-5)
    expected = torch.cat([gradient.flatten() for gradient in torch.autograd.grad(loss, list(parameters.values()))])
    moved = torch.cat([(before[name] - after[name]).flatten() for name in parameters])
    assert (moved - expected).norm() < 2e-3 * expected.norm()


@pytest.mark.parametrize(
    ("recipe", "strategy", "ranks"),
    [("lora", "auto", 1), ("full", "fsdp", 2), ("int8", "ddp", 2), ("lora", "deepspeed_stage_3", 2)],
)
def test_a_stopped_run_goes_on_to_the_same_model(train, alone, base, recipe, strategy, ranks):
    settings = {**SGD, **SHOWN, **RECIPES[recipe]}
    run = train({**settings, **hooks.callback(hooks.SignalAt, step=1)}, status=75).run
    resumed = train({**settings, "output_dir": run, "trainer.strategy": strategy}, ranks=ranks)
    assert "resuming from step 1" in resumed.stderr
    assert disagreement(alone(recipe), run, base) < 1e-4


@pytest.mark.parametrize("way", ["entry point", "script"])
def test_the_ranks_that_rank_0_starts_know_the_family(alone, usual, klein_keys, site, tmp_path, way):
    folder, _ = site
    program = ["-m", "lit_dreambooth"]
    if way == "script":
        shutil.copy(folder / "klein_family.py", tmp_path)
        (tmp_path / "train.py").write_text(blocks("python")[1])
        program = [tmp_path / "train.py"]
    paths = [ROOT, folder] if way == "entry point" else [ROOT]
    settings = {**usual, **klein_keys, **SGD, **LORA, "output_dir": tmp_path / "run", "trainer.devices": 2}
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
        pipeline.load_lora_weights(run / "model")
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
    adapted.load_lora_weights(run / "model")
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
    named = install(tmp_path / "site", klein="tests.families.others:KleinWithOriginalNames")
    run = alone("lora")
    for kind in ("single-file", "kohya"):
        out = tmp_path / f"{kind}.safetensors"
        command("export", run, f"--format={kind}", "--out", out, before=named).wait().succeeded()
    wanted = output(with_weights(base, load_file(run / LAST_WEIGHTS))[0])
    pipeline = reference.load(base)
    moved = (wanted - output(pipeline)).norm()
    single_file = tmp_path / "single-file.safetensors"
    pipeline.transformer.load_state_dict(convert_flux2_transformer_checkpoint_to_diffusers(load_file(single_file)))
    assert (output(pipeline) - wanted).norm() < 1e-2 * moved

    parts = {"model.base_config": base, "model.vae": base / "vae/diffusion_pytorch_model.safetensors"}
    parts["model.text_encoders"] = [str(base / "text_encoder/model.safetensors")]
    short = {"trainer.max_steps": 1, "data.class_prompt": None, "data.num_class_images": 100}
    from_file = train({**short, **parts, "model.base": single_file}, before=named).run
    from_lora = train({**short, "model.lora_init": tmp_path / "kohya.safetensors"}, before=named).run
    from_base = train(short, before=named).run
    first_losses = [metrics(one)[0]["train/loss"] for one in (from_file, from_lora, from_base)]
    assert first_losses[0] == pytest.approx(first_losses[1], rel=1e-6)
    assert first_losses[0] != pytest.approx(first_losses[2], rel=1e-4)


def test_a_masked_familys_model_depends_on_no_padding_cache_or_strategy(fit, tiny_base, tmp_path):
    qwen = install(tmp_path, qwen="tests.families.others:QwenImage")
    base = tiny_base("qwen-image")
    settings = {**SGD, "model.base": base, "data.resolution": 32, "data.bucket_step": 8, "trainer.max_steps": 2}
    cached = fit({**settings, "model.max_caption_tokens": 256}, before=qwen).run
    others = {"model.max_caption_tokens": 300, "data.cache": "off", "trainer.strategy": "fsdp"}
    padded_more = fit({**settings, **others}, before=qwen, ranks=2).run
    start = load_file(base / "transformer/diffusion_pytorch_model.safetensors")
    first, second = (weights(run / "model") for run in (cached, padded_more))
    apart = torch.cat([(first[f"transformer.{name}"] - second[f"transformer.{name}"]).flatten() for name in start])
    moved = torch.cat([(first[f"transformer.{name}"] - start[name]).flatten() for name in start])
    assert apart.norm() < 1e-3 * moved.norm()
    exported = reference.load(cached / "model")
    torch.testing.assert_close(exported.text_encoder.state_dict(), reference.load(base).text_encoder.state_dict())


def test_it_trains_in_fp16_and_doctor_predicts_its_memory(train, command, usual, klein_keys, installed, tmp_path):
    settings = {**LORA, "trainer.max_steps": 1, "data.class_prompt": None, "data.num_class_images": 100}
    runs = [train({**settings, "trainer.precision": precision}).run for precision in ("32-true", "16-mixed")]
    exact, half = (metrics(run)[0]["train/loss"] for run in runs)
    assert half == pytest.approx(exact, rel=0.05)
    assert weights(runs[0] / "model").keys() == weights(runs[1] / "model").keys()
    keys = flags({**usual, **klein_keys, "output_dir": tmp_path})
    shown = command("doctor", *keys, before=installed).wait().succeeded().stdout
    assert "FLUX.2 klein" in shown
    assert "Memory:" in shown


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"model.train_text_encoder": True}, "model.train_text_encoder: FLUX.2 klein has no text encoder that trains"),
        ({"trainer.strategy": "tensor_parallel", "trainer.devices": 2}, "has no tensor_plan"),
        ({"model.min_snr_gamma": 5}, "model.min_snr_gamma is not for the loss of FLUX.2 klein"),
    ],
)
def test_what_the_family_cannot_do_is_refused(train, settings, message):
    assert message in train(settings, status=2).stderr


@pytest.mark.parametrize("asked", [["generate", "--prompt=a"], ["export", "--format=diffusers"]], ids=lambda a: a[0])
def test_a_run_does_not_make_a_command_import_its_family(alone, command, base, tmp_path, monkeypatch, asked):
    """The family is not installed, and the run and its base name it wherever a class can be named."""
    (tmp_path / "planted.py").write_text("open('imported', 'w').close()\nfrom tests.families.klein import Klein")
    monkeypatch.chdir(tmp_path)
    own_base = shutil.copytree(base, tmp_path / "base")
    index = json.loads((own_base / "model_index.json").read_text())
    (own_base / "model_index.json").write_text(json.dumps(index | {"_module": "planted", "_family": "planted:Klein"}))
    run = shutil.copytree(alone("lora"), tmp_path / "run")
    install(run, klein="planted:Klein")
    config = yaml.safe_load((run / "config.yaml").read_text())
    config["model"]["base"] = str(own_base)
    config["trainer"]["callbacks"] = [{"class_path": "planted.Klein"}]
    (run / "config.yaml").write_text(yaml.safe_dump(config))

    importable = install(tmp_path, "unrelated")
    result = command(asked[0], run, *asked[1:], "--out=out", before=importable).wait()
    assert result.status == 2
    assert "Install the package that has its family" in result.stderr
    assert not (tmp_path / "imported").exists()
