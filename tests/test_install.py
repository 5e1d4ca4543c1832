"""The ways to install, and the pages on installing and troubleshooting."""

import ast
import os
import re
import shutil
import subprocess
import sys
import tomllib
from importlib.metadata import packages_distributions

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from lit_dreambooth.clusters import hardware
from tests.running import ROOT

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
PAGE = (ROOT / "docs/install.md").read_text()
TESTED_TORCH = re.search(r"^ARG TORCH=(.*)", (ROOT / "Dockerfile").read_text(), re.M)[1]


def package_nodes():
    for file in (ROOT / "lit_dreambooth").rglob("*.py"):
        yield from ast.walk(ast.parse(file.read_text()))


@pytest.fixture
def setup(tmp_path):
    """Runs tools/setup beside a pip that lists `installed`, and returns what that pip was last told to install."""
    (tmp_path / "tools").mkdir()
    script = shutil.copy(ROOT / "tools/setup", tmp_path / "tools")
    shutil.copy(ROOT / "pyproject.toml", tmp_path)
    (tmp_path / ".venv/bin").mkdir(parents=True)
    pip = tmp_path / ".venv/bin/pip"
    pip.write_text('#!/bin/sh\nif [ $1 = list ]; then echo "$INSTALLED"; else echo "$@" > asked; fi')
    pip.chmod(0o755)

    def run(*extras, installed="", **variables):
        (tmp_path / "asked").write_text("")
        subprocess.run([script, *extras], env={**os.environ, "TORCH": "", "INSTALLED": installed, **variables})
        return (tmp_path / "asked").read_text().split()

    return run


def test_setup_the_image_and_the_page_take_the_same_torch(setup):
    assert f"torch=={TESTED_TORCH}" in setup()
    assert f"pip install . torch=={TESTED_TORCH}" in PAGE


def test_setup_takes_another_torch_when_asked_and_then_keeps_it(setup):
    assert setup() and not setup()
    assert "torch==2.9.1" in setup(installed=f"torch=={TESTED_TORCH}", TORCH="2.9.1")
    assert {"torch==2.13.0+cu126", ".[dev]"} <= set(setup("dev", installed="torch==2.13.0+cu126\ntorchmetrics==1.9"))


def test_setup_refuses_an_old_python_before_it_makes_anything(setup, tmp_path, capfd):
    shutil.rmtree(tmp_path / ".venv")
    assert not setup(PYTHON="false") and not (tmp_path / ".venv").exists()
    assert "PYTHON=python3.12" in capfd.readouterr().err


def test_the_page_has_the_command_for_old_cards_and_every_extra():
    assert hardware.INSTALL_FOR_CUDA_12 in PAGE
    torch = next(one for one in map(Requirement, PROJECT["dependencies"]) if one.name == "torch")
    assert hardware.INSTALL_FOR_CUDA_12.partition("==")[2] in torch.specifier
    assert [extra for extra in PROJECT["optional-dependencies"] if f"`{extra}`" not in PAGE] == []


def test_every_library_that_the_package_imports_is_declared():
    extras = [one for name, some in PROJECT["optional-dependencies"].items() if name != "dev" for one in some]
    declared = {canonicalize_name(Requirement(one).name) for one in [*PROJECT["dependencies"], *extras]}
    imported = set()
    for node in package_nodes():
        if isinstance(node, ast.Import):
            imported.update(alias.name.partition(".")[0] for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            imported.add(node.module.partition(".")[0])
    providers = packages_distributions()
    for module in imported - {"lit_dreambooth", *sys.stdlib_module_names}:
        assert declared & set(map(canonicalize_name, providers.get(module, [module]))), module


def test_the_troubleshooting_page_quotes_real_messages():
    texts = "\n".join(str(node.value) for node in package_nodes() if isinstance(node, ast.Constant))
    rows = [line for line in (ROOT / "docs/troubleshooting.md").read_text().splitlines() if line.startswith("|")]
    quotes = re.findall("“(.*?)”", "\n".join(rows))
    assert quotes and [quote for quote in quotes if quote not in texts] == []
