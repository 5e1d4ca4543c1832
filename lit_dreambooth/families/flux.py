"""FLUX.1: CLIP's pooled output and T5, and a transformer over 2 x 2 patches that is told its guidance."""

import math
from collections.abc import Mapping
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.nn.functional import pixel_shuffle, pixel_unshuffle

from lit_dreambooth.families.clip import CLIP_BLOCKS
from lit_dreambooth.families.constants import computed_once
from lit_dreambooth.families.flow import FlowFamily, joint_attention
from lit_dreambooth.families.objectives import FLOW_TIMESTEPS
from lit_dreambooth.families.original_format import Fused, ModelSpec
from lit_dreambooth.families.tensor_plan import JOINT_ATTENTION
from lit_dreambooth.families.text import Text

BLACK_FOREST_LABS = "https://github.com/black-forest-labs/flux"
RESOLUTION = 1024


class Flux(FlowFamily):
    title = "FLUX.1"
    pipelines = ("FluxPipeline",)
    tokenizer_of: ClassVar = {"text_encoder": "tokenizer", "text_encoder_2": "tokenizer_2"}
    t5 = "text_encoder_2"
    t5_tokens = 512
    kohya_prefixes: ClassVar = {"transformer": "lora_unet", "text_encoder": "lora_te1"}
    guidance_scale = 3.5
    guides_itself = True
    sampling_steps = 28
    timestep_sampling = "uniform"
    lora_targets = (*FlowFamily.lora_targets, "ff.net.0.proj", "ff.net.2", "ff_context.net.0.proj", "ff_context.net.2")
    packing = 4
    repeated_blocks = ("FluxTransformerBlock", "FluxSingleTransformerBlock")
    sharded_blocks = (*repeated_blocks, *CLIP_BLOCKS, "T5Block")
    tensor_plan = JOINT_ATTENTION
    transformer_prefix = ""
    single_file_has_vae = False

    @property
    def resolution(self) -> int:
        return int(self.configs["vae"].get("sample_size", RESOLUTION))

    @property
    def is_distilled(self) -> bool:
        """FLUX.1 [schnell] is the one that is not told its guidance."""
        return bool(self.source.index.get("is_distilled", not self.configs["transformer"].get("guidance_embeds")))

    def text_widths(self) -> list[tuple[int | None, int | None]]:
        pooled = self.configs["text_encoder"]["hidden_size"]
        return [*super().text_widths(), (pooled, self.configs["transformer"].get("pooled_projection_dim"))]

    def embed(self, encoders: Mapping[str, nn.Module], tokens: Text) -> Text:
        pooled = encoders["text_encoder"](tokens["text_encoder"][:, 0]).pooler_output
        return {"states": self.embed_t5(encoders, tokens), "pooled": pooled}

    def embedding_shapes(self, tokens: int) -> dict[str, tuple[int, ...]]:
        return {"states": (self.t5_length, self.text_width), "pooled": (self.configs["text_encoder"]["hidden_size"],)}

    def conditions(self, geometry: Tensor, guidance: float) -> Tensor:
        return torch.full_like(geometry, guidance)

    def predict(self, denoiser: nn.Module, noisy: Tensor, timesteps: Tensor, text: Text, conditions: Tensor) -> Tensor:
        patches = pixel_unshuffle(noisy, self.patch)
        rows, columns = (torch.arange(side, device=noisy.device) for side in patches.shape[2:])
        places = nn.functional.pad(torch.cartesian_prod(rows, columns), (1, 0)).float()
        tokens = text["states"].shape[1]
        with computed_once(denoiser.get_submodule("pos_embed"), key=(patches.shape[2:], tokens, noisy.device)):
            output = denoiser(
                hidden_states=patches.flatten(2).transpose(1, 2),
                encoder_hidden_states=text["states"],
                pooled_projections=text["pooled"],
                timestep=timesteps / FLOW_TIMESTEPS,
                img_ids=places,
                txt_ids=places.new_zeros(tokens, places.shape[1]),
                guidance=conditions[:, 0] if self.configs["transformer"].get("guidance_embeds") else None,
                return_dict=False,
            )[0]
        return pixel_shuffle(output.transpose(1, 2).reshape(patches.shape), self.patch)

    def start_sampling(self, steps: int, cells: int, device: torch.device) -> Any:
        return self.evenly_spaced_sampler(steps, math.log(self.shift(cells)), device)

    @property
    def model_spec(self) -> ModelSpec:
        architecture = "flux-1-dev" if self.configs["transformer"].get("guidance_embeds") else "flux-1-schnell"
        return ModelSpec(architecture, "flux1", BLACK_FOREST_LABS)

    def original_layers(self) -> Fused:
        config = self.configs["transformer"]
        layers: Fused = {"img_in": ["x_embedder"], "txt_in": ["context_embedder"]}
        for theirs, ours in {"time": "timestep", "vector": "text", "guidance": "guidance"}.items():
            layers[f"{theirs}_in.in_layer"] = [f"time_text_embed.{ours}_embedder.linear_1"]
            layers[f"{theirs}_in.out_layer"] = [f"time_text_embed.{ours}_embedder.linear_2"]
        parts = {"qkv": "attn.qkv", "out": "attn.proj", "modulation": "mod.lin", "up": "mlp.0", "down": "mlp.2"}
        parts |= {"norm_q": "attn.norm.query_norm", "norm_k": "attn.norm.key_norm"}
        for n in range(config["num_layers"]):
            for side, stream in (("image", "img"), ("text", "txt")):
                named = joint_attention(f"transformer_blocks.{n}.", side)
                layers |= {f"double_blocks.{n}.{stream}_{parts[part]}": names for part, names in named.items()}
        single = {
            "linear1": ["attn.to_q", "attn.to_k", "attn.to_v", "proj_mlp"],
            "linear2": ["proj_out"],
            "modulation.lin": ["norm.linear"],
            "norm.query_norm": ["attn.norm_q"],
            "norm.key_norm": ["attn.norm_k"],
        }
        for n in range(config["num_single_layers"]):
            for theirs, names in single.items():
                layers[f"single_blocks.{n}.{theirs}"] = [f"single_transformer_blocks.{n}.{name}" for name in names]
        return layers
