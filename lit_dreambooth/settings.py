"""The config keys that belong to neither the model, the data nor the trainer."""

from dataclasses import dataclass, field

from lit_dreambooth.parallel.cost import POWERSGD_RANK, Mode

CONFIG_VERSION = 1
DEFAULT_STEPS = 800


@dataclass
class Samples:
    """The sample grids, made before and after training from the same seeds.

    Args:
        prompts: null takes the instance prompts or the first captions, and the class prompts. [] makes no grids.
        images_per_prompt: null takes 4, or 1 on the CPU.
        steps: Sampling steps; null takes 25, or 10 on the CPU.
        guidance_scale: null takes the family's.
        every: Also make a grid every so many optimizer steps.
    """

    prompts: list[str] | None = None
    images_per_prompt: int | None = None
    steps: int | None = None
    guidance_scale: float | None = None
    every: int | None = None


@dataclass
class Settings:
    """The run.

    Args:
        output_dir: The run's folder: a path, s3:// or gs://. A run in it is continued.
        sync: How DDP's ranks keep one model. exact is the same on any number of devices; bf16, powersgd and local
            send less, for slow links; auto times the link and chooses.
        sync_period: Steps between the averagings of sync: local.
        sync_rank: The rank of the gradients of sync: powersgd.
        timeout: Seconds that a rank waits for the others before the job ends.
        checkpoint_every: Optimizer steps between checkpoints; null saves by time alone, and at the end.
        checkpoint_every_minutes: Also save once this long has passed since the last checkpoint.
        keep_checkpoints: How many of the newest checkpoints stay. The older one stands in for a damaged one.
        samples: The sample grids.
        config_version: The format of a saved config.
    """

    output_dir: str = "runs/dreambooth"
    sync: Mode = "exact"
    sync_period: int = 16
    sync_rank: int = POWERSGD_RANK
    timeout: float = 1800
    checkpoint_every: int | None = 100
    checkpoint_every_minutes: float | None = None
    keep_checkpoints: int = 2
    samples: Samples = field(default_factory=Samples)
    config_version: int = CONFIG_VERSION
