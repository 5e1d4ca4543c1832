import pytest
from PIL import Image, ImageOps

from tests.data.fakes import picture
from tests.editing import pipelines
from tests.language_flows.settings import RECIPES, SGD


@pytest.fixture(scope="session")
def pairs(tmp_path_factory):
    """Five results in two shapes, each with a reference of its shape at another size, and with a square one."""
    root = tmp_path_factory.mktemp("pairs")
    for folder in ("after", "before", "other", "masks"):
        (root / folder).mkdir()
    for number, size in enumerate([(150, 70)] * 3 + [(70, 150)] * 2):
        before = picture(number, (2 * size[0], 2 * size[1]))
        before.save(root / f"before/{number}.jpg")
        ImageOps.invert(before.resize(size)).save(root / f"after/{number}.png")
        (root / f"after/{number}.txt").write_text("invert it" + " once more" * number)
        picture(10 + number, (96, 96)).save(root / f"other/{number}.png")
        Image.linear_gradient("L").resize(size).save(root / f"masks/{number}.png")
    return root


@pytest.fixture(scope="session")
def keys_of(tiny_base, pairs):
    return lambda name: pipelines.keys(tiny_base, pairs, name)


@pytest.fixture(scope="session")
def mixed(keys_of, unequal_photos):
    """mixed(name, recipe): edits beside plain images and class images, with flips and crops."""

    def settings(name, recipe):
        others = {"data.subjects": [{"instance_data": str(unequal_photos)}], "data.global_batch_size": 4}
        others |= {"data.class_prompt": "a thing", "data.num_class_images": 3, "data.resolution": 64}
        others |= {"data.random_flip": True, "data.random_crop": True, "data.min_bucket_size": 32}
        return {**keys_of(name), **SGD, **RECIPES[recipe], **others}

    return settings


@pytest.fixture(scope="session")
def alone(fit_here, mixed):
    """alone(name, recipe) gives that run in one process, which takes one image in each pass."""
    runs = {}

    def find(name, recipe):
        if (name, recipe) not in runs:
            runs[name, recipe] = fit_here({**mixed(name, recipe), "data.micro_batch_size": 1})
        return runs[name, recipe]

    return find
