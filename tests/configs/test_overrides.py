"""Whenever a recipe or a default wins over something that the user typed, we say so."""

import re
import shlex

import pytest

WANDB_LOGGER = "--trainer.logger=lightning.pytorch.loggers.WandbLogger"


@pytest.mark.parametrize(
    ("line", "notice"),
    [
        (
            "--config sd15-lora --trainer.max_epochs 2000",
            r"trainer.max_steps is 400 \(the recipe sd15-lora.yaml, line 24\).* 2000 .*add --trainer.max_steps null",
        ),
        ("--trainer.max_epochs 2000 --config sd15-lora", "add --trainer.max_steps null"),
        (
            "--config my.yaml --trainer.max_steps 5000",
            r"max_epochs is 3 \(my.yaml, line 2\).*--trainer.max_epochs null",
        ),
        ("--trainer.max_time 01:00:00:00", "max_steps is 800 by default"),
        ("--config sd15-full --trainer.max_time 01:00:00:00", r"max_steps is 800 \(the recipe"),
        ("--model.lora_rank 4 --config sd15-lora", r"lora_rank is 16 .* not 4 \(the command line\).* config first"),
        ("--config my.yaml --config ddp", r"timeout is 1800.0 .* not 5.0 \(my.yaml, line 3\)"),
        ("--timeout 9 --config my.yaml", r"timeout is 5.0 \(my.yaml, line 3\), not 9.0"),
        ("--samples.prompts+ dog --config demo", r'samples.prompts is .* not ."dog'),
        ("--config sd15-lora --trainer.max_steps 20", "warmup_steps is 50 .* never reaches"),
        ("--config sd15-lora --model.optimizer prodigy", "chosen for adamw.* --model.learning_rate null"),
        ("--config sd15-lora --model.lora_rank null", "chosen for a LoRA"),
        ("--config sd15-full --model.lora_rank 4", "chosen for all weights"),
        ("--model.lr_cycles 3", "no effect unless model.lr_schedule is cosine_with_restarts"),
        ("--model.text_encoder_learning_rate 1e-5", "no effect unless model.train_text_encoder"),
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


def test_a_config_over_a_variable_is_said(parse, said, monkeypatch):
    monkeypatch.setenv("LIT_DREAMBOOTH_OUTPUT_DIR", "gs://mine/run")
    assert parse("--config", "sd15-lora").output_dir == "runs/sd15-lora"
    assert len(said) == 1 and "(LIT_DREAMBOOTH_OUTPUT_DIR)" in said[0] and "as a flag" in said[0]


def test_the_default_of_lightnings_logger_does_not_undo_a_typed_key(parse):
    assert parse(WANDB_LOGGER, "--wandb.log_model=true").wandb.log_model
    assert not parse(WANDB_LOGGER).wandb.log_model
