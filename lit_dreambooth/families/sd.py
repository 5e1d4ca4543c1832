"""Stable Diffusion 1.x and 2.x."""

from collections.abc import Mapping
from typing import Any

from packaging.version import Version
from torch import Tensor, nn

from lit_dreambooth.errors import UserError
from lit_dreambooth.families.contract import USUAL_CELLS, Family
from lit_dreambooth.families.original_format import STABILITY, ModelSpec
from lit_dreambooth.families.text import Text
from lit_dreambooth.families.tokens import join_windows
from lit_dreambooth.weights import original_names


class StableDiffusion(Family):
    title = "SD 1.x and 2.x"
    pipelines = ("StableDiffusionPipeline", "StableDiffusionImg2ImgPipeline")
    kohya_uses_original_names = False
    full_learning_rate = 2e-6
    guidance_scale = 7.5
    class_image_steps = 30

    @property
    def name(self) -> str:
        return "SD 2.x" if self.configs["unet"].get("use_linear_projection") else "SD 1.x"

    @property
    def model_spec(self) -> ModelSpec:
        predicts_v = self.prediction_type == "v_prediction"
        if self.name == "SD 1.x":
            return ModelSpec("stable-diffusion-v1", "sd_v1_v" if predicts_v else "sd_v1", STABILITY)
        if predicts_v:
            return ModelSpec("stable-diffusion-v2-768-v", "sd_v2_v", STABILITY, is_sd2=True)
        return ModelSpec("stable-diffusion-v2-512", "sd_v2", STABILITY, is_sd2=True)

    @property
    def original_prefixes(self) -> dict[str, str]:
        text = original_names.SD2_TEXT if self.name == "SD 2.x" else original_names.SD1_TEXT
        return {"unet": original_names.UNET, "vae": original_names.VAE, "text_encoder": text}

    def repair_configs(self) -> None:
        """Mends them as diffusers' StableDiffusionPipeline does."""
        self.scheduler_config["steps_offset"] = 1
        self.scheduler_config["clip_sample"] = False
        unet = self.configs["unet"]
        written_by = Version(unet.get("_diffusers_version", "1")).release
        size = unet.get("sample_size")
        if written_by < (0, 9) and isinstance(size, int) and size < USUAL_CELLS:
            unet["sample_size"] = USUAL_CELLS

    def text_widths(self) -> list[tuple[int | None, int | None]]:
        return [(self.configs["text_encoder"].get("hidden_size"), self.configs["unet"].get("cross_attention_dim"))]

    def embed(self, encoders: Mapping[str, nn.Module], tokens: Text) -> Text:
        ids = tokens["text_encoder"]
        encoder: Any = encoders["text_encoder"]
        output = encoder(ids.flatten(0, 1), output_hidden_states=bool(self.skipped_layers))
        states = output.last_hidden_state
        if self.skipped_layers:
            states = encoder.final_layer_norm(output.hidden_states[-1 - self.skipped_layers])
        return {"states": join_windows(states, len(ids))}

    def skip_layers(self, count: int) -> None:
        layers = self.configs["text_encoder"]["num_hidden_layers"]
        if count >= layers:
            raise UserError(f"model.clip_skip is {count + 1}, but the text encoder has {layers} layers. Lower it.")
        self.skipped_layers = count

    def unused(self, component: str) -> tuple[str, ...]:
        if component != "text_encoder":
            return ()
        layers = self.configs[component]["num_hidden_layers"]
        return tuple(f"encoder.layers.{number}." for number in range(layers - self.skipped_layers, layers))

    def embedding_shapes(self, tokens: int) -> dict[str, tuple[int, ...]]:
        return {"states": (tokens, self.configs["text_encoder"]["hidden_size"])}

    def predict(self, denoiser: nn.Module, noisy: Tensor, timesteps: Tensor, text: Text, conditions: Tensor) -> Tensor:
        return denoiser(noisy, timesteps, text["states"], return_dict=False)[0]
