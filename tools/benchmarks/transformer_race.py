"""Races a checkpointed LoRA on a transformer against musubi-tuner and diffusers' script.

    tools/benchmark transformer_race WORK_FOLDER --musubi CHECKOUT --script PATH/train_dreambooth_lora_flux2_klein.py

The model has FLUX.2 klein 4B's width, a fifth of its depth and random weights. A step takes one image of 1,024 tokens
beside 512 of text, in bf16, with cached latents and text. The LoRA has rank 16, on our recipe's layers. The peers need
torchvision, and musubi-tuner its own requirements: --peer_path names a folder that holds them.
"""

import argparse
import json
import os
import shutil
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import psutil
import torch
from diffusers import Flux2Transformer2DModel
from peft import LoraConfig
from safetensors.torch import save_file

from contestants import PROMPT, photo_folders
from lit_dreambooth.adapters.lora import Lora
from lit_dreambooth.families.inputs import Inputs
from lit_dreambooth.model.network import Network
from lit_dreambooth.storage import tensorfile
from lit_dreambooth.storage.tensorfile import Lazy
from lit_dreambooth.weights.components import fill
from lit_dreambooth.weights.opening import open_family
from one_device import print_table, report_round
from race import MAX_STEPS, Contestant, Race
from split_image import KEEPING_MEMORY, make_model
from timed_steps import flags

SINGLE_BLOCKS = 4
RANK = 16
SIDE = 32
"""An image has so many tokens along a side. The small VAE gives one for 8 x 8 pixels, and the true one for 16 x 16."""
TEXT_TOKENS = 512
TEXT_LAYERS = ["--text_encoder_out_layers", "9", "18", "27"]
LAYERS = ["to_q", "to_k", "to_v", "to_out.0", "to_qkv_mlp_proj"]
LAYERS += [f"single_transformer_blocks.{number}.attn.to_out" for number in range(SINGLE_BLOCKS)]


def gradients_apart(base: Path) -> float:
    """Holds our checkpointed pass against diffusers' and peft's, in fp32 and on a small image."""
    family = open_family(str(base))
    cpu = torch.device("cpu")
    network = Network(family, False, Lora(RANK, RANK), torch.float32)
    weights = network.initial_weights(0)
    weights |= {name: Lazy.of(0.01 * torch.randn(one.shape)) for name, one in network.trained().items()}
    network.recompute_activations(keeps_attention=True)
    fill(network, network.prepare(weights, cpu), cpu)
    inputs = Inputs.stand_in(family, 1, (64, 64), 64, torch.float32, cpu)
    with network.settle().one_pass():
        network(inputs).square().mean().backward()
    theirs = Flux2Transformer2DModel.from_pretrained(base, subfolder="transformer")
    theirs.add_adapter(LoraConfig(r=RANK, lora_alpha=RANK, target_modules=LAYERS))
    theirs.enable_gradient_checkpointing()
    ours = {name.removeprefix("transformer."): weight for name, weight in network.trained().items()}
    assert ours.keys() == {name for name, weight in theirs.named_parameters() if weight.requires_grad}
    theirs.load_state_dict(ours, strict=False)
    inputs.predict(family, theirs).square().mean().backward()
    found = torch.cat([weight.grad.flatten() for weight in ours.values()])
    wanted = torch.cat([theirs.get_parameter(name).grad.flatten() for name in ours])
    return float((found - wanted).norm() / wanted.norm())


