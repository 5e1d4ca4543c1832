"""We replace only what we wrote: in a run's folder, in an export's, and beside the images of `generate`."""

import io
import json
import os
import random
import re
import shutil

import pytest
import torch
from PIL import Image
from safetensors.torch import load, save

from lit_dreambooth.cli.commands import evaluate, export, generate
from lit_dreambooth.cli.lightning_cli import DreamBoothCLI
from lit_dreambooth.errors import UserError
from lit_dreambooth.export import pipeline
from lit_dreambooth.preflight import check_output
from lit_dreambooth.run import Run
from lit_dreambooth.run.names import model_files
from lit_dreambooth.run.record import RECORD
from lit_dreambooth.weights.opening import open_family
from tests.data.servers import s3_server
from tests.running import contents, flags, report, weights

OTHER_NAMES = {
    ".write-test",
    "config.resolved.yaml",
    "config.yaml.orig",
    "wandb-run-id.txt",
    "model/photos/dog.png",
    "model.old/model_index.json",
    "model.new/README.md",
    "model-ema.old/README.md",
    "samples/dog.png",
    "samples/step-00000006.png",
    "loras/mine.safetensors",
    "loras/step-00000006/README.md",
    "loras/step-00000006/pytorch_lora_weights.safetensors",
    "checkpoints/last.ckpt",
    "checkpoints/step-00000001/weights.txt",
    "checkpoints/step-00000003/mine.safetensors",
    "checkpoints/step-00000004/notes.txt",
}
"""Names that release 0.1 used, that a longer run would use, or that lie among ours."""


@pytest.fixture(scope="module")
def kinds(validating):
    """The settings of two runs that write every kind of file between them."""
    both = {"checkpoint_every": 1, "samples.prompts": ["a thing"], "samples.steps": 1, "data.class_prompt": None}
    quick = {"validation.prompts": ["a thing"], "validation.images_per_prompt": 1}
    return {"lora": {**validating, **quick, **both, "model.lora_rank": 2, "model.ema_decay": 0.9}, "full": both}


@pytest.fixture(scope="module")
def finished(fit, kinds):
    return {kind: fit(settings).run for kind, settings in kinds.items()}


def foreign_content(name, rng):
    """Gives noise, a note, or a sound file of that type that another program made."""
    png = io.BytesIO()
    Image.new("RGB", (8, 8)).save(png, "PNG")
    sound = {
        ".png": png.getvalue(),
        ".json": json.dumps({"version": 1, "steps": 4, "files": {}}).encode(),
        ".yaml": b"# My settings.\ntrainer:\n  max_steps: 4\n",
        ".csv": b"step,loss\n1,0.5\n",
        ".safetensors": save({"weight": torch.ones(2)}, {"format": "pt"}),
    }
    choices = [rng.randbytes(200), b"My own notes.\n"]
    suffix = os.path.splitext(name)[1]
    return rng.choice([*choices, sound[suffix], sound[suffix]] if suffix in sound else choices)


def plant(folder, names, rng):
    """Puts a foreign file or link at most of the names that are free. Gives the names that it took."""
    planted = set()
    for name in sorted(names):
        if rng.random() < 0.1 and "/" in name:
            name = name.rpartition("/")[0]  # A file where we would make a folder.
        path = folder / name
        if rng.random() < 0.2 or os.path.lexists(path) or any(parent.is_file() for parent in path.parents):
            continue
        path.parent.mkdir(parents=True, exist_ok=True)
        if rng.random() < 0.15:
            path.symlink_to(folder.parent / f"linked-{rng.getrandbits(64)}")
        path.write_bytes(foreign_content(name, rng))
        planted.add(name)
    return planted


def clear_the_way(folder, planted, attempt):
    """Moves away what each refusal names, until `attempt` is let through. Gives the foreign files that are left."""
    planted = set(planted)
    while True:
        before = contents(folder)
        try:
            attempt()
        except UserError as error:
            assert contents(folder) == before
            named = re.search(rf"{re.escape(str(folder))}/(\S+) (is not|holds files)", str(error))[1]
            in_the_way = {name for name in planted if f"{name}/".startswith(f"{named}/")}
            assert in_the_way or (folder / named).is_dir(), f"{error} But that file is ours."
            if (folder / named).is_dir():
                shutil.rmtree(folder / named)
            else:
                (folder / named).unlink()
            planted -= in_the_way
        else:
            return {name: before[name] for name in planted}


