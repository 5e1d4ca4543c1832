"""Qwen-Image-Edit: Qwen-Image with references, which its language model sees and its image stream holds."""

import re
from collections.abc import Mapping, Sequence
from typing import ClassVar

from torch import Tensor

from lit_dreambooth.families.original_format import ModelSpec
from lit_dreambooth.families.prompts import Prompt
from lit_dreambooth.families.qwen_image import AFTER_CAPTION, CODE, QwenImage
from lit_dreambooth.families.renamed_format import RenamedFormat
from lit_dreambooth.families.text import Text
from lit_dreambooth.families.vision import PICTURE, Pictures, VisionLanguageEncoding
from lit_dreambooth.storage.tensorfile import Lazy

BEFORE_CAPTION = (
    "<|im_start|>system\nDescribe the key features of the input image (color, shape, size, texture, objects, "
    "background), then explain how the user's text instruction should alter or modify the image. Generate a new image "
    "that meets the user's requirements while maintaining consistency with the original input where appropriate."
    "<|im_end|>\n<|im_start|>user\n"
)
TOKENS_BEFORE_CAPTION = 64
REPOSITORY = "Qwen/Qwen-Image-Edit"
WORD = re.compile("(?<!cr)edit(?!ion|ed)")
"""These models have Qwen-Image's tensors, so that a file is known only by this word, or by the marker."""
MARKER = "__index_timestep_zero__"
"""ComfyUI knows a file of 2511 by this tensor."""


class QwenImageEdit(QwenImage):
    title = "Qwen-Image-Edit"
    pipelines = ("QwenImageEditPipeline",)
    tokenizer_of: ClassVar = {"text_encoder": "processor"}
    spare_tokenizers = ("tokenizer",)
    prompt = Prompt(1024, template=f"{BEFORE_CAPTION}{{}}{AFTER_CAPTION}", dropped=TOKENS_BEFORE_CAPTION)
    pictures: ClassVar = Pictures(lambda _: PICTURE)
    most_references = 1
    text: VisionLanguageEncoding

    def make_text(self) -> VisionLanguageEncoding:
        return VisionLanguageEncoding(self, self.prompt, self.text_layers, self.pictures)

    def embed_instruction(self, states: Tensor, is_picture: Tensor) -> Text:
        return {"states": states}

    def instruction_shapes(self, tokens: int, references: Sequence[tuple[int, int]]) -> dict[str, tuple[int, ...]]:
        return self.embedding_shapes(tokens + self.text.picture_tokens(references))

    def make_original_format(self) -> RenamedFormat:
        return RenamedFormat(self, {}, markers=(MARKER,) if self.references_are_at_time_zero else (), ignored=(MARKER,))

    @classmethod
    def base_config_for(cls, tensors: Mapping[str, Lazy], file_name: str) -> str | None:
        if not super().base_config_for(tensors, file_name) or not (MARKER in tensors or WORD.search(file_name)):
            return None
        if MARKER in tensors or "2511" in file_name:
            return f"{REPOSITORY}-2511"
        return f"{REPOSITORY}-2509" if "2509" in file_name or "plus" in file_name else REPOSITORY

    @property
    def model_spec(self) -> ModelSpec:
        return ModelSpec("Qwen-Image-Edit", "qwen_image_edit", CODE)


class QwenImageEditPlus(QwenImageEdit):
    """These versions take several references, which the language model sees small and numbered."""

    title = "Qwen-Image-Edit 2509 and 2511"
    pipelines = ("QwenImageEditPlusPipeline",)
    pictures: ClassVar = Pictures(lambda number: f"Picture {number}: {PICTURE}", side=384)
    most_references = 10

    @property
    def name(self) -> str:
        return f"Qwen-Image-Edit {2511 if self.references_are_at_time_zero else 2509}"

    @property
    def model_spec(self) -> ModelSpec:
        architecture = "Qwen-Image-Edit-2511" if self.references_are_at_time_zero else "Qwen-Image-Edit-Plus"
        return ModelSpec(architecture, "qwen_image_edit", CODE)
