"""A base model in one .safetensors file, as ComfyUI, A1111 and kohya's scripts take it."""

import logging
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

from lit_dreambooth.errors import UserError
from lit_dreambooth.families import qwen_image_edit
from lit_dreambooth.families.registry import family_of, known_families
from lit_dreambooth.storage import shipped
from lit_dreambooth.storage.tensorfile import Lazy
from lit_dreambooth.weights import detection, original_names, parts, published
from lit_dreambooth.weights.assembled import SD2_TEXT_LAYERS, Assembled
from lit_dreambooth.weights.doubts import Doubt
from lit_dreambooth.weights.source import KINDS, ModelSource

log = logging.getLogger(__name__)

EDM_MARKERS = {"edm_mean": "Playground 2.5", "edm_vpred.sigma_max": "CosXL"}
PREDICTIONS = {"v": "v_prediction", "epsilon": "epsilon"}
SD2_BASE_CELLS = 64
"""The kind of SD 2 that predicts the noise was trained at 512 px."""
DE_DISTILLED = re.compile(r"(?<![a-z])(de|un|non)[-_ .]?(turbo|distill)|deturbo|dedistill")
EDIT_MODELS = {
    "FluxPipeline": ("FLUX.1 Kontext", re.compile("kontext"), published.KONTEXT_REPOSITORY),
    "QwenImagePipeline": ("Qwen-Image-Edit", qwen_image_edit.WORD, f"{qwen_image_edit.REPOSITORY}-2509"),
}
"""Each has the tensors of that pipeline's model, and is known by a word. With no word, references in the data tell."""


def _default_base_config(weights: parts.Tensors, words: str) -> str | None:
    """`words` are the file's name, with the title and the architecture that it states."""
    _, kontext_word, kontext = EDIT_MODELS[published.FLUX_DEV.pipeline]
    if "vector_in.in_layer.weight" in weights and kontext_word.search(words):
        return kontext
    return next(filter(None, (family.base_config_for(weights, words) for family in known_families())), None)


def _has_published_layout(pipeline: ModelSource) -> bool:
    return bool(detection.layout_of_pipeline(pipeline).tokenizers)


