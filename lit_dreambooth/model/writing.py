"""Writes a model as a run's model/ holds it: a LoRA, or a whole pipeline, with its card."""

import re
from collections.abc import Mapping
from pathlib import Path

from lit_dreambooth.adapters.adapter import Adapter
from lit_dreambooth.errors import UserError
from lit_dreambooth.export import pipeline
from lit_dreambooth.export.card import Card
from lit_dreambooth.families.contract import Family
from lit_dreambooth.model import lightning_checkpoint
from lit_dreambooth.model.model import Model
from lit_dreambooth.run import CARD, Run, names, recognition
from lit_dreambooth.run.record import RECORD
from lit_dreambooth.storage import shipped
from lit_dreambooth.storage.tensorfile import Lazy


def write_model(
    run: Run, name: str, family: Family, weights: Mapping[str, Lazy], adapter: Adapter | None, card: Card
) -> None:
    """Replaces the folder of that name. With no adapter, the weights are the base's own."""
    with run.replace_folder(name) as folder:
        if adapter:
            adapter.write(run, folder, family, weights, card)
        else:
            pipeline.write(run, folder, family, weights)
        run.write(f"{folder}/{CARD}", recognition.sealed(card.text()))


def write(model: Model, location: str, weights: Mapping[str, Lazy]) -> None:
    """Writes those trained weights into a folder of the user's choice, unless that would replace files of theirs."""
    out = Run(location, "path")
    out.check_writable()
    out.refuse(out.foreign([re.escape(RECORD), *names.model_files("", bool(model.spec.lora))], changed_too=True))
    for key, source in model.spec.locations():
        if not out.is_remote and Path(out.root).resolve() == Path(shipped.resolve(source)).resolve():
            raise UserError(f"{location} is the model's own {key}. Export to another folder.")
    write_model(out, "", model.family, weights, model.spec.lora, model.card)


def export(model: Model, location: str, ema: bool) -> None:
    """Writes the weights as they are now, or their moving average. Call it on all ranks."""
    strategy = model.parallel
    strategy.settle()
    sections, _ = lightning_checkpoint.sections_of(model.network, strategy)
    weights = sections.get("ema" if ema else "weights")
    if not weights:
        raise UserError("There is no moving average to export. Train with ema_decay, or leave out `ema`.")
    if strategy.shards_optimizer:
        gathered = lightning_checkpoint.on_first_host(weights, strategy)
        weights = {name: Lazy.of(weight) for name, weight in gathered.items()}
    strategy.ranks.first(lambda: write(model, location, weights))
