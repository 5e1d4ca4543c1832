"""The least that an eager trainer can do in a step: the UNet's forward and backward pass, and a fused AdamW step."""

import argparse
import itertools
import json
from typing import Any

import torch
from diffusers import UNet2DConditionModel


def _conditions(unet: UNet2DConditionModel, images: int) -> dict[str, Any]:
    config = unet.config
    found = {"encoder_hidden_states": torch.randn(images, 77, config.cross_attention_dim, device=unet.device)}
    if config.addition_embed_type != "text_time":
        return found
    pooled_width = config.projection_class_embeddings_input_dim - 6 * config.addition_time_embed_dim
    pooled = torch.randn(images, pooled_width, device=unet.device)
    return found | {"added_cond_kwargs": {"text_embeds": pooled, "time_ids": pooled.new_zeros(images, 6)}}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--base", required=True)
    for name in ("images", "steps", "lora_rank"):
        parser.add_argument(f"--{name}", type=int)
    parser.add_argument("--sizes", type=json.loads, help="the widths and heights that the steps take in turn, as JSON")
    parser.add_argument("--precision", choices=["no", "bf16", "fp16"])
    args = parser.parse_args()
    device = "cuda" if torch.cuda.is_available() else "cpu"
    dtype = {"no": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}[args.precision]

    unet = UNet2DConditionModel.from_pretrained(args.base, subfolder="unet").to(device).train()
    if args.lora_rank:
        from peft import LoraConfig

        unet.requires_grad_(False).to(dtype)
        unet.add_adapter(LoraConfig(r=args.lora_rank, target_modules=["to_q", "to_k", "to_v", "to_out.0"]))
    trained = [weight for weight in unet.parameters() if weight.requires_grad]
    for weight in trained:
        weight.data = weight.data.float().clone()  # Out of the mapped file, as a trainer's are after a step.
    optimizer = torch.optim.AdamW(trained, lr=2e-6, fused=True)
    batches = [torch.randn(args.images, 4, height // 8, width // 8, device=device) for width, height in args.sizes]
    conditions = _conditions(unet, args.images)
    for latents in itertools.islice(itertools.cycle(batches), args.steps):
        with torch.autocast(device, dtype, enabled=dtype != torch.float32):
            output = unet(latents, torch.randint(1000, (args.images,), device=device), **conditions).sample
        (output.float() - latents).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()


if __name__ == "__main__":
    main()
