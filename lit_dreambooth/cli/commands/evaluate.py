"""`lit-dreambooth evaluate`: the DreamBooth paper's metrics."""

import argparse
import json
import posixpath
from collections.abc import Mapping, Sequence
from pathlib import Path

from PIL.Image import Image

from lit_dreambooth.adapters.strength import at_strength
from lit_dreambooth.callbacks.side_files import read_report
from lit_dreambooth.cli import opening
from lit_dreambooth.cli.commands import parsers
from lit_dreambooth.cli.commands.parsers import IMAGES_PER_PROMPT
from lit_dreambooth.cli.commands.sampling import read_prompts
from lit_dreambooth.cli.opening import Opened
from lit_dreambooth.errors import UserError
from lit_dreambooth.model.evaluation import Evaluation
from lit_dreambooth.quality import evaluations, grid
from lit_dreambooth.quality.edits import references_of
from lit_dreambooth.quality.history import History
from lit_dreambooth.quality.report import Facts, drawn
from lit_dreambooth.quality.scoring import SCORE
from lit_dreambooth.quality.subjects import ScoredSubject
from lit_dreambooth.run import Run, checkpoint, names, recognition
from lit_dreambooth.system import console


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
    evaluation = Evaluation(opened.model, opened.module.sampling, opened.data, opened.settings)
    opened.data.check()
    evaluation.scorer.check()
    opened.data.index(**vars(opened.module.data_needs()))
    return opened, evaluation


def _score_step(run: Run, opened: Opened, evaluation: Evaluation, history: History, step: int) -> None:
    if evaluation.protocol() != history.protocol:
        raise UserError(
            "--skipped: the prompts, sampling or encoders are not those of the run's own scores, so the two could not "
            "be compared. Leave those keys as the run had them, or score one step with --checkpoint."
        )
    seeds, pairs = evaluation.seeds(), evaluation.scored_pairs
    opened.load(list(seeds), edits=pairs)
    images = evaluation.generate(seeds, edits=pairs)
    history.add_scored(step, *evaluation.scorer.measure_each(evaluation.scored_subjects, images, pairs=pairs))
    run.write(names.grid_file("validation", step), drawn(run, "validation", step, f"Step {step:,}", images, pairs))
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
            _score_step(run, opened, evaluation, history, step)
            if report := read_report(run):
                run.write(names.REPORT, json.dumps(report | history.summary(), indent=2).encode())
            assert opened.saved is not None
            warnings = opened.saved.manifest.get("warnings", [])  # The report's own still speak of the skip.
            newest = next(checkpoint.readable(run))
            facts = Facts(newest.step, report.get("seconds", {}), warnings, "finished" if report else "stopped")
            past = {"origin": newest.manifest.get("start_from"), "changes": newest.manifest.get("changes", [])}
            evaluation.write_report_page(run, facts._replace(**past))
    finally:
        run.unlock()
    if not history.steps:
        raise UserError(f"{run.name} has no scores. Leave out --skipped, or train with validation.every.")
    if own.json:
        print(json.dumps(history.stored(), indent=2))
        return
    for step, values in history.steps.items():
        print(f"step {step:<11,}{values[SCORE]:7.3f}{'  (best)' if step == history.best else ''}")


def _class_images_of_base(
    opened: Opened, evaluation: Evaluation, seeds: Mapping[str, Sequence[int]]
) -> dict[str, list[Image]]:
    """A whole pipeline from elsewhere has no known base, so its own images stand in, and it loses nothing for drift."""
    model = opened.model
    if not seeds or not (model.spec.lora or opened.saved):
        return {}
    if model.spec.lora:
        with at_strength(model.network, 0):
            return evaluation.generate(seeds)
    del model.network
    opened.load(list(seeds), weights={})
    return evaluation.generate(seeds)


def _measure(
    opened: Opened, evaluation: Evaluation, subjects: Sequence[ScoredSubject]
) -> tuple[History, dict[str, list[Image]]]:
    """Gives the images, and the model's scores as those of step 1. Of step 0, only PRES is the base's."""
    seeds, pairs = evaluation.seeds(subjects, IMAGES_PER_PROMPT), evaluation.scored_pairs
    opened.load(list(seeds), edits=pairs)
    images = evaluation.generate(seeds, edits=pairs)
    of_base = _class_images_of_base(
        opened, evaluation, {one.class_prompt: seeds[one.class_prompt] for one in subjects if one.class_prompt}
    )
    history = History()
    if of_base:
        history.add_scored(0, *evaluation.scorer.measure_each(subjects, images | of_base))
    history.add_scored(1, *evaluation.scorer.measure_each(subjects, images, pairs=pairs))
    return history, images


def _print_text(
    values: Mapping[str, float], each: Mapping[str, Mapping[str, float]], encoders: Mapping[str, str]
) -> None:
    for name, value in {SCORE: values[SCORE], **values}.items():
        print(f"{name:<16}{value:7.3f}  {encoders.get(name, '')}".rstrip())
    for name, own in each.items():
        print(f"{name}: {', '.join(f'{metric} {own[metric]:.3f}' for metric in (SCORE, 'dino', 'clip_t'))}")


def main(argv: list[str]) -> None:
    own, rest = parsers.evaluate().parse_known_args(argv)
    if own.skipped:
        return _score_skipped(own, rest)
    templates = read_prompts(own.prompts) if own.prompts else None
    destination = _grid_destination(own.grid) if own.grid else None
    opened, evaluation = _open(own, rest, foreign=True)
    subjects = evaluation.subjects(templates or evaluation.settings.prompts, own.subject)
    if any(subject.is_guessed for subject in subjects):
        raise UserError(
            "The prompts hold {subject} or [trigger], but these images have captions and no trigger or instance "
            "prompt, so the subject's words are unknown. Give them, as in --subject 'sks dog'."
        )
    if own.subject and subjects and all(subject.name != own.subject for subject in subjects):
        raise UserError(
            f"--subject is for images that have only captions, and these have the prompt {subjects[0].name!r}. "
            "Leave it out, or give other words as --data.instance_prompt."
        )
    history, images = _measure(opened, evaluation, subjects)
    values = history.steps[1] | ({"pres_of_base": history.steps[0]["pres"]} if 0 in history.steps else {})
    each = history.subjects.get(1, {})
    encoders = {name: encoder for name, encoder in evaluation.scorer.encoder_names.items() if name in values}
    if opened.saved and not own.ema:
        protocol = evaluation.protocol() | {"prompts": list(images), "images_per_prompt": IMAGES_PER_PROMPT}
        try:
            evaluations.save(opened.saved, protocol, values)
        except (OSError, UserError) as error:
            console.log.warning(f"The scores are not kept for `compare`, since the run cannot be written to ({error}).")
    if destination:
        out, name = destination
        out.write(name, grid.grid(Path(own.run).name, images, references_of(evaluation.scored_pairs)))
    if own.json:
        facts = {"step": opened.saved and opened.saved.step, "images": sum(map(len, images.values()))}
        by_subject = {"subjects": each} if each else {}
        print(json.dumps({**values, **by_subject, "encoders": encoders, **facts}, indent=2))
    else:
        _print_text(values, each, encoders)
