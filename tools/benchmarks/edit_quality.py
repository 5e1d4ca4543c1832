"""Teaches the small transformer an edit from 20 pairs, and judges it with diffusers' pipeline on unseen pictures.

    tools/benchmark edit_quality WORK_FOLDER

The edit paints the object pink. The base is that of tools/train_small_flow.py, which has never seen a reference, and
the same after it has learned other edits, as a published edit model has.
"""

import argparse
import shutil
from pathlib import Path
from unittest.mock import patch

import numpy as np
import torch
from diffusers import Flux2KleinPipeline
from PIL import Image

import drawn_world as world
import train_small_flow
from lit_dreambooth.cli.lightning_cli import DreamBoothCLI
from timed_steps import flags
from train_small_flow import CAPTION_TOKENS

Pair = tuple[Image.Image, Image.Image, str]
INSTRUCTION = "paint it pink"
PAIRS, UNSEEN, SHOWN = 20, 48, 6
OTHER_PAIRS = 4000
SHIFTS = [(down, right) for down in range(-2, 3) for right in range(-2, 3)]
COMMON = {
    "model.max_caption_tokens": CAPTION_TOKENS,
    "model.learning_rate": 1e-3,
    "model.lr_schedule": "cosine",
    "model.warmup_share": 0.05,
    "data.resolution": world.SIZE,
    "data.buckets": "false",
    "samples.guidance_scale": 1,
    "samples.steps": 20,
    "samples.images_per_prompt": 1,
    "trainer.accelerator": "cpu",
}


def pairs(count: int, seed: int, paints: bool = True) -> list[Pair]:
    """Gives pictures before and after, with the instruction. The other edits change the setting, or nothing."""
    rng = np.random.default_rng(seed)
    found = []
    for number in range(count):
        shape, colour = str(rng.choice(world.SHAPES)), world.COLOURS[str(rng.choice(list(world.COLOURS)))]
        setting, other = map(str, rng.choice(list(world.SETTINGS), 2))
        other = setting if number % 2 else other
        looks = [(colour, setting), (world.SUBJECT_RIM, setting) if paints else (colour, other)]
        before, after = (
            world.draw(np.random.default_rng([seed, number]), shape, fill, world.SETTINGS[place])
            for fill, place in looks
        )
        found.append((before, after, INSTRUCTION if paints else "keep it" if other == setting else f"put it {other}"))
    return found


def train(work: Path, name: str, chosen: list[Pair], settings: dict[str, object]) -> Path:
    world.write_folder(work / name / "after", [(after, instruction) for _, after, instruction in chosen])
    (work / name / "before").mkdir(exist_ok=True)
    for number, (before, _, _) in enumerate(chosen):
        before.save(work / name / f"before/{number:05d}.png")
    places = {"data.instance_data": work / name / "after", "data.reference_data": work / name / "before"}
    places |= {"output_dir": work / name / "run", "data.cache_dir": work / "cache"}
    trainer = DreamBoothCLI(flags(COMMON | places | settings)).build()
    trainer.fit(trainer.module, trainer.data)
    return work / name / "run"


def edit_base(work: Path, base: Path) -> Path:
    if not (work / "other edits/run/model").exists():
        settings = {"model.base": base, "data.global_batch_size": 32, "trainer.max_steps": 2400}
        train(work, "other edits", pairs(OTHER_PAIRS, 1, paints=False), settings)
    return work / "other edits/run/model"


@torch.no_grad()
def edited(pipeline: Flux2KleinPipeline, unseen: list[Pair]) -> np.ndarray:
    pipeline.set_progress_bar_config(disable=True)
    options = {"prompt": INSTRUCTION, "guidance_scale": 1, "num_inference_steps": 20}
    with patch.object(pipeline.image_processor, "check_image_input"):  # It takes no side under 64 px.
        results = [
            pipeline(before, generator=torch.Generator().manual_seed(0), max_sequence_length=CAPTION_TOKENS, **options)
            for before, _, _ in unseen
        ]
    return np.stack([result.images[0] for result in results])


@torch.no_grad()
def through_vae(pipeline: Flux2KleinPipeline, pictures: np.ndarray) -> np.ndarray:
    latents = pipeline.vae.encode(torch.from_numpy(pictures).permute(0, 3, 1, 2) / 127.5 - 1).latent_dist.mode()
    return ((pipeline.vae.decode(latents).sample.clamp(-1, 1) + 1) * 127.5).permute(0, 2, 3, 1).numpy()


def judged(results: np.ndarray, before: np.ndarray, after: np.ndarray) -> str:
    """Gives the mean error in levels of 255, in the object and around it, and the shift that fits all pictures best."""
    errors = np.abs(results.astype(float) - after).mean(axis=3)
    is_object = (before != after).any(axis=3)
    shifted = [np.abs(np.roll(results, shift, (1, 2)).astype(float) - after) for shift in SHIFTS]
    by_shift = np.stack([one[:, 2:-2, 2:-2].mean(axis=(1, 2, 3)) for one in shifted])
    unshifted = (by_shift.argmin(axis=0) == SHIFTS.index((0, 0))).sum()
    best = f"{SHIFTS[by_shift.mean(axis=1).argmin()]}; none for {unshifted} of {len(results)}"
    return f"{errors[is_object].mean():.1f} | {errors[~is_object].mean():.1f} | {best}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("work", type=Path, metavar="WORK_FOLDER")
    work = parser.parse_args().work.absolute()
    plain = train_small_flow.trained(work / "base")
    unseen = pairs(UNSEEN, 3)
    before, after = (np.stack([pair[side] for pair in unseen]) for side in (0, 1))
    shown = world.write_folder(work / "unseen", [(picture, "") for picture, _, _ in unseen[:SHOWN]])
    lora = {"model.lora_rank": 16, "data.global_batch_size": 4, "data.random_flip": "true", "trainer.max_steps": 2000}
    lora["model.learning_rate"] = 2e-3
    lora["samples.references"] = f"[{', '.join(map(str, sorted(shown.glob('*.png'))))}]"
    rows = {"the VAE alone": through_vae(Flux2KleinPipeline.from_pretrained(plain), after)}
    for name, base in {"text-to-image base": plain, "edit base": edit_base(work, plain)}.items():
        shutil.rmtree(work / name, ignore_errors=True)
        run = train(work, name, pairs(PAIRS, 2), {"model.base": base, **lora})
        pipeline = Flux2KleinPipeline.from_pretrained(base)
        rows[name] = edited(pipeline, unseen)
        pipeline.load_lora_weights(run / "model")
        rows[f"{name}, with the LoRA"] = edited(pipeline, unseen)
    for name, results in rows.items():
        print(f"| {name} | {judged(results, before, after)} |")


if __name__ == "__main__":
    main()
