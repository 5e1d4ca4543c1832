"""`lit-dreambooth compare`: runs side by side, on one page."""

import argparse
import gc
import posixpath
from typing import Any

from lit_dreambooth.cli import opening
from lit_dreambooth.cli.commands import parsers, sampling
from lit_dreambooth.cli.opening import Opened
from lit_dreambooth.errors import UserError
from lit_dreambooth.quality import comparing, evaluations, ranking, subjects
from lit_dreambooth.quality.choosing import split_choice
from lit_dreambooth.quality.comparing import Compared, Ranking
from lit_dreambooth.quality.history import History
from lit_dreambooth.quality.page import Picture
from lit_dreambooth.run import Run, checkpoint, saved_config
from lit_dreambooth.system import console, gpu

HEAD_BYTES = 8192
MOST_RANKED_SHOWN = 8
MOST_STEPS_SHOWN = 8
FILE_KEYS = (
    *("model.base", "model.vae", "model.text_encoders", "model.lora_init", "model.frozen_lora", "start_from"),
    *("data.instance_data", "data.class_data", "data.mask_data", "data.reference_data"),
    *("trainer.max_steps", "trainer.precision", "sync"),
)
"""These also decide what is trained, and only the saved config has them."""


def _destination(location: str) -> tuple[Run, str]:
    """Gives the folder, and the file's name in it. Only an earlier comparison is replaced."""
    folder, name = posixpath.split(location)
    out = Run(folder or ".", "--out")
    if not name.endswith((".html", ".htm")):
        raise UserError(f"--out is {location}, but must name an HTML file, such as compare.html.")
    out.check_writable()
    if out.exists(name) and comparing.HEADING.encode() not in (out.head(name, HEAD_BYTES) or b""):
        out.refuse([name])
    return out, name


def _usual_prompts(runs: list[Opened]) -> list[str]:
    """Gives those that any of the runs sampled or was scored on, or else those that they were trained with."""
    found = [entry.prompt for one in runs for entry in one.settings.samples.entries]
    for one in runs:
        found += [prompt for some in History.read(one.run).protocol.get("prompts", ()) for prompt in some]
    return list(dict.fromkeys(filter(None, found))) or list(dict.fromkeys(one.model.card.prompts[0] for one in runs))


def _keys(own: argparse.Namespace, opened: Opened) -> dict[str, Any]:
    """A key that is newer than the run has its default."""
    assert opened.saved is not None
    config = saved_config.read(opened.run) or {}
    samples = sampling.settings_for(own, opened)
    defaults = {
        f"{owner.section}.{name}": parameter.default
        for owner in (opened.module, opened.data)
        for name, parameter in owner.parameters_of_keys().items()
        if name not in owner.free_keys
    }
    return {
        **defaults,
        **opened.saved.manifest["config"],
        **{key: saved_config.get(config, key) for key in FILE_KEYS},
        **{f"samples.{name}": getattr(samples, name) for name in ("steps", "guidance_scale", "sampler", "base")},
    }


def _short_names(runs: list[Run]) -> list[str]:
    """Leaves out the folders that all runs lie in."""
    common = posixpath.commonpath(
        [posixpath.dirname(run.root) for run in runs] if not any(run.is_remote for run in runs) else [""]
    )
    return [posixpath.relpath(run.root, common) if common else run.name for run in runs]


def _open(own: argparse.Namespace, rest: list[str], location: str, which: str) -> Opened:
    chosen = argparse.Namespace(run=location, checkpoint=which, ema=False, base=own.base)
    return opening.open_model(chosen, rest, "compare")


def _ranked(own: argparse.Namespace, rest: list[str]) -> tuple[list[Opened], Ranking]:
    if stepped := [one for one in own.runs if split_choice(one)[0] != one]:
        raise UserError(f"--rank_by ranks whole runs, and {stepped[0]} names a step. Leave one of the two out.")
    goal = own.goal or ("minimize" if own.rank_by.endswith("loss") else "maximize")
    ranked = ranking.rank([Run(location) for location in own.runs], own.rank_by, goal)
    with console.only_errors():
        runs = [_open(own, rest, one.run.location, one.checkpoint) for one in ranked]
    names = _short_names([one.run for one in runs])
    differing = comparing.differing([_keys(own, one) for one in runs])
    return runs[:MOST_RANKED_SHOWN], Ranking(own.rank_by, names, [one.value for one in ranked], differing)


def main(argv: list[str]) -> None:
    own, rest = parsers.compare().parse_known_args(argv)
    strengths = list(dict.fromkeys(own.lora_scale or [1.0]))
    if len(own.runs) == 1 and not own.rank_by and split_choice(own.runs[0])[0] == own.runs[0]:
        steps = subjects.spread(checkpoint.steps(Run(own.runs[0])), MOST_STEPS_SHOWN)
        own.runs = [f"{own.runs[0]}:{step}" for step in steps] or own.runs
    if len(own.runs) * len(strengths) < 2 and not own.rank_by:
        raise UserError(
            "Give two runs or more, or a run that has kept several steps, or several strengths as in --lora_scale "
            "0.7,1. RUN:STEP names a step."
        )
    if own.goal and not own.rank_by:
        raise UserError("--goal says how to rank. Give --rank_by too.")
    out, name = _destination(own.out)
    templates = sampling.asked_prompts(own)
    order = None
    if own.rank_by:
        runs, order = _ranked(own, rest)
        print(console.printable("\n".join(order.lines())), flush=True)
    else:
        runs = [_open(own, rest, *split_choice(location)) for location in own.runs]
    prompts = runs[0].module.sampling.with_subject(templates or _usual_prompts(runs))
    compared = []
    for title, opened in zip(_short_names([one.run for one in runs]), runs, strict=True):
        saved = opened.saved
        assert saved is not None
        by_strength = {one: sampling.sample(own, opened, prompts, one) for one in strengths}
        pictures = {
            f"{prompt}, at strength {one:g}" if strengths[1:] else prompt: list(map(Picture.of, images[prompt]))
            for prompt in dict.fromkeys(prompts)
            for one, images in by_strength.items()
        }
        scores = History.read(opened.run), pictures, saved.manifest, evaluations.read(saved)
        compared.append(Compared(title, saved.step, _keys(own, opened), *scores))
        del opened.model.network  # The next run needs its room.
        gc.collect()
        gpu.empty_cache()
    out.write(name, comparing.build(compared, sampling.seeds_of(own), order))
    print(f"{out.name}/{name}")
