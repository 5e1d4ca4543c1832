"""Looking at a run: the steps that it keeps, `generate`'s options, `compare`, the report, `evaluate` and --help."""

import json
import re
import shutil
import subprocess
import sys
from html import unescape

import numpy as np
import pytest
import torch
from diffusers import DPMSolverMultistepScheduler
from PIL import Image

from lit_dreambooth.__main__ import COMMANDS
from lit_dreambooth.quality.scoring import score
from tests import hooks, reference
from tests.running import contents

LORA = {"model.lora_rank": 2, "model.learning_rate": 3e-2, "data.instance_prompt": "a photo of sks thing"}
GRIDS = {"samples.prompts": ["a sks thing"], "samples.steps": 2, "samples.every": 1, "keep_checkpoints": 1}
QUICK = ["--steps=3", "--count=1", "--guidance_scale=2"]


@pytest.fixture(scope="module")
def scored(validating, mixed_photos, tmp_path_factory):
    others = tmp_path_factory.mktemp("others")
    for number in range(2):
        Image.new("RGB", (32, 32), (200, 90 * number, 0)).save(others / f"{number}.png")
    subject = {"instance_data": str(others), "instance_prompt": "a zwx <cup>"}
    return {**LORA, **GRIDS, **validating, "data.subjects": [subject]}


@pytest.fixture(scope="module")
def run(fit, scored):
    return fit(scored).run


@pytest.fixture(scope="module")
def image(command, tmp_path_factory):
    def generate(*words):
        out = tmp_path_factory.mktemp("images")
        command("generate", *words, *QUICK, "--prompt=a sks thing", f"--out={out}").wait().succeeded()
        return np.asarray(Image.open(out / "a-sks-thing-0.png"), dtype=float)

    return generate


def from_diffusers(base, lora=None, scale=1.0, scheduler=None, **options):
    pipeline = reference.load(base)
    if lora:
        pipeline.load_lora_weights(lora, adapter_name="it")
        pipeline.set_adapters("it", scale)
    if scheduler:
        pipeline.scheduler = scheduler.from_config(pipeline.scheduler.config, **options)
    generator = torch.Generator().manual_seed(0)
    return np.asarray(
        pipeline("a sks thing", num_inference_steps=3, guidance_scale=2, generator=generator).images[0], dtype=float
    )


def is_same(first, second):
    return np.abs(first - second).max() <= 1


def test_every_step_with_a_grid_keeps_its_lora_through_a_stop(fit, image, tiny_base):
    settings = {**LORA, **GRIDS, "trainer.max_steps": 5, "samples.every": 2, "checkpoint_every": 1}
    run = fit({**settings, **hooks.callback(hooks.SignalAt, step=3)}, status=75).run
    shutil.rmtree(run / "loras")
    fit({**settings, "output_dir": run})
    for folder in ("loras", "checkpoints"):
        assert [int(path.name[5:]) for path in sorted((run / folder).iterdir())] == [2, 4, 5]
    assert is_same(image(run, "--checkpoint=2"), from_diffusers(tiny_base(), run / "loras/step-00000002"))


def test_a_run_of_all_weights_keeps_no_more_checkpoints_for_its_grids(fit_here):
    run = fit_here({**GRIDS, "data.class_prompt": None})
    assert len(list(run.glob("checkpoints/*"))) == 1 and not (run / "loras").exists()


def test_a_strength_is_diffusers(run, image, tiny_base):
    half = image(run, "--lora_scale=0.5")
    assert is_same(half, from_diffusers(tiny_base(), run / "model", 0.5))
    assert not is_same(half, from_diffusers(tiny_base(), run / "model"))


@pytest.mark.parametrize(
    ("name", "scheduler", "options"),
    [
        ("dpmpp_2m", DPMSolverMultistepScheduler, {}),
        ("dpmpp_2m_karras", DPMSolverMultistepScheduler, {"use_karras_sigmas": True}),
    ],
)
def test_a_sampler_is_diffusers(run, image, tiny_base, name, scheduler, options):
    ours = image(run, f"--sampler={name}")
    assert is_same(ours, from_diffusers(tiny_base(), run / "model", 1.0, scheduler, **options))
    assert not is_same(ours, from_diffusers(tiny_base(), run / "model"))


def test_every_sampler_gives_an_image_of_its_own(run):
    from lit_dreambooth import load_run
    from lit_dreambooth.quality.methods import SCHEDULERS

    model = load_run(run)
    assert len({model.generate("a", steps=4, sampler=name)[0].tobytes() for name in SCHEDULERS}) == len(SCHEDULERS)


def test_a_lora_file_and_another_base(run, image, command, tiny_base, tmp_path):
    other = reference.load(tiny_base())
    for weight in (*other.unet.parameters(), *other.text_encoder.parameters()):
        weight.data *= 1.1
    other.save_pretrained(tmp_path / "other")
    wanted = from_diffusers(tmp_path / "other", run / "model")
    assert is_same(image(run, f"--base={tmp_path}/other"), wanted)
    file = shutil.copy(run / "model/kohya/lora.safetensors", tmp_path)
    assert is_same(image(file, f"--base={tmp_path}/other", "--trainer.accelerator=cpu"), wanted)
    assert is_same(image(run / "loras/step-00000001"), from_diffusers(tiny_base(), run / "loras/step-00000001"))
    for words, said in {
        (file,): "Name the model to sample it on",
        (run, f"--base={tiny_base('flux')}"): "has no place for the run's",
    }.items():
        refused = command("generate", *words, "--prompt=a", f"--out={tmp_path}/out").wait()
        assert refused.status == 2 and said in refused.stderr


