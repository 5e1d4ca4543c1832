"""The commands' own flags. Nothing heavy is imported, so that --help answers at once."""

import argparse
import re
from pathlib import Path
from typing import get_args

from lit_dreambooth.cli.arguments.own_flags import OwnFlags, add_run_flags, refuse_repeats
from lit_dreambooth.cli.commands.flags import TYPES
from lit_dreambooth.parallel.sync.cost import Link
from lit_dreambooth.planning import cards
from lit_dreambooth.settings import Method

IMAGES_PER_PROMPT = 4
FORMATS = {
    "diffusers": "a pipeline's folder, with a LoRA merged in",
    "diffusers-lora": "a folder for load_lora_weights",
    "single-file": "one checkpoint file, with a LoRA merged in",
    "kohya": "a LoRA file for A1111, ComfyUI, kohya and OneTrainer",
    "comfyui": "the kohya file, with a DoRA's magnitudes as ComfyUI reads them",
}
PREPARING_MODELS = {
    "--captioner": ("Qwen/Qwen3-VL-2B-Instruct", "This vision-language model writes the captions"),
    "--detector": ("google/owlv2-base-patch16-ensemble", "This OWLv2 or OWL-ViT finds the subject"),
    "--segmenter": ("facebook/sam2.1-hiera-large", "This SAM or SAM 2 masks it"),
    "--encoder": ("facebook/dinov2-small", "This DINO tells another subject from yours"),
}
PREFIXES = {"": 1, "k": 1e3, "m": 1e6, "g": 1e9, "t": 1e12, "ki": 2**10, "mi": 2**20, "gi": 2**30}


def _positive(text: str, most: float) -> float:
    number = float(text)
    if not 0 < number <= most:
        raise argparse.ArgumentTypeError(f"it must be above 0 and at most {most:,}")
    return number


def _seconds(text: str) -> float:
    return _positive(text, most=86_400)


def _memory(text: str) -> int:
    """Cards are sold by the GiB, though the box says GB."""
    if not (found := re.fullmatch(r"([\d.]+) ?(g|gb|gib)?", text.lower())):
        raise argparse.ArgumentTypeError("write it as 16GB")
    return int(_positive(found[1], most=10_000) * 2**30)


def _prompt(text: str) -> str:
    """In an ASCII locale, Python leaves an argument's UTF-8 undecoded."""
    return text.encode(errors="surrogateescape").decode(errors="replace")


def _link(text: str) -> Link:
    if not (found := re.fullmatch(r"([\d.]+) ?([kKmMgG]i?|[tT]|)(B/s|B|bit|bit/s|bps|b/s)", text)):
        raise argparse.ArgumentTypeError("write it with its unit, as 1.5GB/s or 10gbit")
    return Link(_positive(found[1], most=10**15) * PREFIXES[found[2].lower()] / (1 if found[3].startswith("B") else 8))


def _card(text: str) -> cards.Card:
    if not (card := cards.find(text)):
        raise argparse.ArgumentTypeError(
            f"choose from {', '.join(cards.CARDS)}. For any other GPU, give --device_memory and --step_seconds"
        )
    return card


def doctor() -> argparse.ArgumentParser:
    parser = OwnFlags("doctor", "Check a config, and predict its memory and speed. It loads no weights.")
    parser.add_argument("--json", action="store_true", help="Print the findings as JSON.")
    group = parser.add_argument_group("hardware that is not at hand")
    group.add_argument(
        "--gpu", type=_card, metavar="NAME", help="The job runs on this GPU, such as 4090, 'RTX 4060 Ti 16GB' or H100."
    )
    group.add_argument("--device_memory", type=_memory, metavar="16GB", help="Each device has this much memory.")
    group.add_argument("--host_memory", type=_memory, metavar="32GB", help="Each node has this much memory.")
    group.add_argument(
        "--device_count",
        type=TYPES["doctor"]["--device_count"],
        metavar="N",
        help="The job has this many devices in all.",
    )
    group.add_argument(
        "--link_speed", type=_link, metavar="1.5GB/s", help="The slowest link has this speed. 10gbit works too."
    )
    group.add_argument(
        "--step_seconds", type=_seconds, metavar="S", help="One device takes this long for its share of a step."
    )
    return parser


