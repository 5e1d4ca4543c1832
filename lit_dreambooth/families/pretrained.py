"""What a family's text part, VAE part and original format may read of it. The family makes them, and lies above."""

from typing import Any, ClassVar

from lit_dreambooth.errors import UserError
from lit_dreambooth.weights.source import ModelSource


class Pretrained:
    """A base model's files and configs, which `Family` fills in. The defaults are those of a UNet that reads CLIP."""

    title: ClassVar[str]
    denoiser: ClassVar[str] = "unet"
    """This folder of the pipeline holds the model that trains."""
    patch: ClassVar[int] = 1
    """So many latent cells lie along one side of what the denoiser takes as one."""
    t5: ClassVar[str] = ""
    """For the default `make_text`, this text encoder is a T5 and the others are CLIPs."""

    source: ModelSource
    configs: dict[str, dict[str, Any]]
    scheduler_config: dict[str, Any]
    prediction_type: str
    text_encoders: dict[str, str]
    t5_length: int

    @property
    def name(self) -> str:
        """It may tell the family's versions apart."""
        return self.title

    def other_noise_levels(self) -> UserError:
        """Gives the error for a model that has the family's network, and other noise levels or latents."""
        return UserError(
            f"model.base: {self.source.name} was trained on EDM's noise levels or on normalised latents, as "
            f"Playground 2.5 and CosXL were. It cannot be trained here. Use a model made from {self.name} itself."
        )
