"""Trains a recipe for a few steps at a model's true size, and holds the peak memory against `doctor`'s prediction."""

import argparse
import gc
import io
import json
import math
import shutil
import sys
import time
from contextlib import redirect_stdout, suppress
from pathlib import Path
from typing import Any

from lit_dreambooth.system import console, libraries

console.start()
libraries.import_bitsandbytes()  # Before diffusers would, since the plain import may ask the hub for code.

with libraries.uncollected():
    import torch
    from lightning.pytorch import Callback, LightningModule, Trainer

    import true_size
    import twin
    from contestants import PROMPT, photo_folders
    from gpu_check.bases import Base
    from gpu_check.peak import Peak
    from gpu_check.results import record, skip
    from lit_dreambooth.cli.commands import doctor
    from lit_dreambooth.cli.lightning_cli import DreamBoothCLI
    from lit_dreambooth.errors import UserError
    from lit_dreambooth.planning import memory as sizing_memory
    from lit_dreambooth.planning.memory import peak_so_far
    from lit_dreambooth.system import gpu
    from timed_steps import flags

WARM_UP_STEPS = 3
TIMED_STEPS = 8
MODELLED_TARGET = 1.3
"""A step should take at most this many times its modelled time."""


class Measured(Exception):
    """Ends a run before it saves."""


class Probe(Callback):
    """Waits for the device only before and after the timed steps, so that they run as they always do."""

    def __init__(self, warm_up: int, last_step: int) -> None:
        self.warm_up = warm_up
        self.last_step = last_step
        self.seconds_per_step = math.nan
        self._figures: list[torch.Tensor] = []
        self._started = 0.0
        self.shortcuts: dict[str, object] = {}

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, *_: Any) -> None:
        if trainer.global_step == self.last_step:  # The grid of that step has been drawn, beside the optimizer's state.
            raise Measured

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, outputs: Any, *_: Any) -> None:
        self._figures.append(outputs["figures"].clone())
        if trainer.global_step not in (self.warm_up, self.last_step):
            return
        if gpu.is_gpu(pl_module.device):
            gpu.backend().synchronize()
        if trainer.global_step == self.last_step:
            self.seconds_per_step = (time.monotonic() - self._started) / (self.last_step - self.warm_up)
            record(seconds_per_step=self.seconds_per_step)
        record(steps=trainer.global_step, reserved_gb=peak_so_far(pl_module.device) / 1e9)
        self._started = time.monotonic()

    @property
    def figures(self) -> torch.Tensor:
        """Each step's row has its instance loss, its prior loss and its gradient's norm."""
        return torch.stack(self._figures).cpu()

    def check_learning(self) -> None:
        instance_losses, prior_losses, norms = self.figures.T
        losses = instance_losses + prior_losses
        record(loss=losses.mean().item(), gradient_norm=norms[-1].item())
        if not (losses.isfinite().all() and 0 < norms[-1] < math.inf):
            sys.exit(f"The losses are {losses.tolist()}, and the gradients' norms are {norms.tolist()}.")


def predicted_memory(settings: list[str]) -> dict[str, Any]:
    """With --step_seconds `doctor` times no pass, so it leaves nothing on the device."""
    with redirect_stdout(io.StringIO()) as printed:
        try:
            doctor.main(["--json", "--step_seconds=1", *settings])
        except UserError:
            # A model for which it knows no way to fit is one of its problems, and is reported with its findings.
            if json.loads(printed.getvalue() or "{}").get("memory", {}).get("fits", True):
                raise
    return json.loads(printed.getvalue())["memory"]


def short_run(folder: Path, last_step: int, saves: bool) -> dict[str, object]:
    """Returns the settings that shorten a recipe. They keep every stage, and all that decides a stage's memory."""
    return {
        "output_dir": folder / "run",
        "data.instance_data": photo_folders(folder, None)[0],
        "data.instance_prompt": PROMPT,
        "data.num_class_images": 4,
        "data.cache_dir": folder / "cache",
        "model.class_image_steps": 2,
        "samples.prompts": f"[{PROMPT}]",
        "samples.steps": 2,
        "samples.every": last_step,
        "trainer.max_steps": last_step if saves else last_step + 1,
    }


