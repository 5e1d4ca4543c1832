"""The whole run's time, from that of a step. Downloading and loading the models come on top."""

from lit_dreambooth.job.run_trainer import RunTrainer
from lit_dreambooth.planning.choosing import FORWARD_SHARE


def _class_images(trainer: RunTrainer) -> int:
    data = trainer.data
    if data.is_indexed:
        return sum(data.class_images_to_generate.values())
    return data.num_class_images if data.has_prior and data.prior == "images" and not data.class_data else 0


def _times_sampled(every: int | None, steps: int) -> int:
    """Before the first step, at that interval, and after the last."""
    return 2 + ((steps - 1) // every if every else 0)


def seconds_by_activity(
    trainer: RunTrainer, step_seconds: float, image_seconds: float, devices: int, on_gpu: bool
) -> dict[str, float]:
    """`image_seconds` is one image's forward and backward pass on one device."""
    module = trainer.module
    steps = trainer.max_steps
    share = FORWARD_SHARE["lora" if module.spec.lora else "full"]
    forward_seconds = image_seconds * share / (1 + share * module.spec.memory_plan.gradient_checkpointing)

    maker = module.model.frozen.sampler
    class_passes = _class_images(trainer) * maker.steps * (1 + module.family.needs_negative(maker.guidance_scale))

    sampled = module.spec.sampled_family(trainer.settings.samples)
    sampler = module.sampling.sampler(trainer.settings.samples)
    samples = trainer.settings.samples.resolved(
        sampled.usual_guidance, not on_gpu, sampled.usual_steps, sampled.sampling_steps
    )
    assert samples.steps
    sampling_step_seconds = forward_seconds * (1 + sampled.needs_negative(sampler.guidance_scale))
    sample_seconds = sampling_step_seconds * samples.steps
    rows = trainer.grid_rows()
    pace = trainer.grid_pace(samples)

    def grid_seconds(images: int, sampling_steps: int) -> float:
        return rows * images * sampling_steps * sampling_step_seconds / min(devices, rows * images or 1)

    seconds = {
        "training": steps * step_seconds,
        "class images": class_passes * forward_seconds / devices,
        "samples": pace.early_grids(steps) * grid_seconds(pace.images, pace.steps)
        + grid_seconds(pace.last_images, pace.last_steps),
    }
    validation = trainer.settings.validation
    if validation.every and trainer.data.is_indexed:
        each = sum(map(len, trainer.evaluation().seeds().values())) * sample_seconds / devices
        allowed = validation.max_share / max(1 - validation.max_share, 1e-9) * seconds["training"]
        seconds["scores"] = min(_times_sampled(validation.every, steps) * each, max(allowed, 2 * each))
    return {activity: spent for activity, spent in seconds.items() if spent}
