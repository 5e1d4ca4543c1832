"""A program that uses release 0.1's `Job` finds what it found with that release."""

import json
import runpy
import sys
from functools import partial

from tests.running import ROOT, flags

FOUND_WITH_THE_RELEASE = {
    "resolution": [32, 32, 32],
    "rate": 1e-3,
    "images": [6, 6, 6, 6],
    "grids": [["samples", 0], ["samples", 4]],
    "steps": [4, 4, 4],
    "prompts": ["a thing"],
    "same image": True,
    "data": 3,
}


def _run(argv):
    sys.argv[1:] = argv
    runpy.run_path(str(ROOT / "tests/stored/program-of-release-0.1.py"))


def test_it_finds_the_same(command, usual, tmp_path):
    argv = flags({**usual, "output_dir": tmp_path, "samples.prompts": ["a thing"], "samples.steps": 2})
    printed = command(program=partial(_run, argv)).wait().succeeded().stdout
    assert json.loads(printed) == FOUND_WITH_THE_RELEASE
