"""Training converges, and the scores and a sweep tell good settings from bad, in the demo's drawn world."""

import json
import os
import statistics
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


def draw(run, prompts, lora=False):
    pipeline = reference.load(ROOT / "lit_dreambooth/demo/base" if lora else run / "model")
    if lora:
        pipeline.load_lora_weights(run / "model")
    generator = torch.Generator().manual_seed(0)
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


@pytest.mark.slow
def test_overfitting_shows_and_the_best_checkpoint_is_not_the_last(demo, served, tmp_path):
    for name in encoders.REAL.values():
        served(name)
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
def test_a_sweep_by_wandbs_agent_beats_a_poor_start_by_more_than_seeds_differ(command, served, tmp_path):
    """DINOv2 hardly tells 32 px drawings apart, so likeness is judged by a CLIP of the drawn world."""
    judges = encoders.write_drawn_clip(tmp_path / "clip") | {"validation.text_image_encoder": served(encoders.SIGLIP)}
    config = yaml.safe_load((ROOT / "configs/demo.yaml").read_text()) | {"output_dir": "runs"}
    (tmp_path / "my.yaml").write_text(yaml.safe_dump(config | SCORED | judges | {"validation.every": 300}))
    command("fetch", "--config", tmp_path / "my.yaml").wait().succeeded()
    env = {
        **os.environ,
        "PYTHONPATH": f"{ROOT}:{ROOT}/tools:{ROOT}/tools/rigs",
        "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
    }
    code = f"from tests.test_drawn_world import sweep; sweep({str(tmp_path)!r})"
    done = offline(sys.executable, "-c", code, env=env, timeout=1800)
    exits, scores = zip(*json.loads(done.stdout.splitlines()[-1]), strict=True)
    assert exits == ([0],) * 6 and max(scores) > scores[0] + 0.1
    runs = [tmp_path / f"runs/trial-t{number}" for number in range(1, 7)]
    assert [report(run)["data"]["cache"]["encoded_images"] for run in runs[1:]] == [0] * 5

    best, again = runs[scores.index(max(scores))], []
    for seed in range(1, 5):
        settings = {"seed_everything": seed, "output_dir": tmp_path / f"seed-{seed}", "wandb.project": None}
        command("fit", "--config", best / "config.yaml", *flags(settings)).wait().succeeded()
        again.append(json.loads((settings["output_dir"] / "validation.json").read_text())["steps"]["300"]["score"])
    print(f"Trials: {scores}. The best with other seeds: {again}.")
    assert min(again) > scores[0] + 3 * statistics.stdev(again)
    for run, subjects in ((runs[0], range(2)), (best, range(8, 13))):  # The pictures agree with the score.
        assert (
            sum(map(world.shows_subject, draw(run, ["a sks ball on grass", "a sks ball in snow"] * 6, lora=True)))
            in subjects
        )
