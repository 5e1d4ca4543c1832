"""Ovis-Image: Qwen3 reads the caption, and a transformer like FLUX's reads that with zeros for its padding."""

import torch
from torch.nn.functional import pad

from lit_dreambooth.families.language_flow import LanguageFlowFamily
from lit_dreambooth.families.language_model import WORDS
from lit_dreambooth.families.objectives import FLOW_TIMESTEPS
from lit_dreambooth.families.prompts import Prompt

REQUEST = (
    "Describe the image by detailing the color, quantity, text, shape, size, texture, spatial relationships of the "
    "objects and background: {}"
)


class Ovis(LanguageFlowFamily):
    title = "Ovis-Image"
    pipelines = ("OvisImagePipeline",)
    repeated_blocks = ("OvisImageTransformerBlock", "OvisImageSingleTransformerBlock")
    guidance_scale = 5.0
    prompt = Prompt(256, REQUEST, chat={"enable_thinking": False}, dropped=28, pad_multiple=None)
    text_layers = (-1,)

    def embed(self, encoders, tokens):
        return {"states": super().embed(encoders, tokens)["states"] * tokens[WORDS][..., None]}

    def predict(self, denoiser, noisy, timesteps, text, conditions):
        words = torch.arange(text["states"].shape[1], device=noisy.device)
        # A position has three axes, of which the first is 0. The text lies on the diagonal of the other two.
        output = denoiser(
            hidden_states=self.to_sequence(noisy),
            encoder_hidden_states=text["states"],
            timestep=timesteps / FLOW_TIMESTEPS,
            img_ids=pad(self.places(noisy), (1, 0)),
            txt_ids=pad(words[:, None].expand(-1, 2), (1, 0)).float(),
        ).sample
        return self.from_sequence(output, noisy)