def test_a_prompt_file(run, command, tmp_path):
    (tmp_path / "prompts.txt").write_text("# mine\n{subject} at sea\n\na cat\n")
    out = tmp_path / "out"
    command(
        "generate", run, *QUICK, "--prompt=a hat", "--prompts", tmp_path / "prompts.txt", "--out", out
    ).wait().succeeded()
    assert sorted(file.name for file in out.glob("*.png")) == ["a-cat-0.png", "a-hat-0.png", "sks-thing-at-sea-0.png"]
    assert "There is no prompt" in command("generate", run, "--out", out).wait().stderr


def rows_of(page):
    rows = [re.findall(r"<t[dh][^>]*>(.*?)</t[dh]>", row) for row in re.findall("<tr.*?</tr>", page)]
    return [[unescape(re.sub("<.*?>", "", cell)) for cell in row] for row in rows]


def test_the_report_labels_explains_and_gives_each_subject_its_scores(run):
    history = json.loads((run / "validation.json").read_text())
    subjects = history["subjects"]
    assert list(subjects["4"]) == ["a photo of sks thing", "a zwx <cup>"]
    first, second = subjects["4"].values()
    assert first["dino"] != second["dino"] and (first["dino"] + second["dino"]) / 2 == pytest.approx(
        history["steps"]["4"]["dino"]
    )
    page = (run / "report.html").read_text()
    own = rows_of(page.partition("Subject: a zwx &lt;cup&gt;")[2])
    base = subjects["0"]["a zwx <cup>"]
    assert own[1][:2] == ["Before training", f"{base['score']:.3f}"]
    assert own[3][2] == f"{second['dino']:.3f} from {base['dino']:.3f}"
    assert 'alt="zwx &lt;cup&gt;: Step 2' in page and "Before training, image 2" in page
    assert "<dt>PRES (class drift)</dt><dd>It says" in page


def test_evaluate_prints_the_score_against_the_bases_own_class(run, command):
    found = json.loads(command("evaluate", run, "--json").wait().succeeded().stdout)
    assert found["pres"] != found["pres_of_base"] and len(found["subjects"]) == 2
    assert found["score"] == pytest.approx(score(found, {"pres": found["pres_of_base"]}))
    assert command("evaluate", run).wait().succeeded().stdout.split()[:2] == ["score", f"{found['score']:.3f}"]


def test_compare_shows_the_same_seeds_the_scores_and_the_keys_that_differ(run, fit, scored, command, tmp_path):
    other = fit({**scored, "model.learning_rate": 1e-3, "model.noise_offset": 0.1}).run
    before = contents(run)
    out = tmp_path / "compare.html"
    for _ in range(2):  # The second replaces the first.
        command("compare", run, f"{other}:2", run, "--seed=7", "--out", out).wait().succeeded()
    page = out.read_text()
    rows = rows_of(page.partition("<h2>The keys that differ")[2])
    titles = [f"{run.name}, step 4", f"{other.name}, step 2", f"{run.name}, step 4"]
    assert rows[:3] == [
        ["", *titles],
        ["model.learning_rate", "0.03", "0.001", "0.03"],
        ["model.noise_offset", "0.0", "0.1", "0.0"],
    ]
    steps = json.loads((other / "validation.json").read_text())["steps"]
    assert rows[5][:2] == [titles[1], f"{steps['2']['score']:.3f} from {steps['0']['score']:.3f}"]
    images = re.findall(r'alt="a sks thing: [^"]*seed 8"[^>]*src="([^"]+)"', page)
    assert images[0] == images[2] != images[1] and contents(run) == before


def test_compare_replaces_no_other_file(run, command):
    refused = command("compare", run, f"{run}:2", "--out", run / "report.html").wait()
    assert refused.status == 2 and "would be replaced" in refused.stderr


@pytest.mark.parametrize("name", COMMANDS)
def test_each_commands_help_imports_nothing_heavy(name):
    words = [sys.executable, "-X", "importtime", "-m", "lit_dreambooth", name, "--help"]
    done = subprocess.run(words, capture_output=True, text=True)
    assert done.returncode == 0 and f"usage: lit-dreambooth {name}" in done.stdout
    assert not re.search(r"\| +(torch|lightning|diffusers|transformers)$", done.stderr, re.M)


def test_the_quick_help_lists_every_key_but_lightnings_rarer_ones(command):
    from lit_dreambooth.cli.lightning_cli import DreamBoothCLI

    keys = set(DreamBoothCLI([]).parser.get_defaults().keys())
    listed = set(re.findall(r"^  --([\w.]+)", command("fit", "--help").wait().stdout, re.M))
    listed -= {
        "print_config",
        "model",
        "data",
        "samples",
        "validation",
        "wandb",
        "slurm",
        "vertex",
        "data.subjects.help",
    }
    assert {key for key in keys if not key.startswith("trainer.")} < listed <= keys
