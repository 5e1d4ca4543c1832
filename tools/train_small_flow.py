"""Trains a small transformer in FLUX.2 klein's layout on the drawn world, by flow matching.

    python tools/train_small_flow.py WORK_DIR

It takes the demo's VAE and a frozen language model with random weights. `lit-dreambooth fit` trains the rest, and the
same command continues. The result is WORK_DIR/run/model. It takes about 5 minutes on one core.
"""

import argparse
import subprocess
import sys
from pathlib import Path

import diffusers
import numpy as np
import torch
import transformers
from torch.nn.functional import pixel_unshuffle

import drawn_world as world
from lit_dreambooth.storage import shipped
from random_language_flows import chat_tokenizer

CAPTION_TOKENS = 16
TEXT_WIDTH = 32
SCENES = 3000
STEPS = 1500


def _vae(pictures: list) -> diffusers.AutoencoderKLFlux2:
    """FLUX.2's is the usual one, with the statistics of its latents' patches."""
    demo = diffusers.AutoencoderKL.from_pretrained(shipped.resolve("demo:base"), subfolder="vae")
    vae = diffusers.AutoencoderKLFlux2.from_config(demo.config)
    assert not vae.load_state_dict(demo.state_dict(), strict=False).unexpected_keys
    pixels = torch.from_numpy(np.stack(pictures)).permute(0, 3, 1, 2) / 127.5 - 1
    with torch.no_grad():
        patches = pixel_unshuffle(vae.encode(pixels).latent_dist.mode(), 2)
    vae.bn.running_var, vae.bn.running_mean = torch.var_mean(patches, dim=(0, 2, 3))
    return vae


def untrained_pipeline(scenes: list) -> diffusers.Flux2KleinPipeline:
    torch.manual_seed(0)
    pictures, captions = zip(*scenes, strict=True)
    words = chat_tokenizer().train_new_from_iterator(captions, vocab_size=380)
    words.chat_template = "<|im_start|>{{ messages[0].content }}"
    sizes = {"hidden_size": TEXT_WIDTH, "intermediate_size": TEXT_WIDTH, "num_attention_heads": 2, "head_dim": 16}
    text = transformers.Qwen3Config(vocab_size=len(words), num_hidden_layers=28, num_key_value_heads=1, **sizes)
    encoder = transformers.Qwen3ForCausalLM(text)
    torch.nn.init.normal_(encoder.get_input_embeddings().weight)  # So that a word outweighs what the layers add.
    transformer = diffusers.Flux2Transformer2DModel(
        in_channels=16,
        num_layers=2,
        num_single_layers=3,
        num_attention_heads=4,
        attention_head_dim=32,
        axes_dims_rope=(8, 8, 8, 8),
        joint_attention_dim=3 * TEXT_WIDTH,
        guidance_embeds=False,
    )
    noise = diffusers.FlowMatchEulerDiscreteScheduler(use_dynamic_shifting=True)
    return diffusers.Flux2KleinPipeline(noise, _vae(list(pictures[:256])), encoder, words, transformer)


def trained(work: Path, steps: int = STEPS, scene_count: int = SCENES) -> Path:
    """Gives the model's folder, and trains it unless it is there."""
    start, folder, run = (work / name for name in ("start", "scenes", "run"))
    if (run / "model").exists():
        return run / "model"
    if not start.exists():
        rng = np.random.default_rng(1)
        scenes = [world.draw_scene(rng) for _ in range(scene_count)]
        world.write_folder(folder, scenes)
        untrained_pipeline(scenes).save_pretrained(start)
    settings = {
        "output_dir": run,
        "checkpoint_every": 500,
        "model.base": start,
        "model.max_caption_tokens": CAPTION_TOKENS,
        "model.learning_rate": 1e-3,
        "model.lr_schedule": "cosine",
        "model.warmup_share": 0.05,
        "data.instance_data": folder,
        "data.resolution": world.SIZE,
        "data.buckets": "false",
        "data.caption_dropout": 0.1,
        "data.global_batch_size": 32,
        "data.cache_dir": work / "cache",
        "samples.prompts": '["a ball", "a red box at night", "a blue cone on sand"]',
        "samples.guidance_scale": 2,
        "trainer.accelerator": "cpu",
        "trainer.max_steps": steps,
    }
    flags = [f"--{key}={value}" for key, value in settings.items()]
    subprocess.run([sys.executable, "-m", "lit_dreambooth", "fit", *flags], check=True)
    return run / "model"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("work", type=Path)
    parser.add_argument("--steps", type=int, default=STEPS)
    arguments = parser.parse_args()
    print(trained(arguments.work.absolute(), arguments.steps))