def start_rehearsal() -> dict[str, object]:
    """Starts the twin where torch allows it, and returns the settings that make a run small."""
    small = {"data.resolution": 64, "data.num_class_images": 1, "samples.images_per_prompt": 1}
    if twin.why_unavailable():
        return small | {"trainer.accelerator": "cpu"}
    twin.start(cards=1)
    return small


def shrink_card(size: int) -> None:
    """The planner sees a card of that size, and the allocator gives no more than CUDA's context leaves of it."""
    device = gpu.visible()[0]
    gpu.backend().set_per_process_memory_fraction(min(1.0, (size - gpu.CONTEXT_BYTES) / gpu.total_memory(device)))


def _arguments() -> tuple[argparse.Namespace, list[str]]:
    parser = argparse.ArgumentParser(description=f"{__doc__} Other flags are those of `fit`.", allow_abbrev=False)
    parser.add_argument("scratch", type=Path)
    parser.add_argument("model", help="a name that tools/true_size.py knows")
    parser.add_argument("--denoiser", type=json.loads, default={}, help="keys of its config to replace, as JSON")
    parser.add_argument("--no_saving", action="store_true", help="stop before the checkpoint and the export")
    parser.add_argument("--edits", action="store_true", help="give each photo a reference")
    parser.add_argument("--warm_up", type=int, default=WARM_UP_STEPS, help="steps before the timed ones")
    parser.add_argument("--modelled_seconds", type=float, help="a step's modelled time, to hold the timed one against")
    parser.add_argument("--peer_seconds", type=float, help="a peer's time for a step, to hold the timed one against")
    parser.add_argument("--card", type=float, help="hold the run to a card of so many GiB")
    parser.add_argument("--host", type=float, help="plan for a host of so many GiB")
    parser.add_argument("--rehearse", action="store_true", help="run with no GPU, at a small width")
    return parser.parse_known_args()


def main() -> None:
    own, recipe = _arguments()
    last_step = own.warm_up + (1 if own.rehearse else TIMED_STEPS)
    folder = own.scratch / "training"
    shutil.rmtree(folder, ignore_errors=True)
    settings = short_run(folder, last_step, saves=not own.no_saving)
    if own.edits:
        settings["data.reference_data"] = shutil.copytree(str(settings["data.instance_data"]), folder / "before")
    if own.rehearse:
        settings |= start_rehearsal()
    elif own.card:
        shrink_card(int(own.card * 2**30))
    if own.host:
        vars(sizing_memory)["_job_limit"] = lambda: int(own.host * 2**30)
    arguments = [*recipe, *flags(settings)]

    base = Base(own.scratch, own.model, own.rehearse, own.denoiser)
    holes = base.without_weights()  # So that no weights are written for a run that cannot fit.
    memory = predicted_memory([*arguments, f"--model.base={holes}"])
    record(doctor_gb=memory["peak_bytes"] / 1e9, micro_batch_size=memory["micro_batch_size"])
    if not memory["fits"]:
        skip("doctor says that it does not fit this device")

    weights = base.with_weights()
    true_size.leave_holes_unread(as_noise=True)
    if not own.rehearse:
        gc.collect()
        Peak.reset()
    trainer = DreamBoothCLI([*arguments, f"--model.base={weights}"]).build()
    probe = Probe(own.warm_up, last_step)
    trainer.callbacks.append(probe)
    try:
        with suppress(Measured):
            trainer.fit(trainer.module, trainer.data)
    finally:
        shutil.rmtree(folder, ignore_errors=True)
    record(reserved_gb=peak_so_far(trainer.strategy.root_device) / 1e9)
    record(host_gb=peak_so_far(torch.device("cpu")) / 1e9, plan=str(trainer.module.spec.memory_plan.in_use()))
    probe.check_learning()
    if own.modelled_seconds:
        ratio = probe.seconds_per_step / own.modelled_seconds
        verdict = "met" if ratio <= MODELLED_TARGET else "missed"
        record(modelled_ratio=ratio, modelled_target=f"within {MODELLED_TARGET} times, {verdict}")
    if own.peer_seconds:
        speed_up = own.peer_seconds / probe.seconds_per_step
        record(peer_ratio=speed_up, peer_target=f"under {own.peer_seconds} s, {'met' if speed_up > 1 else 'missed'}")
    if not own.rehearse:
        Peak.measured().compare(memory["peak_bytes"] + memory["graph_bytes"])


if __name__ == "__main__":
    main()
