"""The way into a denoiser's blocks, and parts for the families that run diffusers' blocks themselves.

Some of diffusers' transformers read captions' lengths on the host, or give a caption another result beside a longer
one. A family that calls their blocks in its own `predict` keeps each caption's length on the device.
"""

from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import pad, rms_norm

from lit_dreambooth.families.splitting import TEXT, share
from lit_dreambooth.families.text import MASK, Text


def find_blocks(model: nn.Module, classes: Collection[str]) -> dict[str, nn.Module]:
    """Gives the modules of those classes by their paths, in the order of their definition, outer ones first."""
    return {path: module for path, module in model.named_modules() if type(module).__name__ in classes}


@contextmanager
def wrap_calls(blocks: Mapping[str, nn.Module], wrapper: Callable[..., Any]) -> Iterator[None]:
    """Meanwhile, `wrapper(path, call, *args, **kwargs)` takes each call of a block, in the order in which they run.

    `call` is the block with its hooks, its compiled code and earlier wrappers, so all of that is skipped with it.
    Checkpointing calls a block again, through the wrapper only if the backward pass lies inside too.
    """
    # Hooks cannot skip a call, and `forward` lies inside them. torch tries this attribute before either.
    earlier = {block: block._compiled_call_impl for block in blocks.values()}
    for path, block in blocks.items():
        block._compiled_call_impl = partial(wrapper, path, earlier[block] or block._call_impl)
    try:
        yield
    finally:
        for block, call in earlier.items():
            block._compiled_call_impl = call


def run_block(denoiser: Any, block: nn.Module, *inputs: Any) -> Any:
    """Calls a block as diffusers' own forward pass does, with gradient checkpointing if that is on."""
    if torch.is_grad_enabled() and denoiser.gradient_checkpointing:
        return denoiser._gradient_checkpointing_func(block, *inputs)
    return block(*inputs)


def text_lengths(text: Text) -> Tensor:
    """Gives each caption's number of tokens, as (captions, 1), or as (1, 1) if they are equal."""
    states = text["states"]
    if MASK in text:
        return text[MASK].sum(dim=1, keepdim=True)
    return torch.full((1, 1), states.shape[1], device=states.device)


def key_mask(text: Text, before: int = 0, after: int = 0) -> Tensor | None:
    """Gives attention's mask for the text with so many image tokens around it, or None if nothing is masked."""
    return pad(text[MASK], (before, after), value=True)[:, None, None] if MASK in text else None


def text_share(text: Text) -> Text:
    """Gives this rank's share of embeddings that all have a value for each token."""
    return {name: share(tokens, TEXT) for name, tokens in text.items()}


class MaskingProcessor:
    """Where diffusers' blocks hand their attention no mask, or a square one, ours travels behind the rotary tables."""

    def __init__(self, processor: Any) -> None:
        self.processor = processor

    def __call__(self, attention: Any, *inputs: Any) -> Any:
        *states, _, (cosines, sines, mask) = inputs
        return self.processor(attention, *states, mask, (cosines, sines))


class Fp32Norm(nn.Module):
    """An RMS norm that computes in fp32 whatever type its weight has. diffusers keeps such weights in fp32.

    Args:
        norm: Its weight and its epsilon are taken over.
        offset: This is added to the weight.
    """

    def __init__(self, norm: Any, offset: float = 0.0) -> None:
        super().__init__()
        self.weight = norm.weight
        self.eps = norm.eps
        self.offset = offset

    def forward(self, states: Tensor) -> Tensor:
        gain = self.weight.float() + self.offset
        return rms_norm(states.float(), gain.shape, gain, self.eps).to(states.dtype)
