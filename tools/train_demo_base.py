"""Trains the demo's base model and draws the demo's photos.

    python tools/train_demo_base.py WORK_DIR

The VAE is trained here, and the UNet and text encoder by `lit-dreambooth fit`. Each stage is kept in WORK_DIR, so
the same command continues. The result replaces lit_dreambooth/demo. It takes about 30 minutes on one core.
"""

import argparse
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import torch
from diffusers import AutoencoderKL, StableDiffusionPipeline
from PIL import Image

import drawn_world as world
import random_models

DEMO = Path(__file__).parent.parent / "lit_dreambooth" / "demo"


def any_picture(rng: np.random.Generator) -> Image.Image:
    """Like a real VAE, ours must also keep pictures that the UNet has never seen."""
    if rng.random() < 0.4:
        return world.draw_scene(rng)[0]
    colour, core, sky, ground = (tuple(rng.integers(0, 256, 3).tolist()) for _ in range(4))
    setting = (sky, ground) if rng.random() < 0.3 else world.SETTINGS[rng.choice(list(world.SETTINGS))]
    return world.draw(rng, rng.choice(world.SHAPES), colour, setting, core if rng.random() < 0.7 else None)


def train_vae(steps: int) -> AutoencoderKL:
    torch.manual_seed(0)
    rng = np.random.default_rng(0)

    def batch(count: int) -> torch.Tensor:
        return torch.from_numpy(np.stack([any_picture(rng) for _ in range(count)])).permute(0, 3, 1, 2) / 127.5 - 1

    vae = random_models.vae((16, 32, 32), world.SIZE).to(memory_format=torch.channels_last)
    optimizer = torch.optim.AdamW(vae.parameters(), betas=(0.9, 0.98), fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(
        optimizer, 3e-3, total_steps=steps, pct_start=0.05, cycle_momentum=False
    )
    for step in range(steps):
        pixels = batch(12)
        posterior = vae.encode(pixels).latent_dist
        error = vae.decode(posterior.sample()).sample - pixels
        loss = error.abs().mean() + 2 * error.square().mean() + 2e-5 * posterior.kl().mean()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(vae.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
        if step % 200 == 0:
            print(f"VAE step {step}: mean error {error.abs().mean().item():.4f}", flush=True)
    with torch.no_grad():
        vae.register_to_config(scaling_factor=round(1 / vae.encode(batch(256)).latent_dist.sample().std().item(), 4))
    return vae.to(memory_format=torch.contiguous_format)


def untrained_pipeline(vae: AutoencoderKL) -> StableDiffusionPipeline:
    torch.manual_seed(0)
    words = random_models.tokenizer(world.WORDS, length=16)
    unet = random_models.two_level_unet((48, 80), 48, attention_head_dim=4, norm_num_groups=8)
    # With v-prediction and no signal left at the last timestep, a small model learns whole-picture colours.
    noise = random_models.scheduler("v_prediction", rescale_betas_zero_snr=True, timestep_spacing="trailing")
    return random_models.sd_pipeline(vae, words, random_models.text_config(words, 48, 2, 4), unet, noise)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("work", type=Path)
    parser.add_argument("--vae_steps", type=int, default=3000)
    parser.add_argument("--steps", type=int, default=10000)
    args = parser.parse_args()
    start, scenes, run = (args.work / name for name in ("start", "scenes", "run"))

    if not (args.work / "vae").exists():
        train_vae(args.vae_steps).save_pretrained(args.work / "vae")
    if not start.exists():
        untrained_pipeline(AutoencoderKL.from_pretrained(args.work / "vae")).save_pretrained(start)
    if not scenes.exists():
        rng = np.random.default_rng(1)
        world.write_folder(scenes, [world.draw_scene(rng) for _ in range(12000)])
    settings = {
        "output_dir": run,
        "checkpoint_every": 500,
        "model.base": start,
        "model.train_text_encoder": True,
        "model.learning_rate": 1.5e-3,
        "model.text_encoder_learning_rate": 1e-3,
        "model.lr_schedule": "cosine",
        "model.warmup_steps": 100,
        "data.instance_data": scenes,
        "data.caption_dropout": 0.1,
        "data.global_batch_size": 32,
        "samples.prompts": '["a ball", "a red box at night", "a blue cone on sand", "a sks ball in snow"]',
        "samples.guidance_scale": 2,
        "trainer.accelerator": "cpu",
        "trainer.max_steps": args.steps,
    }
    flags = [f"--{key}={value}" for key, value in settings.items()]
    subprocess.run([sys.executable, "-m", "lit_dreambooth", "fit", *flags], check=True)

    shutil.rmtree(DEMO, ignore_errors=True)
    pipeline = StableDiffusionPipeline.from_pretrained(run / "model").to(torch.float16)
    pipeline.save_pretrained(DEMO / "base")
    for config in (DEMO / "base").rglob("*.json"):  # They note their folder, and would load the weights as stored.
        config.write_text(config.read_text().replace(str(args.work), "drawn-world").replace("float16", "float32"))
    world.write_folder(DEMO / "photos", world.subject_pictures(6, seed=2))


if __name__ == "__main__":
    main()
