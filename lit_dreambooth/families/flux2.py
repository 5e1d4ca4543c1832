"""FLUX.2 klein and dev: three layers of a language model, and a transformer that attends to their padding too."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.nn.functional import pad, pixel_shuffle

from lit_dreambooth.families.flux import SHARED_NAMES
from lit_dreambooth.families.language_flow import LanguageFlowFamily
from lit_dreambooth.families.objectives import FLOW_TIMESTEPS
from lit_dreambooth.families.original_format import ModelSpec
from lit_dreambooth.families.prompts import Prompt
from lit_dreambooth.families.renamed_format import RenamedFormat
from lit_dreambooth.families.splitting import IMAGE, TEXT, share, whole
from lit_dreambooth.families.tensor_plan import JOINT_ATTENTION, TensorPlan
from lit_dreambooth.families.text import Text
from lit_dreambooth.families.vae import BatchNormVae
from lit_dreambooth.storage.tensorfile import Lazy

CODE = "https://github.com/black-forest-labs/flux2"
KLEIN_SIZES = {3072: "4B", 4096: "9B"}
"""Each klein is known by its width."""
FRAMES_APART = 10
"""The image is the frame 0, and its references are the frames 10, 20 and so on."""
DEV_SYSTEM_MESSAGE = (
    "You are an AI that reasons about image descriptions. You give structured responses focusing on object "
    "relationships, object\nattribution and actions without speculation."
)
ORIGINAL_NAMES = SHARED_NAMES | {
    r"(_stream_modulation\w*)\.linear": r"\1.lin",
    r"linear_in": "0",
    r"linear_out": "2",
    r"to_qkv_mlp_proj": "linear1",
    r"to_out": "linear2",
}


def single_file_width(tensors: Mapping[str, Lazy]) -> int | None:
    modulation = tensors.get("single_stream_modulation.lin.weight")
    return modulation.shape[1] if modulation else None


class Flux2Latents(LanguageFlowFamily):
    """FLUX.2 and FLUX.3 share a VAE, and give a position four axes: the frame, the row, the column and the word."""

    sampling_steps = 50
    timestep_sampling = "uniform"
    most_references = 10
    enlarges_references = False

    def make_vae(self) -> BatchNormVae:
        return BatchNormVae(self, samples=False)

    def image_positions(self, latents: Tensor, frame: int = 0, word: int = 0) -> Tensor:
        return pad(pad(self.places(latents), (1, 0), value=frame), (0, 1), value=word)

    def text_positions(self, states: Tensor) -> Tensor:
        return share(pad(torch.arange(states.shape[1], device=states.device).float()[:, None], (3, 0)), TEXT, dim=0)

    def start_noise(self, shape: tuple[int, ...], generator: torch.Generator) -> Tensor:
        images, channels, height, width = shape
        patches = (images, channels * self.packing, height // self.patch, width // self.patch)
        return pixel_shuffle(torch.randn(patches, generator=generator), self.patch)


class Flux2Klein(Flux2Latents):
    title = "FLUX.2 klein"
    pipelines = ("Flux2KleinPipeline",)
    prompt = Prompt(512, chat={"enable_thinking": False}, pad_multiple=None)
    text_layers = (9, 18, 27)
    guidance_scale = 4.0
    repeated_blocks = ("Flux2TransformerBlock", "Flux2SingleTransformerBlock")
    lora_targets = ("to_q", "to_k", "to_v", "to_out.0", "attn.to_qkv_mlp_proj", "attn.to_out")
    # A layer that holds an MLP's gate beside its input cannot leave its outputs split.
    tensor_plan = replace(JOINT_ATTENTION, gathered=("linear_in", "linear_out"))
    split_attentions: ClassVar = {"*.attn": (TEXT, IMAGE)}
    closing_layers = ("ff.linear_out", "ff_context.linear_out", "attn.to_out")

    def tensor_plan_for(self, block: nn.Module) -> TensorPlan | None:
        if type(block).__name__ == "Flux2SingleTransformerBlock":
            return TensorPlan((), (), gathered=("to_qkv_mlp_proj", "to_out"), head_norms=(), attentions=())
        return self.tensor_plan

    def conditions(self, geometry: Tensor, guidance: float) -> Tensor:
        return torch.full_like(geometry, guidance)

    def predict(
        self, denoiser: nn.Module, noisy: Tensor, timesteps: Tensor, text: Text, conditions: Tensor, *references: Tensor
    ) -> Tensor:
        images = (noisy, *references)
        positions = [self.image_positions(image, frame=FRAMES_APART * number) for number, image in enumerate(images)]
        output = denoiser(
            hidden_states=share(self.to_sequence(*images), IMAGE),
            encoder_hidden_states=share(text["states"], TEXT),
            timestep=timesteps / FLOW_TIMESTEPS,
            img_ids=share(torch.cat(positions), IMAGE, dim=0),
            txt_ids=self.text_positions(text["states"]),
            guidance=conditions[:, 0] if self.guides_itself else None,
            return_dict=False,
        )[0]
        return self.from_sequence(whole(output, IMAGE), noisy)

    @property
    def guides_itself(self) -> bool:
        return bool(self.configs["transformer"].get("guidance_embeds", True))

    def needs_negative(self, guidance_scale: float) -> bool:
        return super().needs_negative(guidance_scale) and not self.is_distilled

    def start_sampling(self, steps: int, cells: int, device: torch.device) -> Any:
        from diffusers.pipelines.flux2.pipeline_flux2 import compute_empirical_mu

        return self.evenly_spaced_sampler(steps, compute_empirical_mu(cells // self.packing, steps), device)

    def make_original_format(self) -> RenamedFormat:
        return RenamedFormat(self, ORIGINAL_NAMES, swapped=("norm_out.linear",))

    @classmethod
    def base_config_for(cls, tensors: Mapping[str, Lazy], file_name: str) -> str | None:
        size = KLEIN_SIZES.get(single_file_width(tensors) or 0)
        if size is None:
            return None
        is_distilled = "klein" in file_name and "base" not in file_name
        return f"black-forest-labs/FLUX.2-klein-{size if is_distilled else f'base-{size}'}"

    @property
    def model_spec(self) -> ModelSpec:
        config = self.configs["transformer"]
        size = KLEIN_SIZES.get(config["num_attention_heads"] * config["attention_head_dim"], "4B").lower()
        return ModelSpec(f"Flux.2-klein-{size}", f"flux_2_klein_{size}", CODE)


class Flux2Dev(Flux2Klein):
    """It reads Mistral, and is told its guidance."""

    title = "FLUX.2 dev"
    pipelines = ("Flux2Pipeline",)
    prompt = Prompt(
        512, chat={"add_generation_prompt": False}, system=DEV_SYSTEM_MESSAGE, pad_multiple=None, removed="[IMG]"
    )
    text_layers = (10, 20, 30)

    @classmethod
    def base_config_for(cls, tensors: Mapping[str, Lazy], file_name: str) -> str | None:
        is_dev = single_file_width(tensors) and "guidance_in.in_layer.weight" in tensors
        return "black-forest-labs/FLUX.2-dev" if is_dev else None

    @property
    def model_spec(self) -> ModelSpec:
        return ModelSpec("Flux.2-dev", "flux_2_dev", CODE)
