"""Sampling with classifier-free guidance. diffusers' pipelines cannot call a sharded network."""

import inspect
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from lit_dreambooth.errors import RunError, UserError
from lit_dreambooth.families.contract import Family
from lit_dreambooth.families.inputs import Inputs, cues_of
from lit_dreambooth.families.text import Text
from lit_dreambooth.quality import methods

PIXELS_AT_ONCE = 4 * 512 * 512
MOST_IMAGES_AT_ONCE = 16


def images_at_once(size: tuple[int, int], pixels: int = PIXELS_AT_ONCE) -> int:
    width, height = size
    fitting = pixels // (width * height)
    return min(max(fitting, 1), MOST_IMAGES_AT_ONCE)


def _each_half(inputs: Inputs, count: int) -> Iterator[Inputs]:
    """An edit's sequence is long, so both prompts in one pass would gain no time, and take more than training does."""
    for start in range(0, len(inputs.noisy), count):
        rows = slice(start, start + count)
        noisy, timesteps, conditions = inputs.noisy[rows], inputs.timesteps[rows], inputs.conditions[rows]
        text = {name: value[rows] for name, value in inputs.text.items()}
        yield inputs._replace(noisy=noisy, timesteps=timesteps, text=text, conditions=conditions)


@dataclass(frozen=True)
class Sampler:
    family: Family
    steps: int
    guidance_scale: float
    method: str | None = None
    """This is `samples.sampler`."""

    def __post_init__(self) -> None:
        methods.check(self.family, self.method)

    def check_negative(self, prompt: str) -> None:
        """Refuses a negative prompt that sampling would not read."""
        if prompt and not self.family.needs_negative(self.guidance_scale):
            fix = ", or raise guidance_scale" if self.family.needs_negative(self.guidance_scale + 2) else ""
            raise UserError(
                f"{self.family.name} reads no negative prompt at a guidance scale of {self.guidance_scale:g}. "
                f"Leave negative_prompt out{fix}."
            )

    @torch.no_grad()
    def sample(
        self,
        network: Callable[[Inputs], Tensor],
        text: Text,
        seeds: Sequence[int],
        size: tuple[int, int],
        device: torch.device,
        blank: bool = True,
        references: Sequence[Tensor] = (),
    ) -> Tensor:
        """Gives each seed's latent. `text` holds their negative prompts, which may be `blank`, then their prompts.

        Each of the `references` has a latent for each seed.
        """
        family = self.family
        count = len(seeds)
        width, height = size
        shape = (1, family.latent_channels, height // family.downscale, width // family.downscale)
        home = torch.device("cpu") if device.type == "xla" else device  # XLA would compile each of a sampler's steps.
        scheduler = methods.start(family, self.method, self.steps, shape[2] * shape[3], home)
        if hasattr(scheduler, "set_begin_index"):  # Or it would look its first timestep up, and wait for the device.
            scheduler.set_begin_index(0)
        generators = [torch.Generator().manual_seed(seed) for seed in seeds]
        extra = {"generator": generators} if "generator" in inspect.signature(scheduler.step).parameters else {}
        latents = torch.cat([family.start_noise(shape, generator) for generator in generators]).to(home)
        latents = latents * getattr(scheduler, "init_noise_sigma", 1.0)
        scaled = getattr(scheduler, "scale_model_input", lambda latents, _: latents)

        is_guided = family.needs_negative(self.guidance_scale)
        halves = 2 if is_guided else 1
        text = {name: value[-halves * count :].to(device) for name, value in text.items()}
        seen = tuple(reference.to(device) for reference in references)
        geometry = torch.tensor([height, width, 0.0, 0.0, height, width], device=device).expand(halves * count, -1)
        conditions = family.conditions(geometry, self.guidance_scale)
        text_mask = None
        if blank and family.blank_is_zeros and is_guided:
            text_mask = torch.arange(halves * count, device=device) >= count
        following = torch.nn.functional.pad(scheduler.timesteps[1:], (0, 1))

        def told_at(step: int) -> tuple[Tensor, Tensor]:
            timesteps = scheduler.timesteps[step].expand(halves * count).to(device)
            return timesteps, family.step_conditions(conditions, following[step])

        def cues_from(first: int) -> Iterator[Tensor]:
            return (cues_of(*told_at(step), text) for step in range(first, len(following)))

        for step, timestep in enumerate(scheduler.timesteps):
            noisy = scaled(latents.repeat(halves, 1, 1, 1), timestep).to(device)
            timesteps, told = told_at(step)
            inputs = Inputs(noisy, timesteps, text, told, text_mask, later=partial(cues_from, step), references=seen)
            passes = _each_half(inputs, count) if seen else [inputs]
            outputs = torch.cat([network(one) for one in passes]).to(home).chunk(halves)
            guided = family.guide(outputs[0], outputs[1], self.guidance_scale) if is_guided else outputs[0]
            latents = scheduler.step(guided, timestep, latents, **extra).prev_sample
        if not latents.isfinite().all():
            raise RunError(
                "Sampling gave NaN. If the model is untrained, it overflows: set trainer.precision to bf16-mixed or "
                "32-true. Otherwise lower model.learning_rate."
            )
        return latents.to(device)
