"""Checks of the base's files, and of the keys that depend on its family."""

from lit_dreambooth.families import components
from lit_dreambooth.job import Job
from lit_dreambooth.preflight.training import check_training


def check_model(job: Job) -> None:
    model, family = job.model, job.model.family
    for component in filter(family.source.is_local, family.models):
        components.checked_weights(family, component)
    for tokenizer in family.text_encoders.values():
        family.source.tokenizer_files(tokenizer)
    family.check_settings(model.timing)
    if model.train_text_encoder:
        family.check_text_training()
    check_training(job)
