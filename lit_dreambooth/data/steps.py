"""From a step's number to its tensors."""

import logging
import math
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, field
from itertools import chain
from typing import Any

import numpy as np
import torch

from lit_dreambooth.data.cache.encodings import Encodings, Entry, serialize, stack, to_entry
from lit_dreambooth.data.cache.folder import Cache
from lit_dreambooth.data.cache.padding import join_entries
from lit_dreambooth.data.contract import Base, Foreseen, Layout, MicroBatch, Step
from lit_dreambooth.data.images import decoding, masks
from lit_dreambooth.data.images.decoding import View
from lit_dreambooth.data.limits import BadSample
from lit_dreambooth.data.plan import order
from lit_dreambooth.data.plan.buckets import Size
from lit_dreambooth.data.plan.order import Echo, Slot, Stream
from lit_dreambooth.data.plan.pairing import PairedStream
from lit_dreambooth.data.plan.samples import Caption, Samples, mentions
from lit_dreambooth.data.sources.attachments import MASK
from lit_dreambooth.data.sources.captions import is_json
from lit_dreambooth.data.sources.index import Skip, name_of
from lit_dreambooth.data.sources.opening import check_skips
from lit_dreambooth.errors import RunError

log = logging.getLogger(__name__)

_SKIPS_LOGGED = 5
_BELOW_ONE = 1 - 2**-24


@dataclass(frozen=True)
class Options:
    background: tuple[int, ...]
    masks: str
    caption_dropout: float
    shuffle_tags: bool
    keep_tags: int
    max_skipped_share: float
    tag_dropout: float
    stratifies_time: bool

    @property
    def rewrites_tags(self) -> bool:
        """If this holds, each step has new captions, so their embeddings cannot be kept."""
        return self.shuffle_tags or self.tag_dropout > 0


@dataclass
class Item:
    """An item is a slot that has been read. An image that was not in the cache has pixels."""

    slot: Slot
    key: str
    caption: str
    view: View
    latent: Entry | None = None
    text: Entry | None = None
    pixels: np.ndarray | None = None
    mask: np.ndarray | None = None
    lost: bool = False
    reference_pixels: list[np.ndarray] = field(default_factory=list)


def _reference_names(item: Item) -> list[str]:
    """Its references have these names in a micro-batch, and in the cache's entry of their result."""
    return [str(place + 1) for place in range(len(item.slot.references))]


def read_view(
    samples: Samples, sample: int, view: View, cache: Cache, options: Options, downscale: int
) -> tuple[np.ndarray, np.ndarray | None]:
    """Returns a view's pixels, and its mask at 1 / `downscale` of their size."""
    data = samples.read(sample, cache)
    strict = samples.rules.checks_images
    mask = None
    if options.masks == "alpha":
        mask = masks.render(data, view, downscale, strict, alpha_only=True)
    elif options.masks == "files" and (file := samples.read(sample, cache, MASK)):
        mask = masks.render(file, view, downscale, strict)
    return decoding.render(data, view, options.background, strict), mask


def read_references(samples: Samples, sample: int, view: View, cache: Cache, options: Options) -> list[np.ndarray]:
    """Returns the pixels of the references that go with that view of their result."""
    pairs = zip(samples.index.references(sample), samples.reference_views(sample, view), strict=True)
    return [
        decoding.render(samples.read_member(sample, reference.member, cache), its_view, options.background)
        for reference, its_view in pairs
    ]


def _fill_normal(random: np.random.Generator, first: np.ndarray, second: np.ndarray) -> None:
    """Fills two arrays with independent standard normal values, by the Box-Muller transform.

    Numpy's own sampler takes three times as long, which is half the cost of a cached sample. Torch's is as fast as
    this, but keeps only 32 bits of a seed, so that a long run would meet the same noise twice.
    """
    bits = random.bit_generator.random_raw(first.size).view(np.uint32)
    bits >>= 8  # 24 bits are left, which fp32 holds exactly.
    radius, angle = bits.view(np.int32).astype(np.float32).reshape(2, *first.shape)
    radius += 1  # This keeps the logarithm finite.
    radius *= 2.0**-24
    np.log(radius, out=radius)
    radius *= -2
    np.sqrt(radius, out=radius)
    angle *= 2 * np.pi * 2.0**-24
    np.multiply(np.cos(angle, out=first), radius, out=first)
    np.multiply(np.sin(angle, out=second), radius, out=second)


