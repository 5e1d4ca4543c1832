"""Counts the operators that a recipe launches on the twin, in a pass and in the rest of a steady step.

    tools/benchmark operators WORK_FOLDER [--recipes sd15-lora ...] [--list]

The models have their true depth at a small width, which does not change the count. A pass takes one instance image and
one class image, in bf16, with no gradient checkpointing or quantizing.
"""

import argparse
import shutil
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

from lightning.pytorch import Callback

import published_layouts
import twin
from lit_dreambooth.__main__ import run
from timed_steps import flags

LAYOUTS = {"sd15": "sd15", "sdxl": "sdxl", "sd3": "sd35", "flux": "flux"}
STEADY_STEP = 3
COUNTS: dict[str, Counter[str]] = {}


class CountPass(Callback):
    """Keeps the counts at the start of the steady step, after its backward pass, and at its end."""

    def _keep(self, name: str, trainer: Any) -> None:
        from twin import ledger

        if trainer.fit_loop.total_batch_idx + 1 == STEADY_STEP:
            COUNTS[name] = ledger.current.operators.copy()

    def on_train_batch_start(self, trainer: Any, *_: Any) -> None:
        self._keep("start", trainer)

    def on_after_backward(self, trainer: Any, *_: Any) -> None:
        self._keep("backward", trainer)

    def on_train_batch_end(self, trainer: Any, *_: Any) -> None:
        self._keep("end", trainer)


def count(recipe: str, work: Path, more: list[str]) -> tuple[Counter[str], Counter[str]]:
    """Gives the operators of the pass, and those of the rest of the step."""
    layout = LAYOUTS[recipe.partition("-")[0]]
    if not (work / layout).exists():
        published_layouts.write(layout, work / "unfinished").rename(work / layout)
    shutil.rmtree(work / "run", ignore_errors=True)
    settings = {
        "config": recipe,
        "output_dir": work / "run",
        "samples.prompts": "[]",
        "model.base": work / layout,
        "model.gradient_checkpointing": "false",
        "model.quantize": "null",
        "model.class_image_steps": 1,
        "data.instance_data": "demo:photos",
        "data.class_prompt": "a ball",
        "data.num_class_images": 1,
        "data.resolution": 128,
        "data.global_batch_size": 1,
        "data.cache_dir": work / "cache",
        "trainer.devices": 1,
        "trainer.max_steps": STEADY_STEP + 1,
        "trainer.callbacks+": f"{__name__}.CountPass",
    }
    twin.start(cards=1)
    if run(["fit", *flags(settings), *more]):
        raise SystemExit(f"{recipe} failed.")
    return COUNTS["backward"] - COUNTS["start"], COUNTS["end"] - COUNTS["backward"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("work", type=Path, metavar="WORK_FOLDER")
    parser.add_argument("--recipes", nargs="+", default=["sd15-lora", "sdxl-lora", "sd3-lora", "flux-lora"])
    parser.add_argument("--list", action="store_true", help="also print the pass's operators by name")
    args, more = parser.parse_known_args()
    print("| recipe | operators a pass | casts among them | the rest of the step |\n|---|---|---|---|")
    for recipe in args.recipes:
        with ProcessPoolExecutor(1) as pool:  # The twin is started once in a process.
            in_pass, rest = pool.submit(count, recipe, args.work.absolute(), more).result()
        print(f"| {recipe} | {in_pass.total():,} | {in_pass['copy_:cast']:,} | {rest.total():,} |", flush=True)
        if args.list:
            print(", ".join(f"{number} {name}" for name, number in in_pass.most_common()))


if __name__ == "__main__":
    main()
