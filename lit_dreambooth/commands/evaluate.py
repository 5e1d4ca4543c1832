"""`lit-dreambooth evaluate`: the DreamBooth paper's metrics."""

import json
import re
from pathlib import Path

from lit_dreambooth import trained
from lit_dreambooth.arguments import OwnFlags
from lit_dreambooth.data import captions
from lit_dreambooth.data.limits import BadSample
from lit_dreambooth.data.ranks import OneRank
from lit_dreambooth.errors import UserError
from lit_dreambooth.quality import grid
from lit_dreambooth.quality.subjects import prompts_of
from lit_dreambooth.storage import write_atomic
from lit_dreambooth.training.painter import seeds_for

IMAGES_PER_PROMPT = 4


def read_prompts(path: Path) -> list[str]:
    """One on each line. The DreamBooth data set's own file has them as Python's `format` calls."""
    try:
        text = captions.decode(path.read_bytes(), path.name)
    except OSError as error:
        raise UserError(
            f"--prompts: cannot read {path} ({error.strerror}). Give a file with a prompt on each line."
        ) from None
    except BadSample as error:
        raise UserError(f"--prompts: {error}. Save it as UTF-8.") from None
    published = [prompt.replace("{0} {1}", "{subject}") for prompt in re.findall(r"^'(.*)'\.format\(", text, re.M)]
    lines = [" ".join(line.split()) for line in text.splitlines()]
    if prompts := list(dict.fromkeys(published or (line for line in lines if line and not line.startswith("#")))):
        return prompts
    raise UserError(f"--prompts: {path} holds no prompt. Write one on each line.")


def main(argv: list[str]) -> None:
    parser = OwnFlags(
        "evaluate", f"Sample {IMAGES_PER_PROMPT} images of each prompt, and score them against the photos."
    )
    trained.add_flags(parser, "a run's folder; or any pipeline or LoRA, with --data.instance_data and its prompt")
    parser.add_argument("--prompts", type=Path, metavar="FILE", help="one a line; {subject} stands for the subject")
    parser.add_argument("--grid", metavar="PNG", help="also write the images")
    parser.add_argument("--json", action="store_true", help="print the scores as JSON")
    own, rest = parser.parse_known_args(argv)
    templates = read_prompts(own.prompts) if own.prompts else None
    opened = trained.Trained.open(own, rest, "evaluate", foreign=True)
    job = opened.job
    job.data.check()
    job.scorer.check()
    job.index(OneRank())
    subjects = job.subjects(templates or job.settings.validation.prompts)
    prompts = prompts_of(subjects)
    images = opened.load(prompts).paint(seeds_for(prompts, IMAGES_PER_PROMPT))
    values, encoders = job.scorer.measure(subjects, images), job.scorer.encoder_names
    if own.grid:
        write_atomic(own.grid, grid.grid(Path(own.run).name, images))
    if own.json:
        facts = {"step": opened.saved and opened.saved.step, "images": sum(map(len, images.values()))}
        print(json.dumps({**values, "encoders": {name: encoders[name] for name in values}, **facts}, indent=2))
    else:
        print("\n".join(f"{name:<16}{value:7.3f}  {encoders[name]}" for name, value in values.items()))
