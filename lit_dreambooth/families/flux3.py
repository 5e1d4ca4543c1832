"""FLUX.3 klein: eight layers of Qwen3-VL, padded for each caption to a multiple of 80 tokens that are all attended."""

from collections.abc import Mapping
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.nn.functional import pad, silu

from lit_dreambooth.families.blocks import Fp32Norm, MaskingProcessor, key_mask, run_block, text_share
from lit_dreambooth.families.flux2 import Flux2Latents
from lit_dreambooth.families.language_model import LanguageModelEncoding
from lit_dreambooth.families.original_format import ModelSpec
from lit_dreambooth.families.prompts import Prompt
from lit_dreambooth.families.renamed_format import RenamedFormat
from lit_dreambooth.families.splitting import IMAGE, REFERENCES, TEXT, alone, share, whole
from lit_dreambooth.families.tensor_plan import TensorPlan
from lit_dreambooth.families.text import Text
from lit_dreambooth.storage.tensorfile import Lazy

SCHEDULER = {"_class_name": "FlowMatchEulerDiscreteScheduler", "shift": 6.93}
"""The published pipelines have no scheduler's config, and diffusers' blocks make this one."""
IMAGE_POSITION_SCALE = 0.5
NO_JUMP = -1.0
"""In place of the timestep that a sampler's step leads to, this asks a flow map for the velocity where it is."""
ORIGINAL_NAMES = {
    r"^x_embedders": "emb_in",
    r"^context_embedder": "txt_in",
    r"^timestep_embedder": "time_in",
    r"^target_timestep_embedder": "ref_time_in",
    r"\.linear_1\.": ".in_layer.",
    r"\.linear_2\.": ".out_layer.",
    r"^norm_out\.linear": "final_layer.image.adaLN_modulation.1",
    r"(_modulations\.\w+)\.linear": r"\1.lin",
    r"^proj_out": "final_layer.image.linear",
    r"^mode_blocks": "content_mode_blocks",
    r"^single_transformer_blocks": "single_blocks",
    r"attn\.to_([qkv])\.": r"\1_proj.",
    r"attn\.to_out\.0": "attn_out",
    r"attn\.norm_q\.weight": "norm.query_norm.scale",
    r"attn\.norm_k\.weight": "norm.key_norm.scale",
    r"ff\.linear_": "mlp_",
}


