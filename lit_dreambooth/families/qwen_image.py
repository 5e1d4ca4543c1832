"""Qwen-Image: Qwen2.5-VL's last layer, a video model's VAE, and a transformer with a stream for each of the two."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.nn.functional import pad, scaled_dot_product_attention

from lit_dreambooth.families.blocks import run_block, text_share
from lit_dreambooth.families.language_flow import LanguageFlowFamily
from lit_dreambooth.families.objectives import FLOW_TIMESTEPS
from lit_dreambooth.families.original_format import ModelSpec
from lit_dreambooth.families.prompts import Prompt
from lit_dreambooth.families.renamed_format import RenamedFormat
from lit_dreambooth.families.rotary import rotate, rotations
from lit_dreambooth.families.splitting import IMAGE, TEXT, share, whole
from lit_dreambooth.families.tensor_plan import JOINT_ATTENTION
from lit_dreambooth.families.text import MASK, Text
from lit_dreambooth.families.vae import VideoVae
from lit_dreambooth.storage.tensorfile import Lazy

CODE = "https://github.com/QwenLM/Qwen-Image"
BEFORE_CAPTION = (
    "<|im_start|>system\nDescribe the image by detailing the color, shape, size, texture, quantity, text, spatial "
    "relationships of the objects and background:<|im_end|>\n<|im_start|>user\n"
)
TOKENS_BEFORE_CAPTION = 34
AFTER_CAPTION = "<|im_end|>\n<|im_start|>assistant\n"


def centred(places: Tensor, grid: tuple[int, int]) -> Tensor:
    """Counts rows and columns from the image's middle."""
    return torch.stack([places[:, axis] - (side - side // 2) for axis, side in enumerate(grid)], dim=1)


class _Processor:
    """diffusers' rotates in complex numbers, which the compiler cannot fuse."""

    def __call__(
        self,
        attention: Any,
        hidden_states: Tensor,
        encoder_hidden_states: Tensor,
        encoder_hidden_states_mask: Tensor | None,
        image_rotary_emb: tuple[Tensor, Tensor],
        **_: Any,
    ) -> tuple[Tensor, Tensor]:
        image_table, text_table = image_rotary_emb

        def heads(states: Tensor, table: Tensor, *parts: Any) -> list[Tensor]:
            *layers, norm_query, norm_key = parts
            query, key, value = (layer(states).unflatten(-1, (-1, table.shape[-1])) for layer in layers)
            return [rotate(norm_query(query), table), rotate(norm_key(key), table), value]

        image_parts = (attention.to_q, attention.to_k, attention.to_v, attention.norm_q, attention.norm_k)
        text_layers = (attention.add_q_proj, attention.add_k_proj, attention.add_v_proj)
        image = heads(hidden_states, image_table, *image_parts)
        words = heads(encoder_hidden_states, text_table, *text_layers, attention.norm_added_q, attention.norm_added_k)
        query, key, value = (torch.cat(pair, dim=1).transpose(1, 2) for pair in zip(words, image, strict=True))
        mask = encoder_hidden_states_mask
        if mask is not None:
            mask = pad(mask, (0, hidden_states.shape[1]), value=True)[:, None, None]
        both = scaled_dot_product_attention(query, key, value, mask).transpose(1, 2).flatten(2).to(query.dtype)
        length = encoder_hidden_states.shape[1]
        return attention.to_out[0](both[:, length:].contiguous()), attention.to_add_out(both[:, :length].contiguous())


class QwenImage(LanguageFlowFamily):
    title = "Qwen-Image"
    pipelines = ("QwenImagePipeline",)
    prompt = Prompt(512, template=f"{BEFORE_CAPTION}{{}}{AFTER_CAPTION}", dropped=TOKENS_BEFORE_CAPTION)
    text_layers = (-1,)
    guidance_scale = 4.0
    sampling_steps = 50
    timestep_sampling = "uniform"
    overflows_fp16 = True
    repeated_blocks = ("QwenImageTransformerBlock",)
    lora_targets = ("to_q", "to_k", "to_v", "to_out.0")
    tensor_plan = replace(JOINT_ATTENTION, gathered=("img_mod.1", "txt_mod.1"), head_counts=("heads", "inner_dim"))
    split_attentions: ClassVar = {"*.attn": (TEXT, IMAGE)}
    modulations: ClassVar = {"img_mod.1": "img_mod.0", "txt_mod.1": "txt_mod.0"}
    closing_layers = ("img_mlp.net.2", "txt_mlp.net.2")

    def make_vae(self) -> VideoVae:
        return VideoVae(self)

    def adapt_denoiser(self, denoiser: Any) -> None:
        for block in denoiser.transformer_blocks:
            block.attn.processor = _Processor()

    def embed_time(self, denoiser: Any, timesteps: Tensor, pooled: Tensor, conditions: Tensor) -> Tensor:
        return denoiser.time_text_embed(timesteps / FLOW_TIMESTEPS, pooled)

    @property
    def references_are_at_time_zero(self) -> bool:
        return bool(self.configs["transformer"].get("zero_cond_t"))

    def conditions(self, geometry: Tensor, guidance: float) -> Tensor:
        """It is told nothing, so all images share the modulations of one timestep."""
        return torch.zeros_like(geometry)

    def predict(
        self, denoiser: Any, noisy: Tensor, timesteps: Tensor, text: Text, conditions: Tensor, *references: Tensor
    ) -> Tensor:
        # Each image is a frame of its own. The text lies on the diagonal of the three axes, beyond their edges.
        images = (noisy, *references)
        grids = list(map(self.grid, images))
        diagonal = max(map(max, grids)) // 2 + torch.arange(text["states"].shape[1], device=noisy.device)
        places = [pad(centred(self.places(one), grids[frame]), (1, 0), value=frame) for frame, one in enumerate(images)]
        image_places = share(torch.cat(places), IMAGE, dim=0)
        text_places = share(diagonal[:, None].expand(-1, 3), TEXT, dim=0)
        axes, theta = denoiser.pos_embed.axes_dim, denoiser.pos_embed.theta
        rotary = (rotations(image_places, axes, theta), rotations(text_places, axes, theta))

        text = text_share(text)
        image = denoiser.img_in(share(self.to_sequence(*images), IMAGE))
        words = denoiser.txt_in(denoiser.txt_norm(text["states"]))
        is_reference = None
        if self.references_are_at_time_zero:
            timesteps = pad(timesteps, (0, len(noisy)))
            is_reference = image_places[None, :, 0] > 0
        time = denoiser.time_text_embed(timesteps / FLOW_TIMESTEPS, image)
        for block in denoiser.transformer_blocks:
            words, image = run_block(denoiser, block, image, words, text.get(MASK), time, rotary, None, is_reference)
        output = denoiser.proj_out(denoiser.norm_out(image, time[: len(noisy)]))
        return self.from_sequence(whole(output, IMAGE), noisy)

    def unused(self, component: str) -> tuple[str, ...]:
        last = self.configs["transformer"]["num_layers"] - 1
        return f"transformer_blocks.{last}.attn.to_add_out.", f"transformer_blocks.{last}.txt_mlp."

    def guide(self, negative: Tensor, positive: Tensor, scale: float) -> Tensor:
        """Each patch keeps the norm that it has for the prompt alone."""
        guided = self.to_sequence(super().guide(negative, positive, scale))
        wanted_norm = self.to_sequence(positive).norm(dim=2, keepdim=True)
        return self.from_sequence(guided * wanted_norm / guided.norm(dim=2, keepdim=True), positive)

    def make_original_format(self) -> RenamedFormat:
        return RenamedFormat(self, {})

    @classmethod
    def base_config_for(cls, tensors: Mapping[str, Lazy], file_name: str) -> str | None:
        is_own = "txt_norm.weight" in tensors and "transformer_blocks.0.txt_mod.1.weight" in tensors
        return "Qwen/Qwen-Image" if is_own else None

    @property
    def model_spec(self) -> ModelSpec:
        return ModelSpec("Qwen-Image", "qwen_image", CODE)
