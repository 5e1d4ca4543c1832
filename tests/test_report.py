"""The steps that a recipe leaves, the report while a run trains and after it stops, and `compare`."""

import json
import re
import shutil
from html import unescape
from urllib.parse import unquote

import numpy as np
import pytest
import yaml
from lightning.pytorch import Callback
from PIL import Image

from lit_dreambooth import load_run
from lit_dreambooth.errors import UserError
from lit_dreambooth.planning import grids
from lit_dreambooth.quality import grid
from lit_dreambooth.settings import SampleSettings
from tests import hooks
from tests.running import ROOT

LORA = {"model.lora_rank": 2, "model.learning_rate": 3e-2, "data.instance_prompt": "a photo of sks thing"}
GRIDS = {"samples.prompts": ["a sks thing"], "samples.steps": 2, "samples.every": 2}
REFRESH = 'http-equiv="refresh"'


def links(run):
    return [run / unquote(link) for link in re.findall(r'href="([^"]+)"', (run / "report.html").read_text())]


def captions(run):
    page = (run / "report.html").read_text().partition("<h2>Training photos")[0]
    return [unescape(text) for text in re.findall(r"<figcaption>([^:<]*)", page)]


@pytest.mark.parametrize("file", sorted(ROOT.glob("configs/*-lora.yaml")), ids=lambda file: file.stem)
@pytest.mark.parametrize(("prompts", "trained_images"), [(1, 1), (2, 2)], ids=["alone", "with a prior"])
def test_each_recipe_leaves_six_grids_within_a_tenth_of_its_arithmetic(file, prompts, trained_images):
    recipe = yaml.safe_load(file.read_text())
    asked = SampleSettings(**recipe["samples"])
    steps, passes = recipe["trainer"]["max_steps"], 2 * prompts
    images = trained_images * recipe["data"]["global_batch_size"]
    resolved = asked.resolved(4.0, on_cpu=False, sampling_steps=25 if "sd" in file.stem else 50)
    pace = grids.pace(asked, resolved, passes, steps, images, is_lora=True)
    sampling = passes * (6 * pace.images * pace.steps + pace.last_images * pace.last_steps)
    assert pace.early_grids(steps) == 6 and pace.steps >= 10 and pace.last_steps == resolved.steps
    assert sampling / (sampling + 2 * steps * images) <= 0.1


def test_earlier_grids_have_fewer_images_and_steps_and_the_last_ones_seeds(fit_here):
    samples = {**GRIDS, "samples.every": None, "samples.grids": 2, "samples.steps": 12, "samples.images_per_prompt": 2}
    run = fit_here({**LORA, **samples, "trainer.max_steps": 10})
    assert sorted(path.name for path in (run / "loras").iterdir()) == ["step-00000005", "step-00000010"]
    assert len(list(run.glob("samples/full/*"))) == 1 + 1 + 2
    for step, column, steps in ((5, 1, 10), (10, 1, 12), (10, 2, 12)):
        (wanted,) = load_run(run, step).generate("a sks thing", seed=999_999 + column, steps=steps)
        shown = Image.open(run / f"samples/full/step-{step:08d}-1-{column}.png")
        assert np.abs(np.asarray(shown, int) - wanted).max() <= 1


def test_a_prompt_takes_a_size_a_seed_and_a_negative_prompt(fit, command, tmp_path):
    (config := tmp_path / "samples.yaml").write_text(
        "samples:\n  prompts:\n  - a thing\n  - {prompt: '{subject}', size: [48, 32], seed: 7, negative_prompt: 007}\n"
    )
    run = fit({**LORA, "config": config, "samples.steps": 2, "trainer.max_steps": 1}).run
    rows = grid.images_of((run / "samples/step-00000001.png").read_bytes())
    assert list(rows) == ["a thing", "sks thing (48x32, seed 7, not 007)"]
    shown = np.asarray(Image.open(run / "samples/full/step-00000001-2-1.png"), int)
    same, other = (load_run(run).generate("sks thing", seed=7, size=(48, 32), negative_prompt=no) for no in ("007", ""))
    assert np.abs(shown - same[0]).max() <= 1 < np.abs(shown - other[0]).max()
    command("fit", f"--config={run}/config.yaml", "--trainer.max_steps=2").wait().succeeded()
    assert grid.images_of((run / "samples/step-00000002.png").read_bytes()).keys() == rows.keys()


@pytest.mark.parametrize(
    ("entry", "said"),
    [
        ({"size": [33, 32]}, "multiples of 4"),
        ({"size": [32]}, "a width and a height"),
        ({"seed": -1}, "the seed -1"),
        ({"sed": 1}, "sed"),
    ],
)
def test_a_prompts_bad_setting_is_refused_before_training(fit_here, tmp_path, entry, said):
    with pytest.raises(UserError, match=said):
        fit_here({"samples.prompts": [{"prompt": "a thing", **entry}]}, tmp_path)
    assert not (tmp_path / "checkpoints").exists()


def test_style_samples_and_scores_its_own_prompts(fit, validating):
    scored = {key: value for key, value in validating.items() if key != "validation.prompts"}
    settings = {"config": "style", **scored, "data.trigger": "sks style", "data.class_prompt": None}
    run = fit({**settings, "samples.prompts+": "a cat", "trainer.max_steps": 1}).run
    (prompts,) = json.loads((run / "validation.json").read_text())["protocol"]["prompts"]
    assert prompts[0] == "sks style, a bowl of fruit on a table"
    assert "sks style, a lighthouse on a cliff" in captions_of_grid(run, 1)


