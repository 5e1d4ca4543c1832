"""Qwen-Image 2.1: Qwen3-VL's last layer before its norm, an RGBA VAE, and one stream in which the text is causal."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.nn.functional import pad, scaled_dot_product_attention

from lit_dreambooth.families.blocks import key_mask, run_block, text_lengths
from lit_dreambooth.families.language_flow import LanguageFlowFamily
from lit_dreambooth.families.objectives import FLOW_TIMESTEPS
from lit_dreambooth.families.original_format import ModelSpec
from lit_dreambooth.families.prompts import Prompt
from lit_dreambooth.families.qwen_image import AFTER_CAPTION, CODE, centred
from lit_dreambooth.families.renamed_format import RenamedFormat
from lit_dreambooth.families.rotary import rotate, rotations
from lit_dreambooth.families.splitting import IMAGE, attention_of_whole_tokens, share, whole
from lit_dreambooth.families.tensor_plan import TensorPlan
from lit_dreambooth.families.text import Text
from lit_dreambooth.families.vae import RgbaVideoVae
from lit_dreambooth.families.vision import LABEL_TOKENS, PICTURE, Pictures, VisionLanguageEncoding
from lit_dreambooth.storage.tensorfile import Lazy

SYSTEM = "<|im_start|>system\nComprehend and analyze the provided prompt.<|im_end|>\n"
SLOT_CELLS = 2
"""diffusers' pipeline needs a whole number of squares with so many latent cells along a side."""
PICTURES = Pictures(lambda number: f"{' ' * (number > 1)}<image{number}>{PICTURE}")
BEFORE = "before_{}"
"""An edit's text has the words in front of the reference at each place under this name, and the rest as `states`."""


class _OwnPositionsProcessor:
    """diffusers' processor takes one table of positions for a batch, so a caption's padding would move its image.

    Here there is a table for each run of tokens: words and a picture in turn, with the image that is predicted last.
    """

    def __call__(
        self,
        attention: Any,
        states: Tensor,
        attention_mask: Tensor | None,
        rotary_emb: Sequence[Tensor],
        segments: Callable[..., Tensor],
        **_: Any,
    ) -> Tensor:
        """`segments` attends for all runs but the last."""
        rotary = torch.cat(list(rotary_emb), dim=1)
        head_width = rotary.shape[-1]
        layers = (attention.to_q, attention.to_k, attention.to_v)
        query, key, value = (layer(states).unflatten(-1, (-1, head_width)) for layer in layers)
        query = rotate(attention.norm_q(query).to(value.dtype), rotary).transpose(1, 2)
        key = rotate(attention.norm_k(key).to(value.dtype), rotary).transpose(1, 2)
        value = value.transpose(1, 2)
        # A picture sees all of itself. No word looks ahead, so none sees the padding.
        attended = []
        end = 0
        for number, table in enumerate(rotary_emb[:-1]):
            start, end = end, end + table.shape[1]
            heads = query[:, :, start:end], key[:, :, :end], value[:, :, :end]
            if number == 0:
                attended.append(segments(*heads, is_causal=True))
            elif number % 2:
                attended.append(segments(*heads))
            else:
                places = torch.arange(end, device=states.device)
                attended.append(segments(*heads, attn_mask=places <= places[start:, None]))
        attended.append(scaled_dot_product_attention(query[:, :, end:], key, value, attn_mask=attention_mask))
        return attention.to_out[0](torch.cat(attended, dim=2).transpose(1, 2).flatten(2))


