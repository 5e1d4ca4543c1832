"""What differs between kinds of model. Nothing here knows a rank."""

from lit_dreambooth.errors import UserError
from lit_dreambooth.families import detection, parts
from lit_dreambooth.families.assembled import Assembled
from lit_dreambooth.families.contract import Family
from lit_dreambooth.families.flux import Flux
from lit_dreambooth.families.sd import StableDiffusion
from lit_dreambooth.families.sd3 import StableDiffusion3
from lit_dreambooth.families.sdxl import StableDiffusionXL
from lit_dreambooth.families.single_file import SingleFile
from lit_dreambooth.families.source import ModelSource

FAMILIES: tuple[type[Family], ...] = (StableDiffusion, StableDiffusionXL, StableDiffusion3, Flux)
DEFAULT_BASE = "stable-diffusion-v1-5/stable-diffusion-v1-5"


def register_family(family: type[Family]) -> type[Family]:
    global FAMILIES
    FAMILIES = (family, *FAMILIES)
    return family


def _open_source(base: str, base_config: str | None, vae: str | None, text_encoders: list[str] | None) -> ModelSource:
    if parts.is_file(base):
        return SingleFile(base, base_config, vae, text_encoders)
    pipeline = ModelSource(base)
    if not vae and not text_encoders:
        return pipeline
    source = Assembled(base, detection.layout_of_pipeline(pipeline), pipeline)
    source.replace(vae, text_encoders)
    return source


def open_family(
    base: str,
    base_config: str | None = None,
    prediction_type: str | None = None,
    caption_tokens: int | None = None,
    vae: str | None = None,
    text_encoders: list[str] | None = None,
) -> Family:
    """The family of a hub name, a diffusers folder or a single file. Reads configs, and no weights."""
    source = _open_source(base, base_config, vae, text_encoders)
    if isinstance(source, SingleFile) and prediction_type is None:
        source.warn_of_a_guessed_prediction()
    pipeline = source.index.get("_class_name")
    for family in FAMILIES:
        if pipeline in family.pipelines:
            return family(source, prediction_type, caption_tokens)
    raise UserError(f"model.base: {base} is a {pipeline}, which cannot be trained here. {detection.SUPPORTED}")


def native_geometry(
    base: str, base_config: str | None = None, vae: str | None = None, text_encoders: list[str] | None = None
) -> tuple[int, int]:
    """The base's own resolution, and what image sides must divide by."""
    if base == DEFAULT_BASE and not vae:  # So that `inspect` needs no hub when no model is named.
        return 512, 8
    family = open_family(base, base_config, vae=vae, text_encoders=text_encoders)
    return family.resolution, family.size_multiple
