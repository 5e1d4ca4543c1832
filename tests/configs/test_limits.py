"""Every number and size has a stated limit, and is refused quickly beyond it."""

import argparse
import math
import os
import re
import resource
import subprocess
import sys
from contextlib import suppress
from importlib import import_module
from typing import get_type_hints
from unittest import mock

import pytest

from lit_dreambooth.__main__ import COMMANDS
from lit_dreambooth.cli import early
from lit_dreambooth.cli.arguments import documents
from lit_dreambooth.cli.arguments.scalars import Allowed
from lit_dreambooth.cli.commands import flags
from lit_dreambooth.data.checked_keys import Subject
from lit_dreambooth.errors import UserError
from lit_dreambooth.job import options
from lit_dreambooth.parallel import strategy_names
from lit_dreambooth.settings import limits
from tests.running import ROOT, metrics

CLASS_OF = {"bucket_cap_mb": "ddp.DDP", "tensor_parallel_size": "fsdp.FSDP", "stages": "pipeline.Pipeline"}
NEEDED_BY = {"model.lokr_factor": ["--model.adapter=lokr"], "model.lora_conv_alpha": ["--model.lora_conv_rank=1"]}


def is_numeric(hint):
    return bool(Allowed.of(hint).types & {int, float})


def test_no_numeric_key_lacks_a_limit(cli):
    numeric = {key for key, hint in cli().reader.hints.items() if is_numeric(hint)}
    numeric |= {f"data.{name}" for name, hint in get_type_hints(Subject).items() if is_numeric(hint)}
    for kind, _ in strategy_names.NAMES.values():
        arguments = get_type_hints(kind.__init__)
        numeric |= {f"trainer.strategy.init_args.{name}" for name, hint in arguments.items() if is_numeric(hint)}
    numeric -= {f"trainer.{name}" for name in options.REFUSED_TRAINER_KEYS}  # They only take their defaults.
    numeric -= {"slurm.account", "config_version"}  # One is a name, and a later version is refused.
    assert numeric == set(limits.LIMITS)
    assert all(math.isfinite(allowed.low + allowed.high) for allowed in limits.LIMITS.values())


@pytest.mark.parametrize("key", limits.LIMITS)
def test_a_key_takes_its_limit_and_no_more(parse, key):
    allowed = limits.LIMITS[key]
    needed = ["--model.lora_rank=1", "--validation.every=1", *NEEDED_BY.get(key, [])]
    needed += [
        "--data.class_prompt=a",
        "--model.train_text_encoder",
        "--model.lr_schedule=linear",
        "--model.loss=huber",
    ]
    if kind := CLASS_OF.get(key.rpartition(".")[2]):
        needed.append(f"--trainer.strategy=lit_dreambooth.parallel.{kind}")
    most = 0.999 if allowed.excludes_high else allowed.high
    assert parse(*needed, f"--{key}={most}")[key] == most
    for beyond in (max(allowed.high + 1, allowed.high * 2), allowed.low - 3):
        with pytest.raises(UserError, match=f"^{key} is .*, but must be {allowed}".replace("+", r"\+")):
            parse(*needed, f"--{key}={beyond}")


@pytest.mark.parametrize(
    ("flag", "words"),
    [
        ("--data.subjects=[{instance_data: a, num_class_images: 1e8}]", r"subjects\[0\].num_class_images .* at most"),
        ("--trainer.devices=" + str(list(range(2000))), "at most 1,024"),
        ("--trainer.max_time={days: 10000000000}", "at most 999,999,999 days"),
        ("--config_version=2", "later release"),
        ("--timeout=" + "9" * 5000, "must be a number"),
        ("--data.instance_prompt=" + "a" * 100_001, "limit of 100,000"),
        ("--samples.prompts=" + str(["a"] * 10_001), "limit of 10,000"),
        ("--model.optimizer_args=" + "{a: " * 2000 + "}" * 2000, "limit of 32 levels"),
        ("--trainer.callbacks.x=" + "[" * 2000 + "]" * 2000, "limit of 32 levels"),
    ],
    ids=lambda text: text[:24],
)
def test_other_sizes(parse, flag, words):
    with pytest.raises(UserError, match=words):
        parse(flag)


def bomb(first, line):
    return f"a0: &a0 {first}\n" + "".join(f"a{n}: &a{n} {line.replace('@', f'*a{n - 1}')}\n" for n in range(1, 40))


def limit_the_process():
    """These are the process's own time and memory, so a busy machine does not change the result."""
    resource.setrlimit(resource.RLIMIT_CPU, (5, 5))
    resource.setrlimit(resource.RLIMIT_AS, (2 * 10**9, 2 * 10**9))


def refused_in_a_limited_process(*argv):
    command = [sys.executable, "-X", "importtime", "-m", "lit_dreambooth", *argv]
    done = subprocess.run(command, cwd=ROOT, preexec_fn=limit_the_process, capture_output=True, text=True)
    assert done.returncode == 2, done.stderr[-2000:]
    assert not re.search(r"\| +torch$", done.stderr, re.MULTILINE)
    return done.stderr.splitlines()[-1]


