"""Captions that name the subject by the user's words, and describe only what should be free to change."""

import re
from functools import cached_property
from typing import Any

import torch
from PIL import Image, ImageOps

from lit_dreambooth.families.vision import SLOT
from lit_dreambooth.prepare.pretrained import Pretrained

QUESTION = (
    "In one sentence, say where the {0} is, its pose, and what is behind it. For a person, name the clothes too. "
    "Do not say what the {0} itself looks like."
)
OPENING = "The {0} is"
FIRST_WORDS = (
    *("on", "in", "at", "next", "near", "against", "sitting", "standing", "lying", "walking", "running", "hanging"),
    *("leaning", "looking", "wearing", "holding", "smiling", "playing", "parked"),
)
"""The answer is begun for the model, and must go on with one of these. That leaves no place for the subject's looks."""
SIDE = 512
MOST_TOKENS = 60
QWENS = ("qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe")
"""Their processors need torchvision for videos, so their tokenizers and image processors are used apart."""


def caption_of(answer: str, subject: str) -> str:
    """`answer` follows `OPENING`. A clause that was cut off is dropped, and so is one that is repeated."""
    sentence, ending, _ = " ".join(answer.split()).partition(".")
    clauses = list(dict.fromkeys(clause.strip() for clause in sentence.split(",")))
    clauses = clauses if ending else clauses[:-1] or clauses
    said = ", ".join(filter(None, clauses))
    said = re.sub(r"[{}|\[\]]", "", said)  # Trainers give these a meaning.
    return f"a photo of {subject} {said}".strip()


class Captioner:
    def __init__(self, name: str, device: torch.device) -> None:
        from transformers.models.auto.modeling_auto import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES

        self._files = Pretrained(name, "--captioner", "a vision-language model for chats, such as a Qwen3-VL", device)
        self._files.check_kind(MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES)

    @cached_property
    def _model(self) -> Any:
        from transformers import AutoModelForImageTextToText

        is_on_cpu = self._files.device.type == "cpu"
        return self._files.load(AutoModelForImageTextToText, torch.float32 if is_on_cpu else torch.bfloat16)

    @cached_property
    def _processors(self) -> tuple[Any, Any]:
        """These are the one that has the chat template, and a Qwen's for images."""
        from transformers import AutoProcessor, AutoTokenizer, Qwen2VLImageProcessorPil

        files = self._files
        files.fetch_processor()
        if files.kind in QWENS:
            return files.open(AutoTokenizer.from_pretrained), files.open(Qwen2VLImageProcessorPil.from_pretrained)
        processor = files.open(AutoProcessor.from_pretrained)
        if hasattr(processor.image_processor, "do_image_splitting"):  # Its 17 tiles would take as many times as long.
            processor.image_processor.do_image_splitting = False
        return processor, None

    def _inputs(self, image: Image.Image, class_name: str) -> dict[str, torch.Tensor]:
        processor, of_images = self._processors
        content = [{"type": "image"}, {"type": "text", "text": QUESTION.format(class_name)}]
        chat = processor.apply_chat_template(
            [{"role": "user", "content": content}], add_generation_prompt=True, tokenize=False
        )
        text = chat + ("" if chat[-1].isspace() else " ") + OPENING.format(class_name)
        if of_images is None:
            return dict(processor(text=text, images=[image], add_special_tokens=False, return_tensors="pt"))
        patches = of_images([image], return_tensors="pt")
        slots = int(patches.image_grid_thw.prod()) // of_images.merge_size**2
        words = processor(text.replace(SLOT, SLOT * slots), add_special_tokens=False, return_tensors="pt")
        is_picture = words.input_ids == processor.convert_tokens_to_ids(SLOT)
        return {**words, **patches, "mm_token_type_ids": is_picture.int()}

    @torch.no_grad()
    def caption(self, image: Image.Image, subject: str, class_name: str) -> str:
        inputs = self._inputs(ImageOps.contain(image, (SIDE, SIDE)), class_name)
        model = self._model
        inputs = {
            name: value.to(model.device, model.dtype if value.is_floating_point() else None)
            for name, value in inputs.items()
        }
        tokenizer = getattr(self._processors[0], "tokenizer", self._processors[0])
        start = inputs["input_ids"].shape[1]
        firsts = [tokenizer.encode(f" {word}", add_special_tokens=False)[0] for word in FIRST_WORDS]

        def begin_with_pose_or_place(ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
            if ids.shape[1] > start:
                return scores
            allowed = torch.full_like(scores, -torch.inf)
            allowed[:, firsts] = scores[:, firsts]
            return allowed

        steering = {"logits_processor": [begin_with_pose_or_place], "stop_strings": ["."], "tokenizer": tokenizer}
        output = model.generate(**inputs, **steering, max_new_tokens=MOST_TOKENS, do_sample=False)
        return caption_of(tokenizer.decode(output[0, start:], skip_special_tokens=True), subject)
