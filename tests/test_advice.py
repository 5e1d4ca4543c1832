"""What `doctor` advises, `fit` accepts, and it fits. `sbatch` and `vertex` make the same checks. None needs the hub."""

import json
import random
import shlex
from functools import partial

import pytest

import true_size
from lit_dreambooth import preflight
from lit_dreambooth.cli.lightning_cli import DreamBoothCLI
from lit_dreambooth.clusters import hardware
from lit_dreambooth.planning import cards
from lit_dreambooth.planning.choosing import Chooser, Room
from lit_dreambooth.weights import outlines
from lit_dreambooth.weights.opening import open_family
from tests import hooks
from tests.running import ROOT, flags
from tests.test_twin_training import CONFIGS, RECIPES
from write_outlines import DISTILLED, LAYOUT_OF

GIB = 2**30
PUBLISHED = [name for name in RECIPES if name != "demo"]


@pytest.fixture(scope="module")
def unplugged(command, tmp_path_factory):
    """unplugged("doctor", ...) runs a command with an empty cache, and ends it at any attempt to connect."""
    empty = {"HF_HOME": tmp_path_factory.mktemp("no-models")}
    return lambda *argv: command(*argv, env=empty, before=hooks.refuse_connections).wait()


@pytest.fixture
def job(mixed_photos, tmp_path):
    return flags({"data.instance_data": mixed_photos, "output_dir": tmp_path / "run"})


def check_as_fit_would(command_line, gpu, host_gib):
    """Makes fit's own checks, and its own plan, for that GPU."""
    card = cards.find(gpu)
    parsed = DreamBoothCLI(shlex.split(command_line)[2:])
    trainer = parsed.build_elsewhere("bf16-mixed" if card.capability >= (8, 0) else "16-mixed")
    trainer.module.spec.may_outline = True
    devices = hardware.count(parsed.config.trainer.devices)
    preflight.check(trainer, devices, nodes=1)
    trainer.index_alone()
    choice = Chooser(trainer.sizing, Room("cuda", card.memory, host_gib * GIB, devices)).choose()
    trainer.module.spec.follow(choice.plan)
    preflight.check_strategy(trainer, devices)
    assert choice.fits


def drawn_jobs(count):
    draw = random.Random(23).choice
    gpus = ["T4", "RTX3060", "RTX4090", "L40S", "H100"]
    return [(draw(PUBLISHED), draw(gpus), draw([1, 2, 4, 8]), draw([32, 64, 512])) for _ in range(count)]


REPORTED = [("flux-lora", "H100", 4, 512), ("flux-full", "H100", 4, 512), ("z-image-lora", "T4", 1, 64)]
JOBS = drawn_jobs(24)
IN_CI = [REPORTED[0], REPORTED[2], *JOBS[:3]]


@pytest.mark.parametrize(("recipe", "gpu", "devices", "host_gib"), [*REPORTED, *JOBS])
@pytest.mark.slow(but=["-".join(map(str, job)) for job in IN_CI])
def test_fit_accepts_what_doctor_advises_and_it_fits(unplugged, job, recipe, gpu, devices, host_gib):
    hardware_flags = flags({"gpu": gpu, "device_count": devices, "host_memory": f"{host_gib}GB"})
    result = unplugged("doctor", "--json", "--config", recipe, *job, *hardware_flags)
    found = json.loads(result.stdout)
    if not found["advised"]:
        assert result.status == 2 and found["problems"] and (recipe, gpu, devices, host_gib) not in REPORTED
        return
    assert found["advised"]["total_seconds"] > 0
    check_as_fit_would(found["advised"]["command"], gpu, host_gib)
    for fix in found["memory"]["fixes"]:
        given = ["lit-dreambooth", "fit", "--config", recipe, *job, f"--trainer.devices={devices}"]
        check_as_fit_would(f"{shlex.join(given)} {fix['settings']}", gpu, host_gib)


def test_a_recipe_is_sized_with_no_images_on_a_gpu_as_people_name_it(unplugged, tmp_path):
    asked = ["--config", "flux2-klein-lora", f"--output_dir={tmp_path}", "--data.class_prompt", "a dog"]
    *_, time, use = unplugged("doctor", *asked, "--gpu", "rtx 4060 ti 16gb").succeeded().stdout.splitlines()
    assert time.startswith("Time:     about") and all(part in time for part in ("training", "class images", "samples"))
    assert shlex.split(use)[1:9] == ["lit-dreambooth", "fit", *asked, "--data.instance_data"]


def test_the_whole_time_counts_steps_class_images_and_grids(command, usual, tmp_path):
    """A step of 6 images takes 6 s, so with all weights a forward pass takes a third of a second."""
    settings = {**usual, "output_dir": tmp_path, "step_seconds": 6, "samples.prompts": ["a", "b"], "samples.steps": 5}
    speed = json.loads(command("doctor", "--json", *flags(settings)).wait().succeeded().stdout)["speed"]
    guided = 2 / 3
    wanted = {"training": 4 * 6, "class images": 3 * 2 * guided, "samples": 2 * 2 * 5 * guided}
    assert speed["seconds_by_activity"] == pytest.approx(wanted)
    assert speed["total_seconds"] == pytest.approx(sum(wanted.values()))


