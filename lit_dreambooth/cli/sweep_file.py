"""A W&B sweep file, as the trials of a search that needs no server.

W&B's own `sweeps` package would do, but it holds numpy below 2 and brings scikit-learn.
"""

import itertools
import json
import math
import random
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lit_dreambooth.cli.arguments import documents, scalars
from lit_dreambooth.cli.arguments.reader import unknown_key
from lit_dreambooth.cli.arguments.sources import Node
from lit_dreambooth.errors import UserError

MOST_TRIALS = 10_000
KEYS = ("method", "metric", "parameters", "command", "program", "run_cap", "early_terminate")
DESCRIPTIONS = ("name", "description", "project", "entity")
PARAMETER_KEYS = ("value", "values", "probabilities", "distribution", "min", "max", "mu", "sigma", "a", "b", "q")
FIXED_KEYS = ("output_dir", "trainer.devices", "trainer.num_nodes")
OUR_PROGRAMS = ("lit-dreambooth", "lit_dreambooth")
LAUNCHING_WORDS = ("${env}", "${interpreter}", "${program}", "python", "python3", "-m", "fit")


def _log_uniform(draws: random.Random, low: float, high: float) -> float:
    return math.exp(draws.uniform(math.log(low), math.log(high)))


DISTRIBUTIONS: dict[str, tuple[Callable[..., float], str, str]] = {
    "int_uniform": (lambda draws, low, high: draws.randint(math.ceil(low), math.floor(high)), "min", "max"),
    "uniform": (random.Random.uniform, "min", "max"),
    "log_uniform": (lambda draws, low, high: math.exp(draws.uniform(low, high)), "min", "max"),
    "log_uniform_values": (_log_uniform, "min", "max"),
    "inv_log_uniform": (lambda draws, low, high: math.exp(-draws.uniform(low, high)), "min", "max"),
    "inv_log_uniform_values": (_log_uniform, "min", "max"),
    "normal": (random.Random.normalvariate, "mu", "sigma"),
    "log_normal": (random.Random.lognormvariate, "mu", "sigma"),
    "beta": (random.Random.betavariate, "a", "b"),
}
"""Each has its draw, and the keys of that draw's two numbers. With `q_` before it, a value is a multiple of `q`."""
DEFAULTS = {"mu": 0, "sigma": 1, "a": 1, "b": 1, "q": 1}


def _mapping(node: Node, what: str, known: tuple[str, ...] | None = None) -> dict[str, Node]:
    if node.pairs is None:
        node.refuse(f"{what} must hold keys and values.")
    found: dict[str, Node] = {}
    for name, inner in node.pairs:
        if known and name not in known:
            inner.refuse(f"{what}: {unknown_key(name, known)}")
        if name in found:
            inner.refuse(f"{what} has {name} twice. Remove one.")
        found[name] = inner
    return found


def _number(node: Node, what: str) -> float:
    found = scalars.number(node.text)
    if found is None or not math.isfinite(found):
        node.refuse(f"{what} is {node.text!r}, but must be a number.")
    return found


def _plain(node: Node) -> Any:
    if node.items is not None:
        return [_plain(item) for item in node.items]
    if node.pairs is not None:
        return {name: _plain(inner) for name, inner in node.pairs}
    return node.text if node.is_quoted else scalars.untyped(node.text)


def _as_flag(node: Node) -> str:
    if not node.is_text:
        return json.dumps(_plain(node), ensure_ascii=False)
    return scalars.flag_text(node.text) if node.is_quoted else node.text or "null"


class Parameter:
    def __init__(self, key: str, node: Node) -> None:
        self.key = key
        self._node = node
        self._given = given = _mapping(node, key, PARAMETER_KEYS)
        if key in FIXED_KEYS:
            node.refuse(f"{key} is the same for all trials. Give it as --{key}.")
        self._values = [given["value"]] if "value" in given else given["values"].items if "values" in given else None
        if not self._values and "values" in given:
            given["values"].refuse(f"{key}: `values` must be a list, as in [4, 8].")
        is_whole = all(name in given and isinstance(scalars.number(given[name].text), int) for name in ("min", "max"))
        self._kind = given["distribution"].text if "distribution" in given else "int_uniform" if is_whole else "uniform"

    def _number(self, name: str) -> float:
        if name in self._given:
            return _number(self._given[name], f"{self.key}: `{name}`")
        if name not in DEFAULTS:
            self._node.refuse(f"{self.key} needs `values`, or `min` and `max`.")
        return DEFAULTS[name]

    def choices(self) -> list[str]:
        if self._values:
            return list(dict.fromkeys(map(_as_flag, self._values)))
        if self._kind in ("int_uniform", "q_uniform"):
            low, high, step = map(self._number, ("min", "max", "q"))
            if step > 0 and 0 <= (high - low) / step < MOST_TRIALS:
                return [f"{low + place * step:.12g}" for place in range(math.floor((high - low) / step + 1e-9) + 1)]
        self._node.refuse(f"A grid needs `values` for {self.key}. List them, or set `method: random`.")

    def draw(self, draws: random.Random) -> str:
        try:
            return self._draw(draws)
        except (ValueError, ArithmeticError) as error:
            self._node.refuse(f"{self.key} cannot be drawn from these numbers ({error}). Check them.")

    def _draw(self, draws: random.Random) -> str:
        if self._values:
            listed = self._given["probabilities"].items if "probabilities" in self._given else None
            weights = [_number(item, f"A probability of {self.key}") for item in listed] if listed else None
            return _as_flag(draws.choices(self._values, weights)[0])
        if self._kind.removeprefix("q_") not in DISTRIBUTIONS:
            self._node.refuse(f"{self.key} has the distribution {self._kind}. Choose from {', '.join(DISTRIBUTIONS)}.")
        draw, *names = DISTRIBUTIONS[self._kind.removeprefix("q_")]
        value = draw(draws, *map(self._number, names))
        if self._kind.startswith("q_"):
            value = round(value / self._number("q")) * self._number("q")
        return str(value) if isinstance(value, int) else f"{value:.6g}"


