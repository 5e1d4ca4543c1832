"""Context parallelism: each of several ranks runs the denoiser on its share of an image's tokens.

Only attention mixes tokens. Around it the ranks swap their shares, so that each has all tokens of some of the heads,
as in DeepSpeed-Ulysses (Jacobs et al., arXiv 2309.14509). A family's `predict` takes a `share` of each per-token input,
and makes its output `whole` again. Both do nothing in a pass that is not split.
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

from lit_dreambooth.families.exchange import Exchange, Pending, Swap, gathered

TEXT = "text"
IMAGE = "image"
REFERENCES = "references"
Streams = tuple[str, ...]
"""An attention reads these kinds of tokens, in this order. A pass need not have them all."""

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
    attending: AbstractContextManager[Any] = field(default_factory=nullcontext)
    """A checkpointed block may keep or recall attention's output in this."""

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

    def start_swap(self, parts: Tensor) -> Pending:
        """Sends each rank its part of the first axis. The result holds what each has sent to this one."""
        rank = self.exchange.rank
        if self.recalled is not None:
            earlier, later = next(self.recalled)
            return lambda: torch.cat([earlier, parts[rank : rank + 1], later])
        swap = Swap(self.exchange, parts)

        def finish() -> Tensor:
            received = swap.finish()
            if self.kept is not None:
                self.kept.append((received.detach()[:rank].clone(), received.detach()[rank + 1 :].clone()))
            return received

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


@contextmanager
def alone() -> Iterator[None]:
    """Meanwhile each rank has all tokens, and computes the same."""
    token = _split.set(None)
    try:
        yield
    finally:
        _split.reset(token)


@torch.compiler.disable
def _attend_alone(*args: Any, **kwargs: Any) -> Tensor:
    with alone():
        return scaled_dot_product_attention(*args, **kwargs)


def attention_of_whole_tokens() -> Callable[..., Tensor]:
    """Gives the function for an attention whose tokens every rank has whole. Ask outside the compiled blocks."""
    return scaled_dot_product_attention if _split.get() is None else _attend_alone


# ---- Attention ----


def _whole_mask(split: _Split, streams: Streams, mask: Tensor, unsplit: int) -> Tensor:
    if streams not in split.masks:
        everyones = split.exchange.gather(mask[..., unsplit:].movedim(-1, 0).contiguous())()
        split.masks[streams] = torch.cat(
            [mask[..., :unsplit], split.without_filling(everyones, streams).movedim(0, -1)], dim=-1
        )
    return split.masks[streams]


def _in_groups(query: Tensor, key: Tensor, value: Tensor, key_heads: int | None, ranks: int) -> list[Tensor]:
    """Gives heads that divide over the ranks. Those that share a key stay together if they can, and it is sent once."""
    key_heads = key_heads or key.shape[1]
    if not key_heads % ranks:
        step = key.shape[1] // key_heads
        return [query, key, value] if step == 1 else [query, key[:, ::step], value[:, ::step]]
    heads = query.shape[1]
    tensors = [query, key, value]
    if key.shape[1] < heads:
        tensors = [query, *(tensor.repeat_interleave(heads // key.shape[1], dim=1) for tensor in (key, value))]
    return [pad(tensor, (0, 0, 0, 0, 0, -heads % ranks)) for tensor in tensors]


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
    """The heads go in a few pieces, so that one piece is attended to while the others are under way.

    Keys in front of the queries' own are whole on every rank.
    """
    split = _split.get()
    if split is None:
        return scaled_dot_product_attention(query, key, value, attn_mask, **options)
    streams = tuple(stream for stream in streams if stream in split.lengths)
    ranks = split.exchange.size
    images, heads, length, _ = query.shape
    unsplit = key.shape[2] - length
    mask = None if attn_mask is None else _whole_mask(split, streams, attn_mask, unsplit)
    query, key, value = _in_groups(query, key, value, key_heads, ranks)
    copies = query.shape[1] // key.shape[1]
    pieces = min(max(images * heads * length // QUERIES_IN_A_PIECE, 1), MOST_PIECES)
    in_a_piece = ranks * -(-key.shape[1] // ranks // pieces)

    # From here on the axes are the rank, the token, the image, the head and the channel.
    arriving = []
    by_piece = (query.split(copies * in_a_piece, 1), key.split(in_a_piece, 1), value.split(in_a_piece, 1))
    for piece in zip(*by_piece, strict=True):
        queries, keys, values = (tensor.unflatten(1, (ranks, -1)).permute(1, 3, 0, 2, 4) for tensor in piece)
        front = None
        if unsplit:
            front = torch.cat([tensor[split.exchange.rank, :unsplit] for tensor in (keys, values)], dim=2)
            keys, values = keys[:, unsplit:], values[:, unsplit:]
        arriving.append((front, split.start_swap(torch.cat([queries, keys, values], dim=3))))

    returning = []
    for front, finish in arriving:
        received = finish().flatten(0, 1)
        own_heads = received.shape[2] // (copies + 2)
        queries, pairs = received.split([copies * own_heads, 2 * own_heads], dim=2)
        pairs = split.without_filling(pairs, streams)
        if front is not None:
            pairs = torch.cat([front, pairs])
        if copies > 1:
            pairs = pairs.repeat_interleave(copies, dim=2)
        queries, keys, values = (tensor.permute(1, 2, 0, 3) for tensor in (queries, *pairs.chunk(2, dim=2)))
        with split.attending:
            attended = scaled_dot_product_attention(queries, keys, values, mask, **options)
        returning.append(split.start_swap(attended.permute(2, 0, 1, 3).unflatten(0, (ranks, length))))

    by_head = [part.transpose(0, 1) for finish in returning for part in finish().unbind()]
    output = torch.cat(by_head, dim=2).transpose(1, 2)
    if output.shape[1] > heads:
        output = output[:, :heads]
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


def checkpoint_contexts(
    first: AbstractContextManager[Any], again: AbstractContextManager[Any]
) -> tuple[AbstractContextManager[None], AbstractContextManager[None]]:
    """A checkpointed block runs in the first, and again in the second, where it exchanges nothing.

    Its attention also runs in the one of the two that are given.
    """
    split = _split.get()
    assert split is not None
    kept: list[tuple[Tensor, Tensor]] = []
    return _InBlock(replace(split, attending=first), kept, False), _InBlock(replace(split, attending=again), kept, True)
