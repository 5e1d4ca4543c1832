"""The parts of the GPU check, the most valuable first.

To add one, put a `Part` into a round, and take its seconds from the others there. A part is any Python command. It
passes by exit status 0, and may leave figures for the summary with `results.record`.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

ROUND_SECONDS = 480
OVERHEAD_SECONDS = 40
"""Of each round, this much is set aside for installing the wheels, looking at the machine and cleaning up."""
UNHURRIED = 30
"""Outside the rounds a part gets this many times its seconds, since the card may be slow and the races are long."""
RACING_SHARE = 0.7
"""Of a race's seconds, this share is its own time limit. The rest is for writing its base."""
FLOOR_TARGET = 2
DIFFUSERS_TARGET = 3
"""A LoRA's step should be this many times as fast as the floor's, and as that of diffusers' script."""
FLUX_MODELLED_SECONDS = 0.601
"""One image at 1024 px on an H100, in plain bf16 with no checkpointing, from its operators' arithmetic and bytes."""
SIMPLETUNER_SECONDS = {"z-image": 0.243, "krea2": 0.704, "qwen-image": 1.202}
"""A LoRA's step with one image at 1024 px on an H100, as SimpleTuner's docs give it."""


@dataclass(frozen=True)
class Part:
    name: str
    seconds: int
    """The time that it is sure to get. It also gets what the earlier parts of its round left unused."""
    command: Sequence[str]
    """The arguments of `python`, which runs in the checkout."""
    needs: Sequence[str] = ()
    """Optional packages, without which the part is skipped."""


def machine(scratch: Path, rehearsal: bool) -> Part:
    """Returns the part that comes before all others. Where it fails, they do not run."""
    return Part("machine", 180, ["-m", "gpu_check.machine", str(scratch), *_rehearse(rehearsal)])


def _rehearse(rehearsal: bool) -> list[str]:
    return ["--rehearse"] if rehearsal else []


