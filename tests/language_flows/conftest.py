import pytest

from tests.language_flows import pipelines
from tests.language_flows.settings import RECIPES, SGD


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
