"""From the name of a base to its family. It reads configs, and no weights."""

from lit_dreambooth.families.contract import Family
from lit_dreambooth.families.registry import family_of
from lit_dreambooth.settings.model import DEFAULT_BASE
from lit_dreambooth.weights import detection, outlines, parts
from lit_dreambooth.weights.assembled import Assembled
from lit_dreambooth.weights.single_file import SingleFile
from lit_dreambooth.weights.source import ModelSource

DEFAULT_GEOMETRY = (512, 8)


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
    clip_skip: int | None = None,
    may_outline: bool = False,
) -> Family:
    """Gives the family of a hub name, a diffusers folder or a single file. It reads configs, and no weights.

    With `may_outline`, a recipe's base that is not on this machine is not downloaded. It can then only be sized.
    """
    is_outline = may_outline and not vae and not text_encoders and outlines.can_stand_in(base)
    source = outlines.Outline(base) if is_outline else _open_source(base, base_config, vae, text_encoders)
    family = family_of(source)(source, prediction_type, caption_tokens)
    if clip_skip:
        family.skip_layers(clip_skip - 1)
    return family


def native_geometry(
    base: str, base_config: str | None = None, vae: str | None = None, text_encoders: list[str] | None = None
) -> tuple[int, int]:
    """Gives the base's own resolution, and what image sides must divide by."""
    if base == DEFAULT_BASE and not vae:  # So that `inspect` needs no hub when no model is named.
        return DEFAULT_GEOMETRY
    family = open_family(base, base_config, vae=vae, text_encoders=text_encoders)
    return family.resolution, family.size_multiple