class Steps:
    """`read` and `assemble` may run in any thread. `encode` uses the model, and so runs in the main one."""

    def __init__(
        self,
        sets: Sequence[Samples],
        seed: int,
        batch: int,
        base: Base,
        cache: Cache,
        options: Options,
        generated: Collection[Size] = (),
        echo_prompt: str | None = None,
    ) -> None:
        """`generated` names the buckets that class images were generated for.

        With `echo_prompt` there are no class images. Each photo comes again, under its subject's class prompt or that.
        """
        self.echo_prompt = echo_prompt
        self.sets = [*sets, *sets] if echo_prompt else sets
        self.seed = seed
        self.batch = batch
        self.base = base
        self.cache = cache
        self.options = options
        streams = [
            Stream(
                seed,
                number,
                buckets=samples.bucket_of,
                repeats=samples.repeats,
                groups=samples.groups,
                batch=batch,
                views=samples.views.count,
            )
            for number, samples in enumerate(sets)
        ]
        self.streams: list[Stream | PairedStream | Echo] = list(streams)
        self._is_paired = bool(echo_prompt)
        if echo_prompt:
            self.streams.append(Echo(streams[order.INSTANCE_STREAM]))
        elif len(sets) > order.CLASS_STREAM and sets[0].rules.pairs_class_images:
            photos, classes = sets
            paired = PairedStream(streams[order.INSTANCE_STREAM], photos, classes, generated)
            self._is_paired = paired.saves_passes
            if self._is_paired:
                self.streams[order.CLASS_STREAM] = paired
        self.encodings = Encodings(cache)
        self.image_key: str | None = None
        """This is set when latents are cached, as `text_key` is when embeddings are."""
        self.text_key: str | None = None
        self.lost: dict[tuple[int, int], Skip] = {}
        """These images were indexed but turned out to be unreadable. Their slots have weight 0."""
        self._channels = base.latent_channels
        self._downscale = base.downscale
        self._can_store = True

    def slots(self, step: int) -> list[Slot]:
        return [
            self.slot(stream.number, place, sample, view)
            for stream in self.streams
            for place, (sample, view) in enumerate(stream.step(step))
        ]

    def slot(self, stream: int, place: int, sample: int, view: int) -> Slot:
        samples = self.sets[stream]
        return Slot(stream, place, sample, view, samples.bucket(sample), references=samples.reference_sizes(sample))

    def is_echo(self, stream: int) -> bool:
        return bool(self.echo_prompt) and stream == order.CLASS_STREAM

    def captions_of(self, stream: int, sample: int) -> list[Caption]:
        samples = self.sets[stream]
        if self.is_echo(stream):
            return [Caption("", samples.parts[samples.part_of[sample]].class_prompt or self.echo_prompt or "")]
        return samples.captions_of(sample)

    def _rewritten_tags(self, text: str, trigger: str | None, random: np.random.Generator) -> str:
        options = self.options
        tags = [tag.strip() for tag in text.split(",") if tag.strip()]
        rest = tags[options.keep_tags :]
        if options.shuffle_tags:
            rest = [rest[place] for place in random.permutation(len(rest))]
        trigger_tags = [part.strip() for part in (trigger or "").split(",") if part.strip()]
        rest = [
            tag
            for tag in rest
            if random.random() >= options.tag_dropout or any(mentions(tag, words) for words in trigger_tags)
        ]
        return ", ".join(tags[: options.keep_tags] + rest)

    def caption(self, slot: Slot, step: int) -> str:
        options = self.options
        samples = self.sets[slot.stream]
        variants = self.captions_of(slot.stream, slot.sample)
        caption = variants[0]
        if len(variants) > 1:
            random = order.generator(self.seed, order.LINE, slot.stream, step, slot.place)
            caption = variants[random.integers(len(variants))]
        if slot.stream == order.INSTANCE_STREAM and (options.caption_dropout or options.rewrites_tags):
            random = order.generator(self.seed, order.CAPTION, slot.stream, step, slot.place)
            if random.random() < options.caption_dropout:
                return ""
            if options.rewrites_tags and not (samples.rules.keeps_json_captions and is_json(caption.text)):
                trigger = samples.parts[samples.part_of[slot.sample]].trigger
                caption = caption._replace(text=self._rewritten_tags(caption.text, trigger, random))
        return str(caption)

    def latent_name(self, stream: int, sample: int, view: View, image_key: str | None = None) -> str:
        samples = self.sets[stream]
        options = self.options
        mask: bytes | str = options.masks
        if options.masks == "files":
            file = samples.index.member(sample, MASK)
            mask = file.digest if file.length else "none"  # Without one, it shares the latents of runs that use none.
        content = samples.index.member(sample).digest
        decoder = decoding.DECODER_VERSIONS[samples.rules.checks_images]
        references = self._reference_facts(stream, sample, view)
        return name_of(image_key or self.image_key, decoder, content, *view, options.background, mask, *references)

    def _reference_facts(self, stream: int, sample: int, view: View) -> list[object]:
        samples = self.sets[stream]
        if not samples.index.reference_counts[sample]:
            return []
        pairs = zip(samples.index.references(sample), samples.reference_views(sample, view), strict=True)
        return [(reference.member.digest, *its_view, self.options.background) for reference, its_view in pairs]

    def is_seen(self, slot: Slot) -> bool:
        """Says whether the text encoder looks at the slot's references."""
        return bool(slot.references) and self.base.sees_references

    def text_name(self, caption: str, text_key: str | None = None) -> str:
        return name_of(text_key or self.text_key, "text", caption)

    def text_name_of(self, item: Item, text_key: str | None = None) -> str:
        if not self.is_seen(item.slot):
            return self.text_name(item.caption, text_key)
        references = self._reference_facts(item.slot.stream, item.slot.sample, item.view)
        return name_of(text_key or self.text_key, "instruction", item.caption, references)

    def decode(self, item: Item) -> Item:
        """Gives the item its pixels, its mask and its references."""
        samples = self.sets[item.slot.stream]
        sample = item.slot.sample
        try:
            item.pixels, item.mask = read_view(samples, sample, item.view, self.cache, self.options, self._downscale)
            if item.slot.references:
                item.reference_pixels = read_references(samples, sample, item.view, self.cache, self.options)
        except BadSample as error:
            blanks = [np.zeros((height, width, 3), np.uint8) for width, height in item.slot.shape]
            item.pixels, *item.reference_pixels = blanks
            item.lost = True
            self.lose(item.slot.stream, sample, str(error))
        return item

    def lose(self, stream: int, sample: int, reason: str) -> None:
        stream = order.INSTANCE_STREAM if self.is_echo(stream) else stream
        sets = self.sets[:1] if self.echo_prompt else self.sets
        skip = Skip(self.sets[stream].key(sample), reason)
        is_new = self.lost.setdefault((stream, sample), skip) is skip
        lost = list(self.lost.values())
        usable = sum(map(len, sets)) - len(lost)
        check_skips(lost + [skip for one in sets for skip in one.skipped], usable, self.options.max_skipped_share)
        if is_new and len(lost) <= _SKIPS_LOGGED:
            log.warning(f"Skipping {skip.key}: {reason}")

    def item(self, slot: Slot, caption: str = "") -> Item:
        samples = self.sets[slot.stream]
        return Item(slot, samples.key(slot.sample), caption, samples.view(slot.sample, slot.view))

    def _dealt(self, step: int, layout: Layout) -> list[list[Item]]:
        dealt = order.deal(
            self.slots(step),
            step,
            rank=layout.rank,
            world_size=layout.world_size,
            micro_batch_size=layout.micro_batch_size,
            equal_passes=layout.equal_passes,
            paired=self._is_paired,
        )
        return [[self.item(slot, self.caption(slot, step)) for slot in slots] for slots in dealt]

    def foresee(self, step: int, layout: Layout) -> list[Foreseen]:
        return [
            Foreseen(
                [item.caption for item in items],
                torch.from_numpy(np.array([self._geometry(item) for item in items], np.float32)),
                torch.from_numpy(np.array([self._draw_time(step, item)[0] for item in items], np.float32)),
                math.prod(side // self._downscale for side in items[0].view.size),
            )
            for items in self._dealt(step, layout)
        ]

    def text_of(self, caption: str) -> dict[str, torch.Tensor]:
        """Gives a caption's embeddings as a batch of one, from the cache if they are in it."""
        entry = self.encodings.get(self.text_name(caption)) if self.text_key else None
        return join_entries([entry or self.encode_caption(caption)])

    def read(self, step: int, layout: Layout, each: Callable[..., Iterable[Any]] = map) -> list[list[Item]]:
        """Reads this rank's micro-batches. `each` maps a function over the items that need their files read."""
        micro_batches = self._dealt(step, layout)
        items = list(chain.from_iterable(micro_batches))
        for item in items:
            if self.image_key:
                item.latent = self.encodings.get(self.latent_name(item.slot.stream, item.slot.sample, item.view))
            if self.text_key:
                item.text = self.encodings.get(self.text_name_of(item))
        lacking = [item for item in items if item.latent is None or (item.text is None and self.is_seen(item.slot))]
        list(each(self.decode, lacking))
        return micro_batches

    def is_encoded(self, passes: list[list[Item]]) -> bool:
        for item in chain.from_iterable(passes):
            if self.image_key and not item.latent:
                return False
            if (self.text_key or self.is_seen(item.slot)) and not item.text:
                return False
        return True

    def encode_images(self, items: Sequence[Item]) -> list[Entry]:
        """Encodes items of one size, none of which is lost."""
        moments = self.base.encode_images(torch.stack([torch.from_numpy(item.pixels) for item in items]))
        return [self._latent_entry(item, one) for item, one in zip(items, moments, strict=True)]

    def _latent_entry(self, item: Item, moments: torch.Tensor) -> Entry:
        tensors = {"moments": moments}
        for name, pixels in zip(_reference_names(item), item.reference_pixels, strict=True):
            tensors[name] = self.base.encode_images(torch.from_numpy(pixels)[None])[0]
        if not all(tensor.isfinite().all() for tensor in tensors.values()):
            raise RunError(
                f"The VAE gave NaN or infinite latents for {item.key}, and they were not cached. "
                "Its weights are damaged or overflow 16 bits: use another VAE, or trainer.precision 32-true."
            )
        if item.mask is not None:
            tensors[MASK] = torch.from_numpy(item.mask)
        return to_entry(tensors)

    def encode_text_of(self, item: Item) -> Entry:
        """An item whose references are seen must have been decoded."""
        return self.encode_caption(item.caption, item.reference_pixels if self.is_seen(item.slot) else ())

    def encode_caption(self, caption: str, references: Sequence[np.ndarray] = ()) -> Entry:
        tensors = self.base.encode_instruction(caption, references) if references else self.base.encode_caption(caption)
        if not all(tensor.isfinite().all() for tensor in tensors.values()):
            raise RunError(
                f"The text encoder gave NaN or infinite values for {caption[:80]!r}, and they were not cached. "
                "Its weights are damaged or overflow 16 bits: use trainer.precision bf16-mixed or 32-true."
            )
        return to_entry(tensors)

    def _kept(self, name: str, entry: Entry) -> Entry:
        try:
            if self._can_store:
                self.encodings.put(name, serialize(entry))
        except OSError as error:
            self._can_store = False
            log.warning(f"Cannot add to the cache in {self.cache.root} ({error.strerror}). Training goes on without.")
        return entry

    def encode(self, passes: list[list[Item]]) -> None:
        """Encodes what the cache lacked. An earlier step may have made it since this one was read."""
        if self.image_key:
            for items in passes:
                self._encode_latents(items)
        for item in chain.from_iterable(passes):
            if item.text is not None:
                continue
            if self.is_seen(item.slot) and (item.lost or not self.text_key):
                item.text = self.encode_text_of(item)
            elif self.text_key:
                name = self.text_name_of(item)
                item.text = self.encodings.get(name) or self._kept(name, self.encode_text_of(item))

    def _encode_latents(self, items: list[Item]) -> None:
        lacking: dict[str, list[Item]] = {}
        for item in items:
            if item.lost:
                cells = [(height // self._downscale, width // self._downscale) for width, height in item.slot.shape]
                own, *others = (torch.zeros(2 * self._channels, *sides) for sides in cells)
                item.latent = to_entry({"moments": own} | dict(zip(_reference_names(item), others, strict=True)))
            elif item.latent is None:
                name = self.latent_name(item.slot.stream, item.slot.sample, item.view)
                item.latent = self.encodings.get(name)
                if item.latent is None:
                    lacking.setdefault(name, []).append(item)
        if not lacking:
            return
        entries = self.encode_images([same[0] for same in lacking.values()])
        for (name, same), entry in zip(lacking.items(), entries, strict=True):
            kept = self._kept(name, entry)
            for item in same:
                item.latent = kept

    def assemble(self, step: int, passes: list[list[Item]]) -> Step:
        micro_batches = [self._micro_batch(step, items) for items in passes]
        return Step(step, micro_batches, self.batch * len(self.sets))

    def _geometry(self, item: Item) -> tuple[int, ...]:
        """Returns the original size, the crop's corner and the target size, each with the vertical value first."""
        view = item.view
        original_width, original_height = self.sets[item.slot.stream].size(item.slot.sample)
        width, height = view.size
        left = view.scaled[0] - width - view.left if view.flip else view.left
        return original_height, original_width, view.top, left, height, width

    def _masks(self, items: list[Item], height: int, width: int) -> np.ndarray | None:
        """Returns None if no item has a mask. Otherwise, an item without one counts everywhere, as the prior does."""
        weights = None
        for row, item in enumerate(items):
            own = stack([item.latent[MASK]]).numpy() if item.latent and MASK in item.latent else item.mask
            if own is None or self.is_echo(item.slot.stream):
                continue
            if weights is None:
                weights = np.ones((len(items), 1, height, width), np.float32)
            weights[row] = own
        return weights

    def _draw_time(self, step: int, item: Item) -> tuple[float, np.random.Generator]:
        """Gives the item's first draw, and the generator of its others."""
        random = order.generator(self.seed, order.NOISE, item.slot.stream, step, item.slot.place)
        draw = float(random.random(dtype=np.float32))
        if self.options.stratifies_time:
            stratum = order.stratum(self.seed, item.slot.stream, step * self.batch + item.slot.place)
            draw = min((stratum + draw) / order.STRATUM_COUNT, _BELOW_ONE)
        return draw, random

    def _micro_batch(self, step: int, items: list[Item]) -> MicroBatch:
        count = len(items)
        width, height = (side // self._downscale for side in items[0].view.size)
        noise = np.empty((count, self._channels, height, width), np.float32)
        latent_draw = np.empty_like(noise)
        offset_draw = np.empty((count, self._channels, 1, 1), np.float32)
        time_draw = np.empty(count, np.float32)
        for row, item in enumerate(items):
            # A stored run's noise depends on the order of these draws.
            time_draw[row], random = self._draw_time(step, item)
            _fill_normal(random, noise[row], latent_draw[row])
            random.standard_normal(dtype=np.float32, out=offset_draw[row])
        captions = [item.caption for item in items]
        geometry = np.array([self._geometry(item) for item in items], np.float32)
        mask = self._masks(items, height, width)
        texts = [item.text for item in items if item.text]
        pixels = [] if self.image_key else [item.pixels for item in items if item.pixels is not None]
        weights = [0 if item.slot.padding or item.lost else 1 / self.batch for item in items]
        reference_moments, reference_pixels = {}, {}
        for place, name in enumerate(_reference_names(items[0])):
            if self.image_key:
                reference_moments[name] = stack([item.latent[name] for item in items if item.latent])
            else:
                reference_pixels[name] = torch.from_numpy(np.stack([item.reference_pixels[place] for item in items]))
        return MicroBatch(
            keys=[item.key for item in items],
            captions=captions,
            is_prior=torch.from_numpy(np.array([item.slot.stream == order.CLASS_STREAM for item in items])),
            weights=torch.from_numpy(np.array(weights, np.float32)),
            moments=stack([item.latent["moments"] for item in items if item.latent]) if self.image_key else None,
            pixels=torch.from_numpy(np.stack(pixels)) if pixels else None,
            text=join_entries(texts) if texts else None,
            tokens=None if texts else self.base.tokenize(captions),
            geometry=torch.from_numpy(geometry),
            mask=None if mask is None else torch.from_numpy(mask),
            latent_draw=torch.from_numpy(latent_draw),
            noise=torch.from_numpy(noise),
            offset_draw=torch.from_numpy(offset_draw),
            time_draw=torch.from_numpy(time_draw),
            follows_base=[self.is_echo(item.slot.stream) for item in items] if self.echo_prompt else None,
            reference_moments=reference_moments or None,
            reference_pixels=reference_pixels or None,
        )

    def load(self, step: int, layout: Layout) -> Step:
        micro_batches = self.read(step, layout)
        self.encode(micro_batches)
        return self.assemble(step, micro_batches)