def captions_of_grid(run, step):
    return list(grid.images_of((run / f"samples/step-{step:08d}.png").read_bytes()))


class CopyPage(Callback):
    def on_train_batch_start(self, trainer, *_):
        shutil.copy(f"{trainer.run.root}/report.html", f"{trainer.run.root}/before-{trainer.global_step + 1}.html")


@pytest.fixture(scope="module")
def finished(fit):
    result = fit({**LORA, **GRIDS, **hooks.callback(CopyPage)})
    return result.run, result.stderr


def test_the_report_exists_from_the_first_grid_and_refreshes_until_the_end(finished):
    run, said = finished
    first, later, last = ((run / name).read_text() for name in ("before-1.html", "before-3.html", "report.html"))
    assert REFRESH in first and "Before training" in first and "Step 2" not in first
    assert REFRESH in later and "loras/step-00000002/kohya/lora.safetensors" in later and REFRESH not in last
    assert last.index("<h2>Samples") < last.index("<h2>Training photos") < last.index("<h2>Curves")
    assert captions(run) == ["Before training", "Step 2", "Step 4"] and all(path.is_file() for path in links(run))
    assert len([path for path in links(run) if path.parent.name == "full"]) == 3
    assert run / "model/kohya/lora.safetensors" in links(run)
    assert f"ComfyUI:  copy {run}/model/kohya/lora.safetensors" in "\n".join(said.splitlines()[-5:])


@pytest.mark.parametrize(("signal", "status"), [("SIGTERM", 75), ("SIGKILL", -9)])
def test_it_outlives_a_stop(fit, signal, status):
    run = fit({**LORA, **GRIDS, **hooks.callback(hooks.SignalAt, step=3, name=signal)}, status=status).run
    page = (run / "report.html").read_text()
    assert captions(run) == ["Before training", "Step 2"] and all(path.is_file() for path in links(run))
    assert (REFRESH not in page) == ("was stopped" in page) == (signal == "SIGTERM")


def test_a_fork_shows_its_whole_history(fit_here, finished, tmp_path):
    source = shutil.copytree(finished[0], tmp_path / "first")
    second = fit_here({**LORA, **GRIDS, "start_from": f"{source}:2", "trainer.max_steps": 2}, tmp_path / "second")
    settings = {**LORA, **GRIDS, "start_from": second, "trainer.max_steps": 1}
    third = fit_here(settings, tmp_path / "third")
    assert captions(third) == [
        *(
            "Before training of first",
            "Step 2 of first",
            "As forked of second",
            "Step 2 of second",
            "As forked",
            "Step 1",
        )
    ]
    assert all(path.is_file() for path in links(third)) and ">5</text>" in (third / "report.html").read_text()
    shutil.rmtree(source)
    fit_here({**settings, "trainer.max_steps": 2}, third)
    assert (
        captions(third)[0] == "As forked of second" and "no longer where it was" in (third / "report.html").read_text()
    )


def test_compare_crosses_steps_with_strengths_and_shows_scores_and_data(
    finished, fit_here, command, validating, mixed_photos, tmp_path
):
    run = shutil.copytree(finished[0], tmp_path / "run")
    quick = ["--steps=2", "--count=1", f"--out={tmp_path}/compare.html"]
    encoders = [f"--{key}={value}" for key, value in validating.items() if key.endswith("_encoder")]
    scores = json.loads(command("evaluate", run, "--checkpoint=2", "--json", *encoders).wait().succeeded().stdout)
    command("compare", run, "--lora_scale=0,1", *quick).wait().succeeded()
    page = (tmp_path / "compare.html").read_text()
    found = re.findall(r'<img alt="a sks thing, at strength (\d): run, step (\d)[^>]*src="([^"]+)"', page)
    pictures = {(strength, step): data for strength, step, data in found}
    assert len(found) == 4 and pictures["0", "2"] == pictures["0", "4"] and len(set(pictures.values())) == 3
    assert re.search(rf"<td>run, step 2</td>\s*<td>{scores['score']:.3f}</td>", page)
    assert "run, step 4 was not scored" in page and "the same images and captions" in page

    photos = shutil.copytree(mixed_photos, tmp_path / "photos")
    (photos / "1.txt").write_text("a sks thing <b>")
    (photos / "2.png").unlink()
    other = fit_here({**LORA, "data.instance_data": photos, "trainer.max_steps": 1}, tmp_path / "other")
    command("compare", run, other, *quick).wait().succeeded()
    assert "2.png is gone, the caption of 1.png has changed" in (tmp_path / "compare.html").read_text()


def test_rows_of_other_sizes_come_back_from_a_grid_whole():
    sizes = {"square": (128, 128), "wide": (256, 128), "tall": (96, 160)}
    rows = {name: [Image.effect_noise(size, 60).convert("RGB") for _ in range(2)] for name, size in sizes.items()}
    found = grid.images_of(grid.grid("Step 1", rows))
    assert {name: [one.tobytes() for one in some] for name, some in found.items()} == {
        name: [one.tobytes() for one in some] for name, some in rows.items()
    }
