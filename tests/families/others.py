"""Families that use the parts of the contract that `Klein` does without."""

import math

from torch.nn.functional import pixel_shuffle, pixel_unshuffle

from lit_dreambooth.families.flow import FlowFamily, joint_attention
from lit_dreambooth.families.language_model import MASK, LanguageModelEncoding
from lit_dreambooth.families.objectives import FLOW_TIMESTEPS
from lit_dreambooth.families.vae import VideoVae
from tests.families.klein import Klein

TEMPLATE = (
    "<|im_start|>system\nDescribe the image by detailing the color, shape, size, texture, quantity, text, spatial "
    "relationships of the objects and background:<|im_end|>\n<|im_start|>user\n{}<|im_end|>\n<|im_start|>assistant\n"
)
DROPPED_TOKENS = 34


class KleinWithOriginalNames(Klein):
    """It also reads and writes single files and kohya's LoRAs."""

    def original_layers(self):
        config = self.configs["transformer"]
        layers = {"img_in": ["x_embedder"], "txt_in": ["context_embedder"]}
        layers["time_in.in_layer"] = ["time_guidance_embed.timestep_embedder.linear_1"]
        layers["time_in.out_layer"] = ["time_guidance_embed.timestep_embedder.linear_2"]
        for name in ("double_stream_modulation_img", "double_stream_modulation_txt", "single_stream_modulation"):
            layers[f"{name}.lin"] = [f"{name}.linear"]
        parts = {
            "attn.qkv": "qkv",
            "attn.proj": "out",
            "attn.norm.query_norm": "norm_q",
            "attn.norm.key_norm": "norm_k",
        }
        for n in range(config["num_layers"]):
            for side, stream, mlp in (("image", "img", "ff"), ("text", "txt", "ff_context")):
                ours = joint_attention(f"transformer_blocks.{n}.", side)
                layers |= {f"double_blocks.{n}.{stream}_{theirs}": ours[part] for theirs, part in parts.items()}
                layers[f"double_blocks.{n}.{stream}_mlp.0"] = [f"transformer_blocks.{n}.{mlp}.linear_in"]
                layers[f"double_blocks.{n}.{stream}_mlp.2"] = [f"transformer_blocks.{n}.{mlp}.linear_out"]
        single = {"linear1": "to_qkv_mlp_proj", "linear2": "to_out"}
        single |= {"norm.query_norm": "norm_q", "norm.key_norm": "norm_k"}
        for n in range(config["num_single_layers"]):
            for theirs, ours in single.items():
                layers[f"single_blocks.{n}.{theirs}"] = [f"single_transformer_blocks.{n}.attn.{ours}"]
        return layers


class QwenImage(FlowFamily):
    """Its transformer reads a mask, its VAE is a video model's, and its guidance keeps the prediction's norm."""

    title = "Qwen-Image"
    pipelines = ("QwenImagePipeline",)
    repeated_blocks = ("QwenImageTransformerBlock",)
    guidance_scale = 4.0
    packing = 4

    def make_text(self):
        return LanguageModelEncoding(self, default_length=512, template=TEMPLATE)

    def embed(self, encoders, tokens):
        states = self.text.hidden_states(encoders, tokens)[-1]
        return {"states": states[:, DROPPED_TOKENS:], "mask": tokens[MASK][:, DROPPED_TOKENS:]}

    def embedding_shapes(self, tokens):
        return {"states": (tokens - DROPPED_TOKENS, self.text_width), "mask": (tokens - DROPPED_TOKENS,)}

    def make_vae(self):
        return VideoVae(self)

    def predict(self, denoiser, noisy, timesteps, text, conditions):
        patches = pixel_unshuffle(noisy, self.patch)
        output = denoiser(
            hidden_states=patches.flatten(2).transpose(1, 2),
            encoder_hidden_states=text["states"],
            encoder_hidden_states_mask=text["mask"].bool(),
            timestep=timesteps / FLOW_TIMESTEPS,
            img_shapes=[[(1, *patches.shape[2:])]] * len(noisy),
        ).sample
        return pixel_shuffle(output.transpose(1, 2).reshape(patches.shape), self.patch)

    def unused(self, component):
        last = self.configs["transformer"]["num_layers"] - 1
        return f"transformer_blocks.{last}.attn.to_add_out.", f"transformer_blocks.{last}.txt_mlp."

    def start_sampling(self, steps, cells, device):
        return self.evenly_spaced_sampler(steps, math.log(self.shift(cells)), device)

    def guide(self, negative, positive, scale):
        guided = pixel_unshuffle(super().guide(negative, positive, scale), self.patch)
        wanted_norm = pixel_unshuffle(positive, self.patch).norm(dim=1, keepdim=True)
        return pixel_shuffle(guided * wanted_norm / guided.norm(dim=1, keepdim=True), self.patch)
