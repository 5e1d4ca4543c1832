"""Prints the images/s that `doctor` models for 1 to 256 H100s, on three kinds of link. Nothing is timed.

    tools/benchmark scaling_model WORK_FOLDER

Each GPU has two images in a step, and a link of its own.
"""

import argparse
from dataclasses import replace
from pathlib import Path

import true_size
from lit_dreambooth.cli.lightning_cli import DreamBoothCLI
from lit_dreambooth.doctor.speed import Hardware, Speed
from lit_dreambooth.parallel.sync.cost import Link, Sync
from lit_dreambooth.planning.cards import CARDS

RECIPES = {"sdxl-full": "sdxl", "flux-lora": "flux"}
LINKS = {"400 Gbit/s": Link(400e9 / 8, 5e-5), "25 Gbit/s": Link(25e9 / 8, 3e-4), "1 Gbit/s": Link(1e9 / 8, 1e-3)}
COUNTS = (1, 2, 8, 32, 256)
IMAGES = 2
SIZE = (1024, 1024)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("work", type=Path, metavar="WORK_FOLDER")
    work_folder = parser.parse_args().work
    card = CARDS["H100"]
    for recipe, model in RECIPES.items():
        base = true_size.write(model, work_folder / model)
        flags = [f"--config={recipe}", f"--model.base={base}", f"--data.global_batch_size={IMAGES}"]
        trainer = DreamBoothCLI([*flags, "--data.micro_batch_size=1"]).build_elsewhere()
        meant = Hardware("cuda", 1, 1, at_hand=False, memory=card.memory, card=card)
        speed = Speed(trainer, meant, trainer.sizing.footprint("cuda", SIZE), SIZE, is_sound=True)
        one = speed.workload(trainer.sizing.placement(1, 1))
        assert one is not None
        for name, link in LINKS.items():
            works = [replace(one, devices=count) for count in COUNTS]
            chosen = [work.choose(link) for work in works]
            modes = ", ".join(dict.fromkeys(f"`{sync.mode}`" for sync in chosen[1:]))
            for label, syncs in (("`exact`", [Sync()] * len(works)), (f"`auto`: {modes}", chosen)):
                rates = (
                    IMAGES * work.devices / work.step_seconds(sync, link)
                    for work, sync in zip(works, syncs, strict=True)
                )
                cells = " | ".join(f"{float(f'{rate:.2g}'):,g}" for rate in rates)
                print(f"| `{recipe}` | {name} | {label} | {cells} |")


if __name__ == "__main__":
    main()
