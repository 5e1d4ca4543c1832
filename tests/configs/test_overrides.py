"""Whenever a recipe or a default would win over something that the user typed, it gives way, or we say so."""

import re
import shlex
import shutil

import pytest
import yaml

from lit_dreambooth.errors import UserError
from tests.running import ROOT

WANDB_LOGGER = "--trainer.logger=lightning.pytorch.loggers.WandbLogger"


@pytest.mark.parametrize(
    ("line", "notice"),
    [
        (
            "--config my.yaml --trainer.max_steps 5000",
            r"max_epochs is 3 \(my.yaml, line 2\).*--trainer.max_epochs null",
        ),
        ("--trainer.max_time 01:00:00:00", "max_steps is 800 by default"),
        ("--config sd15-full --trainer.max_time 01:00:00:00", r"max_steps is 800 \(the recipe"),
        ("--config my.yaml --config ddp", r"timeout is 1800.0 .* not 5.0 \(my.yaml, line 3\)"),
        ("--timeout 9 --config my.yaml", r"timeout is 5.0 \(my.yaml, line 3\), not 9.0"),
        ("--samples.prompts+ dog --config demo", r'samples.prompts is .* not ."dog'),
        ("--config sd15-lora --trainer.max_steps 20", "warmup_steps is 50 .* never reaches"),
        ("--model.lr_cycles 3 --model.lr_schedule linear", "no effect unless model.lr_schedule is cosine_with"),
        ("--slurm.time 10", "slurm.time has no effect here. It is for `lit-dreambooth sbatch`"),
        ("--data.num_class_images 50", "no effect unless data.class_prompt"),
        ("--data.keep_tags 1", "no effect unless data.shuffle_tags"),
        ("--sync powersgd", "no effect unless trainer.devices"),
        ("--wandb.offline true", "no effect unless wandb.project"),
        (f"{WANDB_LOGGER} --trainer.logger.save_dir logs", "save_dir is not used"),
    ],
)
def test_it_is_said(parse, said, tmp_path, line, notice):
    (tmp_path / "my.yaml").write_text("trainer:\n  max_epochs: 3\ntimeout: 5\n")
    parse(*shlex.split(line))
    assert len(said) == 1 and re.search(notice, said[0]), said


@pytest.mark.parametrize(
    "line",
    [
        "--config sd15-lora --trainer.max_epochs 2000 --trainer.max_steps null",
        "--config sd15-lora --trainer.max_steps 2000 --model.lora_rank 4 --model.optimizer adamw8bit",
        "--config sd15-lora --model.optimizer prodigy --model.learning_rate null",
        "--model.lora_rank 16 --config sd15-lora",
        "--model.lora_rank 4 --config sd15-lora --model.lora_rank 8",
        "--config flux-full --config tensor-parallel --config validation",
        "--trainer.max_epochs 5 --trainer.max_steps 100 --trainer.max_time 00:01:00:00",
        "--sync local --sync_period 4 --trainer.devices 2",
    ],
)
def test_nothing_is_said_where_the_user_wins(parse, said, line):
    parse(*shlex.split(line))
    assert not said


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("--model.lora_rank 4 --config sd15-lora", r"lora_rank is 16 .* not 4 \(the command line\).* config first"),
        ("--model.lr_cycles 3", "no effect unless model.lr_schedule is cosine_with_restarts"),
        ("--model.text_encoder_learning_rate 1e-5", "no effect unless model.train_text_encoder"),
        ("--model.prior prediction", "no effect unless data.class_prompt"),
        ("--config sd15-lora --model.huber_c 0.5", "no effect unless model.loss"),
    ],
)
def test_a_new_run_that_would_train_otherwise_than_typed_is_refused(parse, said, monkeypatch, tmp_path, line, cause):
    with pytest.raises(UserError, match=cause):
        parse(*shlex.split(line))
    parse(*shlex.split(line), "--output_dir", str(shutil.copytree(ROOT / "tests/stored/run-v1", tmp_path / "begun")))
    assert re.search(cause, said[-1])
    monkeypatch.setenv("WANDB_SWEEP_ID", "one")
    parse(*shlex.split(line))


@pytest.mark.parametrize(
    ("line", "key", "value"),
    [
        ("--config sd15-lora --model.optimizer prodigy", "model.learning_rate", None),
        ("--config sd15-lora --model.optimizer dadaptation.DAdaptAdam", "model.learning_rate", None),
        ("--config sd15-lora --model.optimizer prodigy --model.learning_rate 0.5", "model.learning_rate", 0.5),
        ("--config sd15-lora --model.optimizer adamw8bit", "model.learning_rate", 1e-4),
        ("--config sd15-lora --model.lora_rank null", "model.learning_rate", None),
        ("--config sd15-full --model.lora_rank 4", "model.learning_rate", None),
        ("--config sd15-lora --trainer.max_epochs 2000", "trainer.max_steps", -1),
        ("--trainer.max_epochs 2000 --config sd15-lora", "trainer.max_steps", -1),
    ],
)
def test_a_recipes_value_gives_way_where_it_no_longer_suits(parse, said, line, key, value):
    assert parse(*shlex.split(line))[key] == value and not said


def test_a_run_that_began_with_such_a_value_keeps_it(parse, tmp_path):
    run = shutil.copytree(ROOT / "tests/stored/run-v1", tmp_path / "begun")
    saved = yaml.safe_load((run / "config.yaml").read_text())
    saved["model"] |= {"optimizer": "sgd", "learning_rate": 1e-4}
    (run / "config.yaml").write_text(yaml.safe_dump(saved))
    assert parse("--config=sd15-lora", "--model.optimizer=sgd", f"--output_dir={run}").model.learning_rate == 1e-4


def test_a_job_elsewhere_is_not_refused_for_a_key_that_is_off_on_purpose(parse, cli):
    parsed = cli("--model.loss=mse", file="model: {loss: huber, huber_c: 0.5}")
    assert parse(*(f"--{key}={text}" for key, text in parsed.changed().items())).model.huber_c == 0.5


def test_a_replaced_secret_is_not_shown(parse, said):
    parse("--model.optimizer_args.api_key=s3cr3t", "--config", "my.yaml", file="model: {optimizer_args: {eps: 1}}")
    assert len(said) == 1 and "s3cr3t" not in said[0]


def test_a_config_over_a_variable_is_said(parse, said, monkeypatch):
    monkeypatch.setenv("LIT_DREAMBOOTH_OUTPUT_DIR", "gs://mine/run")
    assert parse("--config", "sd15-lora").output_dir == "runs/sd15-lora"
    assert len(said) == 1 and "(LIT_DREAMBOOTH_OUTPUT_DIR)" in said[0] and "as a flag" in said[0]


def test_the_default_of_lightnings_logger_does_not_undo_a_typed_key(parse):
    assert parse(WANDB_LOGGER, "--wandb.log_model=true").wandb.log_model
    assert not parse(WANDB_LOGGER).wandb.log_model
