"""Flags and variables are read as files are, also as `wandb agent` writes them."""

import pytest

from lit_dreambooth.cli import portable
from lit_dreambooth.errors import UserError

LOGGER = "lightning.pytorch.loggers.CSVLogger"


@pytest.mark.parametrize(
    ("argv", "key", "meant"),
    [
        (["--trainer.max_steps", "0100"], "trainer.max_steps", 100),
        (["--trainer.max_steps", "-1"], "trainer.max_steps", -1),
        (["--trainer.precision=fp16"], "trainer.precision", "16-mixed"),
        (["--model.logit_mean", "-1e-1"], "model.logit_mean", -0.1),
        (["--model.compile", "--timeout=5"], "model.compile", True),
        (["--model.lora_rank=4", "--model.lora_targets", "to_q,to_v"], "model.lora_targets", ["to_q", "to_v"]),
        (["--data.trigger", "#sks"], "data.trigger", "#sks"),
        (["--data.trigger", "None"], "data.trigger", None),
        (["--data.trigger", '"None"'], "data.trigger", "None"),
        (["--data.trigger", "1.0"], "data.trigger", "1.0"),
        (["--data.trigger", ""], "data.trigger", ""),
        (["--data.instance_prompt", "[V] dog: a=b"], "data.instance_prompt", "[V] dog: a=b"),
        (["--data.instance_prompt", "--ar 3:2 dog"], "data.instance_prompt", "--ar 3:2 dog"),
        (["--data.background", "#808080"], "data.background", "#808080"),
        (["--data.instance_data", "caf\udce9"], "data.instance_data", "caf\udce9"),
        (["--samples.prompts", "a dog", "--samples.prompts+", "a cat"], "samples.prompts", ["a dog", "a cat"]),
        (["--validation.prompts", "{subject} at sea"], "validation.prompts", ["{subject} at sea"]),
        (["--validation.prompts+", "{subject}"], "validation.prompts", ["{subject}"]),
        (["--samples.prompts", "[V] dog"], "samples.prompts", ["[V] dog"]),
        (["--slurm.options.qos=010", "--slurm.options.hold=true"], "slurm.options", {"qos": "010", "hold": True}),
        (
            ["--model.optimizer_args={a: 1}", "--model.optimizer_args.b=1e-3"],
            "model.optimizer_args",
            {"a": 1, "b": 1e-3},
        ),
        (["--model", "{lora_rank: 010}"], "model.lora_rank", 10),
        (["-c", '{"model.lora_rank": 4}'], "model.lora_rank", 4),
        (["--trainer.logger=false"], "trainer.logger", False),
        (
            [f"--trainer.logger={LOGGER}", "--trainer.logger.save_dir=x", "--trainer.logger.init_args.name=1.10"],
            "trainer.logger.init_args.name",
            "1.10",
        ),
    ],
)
def test_a_flag_is_what_was_meant(parse, argv, key, meant):
    value = parse(*argv)[key]
    assert value == meant and type(value) is type(meant)


@pytest.mark.parametrize(
    ("argv", "words"),
    [
        (["--data.instance_prompt", "a", "photo"], "'photo' belongs to no flag.* quotes around a text with spaces"),
        (["--samples.prompts", "a dog", "a cat"], "write a list as"),
        (["model.lora_rank=4"], "two plain hyphens: --model.lora_rank"),
        (["\u2014config", "demo"], "two plain hyphens: --config"),
        (["--config", "demo", "my.yaml"], "--config before each"),
        (["--timeout=5", " "], "space after the"),
        (["--model.lora-rank=4"], "Did you mean model.lora_rank"),
        (["--model.lora_rank"], "--model.lora_rank has no value"),
        (["--config"], "--config has no value"),
        (["--model.lora_rank", ""], "model.lora_rank is '', but must be an integer"),
        (["--output_dir", ""], "output_dir is empty"),
        (["--timeout+=5"], "timeout is no list"),
        (["--timeout.x=5"], "Unknown key timeout.x"),
        (["--model", "sdxl"], "--model.KEY VALUE"),
        (["--samples.prompts", "['a', 'b'"], "samples.prompts cannot be read"),
    ],
)
def test_a_wrong_flag_is_refused_with_the_fix(parse, argv, words):
    with pytest.raises(UserError, match=words):
        parse(*argv)


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("model.min_snr_gamma", None),
        ("data.class_prompt", None),
        ("model.train_text_encoder", False),
        ("model.learning_rate", 1e-05),
        ("model.lora_rank", 8.0),
        ("trainer.devices", 2.0),
        ("trainer.precision", 16.0),
        ("slurm.gpu_type", "3090"),
        ("samples.prompts", ["it's", 'a "b" it\'s', "a \\(b\\)", "{x}: \U0001f436"]),
        ("model.optimizer_args", {"betas": [0.9, 0.99], "clip": None, "decouple": True}),
    ],
)
def test_a_value_as_the_agent_passes_it(parse, monkeypatch, key, value):
    monkeypatch.setenv("WANDB_SWEEP_ID", "sweep")
    section, name = key.split(".")
    assert parse(f"--{key}={value}")[key] == value
    assert parse(f"--{section}={ {name: value} }")[key] == value


