"""Writes a model as a run's model/ holds it: a LoRA, or a whole pipeline, with its card."""

import re
from collections.abc import Mapping

from lit_dreambooth.adapters.adapter import Adapter
from lit_dreambooth.export import pipeline
from lit_dreambooth.export.card import Card
from lit_dreambooth.families.contract import Family
from lit_dreambooth.run import CARD, Run, names
from lit_dreambooth.run.record import RECORD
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
        run.write(f"{folder}/{CARD}", card.text())


def open_destination(location: str, is_lora: bool) -> Run:
    """Gives a folder of the user's choice, unless a model written there would replace files that are not ours."""
    out = Run(location, "path")
    out.check_writable()
    out.refuse(out.foreign([re.escape(RECORD), *names.model_files("", is_lora)], changed_too=True))
    return out
