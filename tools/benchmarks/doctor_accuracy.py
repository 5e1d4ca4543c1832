"""Holds `doctor`'s predictions of step time and peak memory against what `fit` then measures, on CPU ranks.

tools/benchmark doctor_accuracy WORK_FOLDER
"""

import argparse
import json
import os
import subprocess
import sys
from pathlib import Path

from contestants import Task, model_folder, photo_folders
from timed_steps import on_one_core, on_two_hosts

# The link between two hosts, or None for one; and the settings.
CASES: dict[str, tuple[str | None, dict[str, object]]] = {
    "one device": (None, {}),
    "one device, LoRA, checkpointing": (None, {"model.lora_rank": 16, "model.gradient_checkpointing": "true"}),
    "ddp": ("none", {}),
    "ddp, 1 Gbit/s": ("1gbit", {}),
    "ddp, 1 Gbit/s, powersgd": ("1gbit", {"sync": "powersgd"}),
    "fsdp": ("none", {"trainer.strategy": "fsdp"}),
    "deepspeed_stage_2": ("none", {"trainer.strategy": "deepspeed_stage_2"}),
    "deepspeed_stage_3": ("none", {"trainer.strategy": "deepspeed_stage_3"}),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", type=Path, metavar="WORK_FOLDER")
    parser.add_argument("--only", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--model", default="small", help="small or sd15, with random weights; or a diffusers folder")
    parser.add_argument("--resolution", type=int, default=256)
    args = parser.parse_args()
    work = args.work.absolute()
    folders = model_folder(work, args.model), *photo_folders(work, None), work / "out"
    task = Task(*folders, args.resolution, 7, train_text_encoder=True)
    for name in args.only:
        rate, settings = CASES[name]
        start = [*(on_two_hosts(rate) if rate else on_one_core()), sys.executable, "-m", "lit_dreambooth"]
        keys = task.fresh().ours(2 if rate else 1, **settings)[2:]
        options: dict = {"check": True, "capture_output": True, "env": os.environ}
        found = json.loads(subprocess.run([*start, "doctor", "--json", *keys], **options).stdout)
        subprocess.run([*start, "fit", *keys], **options)
        report = json.loads((task.out / "report.json").read_text())
        pairs = [
            (found["speed"]["seconds_per_step"], report["seconds_per_step"]),
            (found["memory"]["peak_bytes"] / 1e9, report["peak_memory_bytes"] / 1e9),
        ]
        cells = (f"{predicted:.2f} | {measured:.2f} | {predicted / measured - 1:+.0%}" for predicted, measured in pairs)
        print(f"| {name} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
