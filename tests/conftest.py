import itertools
import os
import sys
from fnmatch import fnmatchcase
from pathlib import Path

os.environ["OMP_NUM_THREADS"] = "1"  # The thread count changes the order of sums, and tests compare bits.
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
os.environ.update(NO_GCE_CHECK="true", AWS_EC2_METADATA_DISABLED="true")  # No client asks a metadata server.
os.environ.setdefault("HF_HOME", str(Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "huggingface"))

import numpy as np
import pytest
import torch
from PIL import Image

from lit_dreambooth.errors import UserError
from lit_dreambooth.system import libraries
from lit_dreambooth.weights.source import ModelSource
from tests import containment
from tests.running import Started, flags

libraries.import_bitsandbytes()

ROOT = Path(__file__).parent.parent
REAL_PHOTOS = ROOT.parent / "shared" / "photos"


def pytest_addoption(parser):
    parser.addoption("--slow", action="store_true", help="also run the tests that CI has no time for")


def pytest_configure(config):
    containment.claim_descendants()
    is_worker = hasattr(config, "workerinput") or not getattr(config.option, "numprocesses", None)
    # CUDA's driver maps far more than it uses.
    if is_worker and sys.platform == "linux" and not torch.cuda.is_available():
        containment.cap_memory()


def pytest_unconfigure(config):
    """This also ends what a worker that crashed has left."""
    containment.end(containment.owned())


@pytest.fixture(scope="module", autouse=True)
def end_what_the_module_leaves():
    with containment.ending_what_is_left():
        yield


@pytest.fixture(autouse=True)
def end_what_the_test_leaves():
    with containment.ending_what_is_left():
        yield


def is_slow(item):
    """`slow(PATTERN, ...)` holds for the cases whose ids match one, and `slow(but=[PATTERN, ...])` for all others."""
    case = item.callspec.id if hasattr(item, "callspec") else ""

    def matches(patterns):
        return any(fnmatchcase(case, pattern) for pattern in patterns)

    markers = item.iter_markers("slow")
    return any(matches(marker.args or "*") and not matches(marker.kwargs.get("but", ())) for marker in markers)


def pytest_collection_modifyitems(config, items):
    for item in items:
        if is_slow(item) and not config.getoption("slow"):
            item.add_marker(pytest.mark.skip(reason="runs with --slow"))
        if "gpu" in item.keywords and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="needs a CUDA device"))


