"""What diffusers computes for each family, with its pipelines' own methods and nothing of this package's."""

import math
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import diffusers
import pytest
import torch
from diffusers.models.autoencoders.vae import DiagonalGaussianDistribution
from diffusers.models.modeling_outputs import AutoencoderKLOutput
from diffusers.pipelines.flux.pipeline_flux import calculate_shift
from peft import LoraConfig
from PIL import Image
from torch.nn.functional import interpolate

TOKENS = 288
"""The small tokenizer spells the system prompts byte by byte."""
CLASSES = {
    "flux2-klein": "Flux2KleinPipeline",
    "flux2-dev": "Flux2Pipeline",
    "z-image": "ZImagePipeline",
    "qwen-image": "QwenImagePipeline",
    "qwen-image-21": "QwenImage21Pipeline",
    "krea2": "Krea2Pipeline",
    "flux3-klein": "Flux3ModularPipeline",
    "chroma": "ChromaPipeline",
    "anima": "AnimaModularPipeline",
}


def _is_lacking(name):
    needed = CLASSES.get(name.removesuffix("-distilled"))
    return needed is not None and not hasattr(diffusers, needed)


def need(name):
    if _is_lacking(name):
        pytest.skip(f"this diffusers is older than {name}")


def case(name, *values):
    """Gives a test's parameters, which are skipped where diffusers is too old for the family."""
    skip = pytest.mark.skipif(_is_lacking(name), reason=f"this diffusers is older than {name}")
    return pytest.param(name, *values, marks=skip)


FAMILIES = [case(name) for name in CLASSES]
DISTILLED = [case(f"{name}-distilled") for name in ("flux2-klein", "z-image", "krea2", "flux3-klein")]


def keys(tiny_base, name):
    sizes = {"data.resolution": 64, "data.bucket_step": 32} if name == "qwen-image-21" else {}
    usual = {"model.base": tiny_base(name), "model.max_caption_tokens": TOKENS, "data.resolution": 32}
    return {**usual, "data.bucket_step": 8, **sizes}


class Pipeline:
    """Latents have the shape (1, channels, height, width) here."""

    unguided = 1

    def __init__(self, pipeline):
        self.pipeline = pipeline
        self.transformer = pipeline.transformer
        self.vae = pipeline.vae

    def options(self, guidance):
        return {"guidance_scale": guidance, "max_sequence_length": TOKENS}

    def draw(self, prompt, seed, size, steps, guidance):
        self.pipeline.set_progress_bar_config(disable=True)
        asked = {"prompt": prompt, "width": size[0], "height": size[1], "num_inference_steps": steps}
        return self.image(generator=torch.Generator().manual_seed(seed), **asked, **self.options(guidance))

    def image(self, **arguments):
        return self.pipeline(**arguments).images[0]

    def drawn_latents(self, prompt, size):
        """Draws an image with no guidance, and gives the latents that the VAE was handed, normalised again."""
        handed = []
        decode = self.vae.decode
        self.vae.decode = lambda latents, **options: handed.append(latents) or decode(latents, **options)
        self.draw(prompt, 0, size, steps=10, guidance=self.unguided)
        posterior = DiagonalGaussianDistribution(torch.cat([handed[0], handed[0]], dim=1), deterministic=True)
        with patch.object(self.vae, "encode", return_value=AutoencoderKLOutput(posterior)):
            return self.latents(torch.zeros(1, 3, *size), 0)

    def tokens(self, latents):
        return latents[0, 0].numel() // 4

    def noise_level(self, time_draw, latents):
        scheduler = self.pipeline.scheduler
        config = scheduler.config
        if type(self.pipeline).__name__ in CLASSES.values():  # Their scripts take any of a new scheduler's levels.
            return (
                time_draw
                if config.use_dynamic_shifting
                else scheduler.time_shift(math.log(config.shift), 1.0, time_draw)
            )
        ends = (config.base_image_seq_len, config.max_image_seq_len, config.base_shift, config.max_shift)
        mu = calculate_shift(self.tokens(latents), *ends) if config.use_dynamic_shifting else math.log(config.shift)
        return scheduler.time_shift(mu, 1.0, torch.distributions.Normal(0, 1).icdf(time_draw).sigmoid())

    def loss(self, micro_batches):
        """Takes each image alone, so that no caption is padded for another."""
        errors = {False: [], True: []}
        for batch in micro_batches:
            for number, caption in enumerate(batch["captions"]):
                row = {name: value[number : number + 1] for name, value in batch.items() if torch.is_tensor(value)}
                with torch.no_grad():
                    latents = self.latents(row["pixels"].permute(0, 3, 1, 2) / 127.5 - 1, row["latent_draw"])
                sigma = self.noise_level(row["time_draw"], latents)
                predicted = self.velocity((1 - sigma) * latents + sigma * row["noise"], sigma, caption)
                squares = (predicted - (row["noise"] - latents)).square()
                errors[bool(row["is_prior"])].append((squares * row.get("mask", 1)).mean())
        return sum(torch.stack(some).mean() for some in errors.values() if some)

    @torch.no_grad()
    def output(self):
        noisy = torch.randn(1, 4, 8, 12, generator=torch.Generator().manual_seed(0))
        return self.velocity(noisy, torch.tensor([0.5]), "a sks thing")

    def set_weights(self, values):
        """Takes a checkpoint's weights, which may be a LoRA's of rank 2 and alpha 5, and gives their parameters."""
        names = {name: name.removeprefix("transformer.") for name in values}
        layers = {own.split(".lora_")[0] for own in names.values() if ".lora_" in own}
        if layers:
            self.transformer.add_adapter(LoraConfig(r=2, lora_alpha=5, target_modules=sorted(layers)))
        parameters = {name: self.transformer.get_parameter(own) for name, own in names.items()}
        for name, parameter in parameters.items():
            parameter.data.copy_(values[name])
        return parameters


