"""What `generate` and `compare` have in common: from their flags to images."""

import argparse
import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from PIL.Image import Image

from lit_dreambooth.adapters.strength import at_strength
from lit_dreambooth.cli.opening import Opened
from lit_dreambooth.data.limits import BadSample
from lit_dreambooth.data.sources.text import decode
from lit_dreambooth.errors import UserError
from lit_dreambooth.quality.subjects import name_subject
from lit_dreambooth.settings import SampleSettings


def read_prompts(path: Path) -> list[str]:
    """One on each line. The DreamBooth data set's own file has them as Python's `format` calls."""
    try:
        text = decode(path.read_bytes(), path.name)
    except OSError as error:
        raise UserError(
            f"--prompts: cannot read {path} ({error.strerror}). Give a file with a prompt on each line."
        ) from None
    except BadSample as error:
        raise UserError(f"--prompts: {error}.") from None
    published = [prompt.replace("{0} {1}", "{subject}") for prompt in re.findall(r"^'(.*)'\.format\(", text, re.M)]
    lines = [" ".join(line.split()) for line in text.splitlines()]
    if prompts := list(dict.fromkeys(published or (line for line in lines if line and not line.startswith("#")))):
        return prompts
    raise UserError(f"--prompts: {path} holds no prompt. Write one on each line.")


def asked_prompts(own: argparse.Namespace) -> list[str]:
    return list(dict.fromkeys([*own.prompt, *(read_prompts(own.prompts) if own.prompts else ())]))


def with_subject(templates: Sequence[str], opened: Opened) -> list[str]:
    """Puts the run's trigger or instance prompt in the place of {subject} and [trigger]."""
    data = opened.trainer.data
    known = (opened.saved and opened.saved.manifest.get("triggers")) or opened.prompts
    return name_subject(templates, data.instance_prompt, data.trigger, known)


def settings_for(own: argparse.Namespace, opened: Opened) -> SampleSettings:
    given = {
        name: value for name in ("steps", "guidance_scale", "sampler") if (value := getattr(own, name)) is not None
    }
    return opened.model.resolved_samples(replace(opened.trainer.settings.samples, **given))


def seeds_of(own: argparse.Namespace) -> range:
    return range(own.seed, own.seed + own.count)


def sample(own: argparse.Namespace, opened: Opened, prompts: Sequence[str]) -> dict[str, list[Image]]:
    model = opened.model
    if any(side % model.family.size_multiple for side in own.size or ()):
        raise UserError(f"--size must be multiples of {model.family.size_multiple}.")
    model.check_strength(own.lora_scale)
    sampler = model.sampler(settings_for(own, opened))
    (negative,) = with_subject([own.negative_prompt], opened)
    sampler.check_negative(negative)
    opened.load([negative, *prompts])
    wanted = dict.fromkeys(prompts, seeds_of(own))
    with at_strength(model.network, own.lora_scale):
        return model.generator().generate(wanted, sampler, own.size or model.square, negative)
