"""Finding the subject in a photo by its class, and its outline."""

from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image, ImageFilter, ImageOps

from lit_dreambooth.prepare.pretrained import Pretrained

Box = tuple[float, float, float, float]
"""These are the left, top, right and bottom, in pixels."""

LEAST_SCORE = {"owlvit": 0.05, "owlv2": 0.15}
"""A detector of that kind has found something from this score up."""
RIVAL_SCORE, RIVAL_AREA = 0.5, 0.2
"""A second one counts from these shares of the first one's score and area."""
MOST_OVERLAP = 0.5
"""Two boxes are of one thing if more than this share of the smaller one lies in the other."""
SIDE = 1024
"""Every SAM reads a square of this side."""
MARGIN_CELLS = 2
"""An outline grows by so many of SAM's 256 cells, so that it holds fur and hair."""


class Found(NamedTuple):
    box: Box
    several: int
    """The photo shows so many of the class. The box is the most certain one's."""


def area(box: Box) -> float:
    return max(box[2] - box[0], 0) * max(box[3] - box[1], 0)


def common(first: Box, second: Box) -> Box:
    return max(first[0], second[0]), max(first[1], second[1]), min(first[2], second[2]), min(first[3], second[3])


def _square(image: Image.Image) -> Image.Image:
    """The photo lies in its upper left corner, so that one factor turns its places into the photo's."""
    return ImageOps.pad(image, (SIDE, SIDE), color="grey", centering=(0, 0))


class Detector:
    def __init__(self, name: str, device: torch.device) -> None:
        self._files = Pretrained(name, "--detector", "an OWLv2 or an OWL-ViT", device)
        self._files.check_kind(LEAST_SCORE)

    @cached_property
    def _parts(self) -> tuple[Any, Any]:
        from transformers import AutoModelForZeroShotObjectDetection, AutoProcessor

        self._files.fetch_processor()
        return self._files.open(AutoProcessor.from_pretrained), self._files.load(AutoModelForZeroShotObjectDetection)

    @torch.no_grad()
    def find(self, image: Image.Image, class_name: str) -> Found | None:
        processor, model = self._parts
        asked = [[f"a photo of a {class_name}"]]
        inputs = processor(text=asked, images=_square(image), truncation=True, return_tensors="pt")
        output = model(**inputs.to(model.device))
        scores, order = output.logits[0, :, 0].sigmoid().cpu().sort(descending=True)
        centres, sizes = (max(image.size) * output.pred_boxes[0].cpu()[order]).chunk(2, dim=1)
        corners = torch.cat([centres - sizes / 2, centres + sizes / 2], dim=1)
        least = max(LEAST_SCORE[self._files.kind], RIVAL_SCORE * float(scores[0]))
        apart: list[Box] = []
        for corner in corners[scores >= least].tolist():
            box = common(corner, (0, 0, *image.size))
            is_new = all(area(common(box, one)) <= MOST_OVERLAP * min(area(box), area(one)) for one in apart)
            if is_new and area(box) > (RIVAL_AREA * area(apart[0]) if apart else 0):
                apart.append(box)
        return Found(apart[0], len(apart)) if apart else None


class Segmenter:
    def __init__(self, name: str, device: torch.device) -> None:
        self._files = Pretrained(name, "--segmenter", "a SAM or a SAM 2", device)
        self._files.check_kind(("sam", "sam2", "sam2_video"))

    @cached_property
    def _model(self) -> Any:
        from transformers import Sam2Model, SamModel

        return self._files.load(SamModel if self._files.kind == "sam" else Sam2Model)

    @torch.no_grad()
    def outline(self, image: Image.Image, box: Box) -> Image.Image:
        """Gives a picture of the photo's size that is white on the thing in the box, with no holes."""
        from scipy import ndimage
        from transformers import SamImageProcessorPil  # SAM 2's own does the same to a square, with torchvision.

        model = self._model
        scale = SIDE / max(image.size)
        pixels = SamImageProcessorPil()(_square(image), return_tensors="pt").pixel_values.to(model.device)
        boxes = scale * torch.tensor([[box]], device=model.device)
        # The first SAM's attention takes gigabytes, and on a CPU half as long in bf16, where that has its instructions.
        in_bf16 = self._files.kind == "sam" and torch.cpu._is_avx512_bf16_supported()
        with torch.autocast("cpu", enabled=in_bf16):
            logits = model(pixel_values=pixels, input_boxes=boxes, multimask_output=False).pred_masks[0, 0, 0]
        cells = (logits > 0).cpu().numpy()
        pieces, _ = ndimage.label(cells)
        sizes = np.bincount(pieces.ravel())[1:]
        cells = np.isin(pieces, 1 + np.flatnonzero(sizes >= sizes.max(initial=0) / 20))  # The rest are specks.
        cells = ndimage.binary_fill_holes(ndimage.binary_dilation(cells, iterations=MARGIN_CELLS))
        soft = Image.fromarray(cells).convert("L").filter(ImageFilter.GaussianBlur(0.7))
        width, height = (side * len(cells) / max(image.size) for side in image.size)
        return soft.resize(image.size, Image.Resampling.BILINEAR, (0, 0, width, height))
