"""The package's shape and promises: layers, recipes and installation."""

import ast
import graphlib
import os
import re
import shutil
import subprocess
import sys
import sysconfig

import pytest

import config_reference
from lit_dreambooth.cli.lightning_cli import DreamBoothCLI
from lit_dreambooth.planning import cards
from lit_dreambooth.planning.choosing import Chooser, Room
from tests import manual
from tests.running import ROOT, flags, report
from tests.test_twin_training import RECIPES, stand_ins

GIB = 2**30
PACKAGE = ROOT / "lit_dreambooth"
ARCHITECTURE = (ROOT / "docs/architecture.md").read_text()
ROWS = re.findall(r"^1\. (`.*)$", ARCHITECTURE.partition("## Layers")[2], re.M)
LAYERS = [re.findall(r"`(\w+)(?:\.py|/)`", row) for row in ROWS]
"""The rows of the architecture page's list of layers."""
ONE_PART = {"families", "weights"}


def name_of(file):
    return ".".join(file.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")


def imports(file):
    """Gives the package's modules that the file imports, also inside a function or for a type checker alone."""
    for node in ast.walk(ast.parse(file.read_text())):
        if isinstance(node, ast.ImportFrom) and node.module.startswith("lit_dreambooth"):
            for alias in node.names:
                if alias.name != "__version__":
                    whole = f"{node.module}.{alias.name}"
                    yield whole if whole in FILES else node.module


FILES = {name_of(file): file for file in PACKAGE.rglob("*.py")}


def test_the_architecture_page_lists_every_top_level_part():
    parts = {path.stem for path in PACKAGE.iterdir() if path.suffix == ".py" or (path / "__init__.py").exists()}
    assert sorted(name for row in LAYERS for name in row) == sorted(parts)


def test_imports_only_go_down():
    depth = {name: number for number, names in enumerate(LAYERS) for name in names}
    for file in set(FILES.values()) - {PACKAGE / "__init__.py"}:
        own = file.relative_to(PACKAGE).parts[0].removesuffix(".py")
        others = {name.split(".")[1] for name in imports(file)} - {own}
        assert not [name for name in others if depth[name] <= depth[own] and {own, name} != ONE_PART], file


def test_no_imports_form_a_circle():
    graphlib.TopologicalSorter({name: set(imports(file)) - {name} for name, file in FILES.items()}).prepare()


def test_the_config_reference_is_up_to_date():
    assert config_reference.PAGE.read_text() == config_reference.page()


@pytest.mark.parametrize(
    "file", sorted(set(ROOT.glob("configs/*.yaml")) - {ROOT / "configs/sweep.yaml"}), ids=lambda file: file.stem
)
def test_every_shipped_config_passes_doctor_on_a_small_model(command, usual, tiny_base, tmp_path, file):
    models = {"model.base": tiny_base("flux" if file.stem in ("tensor-parallel", "pipeline") else "sd1")}
    small = {
        **usual,
        **(stand_ins(file.stem, tiny_base) if file.stem in RECIPES else models),
        "data.resolution": 32,
        "output_dir": tmp_path,
        "validation.every": None,
    }
    small |= {"model.lora_rank": 2} if file.stem == "fast" else {}
    small |= {"validation.patience": None, "device_count": 2, "step_seconds": 1}
    assert "Memory:" in command("doctor", "--config", file.stem, *flags(small)).wait().succeeded().stdout


def test_the_manual_has_a_gpu_for_every_recipe():
    assert {row.recipe for row in manual.recipe_rows()} == set(RECIPES) - {"demo"}


def plan_for(recipe, room):
    prior = [] if recipe == "sdxl-full-10gb" else ["--data.class_prompt=a dog"]
    trainer = DreamBoothCLI([f"--config={recipe}", *prior]).build_elsewhere()
    trainer.module.spec.may_outline = True
    return Chooser(trainer.sizing, room, trainer.module.model.square).choose()


@pytest.mark.slow
@pytest.mark.parametrize("row", manual.recipe_rows(), ids=lambda row: row.recipe)
def test_the_planner_fits_each_recipe_to_the_manuals_gpu(row):
    choice = plan_for(row.recipe, Room("cuda", cards.find(row.gpu).memory, row.ram * GIB, row.devices))
    assert choice.fits and choice.peak / GIB == pytest.approx(row.peak, rel=0.25)


@pytest.mark.slow
@pytest.mark.parametrize("recipe", [name for name in RECIPES if name.endswith("-lora")])
def test_on_80_gb_a_lora_takes_no_saving_that_it_can_do_without(recipe):
    plan = plan_for(recipe, Room("cuda", 80 * GIB, 64 * GIB)).plan
    assert set(plan.in_use()) == ({"gradient_checkpointing", "keep_attention"} if recipe == "flux2-dev-lora" else set())


def test_installed_from_a_git_url_it_trains_with_a_shipped_config(tmp_path):
    """pip builds a wheel on the way. The libraries are this environment's own."""
    source = tmp_path / "source"
    for name in ("lit_dreambooth", "configs"):
        shutil.copytree(ROOT / name, source / name)
    for name in ("pyproject.toml", "README.md", ".gitignore"):
        shutil.copy(ROOT / name, source)
    commit = "git init -q && git add -A && git -c user.name=test -c user.email=test@example.com commit -qm all"
    subprocess.run(commit, shell=True, cwd=source, check=True)
    site = tmp_path / "site"
    subprocess.run(
        [sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--target", site, f"git+file://{source}"],
        check=True,
    )
    shutil.rmtree(source)
    assert sum(file.stat().st_size for file in site.glob("lit_dreambooth/demo/base/**/*.*")) < 8e6
    env = {**os.environ, "PYTHONPATH": f"{site}:{sysconfig.get_path('purelib')}"}
    short = flags({"trainer.max_steps": 2, "data.num_class_images": 2, "samples.images_per_prompt": 1})
    command = [sys.executable, "-S", site / "bin/lit-dreambooth", "fit", "--config", "configs/demo.yaml", *short]
    subprocess.run(command, cwd=tmp_path, env=env, check=True)
    assert report(tmp_path / "runs/demo")["steps"] == 2