class SingleFile(Assembled):
    """The file holds a denoiser, and perhaps its VAE and text encoders. It holds no configs or tokenizers."""

    def __init__(
        self, name: str, base_config: str | None, vae: str | None = None, text_encoders: Sequence[str] | None = None
    ) -> None:
        self.path = Path(shipped.resolve(name))
        self.tensors, self.metadata = parts.read_file(name, "model.base")
        found = parts.in_file(name, "model.base", self.tensors)
        denoiser = next((part for part in found if part.kind == "denoiser"), None)
        candidate = denoiser or parts.denoiser_in(name, "model.base", self.tensors)
        self._goes_by_name = not base_config
        if not base_config and (base_config := _default_base_config(candidate.weights(), self._words)):
            log.info(f"Taking {self.path.name} for {base_config}. If it is another model, set model.base_config.")
        pipeline = ModelSource(base_config, "model.base_config") if base_config else None
        is_kontext = base_config == published.KONTEXT_REPOSITORY
        encoders = len(text_encoders or ()) + sum(part.kind in parts.TEXT_KINDS for part in found)
        if is_kontext and (self._goes_by_name or (encoders and (vae or any(part.kind == "vae" for part in found)))):
            pipeline = None  # That repository is gated, and we have its configs.
        if pipeline and not found and not _has_published_layout(pipeline):
            denoiser = candidate  # We know only the published models' blocks. The family checks each tensor.
        if denoiser is None:
            raise UserError(
                f"model.base: {name} is no pipeline: it holds no UNet or transformer. Give {KINDS} of a whole model. "
                "A LoRA goes into model.lora_init, a VAE into model.vae, and a text encoder into model.text_encoders."
            )
        for marker, model in EDM_MARKERS.items():
            if marker in self.tensors:
                raise UserError(
                    f"model.base: {name} is {model} or made from it. It was trained on EDM's noise levels, which are "
                    f"not SDXL's, and cannot be trained here. {detection.SUPPORTED}"
                )
        layout = self._layout(denoiser, pipeline)
        super().__init__(
            name, published.FLUX_KONTEXT if is_kontext and layout is published.FLUX_DEV else layout, pipeline
        )

        self.parts["unet" if "unet" in self.layout.configs else "transformer"] = denoiser
        self.parts |= {part.kind: part for part in found if part.kind == "vae"}
        if pipeline and not _has_published_layout(pipeline):
            self._take_inner_models(denoiser, family_of(pipeline).in_denoisers_file)
        self.place_text_encoders([part for part in found if part.kind in parts.TEXT_KINDS])
        self.replace(vae, text_encoders)
        self.check_whole()
        self._look_for_edit_model(base_config, qwen_image_edit.MARKER in denoiser.weights())

    def _take_inner_models(self, denoiser: parts.ModelPart, prefixes: Mapping[str, str]) -> None:
        for component, prefix in prefixes.items():
            if inner := original_names.under(prefix, denoiser.weights()):
                self.parts[component] = replace(denoiser, weights=inner.copy)

    @property
    def _words(self) -> str:
        """An edit model's tensors do not tell it from the model that it was made from, but its metadata may."""
        stated = " ".join(self.metadata.get(f"modelspec.{key}", "") for key in ("title", "architecture")).lower()
        says_edit = any(word.search(stated) for _, word, _ in EDIT_MODELS.values())
        return f"{self.path.name.lower()} {stated}" if says_edit else self.path.name.lower()

    def _look_for_edit_model(self, base_config: str | None, has_marker: bool) -> None:
        pipeline = self.layout.pipeline
        fix = "Set model.base_config to a pipeline of that, or to null."
        if (has_marker or qwen_image_edit.MARKER in self.tensors) and not self.config("transformer").get("zero_cond_t"):
            raise UserError(f"model.base: {self.name} is Qwen-Image-Edit 2511, but model.base_config is not. {fix}")
        if pipeline not in EDIT_MODELS:
            if self._goes_by_name and any(word.search(pipeline.lower()) for _, word, _ in EDIT_MODELS.values()):
                self.edit_config = base_config
            return
        model, word, repository = EDIT_MODELS[pipeline]
        if word.search(self.metadata.get("modelspec.architecture", "").lower()):
            self.doubts += (Doubt(f"{self.name} says that it is {model}, but model.base_config is not.", fix),)
        elif self._goes_by_name and self.layout is not published.FLUX_SCHNELL:
            self.edit_config = repository

    @cached_property
    def index(self) -> dict[str, Any]:
        """A de-distilled model has the configs of the distilled one that it was made from, and samples as a base."""
        if self._goes_by_name and "transformer" in self.parts and DE_DISTILLED.search(self.path.name.lower()):
            log.info(f"By its name, {self.path.name} is de-distilled. If it is not, set model.base_config.")
            return super().index | {"is_distilled": False}
        return super().index

    @staticmethod
    def _layout(denoiser: parts.ModelPart, pipeline: ModelSource | None) -> published.PublishedLayout:
        if pipeline and not _has_published_layout(pipeline):
            return detection.layout_of_pipeline(pipeline)
        own = detection.layout_of(denoiser.weights(), denoiser.origin)
        if pipeline is None:
            if own is None:
                raise UserError(
                    f"{denoiser.origin} has not the names and layout of a published file of any family. If it is such "
                    "a model in diffusers' names or with other blocks, set model.base_config to its pipeline."
                )
            return own
        given = detection.layout_of_pipeline(pipeline)
        if own and own.pipeline != (published.FLUX_DEV if given is published.FLUX_KONTEXT else given).pipeline:
            raise UserError(
                f"{denoiser.origin} is {own.name}, but model.base_config is {given.name}. "
                f"Set model.base_config to a pipeline of {own.name}, or to null."
            )
        return given

    @property
    def stated_prediction(self) -> str | None:
        """What the file says that it predicts. diffusers' own loader ignores this."""
        if "unet" not in self.parts:
            return None
        stated = "v" if "v_pred" in self.tensors else self.metadata.get("modelspec.prediction_type", "")
        return PREDICTIONS.get(stated)

    @property
    def prediction_is_guessed(self) -> bool:
        return self.pipeline is None and self.layout is published.SD2 and self.stated_prediction is None

    def config(self, component: str) -> dict[str, Any]:
        config = super().config(component)
        if component == "scheduler":
            if self.stated_prediction:
                config["prediction_type"] = self.stated_prediction
            if "ztsnr" in self.tensors:
                config.update(rescale_betas_zero_snr=True, timestep_spacing="trailing")
            if config.get("rescale_betas_zero_snr") and config.get("_class_name") == "PNDMScheduler":
                config["_class_name"] = "DDIMScheduler"  # PNDM has no such schedule.
        is_published_sd2 = self.pipeline is None and self.layout is published.SD2
        if component == "unet" and is_published_sd2 and self.stated_prediction == "epsilon":
            config["sample_size"] = SD2_BASE_CELLS
        if component.startswith("text_encoder") and f"{original_names.SD2_TEXT}ln_final.weight" in self.tensors:
            config["num_hidden_layers"] = min(config["num_hidden_layers"], SD2_TEXT_LAYERS)  # SD 2 skips the last one.
        return config

    def weights(self, component: str) -> dict[str, Lazy]:
        """A transformer's keep their original names, which its family knows."""
        weights = super().weights(component)
        return original_names.unet_from_original(self.config(component), weights) if component == "unet" else weights
