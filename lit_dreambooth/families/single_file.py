"""A base model in one .safetensors file with the original (LDM) names."""

import logging
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from lit_dreambooth import shipped
from lit_dreambooth.errors import UserError
from lit_dreambooth.families import original_names
from lit_dreambooth.families.source import KINDS, Source, file_digest, read_weights
from lit_dreambooth.tensorfile import Lazy

log = logging.getLogger(__name__)


class SingleFile(Source):
    """The file holds only weights. Configs and tokenizers come from a pipeline of the same architecture."""

    def __init__(self, name: str, base_config: str | None) -> None:
        self.path = Path(shipped.resolve(name))
        if self.path.suffix.lower() == ".ckpt":
            raise UserError(f"model.base: {name} is a pickle, which can run code. Use the model's .safetensors file.")
        if not self.path.is_file():
            raise UserError(f"model.base: the file {name} does not exist. Give {KINDS}.")
        self.tensors, self.metadata = read_weights(self.path)
        if any("double_blocks." in key or "joint_blocks." in key for key in self.tensors):
            raise UserError(
                f"model.base: {name} is an SD 3 or FLUX file. Give that model's diffusers folder or hub name."
            )
        if not any(key.startswith(original_names.UNET) for key in self.tensors):
            raise UserError(
                f"model.base: {name} is no pipeline: it holds no UNet. Give {KINDS} of a whole model. "
                "To go on from a LoRA, set model.lora_init."
            )
        super().__init__(base_config or self._usual_configs(), "model.base_config")
        self._guessed = base_config is None

    def _usual_configs(self) -> str:
        from diffusers.loaders.single_file_utils import fetch_diffusers_config

        shapes = {name: torch.empty(lazy.shape, device="meta") for name, lazy in self.tensors.items()}
        return str(fetch_diffusers_config(shapes)["pretrained_model_name_or_path"])

    @cached_property
    def _markers(self) -> dict[str, Any]:
        """What the file says of its training. diffusers' own loader ignores this."""
        stated = "v" if "v_pred" in self.tensors else self.metadata.get("modelspec.prediction_type")
        markers: dict[str, Any] = {}
        if stated in ("v", "epsilon"):
            markers["prediction_type"] = "v_prediction" if stated == "v" else "epsilon"
        elif self._guessed and any(key.startswith(original_names.SD2_TEXT) for key in self.tensors):
            log.warning(
                f"{self.path.name} is an SD 2 model that does not say what it predicts. Taking it for the 768 px "
                "v-prediction kind; for the 512 px kind set model.prediction_type: epsilon and data.resolution: 512."
            )
        if "ztsnr" in self.tensors:
            markers.update(rescale_betas_zero_snr=True, timestep_spacing="trailing")
        return markers

    def config(self, component: str) -> dict[str, Any]:
        config = super().config(component)
        if component == "scheduler":
            config |= self._markers
            if config.get("rescale_betas_zero_snr") and config.get("_class_name") == "PNDMScheduler":
                config["_class_name"] = "DDIMScheduler"  # PNDM has no such schedule.
        if component.startswith("text_encoder") and f"{original_names.SD2_TEXT}ln_final.weight" in self.tensors:
            config["num_hidden_layers"] = min(config["num_hidden_layers"], 23)  # SD 2 skips OpenCLIP's last layer.
        return config

    def check_weights(self, components: tuple[str, ...]) -> None:
        for component in components:
            self.weights(component)

    def weights(self, component: str) -> dict[str, Lazy]:
        weights = original_names.from_original(component, self.config(component), self.tensors)
        if not weights:
            raise UserError(f"model.base: {self.path} holds no {component}. Use a file with the whole pipeline.")
        return weights

    def _weight_digests(self, component: str) -> list[str]:
        return [component, file_digest(self.path)]
