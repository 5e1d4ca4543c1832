"""`lit-dreambooth generate`: PNG images from a run."""

import io
import itertools
import re
from dataclasses import replace

from PIL.PngImagePlugin import PngInfo

from lit_dreambooth.cli import opening
from lit_dreambooth.cli.arguments import OwnFlags
from lit_dreambooth.commands.flags import TYPES
from lit_dreambooth.errors import UserError
from lit_dreambooth.run import Run


def _free_name(stem: str, taken: set[str]) -> str:
    """`taken` holds names in lower case, since some file systems do not tell the cases apart."""
    names = itertools.chain([f"{stem}.png"], (f"{stem}-{number}.png" for number in itertools.count(1)))
    return next(name for name in names if name not in taken)


def main(argv: list[str]) -> None:
    parser = OwnFlags("generate", "Sample from a run, which may still be training.")
    opening.add_flags(parser)
    parser.add_argument(
        "--prompt", action="append", required=True, help="Sample this prompt. The flag may be repeated."
    )
    parser.add_argument("--out", required=True, metavar="DIR", help="Write the images to this folder.")
    parser.add_argument("--negative_prompt", default="", help="Guide the images away from this prompt.")
    parser.add_argument(
        "--count",
        type=TYPES["generate"]["--count"],
        default=4,
        help="Sample this many images of each prompt (default: 4).",
    )
    parser.add_argument(
        "--seed",
        type=TYPES["generate"]["--seed"],
        default=0,
        help="Start each prompt's seeds at this one (default: 0).",
    )
    parser.add_argument(
        "--steps",
        type=TYPES["generate"]["--steps"],
        help="Sample in this many steps (default: the run's samples.steps).",
    )
    parser.add_argument(
        "--guidance_scale",
        type=TYPES["generate"]["--guidance_scale"],
        help="Sample with this guidance scale (default: the run's samples.guidance_scale).",
    )
    parser.add_argument(
        "--size",
        type=TYPES["generate"]["--size"],
        nargs=2,
        metavar=("WIDTH", "HEIGHT"),
        help="Sample images of this size (default: the run's).",
    )
    own, rest = parser.parse_known_args(argv)
    out = Run(own.out, "--out")
    out.check_writable()
    opened = opening.open_model(own, rest, "generate")
    family = opened.model.family
    if any(side % family.size_multiple for side in own.size or ()):
        raise UserError(f"--size must be multiples of {family.size_multiple}.")
    opened.load([own.negative_prompt, *own.prompt])
    seeds = range(own.seed, own.seed + own.count)
    given = {name: value for name in ("steps", "guidance_scale") if (value := getattr(own, name)) is not None}
    samples = opened.model.resolved_samples(replace(opened.trainer.settings.samples, **given))
    sampler = opened.model.sampler(samples)
    size = own.size or opened.model.square
    generated = opened.model.generator().generate(dict.fromkeys(own.prompt, seeds), sampler, size, own.negative_prompt)
    taken = {name.lower() for name in out.names()}
    for prompt, images in generated.items():
        words = "-".join(re.findall(r"\w+", prompt.lower()))[:48] or "image"
        for seed, image in zip(seeds, images, strict=True):
            name = _free_name(f"{words}-{seed}", taken)
            taken.add(name)
            notes = PngInfo()
            settings = f"Steps: {samples.steps}, CFG scale: {samples.guidance_scale}, Seed: {seed}"
            notes.add_itxt("parameters", f"{prompt}\n{settings}")
            png = io.BytesIO()
            image.save(png, "PNG", pnginfo=notes)
            out.write(name, png.getvalue())
            print(f"{out.name}/{name}")