OVERSIZE = {
    "deep lists": ("model: " + "[" * 2000 + "]" * 2000, "line 1: model passes the limit of 32 levels"),
    "deep keys": ("".join(" " * n + "a:\n" for n in range(2000)), "passes the limit of 32 levels"),
    "aliases": (bomb("[x, x]", "[@, @, @]"), "limit of 100,000 keys and values"),
    "merges": (bomb("{x: 1}", "{<<: [@, @]}"), "limit of 100,000 keys and values"),
    "aliased text": (bomb("x" * 10**5, "[@, @]"), "limit of 4 MiB of text"),
    "deep aliases": (bomb("x", "[" * 30 + "@" + "]" * 30), "limit of 32 levels"),
    "an alias in itself": ("model: &a {optimizer_args: *a}", "limit of 32 levels"),
    "many values": ("a: b\n" * 500_000, "limit of 100,000 keys and values"),
    "itself": ("config: my.yaml", "no config names itself"),
    "20 GB": (None, "limit of 4 MiB"),
    "steps": ("samples:\n  steps: 2000", "line 2: samples.steps is 2000, but must be at least 1 and at most 1,000"),
    "seed": ("seed_everything: 12345678901", "at most 4,294,967,295"),
    "batch": ("data: {global_batch_size: 1e8}", "at most 65,536"),
    "rank": ("model: {lora_rank: 100000000}", "at most 8,192"),
    "count": ("data: {num_class_images: 100000000}", "at most 1,000,000"),
    "a subject's count": ("data: {subjects: [{instance_data: a, repeats: 1e8}]}", "at most 10,000"),
    "devices": ("trainer: {devices: '100000000'}", "at most 1,024"),
    "long text": ("data: {trigger: " + "a" * 10**6 + "}", "data.trigger passes the limit of 100,000 characters"),
    "long list": ("samples: {prompts: [" + "a," * 20_000 + "]}", "limit of 10,000"),
}


@pytest.mark.parametrize("name", OVERSIZE)
def test_an_oversize_config_is_refused_within_5_seconds_and_2_gb(tmp_path, name):
    text, words = OVERSIZE[name]
    path = tmp_path / "my.yaml"
    path.write_text(text or "")
    if text is None:
        os.truncate(path, 20 * 10**9)
    message = refused_in_a_limited_process("fit", "--config", path)
    assert words in message and "my.yaml" in message


def test_a_pipe_can_be_read_before_the_imports_and_after(parse):
    reading, writing = os.pipe()
    os.write(writing, b"timeout: 5")
    os.close(writing)
    argv = [f"--config=/dev/fd/{reading}"]
    early.answer("fit", argv)
    assert parse(*argv).timeout == 5
    os.close(reading)


def refusal(kind):
    with pytest.raises(argparse.ArgumentTypeError) as raised:
        kind("9" * 30)
    return str(raised.value)


@pytest.mark.parametrize("name", [name for name in COMMANDS if name != "fit"])
def test_no_numeric_flag_lacks_a_limit(monkeypatch, name):
    """`fit` has only the config's keys."""
    parsers = []
    monkeypatch.setattr(argparse.ArgumentParser, "print_help", lambda parser, *_: parsers.append(parser))
    with pytest.raises(SystemExit), mock.patch.dict(os.environ):
        import_module(f"lit_dreambooth.cli.commands.{name}").main(["--help"])
    unlimited = []
    for action in parsers[0]._actions:
        for text in ("9" * 30, "9" * 30 + "GB", "inf", "nan") if action.type else ():
            with suppress(argparse.ArgumentTypeError, ValueError):
                if not isinstance(action.type(text), str | os.PathLike):
                    unlimited.append((action.dest, text))
    assert not unlimited
    kinds = {action.option_strings[0]: action.type for action in parsers[0]._actions if action.option_strings}
    for flag, kind in flags.TYPES.get(name, {}).items():
        assert refusal(kind) == refusal(kinds[flag])


@pytest.mark.parametrize(
    "line",
    [
        "generate run --prompt dog --out x --count 100000000",
        "generate run --prompt dog --out x --size 512 100000000",
        "pack photos shards --workers 100000000",
        "doctor --device_count 100000000",
        "sbatch --count=100000000",
        "inspect --data.resolution 1e8",
        "fit --data.subjects=[{instance_data:\ta,num_class_images:\t1e8}]",
    ],
)
def test_an_oversize_flag_is_refused_within_5_seconds_and_2_gb(line):
    assert "at most" in refused_in_a_limited_process(*line.split(" "))


def test_the_manual_states_each_limit():
    page = (ROOT / "docs/configs.md").read_text()
    rows = [line.split("|")[1:3] for line in page.splitlines() if line.startswith("| `")]
    stated = {key.strip(" `"): limit.strip() for keys, limit in rows for key in keys.split(",")}
    assert {key: stated.get(key) for key in limits.LIMITS} == {key: str(one) for key, one in limits.LIMITS.items()}
    for size in (documents.MAX_VALUES, documents.MAX_DEPTH, documents.MAX_ITEMS, documents.MAX_TEXT_CHARACTERS):
        assert f"| {size:,} " in page


def test_a_run_with_each_harmless_key_at_its_limit_trains(fit):
    keys = "seed_everything timeout checkpoint_every checkpoint_every_minutes keep_checkpoints samples.every "
    keys += "trainer.max_steps trainer.log_every_n_steps model.warmup_steps model.max_grad_norm data.cache_limit_gb"
    settings = {key: limits.LIMITS[key].high for key in keys.split()}
    assert len(metrics(fit({**settings, "trainer.max_epochs": 1}).run)) >= 1
