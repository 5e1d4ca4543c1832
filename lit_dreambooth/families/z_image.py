"""Z-Image: Qwen3's last layer but one, and one stream of blocks whose time runs from noise to the image."""

from collections.abc import Mapping
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.nn.functional import pad, scaled_dot_product_attention

from lit_dreambooth.families.blocks import key_mask, run_block, text_lengths, text_share
from lit_dreambooth.families.language_flow import LanguageFlowFamily
from lit_dreambooth.families.objectives import FLOW_TIMESTEPS
from lit_dreambooth.families.original_format import ModelSpec
from lit_dreambooth.families.prompts import Prompt
from lit_dreambooth.families.renamed_format import RenamedFormat
from lit_dreambooth.families.rotary import rotate, rotations
from lit_dreambooth.families.splitting import IMAGE, TEXT, share, whole
from lit_dreambooth.families.tensor_plan import TensorPlan
from lit_dreambooth.families.text import MASK, Text
from lit_dreambooth.families.vae import ScaledVae
from lit_dreambooth.storage.tensorfile import Lazy

MULTIPLE = 32
"""The text and the image are each filled up to a multiple of this with a learned token, which is attended to."""
PATCH_KEY = "2-1"
TURBO_SHIFT = 3.0
"""Of the published pipelines, only the scheduler's shift tells Turbo from the base, which has 6."""
ORIGINAL_NAMES = {
    rf"^all_(\w+)\.{PATCH_KEY}": r"\1",
    r"to_q\.": "qkv.",
    r"to_k\.": "qkv.",
    r"to_v\.": "qkv.",
    r"to_out\.0": "out",
    r"norm_([qk])\.": r"\1_norm.",
}


def _rounded_up(count: Any) -> Any:
    return (count + MULTIPLE - 1) // MULTIPLE * MULTIPLE


class _Processor:
    """diffusers' rotates in complex numbers, which the compiler cannot fuse."""

    def __call__(
        self, attention: Any, states: Tensor, attention_mask: Tensor | None, freqs_cis: Tensor, **_: Any
    ) -> Tensor:
        layers = (attention.to_q, attention.to_k, attention.to_v)
        query, key, value = (layer(states).unflatten(-1, (-1, freqs_cis.shape[-1])) for layer in layers)
        if attention.norm_q is not None:
            query, key = attention.norm_q(query), attention.norm_k(key)
        query, key, value = (one.transpose(1, 2) for one in (rotate(query, freqs_cis), rotate(key, freqs_cis), value))
        output = scaled_dot_product_attention(query, key, value, attention_mask)
        return attention.to_out[0](output.transpose(1, 2).flatten(2).to(query.dtype))


