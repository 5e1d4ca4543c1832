"""The config keys that belong to neither the model, the data nor the trainer.

This package holds every key with its type, its range and its help. It imports nothing heavy.
"""

import os
from dataclasses import dataclass, field, replace
from typing import Annotated, Any, Literal, NoReturn, Self

from lit_dreambooth.errors import UserError
from lit_dreambooth.settings.data import as_list
from lit_dreambooth.settings.keys import plain
from lit_dreambooth.settings.ranges import (
    BATCH,
    GUIDANCE,
    NEVER,
    SAMPLING_STEPS,
    STEPS,
    Range,
)

CONFIG_VERSION = 1
DEFAULT_STEPS = 800
POWERSGD_RANK = 16
USUAL_SAMPLING_STEPS = 25
SAMPLING_STEPS_ON_CPU = 10
LARGEST_SIDE = 16_384
LARGEST_SEED = 2**62

Mode = Literal["exact", "bf16", "powersgd", "local", "sparse", "auto"]
Method = Literal["euler", "euler_a", "ddim", "dpmpp_2m", "dpmpp_2m_karras", "dpmpp_2m_sde", "unipc"]


@dataclass
class SamplePrompt:
    """A prompt with settings of its own.

    Args:
        prompt: This prompt is sampled.
        size: Its images have this width and height. null takes a square, or the shape of an edit's reference.
        seed: Its first image has this seed, and each next one the next.
        negative_prompt: Its images are guided away from this prompt.
    """

    prompt: str
    size: list[int] | None = None
    seed: int | None = None
    negative_prompt: str | None = None


def _sample_prompt(given: dict[str, Any]) -> SamplePrompt:
    def refuse(problem: str) -> NoReturn:
        example = "{prompt: a dog, size: [832, 1216], seed: 7, negative_prompt: blur}"
        raise UserError(f"samples.prompts: {problem}. Write a prompt in quotes, or with its settings as in {example}.")

    if unknown := given.keys() - vars(SamplePrompt("")).keys():
        refuse(f"there is no key {min(unknown)}")
    if not isinstance(given.get("prompt"), str):
        refuse("an item has no prompt")
    entry = SamplePrompt(**given)
    if entry.size is not None and not (len(entry.size) == 2 and all(8 <= side <= LARGEST_SIDE for side in entry.size)):
        refuse(f"the size {entry.size} is not a width and a height from 8 to {LARGEST_SIDE:,}")
    if not 0 <= (entry.seed or 0) <= LARGEST_SEED:
        refuse(f"the seed {entry.seed} is not from 0 to 2^62")
    return entry


@dataclass
class SampleSettings:
    """The sample grids, made before and after training from the same seeds.

    Args:
        prompts: These prompts are sampled. null takes the instance prompts or the first captions, and the class
            prompts. [] makes no grids. {subject} and [trigger] stand for the subject. In a prompt's place,
            `{prompt: a dog, size: [832, 1216], seed: 7, negative_prompt: blur}` gives it any of these.
        images_per_prompt: Each prompt gets this many images. null takes 4, or 1 on the CPU, or what samples.grids has
            time for.
        steps: The sampler makes this many steps for an image. null takes the few of a distilled model, or else 10 on
            the CPU, and the family's 25 to 50 elsewhere.
        guidance_scale: Images are sampled with this guidance scale, as the family's pipeline in diffusers counts it.
            null takes the usual one of the model.
        every: A grid is also made every so many optimizer steps.
        base: A LoRA's grids and scores are drawn on this model, such as the base's distilled twin. It is what
            model.base takes. null takes the base itself.
        base_config: This pipeline gives its configs to a samples.base that is a single file.
        sampler: Images are sampled by this method. null takes the base's own. Flow-matching models have only euler.
        references: The prompts edit these images, each its own, or all the same one. A list in an image's place gives
            an edit several references, and [] gives it none. null takes those of the first training pairs.
        grids: Unless samples.every is set, so many grids are spread over the run, the last included. The earlier ones
            take fewer images and steps, to keep all within a tenth of the run's time.
    """

    prompts: list[str | dict[str, Any]] | None = None
    images_per_prompt: Annotated[int | None, Range(1, 1000)] = None
    steps: Annotated[int | None, SAMPLING_STEPS] = None
    guidance_scale: Annotated[float | None, GUIDANCE] = None
    every: Annotated[int | None, STEPS] = None
    base: str | None = None
    base_config: str | None = None
    sampler: Method | None = None
    references: list[str | list[str]] | None = None
    grids: Annotated[int | None, Range(1, 1000)] = None

    def __post_init__(self) -> None:
        references = plain(self.references)
        self.references = [references] if isinstance(references, str) else references
        self.base = self.base and os.fspath(self.base)
        self.base_config = self.base_config and os.fspath(self.base_config)

    @property
    def entries(self) -> list[SamplePrompt]:
        """These are the `prompts`, each with what it sets for itself."""
        return [SamplePrompt(one) if isinstance(one, str) else _sample_prompt(one) for one in self.prompts or ()]

    @property
    def reference_lists(self) -> list[list[str]]:
        return [as_list(entry) for entry in self.references or ()]

    def resolved(
        self,
        usual_guidance: float,
        on_cpu: bool,
        usual_steps: int | None = None,
        sampling_steps: int = USUAL_SAMPLING_STEPS,
    ) -> Self:
        """Gives these settings with the family's values in place of the null ones. The prompts depend on the data."""
        return replace(
            self,
            images_per_prompt=self.images_per_prompt or (1 if on_cpu else 4),
            steps=self.steps or usual_steps or (SAMPLING_STEPS_ON_CPU if on_cpu else sampling_steps),
            guidance_scale=usual_guidance if self.guidance_scale is None else self.guidance_scale,
        )