def musubi_arguments(base: Path, work: Path) -> list[str]:
    """Writes the single file, and the cache that its two other scripts would make."""
    family = open_family(str(base))
    config = family.configs["transformer"]
    weights = family.original_format.single_file(family.weights, ["transformer"])
    with (work / "klein.safetensors").open("wb") as file:
        tensorfile.write(file, {name: lazy.to(torch.bfloat16) for name, lazy in weights.items()})
    cache = work / "musubi-cache"
    cache.mkdir(exist_ok=True)
    pixels = 16 * SIDE
    for number in range(5):
        latents = {f"latents_{SIDE}x{SIDE}_float32": torch.randn(config["in_channels"], SIDE, SIDE)}
        save_file(latents, cache / f"{number}_{pixels:04d}x{pixels:04d}_f2k4b.safetensors")
        text = {"ctx_vec_bfloat16": torch.randn(TEXT_TOKENS, family.text_width, dtype=torch.bfloat16)}
        save_file(text, cache / f"{number}_f2k4b_te.safetensors")
    data = {"resolution": [pixels, pixels], "image_directory": str(cache), "cache_directory": str(cache)}
    (work / "musubi.json").write_text(json.dumps({"datasets": [data]}))
    sizes = {"in_channels": config["in_channels"], "context_in_dim": family.text_width}
    sizes |= {"depth": 1, "depth_single_blocks": SINGLE_BLOCKS}
    settings = {
        "model_version": "klein-base-4b",
        "dit": work / "klein.safetensors",
        "dataset_config": work / "musubi.json",
        "output_dir": work / "out/musubi",
        "output_name": "lora",
        "sdpa": True,
        "mixed_precision": "bf16",
        "gradient_checkpointing": True,
        "network_module": "networks.lora_flux_2",
        "network_dim": RANK,
        "network_args": "exclude_patterns=['.*(mod|txt_attn|_mlp).*']",
        "optimizer_type": "adamw",
        "optimizer_args": "fused=True",
        "timestep_sampling": "uniform",
        "max_data_loader_n_workers": 0,
        "max_train_steps": MAX_STEPS,
    }
    return [str(Path(__file__).with_name("musubi_at_depth.py")), json.dumps(sizes), *flags(settings)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("work", type=Path, metavar="WORK_FOLDER")
    parser.add_argument("--musubi", type=Path, required=True)
    parser.add_argument("--script", type=Path, required=True)
    parser.add_argument("--peer_path", default="")
    parser.add_argument("--minutes", type=float, default=20)
    args = parser.parse_args()
    work = args.work.absolute()
    base = work / "klein"
    with ProcessPoolExecutor(1) as pool:  # Its memory goes back before any contestant starts.
        pool.submit(make_model, base, num_single_layers=SINGLE_BLOCKS).result()
        apart = pool.submit(gradients_apart, base).result()
        musubi = pool.submit(musubi_arguments, base, work).result()
    print(f"Our gradient differs from diffusers' by {apart:.1g} of its size.", flush=True)
    shutil.rmtree(work / "out", ignore_errors=True)
    photos = photo_folders(work, None)[0]
    ours = {
        "output_dir": work / "out/ours",
        "checkpoint_every": "null",
        "samples.prompts": "[]",
        "model.base": base,
        "model.lora_rank": RANK,
        "model.gradient_checkpointing": "true",
        "model.keep_attention": "true",  # `auto` takes it at the true depth.
        "data.instance_data": photos,
        "data.resolution": 8 * SIDE,
        "data.buckets": "false",
        "data.global_batch_size": 1,
        "data.cache_dir": work / "cache",
        "trainer.accelerator": "cpu",
        "trainer.precision": "bf16-mixed",
        "trainer.max_steps": MAX_STEPS,
    }
    script = {
        "pretrained_model_name_or_path": base,
        "output_dir": work / "out/diffusers",
        "instance_data_dir": photos,
        "instance_prompt": PROMPT,
        "resolution": 8 * SIDE,
        "train_batch_size": 1,
        "cache_latents": True,
        "gradient_checkpointing": True,
        "mixed_precision": "bf16",
        "rank": RANK,
        "lora_layers": ",".join(LAYERS),
        "max_train_steps": MAX_STEPS,
        "checkpointing_steps": 10**9,
    }
    path = os.pathsep.join([str(args.musubi.absolute() / "src"), args.peer_path, os.environ.get("PYTHONPATH", "")])
    for_peers = KEEPING_MEMORY | {"PYTHONPATH": path}
    entered = [
        Contestant("ours", lambda: ["lit_dreambooth", "fit", *flags(ours)], environment=KEEPING_MEMORY),
        Contestant("musubi-tuner", lambda: musubi, sys.executable, for_peers),
        Contestant("diffusers", lambda: [str(args.script), *flags(script), *TEXT_LAYERS], sys.executable, for_peers),
    ]
    race = Race(entered, 1, 1, 60 * args.minutes, psutil.virtual_memory().available, stay_alive=True)
    ending = race.run(lambda: report_round(race, {}))
    print_table(race, {})
    print(ending)


if __name__ == "__main__":
    main()
