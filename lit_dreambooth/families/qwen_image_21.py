"""Qwen-Image 2.1: Qwen3-VL's last layer before its norm, an RGBA VAE, and one stream in which the text is causal."""

import math
from collections.abc import Mapping
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.nn.functional import pad, scaled_dot_product_attention

from lit_dreambooth.families.blocks import key_mask, run_block, text_lengths
from lit_dreambooth.families.language_flow import LanguageFlowFamily
from lit_dreambooth.families.language_model import LanguageModelEncoding
from lit_dreambooth.families.objectives import FLOW_TIMESTEPS
from lit_dreambooth.families.original_format import ModelSpec
from lit_dreambooth.families.prompts import Prompt
from lit_dreambooth.families.qwen_image import AFTER_CAPTION, CODE, centred
from lit_dreambooth.families.renamed_format import RenamedFormat
from lit_dreambooth.families.rotary import rotate, rotations
from lit_dreambooth.families.splitting import IMAGE, share, whole
from lit_dreambooth.families.tensor_plan import TensorPlan
from lit_dreambooth.families.text import Text
from lit_dreambooth.families.vae import RgbaVideoVae
from lit_dreambooth.storage.tensorfile import Lazy

SYSTEM = "<|im_start|>system\nComprehend and analyze the provided prompt.<|im_end|>\n"
SLOT_CELLS = 2
"""diffusers' pipeline needs a whole number of squares with so many latent cells along a side."""


class _OwnPositionsProcessor:
    """diffusers' processor takes one table of positions for a batch, so a caption's padding would move its image."""

    def __call__(
        self, attention: Any, states: Tensor, attention_mask: Tensor | None, rotary_emb: tuple[Tensor, Tensor], **_: Any
    ) -> Tensor:
        length = rotary_emb[0].shape[1]
        rotary = torch.cat(rotary_emb, dim=1)
        head_width = rotary.shape[-1]
        layers = (attention.to_q, attention.to_k, attention.to_v)
        query, key, value = (layer(states).unflatten(-1, (-1, head_width)) for layer in layers)
        query = rotate(attention.norm_q(query).to(value.dtype), rotary).transpose(1, 2)
        key = rotate(attention.norm_k(key).to(value.dtype), rotary).transpose(1, 2)
        value = value.transpose(1, 2)
        # No word looks ahead, so none sees the padding.
        words = scaled_dot_product_attention(
            query[:, :, :length], key[:, :, :length], value[:, :, :length], is_causal=True
        )
        image = scaled_dot_product_attention(query[:, :, length:], key, value, attn_mask=attention_mask)
        return attention.to_out[0](torch.cat([words, image], dim=2).transpose(1, 2).flatten(2))


class QwenImage21(LanguageFlowFamily):
    title = "Qwen-Image 2.1"
    pipelines = ("QwenImage21Pipeline",)
    tokenizer_of: ClassVar = {"text_encoder": "processor"}
    prompt = Prompt(8192, template=f"{SYSTEM}<|im_start|>user\n{{}}{AFTER_CAPTION}", dropped=SYSTEM, blank=" ")
    text_layers = (-1,)
    guidance_scale = 1.0
    sampling_steps = 40
    timestep_sampling = "uniform"
    patch = 1
    packing = 1
    repeated_blocks = ("QwenImage21TransformerBlock",)
    same_input = (("to_q", "to_k", "to_v"), ("gate_layer", "proj"))
    tensor_plan = TensorPlan(
        split_output=("to_q", "to_k", "to_v", "img_mlp.proj", "img_mlp.gate_layer"),
        split_input=("to_out.0", "img_mlp.out"),
        gathered=(),
        head_norms=("norm_q", "norm_k"),
        attentions=(),
    )
    # No word reads the image, so each rank computes the whole text.
    split_attentions: ClassVar = {"*.attn": (IMAGE,)}

    @property
    def size_multiple(self) -> int:
        return self.downscale * SLOT_CELLS

    @property
    def text_width(self) -> int:
        return int(self.configs["transformer"]["context_in_dim"])

    def make_text(self) -> LanguageModelEncoding:
        return LanguageModelEncoding(self, self.prompt, self.text_layers, normed=False)

    def make_vae(self) -> RgbaVideoVae:
        return RgbaVideoVae(self)

    def adapt_denoiser(self, denoiser: Any) -> None:
        for block in denoiser.transformer_blocks:
            block.attn.processor = _OwnPositionsProcessor()

    def _rotations(self, denoiser: Any, noisy: Tensor, text: Text) -> tuple[Tensor, ...]:
        """The text lies on the diagonal of the three axes. On the first, the image follows its own caption."""
        lengths = text_lengths(text)
        words = torch.arange(text["states"].shape[1], device=noisy.device)[:, None].expand(len(lengths), -1, 3)
        places = share(centred(self.places(noisy), self.grid(noisy)), IMAGE, dim=0).expand(len(lengths), -1, -1)
        image = torch.cat([lengths[..., None].expand(-1, places.shape[1], 1), places], dim=2)
        return tuple(rotations(some, denoiser.pos_embed.axes_dim, denoiser.pos_embed.theta) for some in (words, image))

    def predict(self, denoiser: Any, noisy: Tensor, timesteps: Tensor, text: Text, conditions: Tensor) -> Tensor:
        image = denoiser.img_in(share(self.to_sequence(noisy), IMAGE))
        both = torch.cat([denoiser.txt_in(text["states"]), image], dim=1)
        length = text["states"].shape[1]
        times = timesteps / FLOW_TIMESTEPS
        is_image = None
        if denoiser.config.causal_condition:  # The text is modulated by one more row, for the time 0.
            times = pad(times, (0, 1))
            is_image = torch.arange(both.shape[1], device=noisy.device) >= length
        time = denoiser.time_text_embed(times, image)
        modulation = denoiser.modulation(time)
        rotary = self._rotations(denoiser, noisy, text)
        mask = key_mask(text, after=image.shape[1])
        for block in denoiser.transformer_blocks:
            both = run_block(denoiser, block, both, modulation, rotary, mask, is_image)
        output = denoiser.proj_out(denoiser.norm_out(both[:, length:], time[: len(noisy)]))
        return self.from_sequence(whole(output, IMAGE), noisy)

    @property
    def _own_noise_levels(self) -> list[float]:
        """A distilled model's pipeline lists the noise levels that it was made for."""
        return self.source.index.get("sample_sigmas") or []

    @property
    def is_distilled(self) -> bool:
        return bool(self._own_noise_levels)

    @property
    def usual_steps(self) -> int | None:
        return len(self._own_noise_levels) or None

    def start_sampling(self, steps: int, cells: int, device: torch.device) -> Any:
        if steps != self.usual_steps:
            return super().start_sampling(steps, cells, device)
        scheduler = self.scheduler()
        scheduler.set_timesteps(sigmas=self._own_noise_levels, mu=math.log(self.shift(cells)), device=device)
        return scheduler

    def make_original_format(self) -> RenamedFormat:
        return RenamedFormat(self, {r"img_mlp\.gate_layer": "img_mlp.gate_up", r"img_mlp\.proj": "img_mlp.gate_up"})

    @classmethod
    def base_config_for(cls, tensors: Mapping[str, Lazy], file_name: str) -> str | None:
        return "Qwen/Qwen-Image-2.1" if "txt_in.text_norm.weight" in tensors else None

    @property
    def model_spec(self) -> ModelSpec:
        return ModelSpec("Qwen-Image-2.1", "qwen_image_21", CODE)