@dataclass
class ValidationSettings:
    """Scores while training. Sampling follows samples.steps and samples.guidance_scale.

    Args:
        every: The model is scored every so many optimizer steps, and so are the base and the last step. null scores
            nothing.
        prompts: These prompts are scored, and {subject} in them stands for the subject's words. null takes the subject
            in four scenes, or the first captions.
        images_per_prompt: Each prompt, and the class, is scored on this many images.
        class_prompt: Images of this prompt show whether the class drifts, also without prior preservation. null takes
            data.class_prompt.
        data: This folder holds images that are not trained on, from which val/loss is computed.
        loss_draws: val/loss is the mean over this many pairs of a held-out image and noise.
        patience: The run stops after this many validations with no better val/score. null never stops it early.
        max_share: Validations are skipped to keep them within this share of the run's time; 1 skips none.
        image_encoder: This model measures DINO, PRES and copying. It is any DINO, CLIP or SigLIP, by hub name or
            folder.
        text_image_encoder: This model measures CLIP-I and CLIP-T. It is any CLIP or SigLIP.
        diversity_encoder: This model measures DIV. It is lpips, or any encoder, whose cosine distance is then taken.
        reference_data: This folder, or list of folders, holds the references of the images in validation.data. An edit
            model is scored on these pairs.
    """

    every: Annotated[int | None, STEPS] = None
    prompts: list[str] | None = None
    images_per_prompt: Annotated[int, Range(1, 1000)] = 4
    class_prompt: str | None = None
    data: str | None = None
    loss_draws: Annotated[int, BATCH] = 32
    patience: Annotated[int | None, STEPS] = None
    max_share: Annotated[float, Range(0, 1, excludes_low=True)] = 0.25
    image_encoder: str = "facebook/dino-vits16"
    text_image_encoder: str = "openai/clip-vit-base-patch32"
    diversity_encoder: str = "lpips"
    reference_data: str | list[str] | None = None

    def __post_init__(self) -> None:
        self.reference_data = plain(self.reference_data)


@dataclass
class Wandb:
    """Weights & Biases. It is used only with a project, or in a sweep.

    Args:
        project: The run is logged to this W&B project. Setting it turns W&B on.
        entity: The run belongs to this W&B team. null takes the account's default.
        name: The run has this name in W&B. null lets W&B make one up.
        tags: The run has these tags in W&B.
        offline: The W&B run is kept in output_dir for `wandb sync`, which needs no account.
        log_model: The trained model is uploaded as a W&B artifact.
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
        partition: The job runs in this partition. null takes the cluster's default.
        account: The job is charged to this account. null takes the user's default.
        time: This is the job's time limit, such as 4:00:00. A job that reaches it saves and requeues itself.
        job_name: squeue shows the job under this name.
        gpu_type: The job asks for this type of GPU, such as a100. null takes any. If `doctor --gpu` knows the name, the
            job is checked against that GPU.
        cpus_per_task: Each task gets this many CPUs. null takes 4 for each GPU.
        memory: The job asks for this much memory on each node, such as 64G. null asks for what a run on GPUs
            needs.
        array: The job is an array of these tasks, such as 0-3. Task N trains in output_dir/task-N, with N added to the
            seed.
        setup: These shell lines run before the job, such as `module load cuda`.
        options: These are more #SBATCH options, such as {qos: long, exclusive: true}.
        notice_seconds: The job saves this many seconds before its time limit. null takes 120 s, and 20 s for each GB to
            save.
    """

    partition: str | None = None
    account: str | int | None = None
    time: Annotated[str | int | None, Range(0, 10**9)] = None
    job_name: str = "lit-dreambooth"
    gpu_type: str | None = None
    cpus_per_task: Annotated[int | None, Range(1, 65_533)] = None
    memory: Annotated[str | int | None, Range(0, 10**9)] = None
    array: str | None = None
    setup: list[str] = field(default_factory=list)
    options: dict[str, str | int | bool | None] = field(default_factory=dict)
    notice_seconds: Annotated[int | None, Range(1, 65_535)] = None


