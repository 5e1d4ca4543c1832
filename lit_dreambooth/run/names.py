"""The names that a run and an export write. A pattern is a path in which each part is a regular expression."""

import re
from collections.abc import Iterable

CONFIG = "config.yaml"
OTHER_CONFIG = "config.resolved.yaml"
"""Holds the saved config where config.yaml is the user's own."""
METRICS = "metrics.csv"
METRICS_COPY = ".metrics-copy.csv"
"""metrics.csv as it was at the last checkpoint. Lost rows could otherwise only be had by training again."""
REPORT = "report.json"
REPORT_PAGE = "report.html"
VALIDATION = "validation.json"
WANDB_ID = "wandb-run-id.txt"
MODEL = "model"
EMA_MODEL = "model-ema"
SAMPLES = "samples"
COMPARISON = f"{SAMPLES}/before-after.png"
CHECKPOINTS = "checkpoints"
MANIFEST = "manifest.json"
LORAS = "loras"
CARD = "README.md"
# Each is in a folder of its own, because `load_lora_weights` refuses to choose among several files.
KOHYA_FILE = "kohya/lora.safetensors"
COMFYUI_FILE = "comfyui/lora.safetensors"

STEP = r"step-\d{8,}"
MODEL_FOLDERS = (MODEL, EMA_MODEL, f"{LORAS}/{STEP}")
GRIDS = rf"{SAMPLES}/(step|validation)-\d{{8,}}\.png"
FULL_IMAGES = rf"{SAMPLES}/full/{STEP}-\d+-\d+\.png"
SIDE_FILES = (
    GRIDS,
    FULL_IMAGES,
    *map(re.escape, (COMPARISON, METRICS, METRICS_COPY, REPORT, REPORT_PAGE, VALIDATION, WANDB_ID)),
)
"""What tells of a run, and is not needed to go on with it."""
SECTIONS = "weights|optimizer|ema|scaling|sync|states"
CHECKPOINT_FILE = rf"(manifest\.json|({SECTIONS})(\.replica\d+)?\.safetensors)"
CHECKPOINT_FILES = f"{CHECKPOINTS}/{STEP}/{CHECKPOINT_FILE}"

LORA_FILES = (r"pytorch_lora_weights\.safetensors", r"(kohya|comfyui)/lora\.safetensors")
PIPELINE_FILES = (
    r"(modular_)?model_index\.json",
    r"scheduler/scheduler_config\.json",
    r"feature_extractor/preprocessor_config\.json",
    r"(unet|transformer|vae|text_\w+|safety_checker)/"
    r"(config\.json|(diffusion_pytorch_|pytorch_)?model\.(safetensors|bin))",
    r"(\w*tokenizer\w*|processor)/((tokenizer(_config)?|vocab|special_tokens_map|added_tokens)\.json|merges\.txt|"
    r"spiece\.model|chat_template\.(jinja|json)|((video_)?pre)?processor_config\.json)",
)


def model_files(folder: str, is_lora: bool) -> list[str]:
    """Gives the patterns of a model's files, but for its card. `folder` is a pattern too, and may be empty."""
    return [join(folder, pattern) for pattern in (LORA_FILES if is_lora else PIPELINE_FILES)]


def any_model_files(folder: str) -> list[str]:
    """Gives the patterns of a LoRA's files and of a pipeline's."""
    return [*model_files(folder, is_lora=True), *model_files(folder, is_lora=False)]


def grid_file(kind: str, step: int) -> str:
    """`kind` is step for a sample grid, and validation for the images that were scored."""
    return f"{SAMPLES}/{kind}-{step:08d}.png"


def grid_of(name: str) -> tuple[str, int]:
    """Gives the kind and the step of a grid's file."""
    kind, _, step = name.removeprefix(f"{SAMPLES}/").removesuffix(".png").partition("-")
    return kind, int(step)


def full_image(step: int, row: int, column: int) -> str:
    """Names one image of a sample grid. Rows and columns count from 1."""
    return f"{SAMPLES}/full/step-{step:08d}-{row}-{column}.png"


def step_of_full_image(name: str) -> int:
    return int(name.rpartition("/")[2].split("-")[1])


def lora_folder(step: int) -> str:
    return f"{LORAS}/step-{step:08d}"


def join(folder: str, name: str) -> str:
    return f"{folder}/{name}" if folder else name


def pattern_of(path: str) -> str:
    """Gives the pattern that matches that path alone."""
    return "/".join(map(re.escape, path.split("/")))


def matches(name: str, patterns: Iterable[str]) -> bool:
    return any(re.fullmatch(pattern, name) for pattern in patterns)
