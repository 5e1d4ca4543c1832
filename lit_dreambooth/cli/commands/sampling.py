"""What `generate` and `compare` have in common: from their flags to images."""

import argparse
import re
from collections.abc import Sequence
from dataclasses import replace
from itertools import islice
from pathlib import Path

from PIL.Image import Image

from lit_dreambooth.cli.opening import Opened
from lit_dreambooth.data.limits import BadSample
from lit_dreambooth.data.sources.text import decode
from lit_dreambooth.errors import UserError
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


def settings_for(own: argparse.Namespace, opened: Opened) -> SampleSettings:
    given = {name: getattr(own, name) for name in ("steps", "guidance_scale", "sampler")}
    samples = replace(opened.settings.samples, **{name: value for name, value in given.items() if value is not None})
    return opened.module.sampling.resolved_samples(samples)


def seeds_of(own: argparse.Namespace) -> range:
    return range(own.seed, own.seed + own.count)


def sample(own: argparse.Namespace, opened: Opened, prompts: Sequence[str], strength: float) -> dict[str, list[Image]]:
    sampling = opened.module.sampling
    multiple = opened.model.family.size_multiple
    if any(side % multiple for side in own.size or ()):
        raise UserError(f"--size must be multiples of {multiple}.")
    sampling.check_strength(strength)
    sampling.sampler(settings_for(own, opened)).check_negative(own.negative_prompt)
    prompts = list(dict.fromkeys(prompts))
    names = ("count", "seed", "steps", "guidance_scale", "size", "negative_prompt", "sampler", "references")
    images = iter(opened.generate(prompts, lora_scale=strength, **{name: getattr(own, name) for name in names}))
    return {prompt: list(islice(images, own.count)) for prompt in prompts}
