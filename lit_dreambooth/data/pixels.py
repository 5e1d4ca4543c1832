"""The base for a module that is not ours, and so gets pixels and captions with nothing encoded."""

import sys
from collections.abc import Sequence
from typing import Any, NoReturn

from torch import Tensor

from lit_dreambooth.errors import UserError

RESOLUTION = 512
SIZE_MULTIPLE = 8


class PixelsOnly:
    """Masks and noise have the size of Stable Diffusion's latents."""

    latent_channels = 4
    downscale = SIZE_MULTIPLE
    token_limit = sys.maxsize
    has_large_encoder = False
    trains_text = True
    sees_references = False

    def tokenize(self, captions: Sequence[str]) -> dict[str, Tensor]:
        return {}

    def _needs_a_model(self, *_: Any) -> NoReturn:
        raise UserError(
            "Only a DreamBooth module can generate class images. Put data.num_class_images of them into "
            "data.class_data, or lower that number."
        )

    image_key = text_key = generation_key = vae_batch_size = embedding_bytes = _needs_a_model
    encode_images = encode_caption = count_tokens = generate = _needs_a_model
    encode_instruction = instruction_bytes = _needs_a_model
