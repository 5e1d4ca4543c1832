"""kohya's folder rules and optimizer defaults. With a checkout in KOHYA, its own code is asked what it computes."""

import argparse
import ast
import importlib
import logging
import os
from pathlib import Path

import pytest
import torch
import transformers
from PIL import Image

from lit_dreambooth import DreamBoothDataModule
from lit_dreambooth.data.ranks import OneRank
from lit_dreambooth.errors import UserError
from lit_dreambooth.optim.optimizers import OptimizerSpec
from tests.convert.converting import convert

COMMAND = "train_network.py --network_module networks.lora --network_train_unet_only --resolution 32"
FOLDERS = {"10_sks dog": (10, "sks dog"), "100_OHWX": (100, "OHWX"), "2024_a_trip": (2024, "a_trip"), "03_x": (3, "x")}
UNUSED = ("rejects", "0_off", "1.5_half", "10_sks dog/inner", ".")
OPTIMIZERS = {
    "Prodigy": ("Prodigy", {"weight_decay": 0, "use_bias_correction": False, "safeguard_warmup": False}),
    "Adafactor": ("Adafactor", {"relative_step": True, "scale_parameter": True}),
    "DAdaptAdam": ("DAdaptAdam", {"decouple": False}),
    "AdamW": ("AdamW", {"weight_decay": 0.01}),
    "SGDNesterov": ("SGD", {"momentum": 0.9, "nesterov": True}),
    "RMSprop": ("RMSprop", {"alpha": 0.99}),
}
needs_kohya = pytest.mark.skipif("KOHYA" not in os.environ, reason="needs a checkout of sd-scripts in KOHYA")


def kohyas(file, name):
    """Gives one of its functions, without the imports of its module."""
    source = ast.parse(Path(os.environ["KOHYA"], file).read_text(encoding="utf-8"))
    function = next(node for node in source.body if getattr(node, "name", None) == name)
    names = {"logger": logging.getLogger("kohya"), "Path": Path, "ast": ast, "importlib": importlib}
    names |= {"torch": torch, "transformers": transformers, "Optimizer": torch.optim.Optimizer}
    exec(f"from __future__ import annotations\n{ast.unparse(function)}", names)
    return names[name]


@pytest.fixture
def images(tmp_path):
    for number, name in enumerate((*FOLDERS, *UNUSED)):
        (tmp_path / "img" / name).mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (32, 32), (number, 0, 0)).save(tmp_path / "img" / name / "a.png")
    (tmp_path / "img/10_sks dog/a.txt").write_text("kohya reads this only with caption_extension")
    return tmp_path / "img"


def indexed(images, tmp_path):
    found, _ = convert(tmp_path, a=f"{COMMAND} --train_data_dir {images} --dataset_repeats 1")
    data = DreamBoothDataModule(**found["data"], cache_dir=str(tmp_path / "cache"))
    data.check()
    data.index(resolution=32, size_multiple=8, seed=0, ranks=OneRank())
    return data


def counted(data):
    samples = data.instances
    return {
        Path(samples.key(n)).parent.name: (samples.repeats[n], str(samples.caption(n))) for n in range(len(samples))
    }


def test_folders_count_as_in_kohya(images, tmp_path):
    data = indexed(images, tmp_path)
    assert counted(data) == FOLDERS
    assert any("rejects" in warning and "lie in no folder" in warning for warning in data.warnings())
    with pytest.raises(UserError, match="has no folder of images with a name like"):
        indexed(images / "rejects", tmp_path)


@needs_kohya
def test_kohyas_own_code_counts_the_folders_alike(images, tmp_path):
    subsets = kohyas("library/config_util.py", "generate_dreambooth_subsets_config_by_subdirs")(str(images))
    theirs = {Path(one["image_dir"]).name: (one["num_repeats"], one["class_tokens"]) for one in subsets}
    assert counted(indexed(images, tmp_path)) == theirs


def stepped(build):
    weight = torch.nn.Parameter(torch.linspace(-1, 1, 64).view(8, 8))
    optimizer = build([{"params": [weight]}])
    for step in range(20):
        weight.grad = (weight.detach() + step % 3).sin()
        optimizer.step()
    return optimizer, weight.detach()


def ours(tmp_path, name, rate):
    found, _ = convert(tmp_path, a=f"{COMMAND} --optimizer_type {name} --learning_rate {rate}")
    spec = OptimizerSpec(found["model.optimizer"], found.get("model.optimizer_args"))
    return stepped(lambda groups: spec.build([groups[0] | {"lr": found.get("model.learning_rate", 1e-4)}]))


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_an_optimizer_with_no_arguments_has_kohyas_defaults(tmp_path, name):
    optimizer, _ = ours(tmp_path, name, 1)
    kind, defaults = OPTIMIZERS[name]
    assert type(optimizer).__name__ == kind and defaults.items() <= optimizer.defaults.items()


@needs_kohya
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_kohyas_own_optimizer_makes_the_same_steps(tmp_path, name):
    rate = 1.0 if name in ("Prodigy", "DAdaptAdam") else 0.01
    off = dict.fromkeys(["use_8bit_adam", "use_lion_optimizer", "fused_backward_pass", "optimizer_args"])
    off |= dict.fromkeys(["optimizer_schedulefree_wrapper", "lr_scheduler", "max_grad_norm"])
    arguments = argparse.Namespace(optimizer_type=name, learning_rate=rate, **off)
    _, theirs = stepped(lambda groups: kohyas("library/train_util.py", "get_optimizer")(arguments, groups)[2])
    start = torch.linspace(-1, 1, 64).view(8, 8)
    assert (ours(tmp_path, name, rate)[1] - theirs).norm() < 1e-3 * (theirs - start).norm()
