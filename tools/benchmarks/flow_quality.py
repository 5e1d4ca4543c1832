"""Measures what a quantized base and 8-bit products cost a LoRA under flow matching.

    tools/benchmark flow_quality WORK_FOLDER

The base is that of tools/train_small_flow.py, and the same with planted outliers. Quality is the gain, which is the
fall in the loss on pictures of the subject that no run has seen. diffusers computes it, on the plain base.
"""

import argparse
import json
import shutil
from pathlib import Path

import numpy as np
import torch
from diffusers import Flux2KleinPipeline

import drawn_world as world
import train_small_flow
from held_out import PICTURES
from lit_dreambooth.cli.lightning_cli import DreamBoothCLI
from timed_steps import flags
from train_small_flow import CAPTION_TOKENS

STEPS = 128
PHOTOS = 32
ARMS = {
    "plain": {},
    "int8 weights": {"model.quantize": "int8"},
    "int8 products": {"model.quantize": "int8", "model.quantized_matmul": "true"},
    "fp8 products": {"model.quantize": "fp8", "model.quantized_matmul": "true"},
}
OUTLIER = 30.0


@torch.no_grad()
def plant_outliers(transformer: torch.nn.Module) -> None:
    """In each MLP two hidden channels grow, and two others' gradients. The model computes what it did."""
    for block in (*transformer.transformer_blocks, *transformer.single_transformer_blocks):
        mlps = [(mlp.linear_in, mlp.linear_out) for name, mlp in block.named_children() if name.startswith("ff")]
        for first, second in mlps or [(block.attn.to_qkv_mlp_proj, block.attn.to_out)]:
            factors = torch.tensor([OUTLIER, OUTLIER, 1 / OUTLIER, 1 / OUTLIER])
            first.weight[-4:] *= factors[:, None]  # SwiGLU is linear in the second half of these.
            second.weight[:, -4:] /= factors


class HeldOutFlow:
    @torch.no_grad()
    def __init__(self, base: Path) -> None:
        self.pipeline = pipeline = Flux2KleinPipeline.from_pretrained(base)
        images, captions = zip(*world.subject_pictures(PICTURES, seed=99), strict=True)
        pixels = torch.from_numpy(np.stack(images)).permute(0, 3, 1, 2) / 127.5 - 1
        patches = pipeline._encode_vae_image(pixels, generator=None)
        latents = pipeline._pack_latents(patches)
        noise = torch.randn(latents.shape, generator=torch.Generator().manual_seed(0))
        times = torch.linspace(0.01, 0.99, len(images))
        text, text_ids = pipeline.encode_prompt(list(captions), max_sequence_length=CAPTION_TOKENS)
        self.target = noise - latents
        self.inputs = {"hidden_states": latents.lerp(noise, times[:, None, None]), "encoder_hidden_states": text}
        self.inputs |= {"timestep": times, "img_ids": pipeline._prepare_latent_ids(patches), "txt_ids": text_ids}
        self.of_base = self._loss()

    @torch.no_grad()
    def _loss(self) -> float:
        return float((self.pipeline.transformer(**self.inputs).sample - self.target).square().mean())

    def gain_of_lora(self, folder: Path) -> float:
        self.pipeline.load_lora_weights(folder)
        gain = self.of_base - self._loss()
        self.pipeline.unload_lora_weights()
        return gain


def train(base: Path, work: Path, settings: dict[str, object], steps: int) -> Path:
    run = work / "lora"
    shutil.rmtree(run, ignore_errors=True)
    usual = {
        "output_dir": run,
        "model.base": base,
        "model.lora_rank": 8,
        "model.learning_rate": 1e-3,
        "model.max_caption_tokens": CAPTION_TOKENS,
        "data.instance_data": work / "photos",
        "data.resolution": world.SIZE,
        "data.buckets": "false",
        "data.global_batch_size": 1,
        "data.cache_dir": work / "cache",
        "samples.prompts": "[]",
        "trainer.accelerator": "cpu",
        "trainer.max_steps": steps,
    }
    trainer = DreamBoothCLI(flags(usual | settings)).build()
    trainer.fit(trainer.module, trainer.data)
    return run


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("work", type=Path, metavar="WORK_FOLDER")
    parser.add_argument("--seeds", type=int, default=3)
    args = parser.parse_args()
    work = args.work.absolute()
    bases = {"as trained": train_small_flow.trained(work / "base"), "with outliers": work / "outliers"}
    pipeline = Flux2KleinPipeline.from_pretrained(bases["as trained"])
    plant_outliers(pipeline.transformer)
    pipeline.save_pretrained(bases["with outliers"])
    world.write_folder(work / "photos", world.subject_pictures(PHOTOS, 2))
    for title, base in bases.items():
        judge = HeldOutFlow(base)
        print(f"The base {title} has the loss {judge.of_base:.4f}.")
        means = []
        for arm, settings in ARMS.items():
            gains, left_out = [], []
            for seed in range(args.seeds):
                run = train(base, work, settings | {"seed_everything": seed}, STEPS)
                gains.append(judge.gain_of_lora(run / "model"))
                manifest = json.loads((run / f"checkpoints/step-{STEPS:08d}/manifest.json").read_text())
                left_out.append(len(manifest["plain_layers"] or ()))
            means.append(np.mean(gains))
            each = ", ".join(f"{one:.4f}" for one in gains)
            share = means[-1] / means[0]
            print(f"| {title} | {arm} | {means[-1]:.4f} ({each}) | {share:.1%} | left out: {left_out} |", flush=True)


if __name__ == "__main__":
    main()
