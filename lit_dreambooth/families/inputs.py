"""What the denoiser is given. Training, sampling and every model of a pass's cost build it here."""

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple, Self

import torch
from torch import Tensor, nn

from lit_dreambooth.families import splitting
from lit_dreambooth.families.contract import Family
from lit_dreambooth.families.exchange import Exchange
from lit_dreambooth.families.text import Text

MIDDLE_TIMESTEP = 500
CONDITIONS = 6
POOLED = "pooled"


def cues_of(timesteps: Tensor, conditions: Tensor, text: Text) -> Tensor:
    """Gives all that a transformer's modulations can follow from, as a row of fp32 for each image."""
    parts = [timesteps[:, None], conditions, *([text[POOLED]] if POOLED in text else [])]
    return torch.cat([part.float() for part in parts], dim=1)


class Inputs(NamedTuple):
    """Each tensor has a row for each image."""

    noisy: Tensor
    timesteps: Tensor
    text: Text
    """Token ids where the text encoders train, and else embeddings."""
    conditions: Tensor
    text_mask: Tensor | None = None
    """It is 0 for each image whose text is ignored."""
    exchange: Exchange | None = None
    """These ranks each take a share of the tokens."""
    later: Callable[[], Iterable[Tensor]] | None = None
    """This foresees the `cues` of this step, and then of each that follows."""
    references: tuple[Tensor, ...] = ()
    """These are the clean latents of each image's first reference, of its second, and so on."""

    @classmethod
    def stand_in(
        cls,
        family: Family,
        images: int,
        size: tuple[int, int],
        tokens: int,
        dtype: torch.dtype,
        device: torch.device,
        references: Sequence[tuple[int, int]] = (),
    ) -> Self:
        """Gives noise in the shapes of a pass with so many images, of that width and height, with those references."""

        def noise(*shape: int) -> Tensor:
            return torch.randn(images, *shape, dtype=dtype, device=device)

        def latents(width: int, height: int) -> Tensor:
            return noise(family.latent_channels, height // family.downscale, width // family.downscale)

        shapes = family.instruction_shapes(tokens, references) if references else family.embedding_shapes(tokens)
        return cls(
            noisy=latents(*size),
            timesteps=torch.full((images,), float(MIDDLE_TIMESTEP), device=device),
            text={name: noise(*shape) for name, shape in shapes.items()},
            conditions=torch.zeros(images, CONDITIONS, device=device),
            references=tuple(latents(*size) for size in references),
        )

    def cues(self) -> Tensor:
        return cues_of(self.timesteps, self.conditions, self.text)

    def predict(self, family: Family, denoiser: nn.Module) -> Tensor:
        """`text` must hold embeddings."""
        predict: Callable[..., Tensor] = family.predict  # Only an edit model's takes references.
        with splitting.over(self.exchange, denoiser, family.split_attentions):
            return predict(denoiser, self.noisy, self.timesteps, self.text, self.conditions, *self.references)