def _add_sampling_flags(parser: argparse.ArgumentParser, count: int) -> None:
    add = parser.add_argument
    types = TYPES["generate"]
    add("--prompt", type=_prompt, action="append", default=[], help="Sample this prompt. The flag may be repeated.")
    add(
        "--prompts",
        type=Path,
        metavar="FILE",
        help="Sample this file's prompts, one a line. {subject} and [trigger] stand for the run's subject.",
    )
    add(
        "--reference",
        dest="references",
        action="append",
        default=[],
        metavar="IMAGE",
        help="Edit this image as each prompt says. Repeat the flag to give the edit several references.",
    )
    add("--negative_prompt", type=_prompt, default="", help="Guide the images away from this prompt.")
    add(
        "--count",
        type=types["--count"],
        default=count,
        help=f"Sample this many images of each prompt (default: {count}).",
    )
    add("--seed", type=types["--seed"], default=0, help="Start each prompt's seeds at this one (default: 0).")
    add("--steps", type=types["--steps"], help="Sample in this many steps (default: the run's samples.steps).")
    add(
        "--guidance_scale",
        type=types["--guidance_scale"],
        help="Sample with this guidance scale (default: the run's samples.guidance_scale).",
    )
    add("--sampler", choices=get_args(Method), help="Sample by this method (default: the run's samples.sampler).")
    add(
        "--size",
        type=types["--size"],
        nargs=2,
        metavar=("WIDTH", "HEIGHT"),
        help="Sample images of this size (default: the run's, in the first reference's shape).",
    )
    add("--base", metavar="MODEL", help="Sample a LoRA on this model, which is what model.base takes.")


def _add_strength(parser: argparse.ArgumentParser, purpose: str) -> None:
    parser.add_argument("--lora_scale", type=TYPES["generate"]["--lora_scale"], default=1.0, metavar="S", help=purpose)


def _strengths(text: str) -> list[float]:
    return list(map(TYPES["compare"]["--lora_scale"], text.split(",")))


def generate() -> argparse.ArgumentParser:
    parser = OwnFlags("generate", "Sample from a run, which may still be training, or from a LoRA's file.")
    add_run_flags(parser, "This is a run's folder, a pipeline, or any trainer's LoRA with --base.")
    parser.add_argument("--out", required=True, metavar="DIR", help="Write the images to this folder.")
    _add_sampling_flags(parser, count=4)
    _add_strength(parser, "Sample a LoRA at this strength. 0 is the base alone (default: 1).")
    return parser


def compare() -> argparse.ArgumentParser:
    parser = OwnFlags(
        "compare", "Put runs side by side: the same prompts and seeds, the scores, and the keys that differ."
    )
    parser.add_argument(
        "runs",
        nargs="+",
        metavar="RUN",
        help="This is a run's folder, RUN:STEP or RUN:best. A lone folder stands for its steps.",
    )
    parser.add_argument("--out", required=True, metavar="FILE.html", help="Write the page to this file.")
    parser.add_argument(
        "--rank_by", metavar="METRIC", help="Rank the finished runs by this metric, and show the best ones' images."
    )
    parser.add_argument(
        "--goal", choices=("maximize", "minimize"), help="Do this to the metric (default: minimize a loss alone)."
    )
    _add_sampling_flags(parser, count=2)
    parser.add_argument(
        "--lora_scale",
        type=_strengths,
        action="extend",
        metavar="S,S",
        help="Sample a LoRA at each of these strengths, as in 0.6,0.8,1. 0 is the base alone (default: 1).",
    )
    return parser


def evaluate() -> argparse.ArgumentParser:
    parser = OwnFlags(
        "evaluate", f"Sample {IMAGES_PER_PROMPT} images of each prompt, and score them against the photos."
    )
    add_run_flags(parser, "This is a run, or any pipeline or LoRA with --data.instance_data and its prompt.")
    parser.add_argument(
        "--prompts",
        type=Path,
        metavar="FILE",
        help="Score this file's prompts, one a line. {subject} stands for the subject.",
    )
    parser.add_argument(
        "--subject", metavar="WORDS", help="Name the subject, as in 'sks dog', for images that have captions alone."
    )
    parser.add_argument("--skipped", action="store_true", help="Score the steps whose validation the run skipped.")
    parser.add_argument("--grid", metavar="PNG", help="Also write the images to this file.")
    parser.add_argument("--json", action="store_true", help="Print the scores as JSON.")
    return parser


def _add_delivery_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--out", required=True, metavar="PATH", help="Write to this file or folder.")
    add("--rank", type=TYPES["export"]["--rank"], help="Resize the LoRA to this rank, by SVD. The error is stated.")
    add("--base", metavar="MODEL", help="A LoRA's file is for this model, which is what model.base takes.")
    add(
        "--dtype",
        choices=("fp32", "fp16", "bf16"),
        help="Store the weights in this type (default: fp32, or that of a file's unchanged tensors).",
    )
    add("--title", type=_prompt, help="Give the file this title.")
    add("--author", type=_prompt, help="Name this author in the file.")
    add("--preview", metavar="IMAGE", help="Put a small copy of this picture into the file.")
    add("--overwrite", action="store_true", help="Replace an earlier export. Other files stay.")


def export() -> argparse.ArgumentParser:
    parser = OwnFlags(
        "export", "Write a run's weights for another program, with a model card, or rewrite a LoRA's file."
    )
    add_run_flags(parser, "This is a run's folder, or any trainer's LoRA.")
    kinds = "; ".join(map(": ".join, FORMATS.items()))
    usual = "comfyui for a LoRA's run, single-file for any other, and a file's own. Another needs --base for a file"
    parser.add_argument("--format", choices=FORMATS, help=f"{kinds}. The default is {usual}.")
    _add_strength(parser, "Bake this strength into the LoRA (default: 1).")
    _add_delivery_flags(parser)
    return parser


