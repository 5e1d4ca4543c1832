"""Compares settings of the LoRA recipe by the work that they take to reach a score.

    tools/benchmark defaults WORK_FOLDER [--only NAME...] [--seeds N...] [--plot defaults.png]
    tools/benchmark defaults WORK_FOLDER --pilot

Each run teaches the demo's base one of four subjects from five photos, which show it in two scenes. It is judged in the
four other scenes, by drawn_subjects.py. A forward pass of the UNet on one image counts as 1, a backward pass as 2, and
generating the class images counts too. The goal is the mean score with which release 0.1's recipe ends. Results are
kept in WORK_FOLDER, so the same command goes on.

The recipe's learning rate is one for SD 1.5. --pilot chooses one for this base, with release 0.1's recipe on a fifth
subject, and every candidate takes that rate.
"""

import argparse
import json
import logging
import multiprocessing
import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import lightning
import numpy as np
import torch

from drawn_subjects import HELD_OUT_SCENES, PILOT, SUBJECTS, Subject
from lit_dreambooth import DreamBooth, DreamBoothDataModule
from lit_dreambooth.optim import ema

RATE = 3e-3
PILOT_RATES = (1e-4, 3e-4, 1e-3, 3e-3)
RELEASED: dict[str, Any] = {
    "model.base": "demo:base",
    "model.class_image_guidance_scale": 2,
    "model.train_text_encoder": True,
    "model.lora_rank": 16,
    "model.learning_rate": RATE,
    "model.lr_schedule": "cosine",
    "model.warmup_steps": 50,
    "model.min_snr_gamma": 5,
    "model.ema_decay": 0.99,
    "data.global_batch_size": 2,
    "steps": 800,
}
"""This is release 0.1's sd15-lora.yaml on the demo's base. The moving average changes nothing that trains."""
CANDIDATES: dict[str, dict[str, Any]] = {
    "release 0.1": {},
    "prediction": {"model.prior": "prediction"},
    "32 class images": {"data.num_class_images": 32},
    "stratified timesteps": {"data.stratify_timesteps": True},
    "LoRA+ 4": {"model.lora_plus_ratio": 4},
    "mixed resolutions": {"data.resolutions": [24, 32]},
    "prediction, 300 steps": {"model.prior": "prediction", "steps": 300},
    "32 class images, 400 steps": {"data.num_class_images": 32, "steps": 400},
    "64 class images, 560 steps": {"data.num_class_images": 64, "steps": 560},
    "100 class images, 400 steps": {"data.num_class_images": 100, "steps": 400},
}
"""The last four take at most half the work. The recipe is the one of them that scores best and keeps the class."""
SETTINGS = CANDIDATES | {"no prior": CANDIDATES["100 class images, 400 steps"] | {"model.prior_loss_weight": 0}}
"""The last is a control, which shows how far PRES rises where nothing keeps the class."""
BOLD = {"release 0.1": "black", "100 class images, 400 steps": "navy"}
"""The plot gives these two recipes their colours and their spread."""
AVERAGED = "moving average 0.99"
"""This candidate is the average that the first one's runs keep."""
SHARES = (1 / 8, 1 / 4, 1 / 2, 3 / 4, 1)
"""A run is judged after these shares of its steps."""
BACKWARD = 2
SIDE = 8
"""The base's latents have this side."""
SAMPLING: dict[str, Any] = {"steps": 8, "guidance_scale": 2, "seed": 1_000_000, "size": (32, 32)}
IMAGES_PER_SCENE = 4
CLASS_IMAGES = 16


@contextmanager
def averaged(optimizer: torch.optim.Optimizer) -> Iterator[None]:
    def swap() -> None:
        for weight, state in optimizer.state.items():
            weight.data, state[ema.KEY] = state[ema.KEY], weight.data

    swap()
    yield
    swap()


class Judging(lightning.Callback):
    """Counts the work, and notes it with the score and PRES."""

    def __init__(self, subject: Subject, steps: int, also_averaged: bool) -> None:
        self.subject = subject
        self.due = {round(share * steps) for share in SHARES}
        self.also_averaged = also_averaged
        self.work = 0.0
        self.curves: dict[str, list[list[float]]] = {"own": [], "averaged": []}

    def _count(self, unet: torch.nn.Module, inputs: tuple[torch.Tensor, ...]) -> None:
        if unet.training:
            self.work += inputs[0][:, 0].numel() / SIDE**2 * (1 + BACKWARD * torch.is_grad_enabled())

    def on_train_start(self, trainer: lightning.Trainer, module: Any) -> None:
        module.network.denoiser.register_forward_pre_hook(self._count)
        if module.prior == "images":  # Each step of the sampler is guided, and so takes two passes.
            self.work = len(module.model.data.classes) * module.resolved()["class_image_steps"] * 2

    def _point(self, module: DreamBooth) -> list[float]:
        subject = self.subject
        prompts = [f"a sks {subject.shape} {scene}" for scene in HELD_OUT_SCENES]
        images = module.generate(prompts, count=IMAGES_PER_SCENE, **SAMPLING)
        scores = map(subject.score, images, np.repeat(HELD_OUT_SCENES, IMAGES_PER_SCENE))
        of_class = module.generate(f"a {subject.shape}", count=CLASS_IMAGES, **SAMPLING)
        return [self.work, float(np.mean(list(scores))), float(np.mean(list(map(subject.likeness, of_class))))]

    def on_train_batch_end(self, trainer: lightning.Trainer, module: Any, *_: Any) -> None:
        if trainer.global_step in self.due:
            self.curves["own"].append(self._point(module))
            if self.also_averaged:
                with averaged(trainer.optimizers[0]):
                    self.curves["averaged"].append(self._point(module))


