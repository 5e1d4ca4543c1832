"""FLUX.1: CLIP's pooled output and T5, and a transformer over 2 x 2 patches that is told its guidance."""

import math
from collections.abc import Mapping
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from lit_dreambooth.families.clip import CLIP_BLOCKS
from lit_dreambooth.families.constants import computed_once
from lit_dreambooth.families.flow import FlowFamily
from lit_dreambooth.families.objectives import FLOW_TIMESTEPS
from lit_dreambooth.families.original_format import ModelSpec
from lit_dreambooth.families.renamed_format import RenamedFormat
from lit_dreambooth.families.splitting import IMAGE, TEXT, place, share, whole
from lit_dreambooth.families.tensor_plan import JOINT_ATTENTION
from lit_dreambooth.families.text import Text

BLACK_FOREST_LABS = "https://github.com/black-forest-labs/flux"
RESOLUTION = 1024
SHARED_NAMES = {
    r"^x_embedder": "img_in",
    r"^context_embedder": "txt_in",
    r"^time_\w+\.timestep_embedder": "time_in",
    r"^time_\w+\.guidance_embedder": "guidance_in",
    r"\.linear_1\.": ".in_layer.",
    r"\.linear_2\.": ".out_layer.",
    r"^norm_out\.linear": "final_layer.adaLN_modulation.1",
    r"^proj_out": "final_layer.linear",
    r"^transformer_blocks": "double_blocks",
    r"^single_transformer_blocks(\.\d+)(\.attn)?": r"single_blocks\1",
    r"attn\.to_q\.": "img_attn.qkv.",
    r"attn\.to_k\.": "img_attn.qkv.",
    r"attn\.to_v\.": "img_attn.qkv.",
    r"attn\.add_q_proj": "txt_attn.qkv",
    r"attn\.add_k_proj": "txt_attn.qkv",
    r"attn\.add_v_proj": "txt_attn.qkv",
    r"attn\.to_out\.0": "img_attn.proj",
    r"attn\.to_add_out": "txt_attn.proj",
    r"attn\.norm_added_": "txt_attn.norm_",
    r"\.attn\.norm_": ".img_attn.norm_",
    r"norm_q\.weight": "norm.query_norm.scale",
    r"norm_k\.weight": "norm.key_norm.scale",
    r"\.ff\.": ".img_mlp.",
    r"\.ff_context\.": ".txt_mlp.",
}
"""FLUX.1 and FLUX.2 have these rules in common."""
ORIGINAL_NAMES = SHARED_NAMES | {
    r"^time_text_embed\.text_embedder": "vector_in",
    r"norm1\.linear": "img_mod.lin",
    r"norm1_context\.linear": "txt_mod.lin",
    r"net\.(\d)(\.proj)?": r"\1",
    # The rest is of the single blocks.
    r"norm\.linear": "modulation.lin",
    r"to_q": "linear1",
    r"to_k": "linear1",
    r"to_v": "linear1",
    r"proj_mlp": "linear1",
    r"proj_out": "linear2",
}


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
    split_attentions: ClassVar = {"*.attn": (TEXT, IMAGE)}
    modulations: ClassVar = {f"{norm}.linear": f"{norm}.silu" for norm in ("norm1", "norm1_context", "norm")}
    closing_layers = ("ff.net.2", "ff_context.net.2", "proj_out")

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

    def embed_time(self, denoiser: Any, timesteps: Tensor, pooled: Tensor, conditions: Tensor) -> Tensor:
        told = [timesteps / FLOW_TIMESTEPS]
        if self.configs["transformer"].get("guidance_embeds"):
            told.append(conditions[:, 0])
        return denoiser.time_text_embed(*(value.to(pooled.dtype) * FLOW_TIMESTEPS for value in told), pooled)

    def predict(
        self, denoiser: nn.Module, noisy: Tensor, timesteps: Tensor, text: Text, conditions: Tensor, *references: Tensor
    ) -> Tensor:
        images = (noisy, *references)
        places = torch.cat([pad(self.places(image), (1, 0), value=frame) for frame, image in enumerate(images)])
        states = share(text["states"], TEXT)
        tokens = states.shape[1]
        shape = (*map(self.grid, images), tokens, place(), noisy.device)
        with computed_once(denoiser.get_submodule("pos_embed"), key=shape):
            output = denoiser(
                hidden_states=share(self.to_sequence(*images), IMAGE),
                encoder_hidden_states=states,
                pooled_projections=text["pooled"],
                timestep=timesteps / FLOW_TIMESTEPS,
                img_ids=share(places, IMAGE, dim=0),
                txt_ids=places.new_zeros(tokens, places.shape[1]),
                guidance=conditions[:, 0] if self.configs["transformer"].get("guidance_embeds") else None,
                return_dict=False,
            )[0]
        return self.from_sequence(whole(output, IMAGE), noisy)

    def start_sampling(self, steps: int, cells: int, device: torch.device) -> Any:
        return self.evenly_spaced_sampler(steps, math.log(self.shift(cells)), device)

    @property
    def model_spec(self) -> ModelSpec:
        architecture = "flux-1-dev" if self.configs["transformer"].get("guidance_embeds") else "flux-1-schnell"
        return ModelSpec(architecture, "flux1", BLACK_FOREST_LABS)

    def make_original_format(self) -> RenamedFormat:
        return RenamedFormat(self, ORIGINAL_NAMES, swapped=("norm_out.linear",))


class FluxKontext(Flux):
    """It has FLUX.1 [dev]'s tensors. A reference's tokens follow the image's, as the frame 1."""

    title = "FLUX.1 Kontext"
    pipelines = ("FluxKontextPipeline",)
    most_references = 1
    guidance_scale = 2.5

    @property
    def model_spec(self) -> ModelSpec:
        return ModelSpec("Flux.1-dev-Kontext", "flux_kontext", BLACK_FOREST_LABS)
