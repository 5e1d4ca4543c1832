"""The lines with which a run says what it will do."""

from lit_dreambooth.job import identity
from lit_dreambooth.job.run_trainer import RunTrainer

MILLIONS_FROM = 100_000


def _model_lines(trainer: RunTrainer) -> list[str]:
    model = trainer.module
    count = trainer.sizing.trained_weights
    weights = f"{count / 1e6:,.1f} M" if count >= MILLIONS_FROM else f"{count:,}"
    method = f"a rank-{model.spec.lora.rank} {model.spec.lora.title} on" if model.spec.lora else "all of"
    parts = " and ".join(dict.fromkeys(name.partition(".")[0] for name in trainer.sizing.trained_shapes))
    subclass = f", as {model.class_path}" if model.class_path else ""
    return [
        f"Model:    {model.base} ({model.family.name}){subclass}",
        f"Trains:   {method} {parts}: {weights} parameters, with {model.spec.optimizer_choice.name}",
    ]


def _steps_line(trainer: RunTrainer) -> str:
    data = trainer.data
    batch = data.global_batch_size
    has_class_images = data.has_prior and data.prior == "images"
    kinds = f"{batch} instance and {batch} class" if has_class_images else f"{batch} instance"
    images = "images" if batch > 1 else "image"
    if data.has_prior and not has_class_images:
        images += ", each also under the class prompt"
    epochs = round(trainer.max_steps * batch / data.images_per_epoch, 1)
    return f"Steps:    {trainer.max_steps:,} of {kinds} {images}: {epochs:g} epochs of {data.images_per_epoch:,} images"


def lines(trainer: RunTrainer, first_step: int) -> list[str]:
    found = [*_model_lines(trainer), f"Data:     {'; '.join(trainer.data.summary())}", _steps_line(trainer)]
    if (split := trainer.parallel.exchange.size) > 1:
        found.append(f"Split:    {split} devices share each image's tokens (context_parallel_size {split})")
    chosen = [f"{key} {value}" for key, value in identity.chosen(trainer).items() if "bucket" not in key]
    if chosen:
        found.append(f"Chosen:   {', '.join(chosen)}")
    if trainer.module.preparation.memory_choice:
        found += trainer.module.preparation.memory_choice.lines(trainer.module.spec.keys_to_plan)
    if trainer.origin and not first_step:
        found.append(f"Start:    the weights of step {trainer.origin['step']:,} of {trainer.origin['run']}")
    resuming = f", resuming from step {first_step:,}" if first_step else ""
    return [*found, f"Output:   {trainer.run.name}{resuming}"]
