"""Times one image a step on one host and on two, which split its tokens, and counts the bytes between them.

    tools/benchmark split_image WORK_FOLDER [--rate none]

A host is one core. The model has FLUX.2 klein 4B's width, a block of each kind and random weights, and trains a LoRA
with SGD on 1,600 image tokens and 512 of text.
"""

import argparse
import json
import shutil
import statistics
import subprocess
import sys
from pathlib import Path

import torch
from diffusers import Flux2Transformer2DModel
from safetensors.torch import load_file

import random_language_flows
import timed_steps
from contestants import PROMPT, photo_folders
from timed_steps import flags, on_one_core, on_two_hosts

WARM_UP = 1
STEPS = 4
SIZES = {"num_layers": 1, "num_single_layers": 1, "num_attention_heads": 24, "attention_head_dim": 128}
SIZES |= {"axes_dims_rope": (32, 32, 32, 32)}
KEEPING_MEMORY = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(1 << 40)}
"""malloc then reuses what was freed, as a GPU's allocator does. Fresh pages are slow in a virtual machine."""
RESOLUTION = 320
"""The small VAE gives a token for 8 x 8 pixels."""


def make_model(folder: Path, **depth: int) -> Path:
    if not folder.exists():
        pipeline = random_language_flows.tiny("flux2-klein")
        config = pipeline.transformer.config
        pipeline.transformer = Flux2Transformer2DModel.from_config(config, **SIZES | depth)
        pipeline.save_pretrained(folder)
    return folder


def disagreement(*runs: Path) -> float:
    """A LoRA's up matrices start at zero, so they are its change."""
    files = [load_file(run / "model/pytorch_lora_weights.safetensors") for run in runs]
    first, second = (torch.cat([file[name].flatten() for name in sorted(file) if "lora_B" in name]) for file in files)
    return float((first - second).norm() / first.norm())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("work", type=Path, metavar="WORK_FOLDER")
    parser.add_argument("--rate", default="none")
    args = parser.parse_args()
    work = args.work.absolute()
    settings = {
        "model.base": make_model(work / "klein"),
        "model.lora_rank": 16,
        "model.optimizer": "sgd",
        "model.learning_rate": 0.1,
        "model.compile": "false",
        "data.instance_data": photo_folders(work, None)[0],
        "data.instance_prompt": PROMPT,
        "data.resolution": RESOLUTION,
        "data.buckets": "false",
        "data.global_batch_size": 1,
        "data.cache_dir": work / "cache",
        "samples.prompts": "[]",
        "trainer.accelerator": "cpu",
        "trainer.max_steps": STEPS,
    }
    seconds = {}
    for hosts, before in ((1, on_one_core()), (2, on_two_hosts(args.rate))):
        run = work / f"on-{hosts}"
        shutil.rmtree(run, ignore_errors=True)
        arguments = flags(settings | {"output_dir": run, "trainer.num_nodes": hosts})
        timing = timed_steps.run(["lit_dreambooth", "fit", *arguments], before, **KEEPING_MEMORY)
        steps = timing.steps(WARM_UP)
        seconds[hosts] = statistics.mean(steps)
        print(f"{hosts} host(s): {seconds[hosts]:.2f} s a step ({min(steps):.2f} to {max(steps):.2f})", flush=True)
    apart = disagreement(work / "on-1", work / "on-2")
    print(f"Two are {seconds[1] / seconds[2]:.2f} times as fast. The models differ by {apart:.1e} of their change.")

    given = ["--json", "--device_count=2", "--link_speed=1GB/s", f"--step_seconds={seconds[2]}"]
    doctor = subprocess.run([sys.executable, "-m", "lit_dreambooth", "doctor", *given, *arguments], capture_output=True)
    predicted = json.loads(doctor.stdout)["speed"]["split"]["bytes_per_step"]
    counted = (timing.sent[-1] - timing.sent[WARM_UP - 1]) / (STEPS - WARM_UP)
    print(f"A host sends {counted / 1e6:.1f} MB a step, packet headers included. doctor says {predicted / 1e6:.1f} MB.")


if __name__ == "__main__":
    main()