def test_flags_add_subjects_and_classes(parse):
    config = parse(
        "--data.subjects+={instance_data: a}",
        "--data.subjects+={instance_data: b}",
        "--data.subjects.repeats=03",
        "--trainer.callbacks+=lightning.pytorch.callbacks.LearningRateMonitor",
        "--trainer.callbacks.logging_interval=step",
        "--trainer.strategy=lit_dreambooth.parallel.ddp.DDP",
        "--trainer.strategy.bucket_cap_mb=50.0",
    )
    assert [(one.instance_data, one.repeats) for one in config.data.subjects] == [("a", None), ("b", 3)]
    assert config.trainer.callbacks[0].init_args.logging_interval == "step"
    assert config.trainer.strategy.init_args.bucket_cap_mb == 50


def test_variables_come_before_configs_and_flags(parse, said, monkeypatch):
    monkeypatch.setenv("LIT_DREAMBOOTH_CONFIG", "sd15-lora")
    monkeypatch.setenv("LIT_DREAMBOOTH_MODEL__LORA_RANK", "010")
    monkeypatch.setenv("LIT_DREAMBOOTH_MODEL__MIN_SNR_GAMMA", "None")
    monkeypatch.setenv("LIT_DREAMBOOTH_CHECKPOINT_EVERY", "7")
    monkeypatch.setenv("LIT_DREAMBOOTH_DEBUG", "0")
    config = parse("--checkpoint_every=9")
    assert (config.model.lora_rank, config.model.min_snr_gamma, config.model.warmup_steps) == (10, None, 50)
    assert config.checkpoint_every == 9
    assert not said


def test_a_wrong_variable_is_named(parse, monkeypatch):
    monkeypatch.setenv("LIT_DREAMBOOTH_MODEL_LORA_RANK", "4")
    with pytest.raises(UserError, match=r"^LIT_DREAMBOOTH_MODEL_LORA_RANK.*model.lora_rank\?"):
        parse()
    monkeypatch.setenv("LIT_DREAMBOOTH_MODEL__LORA_RANK", "many")
    with pytest.raises(UserError, match=r"^LIT_DREAMBOOTH_MODEL__LORA_RANK: model.lora_rank is 'many'"):
        parse()


def test_the_flags_for_a_cluster_give_the_same_config(parse, cli):
    text = """
data: {trigger: "None", class_prompt: "null", instance_prompt: "#1 [dog]", subjects: [{instance_data: 007}]}
model: {max_grad_norm: null, optimizer_args: {eps: 1e-8}}
samples: {prompts: ["None", "a \\\\(b\\\\)"]}
slurm: {account: 0123, options: {qos: 010}}
trainer: {strategy: {class_path: lit_dreambooth.parallel.fsdp.FSDP}, devices: [0, 1], max_time: 00:01:00:00}
"""
    parsed = cli(file=text)
    assert parse(*portable.as_flags(parsed.changed())) == parsed.config


@pytest.mark.parametrize(
    ("argv", "words"),
    [
        (["--config=demo", "--help"], "--trainer.max_time"),
        (["--trainer.logger.help", LOGGER], "--trainer.logger.save_dir"),
        (["--data.subjects.help"], "--data.subjects.instance_data"),
    ],
)
def test_the_full_help_has_lightnings_keys_and_a_classs_arguments(parse, capsys, argv, words):
    with pytest.raises(SystemExit, match="0"):
        parse(*argv)
    assert words in capsys.readouterr().out