@dataclass
class Vertex:
    """For `lit-dreambooth vertex`. Workers and devices follow from trainer.num_nodes and trainer.devices.

    Args:
        image: This is the address of the image that was built from the Dockerfile.
        machine_type: Each worker is a machine of this type.
        accelerator_type: Each worker has devices of this type, such as NVIDIA_TESLA_T4 or TPU_V3. null takes the
            machine type's own.
        disk_gb: Each worker's disk has this size. It holds the base model, the cache and a checkpoint on its way to the
            bucket.
        spot: The job uses cheaper machines that may be taken away. It then resumes from its checkpoint.
        service_account: The job runs as this service account. null takes Vertex's own.
        hf_token_file: This file in a bucket, such as gs://BUCKET/token, holds the Hugging Face token for a gated base.
        timeout_days: The job ends after this many days. Vertex's own limit is 7 unless it is given one.
    """

    image: str | None = None
    machine_type: str = "a2-highgpu-1g"
    accelerator_type: str | None = None
    disk_gb: Annotated[int, Range(1, 65_536)] = 200
    spot: bool = False
    service_account: str | None = None
    hf_token_file: str | None = None
    timeout_days: Annotated[int, Range(1, 365)] = 28


@dataclass
class Settings:
    """The run.

    Args:
        output_dir: The run is written to this folder, which is a path, or an s3:// or gs:// URL. A run that is in it is
            resumed.
        start_from: A new run starts with the weights of this run's last checkpoint, or of RUN:STEP or RUN:best. Its
            steps, optimizer and data are its own.
        sync: This says how DDP's ranks keep one model. exact gives the same model on any number of devices. bf16,
            powersgd, local and sparse send less, for slow links. auto times the link and chooses.
        sync_period: With sync: local or sparse, the ranks average their weights every so many steps.
        sync_rank: With sync: powersgd, gradients are compressed to this rank.
        context_parallel_size: So many GPUs share each image's tokens, in a transformer. null takes what is needed to
            give every GPU work, unless the link is too slow for that.
        timeout: A rank waits this many seconds for the others before the job ends.
        checkpoint_every: A checkpoint is saved every so many optimizer steps. null saves by time alone, and at the end.
        checkpoint_every_minutes: A checkpoint is also saved once this many minutes have passed since the last one.
        keep_checkpoints: This many of the newest checkpoints are kept. An older one stands in for a damaged one.
        samples: These keys set the sample grids.
        validation: These keys set the scores that are taken while training.
        wandb: These keys set up Weights & Biases.
        slurm: These keys are for `lit-dreambooth sbatch`.
        vertex: These keys are for `lit-dreambooth vertex`.
        accept_changes: A run goes on though its images, captions, rates or loss have changed, with its optimizer's
            state and its step count. It records the change. The saved config never has this set.
        config_version: This is the version of a saved config's format.
    """

    output_dir: str = "runs/dreambooth"
    sync: Mode = "exact"
    sync_period: Annotated[int, STEPS] = 16
    sync_rank: Annotated[int, Range(1, 8192)] = POWERSGD_RANK
    timeout: Annotated[float, Range(1, 10**9)] = 1800
    checkpoint_every: Annotated[int | None, STEPS] = 100
    checkpoint_every_minutes: Annotated[float | None, Range(0, NEVER, excludes_low=True)] = None
    keep_checkpoints: Annotated[int, STEPS] = 2
    samples: SampleSettings = field(default_factory=SampleSettings)
    validation: ValidationSettings = field(default_factory=ValidationSettings)
    wandb: Wandb = field(default_factory=Wandb)
    slurm: Slurm = field(default_factory=Slurm)
    vertex: Vertex = field(default_factory=Vertex)
    config_version: int = CONFIG_VERSION
    start_from: str | None = None
    context_parallel_size: Annotated[int | None, Range(1, 65_536)] = None
    accept_changes: bool = False

    def __post_init__(self) -> None:
        self.start_from = self.start_from and os.fspath(self.start_from)

    @property
    def uses_wandb(self) -> bool:
        return bool(self.wandb.project) or "WANDB_SWEEP_ID" in os.environ
