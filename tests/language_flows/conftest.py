import pytest

from tests.language_flows import pipelines
from tests.language_flows.settings import RECIPES, SGD


@pytest.fixture(scope="session")
def unequal_photos(mixed_photos, tmp_path_factory):
    """The usual pictures, with captions of 11 to 131 tokens."""
    folder = tmp_path_factory.mktemp("unequal")
    for number, picture in enumerate(sorted(mixed_photos.glob("*.png"))):
        (folder / picture.name).write_bytes(picture.read_bytes())
        (folder / f"{picture.stem}.txt").write_text("a sks thing" + " in one more picture" * number)
    return folder


@pytest.fixture(scope="session")
def keys_of(tiny_base, unequal_photos):
    return lambda name: {**pipelines.keys(tiny_base, name), "data.instance_data": unequal_photos}


@pytest.fixture(scope="session")
def alone(fit_here, keys_of):
    """alone(name, recipe) gives a run of one process, which takes one image in each pass."""
    runs = {}

    def find(name, recipe):
        if (name, recipe) not in runs:
            runs[name, recipe] = fit_here({**keys_of(name), **SGD, **RECIPES[recipe], "data.micro_batch_size": 1})
        return runs[name, recipe]

    return find
