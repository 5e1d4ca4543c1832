"""`start_from` begins a new run with another's weights."""

import re
import shlex
import shutil

import pytest
import torch
import yaml
from safetensors.torch import load_file, save_file

from lit_dreambooth.cli.lightning_cli import DreamBoothCLI
from tests import hooks
from tests.running import contents, disagreement, flags, metrics, report, weights

LORA = {"model.lora_rank": 2, "model.lora_alpha": 3, "model.lora_targets": ["to_v", "ff.net.2"]}
PLAIN = {"data.class_prompt": None, "checkpoint_every": 2, "keep_checkpoints": 9}
STILL = {"model.learning_rate": 0, "trainer.max_steps": 1}


def saved(run, step):
    return load_file(run / f"checkpoints/step-{step:08d}/weights.safetensors")


@pytest.fixture(scope="module")
def lora_run(fit):
    return fit({**PLAIN, **LORA}).run


@pytest.fixture(scope="module")
def full_run(fit):
    return fit(PLAIN).run


def test_a_fork_takes_the_steps_weights_and_the_keys_that_shape_them(command, lora_run, mixed_photos, tmp_path):
    before = contents(lora_run)
    settings = {**STILL, "start_from": f"{lora_run}:2", "output_dir": tmp_path, "data.instance_data": mixed_photos}
    settings |= {"trainer.accelerator": "cpu", "samples.prompts": [], "data.random_flip": True}
    said = command("fit", *flags(settings)).wait().succeeded().stderr
    assert f"the weights of step 2 of {lora_run}" in said and [row["step"] for row in metrics(tmp_path)] == [1]
    torch.testing.assert_close(saved(tmp_path, 1), saved(lora_run, 2), rtol=0, atol=0)
    assert contents(lora_run) == before


def test_a_fork_of_all_weights_under_fsdp(fit, full_run):
    run = fit({**PLAIN, **STILL, "start_from": full_run, "trainer.strategy": "fsdp"}, ranks=2).run
    torch.testing.assert_close(saved(run, 1), saved(full_run, 4), rtol=0, atol=0)


def test_a_fork_may_train_more_than_its_source(fit, lora_run):
    ours, theirs = (
        saved(fit({**STILL, "start_from": lora_run, "model.train_text_encoder": True}).run, 1),
        saved(lora_run, 4),
    )
    assert ours.keys() > theirs.keys() and all(ours[name].equal(weight) for name, weight in theirs.items())


def test_a_fork_resumes_and_is_used_once_its_source_is_gone(fit, command, lora_run, tmp_path):
    source = shutil.copytree(lora_run, tmp_path / "source")
    settings = {**PLAIN, "start_from": source}
    whole = fit(settings).run
    run = fit({**settings, **hooks.callback(hooks.SignalAt, step=2)}, status=75).run
    shutil.rmtree(source)
    assert yaml.safe_load((run / "config.yaml").read_text())["start_from"] == f"{source}:4"
    assert "but the run in" in fit({**settings, "output_dir": run, "start_from": lora_run}, status=2).stderr
    assert "resuming from step 2" in fit({**settings, "output_dir": run}).stderr
    assert disagreement(whole, run) == 0
    command("generate", run, "--prompt=a", "--steps=1", "--count=1", f"--out={tmp_path}/out").wait().succeeded()


def test_a_fork_keeps_the_layers_of_a_run_that_began_from_a_file(fit, lora_run):
    source = fit({**PLAIN, "model.lora_init": lora_run, "trainer.max_steps": 1}).run
    fork = fit({**PLAIN, **STILL, "start_from": source}).run
    torch.testing.assert_close(saved(fork, 1), saved(source, 1), rtol=0, atol=0)
    assert (
        "resuming from step 1"
        in fit({**PLAIN, **STILL, "start_from": source, "output_dir": fork, "trainer.max_steps": 2}).stderr
    )


