"""Text for the families whose language model also looks at an edit's references: Qwen's vision-language models."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from lit_dreambooth.errors import UserError
from lit_dreambooth.families.attention import kept_fused
from lit_dreambooth.families.contract import Family
from lit_dreambooth.families.language_model import LanguageModelEncoding
from lit_dreambooth.families.prompts import Prompt
from lit_dreambooth.weights import components

Size = tuple[int, int]
SLOT = "<|image_pad|>"
"""A picture takes one of these tokens for each square of its merged patches."""
PICTURE = f"<|vision_start|>{SLOT}<|vision_end|>"
TOWER = "visual"
FIRST_WEIGHT = f"{TOWER}.patch_embed.proj.weight"
SIDE_MULTIPLE = 32
LABEL_TOKENS = 8
"""The words around a picture take about so many."""
MERGED_PATCHES = 2


@dataclass(frozen=True)
class Pictures:
    """Says how references are shown to the language model.

    Args:
        label: It gives the text for the reference of that number, from 1 up, with `PICTURE` in it. These texts stand
            in front of the caption.
        side: A picture is scaled to about the square of this as its area. None shows it as the VAE sees it.
    """

    label: Callable[[int], str]
    side: int | None = None

    def shown_size(self, size: Size) -> Size:
        if self.side is None:
            return size
        scale = self.side / math.sqrt(size[0] * size[1])
        width, height = (max(round(length * scale / SIDE_MULTIPLE), 1) * SIDE_MULTIPLE for length in size)
        return width, height


class VisionLanguageEncoding(LanguageModelEncoding):
    """The vision tower is a part of its own, so that a run with no references needs none."""

    sees_references = True
    family: Family

    def __init__(
        self, family: Family, prompt: Prompt, layers: Sequence[int], pictures: Pictures, normed: bool = True
    ) -> None:
        super().__init__(family, prompt, layers, normed)
        self.pictures = pictures

    def picture_tokens(self, sizes: Sequence[Size]) -> int:
        """Estimates how many tokens references of those sizes add to a prompt."""
        vision = self.family.configs[self.encoder]["vision_config"]
        side = vision["patch_size"] * vision.get("spatial_merge_size", MERGED_PATCHES)
        shown = map(self.pictures.shown_size, sizes)
        return sum(round(width / side) * round(height / side) + LABEL_TOKENS for width, height in shown)

    def empty_tower(self) -> nn.Module:
        """Gives the model that joins the vision tower and the text decoder, without the decoder."""
        whole = components.with_computed_buffers(self.family, self.encoder)
        joining: Any = next(
            part for part in whole.modules() if hasattr(part, TOWER) and hasattr(part, "get_rope_index")
        )
        joining.language_model = None
        return joining.requires_grad_(False).eval()

    def load_tower(self, dtype: torch.dtype, device: torch.device) -> nn.Module:
        model = components.cast(self.empty_tower(), dtype)
        stored = self.family.source.weights(self.encoder)
        prefix = next((name.removesuffix(FIRST_WEIGHT) for name in stored if name.endswith(FIRST_WEIGHT)), "")
        shapes = components.shapes_of(model)
        if unfit := [name for name, shape in shapes.items() if getattr(stored.get(prefix + name), "shape", 0) != shape]:
            raise UserError(
                f"{self.family.source.origin(self.encoder)}: {self.family.name} shows its references to the text "
                f"encoder, whose vision tower lacks {unfit[0]} or has it in another shape. Set model.text_encoders to "
                "a file of the whole vision-language model."
            )
        components.fill(model, {name: stored[prefix + name] for name in shapes}, device)
        return model.to(device)

    @cached_property
    def _image_processor(self) -> Any:
        """The whole processor would need torchvision."""
        from transformers import Qwen2VLImageProcessorPil

        folder = self.family.source.tokenizer_files(self.family.text_encoders[self.encoder])[0].parent
        try:
            return Qwen2VLImageProcessorPil.from_pretrained(folder)
        except OSError as error:
            raise self.family.source.lacks(f"a sound preprocessor_config.json in {folder}") from error

    def look(
        self,
        encoders: Mapping[str, nn.Module],
        tokenizer: Any,
        caption: str,
        references: Sequence[np.ndarray],
        length: int,
    ) -> tuple[Tensor, Tensor]:
        """Gives the last layer's states as (tokens, width), and says for each on the host whether it is a picture's."""
        images = [Image.fromarray(pixels) for pixels in references]
        images = [image.resize(self.pictures.shown_size(image.size), Image.Resampling.LANCZOS) for image in images]
        patches = self._image_processor(images, return_tensors="pt")
        slots = (patches.image_grid_thw.prod(dim=1) // self._image_processor.merge_size**2).tolist()
        labels = "".join(
            self.pictures.label(place + 1).replace(SLOT, SLOT * count) for place, count in enumerate(slots)
        )
        prompt = replace(self.prompt, template=self.prompt.template.replace("{}", labels + "{}"), removed=SLOT)
        added = len(tokenizer(labels, add_special_tokens=False, verbose=False).input_ids)
        dropped, kept, _ = prompt.encode(tokenizer, caption, length + added)
        ids = torch.tensor([dropped + kept], device="cpu")
        is_picture = ids == tokenizer.convert_tokens_to_ids(SLOT)

        model: Any = encoders[TOWER]
        device = next(model.parameters()).device
        # diffusers' Qwen-Image-Edit pipelines leave these positions out under transformers 5 (diffusers#14194). The
        # model was trained with them, and ComfyUI gives them.
        positions, _ = model.get_rope_index(ids, is_picture.int(), image_grid_thw=patches.image_grid_thw)
        model.language_model = encoders[self.encoder]
        try:
            with kept_fused(device):
                output = model(
                    input_ids=ids.to(device),
                    position_ids=positions.to(device),
                    pixel_values=patches.pixel_values.to(device),
                    image_grid_thw=patches.image_grid_thw.to(device),
                    use_cache=False,
                )
        finally:
            model.language_model = None
        return output.last_hidden_state[0, len(dropped) :], is_picture[0, len(dropped) :]
