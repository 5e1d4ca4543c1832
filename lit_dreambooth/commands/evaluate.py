"""`lit-dreambooth evaluate`: the DreamBooth paper's metrics."""

import argparse
import json
import posixpath
import re
from pathlib import Path

from lit_dreambooth.callbacks.side_files import read_report
from lit_dreambooth.cli import opening
from lit_dreambooth.cli.arguments import OwnFlags
from lit_dreambooth.cli.opening import Opened
from lit_dreambooth.data import captions
from lit_dreambooth.data.limits import BadSample
from lit_dreambooth.errors import UserError
from lit_dreambooth.fitting.evaluation import Evaluation, generate
from lit_dreambooth.quality import grid
from lit_dreambooth.quality.history import History
from lit_dreambooth.quality.scoring import SCORE, score
from lit_dreambooth.quality.subjects import prompts_of
from lit_dreambooth.run import Run, checkpoint, names, recognition
from lit_dreambooth.training.generation import seeds_for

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


def _grid_destination(location: str) -> tuple[Run, str]:
    """Gives the folder, and the file's name in it. Only an earlier grid is replaced."""
    folder, name = posixpath.split(location)
    out = Run(folder or ".", "--grid")
    out.check_writable()
    if out.exists(name) and not recognition.is_grid(out.head(name, recognition.HEAD_BYTES)):
        out.refuse([name])
    return out, name


def _open(own: argparse.Namespace, rest: list[str], foreign: bool) -> tuple[Opened, Evaluation]:
    opened = opening.open_model(own, rest, "evaluate", foreign)
    evaluation = Evaluation(opened.trainer)
    opened.trainer.data.check()
    evaluation.scorer.check()
    opened.trainer.index_alone()
    return opened, evaluation


def _score_step(opened: Opened, evaluation: Evaluation, history: History, step: int) -> None:
    run = opened.trainer.run
    if evaluation.protocol() != history.protocol:
        raise UserError(
            "--skipped: the prompts, sampling or encoders are not those of the run's own scores, so the two could not "
            "be compared. Leave those keys as the run had them, or score one step with --checkpoint."
        )
    opened.load(evaluation.prompts)
    images = generate(opened.trainer, seeds_for(evaluation.prompts, evaluation.settings.images_per_prompt))
    values = evaluation.scorer.measure(evaluation.scored_subjects, images)
    values[SCORE] = score(values, history.steps.get(0, values))
    history.add(step, values)
    run.write(names.grid_file("validation", step), grid.grid(f"Step {step:,}", images))
    history.write(run)


def _score_skipped(own: argparse.Namespace, rest: list[str]) -> None:
    """Scores the steps as the run would have, and brings its reports up to date."""
    if own.prompts or own.subject or own.grid or own.ema or own.checkpoint != "last":
        raise UserError(
            "--skipped scores as the run did. Leave out --prompts, --subject, --grid, --ema and --checkpoint."
        )
    run = Run(own.run)
    if not run.is_run:
        raise UserError(f"{run.name} is no run, so it skipped no validation. Give the output_dir of a `fit`.")
    run.lock()
    try:
        history = History.read(run)
        for step in sorted(set(history.waiting_steps) & set(checkpoint.steps(run))):
            which = argparse.Namespace(run=own.run, checkpoint=str(step), ema=False)
            opened, evaluation = _open(which, rest, foreign=False)
            opened.trainer.run = run
            _score_step(opened, evaluation, history, step)
            if report := read_report(run):
                run.write(names.REPORT, json.dumps(report | history.summary(), indent=2).encode())
            opened.trainer.spend(report.get("seconds", {}))
            evaluation.write_report_page(checkpoint.steps(run)[-1])
    finally:
        run.unlock()
    if not history.steps:
        raise UserError(f"{run.name} has no scores. Leave out --skipped, or train with validation.every.")
    if own.json:
        print(json.dumps(history.stored(), indent=2))
        return
    for step, values in history.steps.items():
        print(f"step {step:<11,}{values[SCORE]:7.3f}{'  (best)' if step == history.best else ''}")


def main(argv: list[str]) -> None:
    parser = OwnFlags(
        "evaluate", f"Sample {IMAGES_PER_PROMPT} images of each prompt, and score them against the photos."
    )
    opening.add_flags(parser, "This is a run, or any pipeline or LoRA with --data.instance_data and its prompt.")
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
    own, rest = parser.parse_known_args(argv)
    if own.skipped:
        return _score_skipped(own, rest)
    templates = read_prompts(own.prompts) if own.prompts else None
    destination = _grid_destination(own.grid) if own.grid else None
    opened, evaluation = _open(own, rest, foreign=True)
    subjects = evaluation.subjects(templates or evaluation.settings.prompts, own.subject)
    if any(subject.is_guessed for subject in subjects):
        raise UserError(
            "The prompts hold {subject}, but these images have captions and no trigger or instance prompt, so the "
            "subject's words are unknown. Give them, as in --subject 'sks dog'."
        )
    prompts = prompts_of(subjects)
    opened.load(prompts)
    images = generate(opened.trainer, seeds_for(prompts, IMAGES_PER_PROMPT))
    values = evaluation.scorer.measure(subjects, images)
    encoders = evaluation.scorer.encoder_names
    if destination:
        out, name = destination
        out.write(name, grid.grid(Path(own.run).name, images))
    if own.json:
        facts = {"step": opened.saved and opened.saved.step, "images": sum(map(len, images.values()))}
        print(json.dumps({**values, "encoders": {name: encoders[name] for name in values}, **facts}, indent=2))
    else:
        print("\n".join(f"{name:<16}{value:7.3f}  {encoders[name]}" for name, value in values.items()))