@pytest.fixture(scope="session", autouse=True)
def cache_home(tmp_path_factory):
    os.environ["XDG_CACHE_HOME"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session")
def small_models(served):
    """These flags give `prepare` real models that suit a CPU."""
    names = {"captioner": "HuggingFaceTB/SmolVLM-256M-Instruct", "detector": "google/owlvit-base-patch32"}
    names |= {"segmenter": "facebook/sam2.1-hiera-tiny", "encoder": "facebook/dinov2-small"}
    return [f"--{flag}={served(name)}" for flag, name in names.items()]


@pytest.fixture(scope="session")
def real_photos():
    if not REAL_PHOTOS.is_dir():
        pytest.skip("needs the DreamBooth data set's photos in ../shared/photos")
    return REAL_PHOTOS


@pytest.fixture(scope="session")
def subject_photos(tmp_path_factory):
    """The real photos where they are present, and else random pictures in their folders. Their content is not used."""
    if REAL_PHOTOS.is_dir():
        return REAL_PHOTOS
    root, rng = tmp_path_factory.mktemp("subjects"), np.random.default_rng(0)
    for subject, number in itertools.product(("dog", "dog2", "teapot"), range(5)):
        (root / subject).mkdir(exist_ok=True)
        coarse = Image.fromarray(rng.integers(0, 256, (8, 8, 3), dtype=np.uint8))
        coarse.resize((1024, 1024), Image.Resampling.BICUBIC).save(root / subject / f"0{number}.jpg")
    return root


@pytest.fixture(scope="session")
def served():
    """served(name) downloads a model and gives its name. It skips the test if the hub will not give the model."""

    def fetch(name):
        try:
            ModelSource(name).weight_files("")
        except UserError as error:
            pytest.skip(f"needs {name} from the hub: {error}")
        return name

    return fetch


@pytest.fixture(scope="session")
def tiny_base(tmp_path_factory):
    """tiny_base("sd1"), "sd2", "sdxl", "sd3", "flux" or a name in random_language_flows: a 32 px pipeline."""
    root = tmp_path_factory.mktemp("bases")

    def folder(family="sd1"):
        if not (root / family).exists():
            import random_language_flows
            import random_models

            maker = random_language_flows if family in random_language_flows.BUILDERS else random_models
            maker.tiny(family).save_pretrained(str(root / family))
        return root / family

    return folder


@pytest.fixture(scope="session")
def mixed_photos(tmp_path_factory):
    """Seven captioned pictures in three shapes."""
    folder, rng = tmp_path_factory.mktemp("photos"), np.random.default_rng(0)
    for number, size in enumerate([(48, 48)] * 3 + [(64, 40)] * 2 + [(40, 64)] * 2):
        coarse = Image.fromarray(rng.integers(0, 256, (4, 4, 3), dtype=np.uint8))
        coarse.resize(size, Image.Resampling.BICUBIC).save(folder / f"{number}.png")
        (folder / f"{number}.txt").write_text(f"a sks thing number {number}")
    return folder


@pytest.fixture(scope="session")
def unequal_photos(mixed_photos, tmp_path_factory):
    """The usual pictures, with captions of 11 to 131 tokens."""
    folder = tmp_path_factory.mktemp("unequal")
    for number, picture in enumerate(sorted(mixed_photos.glob("*.png"))):
        (folder / picture.name).write_bytes(picture.read_bytes())
        (folder / f"{picture.stem}.txt").write_text("a sks thing" + " in one more picture" * number)
    return folder


@pytest.fixture(scope="session")
def gradient_masks(unequal_photos, tmp_path_factory):
    folder = tmp_path_factory.mktemp("masks")
    for picture in unequal_photos.glob("*.png"):
        Image.linear_gradient("L").resize(Image.open(picture).size).save(folder / picture.name)
    return folder


@pytest.fixture(scope="session")
def command(tmp_path_factory):
    """command("inspect", ..., ranks=1) starts `lit-dreambooth inspect ...`; `.wait()` gives its Result."""
    scratch = tmp_path_factory.mktemp("logs")
    return lambda *argv, **options: Started([str(argument) for argument in argv], scratch, **options)


@pytest.fixture(scope="session")
def usual(tiny_base, mixed_photos):
    """A short run with mixed buckets and prior preservation."""
    return {
        "model.base": tiny_base("sd1"),
        "model.learning_rate": 1e-3,
        "model.class_image_steps": 2,
        "data.instance_data": mixed_photos,
        "data.class_prompt": "a thing",
        "data.num_class_images": 3,
        "data.global_batch_size": 3,
        "data.micro_batch_size": 2,
        "samples.prompts": [],
        "trainer.accelerator": "cpu",
        "trainer.max_steps": 4,
    }


@pytest.fixture(scope="session")
def fit(command, usual, tmp_path_factory):
    """fit({key: value}, ranks=1) runs `fit` with the usual settings but those. The Result's `run` is its folder."""
    root, numbers = tmp_path_factory.mktemp("runs"), itertools.count()

    def run(settings=None, status=0, **options):
        settings = {"output_dir": root / str(next(numbers)), **usual, **(settings or {})}
        result = command("fit", *flags(settings), **options).wait()
        assert status is None or result.status == status, result.stderr
        result.run = settings["output_dir"]
        return result

    return run


@pytest.fixture(scope="session")
def fit_here(usual, tmp_path_factory):
    """fit_here({key: value}) trains as `fit` does, but in this process, and gives the run's folder."""

    def run(settings, folder=None, **options):
        from tests.in_process import train_run

        folder = folder or tmp_path_factory.mktemp("run")
        train_run({**usual, **settings}, folder, **options)
        return folder

    return run


@pytest.fixture(scope="session")
def validating(tmp_path_factory):
    """Settings that score every second step with a small random CLIP."""
    from tests.encoders import write_clip

    quick = {"validation.images_per_prompt": 2, "validation.prompts": ["{subject}", "<b>{subject}</b> at sea"]}
    clip = write_clip(tmp_path_factory.mktemp("clip"))
    return {**clip, **quick, "validation.every": 2, "validation.max_share": 1, "samples.steps": 2}