def _embedded(embedder: Any, runs: Sequence[Tensor]) -> Sequence[Tensor]:
    return embedder(torch.cat(list(runs), dim=1)).split([run.shape[1] for run in runs], dim=1)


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
    most_references = 10
    repeated_blocks = ("QwenImage21TransformerBlock",)
    same_input = (("to_q", "to_k", "to_v"), ("gate_layer", "proj"))
    tensor_plan = TensorPlan(
        split_output=("to_q", "to_k", "to_v", "img_mlp.proj", "img_mlp.gate_layer"),
        split_input=("to_out.0", "img_mlp.out"),
        gathered=(),
        head_norms=("norm_q", "norm_k"),
        attentions=(),
    )
    # No word reads the image, so each rank computes the whole text, and the references within it.
    split_attentions: ClassVar = {"*.attn": (IMAGE,)}

    @property
    def size_multiple(self) -> int:
        return self.downscale * SLOT_CELLS

    @property
    def text_width(self) -> int:
        return int(self.configs["transformer"]["context_in_dim"])

    def make_text(self) -> VisionLanguageEncoding:
        return VisionLanguageEncoding(self, self.prompt, self.text_layers, PICTURES, normed=False)

    def embed_instruction(self, states: Tensor, is_picture: Tensor) -> Text:
        """The references' latents take the place of the pictures' own states."""
        lengths = is_picture.unique_consecutive(return_counts=True)[1]
        *before, last = states.split(lengths.tolist())[::2]
        return {"states": last} | {BEFORE.format(place): words for place, words in enumerate(before)}

    def instruction_shapes(self, tokens: int, references: Sequence[tuple[int, int]]) -> dict[str, tuple[int, ...]]:
        before = {BEFORE.format(place): (LABEL_TOKENS, self.text_width) for place in range(len(references))}
        return self.embedding_shapes(tokens) | before

    def make_vae(self) -> RgbaVideoVae:
        return RgbaVideoVae(self)

    def adapt_denoiser(self, denoiser: Any) -> None:
        for block in denoiser.transformer_blocks:
            block.attn.processor = _OwnPositionsProcessor()

    def _positions(self, noisy: Tensor, text: Text, references: Sequence[Tensor]) -> list[Tensor]:
        """Words lie on the diagonal of the three axes. On the first, each picture follows the words in front of it."""
        lengths = text_lengths(text)
        start = 0

        def of_words(words: Tensor) -> Tensor:
            return (start + torch.arange(words.shape[1], device=noisy.device))[:, None].expand(len(lengths), -1, 3)

        positions = []
        for place, reference in enumerate(references):
            positions.append(of_words(text[BEFORE.format(place)]))
            start += positions[-1].shape[1]
            places = centred(self.places(reference), self.grid(reference))
            positions.append(pad(places, (1, 0), value=start).expand(len(lengths), -1, -1))
            start += max(self.grid(reference))
        places = share(centred(self.places(noisy), self.grid(noisy)), IMAGE, dim=0).expand(len(lengths), -1, -1)
        image = torch.cat([(start + lengths)[..., None].expand(-1, places.shape[1], 1), places], dim=2)
        return [*positions, of_words(text["states"]), image]

    def predict(
        self, denoiser: Any, noisy: Tensor, timesteps: Tensor, text: Text, conditions: Tensor, *references: Tensor
    ) -> Tensor:
        # Each embedder is called once, as a pipeline's stages need it.
        words = [*(text[BEFORE.format(place)] for place in range(len(references))), text["states"]]
        pictures = [*map(self.to_sequence, references), share(self.to_sequence(noisy), IMAGE)]
        runs = zip(_embedded(denoiser.txt_in, words), _embedded(denoiser.img_in, pictures), strict=True)
        both = torch.cat([run for pair in runs for run in pair], dim=1)
        length = both.shape[1] - pictures[-1].shape[1]
        times = timesteps / FLOW_TIMESTEPS
        is_image = None
        if denoiser.config.causal_condition:  # All but the image is modulated by one more row, for the time 0.
            times = pad(times, (0, 1))
            is_image = torch.arange(both.shape[1], device=noisy.device) >= length
        time = denoiser.time_text_embed(times, both)
        modulation = denoiser.modulation(time)
        axes, theta = denoiser.pos_embed.axes_dim, denoiser.pos_embed.theta
        rotary = tuple(rotations(some, axes, theta) for some in self._positions(noisy, text, references))
        mask = key_mask(text, before=length - text["states"].shape[1], after=pictures[-1].shape[1])
        no_cache = (None, None, None)
        attend = attention_of_whole_tokens()
        for block in denoiser.transformer_blocks:
            both = run_block(denoiser, block, both, modulation, rotary, mask, is_image, *no_cache, attend)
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