def merge() -> argparse.ArgumentParser:
    parser = OwnFlags(
        "merge", "Add LoRAs of one base together, exactly. The sum has all their ranks.", takes_config=False
    )
    parser.add_argument("loras", nargs="+", metavar="LORA[:STRENGTH]", help="This is any trainer's LoRA, or a run.")
    parser.add_argument(
        "--format",
        choices=("kohya", "diffusers-lora"),
        help="Name the layers as these programs do (default: as the files do, or kohya with a run or --base).",
    )
    _add_delivery_flags(parser)
    return parser


def prepare() -> argparse.ArgumentParser:
    parser = OwnFlags(
        "prepare",
        "Write a training folder: each photo cropped, with a caption and a mask. It says which photos would spoil the "
        "run. Run it again to go on after a stop, or after adding photos. What you have edited stays.",
        takes_config=False,
    )
    add = parser.add_argument
    add("photos", metavar="PHOTOS", help="Read the photos in this folder, which is never changed.")
    add("out", metavar="OUT", help="Write to this folder.")
    add("--subject", required=True, type=_prompt, metavar="WORDS", help="Name the subject so, as in 'sks dog'.")
    add(
        "--class_name",
        type=_prompt,
        metavar="WORDS",
        help="Look for this kind of thing (default: the subject without its first word).",
    )
    add(
        "--background",
        type=TYPES["prepare"]["--background"],
        default=0.25,
        metavar="WEIGHT",
        help="The masks leave the background this weight (default: %(default)s).",
    )
    add("--keep_all", action="store_true", help="Write the photos that are left out too, and those that you deleted.")
    for flag, (default, kind) in PREPARING_MODELS.items():
        add(flag, default=default, metavar="MODEL", help=f"{kind}, by hub name or folder (default: {default}).")
    return parser


def inspect() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="lit-dreambooth inspect",
        usage="%(prog)s [SOURCE] [--config FILE]... [--key value]... [--json] [--sheet PNG]",
        description="Show the images, captions and buckets that `fit` would read, and what it would skip. "
        "SOURCE is short for data.instance_data; `lit-dreambooth fit --help` lists the keys.",
        allow_abbrev=False,
    )
    refuse_repeats(parser)
    parser.add_argument("--json", action="store_true", help="Print every sample, skip and unused file as JSON.")
    parser.add_argument("--sheet", metavar="PNG", help="Write the contact sheet here (default: the cache folder).")
    parser.add_argument(
        "--sheet_images",
        type=TYPES["inspect"]["--sheet_images"],
        default=48,
        metavar="N",
        help="Put at most this many images on the sheet (default: 48).",
    )
    return parser


def sbatch() -> argparse.ArgumentParser:
    parser = OwnFlags("sbatch", "Submit a config to SLURM. The keys under `slurm` name the partition, time and so on.")
    parser.add_argument("--dry_run", action="store_true", help="Print the job script, and submit nothing.")
    parser.add_argument(
        "--sweep",
        metavar="FILE|ENTITY/PROJECT/ID",
        help="Run each trial of this sweep in a job of its own. A file needs no server.",
    )
    _add_trial_flags(parser, "all of a file's grid, or else 1", "no limit")
    return parser


def _add_trial_flags(parser: argparse.ArgumentParser, usual_count: str, usual_at_once: str) -> None:
    types = TYPES["sbatch"]
    add = parser.add_argument
    add("--count", type=types["--count"], metavar="N", help=f"Run this many trials (default: {usual_count}).")
    add(
        "--at_once",
        type=types["--at_once"],
        metavar="N",
        help=f"Run at most this many trials at once (default: {usual_at_once}).",
    )


def sweep() -> argparse.ArgumentParser:
    parser = OwnFlags("sweep", "Run a W&B sweep file's grid or random search with no server, and rank its trials.")
    parser.add_argument("file", metavar="FILE", help="This is the sweep's YAML file.")
    _add_trial_flags(parser, "the whole grid, or the file's run_cap", "one for each GPU")
    return parser


def ray() -> argparse.ArgumentParser:
    parser = OwnFlags("ray", "Train on a Ray cluster, with trainer.devices x trainer.num_nodes workers.")
    parser.add_argument(
        "--address",
        help="Use the Ray cluster at this address (default: RAY_ADDRESS, a running cluster, or a new local one).",
    )
    parser.add_argument(
        "--restarts",
        type=TYPES["ray"]["--restarts"],
        default=0,
        help="Resume a failed run automatically, up to this many times (default: 0).",
    )
    return parser


BY_COMMAND = {
    make.__name__: make for make in (doctor, generate, compare, evaluate, export, inspect, sbatch, sweep, ray)
}
WITH_FLAGS_ALONE = {make.__name__: make for make in (prepare, merge)}
