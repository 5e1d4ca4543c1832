"""Holds a finished draft to the rules that `fit` has, so that what is printed runs."""

from types import SimpleNamespace
from typing import Literal, get_args, get_origin

from lit_dreambooth.convert.draft import OUR_DEFAULTS, Draft
from lit_dreambooth.errors import UserError
from lit_dreambooth.settings import limits
from lit_dreambooth.settings.model import ModelKeys, check_together


def _check_values(draft: Draft) -> None:
    values = {key: value for key, (value, _) in draft.values.items()}
    limits.check(values)
    model = {
        key.removeprefix("model."): value for key, value in (OUR_DEFAULTS | values).items() if key.startswith("model.")
    }
    for name, hint in ModelKeys.own_hints().items():
        if get_origin(hint) is Literal and model[name] not in get_args(hint):
            raise UserError(f"model.{name} is {model[name]}, but must be one of {', '.join(get_args(hint))}.")
    check_together(SimpleNamespace(**model))


def check(draft: Draft) -> None:
    try:
        _check_values(draft)
    except UserError as error:
        key = str(error).split()[0].rstrip(":")
        source = f" It comes from {draft.values[key][1]}." if key in draft.values else ""
        raise UserError(f"These settings give a config that cannot run: {error}{source}") from None
    trains = any(key.startswith("model.") for key in draft.values)
    if trains and not (draft.get("data.instance_data") or draft.get("data.subjects")):
        draft.to_do.append("these settings name no folder of images, so add --data.instance_data FOLDER.")
