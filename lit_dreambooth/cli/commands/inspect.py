"""`lit-dreambooth inspect`: what `fit` would read."""

import argparse
import io
import json
import os
import sys

from lit_dreambooth.cli.commands import parsers
from lit_dreambooth.cli.lightning_cli import DreamBoothCLI
from lit_dreambooth.data import preview
from lit_dreambooth.data.images import marks
from lit_dreambooth.data.limits import MAX_FILE_BYTES, BadSample, check_size
from lit_dreambooth.data.ranks import OneRank
from lit_dreambooth.data.sources import files
from lit_dreambooth.data.sources.remarks import NAMES_KEPT
from lit_dreambooth.datamodule import DreamBoothDataModule
from lit_dreambooth.errors import UserError
from lit_dreambooth.run import Run, checkpoint
from lit_dreambooth.storage import cache_root, redact, shipped, write_atomic
from lit_dreambooth.system.console import printable
from lit_dreambooth.weights.opening import native_geometry

GEOMETRY_WITHOUT_MODEL = (512, 8)
MOST_SKIPS_SHOWN = 50


def _parse(argv: list[str]) -> tuple[argparse.Namespace, list[str]]:
    """Our own flags, and the rest with SOURCE as the config key that it stands for."""
    own, rest = parsers.inspect().parse_known_args(argv)
    # Every config key takes one value, so a word that follows no bare key is SOURCE.
    for place, word in enumerate(rest):
        follows_key = place > 0 and rest[place - 1].startswith("-") and "=" not in rest[place - 1]
        if not word.startswith("-") and not follows_key:
            return own, [*rest[:place], *rest[place + 1 :], f"--data.instance_data={word}"]
    return own, rest


def _flaws(data: DreamBoothDataModule) -> dict[str, list[str]]:
    return preview.find_flaws(data.instances, data.store, data.options)


def _print_json(data: DreamBoothDataModule) -> None:
    """Sample by sample, since there may be millions."""
    print("{", end="")
    for name, samples in {"samples": data.trained_instances, "class_samples": data.classes}.items():
        print(f'"{name}": [', end="")
        for number, sample in enumerate(preview.describe(samples)):
            print("," if number else "")
            print(json.dumps(sample), end="")
        print("],")
    skipped = [{"key": skip.key, "reason": skip.reason} for skip in data.skipped]
    unused = [{"key": name, "reason": f"{why.what}. {why.advice}"} for name, why in data.remarks.unused()]
    rest = {"skipped": skipped, "unused": unused, "warnings": data.warnings(NAMES_KEPT), "problems": data.problems}
    rest["flaws"] = [{"key": key, "flaws": some} for key, some in _flaws(data).items()]
    to_generate = [{"bucket": size, "images": count} for size, count in data.class_images_to_generate.items()]
    print(json.dumps({"class_images_to_generate": to_generate, **rest})[1:])


def _listed(title: str, lines: list[str]) -> list[str]:
    more = [f"and {len(lines) - MOST_SKIPS_SHOWN:,} more, which --json lists"] if lines[MOST_SKIPS_SHOWN:] else []
    return [title, *(f"  {line}" for line in [*lines[:MOST_SKIPS_SHOWN], *more])] if lines else []


def _print_text(data: DreamBoothDataModule) -> None:
    blocks = [data.summary()]
    for title, samples in {"Instance images": data.trained_instances, "Class images": data.classes}.items():
        if len(samples):
            blocks.append([title, *preview.bucket_table(samples)])
    to_generate = data.class_images_to_generate
    if to_generate:
        blocks.append(["Class images from the base model", *preview.count_table(to_generate)])
    blocks.append(_listed("Skipped", [f"{skip.key}: {skip.reason}" for skip in data.skipped]))
    blocks.append(_listed("Could spoil the run", [f"{key}: {'; '.join(some)}" for key, some in _flaws(data).items()]))
    blocks.append([f"Warning: {warning}" for warning in data.warnings(MOST_SKIPS_SHOWN)])
    if any(count > MOST_SKIPS_SHOWN for count in data.remarks.counts.values()):
        blocks[-1].append("--json names the rest.")
    for problem in data.problems:
        # The skips between its first and last line are listed above.
        lines = dict.fromkeys([problem.splitlines()[0].replace("used:", "used."), problem.splitlines()[-1]])
        blocks.append([f"`fit` would stop: {' '.join(lines)}"])
    print(printable("\n\n".join("\n".join(block) for block in blocks if block)))


def _check_sheet(location: str) -> None:
    """Only an earlier contact sheet is ever replaced."""
    try:
        is_sheet = preview.is_contact_sheet(files.read(location, lambda size: check_size(size, MAX_FILE_BYTES, "it")))
    except (FileNotFoundError, NotADirectoryError):
        is_sheet = not os.path.islink(location)
    except (OSError, BadSample):
        is_sheet = False
    if not is_sheet:
        raise UserError(f"{redact(location)} exists, and is no contact sheet. Give --sheet another name.")


def _write_sheet(data: DreamBoothDataModule, location: str, most: int) -> None:
    preview.contact_sheet(data.instances, data.store, data.options, most).save(
        png := io.BytesIO(), "PNG", pnginfo=marks.marked("sheet")
    )
    try:
        write_atomic(location, png.getvalue())
    except OSError as error:
        raise UserError(f"Cannot write {redact(location)} ({error.strerror}). Give --sheet a PNG file.") from None


def main(argv: list[str]) -> None:
    own, rest = _parse(argv)
    parsed = DreamBoothCLI(rest, "inspect")
    data = parsed.build_data()
    model = parsed.config.model
    data.prior = model.prior
    if saved := next(checkpoint.readable(Run(parsed.config.output_dir)), None):
        data.keep_reading_of(saved.manifest)
    data.check(need_captions=False)
    wants_sheet = own.sheet_images and (own.sheet or not own.json)
    sheet = files.normalize(own.sheet or str(cache_root(data.cache_dir) / "contact-sheet.png"))
    if wants_sheet:
        _check_sheet(sheet)
    resolution, multiple = GEOMETRY_WITHOUT_MODEL
    if data.largest_resolution is None or os.path.isdir(shipped.resolve(model.base)):
        resolution, multiple = native_geometry(model.base, model.base_config, model.vae, model.text_encoders)
    data.index(resolution=resolution, size_multiple=multiple, seed=0, ranks=OneRank(), strict=False, prior=model.prior)
    (_print_json if own.json else _print_text)(data)
    if len(data.instances) and wants_sheet:
        _write_sheet(data, sheet, own.sheet_images)
        print(f"\nContact sheet: {redact(own.sheet or sheet)}", file=sys.stderr if own.json else sys.stdout)
