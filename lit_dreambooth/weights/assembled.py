"""A base whose models come from several places: a pipeline, a single file, `model.vae` and `model.text_encoders`."""

import logging
from collections.abc import Sequence
from copy import deepcopy
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from lit_dreambooth.errors import UserError
from lit_dreambooth.families.vae import USUAL_SCALE
from lit_dreambooth.storage.tensorfile import Lazy
from lit_dreambooth.weights import detection, parts
from lit_dreambooth.weights.doubts import Doubt
from lit_dreambooth.weights.original_names import count_blocks
from lit_dreambooth.weights.parts import ModelPart
from lit_dreambooth.weights.published import Config, PublishedLayout
from lit_dreambooth.weights.source import Lacking, ModelSource

log = logging.getLogger(__name__)

OPTIONAL = "text_encoder_3"
"""SD 3 also runs with zeros in place of its T5."""
ENCODER_NAMES = {768: "CLIP-L", 1024: "OpenCLIP-H", 1280: "OpenCLIP-G"}
KIND_NAMES = {"clip": "CLIP", "t5": "T5", "language model": "language model"}
OPEN_CLIP_H_LAYERS = 24
SD2_TEXT_LAYERS = 23
WIDTH_KEYS = ("block_out_channels", "hidden_size")


def _clip_size(part: ModelPart) -> tuple[int | None, int | None]:
    """A CLIP's width and depth."""
    if part.config is not None:
        return part.config.get("hidden_size"), part.config.get("num_hidden_layers")
    weights = part.weights()
    width = weights["text_model.embeddings.token_embedding.weight"].shape[1]
    return width, count_blocks("text_model.encoder.layers.", weights)


