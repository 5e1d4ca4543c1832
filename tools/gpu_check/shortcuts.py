"""Trains a recipe with all shortcuts off, with all on, and as on a smaller GPU, and compares the losses and the times.

Each run is planned for the recipe's whole length, and stops after a few steps. Other flags are those of `fit`.
"""

import argparse
import gc
import logging
import shutil
import sys
from contextlib import suppress
from pathlib import Path

from gpu_check import training  # It comes first, since it prepares the libraries.

# isort: split
import torch

import true_size
from gpu_check.bases import Base
from gpu_check.results import record
from lit_dreambooth.cli.lightning_cli import DreamBoothCLI
from lit_dreambooth.planning import compiling
from lit_dreambooth.system import console, gpu
from timed_steps import flags

WARM_UP_STEPS = 6
"""By then the graphs are recorded and checked."""
LOSS_TOLERANCE = 0.02
NORM_TOLERANCE = 0.1
OFF = {"model.compile": "false", "model.cuda_graphs": "false", "model.channels_last": "false"}
ON = {"model.cuda_graphs": "true"}
SMALL_GPU = {"model.gradient_checkpointing": "auto"}
FEW_BLOCKS = {
    "flux": {"num_layers": 2, "num_single_layers": 2},
    "flux2-klein": {"num_layers": 2, "num_single_layers": 2},
    "qwen-image": {"num_layers": 3},
    "z-image": {"n_layers": 2},
}
"""A rehearsal has no more, since it trains three times."""


class Fallbacks(logging.Handler):
    def __init__(self) -> None:
        super().__init__(logging.WARNING)
        self.lines: list[str] = []

    def emit(self, record: logging.LogRecord) -> None:
        if any(words in record.getMessage() for words in (" off (", "ran out of memory", " failed (")):
            self.lines.append(record.getMessage())


def _train(arguments: list[str], warm_up: int, last_step: int) -> training.Probe:
    trainer = DreamBoothCLI(arguments).build()
    probe = training.Probe(warm_up, last_step)
    trainer.callbacks.append(probe)
    with suppress(training.Measured):
        trainer.fit(trainer.module, trainer.data)
    probe.check_learning()
    module = trainer.module
    blocks = module.network.blocks(module.family.repeated_blocks)
    probe.shortcuts = {
        **module.spec.memory_plan.in_use(),
        "compiled_blocks": sum("forward" in vars(one) for one in blocks),
    }
    module.teardown("fit")
    return probe


def distances(plain: torch.Tensor, other: torch.Tensor) -> tuple[float, float]:
    """Gives the largest relative difference in a step's loss, and in its gradient's norm. A row is a step's figures."""
    pairs = [(plain[:, :2].sum(dim=1), other[:, :2].sum(dim=1)), (plain[:, 2], other[:, 2])]
    loss, norm = (float(((ours - theirs) / ours).abs().max()) for ours, theirs in pairs)
    return loss, norm


def _arguments() -> tuple[argparse.Namespace, list[str]]:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("scratch", type=Path)
    parser.add_argument("model", help="a name that tools/true_size.py knows")
    parser.add_argument("--card", type=float, help="also train with the defaults on a GPU of so many GiB")
    parser.add_argument("--rehearse", action="store_true", help="run with no GPU, at a small width")
    return parser.parse_known_args()


def main() -> None:
    own, recipe = _arguments()
    warm_up = 4 if own.rehearse else WARM_UP_STEPS
    last_step = warm_up + (1 if own.rehearse else training.TIMED_STEPS)
    folder = own.scratch / "shortcuts"
    shutil.rmtree(folder, ignore_errors=True)
    settings = training.short_run(folder, last_step, saves=False) | {"samples.base": "null", "samples.prompts": "[]"}
    del settings["trainer.max_steps"], settings["samples.every"], settings["samples.steps"]
    depth = FEW_BLOCKS.get(own.model, {}) if own.rehearse else {}
    settings |= {"model.base": Base(own.scratch, own.model, own.rehearse, depth).without_weights()}
    true_size.leave_holes_unread(as_noise=True)
    variants: dict[str, dict[str, str]] = {"off": OFF, "on": ON, **({"small_gpu": SMALL_GPU} if own.card else {})}
    if own.rehearse:  # The twin cannot compile, and has room for anything.
        settings |= training.start_rehearsal() | {"model.compile": "false"}
        if own.model == "sd15":  # At 64 px its innermost norms have two values each, and their gradients are noise.
            settings["data.resolution"] = 192
        variants["on"] = ON if gpu.TYPE != "cuda" else {}
        variants |= (
            {"small_gpu": {"model.offload_blocks": "2", "model.gradient_checkpointing": "true"}} if own.card else {}
        )
    compiling.MARGIN = 0.1  # So the blocks that matter are compiled on any GPU, and are checked as always.
    fallbacks = Fallbacks()
    console.log.addHandler(fallbacks)

    probes = {}
    for name, changes in variants.items():
        if name == "small_gpu" and not own.rehearse:
            training.shrink_card(int(own.card * 2**30))
        arguments = [*recipe, *flags(settings | changes | {"output_dir": folder / name})]
        probes[name] = probe = _train(arguments, warm_up, last_step)
        record(**{f"{name}_seconds": probe.seconds_per_step, f"{name}_took": str(probe.shortcuts)})
        gc.collect()
        gpu.empty_cache()
    shutil.rmtree(folder)

    plain = probes.pop("off")
    faults = fallbacks.lines
    for name, probe in probes.items():
        loss, norm = distances(plain.figures, probe.figures)
        speed_up = plain.seconds_per_step / probe.seconds_per_step
        record(**{f"{name}_speed_up": speed_up, f"{name}_loss_apart": loss, f"{name}_norm_apart": norm})
        if not (loss <= LOSS_TOLERANCE and norm <= NORM_TOLERANCE):
            faults.append(f"In the run '{name}' a loss is off by {loss:.1%}, and a gradient's norm by {norm:.1%}.")
    if faults:
        sys.exit(" ".join(faults))


if __name__ == "__main__":
    main()
