"""FLUX.2 klein: Qwen3 reads the caption, and the VAE's buffers hold the latents' statistics."""

import torch
from diffusers.pipelines.flux2.pipeline_flux2_klein import compute_empirical_mu
from torch.nn.functional import pad, pixel_shuffle, pixel_unshuffle

from lit_dreambooth.families.flow import FlowFamily
from lit_dreambooth.families.language_model import LanguageModelEncoding
from lit_dreambooth.families.objectives import FLOW_TIMESTEPS
from lit_dreambooth.families.vae import BatchNormVae

TEXT_LAYERS = (9, 18, 27)


class Klein(FlowFamily):
    title = "FLUX.2 klein"
    pipelines = ("Flux2KleinPipeline",)
    repeated_blocks = ("Flux2TransformerBlock", "Flux2SingleTransformerBlock")
    lora_targets = (*FlowFamily.lora_targets, "attn.to_qkv_mlp_proj")
    guidance_scale = 4.0
    packing = 4

    @property
    def resolution(self):
        return self.configs["vae"]["sample_size"]

    def make_text(self):
        return LanguageModelEncoding(self, default_length=512, chat={"enable_thinking": False})

    def embed(self, encoders, tokens):
        states = self.text.hidden_states(encoders, tokens)
        return {"states": torch.cat([states[layer] for layer in TEXT_LAYERS], dim=-1)}

    def embedding_shapes(self, tokens):
        return {"states": (tokens, self.text_width)}

    def make_vae(self):
        return BatchNormVae(self, samples=False)

    def predict(self, denoiser, noisy, timesteps, text, conditions):
        patches = pixel_unshuffle(noisy, self.patch)
        rows, columns = (torch.arange(side, device=noisy.device) for side in patches.shape[2:])
        words = torch.arange(text["states"].shape[1], device=noisy.device)
        # A position has four axes: the frame, the row, the column and the word.
        output = denoiser(
            hidden_states=patches.flatten(2).transpose(1, 2),
            encoder_hidden_states=text["states"],
            timestep=timesteps / FLOW_TIMESTEPS,
            img_ids=pad(torch.cartesian_prod(rows, columns), (1, 1)),
            txt_ids=pad(words[:, None], (3, 0)),
        ).sample
        return pixel_shuffle(output.transpose(1, 2).reshape(patches.shape), self.patch)

    # With these two, a seed gives the image that it gives in diffusers' pipeline.

    def start_sampling(self, steps, cells, device):
        return self.evenly_spaced_sampler(steps, compute_empirical_mu(cells // self.packing, steps), device)

    def start_noise(self, shape, generator):
        images, channels, height, width = shape
        patches = (images, channels * self.packing, height // self.patch, width // self.patch)
        return pixel_shuffle(torch.randn(patches, generator=generator), self.patch)