class Assembled(ModelSource):
    """A model's weights come from its part, or else from the pipeline.

    Its config is the part's own, or else the pipeline's, or else the published one with the sizes of its weights.
    """

    def __init__(self, name: str, layout: PublishedLayout, pipeline: ModelSource | None) -> None:
        self.name = name
        self.key = "model.base"
        self.folder = None
        self.layout = layout
        self.pipeline = pipeline
        self.parts: dict[str, ModelPart] = {}
        self._configs: dict[str, Config] = {}

    # ---- Putting it together ----

    @property
    def _text_encoders(self) -> list[str]:
        return [component for component in self.layout.configs if component.startswith("text_encoder")]

    def _in_pipeline(self, component: str) -> bool:
        return self.pipeline is not None and self.pipeline.has(component)

    def _expected(self, component: str) -> Config:
        if self.pipeline and self._in_pipeline(component):
            return self.pipeline.config(component)
        return self.layout.configs[component]

    def _kind(self, component: str) -> str | None:
        return parts.kind_of(self.layout.configs[component])

    def _likeness(self, part: ModelPart, component: str) -> tuple[bool, bool]:
        if part.kind != "clip":
            return True, True
        width, depth = _clip_size(part)
        expected = self._expected(component)
        return width == expected.get("hidden_size"), depth == expected.get("num_hidden_layers")

    def place_text_encoders(self, encoders: Sequence[ModelPart]) -> None:
        """Each takes the place whose width and depth it has. Encoders that are alike go in the order given."""
        free = self._text_encoders
        for part in encoders:
            places = [component for component in free if self._kind(component) == part.kind]
            if not places:
                wanted = ", ".join(map(self._describe, self._text_encoders))
                raise UserError(
                    f"{part.origin} holds a {KIND_NAMES[part.kind]} for which {self.layout.name} has no place left. "
                    f"Give each of these at most once: {wanted}."
                )
            place = max(places, key=lambda component: self._likeness(part, component))
            free.remove(place)
            self.parts[place] = part

    def replace(self, vae: str | None, text_encoders: Sequence[str] | None) -> None:
        """Takes the models that `model.vae` and `model.text_encoders` name."""
        if vae:
            self.parts["vae"] = self._only(("vae",), "VAE", vae, "model.vae")[0]
            self._compare_latents(self.parts["vae"])
        reads_language_model = "language model" in map(self._kind, self._text_encoders)
        wanted = "language model" if reads_language_model else "CLIP or T5"
        found = [self._only(parts.TEXT_KINDS, wanted, name, "model.text_encoders") for name in text_encoders or ()]
        self.place_text_encoders([part for some in found for part in some])

    @staticmethod
    def _only(kinds: tuple[str, ...], description: str, location: str, key: str) -> list[ModelPart]:
        found = [part for part in parts.at(location, key) if part.kind in kinds]
        if not found:
            raise UserError(f"{key}: {location} holds no {description}. Give a file, folder or hub name that does.")
        return found

    def _compare_latents(self, vae: ModelPart) -> None:
        if vae.config is None:
            return
        expected = self._expected("vae")
        own_class, usual_class = (config.get("_class_name") for config in (vae.config, expected))
        if usual_class and own_class != usual_class:
            raise UserError(f"{vae.origin} is an {own_class}, but {self.layout.name} has an {usual_class}. Give one.")
        own, usual = (config.get("scaling_factor", USUAL_SCALE) for config in (vae.config, expected))
        if own != usual:
            cause = f"{vae.origin} scales its latents by {own}, but {self.layout.name} reads them scaled by {usual}."
            fix = "Set model.vae to a VAE of that family. If it is one, give its .safetensors file, and not its config."
            self.doubts += (Doubt(cause, fix),)

    def _describe(self, component: str) -> str:
        if self._kind(component) == "language model":
            return "a language model"
        return ENCODER_NAMES.get(self.layout.configs[component].get("hidden_size", 0), "T5-XXL")

    def check_whole(self) -> None:
        lacking = [name for name in (*self._text_encoders, "vae") if not self.has(name) and name != OPTIONAL]
        fixes = ["model.vae to its VAE"] if "vae" in lacking else []
        if encoders := [self._describe(name) for name in lacking if name != "vae"]:
            fixes.append(f"model.text_encoders to a list with its {' and '.join(encoders)}")
        if fixes:
            raise UserError(
                f"model.base: {self.name} holds only part of the {self.layout.name} pipeline. "
                f"Set {', and '.join(fixes)}. Or set model.base_config to a pipeline, by hub name or folder, to take "
                "them from."
            )
        if self.pipeline is None and OPTIONAL in self.layout.configs and not self.has(OPTIONAL):
            log.warning(f"{self.name} holds no T5, so training goes without. To use it, add it to model.text_encoders.")

    # ---- A source's questions ----

    @cached_property
    def index(self) -> dict[str, Any]:
        index = dict(self.pipeline.index) if self.pipeline else self._published_index()
        for component in self.parts:
            if self._in_pipeline(component):
                continue
            config = self.layout.configs[component]
            if component not in self._text_encoders:
                index[component] = ["diffusers", config["_class_name"]]
                continue
            index[component] = ["transformers", config["architectures"][0]]
            tokenizer = component.replace("text_encoder", "tokenizer")
            if not self._in_pipeline(tokenizer):
                index[tokenizer] = ["transformers", self.layout.tokenizers[tokenizer].class_name]
        return index

    def _published_index(self) -> dict[str, Any]:
        index: dict[str, Any] = {name: [None, None] for name in (*self.layout.configs, *self.layout.tokenizers)}
        index["_class_name"] = self.layout.pipeline
        index["scheduler"] = ["diffusers", self.layout.configs["scheduler"]["_class_name"]]
        if self.layout.pipeline == "StableDiffusionPipeline":
            index |= {"safety_checker": [None, None], "feature_extractor": [None, None]}
            index["requires_safety_checker"] = False
        return index

    def config(self, component: str) -> dict[str, Any]:
        if component not in self._configs:
            self._configs[component] = self._config(component)
        return deepcopy(self._configs[component])

    def _config(self, component: str) -> Config:
        part = self.parts.get(component)
        if part is None or (part.config is None and self._in_pipeline(component)):
            return self._expected(component)
        config = part.config or self._fitted(component, part)
        if component in self._text_encoders and self._kind(component) == "clip":
            # A whole OpenCLIP-H has one layer more than SD 2 runs.
            depth = self._expected(component).get("num_hidden_layers")
            if (config.get("num_hidden_layers"), depth) == (OPEN_CLIP_H_LAYERS, SD2_TEXT_LAYERS):
                config = config | {"num_hidden_layers": depth}
        return config

    def _fitted(self, component: str, part: ModelPart) -> Config:
        usual = self.layout.configs[component]
        config = detection.fitted(usual, part.weights(), part.origin)
        if any(config.get(key) != usual.get(key) for key in WIDTH_KEYS):
            log.warning(
                f"{part.origin}: its {component} has another width than {self.layout.name}'s, and weights do not "
                "tell their number of heads or norm groups. Unless those follow the published model's rule, set "
                "model.base_config."
            )
        return config

    def find(self, relative: str) -> Path | None:
        return self.pipeline.find(relative) if self.pipeline else None

    def lacks(self, what: str, fix: str = "Download or copy it again.") -> UserError:
        return Lacking(f"{self.key}: {self.name} lacks {what}. {fix}")

    def tokenizer_files(self, component: str) -> list[Path]:
        if self.pipeline and self._in_pipeline(component):
            return self.pipeline.tokenizer_files(component)
        tokenizer = self.layout.tokenizers[component]
        try:
            return ModelSource(tokenizer.repository, "The cause").tokenizer_files(tokenizer.subfolder)
        except UserError as error:
            raise type(error)(
                f"model.base: {self.name} holds no tokenizer, and the published one could not be fetched. To train "
                f"without the hub, set model.base_config to a folder of a {self.layout.name} pipeline. It needs no "
                f"weights.\n{error}"
            ) from error

    def _rest(self, component: str) -> ModelSource:
        if self.pipeline is None:
            raise self.lacks(component, "Set model.base_config to a pipeline that has it.")
        return self.pipeline

    def weight_files(self, component: str) -> list[Path]:
        return self._rest(component).weight_files(component)

    def is_local(self, component: str) -> bool:
        return self.parts[component].is_local if component in self.parts else self._rest(component).is_local(component)

    def is_replaced(self, component: str) -> bool:
        return component in self.parts

    def origin(self, component: str) -> str:
        return self.parts[component].origin if component in self.parts else self._rest(component).origin(component)

    def weights(self, component: str) -> dict[str, Lazy]:
        if component not in self.parts:
            return self._rest(component).weights(component)
        weights = self.parts[component].weights()
        is_sd3s_clip_l = component == "text_encoder" and OPTIONAL in self.layout.configs
        if is_sd3s_clip_l and "text_projection.weight" not in weights:
            # SD 3 reads CLIP-L's pooled output unprojected. Its files have no projection, and diffusers' is this.
            weights["text_projection.weight"] = Lazy.of(torch.eye(self.config(component)["hidden_size"], device="cpu"))
        return weights

    def _weight_digests(self, component: str) -> list[str]:
        if component not in self.parts:
            return super()._weight_digests(component)
        return [component, *self.parts[component].digests()]
