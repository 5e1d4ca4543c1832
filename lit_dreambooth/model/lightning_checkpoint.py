"""The module's part of Lightning's own .ckpt files, which docs/python.md describes.

Such a file holds the trained weights alone, since the rest is the base's. The optimizer's state is stored by parameter,
as in a run's checkpoints, so the file is the same under every strategy.
"""

from collections.abc import Mapping
from typing import Any

import torch
from lightning.pytorch import LightningDataModule, LightningModule
from torch import Tensor

from lit_dreambooth.errors import UserError
from lit_dreambooth.model.model import Model
from lit_dreambooth.model.network import Network
from lit_dreambooth.optim import optimizer_state
from lit_dreambooth.parallel import internals
from lit_dreambooth.parallel.strategy import Parallel
from lit_dreambooth.run import migrations
from lit_dreambooth.storage.secrecy import without_secrets
from lit_dreambooth.storage.tensorfile import Lazy

VERSION = 1
KEY = "lit_dreambooth"
PREFIX = "network."


def on_first_host(tensors: Mapping[str, Lazy], strategy: Parallel) -> dict[str, Tensor]:
    """Gives rank 0 the tensors, and the others nothing. Call on all ranks, which a sharded tensor needs."""
    found = {}
    for name, lazy in tensors.items():
        if strategy.ranks.rank == 0:
            # torch.save would keep a view a view, and the one step count of DeepSpeed's flat shard shared by all.
            found[name] = lazy.load().to("cpu", copy=True)
        elif strategy.shards_optimizer:
            lazy.load()
    return found


def sections_of(network: Network, strategy: Parallel) -> tuple[optimizer_state.Sections, dict[str, Any] | None]:
    """Gives the weights, and the optimizer's state and facts if there is an optimizer."""
    if strategy.optimizers:
        return optimizer_state.collect(network.trained(), strategy)
    return {"weights": {name: strategy.get_weight(weight) for name, weight in network.trained().items()}}, None


def store(checkpoint: dict[str, Any], model: Model) -> None:
    strategy = model.parallel
    sections, optimizer = sections_of(model.network, strategy)
    weights = on_first_host(sections.pop("weights"), strategy)
    others = {name: value for name, value in checkpoint["state_dict"].items() if not name.startswith(PREFIX)}
    checkpoint["state_dict"] = others | {PREFIX + name: weight for name, weight in weights.items()}
    checkpoint[KEY] = {"version": VERSION, **without_secrets(model.facts())}
    if model.data:
        checkpoint[KEY]["reading_version"] = model.data.reading_version
    for name in (LightningModule.CHECKPOINT_HYPER_PARAMS_KEY, LightningDataModule.CHECKPOINT_HYPER_PARAMS_KEY):
        if name in checkpoint:
            checkpoint[name] = without_secrets(checkpoint[name])
    if optimizer and "optimizer_states" in checkpoint:  # ModelCheckpoint(save_weights_only=True) wants none.
        sections["scaling"] = {name: Lazy.of(value) for name, value in strategy.get_scaling().items()}
        checkpoint["optimizer_states"] = []
        checkpoint[KEY]["optimizer"] = optimizer
        checkpoint[KEY]["tensors"] = {name: on_first_host(some, strategy) for name, some in sections.items()}


def look_ahead(model: Model) -> None:
    """The keys of the checkpoint that `fit` resumes must be known before the data is read, and before any refusal."""
    checkpoint = internals.checkpoint_to_come(model.trainer)
    if ours := checkpoint.get(KEY):
        model.spec.trained_with = ours["card"]["settings"]
        model.keep_model_of(migrations.of_ckpt(ours))
        keep_layers(checkpoint, model)
        if model.data:
            model.data.keep_reading_of(migrations.of_ckpt(ours))


def keep_layers(checkpoint: dict[str, Any], model: Model) -> None:
    """`load_from_checkpoint` builds the network before it shows the checkpoint, so that may have to be built again."""
    if not model.spec.lora or KEY not in checkpoint:
        return
    names = {name.removeprefix(PREFIX) for name in checkpoint["state_dict"] if name.startswith(PREFIX)}
    model.spec.keep_layers(checkpoint[KEY]["card"]["settings"], names)
    has_other_layers = model.loaded_by is not None and names != model.network.trained().keys()
    if has_other_layers and names == model.empty_network(torch.float32).trained().keys():
        del model.network
        model.loaded_by = None


def read(checkpoint: dict[str, Any], network: Network) -> dict[str, Any]:
    """Gives what `store` added, and completes the checkpoint's weights with the network's frozen ones."""
    ours: dict[str, Any] = checkpoint.get(KEY) or {}
    if not ours:
        raise UserError("This checkpoint was not saved by a DreamBooth module. Give a LoRA as model.lora_init.")
    if ours["version"] > VERSION:
        raise UserError(f"This checkpoint has format version {ours['version']}. Upgrade lit-dreambooth.")
    saved = {name: value.shape for name, value in checkpoint["state_dict"].items() if name.startswith(PREFIX)}
    wanted = {PREFIX + name: weight.shape for name, weight in network.trained().items()}
    if saved != wanted:
        raise UserError(
            "This checkpoint holds other weights than the module trains. Give the module the base, lora_rank, "
            "lora_targets and train_text_encoder that it was saved with, or use load_from_checkpoint."
        )
    checkpoint["state_dict"] = network.state_dict(prefix=PREFIX) | checkpoint["state_dict"]
    return ours


def restore_optimizer(ours: Mapping[str, Any], network: Network, strategy: Parallel) -> None:
    tensors = ours["tensors"]
    sections = {section: {name: Lazy.of(value) for name, value in some.items()} for section, some in tensors.items()}
    optimizer_state.restore(network.trained(), strategy, sections, ours["optimizer"])
    strategy.set_scaling(tensors["scaling"])
