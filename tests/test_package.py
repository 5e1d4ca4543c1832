"""The package's shape and promises: layers, recipes and installation."""

import ast
import os
import re
import shutil
import subprocess
import sys
import sysconfig

import pytest

import config_reference
import peak_memory
from lit_dreambooth.sizing.choosing import Chooser, Room
from tests.language_flows.pipelines import case
from tests.running import ROOT, flags, report
from tests.test_twin_training import RECIPES, stand_ins

GIB = 2**30
CARD_ROW = r"^\| `([\w-]+)` \|.*?\| (?:(\d+) . )?(\d+) \| (\d+) \|.*\| ([\d.]+) \| ([\d.]+) \|$"
CARDS = {name: figures for name, *figures in re.findall(CARD_ROW, (ROOT / "docs/photos.md").read_text(), re.M)}
"""The manual gives each recipe's devices, its card and host, and its peaks on them."""
COUNTED_IN_CI = ("flux2-klein-lora",)
PACKAGE = ROOT / "lit_dreambooth"
ARCHITECTURE = (ROOT / "docs/architecture.md").read_text()
ROWS = re.findall(r"^\| (`\w+(?:\.py|/)`.*?) \|", ARCHITECTURE.partition("## Stored formats")[0], re.M)
LAYERS = [re.findall(r"`(\w+)(?:\.py|/)`", row) for row in ROWS]
"""The rows of the architecture page's table of parts."""


def imports(file):
    for node in ast.walk(ast.parse(file.read_text())):
        if isinstance(node, ast.ImportFrom) and node.module.startswith("lit_dreambooth"):
            yield from (f"{node.module}.{alias.name}".split(".")[1] for alias in node.names)


def test_the_architecture_page_lists_every_top_level_part():
    parts = {path.stem for path in PACKAGE.iterdir() if path.suffix == ".py" or (path / "__init__.py").exists()}
    assert sorted(name for row in LAYERS for name in row) == sorted(parts)


def test_imports_only_go_down():
    depth = {name: number for number, names in enumerate(LAYERS) for name in names} | {"__version__": len(LAYERS)}
    for file in set(PACKAGE.rglob("*.py")) - {PACKAGE / "__init__.py"}:
        own = file.relative_to(PACKAGE).parts[0].removesuffix(".py")
        assert not [other for other in imports(file) if other != own and depth[other] <= depth[own]], file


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
    small |= {"validation.patience": None, "device_count": 2, "step_seconds": 1}
    assert "Memory:" in command("doctor", "--config", file.stem, *flags(small)).wait().succeeded().stdout


def test_the_manual_has_a_card_for_every_recipe():
    assert set(CARDS) == {file.stem for file in ROOT.glob("configs/*.yaml") if "  base:" in file.read_text()} - {"demo"}


def model_of(recipe):
    name = re.sub(r"(-turbo)?-(lora|full|captions).*", "", recipe)
    return "sd35" if name == "sd3" else name


@pytest.mark.parametrize(
    ("model", "recipe"), [case(model_of(name), name, is_slow=name not in COUNTED_IN_CI) for name in CARDS]
)
def test_recipes_fit_their_cards_at_true_size(tmp_path, model, recipe):
    devices, card, host, peak, on_host = (float(figure or 1) for figure in CARDS[recipe])
    found = peak_memory.count(peak_memory.trainer_for(model, [recipe], tmp_path), int(devices), card * GIB, host * GIB)
    assert found.choice.fits and found.peak + peak_memory.SPARE_BYTES < card * GIB, found.stages
    assert (found.peak / GIB, found.host_bytes / GIB) == pytest.approx((peak, on_host), abs=0.1)
    assert found.choice.peak == pytest.approx(found.peak + peak_memory.SPARE_BYTES, rel=0.2)


@pytest.mark.slow
@pytest.mark.parametrize(("model", "recipe"), [case(model_of(name), name) for name in CARDS if name.endswith("-lora")])
def test_on_80_gb_a_lora_takes_no_saving_that_it_can_do_without(tmp_path, model, recipe):
    sizing = peak_memory.trainer_for(model, [recipe], tmp_path).sizing
    plan = Chooser(sizing, Room("cuda", 80 * GIB, 64 * GIB), (1024, 1024)).choose().plan
    assert plan.in_use() == ({"gradient_checkpointing": True} if recipe == "flux2-dev-lora" else {})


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