def rounds(scratch: Path, rehearsal: bool = False, script: Path | None = None, brief: bool = True) -> list[list[Part]]:
    """`script` is diffusers' train_dreambooth.py, which then takes part in the races. `brief` shortens the races."""

    def training(name: str, seconds: int, model: str, recipe: str, *flags: str, needs: Sequence[str] = ()) -> Part:
        """The flags are those of gpu_check/training.py, or any of `fit`."""
        command = ["-m", "gpu_check.training", str(scratch), model, f"--config={recipe}", *flags]
        return Part(name, seconds, [*command, *_rehearse(rehearsal)], needs)

    def race(name: str, seconds: int, model: str, *flags: str, has_targets: bool = True) -> Part:
        """The flags are those of the one-device benchmark."""
        command = ["-m", "gpu_check.racing", str(scratch), model, *flags]
        if rehearsal:
            command += ["--rehearse", "--rounds=2", "--steps=1", "--warm_up=1", "--resolution=64"]
        elif brief:
            command.append(f"--minutes={RACING_SHARE * seconds / 60:.2f}")
        else:
            command += ["--compile", "--minutes=20"]
        if has_targets:
            command.append(f"--target=floor={FLOOR_TARGET}")
        if script:
            command.append(f"--script={script}")
        if script and has_targets:
            command.append(f"--target=diffusers={DIFFUSERS_TARGET}")
        return Part(name, seconds, command)

    prior = "--data.class_prompt=a photo of a dog"
    at_768 = "--data.resolution=768"
    # A large model's checkpoint takes 27 GB or more, which is slow to write and may not fit the disk beside the base.
    unsaved = "--no_saving"
    one_card = ("--trainer.strategy=auto", "--trainer.devices=1", "--data.global_batch_size=1", unsaved)
    fewer_blocks = '--denoiser={"num_layers": 5, "num_single_layers": 10}'
    fastest = (
        "--model.quantize=null",
        "--model.offload_blocks=0",
        "--model.gradient_checkpointing=false",
        f"--model.compile={str(not (brief or rehearsal)).lower()}",
        "--warm_up=8",
    )
    fastest_flux = (*fastest, f"--modelled_seconds={FLUX_MODELLED_SECONDS}")

    def newer(model: str, seconds: int, *flags: str) -> Part:
        """Times the family's LoRA recipe."""
        peer = [f"--peer_seconds={SIMPLETUNER_SECONDS[model]}"] if model in SIMPLETUNER_SECONDS else []
        return training(f"{model}-lora", seconds, model, f"{model}-lora", "--samples.base=null", *flags, *peer)

    def capped(model: str, recipe: str, card: int, seconds: int, *flags: str) -> Part:
        """Lets the recipe choose its settings for a small card, and fails if the run needs more."""
        small = (f"--card={card}", "--host=32", "--samples.base=null")
        return training(f"{model}-on-{card}gb", seconds, model, recipe, *small, *flags)

    def shortcuts(model: str, seconds: int, *flags: str) -> Part:
        """Holds the family's LoRA recipe with all shortcuts on against the same run with all of them off."""
        command = ["-m", "gpu_check.shortcuts", str(scratch), model, f"--config={model}-lora", prior, *flags]
        return Part(f"{model}-shortcuts", seconds, [*command, *_rehearse(rehearsal)])

    # These leave 80 GB room for the graphs' pool beside an eager pass.
    one_image = "--data.micro_batch_size=1"
    half_checkpointed = (one_image, "--model.gradient_checkpointing=0.5")
    compiled = [f"--model.compile={str(not rehearsal).lower()}", "--warm_up=8"]
    short_captions = ["--model.max_caption_tokens=128"] if rehearsal else []

    # Parts that follow each other with the same model share its files.
    return [
        [
            shortcuts("flux2-klein", 220, one_image, "--card=12", *short_captions),
            shortcuts("z-image", 200, *half_checkpointed, "--card=12"),
        ],
        [
            shortcuts("flux", 290, one_image, "--card=24"),
            Part("tests", 140, ["-m", "gpu_check.marked_tests", str(scratch)]),
        ],
        [shortcuts("qwen-image", 360, *half_checkpointed, "--card=24")],
        [shortcuts("sd15", 170), shortcuts("sdxl", 260)],
        [
            training("sd15-lora", 65, "sd15", "sd15-lora", prior),
            training("sd15-full", 80, "sd15", "sd15-full", prior),
            training("sdxl-lora", 90, "sdxl", "sdxl-lora"),
            training("sdxl-full", 65, "sdxl", "sdxl-full", prior, unsaved),
        ],
        [
            training("flux-lora", 180, "flux", "flux-lora"),
            # FLUX's fp32 weights and gradients take 95 GB with any optimizer. An 80 GB card therefore skips this part,
            # and has flux-full-quarter in its place.
            training("flux-full", 95, "flux", "flux-full", *one_card, "--model.optimizer=adafactor"),
            training("sd35-lora", 100, "sd35", "sd3-lora"),
            training("sd35-full", 65, "sd35", "sd3-full", prior, unsaved),
        ],
        [
            race("race-lora", 100, "sd15", "--lora_rank=16"),
            race("race-full", 85, "sd15", has_targets=False),
            race("race-sdxl-lora", 135, "sdxl", "--lora_rank=16", "--resolution=1024"),
            training("flux-lora-speed", 120, "flux", "flux-lora", *fastest_flux, unsaved),
        ],
        [
            newer("z-image", 70, *fastest),
            newer("krea2", 105, *fastest),
            newer("qwen-image", 145, *fastest),
        ],
        [
            newer("flux2-klein", 60, *fastest, *short_captions),
            newer("flux3-klein", 70, *fastest),
            newer("qwen-image-21", 80, *fastest),
            newer("flux2-dev", 230),
        ],
        [
            training("flux-full-quarter", 90, "flux", "flux-full", *one_card, fewer_blocks),
            training("sd21-lora", 55, "sd21", "sd15-lora", prior, at_768),
            training("sd21-full", 45, "sd21", "sd15-full", prior, at_768, unsaved),
            training("sd15-full-12gb", 55, "sd15", "sd15-full-12gb", prior, unsaved, needs=["bitsandbytes"]),
        ],
        [
            capped("sdxl", "sdxl-full-10gb", 10, 80, unsaved),
            capped("flux", "flux-lora", 8, 180),
            capped("z-image", "z-image-lora", 6, 90),
            capped("flux2-klein", "flux2-klein-lora", 6, 90, *short_captions),
        ],
        [capped("qwen-image", "qwen-image-lora", 10, 300)],
        [Part("flux-split", 400, ["-m", "gpu_check.splitting", str(scratch), "flux", *_rehearse(rehearsal)])],
        [capped("flux", "flux-lora", 24, 440, *compiled)],
        [replace(capped("flux", "flux-lora", 24, 440, "--config=fast", *compiled), name="flux-fast")],
        [replace(capped("qwen-image", "qwen-image-lora", 24, 440, "--config=fast", *compiled), name="qwen-image-fast")],
        [
            newer("chroma", 120, *fastest),
            newer("anima", 60, *fastest),
            replace(
                capped("flux2-klein", "flux2-klein-edit-lora", 8, 200, "--edits", *short_captions), name="klein-edit"
            ),
        ],
        [newer("qwen-image-edit", 440, "--edits", "--card=12", "--host=32")],
    ]


def unhurried(scratch: Path, rehearsal: bool, script: Path | None) -> list[Part]:
    """Returns every part, for a machine whose time is not limited."""
    every_round = rounds(scratch, rehearsal, script, brief=False)
    return [replace(part, seconds=UNHURRIED * part.seconds) for parts in every_round for part in parts]