class Flux2(Pipeline):
    def latents(self, images, draw):
        return self.pipeline._unpatchify_latents(self.pipeline._encode_vae_image(images, None))

    def velocity(self, noisy, sigma, caption):
        pipeline = self.pipeline
        states, text_ids = pipeline.encode_prompt(caption, max_sequence_length=TOKENS)
        patches = pipeline._patchify_latents(noisy)
        ids = pipeline._prepare_latent_ids(patches)
        guidance = torch.ones(1) if self.transformer.config.guidance_embeds else None
        packed = self.transformer(pipeline._pack_latents(patches), states, sigma, ids, text_ids, guidance).sample
        return pipeline._unpatchify_latents(pipeline._unpack_latents_with_ids(packed, ids))


class ZImage(Pipeline):
    unguided = 0

    def latents(self, images, draw):
        config = self.vae.config
        return (self.vae.encode(images).latent_dist.mode() - config.shift_factor) * config.scaling_factor

    def velocity(self, noisy, sigma, caption):
        states, _ = self.pipeline.encode_prompt(caption, do_classifier_free_guidance=False, max_sequence_length=TOKENS)
        return -torch.stack(self.transformer(list(noisy[:, :, None]), 1 - sigma, states).sample)[:, :, 0]


class QwenImage(Pipeline):
    def options(self, guidance):
        return {"true_cfg_scale": guidance, "negative_prompt": "", "max_sequence_length": TOKENS}

    def latents(self, images, draw):
        posterior = self.vae.encode(images[:, :, None]).latent_dist
        mean, std = (torch.tensor(self.vae.config[key]).view(-1, 1, 1) for key in ("latents_mean", "latents_std"))
        return (posterior.mean[:, :, 0] + posterior.std[:, :, 0] * draw - mean) / std

    def velocity(self, noisy, sigma, caption):
        states, mask = self.pipeline.encode_prompt(caption, max_sequence_length=TOKENS)
        _, channels, height, width = noisy.shape
        packed = self.pipeline._pack_latents(noisy, 1, channels, height, width)
        output = self.transformer(packed, states, mask, sigma, [[(1, height // 2, width // 2)]]).sample
        return self.pipeline._unpack_latents(output, 4 * height, 4 * width, 4)[:, :, 0]


class Krea2(QwenImage):
    unguided = 0
    options = Pipeline.options

    def velocity(self, noisy, sigma, caption):
        pipeline = self.pipeline
        states, mask = pipeline.encode_prompt(caption, max_sequence_length=TOKENS)
        _, channels, height, width = noisy.shape
        ids = pipeline.prepare_position_ids(states.shape[1], height // 2, width // 2, "cpu")
        output = self.transformer(pipeline._pack_latents(noisy, 1, channels, height, width), states, sigma, ids, mask)
        return pipeline._unpack_latents(output.sample, 4 * height, 4 * width)[:, :, 0]


class QwenImage21(QwenImage):
    def options(self, guidance):
        return {"true_cfg_scale": guidance, "negative_prompt": ""}

    def image(self, **arguments):
        rgba = super().image(**arguments)
        return Image.alpha_composite(Image.new("RGBA", rgba.size, "white"), rgba).convert("RGB")

    def tokens(self, latents):
        return latents[0, 0].numel()

    def latents(self, images, draw):
        return super().latents(torch.cat([images, torch.ones_like(images[:, :1])], dim=1), draw)

    def velocity(self, noisy, sigma, caption):
        states, mask, is_image = self.pipeline.encode_prompt(caption)
        _, channels, height, width = noisy.shape
        packed = self.pipeline._pack_latents(noisy, 1, channels, height, width)
        is_image = torch.cat([is_image, is_image.new_ones(1, height * width // 4)], dim=1)
        output = self.transformer(packed, states, sigma, [[(1, height, width)]], is_image, mask).sample
        return self.pipeline._unpack_latents(output[:, -height * width :], 16 * height, 16 * width, 16)[:, :, 0]


class Flux3(Pipeline):
    def options(self, guidance):
        if getattr(self.pipeline, "guider", None):
            self.pipeline.update_components(guider=diffusers.ClassifierFreeGuidance(guidance))
        return {"max_sequence_length": TOKENS}

    def image(self, **arguments):
        return self.pipeline(**arguments, output="images")[0]

    def latents(self, images, draw):
        from diffusers.modular_pipelines.flux3 import decoders, encoders

        state = diffusers.modular_pipelines.PipelineState({"condition_images": [images]})
        _, state = encoders.Flux3VaeEncoderStep()(self.pipeline, state)
        return decoders.Flux3DecodeStep._unpatchify_latents(state.get("image_cond_latents")[0])

    def velocity(self, noisy, sigma, caption):
        from diffusers.modular_pipelines.flux3 import before_denoise, decoders, encoders

        text = (self.pipeline.text_encoder, self.pipeline.tokenizer, caption)
        states = encoders.Flux3TextEncoderStep._get_qwen3_vl_prompt_embeds(*text, max_sequence_length=TOKENS)
        patches = encoders.Flux3VaeEncoderStep._patchify_latents(noisy)
        image_ids = before_denoise._prepare_image_ids(*patches.shape[2:], 0.5)
        text_ids = before_denoise.Flux3TextRoPEInputsStep._prepare_text_ids(states)
        target = sigma if self.transformer.config.flow_map else None
        packed = patches.flatten(2).transpose(1, 2)
        output = self.transformer(packed, states, sigma, image_ids, text_ids, target_timestep=target).sample
        return decoders.Flux3DecodeStep._unpatchify_latents(output.transpose(1, 2).reshape(patches.shape))


class Chroma(Pipeline):
    def __init__(self, pipeline):
        """The pipeline's mask is one of floats, which masks nothing: diffusers#13619."""
        super().__init__(pipeline)
        self.transformer.distilled_guidance_layer.requires_grad_(False)

        def with_true_mask(_, args, kwargs):
            return args, kwargs | {"attention_mask": kwargs["attention_mask"].bool()}

        self.transformer.register_forward_pre_hook(with_true_mask, with_kwargs=True)

    def latents(self, images, draw):
        posterior, config = self.vae.encode(images).latent_dist, self.vae.config
        return (posterior.mean + posterior.std * draw - config.shift_factor) * config.scaling_factor

    def velocity(self, noisy, sigma, caption):
        pipeline = self.pipeline
        states, text_ids, mask, *_ = pipeline.encode_prompt(caption, max_sequence_length=TOKENS)
        _, channels, height, width = noisy.shape
        packed = pipeline._pack_latents(noisy, 1, channels, height, width)
        ids = pipeline._prepare_latent_image_ids(1, height // 2, width // 2, "cpu", torch.float32)
        mask = pipeline._prepare_attention_mask(1, packed.shape[1], torch.float32, mask)
        output = self.transformer(packed, states, sigma, ids, text_ids, attention_mask=mask).sample
        return pipeline._unpack_latents(output, 4 * height, 4 * width, 4)


class Anima(QwenImage):
    options = Flux3.options
    image = Flux3.image

    def __init__(self, pipeline):
        """Cosmos resizes its padding mask with torchvision."""
        super().__init__(pipeline)
        module = sys.modules[type(self.transformer).__module__]
        if not hasattr(module, "transforms"):
            functional = SimpleNamespace(resize=lambda mask, size, interpolation: interpolate(mask, size))
            module.transforms = SimpleNamespace(functional=functional, InterpolationMode=SimpleNamespace(NEAREST=None))

    def noise_level(self, time_draw, latents):
        unshifted = torch.distributions.Normal(0, 1).icdf(time_draw).sigmoid()
        return self.pipeline.scheduler.time_shift(math.log(self.pipeline.scheduler.config.shift), 1.0, unshifted)

    def velocity(self, noisy, sigma, caption):
        from diffusers.modular_pipelines.anima import before_denoise, encoders

        text, cpu, fp32 = encoders.AnimaTextEncoderStep, "cpu", torch.float32
        read = text._get_qwen_prompt_embeds(self.pipeline, caption, TOKENS, cpu, fp32)
        spelt = text._get_t5_prompt_ids(self.pipeline, caption, TOKENS, cpu)
        adapt = before_denoise.AnimaTextConditioningStep._condition_prompt_embeds
        states = adapt(self.pipeline, *read, *spelt, cpu, fp32, fp32)
        return self.transformer(noisy[:, :, None], sigma, states, padding_mask=torch.zeros(1, 1, 8, 8)).sample[:, :, 0]


def load(folder):
    if (Path(folder) / "modular_model_index.json").exists():
        whole = diffusers.ModularPipeline.from_pretrained(str(folder))
        blocks = whole.blocks
        blocks.sub_blocks.pop("prompt_upsampler", None)  # It would rewrite the prompt with another model.
        pipeline = type(whole)(blocks, str(folder))
        pipeline.load_components()
        return (Anima if "Anima" in type(pipeline).__name__ else Flux3)(pipeline)
    pipeline = diffusers.DiffusionPipeline.from_pretrained(folder)
    name = type(pipeline).__name__.removesuffix("Pipeline").removesuffix("Klein")
    return {kind.__name__: kind for kind in (Flux2, ZImage, QwenImage, QwenImage21, Krea2, Chroma)}[name](pipeline)


def largest_difference(first, second):
    return max(abs(a - b) for a, b in zip(first.tobytes(), second.tobytes(), strict=True))
