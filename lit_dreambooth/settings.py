"""The config keys that belong to neither the model, the data nor the trainer."""

from dataclasses import dataclass, field

from lit_dreambooth.parallel.cost import POWERSGD_RANK, Mode

CONFIG_VERSION = 1
DEFAULT_STEPS = 800


@dataclass
class SampleSettings:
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
class ValidationSettings:
    """Scores while training. Sampling follows samples.steps and samples.guidance_scale.

    Args:
        every: Optimizer steps between validations; null makes none. The base and the last step are scored too.
        prompts: {subject} stands for the subject's words. null takes its prompt in four scenes, or the first captions.
        images_per_prompt: Of each prompt, and of the class.
        class_prompt: Shows whether the class drifts, also without prior preservation; null takes data.class_prompt.
        data: A folder of images that are not trained on, for val/loss.
        loss_draws: Pairs of such an image and noise that val/loss is the mean of.
        patience: Stop after so many validations with no better val/score; null never stops early.
        max_share: Validations are skipped to keep them within this share of the run's time; 1 skips none.
        image_encoder: For DINO, PRES and copying: any DINO, CLIP or SigLIP, by hub name or folder.
        text_image_encoder: For CLIP-I and CLIP-T: any CLIP or SigLIP.
        diversity_encoder: For DIV: lpips, or any encoder, whose cosine distance is then taken.
    """

    every: int | None = None
    prompts: list[str] | None = None
    images_per_prompt: int = 4
    class_prompt: str | None = None
    data: str | None = None
    loss_draws: int = 32
    patience: int | None = None
    max_share: float = 0.25
    image_encoder: str = "facebook/dino-vits16"
    text_image_encoder: str = "openai/clip-vit-base-patch32"
    diversity_encoder: str = "lpips"


@dataclass
class Wandb:
    """Weights & Biases. It is used only with a project, or in a sweep.

    Args:
        project: Setting it turns W&B on.
        entity: The team; null takes the account's default.
        name: The run's; null lets W&B make one up.
        tags: The run's.
        offline: Keep the run in output_dir for `wandb sync`. It needs no account.
        log_model: Upload model/ as an artifact.
    """

    project: str | None = None
    entity: str | None = None
    name: str | None = None
    tags: list[str] = field(default_factory=list)
    offline: bool = False
    log_model: bool = True


@dataclass
class Slurm:
    """For `lit-dreambooth sbatch`. Nodes, tasks and GPUs follow from trainer.num_nodes and trainer.devices.

    Args:
        partition: null takes the cluster's default.
        account: null takes the user's default.
        time: The limit, such as 4:00:00. A job that reaches it saves and requeues itself.
        job_name: As squeue shows it.
        gpu_type: Such as a100; null takes any.
        cpus_per_task: null takes 4 for each GPU.
        memory: For each node, such as 64G.
        array: Such as 0-3. Task N trains in output_dir/task-N, with N added to the seed.
        setup: Shell lines that run first, such as `module load cuda`.
        options: More #SBATCH options, such as {qos: long, exclusive: true}.
        notice_seconds: How long before the limit the job saves; null takes 120 s, and 20 s for each GB to save.
    """

    partition: str | None = None
    account: str | int | None = None
    time: str | int | None = None
    job_name: str = "lit-dreambooth"
    gpu_type: str | None = None
    cpus_per_task: int | None = None
    memory: str | int | None = None
    array: str | None = None
    setup: list[str] = field(default_factory=list)
    options: dict[str, str | int | bool | None] = field(default_factory=dict)
    notice_seconds: int | None = None


@dataclass
class Vertex:
    """For `lit-dreambooth vertex`. Workers and GPUs follow from trainer.num_nodes and trainer.devices.

    Args:
        image: The address of the image built from the Dockerfile.
        machine_type: Of each worker.
        accelerator_type: Such as NVIDIA_TESLA_T4; null takes the machine type's own.
        disk_gb: It holds the base model, the cache and a checkpoint on its way to the bucket.
        spot: Use cheaper machines that may be taken away. The job then goes on from its checkpoint.
        service_account: null takes Vertex's own.
    """

    image: str | None = None
    machine_type: str = "a2-highgpu-1g"
    accelerator_type: str | None = None
    disk_gb: int = 200
    spot: bool = False
    service_account: str | None = None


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
        validation: Scores while training.
        wandb: Weights & Biases.
        slurm: For `lit-dreambooth sbatch`.
        vertex: For `lit-dreambooth vertex`.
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
    samples: SampleSettings = field(default_factory=SampleSettings)
    validation: ValidationSettings = field(default_factory=ValidationSettings)
    wandb: Wandb = field(default_factory=Wandb)
    slurm: Slurm = field(default_factory=Slurm)
    vertex: Vertex = field(default_factory=Vertex)
    config_version: int = CONFIG_VERSION
