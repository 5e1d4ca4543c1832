"""Training converges, and the scores and a sweep tell good settings from bad, in the demo's drawn world."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import yaml

import drawn_world as world
from tests import encoders, reference
from tests.running import ROOT, flags, offline, report
from tests.wandb_server import wandb_service

NEW_SETTINGS = [setting for setting in world.SETTINGS if setting not in world.SUBJECT_SETTINGS]


def draw(run, prompts):
    pipeline, generator = reference.load(run / "model"), torch.Generator().manual_seed(0)
    return pipeline(prompts, num_inference_steps=10, guidance_scale=2, generator=generator).images


@pytest.fixture(scope="module")
def demo(command, tmp_path_factory):
    def run(settings):
        folder = tmp_path_factory.mktemp("demo")
        command("fit", "--config=configs/demo.yaml", *flags({**settings, "output_dir": folder})).wait().succeeded()
        return folder

    return run


def test_the_subject_is_learned_and_prior_preservation_keeps_the_class(demo):
    kept, lost = demo({}), demo({"data.class_prompt": None})
    images = draw(kept, [f"a sks ball {setting}" for setting in NEW_SETTINGS * 6])
    assert sum(world.colour_of(image) == "subject" or world.shows_subject(image) for image in images) >= 12
    assert (
        sum(world.setting_of(image) == setting for image, setting in zip(images, NEW_SETTINGS * 6, strict=True)) >= 20
    )
    with_prior, without = (draw(run, ["a ball"] * 24) for run in (kept, lost))
    assert len(set(map(world.colour_of, with_prior))) >= 6
    assert sum(map(world.shows_subject, with_prior)) <= 2 and sum(map(world.shows_subject, without)) >= 12


SCORED = {
    **encoders.REAL,
    "validation.prompts": ["a sks ball in snow", "a sks ball at night"],
    "validation.class_prompt": "a ball",
    "validation.images_per_prompt": 3,
    "validation.max_share": 1,
    "samples.prompts": [],
}


def test_overfitting_shows_and_the_best_checkpoint_is_not_the_last(demo, tmp_path):
    held_out = world.write_folder(tmp_path / "new", world.subject_pictures(16, seed=9))
    one = world.write_folder(tmp_path / "two", world.subject_pictures(2, seed=2))
    hard = {
        "data.instance_data": one,
        "data.class_prompt": None,
        "model.learning_rate": 1e-3,
        "model.warmup_steps": 200,
        "model.lr_schedule": "constant",
    }
    run = demo({**SCORED, **hard, "validation.data": held_out, "validation.every": 40, "trainer.max_steps": 200})
    scores = json.loads((run / "validation.json").read_text())["steps"]
    best, last = scores[str(report(run)["best_step"])], scores["200"]
    print(scores)
    assert best["score"] > last["score"] + 0.03 and last["div"] < best["div"] / 2
    assert last["copy"] > scores["0"]["copy"] and last["pres"] > scores["0"]["pres"] + 0.1
    assert last["loss"] > min(values["loss"] for values in scores.values())


def sweep(folder):
    """Runs inside a network namespace. The stand-in hands out six trials over the shipped sweep's parameters."""
    shipped = yaml.safe_load((ROOT / "configs/sweep.yaml").read_text())
    trials = [
        dict(zip(shipped["parameters"], values, strict=True))
        for values in [
            (2e-5, 4.0, False, 1.0, None),
            (1e-4, 8.0, True, 0.25, 5),
            (3e-4, 4.0, True, 1.0, None),
            (1e-3, 16.0, False, 0.5, 5),
            (6e-4, 32.0, True, 1.0, None),
            (1e-3, 32.0, True, 0.5, None),
        ]
    ]
    with wandb_service(yaml.safe_dump(shipped), trials) as service:
        env = {**os.environ, **service.environment, "HOME": folder}
        subprocess.run(
            ["wandb", "agent", "--forward-signals", "--count=6", "team/project/s"], env=env, cwd=folder, check=True
        )
    metric = shipped["metric"]["name"]
    print(
        json.dumps([[run["exits"], max(row.get(metric, 0) for row in run["history"])] for run in service.runs.values()])
    )


@pytest.mark.slow
def test_a_sweep_by_wandbs_agent_beats_a_poor_start(command, tmp_path):
    config = yaml.safe_load((ROOT / "configs/demo.yaml").read_text()) | {"output_dir": "runs"}
    (tmp_path / "my.yaml").write_text(yaml.safe_dump(config | SCORED | {"trainer.max_steps": 100}))
    command("fetch", "--config", tmp_path / "my.yaml", "--validation.every=1").wait().succeeded()
    env = {
        **os.environ,
        "PYTHONPATH": f"{ROOT}:{ROOT}/tools",
        "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
    }
    done = offline(sys.executable, "-c", f"from tests.test_drawn_world import sweep; sweep({str(tmp_path)!r})", env=env)
    exits, scores = zip(*json.loads(done.stdout.splitlines()[-1]), strict=True)
    print(scores)
    assert exits == ([0],) * 6 and max(scores) > scores[0] + 0.1
    caches = [report(tmp_path / f"runs/trial-t{n}")["data"]["cache"]["encoded_images"] for n in range(1, 7)]
    assert caches[1:] == [0] * 5
