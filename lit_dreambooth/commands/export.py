"""`lit-dreambooth export`: a checkpoint's weights, for other programs."""

import posixpath

import torch

from lit_dreambooth import tensorfile, trained
from lit_dreambooth.arguments import OwnFlags
from lit_dreambooth.errors import UserError
from lit_dreambooth.export import lora, merge, pipeline, single_file
from lit_dreambooth.run import CARD, Run

FORMATS = {
    "diffusers": "a pipeline's folder, with a LoRA merged in",
    "diffusers-lora": "a folder for load_lora_weights",
    "single-file": "one checkpoint file, with a LoRA merged in",
    "kohya": "a LoRA file for ComfyUI and A1111",
}
DTYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}


def _destination(location: str, is_file: bool, overwrite: bool) -> tuple[Run, str]:
    """The folder, and the file's name in it."""
    out, name = Run(location, "--out"), ""
    if is_file and (location.endswith("/") or out.fs.isdir(out.root)):
        name = "model.safetensors"
    elif is_file:
        folder, name = posixpath.split(location)
        out = Run(folder or ".", "--out")
    out.check_writable()
    if (out.exists(name) if is_file else out.names()) and not overwrite:
        raise UserError(f"--out: {out.name}/{name} is not empty. Choose another place, or add --overwrite.")
    return out, name


def main(argv: list[str]) -> None:
    parser = OwnFlags("export", "Write a run's weights for another program, with a model card.")
    trained.add_flags(parser)
    parser.add_argument("--format", required=True, choices=FORMATS, help="; ".join(map(": ".join, FORMATS.items())))
    parser.add_argument("--out", required=True, metavar="PATH")
    parser.add_argument("--dtype", choices=DTYPES, default="fp32", help="fp16 halves the size (default: fp32)")
    parser.add_argument("--overwrite", action="store_true")
    own, rest = parser.parse_known_args(argv)
    out, name = _destination(own.out, own.format in ("single-file", "kohya"), own.overwrite)
    opened = trained.Trained.open(own, [*rest, "--trainer.accelerator=cpu"], "export")
    family, adapter, card, dtype = opened.job.model.family, opened.job.model.lora, opened.card, DTYPES[own.dtype]

    if own.format in ("diffusers", "single-file"):
        weights = merge.merged(family, opened.weights, adapter.alpha) if adapter else opened.weights
        if own.format == "diffusers":
            pipeline.write(out, "", family, weights, dtype)
        else:
            with out.create(name) as file:
                tensorfile.write(file, single_file.tensors(family, weights, dtype), card.metadata())
    elif adapter is None:
        raise UserError(f"{own.run} trained all weights, so it has no LoRA. Use --format single-file or diffusers.")
    else:
        weights = {key: lazy.to(dtype) for key, lazy in opened.weights.items()}
        if own.format == "kohya":
            lora.write_kohya(out, name, family, weights, adapter.alpha, card)
        else:
            lora.write(out, "", family, weights, adapter.alpha, card)
    out.write(f"{name.removesuffix('.safetensors')}.md" if name else CARD, card.text())
    print(f"{out.name}/{name}".rstrip("/"))
