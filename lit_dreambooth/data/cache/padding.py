"""Captions' embeddings as one batch. Where the family allows it, each embedding is only as long as its caption."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from lit_dreambooth.data.cache.encodings import Entry, stack

MASK = "mask"
"""A batch has this tensor only if some of its captions were padded. It is false for the padding."""


def join_texts(texts: Sequence[Mapping[str, Tensor]]) -> dict[str, Tensor]:
    """Stacks embeddings that have no batch axis. Those of unequal lengths are padded with zeros, and get a mask."""
    joined = {}
    for name in texts[0]:
        rows = [text[name] for text in texts]
        if len({row.shape for row in rows}) == 1:
            joined[name] = torch.stack(rows)
        else:
            joined[name] = pad_sequence(rows, batch_first=True)
            joined[MASK] = pad_sequence([torch.ones(len(row), dtype=torch.bool) for row in rows], batch_first=True)
    return joined


def join_entries(entries: Sequence[Entry]) -> dict[str, Tensor]:
    """Does the same for the cache's entries."""
    first = entries[0]
    if all(entry[name].shape == raw.shape for entry in entries for name, raw in first.items()):
        return {name: stack([entry[name] for entry in entries]) for name in first}
    return join_texts([{name: stack([raw])[0] for name, raw in entry.items()} for entry in entries])
