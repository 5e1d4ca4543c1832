"""Krea 2: twelve layers of Qwen3-VL, which the transformer fuses itself, and Qwen-Image's VAE."""

import math
from collections.abc import Mapping
from typing import ClassVar

from torch import Tensor, nn
from torch.nn.functional import pad

from lit_dreambooth.families.blocks import Fp32Norm, text_share
from lit_dreambooth.families.language_flow import LanguageFlowFamily
from lit_dreambooth.families.language_model import LanguageModelEncoding
from lit_dreambooth.families.objectives import FLOW_TIMESTEPS
from lit_dreambooth.families.original_format import ModelSpec
from lit_dreambooth.families.prompts import Prompt
from lit_dreambooth.families.qwen_image import AFTER_CAPTION, BEFORE_CAPTION, TOKENS_BEFORE_CAPTION
from lit_dreambooth.families.renamed_format import RenamedFormat
from lit_dreambooth.families.splitting import IMAGE, TEXT, share, whole
from lit_dreambooth.families.tensor_plan import TensorPlan
from lit_dreambooth.families.text import MASK, Text
from lit_dreambooth.families.vae import VideoVae
from lit_dreambooth.storage.tensorfile import Lazy

TURBO_LOG_SHIFT = 1.15
"""Turbo was distilled at this shift, whatever the image's size."""
ORIGINAL_NAMES = {
    r"^img_in": "first",
    r"^time_embed\.linear_1": "tmlp.0",
    r"^time_embed\.linear_2": "tmlp.2",
    r"^time_mod_proj": "tproj.1",
    r"^txt_in\.norm\.weight": "txtmlp.0.scale",
    r"^txt_in\.linear_1": "txtmlp.1",
    r"^txt_in\.linear_2": "txtmlp.3",
    r"^text_fusion": "txtfusion",
    r"^transformer_blocks": "blocks",
    r"^final_layer\.norm\.weight": "last.norm.scale",
    r"^final_layer\.scale_shift_table": "last.modulation.lin",
    r"^final_layer": "last",
    r"to_([qkv])\.": r"w\1.",
    r"to_out\.0": "wo",
    r"to_gate": "gate",
    r"norm_([qk])\.weight": r"qknorm.\1norm.scale",
    r"\.ff\.": ".mlp.",
    r"norm1\.weight": "prenorm.scale",
    r"norm2\.weight": "postnorm.scale",
    r"scale_shift_table": "mod.lin",
}


class Krea2(LanguageFlowFamily):
    """diffusers pads between a caption and its suffix. That padding is masked and has no position, so we omit it."""

    title = "Krea 2"
    pipelines = ("Krea2Pipeline",)
    prompt = Prompt(512, template=BEFORE_CAPTION + "{}", dropped=TOKENS_BEFORE_CAPTION, suffix=AFTER_CAPTION)
    text_layers = tuple(range(2, 36, 3))
    guidance_scale = 4.5
    no_guidance = 0.0
    sampling_steps = 28
    distilled_steps = 8
    timestep_sampling = "uniform"
    repeated_blocks = ("Krea2TransformerBlock",)
    lora_targets = (
        *("to_q", "to_k", "to_v", "to_gate", "to_out.0", "ff.up", "ff.down", "img_in", "final_layer.linear"),
        *("text_fusion.projector", "txt_in.linear_*", "time_embed.linear_*", "time_mod_proj"),
    )
    same_input = (("to_q", "to_k", "to_v", "to_gate"), ("gate", "up"))
    tensor_plan = TensorPlan(
        split_output=("to_q", "to_k", "to_v", "to_gate", "ff.gate", "ff.up"),
        split_input=("to_out.0", "ff.down"),
        gathered=(),
        head_norms=("norm_q", "norm_k"),
        attentions=("attn",),
        head_counts=("num_heads", "num_kv_heads"),
    )
    split_attentions: ClassVar = {"*.refiner_blocks.*.attn": (TEXT,), "transformer_blocks.*.attn": (TEXT, IMAGE)}

    @property
    def attention_heads(self) -> int:
        return int(self.configs["transformer"]["num_key_value_heads"])

    @property
    def mlp_width(self) -> int:
        return int(self.configs["transformer"]["intermediate_size"])

    @property
    def text_width(self) -> int:
        config = self.configs["transformer"]
        return int(config["num_text_layers"] * config["text_hidden_dim"])

    def make_text(self) -> LanguageModelEncoding:
        layers = self.source.index.get("text_encoder_select_layers") or self.text_layers
        return LanguageModelEncoding(self, self.prompt, layers)

    def make_vae(self) -> VideoVae:
        return VideoVae(self)

    def adapt_denoiser(self, denoiser: nn.Module) -> None:
        """Its norms add 1 to their weights, which in 16 bits would round them away."""
        for path, norm in list(denoiser.named_modules()):
            if type(norm).__name__ == "Krea2RMSNorm":
                denoiser.set_submodule(path, Fp32Norm(norm, offset=1.0))

    def predict(self, denoiser: nn.Module, noisy: Tensor, timesteps: Tensor, text: Text, conditions: Tensor) -> Tensor:
        text = text_share(text)
        states = text["states"]
        output = denoiser(
            hidden_states=share(self.to_sequence(noisy), IMAGE),
            encoder_hidden_states=states.unflatten(2, (self.configs["transformer"]["num_text_layers"], -1)),
            timestep=timesteps / FLOW_TIMESTEPS,
            position_ids=pad(share(self.places(noisy), IMAGE, dim=0), (1, 0, states.shape[1], 0)),
            encoder_attention_mask=text.get(MASK),
            return_dict=False,
        )[0]
        return self.from_sequence(whole(output, IMAGE), noisy)

    def shift(self, cells: int) -> float:
        return math.exp(TURBO_LOG_SHIFT) if self.is_distilled else super().shift(cells)

    def guide(self, negative: Tensor, positive: Tensor, scale: float) -> Tensor:
        return positive + scale * (positive - negative)

    def make_original_format(self) -> RenamedFormat:
        return RenamedFormat(self, ORIGINAL_NAMES, flat=r"blocks\.\d+\.scale_shift_table", dotted_lora=True)

    @classmethod
    def base_config_for(cls, tensors: Mapping[str, Lazy], file_name: str) -> str | None:
        if "txtfusion.projector.weight" not in tensors:
            return None
        return "krea/Krea-2-Turbo" if "turbo" in file_name else "krea/Krea-2-Raw"

    @property
    def model_spec(self) -> ModelSpec:
        return ModelSpec("Krea-2", "krea2", "https://github.com/krea-ai/krea-2")