def train(work: Path, job: tuple[dict[str, Any], str, int]) -> dict[str, list[list[float]]]:
    changes, name, seed = job
    label = "-".join(f"{key}={value}" for key, value in changes.items())
    result = work / "results" / f"{name}-{seed}-{RATE}-{label}.json"
    if not result.exists():
        subject = SUBJECTS.get(name, PILOT)
        settings = RELEASED | changes | {"model.ema_decay": None if changes else RELEASED["model.ema_decay"]}
        model, data = (
            {key.removeprefix(part): value for key, value in settings.items() if key.startswith(part)}
            for part in ("model.", "data.")
        )
        prompts = {"instance_prompt": f"a sks {subject.shape}", "class_prompt": f"a {subject.shape}"}
        lightning.seed_everything(seed, verbose=False)
        judging = Judging(subject, settings["steps"], also_averaged=not changes)
        lightning.Trainer(accelerator="cpu", max_steps=settings["steps"], callbacks=[judging], **QUIET).fit(
            DreamBooth(**model),
            DreamBoothDataModule(str(work / name), cache_dir=str(work / "cache"), **prompts, **data),
        )
        result.write_text(json.dumps(judging.curves))
    return dict(json.loads(result.read_text()))


QUIET: dict[str, Any] = {
    **dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False),
    "limit_val_batches": 0,
}


def start_worker() -> None:
    torch.set_num_threads(1)
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")


def work_to_reach(curve: np.ndarray, goal: float) -> float:
    """Gives where the line through a curve's points first reaches the goal, or infinity."""
    best = np.maximum.accumulate(curve[:, 1])
    return float(np.interp(goal, best, curve[:, 0])) if best[-1] >= goal else np.inf


def report(curves: dict[str, np.ndarray]) -> None:
    """Each array is by seed, point and figure, and holds the means over the subjects."""
    whole_work, goal, _ = next(iter(curves.values())).mean(axis=0)[-1]
    print(f"The goal is {goal:.3f}, which release 0.1's recipe has after a work of {whole_work:,.0f}.")
    print("| candidate | work at its end | score | PRES | work to the goal, by seed |")
    for name, each in curves.items():
        ends = each[:, -1]
        figures = [f"{ends[:, n].mean():.3f} ± {ends[:, n].std(ddof=1):.3f}" for n in (1, 2)]
        reached = (work_to_reach(curve, goal) / whole_work for curve in each)
        shares = ", ".join(f"{share:.0%}" if share < np.inf else "never" for share in reached)
        print(f"| {name} | {ends[:, 0].mean() / whole_work:.0%} | {' | '.join(figures)} | {shares} |")


def plot(curves: dict[str, np.ndarray], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure((10, 3.8), dpi=100, layout="constrained")
    for axes, column, title in zip(figure.subplots(1, 2), (1, 2), ("score", "PRES (lower is better)"), strict=True):
        for name, each in curves.items():
            mean, spread = each.mean(axis=0), each.std(axis=0, ddof=1)
            if name in BOLD:
                style: dict[str, Any] = {"color": BOLD[name], "linewidth": 2.5, "capsize": 3, "zorder": 3}
                axes.errorbar(mean[:, 0], mean[:, column], spread[:, column], label=name, **style)
            else:
                axes.plot(mean[:, 0], mean[:, column], marker=".", linewidth=1, label=name)
        axes.set(xlabel="work, in forward passes of one image", ylabel=title, xlim=(0, None))
        axes.spines[["top", "right"]].set_visible(False)
    figure.legend(*axes.get_legend_handles_labels(), loc="outside right upper", frameon=False)
    figure.savefig(path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("work", type=Path, metavar="WORK_FOLDER")
    parser.add_argument("--only", nargs="+", choices=SETTINGS, default=list(CANDIDATES), metavar="NAME")
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--pilot", action="store_true")
    parser.add_argument("--plot", type=Path)
    args = parser.parse_args()
    work = args.work.absolute()
    (work / "results").mkdir(parents=True, exist_ok=True)
    for name, subject in {**SUBJECTS, "pilot": PILOT}.items():
        subject.write_photos(work / name)
    with multiprocessing.get_context("spawn").Pool(os.cpu_count(), start_worker) as pool:
        run_all = partial(pool.map, partial(train, work), chunksize=1)
        if args.pilot:
            results = run_all([({"model.learning_rate": rate}, "pilot", 0) for rate in PILOT_RATES])
            for rate, result in zip(PILOT_RATES, results, strict=True):
                print(rate, np.round(result["own"], 3).tolist())
            return
        curves = {}
        for name in dict.fromkeys([next(iter(CANDIDATES)), *args.only]):
            results = run_all([(SETTINGS[name], subject, seed) for seed in args.seeds for subject in SUBJECTS])
            for label, kind in {name: "own", **({} if SETTINGS[name] else {AVERAGED: "averaged"})}.items():
                points = np.array([result[kind] for result in results])
                curves[label] = points.reshape(-1, len(SUBJECTS), *points.shape[1:]).mean(axis=1)
    report(curves)
    if args.plot:
        plot(curves, args.plot)


if __name__ == "__main__":
    main()
