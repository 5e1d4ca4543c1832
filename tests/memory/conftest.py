import pytest

from tests.language_flows import pipelines
from tests.language_flows.settings import LORA, SGD


@pytest.fixture(scope="session")
def lora_of(tiny_base):
    """lora_of(family) gives the settings of a short LoRA run."""

    def settings(name):
        base = pipelines.keys(tiny_base, name) if name in pipelines.CLASSES else {"model.base": tiny_base(name)}
        return {**base, **SGD, **LORA}

    return settings


@pytest.fixture(scope="session")
def plain(fit_here, lora_of):
    """plain(family, quantize) gives that run, with nothing offloaded or recomputed."""
    runs = {}

    def find(name, quantize=None):
        if (name, quantize) not in runs:
            runs[name, quantize] = fit_here({**lora_of(name), "model.quantize": quantize})
        return runs[name, quantize]

    return find
