"""Another program's LoRA in the names that a run's weights have, from which every format is written."""

from torch.nn.functional import pad

from lit_dreambooth.errors import UserError
from lit_dreambooth.families.contract import Family
from lit_dreambooth.storage.tensorfile import Lazy
from lit_dreambooth.weights.components import build_empty
from lit_dreambooth.weights.loras.existing import ExistingLora
from lit_dreambooth.weights.loras.layers import DOWN, UP


def as_trained(location: str, family: Family) -> tuple[dict[str, Lazy], int]:
    """Gives the weights, and the one rank that they all have, which is their alpha too."""
    models = {name: build_empty(family, name) for name in (family.denoiser, *family.trainable_encoders)}
    existing = ExistingLora(location, family, models, "The LoRA")
    if existing.is_dora:
        raise UserError(
            f"{location} is a DoRA, whose magnitudes differ between programs. To convert it, train a step from it with "
            "model.lora_init and model.learning_rate 0, and export that run."
        )
    for doubt in existing.doubts:
        raise UserError(str(doubt))
    weights = {}
    for layer in existing.keys:
        shape = models[layer.component].get_parameter(f"{layer.path}.weight").shape
        up, down = existing.load(layer, UP), existing.load(layer, DOWN)
        assert up is not None and down is not None
        lacking = existing.rank - len(down)
        up = pad(up * existing.strength(layer), (0, lacking))
        stem = f"{layer.component}.{layer.path}"
        weights[f"{stem}.{UP}"] = Lazy.of(up.reshape(*up.shape, *[1] * len(shape[2:])))
        weights[f"{stem}.{DOWN}"] = Lazy.of(pad(down, (0, 0, 0, lacking)).reshape(-1, *shape[1:]))
    return weights, existing.rank
