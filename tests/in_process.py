"""Builds from a test's settings what a Lightning user's script would, and trains it in this process."""

import lightning

from lit_dreambooth import DreamBooth, DreamBoothDataModule, make_trainer

QUIET = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False, "enable_model_summary": False}
SGD = {"model.optimizer": "sgd", "model.learning_rate": 0.05}
"""With it, two runs that make the same steps agree to 1e-4."""


def section(settings, name):
    return {key.removeprefix(f"{name}."): value for key, value in settings.items() if key.startswith(f"{name}.")}


def parts(settings, module=DreamBooth, datamodule=DreamBoothDataModule):
    lightning.seed_everything(settings.get("seed_everything", 0), verbose=False)
    return module(**section(settings, "model")), datamodule(**section(settings, "data"))


def stock_trainer(settings, **options):
    return lightning.Trainer(**{**QUIET, "devices": 1, **section(settings, "trainer"), **options})


def train(settings, module=DreamBooth, ckpt_path=None, **options):
    """Trains under a stock Trainer, and gives that."""
    trainer = stock_trainer(settings, **options)
    trainer.fit(*parts(settings, module), ckpt_path=ckpt_path)
    return trainer


def our_trainer(settings, output_dir, **options):
    keywords = {key: value for key, value in settings.items() if "." not in key}
    keywords |= {name: section(settings, name) for name in ("samples", "validation")}
    return make_trainer(output_dir, **{**keywords, **section(settings, "trainer"), **options})


def train_run(settings, output_dir, module=DreamBooth, **options):
    """Trains as the command does, and gives the trainer."""
    trainer = our_trainer(settings, output_dir, **options)
    trainer.fit(*parts(settings, module))
    return trainer