def test_a_gpu_that_is_just_large_enough_or_just_too_small_gets_one_answer(unplugged, job):
    ask = partial(unplugged, "doctor", "--config=sd15-lora", *job, "--data.micro_batch_size=1")
    refused = ask("--device_memory=1GB", "--json")
    least = json.loads(refused.stdout)["memory"]["peak_bytes"] / GIB
    enough, too_small = (ask(f"--device_memory={share * least:.3f}GB") for share in (1.02, 0.98))
    assert enough.status == 0 and ": it fits" in enough.stdout and "No setting" not in enough.stdout + enough.stderr
    assert too_small.status == 2 and "No setting" in too_small.stderr
    assert "it fits" not in too_small.stdout and "Use:" not in too_small.stdout


@pytest.mark.parametrize(
    ("name", "known"),
    [
        ("4070", "RTX4070"),
        ("NVIDIA GeForce RTX 4070 Ti SUPER", "RTX4070TiSuper"),
        ("RTX 3060 12GB", "RTX3060"),
        ("4060ti 16G", "RTX4060Ti-16GB"),
        ("Tesla T4", "T4"),
        ("A10G", "A10G"),
        ("NVIDIA A100-SXM4-80GB", "A100-80GB"),
        ("NVIDIA A100-PCIE-40GB", "A100"),
        ("NVIDIA H100 80GB HBM3", "H100"),
        ("NVIDIA H100 PCIe", "H100-PCIe"),
        ("NVIDIA_H100_MEGA_80GB", "H100"),
        ("NVIDIA RTX 6000 Ada Generation", "RTX6000Ada"),
        ("RTX 4090 Laptop GPU", None),
        ("RTX 3060 8GB", None),
    ],
)
def test_a_gpu_is_found_by_the_names_that_people_use(name, known):
    assert cards.find(name) is cards.CARDS.get(known)


def test_every_recipes_base_has_an_outline_and_a_gated_one_is_marked():
    for recipe in PUBLISHED:
        base = CONFIGS[recipe]["model"]["base"]
        assert outlines.Outline(CONFIGS[recipe].get("samples", {}).get("base") or base).index
        assert outlines.is_gated(base) == ("gated" in (ROOT / f"configs/{recipe}.yaml").read_text())


@pytest.mark.parametrize("base", LAYOUT_OF | DISTILLED)
@pytest.mark.slow("*[!B]")
def test_an_outline_has_the_configs_of_its_layout(base, tmp_path):
    family = open_family(str(true_size.write((LAYOUT_OF | DISTILLED)[base], tmp_path)))
    outlined = type(family)(outlines.Outline(base), None, None)
    for component, config in outlined.configs.items():
        assert {key: family.configs[component].get(key, value) for key, value in config.items()} == config
    assert outlined.models == family.models and outlined.is_distilled == (base in DISTILLED)


def directive(script, name):
    return next((line.partition("=")[2] for line in script.splitlines() if line.startswith(f"#SBATCH --{name}=")), None)


def test_sbatch_asks_for_the_ram_that_the_plan_needs(unplugged, job):
    """FLUX.1's blocks take 22 GB."""
    ask = partial(unplugged, "sbatch", "--dry_run", "--config=flux-lora", *job)
    on_any, on_h100 = (directive(ask(*more).succeeded().stdout, "mem") for more in ([], ["--slurm.gpu_type=h100"]))
    assert int(on_h100[:-1]) < 22 < int(on_any[:-1]) < 36


@pytest.mark.slow
def test_sbatch_takes_a_job_that_fits_the_larger_gpu_of_its_name(unplugged, job):
    ask = partial(unplugged, "sbatch", "--dry_run", "--config=sdxl-full", "--model.weights_dtype=fp32", *job)
    assert "fits only the larger a100, which has 79.1 GB" in ask("--slurm.gpu_type=a100").succeeded().stderr
    assert "which has 39.4 GB" in ask("--slurm.gpu_type=a100-40gb").stderr


@pytest.mark.parametrize(
    ("more", "said"),
    [
        (["--config=sd15-lora", "--trainer.devices=4"], "too few for 4 devices"),
        (["--config=sd15-full", "--model.weights_dtype=fp32", "--slurm.gpu_type=rtx3060"], "which has 11.6 GB"),
    ],
    ids=["the batch", "the memory"],
)
def test_sbatch_refuses_what_doctor_rejects_even_in_a_dry_run(unplugged, job, more, said):
    result = unplugged("sbatch", "--dry_run", *more, *job)
    assert (result.status, result.stdout) == (2, "") and said in result.stderr