def assert_kept(folder, foreign):
    now = contents(folder)
    assert {name: now.get(name) for name in foreign} == foreign


@pytest.mark.parametrize("kind", ["lora", "full"])
@pytest.mark.parametrize("seed", range(8))
@pytest.mark.slow(but=["0"])
def test_fit_changes_no_foreign_byte(fit, usual, kinds, finished, tmp_path, kind, seed):
    """Once into a new folder, and once to train on. Each refusal comes before any work, and names a foreign file."""
    rng = random.Random(f"{kind} {seed}")
    folder = tmp_path / "run"
    names = OTHER_NAMES.union(*map(contents, finished.values()))
    planted = set()
    for steps in (4, 6):
        settings = {**kinds[kind], "output_dir": folder, "trainer.max_steps": steps}
        trainer = DreamBoothCLI(flags({**usual, **settings})).build(joins_cluster=False)

        def check(trainer=trainer):
            trainer.run = Run(str(folder))
            check_output(trainer)

        if steps == 6:  # Half of a checkpoint of our own is known by its content alone.
            names = {name for name in names if not re.search(r"/(weights|optimizer|ema)\.safetensors", name)}
        planted |= plant(folder, names, rng)
        foreign = clear_the_way(folder, planted, check)
        assert 5 < len(foreign) < len(planted)
        planted = set(foreign)
        fit(settings)
        assert_kept(folder, foreign)
        assert report(folder)["steps"] == steps


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.slow(but=["0"])
def test_export_generate_and_evaluate_change_no_foreign_byte(finished, tmp_path, seed):
    rng = random.Random(seed)
    out = tmp_path / "out"
    names = {"dog.safetensors", "dog.md", "model.safetensors", "model.md", "grid.png", "a-0.png", "a-0-1.png", RECORD}
    names = names.union(*(contents(run / "model") for run in finished.values()))
    calls = [
        (export, ["--format=diffusers", "--overwrite", f"--out={out}"]),
        (export, ["--format=diffusers-lora", "--overwrite", f"--out={out}"]),
        (export, ["--format=kohya", "--overwrite", f"--out={out}/dog.safetensors"]),
        (export, ["--format=single-file", "--overwrite", f"--out={out}"]),
        (generate, ["--prompt=a", "--count=1", f"--out={out}"]),
        (evaluate, [f"--grid={out}/grid.png"]),
    ]
    planted = plant(out, names, rng)
    for module, arguments in rng.sample(calls, len(calls)):
        before = contents(out)
        foreign = clear_the_way(out, planted, lambda: module.main([str(finished["lora"]), *arguments]))  # noqa: B023
        assert_kept(out, foreign)
        assert {name: content for name, content in contents(out).items() if before.get(name) != content}
        planted = set(foreign) | plant(out, names, rng)