class Flux3Klein(Flux2Latents):
    """The distilled model is a flow map, which is also told the timestep that it is to jump to."""

    title = "FLUX.3 klein"
    pipelines = ("Flux3ModularPipeline", "Flux3DistilledModularPipeline")
    prompt = Prompt(8192, chat={}, pad_multiple=80)
    text_layers = tuple(range(4, 33, 4))
    guidance_scale = 3.5
    distilled_steps = 16
    repeated_blocks = ("Flux3ModeTransformerBlock", "Flux3SingleTransformerBlock")
    lora_targets = ("to_q", "to_k", "to_v", "to_out.0", "ff.linear_in", "ff.linear_out")
    tensor_plan = TensorPlan(
        split_output=("to_q", "to_k", "to_v"),
        split_input=("to_out.0",),
        gathered=("linear_in", "linear_out"),
        head_norms=("norm_q", "norm_k"),
        attentions=("attn",),
    )
    split_attentions: ClassVar = {
        "txt_mode_blocks.*.attn": (TEXT,),
        "mode_blocks.image.*.attn": (IMAGE,),
        "mode_blocks.image_cond.*.attn": (REFERENCES,),
        "single_transformer_blocks.*.attn": (TEXT, IMAGE, REFERENCES),
    }

    def repair_configs(self) -> None:
        self.scheduler_config = self.scheduler_config or dict(SCHEDULER)

    def make_text(self) -> LanguageModelEncoding:
        return LanguageModelEncoding(self, self.prompt, self.text_layers, padding_position=1)

    def adapt_denoiser(self, denoiser: Any) -> None:
        for attention in [part for part in denoiser.modules() if hasattr(part, "processor")]:
            attention.processor = MaskingProcessor(attention.processor)
            attention.norm_q = Fp32Norm(attention.norm_q)
            attention.norm_k = Fp32Norm(attention.norm_k)

    def unused(self, component: str) -> tuple[str, ...]:
        """These read only references, which not every pass has. They stay frozen, as a text encoder does."""
        owners = ("x_embedders", "mode_blocks", "early_stream_modulations", "single_stream_modulations")
        return tuple(f"{owner}.image_cond." for owner in owners)

    def conditions(self, geometry: Tensor, guidance: float) -> Tensor:
        return torch.full_like(geometry, NO_JUMP)

    def step_conditions(self, conditions: Tensor, next_timestep: Tensor) -> Tensor:
        return next_timestep.to(conditions.device).expand_as(conditions)

    def _times(self, denoiser: Any, timesteps: Tensor, jumps: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        """Gives the embedded time of the image, and that of the text and the references, which is always 0."""
        both = torch.cat([timesteps, torch.zeros_like(timesteps)])
        times = denoiser.timestep_embedder(denoiser.time_proj(both).to(dtype))
        if self.is_distilled:
            targets = torch.where(jumps == NO_JUMP, timesteps, jumps).repeat(2)
            times = times + denoiser.target_timestep_embedder(denoiser.time_proj(targets).to(dtype))
        image_time, text_time = times[:, None].chunk(2)
        return image_time, text_time

    def _early_blocks(
        self, denoiser: Any, mode: str, tokens: Tensor, positions: Tensor, time: Tensor
    ) -> tuple[Tensor, tuple[Tensor, Tensor]]:
        """Runs the blocks that are the image's own, or the references'. It gives their rotary tables too."""
        tokens = denoiser.x_embedders[mode](tokens)
        tables = denoiser.pos_embed(positions * pad(positions.new_full((2,), IMAGE_POSITION_SCALE), (1, 1), value=1))
        modulation = denoiser.early_stream_modulations[mode](silu(time))
        for block in denoiser.mode_blocks[mode]:
            tokens = run_block(denoiser, block, tokens, modulation, (*tables, None))
        return tokens, tables

    def predict(
        self, denoiser: Any, noisy: Tensor, timesteps: Tensor, text: Text, conditions: Tensor, *references: Tensor
    ) -> Tensor:
        """Unlike diffusers, this computes each modulation once for an image, and not for each of its tokens."""
        image_time, time_zero = self._times(denoiser, timesteps, conditions[:, 0], noisy.dtype)
        tables = [denoiser.pos_embed(self.text_positions(text["states"]))]
        text = text_share(text)
        words = denoiser.context_embedder(text["states"])
        modulation = denoiser.early_stream_modulations["txt"](silu(time_zero))
        for block in denoiser.txt_mode_blocks:
            words = run_block(denoiser, block, words, modulation, (*tables[0], key_mask(text)))

        tokens, positions = share(self.to_sequence(noisy), IMAGE), share(self.image_positions(noisy), IMAGE, dim=0)
        image, image_tables = self._early_blocks(denoiser, "image", tokens, positions, image_time)
        tables.append(image_tables)
        length = image.shape[1]
        image_modulation = denoiser.single_stream_modulations["image"](silu(image_time))
        if references:
            places = [self.image_positions(one, word=-number) for number, one in enumerate(references, start=1)]
            tokens, positions = (
                share(self.to_sequence(*references), REFERENCES),
                share(torch.cat(places), REFERENCES, 0),
            )
            seen, seen_tables = self._early_blocks(denoiser, "image_cond", tokens, positions, time_zero)
            tables.append(seen_tables)
            modulation = denoiser.single_stream_modulations["image_cond"](silu(time_zero))
            each = [image_modulation.expand(-1, length, -1), modulation.expand(-1, seen.shape[1], -1)]
            image, image_modulation = torch.cat([image, seen], dim=1), torch.cat(each, dim=1)
        elif self.calls_every_block:
            with alone():
                unread, _ = self._early_blocks(denoiser, "image_cond", tokens[:, :2], positions[:2], time_zero)
            modulation = denoiser.single_stream_modulations["image_cond"](time_zero)
            image = image + 0 * (unread[0, 0, 0] + modulation[0, 0, 0])  # The backward pass gathers them too.

        joined = (*map(torch.cat, zip(*tables, strict=True)), key_mask(text, after=image.shape[1]))
        text_modulation = denoiser.single_stream_modulations["txt"](silu(time_zero))
        for block in denoiser.single_transformer_blocks:
            words, image = run_block(denoiser, block, image, words, image_modulation, text_modulation, joined)
        output = denoiser.proj_out(denoiser.norm_out(image[:, :length], image_time))
        return self.from_sequence(whole(output, IMAGE), noisy)

    @property
    def is_distilled(self) -> bool:
        return bool(self.configs["transformer"].get("flow_map"))

    def needs_negative(self, guidance_scale: float) -> bool:
        return guidance_scale != self.no_guidance and not self.is_distilled

    @property
    def exported_pipeline(self) -> str:
        return str(self.source.index["_class_name"])

    def make_original_format(self) -> RenamedFormat:
        swapped = ("norm_out.linear",)
        return RenamedFormat(self, ORIGINAL_NAMES, swapped, ignored=("repa_projectors.",), dotted_lora=True)

    @classmethod
    def base_config_for(cls, tensors: Mapping[str, Lazy], file_name: str) -> str | None:
        if "early_stream_modulations.image.lin.weight" not in tensors:
            return None
        is_distilled = "ref_time_in.in_layer.weight" in tensors
        return "black-forest-labs/flux-3-image-klein" if is_distilled else "black-forest-labs/flux-3-image-klein-base"

    @property
    def model_spec(self) -> ModelSpec:
        return ModelSpec("Flux.3-klein", "flux_3_klein")