def _parameters(node: Node, prefix: str = "") -> Iterator[Parameter]:
    for name, inner in _mapping(node, "`parameters`").items():
        if nested := dict(inner.pairs or ()).get("parameters"):
            yield from _parameters(nested, f"{prefix}{name}.")
        else:
            yield Parameter(prefix + name, inner)


def _arguments(given: dict[str, Node]) -> list[str]:
    """Gives the words of the file's command that are arguments of `fit`."""
    if "command" in given and given["command"].items is None:
        given["command"].refuse("`command` must be a list, with one word in each line.")
    words = list(given["command"].items or ()) if "command" in given else []
    launching = [given["program"]] if "program" in given else []
    while words and not words[0].text.startswith(("--", "-c", "${args")):
        launching.append(words.pop(0))
    for word in launching:
        if word.text not in LAUNCHING_WORDS and Path(word.text).name not in OUR_PROGRAMS:
            word.refuse(f"With no server, each trial is `lit-dreambooth fit`, and not {word.text}. Remove that.")
    return [word.text for word in words if not word.text.startswith("${args")]


@dataclass(frozen=True)
class SweepFile:
    arguments: list[str]
    """Every trial has these."""
    trials: list[list[str]]
    """Each has these flags of its own."""
    metric: str | None
    goal: str


def _trials(given: dict[str, Node], path: str, count: int | None) -> list[dict[str, str]]:
    parameters = list(_parameters(given["parameters"]))
    if not parameters:
        given["parameters"].refuse("`parameters` is empty. Add a key, as in `model.lora_rank: {values: [4, 16]}`.")
    cap = int(_number(given["run_cap"], "`run_cap`")) if "run_cap" in given else None
    if cap is not None and not 1 <= cap <= MOST_TRIALS:
        given["run_cap"].refuse(f"`run_cap` must be from 1 to {MOST_TRIALS:,}.")
    count = min(filter(None, (count, cap)), default=None)
    method = given["method"]
    if method.text == "grid":
        grid = itertools.product(*(parameter.choices() for parameter in parameters))
        rows = list(itertools.islice(grid, count or MOST_TRIALS + 1))
        if len(rows) > MOST_TRIALS:
            raise UserError(f"The grid of {path} has over {MOST_TRIALS:,} trials. Make it smaller, or give --count.")
    elif method.text != "random":
        method.refuse(f"With no server, `method` is grid or random, and not {method.text}. Set it to random.")
    elif not count:
        raise UserError(f"{path} is a random search, which has no end. Give --count, or set `run_cap` in it.")
    else:
        # A trial's values depend on nothing but its number, so the same command goes on, also with a higher count.
        rows = [tuple(one.draw(random.Random(f"{number} {one.key}")) for one in parameters) for number in range(count)]
    return [dict(zip((parameter.key for parameter in parameters), row, strict=True)) for row in rows]


def read(path: str, count: int | None) -> SweepFile:
    root = documents.load_file(path)
    given = _mapping(root, "The sweep", KEYS + DESCRIPTIONS)
    for name in ("method", "parameters"):
        if name not in given:
            root.refuse(f"The sweep has no `{name}`. docs/sweeps.md has an example.")
    trials = [[f"--{key}={text}" for key, text in values.items()] for values in _trials(given, path, count)]
    if "early_terminate" in given:
        given["early_terminate"].warn("`early_terminate` needs W&B's server, so every trial runs to its end.")
    if "metric" not in given:
        return SweepFile(_arguments(given), trials, None, "minimize")
    metric = _mapping(given["metric"], "`metric`", ("name", "goal", "target"))
    goal = metric["goal"].text if "goal" in metric else "minimize"
    if "name" not in metric or goal not in ("minimize", "maximize"):
        given["metric"].refuse("`metric` needs a `name`, and its `goal` is minimize or maximize.")
    return SweepFile(_arguments(given), trials, metric["name"].text, goal)