def test_the_users_own_model_folder_is_refused_before_any_work(command, usual, mixed_photos, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(mixed_photos, "model/photos")
    (tmp_path / "config.yaml").write_text("data:\n  instance_data: model/photos\n")
    before = contents(tmp_path)
    rest = flags({key: value for key, value in usual.items() if key != "data.instance_data"})
    result = command("fit", "--config", "config.yaml", "--output_dir", ".", *rest).wait()
    assert result.status == 2 and "./model holds files of yours" in result.stderr
    assert contents(tmp_path) == before


@pytest.mark.parametrize("damage", [lambda record: record[:100], lambda record: record.replace(b"model/", b"modem/")])
def test_a_run_with_a_damaged_record_is_known_by_its_content(finished, tmp_path, damage):
    for kind, original in finished.items():
        run = shutil.copytree(original, tmp_path / kind)
        (run / RECORD).write_bytes(damage((run / RECORD).read_bytes()))
        replaceable = [name for name in contents(run) if not name.startswith("evaluations/")]  # Those only add up.
        assert [name for name in replaceable if not Run(str(run)).owns(name)] == []


@pytest.mark.parametrize("family", ["sd2", "sdxl", "sd3", "flux"])
def test_each_familys_files_are_among_the_names_that_are_checked_before_training(tiny_base, tmp_path, family):
    pipeline.write(Run(str(tmp_path)), "model", open_family(str(tiny_base(family))), {})
    assert Run(str(tmp_path)).find(model_files("model", is_lora=False)) == sorted(contents(tmp_path))


def test_foreign_files_in_a_bucket_stay(finished):
    with s3_server() as bucket:
        out = Run(f"{bucket}/out")
        mine = {"README.md": b"Mine.", "kohya/notes.txt": b"Mine.", "kohya/lora.safetensors": b"Mine."}
        for name, content in mine.items():
            out.write(name, content)
        arguments = [str(finished["lora"]), "--format=diffusers-lora", f"--out={out.name}", "--overwrite"]
        with pytest.raises(UserError, match=r"kohya/lora\.safetensors is not lit-dreambooth's"):
            export.main(arguments)
        assert {name: out.read(name) for name in mine} == mine
        out.remove("kohya/lora.safetensors")
        for _ in range(2):
            export.main(arguments)
        assert out.read("README.md") == out.read("kohya/notes.txt") == b"Mine."
        exported = load(out.read("pytorch_lora_weights.safetensors"))
        assert all(value.equal(exported[name]) for name, value in weights(finished["lora"] / "model").items())


def test_a_config_copied_from_a_run_is_the_users(command, finished, tmp_path):
    copied = shutil.copy(finished["full"] / "config.yaml", tmp_path)
    result = command("fit", "--config", copied, "--output_dir", tmp_path, "--trainer.max_steps=1").wait().succeeded()
    assert contents(tmp_path)["config.yaml"] == (finished["full"] / "config.yaml").read_bytes()
    assert "saved as config.resolved.yaml" in result.stderr
    assert DreamBoothCLI([f"--config={tmp_path}/config.resolved.yaml"]).config.trainer.max_steps == 1


def test_what_the_user_changed_in_a_run_is_kept(fit, kinds, finished, tmp_path):
    run = shutil.copytree(finished["full"], tmp_path / "run")
    longer = {**kinds["full"], "output_dir": run, "trainer.max_steps": 5}
    unet = run / "model/unet/diffusion_pytorch_model.safetensors"
    unet.write_bytes(merged := save({"weight": torch.ones(2)}, {"format": "pt"}))
    assert "was changed after lit-dreambooth wrote it" in fit(longer, status=2).stderr
    assert unet.read_bytes() == merged

    unet.unlink()
    for name in ("model/README.md", "report.html", "config.yaml"):
        (run / name).write_text("# Mine.\n")
    fit(longer)
    for name in ("model/README.md", "report.html.orig", "config.yaml.orig"):
        assert (run / name).read_text() == "# Mine.\n"
    assert report(run)["steps"] == 5 and unet.exists()


def test_an_export_replaces_an_earlier_one_but_never_the_runs_base(fit, finished, tmp_path):
    base = tmp_path / "base"
    file = tmp_path / "dog.safetensors"
    for step in (3, 4):
        for kind, out in (("diffusers", base), ("single-file", file)):
            export.main(
                [str(finished["full"]), f"--checkpoint={step}", f"--format={kind}", f"--out={out}", "--overwrite"]
            )
    last = weights(finished["full"] / "model")
    assert all(value.equal(last[name]) for name, value in weights(base).items())
    assert "Trained for 4 steps" in file.with_suffix(".md").read_text()

    run = fit({"model.base": base, "model.lora_rank": 2, "data.class_prompt": None, "trainer.max_steps": 1}).run
    before = contents(base)
    for kind in ("diffusers", "diffusers-lora"):
        with pytest.raises(UserError, match=r"the run's own model\.base"):
            export.main([str(run), f"--format={kind}", f"--out={base}", "--overwrite"])
    assert contents(base) == before
