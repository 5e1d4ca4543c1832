"""Seeing an edit: in grids, in `generate` and in the scores. And the files that other programs load."""

import json
import shutil

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors import safe_open
from safetensors.torch import load_file

from lit_dreambooth.cli.commands import export
from lit_dreambooth.errors import UserError
from lit_dreambooth.quality import grid
from lit_dreambooth.quality.metrics import EditKept, EditMade
from tests.data.fakes import picture
from tests.editing import pipelines
from tests.editing.pipelines import MOST_REFERENCES
from tests.language_flows.pipelines import case, largest_difference
from tests.language_flows.settings import LAST_WEIGHTS, LORA, SGD
from tests.running import flags, metrics

KLEIN = "flux2-klein"


@pytest.fixture(scope="module")
def run(fit, keys_of, validating, pairs):
    held_out = {"validation.data": pairs / "after", "validation.reference_data": pairs / "before"}
    one_reference = {"data.reference_data": pairs / "before", "samples.prompts": None, "samples.images_per_prompt": 1}
    return fit({**keys_of(KLEIN), **SGD, **LORA, **validating, **held_out, **one_reference}).run


def test_a_grid_shows_the_reference_the_bases_edit_and_ours(run, pairs):
    first, last = ((run / f"samples/step-0000000{step}.png").read_bytes() for step in (0, 3))
    name = "0.png: invert it"
    (ours,), (of_base,) = (grid.images_of(png)[name] for png in (last, first))
    reference = grid.strips(last, "references")[name]
    wanted = Image.open(pairs / "before/0.jpg").resize(reference.size)
    assert ours.size == reference.size and np.abs(np.asarray(reference, int) - np.asarray(wanted)).mean() < 8
    whole = Image.open(run / "samples/step-00000003.png")
    left, top, right, bottom = json.loads(whole.info["rows"])[name]
    middle = (left // 2, top, left // 2 + right - left, bottom)
    assert largest_difference(whole.crop(middle).convert("RGB"), of_base.convert("RGB")) == 0
    assert ">Reference<" in (run / "report.html").read_text()


def test_held_out_pairs_are_scored_and_evaluate_agrees(run, command, tmp_path):
    scored = [row for row in metrics(run) if row.get("val/edit_dino") is not None]
    assert scored and all(0 <= row[f"val/{name}"] <= 1 for row in scored for name in ("edit_made", "edit_kept"))
    said = command("evaluate", shutil.copytree(run, tmp_path / "run")).wait().succeeded()
    assert f"{scored[-1]['val/edit_dino']:.3f}" in said.stdout


def test_generate_edits_an_image_in_its_own_shape(run, command, tiny_base, tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    upright = picture(5, (64, 144))
    upright.rotate(90, expand=True).save(tmp_path / "phone.png", exif=exif)
    (other := picture(6, (96, 96))).save(tmp_path / "other.png")
    references = [f"--reference={tmp_path / name}.png" for name in ("phone", "other")]
    options = flags(
        {"prompt": "invert it", "count": 1, "seed": 3, "steps": 2, "guidance_scale": 1, "out": tmp_path / "out"}
    )
    command("generate", run, *references, *options).wait().succeeded()
    (file,) = (tmp_path / "out").glob("*.png")
    theirs = pipelines.load(KLEIN, tiny_base(KLEIN))
    theirs.pipeline.load_lora_weights(run / "model")
    assert largest_difference(Image.open(file), theirs.edit("invert it", [upright, other], 3, (64, 144), 2, 1)) <= 1


def test_a_config_gives_each_prompt_its_own_references(fit, keys_of, pairs, tmp_path):
    (config := tmp_path / "samples.yaml").write_text(
        f"samples:\n  steps: 1\n  references: [{pairs}/before/0.jpg, [{pairs}/before/4.jpg, {pairs}/other/0.png], []]\n"
    )
    settings = {
        **keys_of(KLEIN),
        "config": config,
        "samples.prompts": ["snow", "join", "a cat"],
        "trainer.max_steps": 1,
    }
    rows = grid.images_of((fit(settings).run / "samples/step-00000001.png").read_bytes())
    assert list(rows) == ["0.jpg: snow", "4.jpg, 0.png: join", "a cat"]
    assert [np.sign(images[0].width - images[0].height) for images in rows.values()] == [1, -1, 0]


@pytest.mark.parametrize(
    ("name", "settings", "said"),
    [
        case("z-image", {}, "Z-Image does not edit images"),
        case("flux-kontext", {}, "has 2 references, but FLUX.1 Kontext takes 1"),
        case(KLEIN, {"samples.prompts": ["a"], "samples.references": ["lost.png"]}, r"lost\.png as a reference"),
        case(KLEIN, {"samples.prompts": ["a", "b", "c"], "samples.references": ["a", "b"]}, "2 entries for 3 prompts"),
    ],
)
def test_bad_references_are_refused_before_training(fit_here, keys_of, tiny_base, tmp_path, name, settings, said):
    with pytest.raises(UserError, match=said):
        fit_here({**keys_of(KLEIN), "model.base": tiny_base(name), **settings}, tmp_path)
    assert not (tmp_path / "checkpoints").exists()


def test_scoring_edits_needs_held_out_pairs(fit_here, keys_of, validating):
    with pytest.raises(UserError, match=r"validation\.data and validation\.reference_data"):
        fit_here({**keys_of(KLEIN), **validating})


def test_the_scores_tell_a_made_edit_from_a_copy_and_from_a_shifted_one():
    before = np.random.default_rng(0).integers(100, size=(16, 16, 3), dtype=np.uint8)
    after = before.copy()
    after[:8] += 100
    halfway = before.copy()
    halfway[:8] += 50

    def scores(pixels):
        return [float(metric()(Image.fromarray(pixels), before, after)) for metric in (EditMade, EditKept)]

    assert [scores(one) for one in (after, before, halfway)] == [[1, 1], [0, 1], [0.5, 1]]
    assert scores(np.roll(after, 1, axis=1))[1] < 0.2


ARCHITECTURES = {"flux-kontext": "Flux.1-dev-Kontext", "qwen-image-edit-2511": "Qwen-Image-Edit-2511"}


@pytest.mark.parametrize("name", list(map(case, ARCHITECTURES)))
def test_the_exports_load_and_say_which_model_they_are(fit_here, mixed, alone, tiny_base, tmp_path, name):
    run = alone(name, "lora")
    trained, loaded = (pipelines.load(name, tiny_base(name)) for _ in range(2))
    trained.set_weights(load_file(run / LAST_WEIGHTS))
    loaded.pipeline.load_lora_weights(run / "model")
    for kind, out in (("diffusers", "merged"), ("single-file", "one.safetensors")):
        export.main([str(run), f"--format={kind}", f"--out={tmp_path / out}"])
    references = [picture(1, (128, 64)), picture(2, (96, 96))][: MOST_REFERENCES[name]]
    inputs = (torch.randn(1, 4, 16, 32), torch.tensor([0.5]), "invert it", references)
    wanted, untrained = (one.edit_velocity(*inputs) for one in (trained, pipelines.load(name, tiny_base(name))))
    for one in (loaded, pipelines.load(name, tmp_path / "merged")):
        assert (one.edit_velocity(*inputs) - wanted).norm() < 0.01 * (untrained - wanted).norm()
    assert (
        safe_open(run / "model/kohya/lora.safetensors", "pt")
        .metadata()["modelspec.architecture"]
        .startswith(ARCHITECTURES[name])
    )

    file = {"model.base": tmp_path / "one.safetensors", "model.base_config": tiny_base(name)}
    from_file, from_folder = (
        metrics(fit_here({**mixed(name, "lora"), **base, "trainer.max_steps": 1}))[0]["train/loss"]
        for base in (file, {"model.base": tmp_path / "merged"})
    )
    assert from_file == pytest.approx(from_folder, rel=1e-2)
