"""`lit-dreambooth generate`: PNG images from a run or a LoRA."""

import io
import itertools
import os
import re
import sys

from lit_dreambooth.cli import opening
from lit_dreambooth.cli.commands import parsers, sampling
from lit_dreambooth.data.images import marks
from lit_dreambooth.errors import UserError
from lit_dreambooth.run import Run


def _free_name(stem: str, taken: set[str]) -> str:
    """`taken` holds names in lower case, since some file systems do not tell the cases apart."""
    names = itertools.chain([f"{stem}.png"], (f"{stem}-{number}.png" for number in itertools.count(1)))
    return next(name for name in names if name not in taken)


def main(argv: list[str]) -> None:
    own, rest = parsers.generate().parse_known_args(argv)
    templates = sampling.asked_prompts(own)
    if not templates:
        raise UserError("There is no prompt. Give --prompt 'a photo of sks dog', or a file of them as --prompts.")
    out = Run(own.out, "--out")
    out.check_writable()
    opened = opening.open_model(own, rest, "generate", foreign=opening.is_model(own.run))
    generated = sampling.sample(own, opened, opened.module.sampling.with_subject(templates), own.lora_scale)
    samples = sampling.settings_for(own, opened)
    more = f", Sampler: {samples.sampler}" if samples.sampler else ""
    more += f", LoRA scale: {own.lora_scale:g}" if own.lora_scale != 1 else ""
    taken = {name.lower() for name in out.names()}
    for prompt, images in generated.items():
        nameable = os.fsdecode(prompt.lower().encode(sys.getfilesystemencoding(), "ignore"))
        words = "-".join(re.findall(r"\w+", nameable))[:48] or "image"
        for seed, image in zip(sampling.seeds_of(own), images, strict=True):
            name = _free_name(f"{words}-{seed}", taken)
            taken.add(name)
            notes = marks.marked("sample")
            settings = f"Steps: {samples.steps}, CFG scale: {samples.guidance_scale}, Seed: {seed}{more}"
            notes.add_itxt("parameters", f"{prompt}\n{settings}")
            png = io.BytesIO()
            image.save(png, "PNG", pnginfo=notes)
            out.write(name, png.getvalue())
            print(f"{out.name}/{name}")
