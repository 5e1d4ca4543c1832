"""What diffusers computes for each edit model. Its pipelines prepare the references, the text and the positions."""

import importlib
from contextlib import ExitStack, suppress
from unittest.mock import patch

import diffusers
import torch
import transformers
from PIL import Image

from tests.language_flows import pipelines
from tests.language_flows.pipelines import TOKENS

MOST_REFERENCES = {
    "flux2-klein": 2,
    "flux2-dev": 2,
    "flux-kontext": 1,
    "qwen-image-edit": 1,
    "qwen-image-edit-2509": 2,
    "qwen-image-edit-2511": 2,
    "qwen-image-21": 2,
    "flux3-klein": 2,
}
"""The tests give each model so many."""
FAMILIES = [pipelines.case(name) for name in MOST_REFERENCES]


class Called(Exception):
    pass


class Editing(pipelines.Pipeline):
    """`pack` and `unpack` go between latents and the transformer's tokens."""

    def drawing(self, references):
        """Gives the patches with which the pipeline takes references at the size that they have."""
        return []

    def edit(self, prompt, references, seed, size, steps, guidance):
        self.pipeline.set_progress_bar_config(disable=True)
        asked = {"prompt": prompt, "width": size[0], "height": size[1], "num_inference_steps": steps}
        asked["image"] = references[0] if len(references) == 1 else references
        with ExitStack() as stack:
            for one in self.drawing(references):
                stack.enter_context(one)
            return self.image(
                generator=torch.Generator().manual_seed(seed), **asked, **self.edit_options(guidance, size)
            )

    def edit_options(self, guidance, size):
        return self.options(guidance)

    def with_target(self, states, tokens):
        return torch.cat([tokens, states[:, tokens.shape[1] :]], dim=1)

    def of_target(self, output, count):
        return output[:, :count]

    def edit_velocity(self, noisy, sigma, caption, references):
        """Takes what the pipeline hands its transformer in a first step, and puts that latent and time in."""
        handed = {}

        def take(_, args, kwargs):
            handed.update(kwargs)
            raise Called

        height, width = references[0].height, references[0].width
        with self.transformer.register_forward_pre_hook(take, with_kwargs=True), suppress(Called):
            self.edit(caption, references, 0, (width, height), 2, 1.0)
        tokens = self.pack(noisy)
        handed |= {"hidden_states": self.with_target(handed["hidden_states"], tokens), "timestep": sigma}
        handed = {name: value for name, value in handed.items() if not name.startswith("kv_cache")}
        return self.unpack(self.of_target(self.transformer(**handed)[0], tokens.shape[1]), noisy)

    def pack(self, latents):
        return self.pipeline._pack_latents(latents, *latents.shape)

    def unpack(self, tokens, like):
        order = self.pack(torch.arange(like.numel()).view(like.shape)).flatten().argsort()
        return tokens.flatten()[order].view(like.shape)

    def loss(self, micro_batches):
        errors = []
        for batch in micro_batches:
            for number, caption in enumerate(batch["captions"]):
                row = {name: value[number : number + 1] for name, value in batch.items() if torch.is_tensor(value)}
                references = [Image.fromarray(pixels[number].numpy()) for pixels in batch["reference_pixels"].values()]
                with torch.no_grad():
                    latents = self.latents(row["pixels"].permute(0, 3, 1, 2) / 127.5 - 1, row["latent_draw"])
                sigma = self.noise_level(row["time_draw"], latents)
                predicted = self.edit_velocity((1 - sigma) * latents + sigma * row["noise"], sigma, caption, references)
                errors.append(((predicted - (row["noise"] - latents)).square() * row.get("mask", 1)).mean())
        return torch.stack(errors).mean()


class Flux2(Editing, pipelines.Flux2):
    def pack(self, latents):
        return self.pipeline._pack_latents(self.pipeline._patchify_latents(latents))


class Flux3(Editing, pipelines.Flux3):
    def pack(self, latents):
        return torch.nn.functional.pixel_unshuffle(latents, 2).flatten(2).transpose(1, 2)


class Kontext(Editing):
    def edit_options(self, guidance, size):
        return {**self.options(guidance), "max_area": size[0] * size[1], "_auto_resize": False}

    def noise_level(self, time_draw, latents):
        return time_draw

    def latents(self, images, draw):
        posterior, config = self.vae.encode(images).latent_dist, self.vae.config
        return (posterior.mean + posterior.std * draw - config.shift_factor) * config.scaling_factor


class Qwen(Editing):
    def __init__(self, pipeline):
        """Qwen's own processor runs without its video part, which needs torchvision."""
        super().__init__(pipeline)
        kind, saved = transformers.Qwen2VLProcessor, pipeline.processor
        with patch.object(kind, "check_argument_for_proper_class"):
            pipeline.processor = kind(saved.image_processor, saved.tokenizer, chat_template=saved.chat_template)

        def with_picture_positions(_, args, kwargs):
            """Qwen-Image-Edit's pipelines lose these under transformers 5: diffusers#14194."""
            is_picture = kwargs["input_ids"] == pipeline.processor.image_token_id
            return args, {"mm_token_type_ids": is_picture.int(), **kwargs}

        pipeline.text_encoder.register_forward_pre_hook(with_picture_positions, with_kwargs=True)

    def noise_level(self, time_draw, latents):
        return time_draw

    def drawing(self, references):
        module = importlib.import_module(type(self.pipeline).__module__)
        calculate = module.calculate_dimensions
        sizes = {image.width / image.height: image.size for image in references}

        def dimensions(area, ratio):
            usual = calculate(area, ratio)
            return (*sizes[ratio], *usual[2:]) if area == 1024**2 else usual

        return [patch.object(module, "calculate_dimensions", dimensions)]


class QwenEdit(Qwen, pipelines.QwenImage):
    pass


class Qwen21(Qwen, pipelines.QwenImage21):
    def with_target(self, states, tokens):
        return torch.cat([states[:, : -tokens.shape[1]], tokens], dim=1)

    def of_target(self, output, count):
        return output[:, -count:]


def load(name, folder):
    if name.startswith("flux3"):
        return Flux3(pipelines.load(folder).pipeline)
    kinds = {"flux2": Flux2, "flux-": Kontext, "qwen-image-edit": QwenEdit, "qwen-image-21": Qwen21}
    kind = next(kind for start, kind in kinds.items() if name.startswith(start))
    return kind(diffusers.DiffusionPipeline.from_pretrained(folder))


def tokens_of(name):
    """Qwen's pipelines cut no instruction."""
    return None if name.startswith("qwen") else TOKENS


def keys(tiny_base, pairs, name):
    """FLUX's pipelines take no side under 64 px."""
    return {
        "model.base": tiny_base(name),
        "model.max_caption_tokens": tokens_of(name),
        "data.instance_data": pairs / "after",
        "data.reference_data": [str(pairs / folder) for folder in ("before", "other")[: MOST_REFERENCES[name]]],
        "data.resolution": 96,
        "data.bucket_step": 32,
        "data.min_bucket_size": 64,
        "data.class_prompt": None,
        "data.num_class_images": 100,
    }