def test_the_refusal_of_a_changed_run_names_flags_that_fork_it(fit, command, usual, lora_run):
    changed = {**PLAIN, **LORA, **STILL, "output_dir": lora_run}
    said = fit(changed, status=2).stderr
    folder, source = re.search(r"add --output_dir (\S+)\. .* add --start_from (\S+)\.", said).groups()
    command(
        "fit", *flags(usual | changed), *shlex.split(f"--output_dir {folder} --start_from {source}")
    ).wait().succeeded()
    torch.testing.assert_close(saved(lora_run.with_name(f"{lora_run.name}-2"), 1), saved(lora_run, 4), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("settings", "said"),
    [
        ({"start_from": "{}:3"}, "has no checkpoint 3. Choose from best, last, 2, 4"),
        ({"start_from": "{}/samples"}, "is no run"),
        ({"output_dir": "{}"}, "start_from is the run in output_dir itself"),
        ({"model.lora_rank": 4}, "model.lora_rank is 4, but"),
        ({"model.lora_rank": None}, "trained an adapter, and this run would train all weights"),
        ({"model.lora_targets": ["to_v"]}, "ff.net.2.lora_A.default.weight, which has no place"),
        ({"model.lora_init": "{}"}, "both give the first weights"),
    ],
)
def test_a_fork_that_would_lose_something_is_refused(fit, lora_run, settings, said):
    filled = {key: value.format(lora_run) if isinstance(value, str) else value for key, value in settings.items()}
    assert said in fit({"start_from": lora_run, **filled}, status=2).stderr


def parsed(*argv):
    return DreamBoothCLI([str(word) for word in argv]).config


@pytest.fixture(scope="module")
def defined_run(fit, lora_run):
    frozen = {"model.frozen_lora": [str(lora_run / "model")], "model.max_caption_tokens": 150}
    return fit({**PLAIN, **LORA, **frozen, "trainer.max_steps": 1}).run


@pytest.mark.parametrize("recipe", [[], ["--config=sd15-lora"]])
def test_a_fork_keeps_what_defines_the_model(defined_run, lora_run, tiny_base, tmp_path, recipe):
    model = parsed(*recipe, f"--start_from={defined_run}", f"--output_dir={tmp_path}").model
    assert (model.base, model.lora_rank, model.lora_alpha) == (str(tiny_base()), 2, 3)
    assert (model.frozen_lora, model.max_caption_tokens) == ([str(lora_run / "model")], 150)


def test_a_fork_into_another_model_says_so(fit, defined_run, tiny_base, tmp_path):
    assert "another model" not in fit({**PLAIN, **STILL, "start_from": defined_run}).stderr
    base = shutil.copytree(tiny_base(), tmp_path / "other")
    file = base / "unet/diffusion_pytorch_model.safetensors"
    save_file({name: weight * 1.01 for name, weight in load_file(file).items()}, file)
    run = fit({**PLAIN, **STILL, "start_from": defined_run, "model.base": base}).run
    (said,) = [warning for warning in report(run)["warnings"] if "into another model" in warning]
    assert all(words in said for words in ("model.base is other", "no model.frozen_lora", "max_caption_tokens"))
    assert "into another model" in (run / "report.html").read_text()


def test_a_fork_to_bf16_keeps_what_was_learned_on_average(fit, tiny_base, tmp_path):
    base = shutil.copytree(tiny_base(), tmp_path / "base")
    file = base / "unet/diffusion_pytorch_model.safetensors"
    save_file({name: weight.bfloat16().float() for name, weight in load_file(file).items()}, file)
    source = fit({**PLAIN, "model.base": base, "model.learning_rate": 1e-5, "trainer.max_steps": 2}).run
    keys = {"model.base": base, "start_from": source, "trainer.precision": "bf16-mixed", "model.weights_dtype": "bf16"}
    fork = fit({**PLAIN, **STILL, **keys})
    assert 'model.weights_dtype is "bf16", not "fp32"' in fork.stderr
    start, learned, kept = (
        torch.cat([weight.double().flatten() for name, weight in sorted(weights(folder).items()) if "unet" in name])
        for folder in (base, source / "model", fork.run / "model")
    )

    def share_kept(values):
        return float((values - start) @ (learned - start) / (learned - start).square().sum())

    assert share_kept(kept) == pytest.approx(1, abs=0.1) and share_kept(learned.bfloat16().double()) < 0.5


def test_a_recipes_auto_never_takes_a_fork_to_bf16(full_run, tmp_path):
    assert (
        parsed("--config=sdxl-full", f"--start_from={full_run}", f"--output_dir={tmp_path}").model.weights_dtype
        == "fp32"
    )
