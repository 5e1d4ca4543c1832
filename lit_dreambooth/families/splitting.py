"""Context parallelism: each of several ranks runs the denoiser on its share of an image's tokens.

Only attention mixes tokens. There a rank keeps its queries, and gathers all keys and values, so the number of heads
does not matter. A family's `predict` takes a `share` of each per-token input, and makes its output `whole` again. Both
do nothing in a pass that is not split.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import pad, scaled_dot_product_attention
from torch.overrides import TorchFunctionMode

from lit_dreambooth.families.exchange import Exchange, Transfer, gathered

TEXT = "text"
IMAGE = "image"
Streams = tuple[str, ...]
"""An attention reads these kinds of tokens, in this order."""

MOST_PIECES = 4
QUERIES_IN_A_PIECE = 128 * 128
"""A fused kernel gives each of a GPU's 128 or so multiprocessors 128 queries of one head, so fewer leave some idle."""


@dataclass
class _Split:
    """One forward pass that is split."""

    exchange: Exchange
    lengths: dict[str, int] = field(default_factory=dict)
    places: dict[Streams, Tensor | None] = field(default_factory=dict)
    masks: dict[Streams, Tensor] = field(default_factory=dict)
    kept: list[tuple[Tensor, Tensor]] | None = None
    """A checkpointed block keeps here what came from the earlier and the later ranks, so that it is sent only once."""
    recalled: Iterator[tuple[Tensor, Tensor]] | None = None

    def share_length(self, stream: str) -> int:
        return -(-self.lengths[stream] // self.exchange.size)

    def real_places(self, streams: Streams, device: torch.device) -> Tensor | None:
        """Says which of the gathered tokens are no filling. It gives None if none is."""
        if streams not in self.places:
            shares = [self.share_length(stream) for stream in streams]
            places = []
            for number, stream in enumerate(streams):
                token = torch.arange(self.lengths[stream], device=device)
                rank = token // shares[number]
                places.append(token + rank * (sum(shares) - shares[number]) + sum(shares[:number]))
            is_filled = any(self.lengths[stream] % self.exchange.size for stream in streams)
            self.places[streams] = torch.cat(places) if is_filled else None
        return self.places[streams]

    def without_filling(self, tokens: Tensor, streams: Streams) -> Tensor:
        places = self.real_places(streams, tokens.device)
        return tokens if places is None else tokens.index_select(0, places)

    def start_gathering(self, own: Tensor) -> Callable[[], Tensor]:
        if self.recalled is not None:
            earlier, later = next(self.recalled)
            return lambda: torch.cat([earlier, own, later])
        transfer = Transfer(self.exchange, own)

        def finish() -> Tensor:
            everyones = transfer.finish()
            if self.kept is not None:
                start = self.exchange.rank * len(own)
                self.kept.append((everyones.detach()[:start].clone(), everyones.detach()[start + len(own) :].clone()))
            return everyones

        return finish


_split: ContextVar[_Split | None] = ContextVar("split", default=None)


# ---- For a family's `predict` ----


def share(tokens: Tensor, stream: str, dim: int = 1) -> Tensor:
    """Gives this rank's part of that axis. All are filled up to one length, with zeros that none attends to."""
    split = _split.get()
    if split is None:
        return tokens
    length = split.lengths[stream] = tokens.shape[dim]
    each = split.share_length(stream)
    start = min(split.exchange.rank * each, length)
    own = tokens.narrow(dim, start, min(each, length - start))
    return pad(own, (0, 0) * (tokens.ndim - 1 - dim) + (0, each - own.shape[dim]))


def whole(own: Tensor, stream: str) -> Tensor:
    """Joins the ranks' parts of the second axis. Every rank must compute the same loss from the result."""
    split = _split.get()
    if split is None:
        return own
    return gathered(split.exchange, own.transpose(0, 1))[: split.lengths[stream]].transpose(0, 1)


def place() -> tuple[int, int]:
    """Gives the number of this rank's share, and the number of shares."""
    split = _split.get()
    return (0, 1) if split is None else (split.exchange.rank, split.exchange.size)


# ---- Attention ----


def _whole_mask(split: _Split, streams: Streams, mask: Tensor, unsplit: int) -> Tensor:
    if streams not in split.masks:
        everyones = split.exchange.gather(mask[..., unsplit:].movedim(-1, 0).contiguous())()
        split.masks[streams] = torch.cat(
            [mask[..., :unsplit], split.without_filling(everyones, streams).movedim(0, -1)], dim=-1
        )
    return split.masks[streams]


@torch.compiler.disable
def _attend(
    streams: Streams,
    key_heads: int | None,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    **options: Any,
) -> Tensor:
    """The heads are sent in a few pieces, so that one piece is attended to while the next is under way.

    Keys in front of the queries' own are whole on every rank, and so are the tokens of a causal attention.
    """
    split = _split.get()
    if split is None or options.get("is_causal"):
        return scaled_dot_product_attention(query, key, value, attn_mask, **options)
    images, heads, length, _ = query.shape
    unsplit = key.shape[2] - length
    mask = None if attn_mask is None else _whole_mask(split, streams, attn_mask, unsplit)
    key_heads = key_heads or key.shape[1]
    if key_heads < key.shape[1]:  # The others are copies.
        key, value = (tensor[:, :: key.shape[1] // key_heads] for tensor in (key, value))
    copies = heads // key_heads
    pieces = min(max(images * heads * length // QUERIES_IN_A_PIECE, 1), MOST_PIECES)
    in_a_piece = -(-key_heads // pieces)

    transfers = []
    for pair in zip(key.split(in_a_piece, dim=1), value.split(in_a_piece, dim=1), strict=True):
        by_token = torch.stack([tensor.permute(2, 0, 1, 3) for tensor in pair], dim=1)
        front, own = by_token.split([unsplit, length]) if unsplit else (None, by_token)
        transfers.append((front, split.start_gathering(own)))

    outputs = []
    for queries, (front, finish) in zip(query.split(copies * in_a_piece, dim=1), transfers, strict=True):
        by_token = split.without_filling(finish(), streams)
        if front is not None:
            by_token = torch.cat([front, by_token])
        if copies > 1:
            by_token = by_token.repeat_interleave(copies, dim=3)
        keys, values = (tensor.permute(1, 2, 0, 3) for tensor in by_token.unbind(1))
        outputs.append(scaled_dot_product_attention(queries, keys, values, mask, **options).transpose(1, 2))
    output = (torch.cat(outputs, dim=2) if len(outputs) > 1 else outputs[0]).transpose(1, 2)
    torch._dynamo.maybe_mark_dynamic(output, [axis for axis in (0, 2) if output.shape[axis] > 1])
    return output


class _AmongRanks(TorchFunctionMode):
    def __init__(self, streams: Streams, key_heads: int | None) -> None:
        super().__init__()
        self.streams = streams
        self.key_heads = key_heads

    def __torch_function__(self, func: Callable, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        if func is scaled_dot_product_attention:
            return _attend(self.streams, self.key_heads, *args, **(kwargs or {}))
        return func(*args, **(kwargs or {}))


def _forward_among_ranks(attention: nn.Module, streams: Streams, *args: Any, **kwargs: Any) -> Any:
    with _AmongRanks(streams, getattr(attention, "num_kv_heads", None)):
        return type(attention).forward(attention, *args, **kwargs)


def _join_attentions(denoiser: nn.Module, attentions: Mapping[str, Streams]) -> None:
    if vars(denoiser).get("attends_among_ranks"):
        return
    vars(denoiser)["attends_among_ranks"] = True
    for path, module in denoiser.named_modules():
        if streams := next((some for pattern, some in attentions.items() if fnmatchcase(path, pattern)), None):
            module.forward = partial(_forward_among_ranks, module, streams)


# ---- For the trainer ----


@contextmanager
def over(exchange: Exchange | None, denoiser: nn.Module, attentions: Mapping[str, Streams]) -> Iterator[None]:
    """Splits one forward pass over those ranks."""
    if exchange is None or exchange.size == 1:
        yield
        return
    _join_attentions(denoiser, attentions)
    token = _split.set(_Split(exchange))
    try:
        yield
    finally:
        _split.reset(token)


class _InBlock:
    def __init__(self, split: _Split, kept: list[tuple[Tensor, Tensor]], is_again: bool) -> None:
        self._split = split
        self._kept = kept
        self._is_again = is_again

    def __enter__(self) -> None:
        recalled = iter(self._kept) if self._is_again else None
        self._token = _split.set(replace(self._split, kept=self._kept, recalled=recalled))

    def __exit__(self, *_: object) -> None:
        _split.reset(self._token)


def checkpoint_contexts() -> tuple[AbstractContextManager[None], AbstractContextManager[None]]:
    """A checkpointed block runs in the first, and again in the second, where it exchanges nothing."""
    split = _split.get()
    if split is None:
        return nullcontext(), nullcontext()
    kept: list[tuple[Tensor, Tensor]] = []
    return _InBlock(split, kept, is_again=False), _InBlock(split, kept, is_again=True)