class ZImage(LanguageFlowFamily):
    title = "Z-Image"
    pipelines = ("ZImagePipeline",)
    prompt = Prompt(512, chat={"enable_thinking": True})
    text_layers = (-2,)
    guidance_scale = 5.0
    no_guidance = 0.0
    sampling_steps = 50
    distilled_steps = 8
    timestep_sampling = "uniform"
    overflows_fp16 = True
    packing = 1
    repeated_blocks = ("ZImageTransformerBlock",)
    lora_targets = ("to_q", "to_k", "to_v", "to_out.0")
    same_input = (("to_q", "to_k", "to_v"), ("w1", "w3"))
    tensor_plan = TensorPlan(
        split_output=("to_q", "to_k", "to_v", "w1", "w3"),
        split_input=("to_out.0", "w2"),
        gathered=(),
        head_norms=("norm_q", "norm_k"),
        attentions=("attention",),
    )
    split_attentions: ClassVar = {
        "noise_refiner.*.attention": (IMAGE,),
        "context_refiner.*.attention": (TEXT,),
        "layers.*.attention": (IMAGE, TEXT),
    }

    @property
    def attention_heads(self) -> int:
        return int(self.configs["transformer"]["n_heads"])

    @property
    def mlp_width(self) -> int:
        return int(self.configs["transformer"]["dim"] / 3 * 8)

    @property
    def text_width(self) -> int:
        return int(self.configs["transformer"]["cap_feat_dim"])

    def make_vae(self) -> ScaledVae:
        return ScaledVae(self, samples=False)

    def adapt_denoiser(self, denoiser: Any) -> None:
        for block in (*denoiser.noise_refiner, *denoiser.context_refiner, *denoiser.layers):
            block.attention.processor = _Processor()

    def embed(self, encoders: Mapping[str, nn.Module], tokens: Text) -> Text:
        """Filled up here, captions of like lengths share a pass with no mask. `words` is 0 for the filling."""
        text = super().embed(encoders, tokens)
        states = text["states"]
        count, length, _ = states.shape
        lengths = text_lengths(text).expand(count, 1)
        places = torch.arange(_rounded_up(length), device=states.device)
        filled = {"states": pad(states, (0, 0, 0, len(places) - length)), "words": (places < lengths).float()}
        return filled | {MASK: places < _rounded_up(lengths)} if MASK in text else filled

    def embedding_shapes(self, tokens: int) -> dict[str, tuple[int, ...]]:
        return {"states": (_rounded_up(tokens), self.text_width), "words": (_rounded_up(tokens),)}

    def to_sequence(self, *latents: Tensor) -> Tensor:
        """In a token, the channels come after the cells."""
        return super().to_sequence(*latents).unflatten(2, (latents[0].shape[1], -1)).mT.flatten(2)

    def from_sequence(self, sequence: Tensor, like: Tensor) -> Tensor:
        return super().from_sequence(sequence.unflatten(2, (-1, like.shape[1])).mT.flatten(2), like)

    def _rotations(self, denoiser: Any, noisy: Tensor, text: Text) -> tuple[Tensor, Tensor]:
        """On the first axis the text counts from 1, and the image follows its own caption. Its filling lies at 0."""
        count, length, _ = text["states"].shape
        places = self.places(noisy).expand(count, -1, -1)
        after_text = (text_lengths(text) + 1)[..., None].expand(count, places.shape[1], 1)
        image = pad(torch.cat([after_text, places], dim=2), (0, 0, 0, -places.shape[1] % MULTIPLE))
        words = pad(torch.arange(1, length + 1, device=noisy.device)[:, None], (0, 2)).expand(count, -1, -1)
        return (
            rotations(share(image, IMAGE), denoiser.axes_dims, denoiser.rope_theta),
            rotations(share(words, TEXT), denoiser.axes_dims, denoiser.rope_theta),
        )

    def predict(self, denoiser: Any, noisy: Tensor, timesteps: Tensor, text: Text, conditions: Tensor) -> Tensor:
        time = denoiser.t_embedder((1 - timesteps / FLOW_TIMESTEPS) * denoiser.t_scale)
        image_rotary, text_rotary = self._rotations(denoiser, noisy, text)

        image = denoiser.all_x_embedder[PATCH_KEY](self.to_sequence(noisy))
        count, patches, _ = image.shape
        filling = denoiser.x_pad_token.to(image.dtype).expand(count, -patches % MULTIPLE, -1)
        image = share(torch.cat([image, filling], dim=1), IMAGE)
        for block in denoiser.noise_refiner:
            image = run_block(denoiser, block, image, None, image_rotary, time)

        text = text_share(text)
        words = denoiser.cap_embedder(text["states"])
        words = torch.where(text["words"].bool()[..., None], words, denoiser.cap_pad_token.to(words.dtype))
        for block in denoiser.context_refiner:
            words = run_block(denoiser, block, words, key_mask(text), text_rotary)

        both = torch.cat([image, words], dim=1)
        rotary = torch.cat([image_rotary, text_rotary], dim=1)
        mask = key_mask(text, before=image.shape[1])
        for block in denoiser.layers:
            both = run_block(denoiser, block, both, mask, rotary, time)
        toward_image = denoiser.all_final_layer[PATCH_KEY](both[:, : image.shape[1]], c=time)
        return -self.from_sequence(whole(toward_image, IMAGE)[:, :patches], noisy)

    @property
    def is_distilled(self) -> bool:
        return bool(self.source.index.get("is_distilled", self.scheduler_config.get("shift") == TURBO_SHIFT))

    def guide(self, negative: Tensor, positive: Tensor, scale: float) -> Tensor:
        return positive + scale * (positive - negative)

    def make_original_format(self) -> RenamedFormat:
        return RenamedFormat(self, ORIGINAL_NAMES, ignored=("norm_final.",))

    @classmethod
    def base_config_for(cls, tensors: Mapping[str, Lazy], file_name: str) -> str | None:
        if "cap_pad_token" not in tensors:
            return None
        return "Tongyi-MAI/Z-Image-Turbo" if "turbo" in file_name else "Tongyi-MAI/Z-Image"

    @property
    def model_spec(self) -> ModelSpec:
        return ModelSpec("Z-Image", "z_image", "https://github.com/Tongyi-MAI/Z-Image")
