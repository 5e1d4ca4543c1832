"""A GPU runs the VAE and the maker of the class images on batches, with the results of single images."""

import json
import os
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import twin
from lit_dreambooth.families.vae import Vae
from lit_dreambooth.quality.sampling import Sampler
from tests.in_process import SGD
from tests.running import disagreement
from tests.twins import ON_GPU, needs_twin

pytestmark = needs_twin


class NoteBatches:
    """Starts the twin, and notes the size of each batch. One of over `most` images runs out of memory in the VAE."""

    def __init__(self, file, most=100):
        self.file = file
        self.most = most

    def __call__(self):
        twin.start()
        self.sizes = {"encode": [], "decode": [], "sample": []}
        for owner, name, place in ((Vae, "encode", 2), (Vae, "decode", 2), (Sampler, "sample", 3)):
            setattr(owner, name, self.noted(getattr(owner, name), name, place))

    def noted(self, method, name, place):
        def run(*arguments):
            count = len(arguments[place])
            if count > self.most and name != "sample":
                raise torch.OutOfMemoryError("CUDA out of memory.")
            self.sizes[name].append(count)
            Path(self.file).write_text(json.dumps(self.sizes))
            return method(*arguments)

        return run


@pytest.fixture(scope="module")
def train(fit, tmp_path_factory):
    def run(settings, most=None):
        folder = tmp_path_factory.mktemp("batches")
        usual = {**SGD, "data.cache_dir": folder, "data.class_data": folder / "class", "data.num_class_images": 64}
        usual |= {"data.buckets": False, "trainer.precision": "32-true", "model.class_image_steps": 1}
        if most is None:
            return fit({**usual, **settings}).run, folder, None
        result = fit({**usual, **ON_GPU, **settings}, before=NoteBatches(folder / "sizes.json", most))
        return result.run, folder, json.loads((folder / "sizes.json").read_text())

    return run


@pytest.fixture(scope="module")
def on_cpu(train):
    return train({})


def pictures(folder):
    names = sorted(name for name in os.listdir(folder / "class") if name.endswith(".png"))
    return np.stack([np.asarray(Image.open(folder / "class" / name), int) for name in names])


@pytest.mark.parametrize(("most", "largest"), [(100, 16), (1, 1)], ids=["with room", "out of memory"])
def test_batches_give_the_cpus_class_images_and_model(train, on_cpu, tiny_base, most, largest):
    run, folder, sizes = train({}, most)
    assert sizes["sample"] == [4] * 16 and sizes["decode"] == [min(4, largest)] * (64 // min(4, largest))
    assert max(sizes["encode"]) == largest and sum(sizes["encode"]) == 7 + 12
    assert np.abs(pictures(folder) - pictures(on_cpu[1])).max() <= 1
    assert disagreement(on_cpu[0], run, tiny_base()) < 1e-3


def test_with_no_cache_a_pass_is_one_batch(train):
    _, _, sizes = train({"data.cache": "off", "data.micro_batch_size": 6, "data.num_class_images": 3}, most=100)
    assert sizes["encode"] == [6] * 4
