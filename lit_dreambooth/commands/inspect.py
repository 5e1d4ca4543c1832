"""`lit-dreambooth inspect`: what `fit` would read."""

import argparse
import io
import json
import os
import sys
from pathlib import Path

from lit_dreambooth import cli, families, shipped
from lit_dreambooth.data import preview
from lit_dreambooth.data.ranks import OneRank
from lit_dreambooth.datamodule import DreamBoothDataModule
from lit_dreambooth.errors import UserError
from lit_dreambooth.storage import redact, write_atomic

GEOMETRY_WITHOUT_MODEL = (512, 8)
MOST_SKIPS_SHOWN = 50


def _parse(argv: list[str]) -> tuple[argparse.Namespace, list[str]]:
    """Our own flags, and the rest with SOURCE as the config key that it stands for."""
    parser = argparse.ArgumentParser(
        prog="lit-dreambooth inspect",
        usage="%(prog)s [SOURCE] [--config FILE]... [--key value]... [--json] [--sheet PNG]",
        description="Show the images, captions and buckets that `fit` would read, and what it would skip. "
        "SOURCE is short for data.instance_data; `lit-dreambooth fit --help` lists the keys.",
        allow_abbrev=False,
    )
    parser.add_argument("--json", action="store_true", help="print every sample and skip as JSON")
    parser.add_argument("--sheet", metavar="PNG", help="where the contact sheet goes (default: the cache folder)")
    parser.add_argument("--sheet_images", type=int, default=48, metavar="N", help="most images on it (default: 48)")
    own, rest = parser.parse_known_args(argv)
    if not 0 <= own.sheet_images <= 1000:
        raise UserError("--sheet_images must be from 0 to 1000.")
    # Every config key takes one value, so a word that follows no bare key is SOURCE.
    for place, word in enumerate(rest):
        follows_key = place > 0 and rest[place - 1].startswith("-") and "=" not in rest[place - 1]
        if not word.startswith("-") and not follows_key:
            return own, [*rest[:place], *rest[place + 1 :], f"--data.instance_data={word}"]
    return own, rest


def _print_json(data: DreamBoothDataModule) -> None:
    """Sample by sample, since there may be millions."""
    print("{", end="")
    for name, samples in {"samples": data.instances, "class_samples": data.classes}.items():
        print(f'"{name}": [', end="")
        sys.stdout.writelines(f"{',' * bool(n)}\n{json.dumps(one)}" for n, one in enumerate(preview.describe(samples)))
        print("],")
    skipped = [{"key": skip.key, "reason": skip.reason} for skip in data.skipped]
    print(json.dumps({"skipped": skipped, "warnings": data.warnings(), "problems": data.problems})[1:])


def _print_text(data: DreamBoothDataModule) -> None:
    blocks = [data.summary()]
    for title, samples in {"Instance images": data.instances, "Class images": data.classes}.items():
        if len(samples):
            blocks.append([title, *preview.bucket_table(samples)])
    if skipped := data.skipped:
        blocks.append(["Skipped", *(f"  {skip.key}: {skip.reason}" for skip in skipped[:MOST_SKIPS_SHOWN])])
        if len(skipped) > MOST_SKIPS_SHOWN:
            blocks[-1].append(f"  and {len(skipped) - MOST_SKIPS_SHOWN:,} more, which --json lists")
    blocks.append([f"Warning: {warning}" for warning in data.warnings()])
    for problem in data.problems:
        # The skips between its first and last line are listed above.
        lines = dict.fromkeys([problem.splitlines()[0].replace("used:", "used."), problem.splitlines()[-1]])
        blocks.append([f"`fit` would stop: {' '.join(lines)}"])
    print("\n\n".join("\n".join(block) for block in blocks if block))


def _write_sheet(data: DreamBoothDataModule, location: str | Path, most: int) -> None:
    preview.contact_sheet(data.instances, data.store, data.options, most).save(png := io.BytesIO(), "PNG")
    try:
        write_atomic(location, png.getvalue())
    except OSError as error:
        raise UserError(f"Cannot write {redact(str(location))} ({error.strerror}). Give --sheet a PNG file.") from None


def main(argv: list[str]) -> None:
    own, rest = _parse(argv)
    config = cli.parse_config(rest, command="inspect")
    data = cli.build_data(config)
    data.check(need_captions=False)
    resolution, multiple = GEOMETRY_WITHOUT_MODEL
    if data.resolution is None or os.path.isdir(shipped.resolve(config.model.base)):
        resolution, multiple = families.native_geometry(config.model.base)
    data.index(resolution=resolution, size_multiple=multiple, seed=0, ranks=OneRank(), strict=False)
    (_print_json if own.json else _print_text)(data)
    if len(data.instances) and own.sheet_images and (own.sheet or not own.json):
        sheet = own.sheet or data.store.root / "contact-sheet.png"
        _write_sheet(data, sheet, own.sheet_images)
        print(f"\nContact sheet: {redact(str(sheet))}", file=sys.stderr if own.json else sys.stdout)
