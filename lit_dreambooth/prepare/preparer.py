"""Takes each photo through the models in turn, and does only what an earlier call has not done."""

import math
import posixpath
from dataclasses import dataclass
from functools import cached_property

import torch
from PIL import Image

from lit_dreambooth.data.images import decoding, flaws, masks
from lit_dreambooth.data.sources import attachments, captions
from lit_dreambooth.data.sources.index import IMAGE as PHOTO
from lit_dreambooth.data.sources.shards import Sample
from lit_dreambooth.prepare import cropping, judging
from lit_dreambooth.prepare.captioning import Captioner
from lit_dreambooth.prepare.finding import Detector, Segmenter
from lit_dreambooth.prepare.notes import CAPTION, IMAGE, MASK, Note, digest_of
from lit_dreambooth.prepare.output import Output, encoded
from lit_dreambooth.quality.encoders import Encoder

MOST_SIDE = 2048
"""A crop is shrunk to the square of this as its area."""
THUMBNAIL_SIDE = 384


@dataclass(frozen=True)
class Request:
    subject: str
    class_name: str
    background: float
    keep_all: bool
    captioner: str
    detector: str
    segmenter: str
    encoder: str


class _Photo:
    """It is decoded only if something is left to do."""

    def __init__(self, sample: Sample) -> None:
        self.sample = sample
        self.found_outline: Image.Image | None = None

    @cached_property
    def image(self) -> Image.Image:
        image = decoding.whole(self.sample.pictures[PHOTO].data).convert("RGBA")
        return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image).convert("RGB")


def _cut(image: Image.Image, crop: list[int]) -> Image.Image:
    left, top, right, bottom = crop
    scale = min(MOST_SIDE / math.sqrt((right - left) * (bottom - top)), 1)
    size = (max(round((right - left) * scale), 1), max(round((bottom - top) * scale), 1))
    return image.resize(size, Image.Resampling.LANCZOS, (left, top, right, bottom))


def free_stem(key: str, taken: set[str]) -> str:
    """a.jpg and a.heic are two photos. `taken` holds stems in lower case, as some file systems compare them."""
    stem = candidate = posixpath.splitext(key)[0]
    number = 1
    while candidate.lower() in taken:
        number += 1
        candidate = f"{stem}-{number}"
    taken.add(candidate.lower())
    return candidate


class Preparer:
    def __init__(self, request: Request, out: Output, device: torch.device) -> None:
        self.request = request
        self.out = out
        self._detector = Detector(request.detector, device)
        self._segmenter = Segmenter(request.segmenter, device)
        self._captioner = Captioner(request.captioner, device)
        self._encoder = Encoder(request.encoder, device, "--encoder")
        self._encoder.check()
        self._digests: set[str] = set()

    def prepare(self, sample: Sample, note: Note) -> None:
        """A copy, a blank frame and a photo with no subject are left out, since they could teach nothing of it."""
        photo = _Photo(sample)
        digest = digest_of(sample.pictures[PHOTO].data)
        if digest != note.digest or not self.out.folder.exists(note.place(IMAGE)):
            note.see(flaws.Look.at(photo.image))
            thumbnail = photo.image.copy()
            thumbnail.thumbnail((THUMBNAIL_SIDE, THUMBNAIL_SIDE))
            self.out.folder.write(note.place(IMAGE), encoded(thumbnail))
            if digest != note.digest:
                note.found_by = note.box = note.crop = note.embedding = None
            note.digest = digest
        is_useless = digest in self._digests or note.seen.flaw == flaws.BLANK
        self._digests.add(digest)
        is_deleted = note.is_whole and not self.out.has(note, IMAGE)
        if self.request.keep_all or not (is_useless or is_deleted):
            self._find(photo, note)
        is_kept_already = note.is_whole and not is_deleted
        if self.request.keep_all or is_kept_already or (note.box and not (is_useless or is_deleted)):
            note.is_whole = False
            self._write(photo, note)
            note.is_whole = True
        else:
            self.out.take_out(note)
        note.save(self.out.folder)

    def _find(self, photo: _Photo, note: Note) -> None:
        request = self.request
        found_by = [note.digest, request.class_name, request.detector, request.segmenter, request.encoder]
        if note.found_by == found_by:
            return
        image = photo.image
        found = self._detector.find(image, request.class_name)
        box = None
        note.embedding = None
        if found:
            photo.found_outline = outline = self._segmenter.outline(image, found.box)
            box = outline.point(lambda level: level > 127).getbbox()
        if box:
            alone = Image.composite(image, Image.new("RGB", image.size, "grey"), outline).crop(box)
            note.embedding = judging.packed(self._encoder.images([_centred(alone)])[0].numpy())
            self._encoder.forget()
        note.count = found.several if found and box else 0
        note.box = list(box) if box else None
        is_bound = note.crop and any(self.out.is_edited(note, ending) for ending in (IMAGE, MASK))
        if not is_bound:  # The user's mask or image fits the crop that it was made on.
            note.crop = list(cropping.crop_for(box, image.size)) if box else [0, 0, *image.size]
        note.found_by = found_by

    def _write(self, photo: _Photo, note: Note) -> None:
        request = self.request
        sample = photo.sample
        crop = note.crop = note.crop or [0, 0, *sample.size]
        own_mask = sample.pictures.get(attachments.MASK)
        self.out.update(note, IMAGE, [note.digest, crop], lambda: encoded(_cut(photo.image, crop)))

        def caption() -> bytes:
            if not sample.caption:
                text = self._captioner.caption(_cut(photo.image, crop), request.subject, request.class_name)
            else:
                text = captions.fill(sample.caption, request.subject)
                text = text if request.subject.lower() in text.lower() else f"{request.subject}, {text}"
            return f"{text}\n".encode()

        def mask() -> bytes:
            if own_mask:
                return encoded(_cut(masks.whole(own_mask.data).resize(sample.size), crop))
            outline = photo.found_outline
            if outline is None:
                found = self._detector.find(photo.image, request.class_name)
                outline = self._segmenter.outline(photo.image, found.box) if found else Image.new("L", sample.size, 255)
            floor = 255 * request.background
            return encoded(_cut(outline, crop).point(lambda level: round(floor + (1 - request.background) * level)))

        words = [request.subject, request.class_name, sample.caption or request.captioner]
        self.out.update(note, CAPTION, [note.digest, *words], caption)
        if (note.box or own_mask) and not (self.out.is_edited(note, IMAGE) and self.out.has(note, MASK)):
            source = digest_of(own_mask.data) if own_mask else note.found_by
            self.out.update(note, MASK, [note.digest, crop, request.background, source], mask)


def _centred(image: Image.Image) -> Image.Image:
    """The encoder crops its input's middle, so this square leaves a margin around the subject."""
    side = round(1.15 * max(image.size))
    square = Image.new("RGB", (side, side), "grey")
    square.paste(image, ((side - image.width) // 2, (side - image.height) // 2))
    return square
