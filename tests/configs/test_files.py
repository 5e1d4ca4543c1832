"""YAML as people type it gives what they meant, or a message with the file, the line and the key."""

import codecs
import json
import os

import pytest
import yaml

from lit_dreambooth.errors import UserError
from tests.running import ROOT

RECIPES = sorted(set(ROOT.glob("configs/*.yaml")) - {ROOT / "configs/sweep.yaml"})


def under(key, value):
    """A config whose key stands on line 3."""
    section, _, name = key.rpartition(".")
    return f"# Mine.\n{section}:\n  {name}: {value}\n" if section else f"# Mine.\n\n{name}: {value}\n"


@pytest.mark.parametrize(
    ("key", "typed", "meant"),
    [
        ("trainer.max_steps", "0100", 100),
        ("trainer.max_steps", "0800", 800),
        ("trainer.max_steps", "1e3", 1000),
        ("trainer.max_steps", "1_000", 1000),
        ("trainer.max_steps", "'500'", 500),
        ("trainer.max_steps", "None", -1),
        ("seed_everything", "0042", 42),
        ("seed_everything", "1", 1),
        ("model.lora_rank", "16.0", 16),
        ("model.lora_rank", "None", None),
        ("model.learning_rate", "1e-4", 1e-4),
        ("model.learning_rate", "5E-05", 5e-5),
        ("model.learning_rate", ".5", 0.5),
        ("model.max_grad_norm", "none", None),
        ("model.max_grad_norm", "", None),
        ("model.noise_offset", "null", 0.0),
        ("model.train_text_encoder", "Yes", True),
        ("model.train_text_encoder", "1", True),
        ("model.train_text_encoder", "'false'", False),
        ("model.lr_schedule", "Cosine", "cosine"),
        ("model.optimizer_args", "{eps: 1e-8, d0: 010, decouple: True}", {"eps": 1e-8, "d0": 10, "decouple": True}),
        ("model.optimizer_args", "{a: '1e-8', b: '[1, 0.5]', c: 'True'}", {"a": 1e-8, "b": [1, 0.5], "c": True}),
        ("model.optimizer_args", "{mode: 'off', name: '[a]'}", {"mode": "off", "name": "[a]"}),
        ("model.optimizer_args", "\n    betas: (0.9, 0.99)\n    clip: None", {"betas": [0.9, 0.99], "clip": None}),
        ("data.class_prompt", "None", None),
        ("data.class_prompt", "'None'", "None"),
        ("data.class_prompt", "'null'", "null"),
        ("data.trigger", "'#sks'", "#sks"),
        ("data.trigger", "007", "007"),
        ("data.trigger", "no", "no"),
        ("data.trigger", "1.10", "1.10"),
        ("data.instance_prompt", "'[V] dog: {a}'", "[V] dog: {a}"),
        ("data.instance_prompt", "a $5 note  # Of a bill.", "a $5 note"),
        ("data.instance_data", "2024-01-05", "2024-01-05"),
        ("data.masks", "None", "none"),
        ("data.masks", "null", "none"),
        ("data.cache", "off", "off"),
        ("samples.prompts", "a dog, at night", ["a dog, at night"]),
        ("samples.prompts", "[1984, on, None]", ["1984", "on", "None"]),
        ("samples.prompts", "|\n    a dog\n    a cat", ["a dog", "a cat"]),
        ("wandb.tags", "dog, v2", ["dog", "v2"]),
        ("wandb.tags", "null", []),
        ("slurm.gpu_type", "3090", "3090"),
        ("slurm.account", "0123", "0123"),
        ("slurm.time", "2:00:00", "2:00:00"),
        ("slurm.time", "90", 90),
        ("slurm.array", "3", "3"),
        ("slurm.setup", "export PATH=$HOME/bin:$PATH", ["export PATH=$HOME/bin:$PATH"]),
        ("slurm.options", "{qos: 010, export: NONE, nice: 5}", {"qos": "010", "export": "NONE", "nice": 5}),
        ("slurm.options", "{exclusive: yes, time-min: 1:30}", {"exclusive": True, "time-min": "1:30"}),
        ("trainer.precision", "fp16", "16-mixed"),
        ("trainer.precision", "FP32", "32-true"),
        ("trainer.precision", "bfloat16", "bf16-mixed"),
        ("trainer.precision", "16", 16),
        ("trainer.devices", "0,1", "0,1"),
        ("trainer.devices", "[0, 1]", [0, 1]),
    ],
)
def test_a_value_is_what_was_meant(parse, said, key, typed, meant):
    value = parse(file=under(key, typed))[key]
    assert value == meant and type(value) is type(meant)
    assert not [message for message in said if "no effect" not in message]


@pytest.mark.parametrize(
    ("key", "typed", "words"),
    [
        ("trainer.max_steps", "1,000", "no separator"),
        ("trainer.max_steps", "1.000", "no separator"),
        ("trainer.max_steps", "2k", "integer"),
        ("model.learning_rate", "0,0001", "0.001"),
        ("model.learning_rate", ".nan", "a number"),
        ("model.lora_rank", "7.5", "integer"),
        ("model.lora_rank", "[4, 8]", "holds a list"),
        ("model.lora_rank", "!!python/tuple [4]", "plain value"),
        ("model.lora_rank", "0", "at least 1"),
        ("model.lora_alpha", "4", "model.lora_rank"),
        ("model.lr_schedule", "cosin", "cosine_with_restarts"),
        ("model.train_text_encoder", "maybe", "true or false"),
        ("model.optimizer_args", "weight_decay=0.1", "keys and values"),
        ("model.optimizer_args", "{eps:1e-8}", "space after the colon"),
        ("model.optimizer_args", "{betas: (0.9, 0.99)}", "square brackets"),
        ("model.lora_rnak", "4", "Did you mean model.lora_rank"),
        ("data.lora_rank", "4", "Did you mean model.lora_rank"),
        ("data.instance_prompt", "[trigger]", "quotes"),
        ("data.instance_prompt", "{subject}", "quotes"),
        ("data.instance_data", '"D:\\new\\tom"', "single quotes"),
        ("data.instance_data", "$NO_SUCH_VARIABLE/dog", "no variable that is set"),
        ("data.instance_data", "${oc.env:HOME}/dog", "write the path out"),
        ("data.subjects", "[photos/dog]", "instance_data"),
        ("data.subjects", "[{instance_prompt: a dog}]", "has no instance_data"),
        ("data.subjects", "[{instance_data: a, promt: b}]", "Did you mean"),
        ("samples.prompts", "prompts.txt", "names a file"),
        ("samples.prompts", "[a: dog]", "quotes"),
        ("samples.prompts", "[a, null]", "has no value"),
        ("keep_checkpoints", "null", "Give it a value"),
        ("output_dir", "''", "is empty"),
        ("seed_everything", "true", "must be an integer"),
        ("trainer.precision", "fp8", "bf16-mixed"),
        ("trainer.max_time", "4:00:00", "days:hours:minutes:seconds"),
        ("trainer.gradient_clip_val", "1", "model.max_grad_norm"),
        ("trainer.callbacks", "[{class_path: no.Such}]", "no.Such"),
        ("trainer.strategy", "{class_path: lit_dreambooth.parallel.ddp.DDP, init_args: {bucket: 1}}", "bucket"),
        ("trainer.callbacks", "[{class_path: Timer, init_args: {duratoin: 1}}]", "Did you mean duration?"),
        ("trainer.logger", "{class_path: CSVLogger}", "save_dir"),
        ("validation.patience", "3", "validation.every"),
    ],
)
def test_a_wrong_value_is_refused_at_its_line(parse, key, typed, words):
    with pytest.raises(UserError, match=r"^my.yaml, line 3: ") as refusal:
        parse(file=under(key, typed))
    assert key in str(refusal.value) and words in str(refusal.value)


@pytest.mark.parametrize(
    ("text", "line", "words"),
    [
        ("model:\n\tlora_rank: 4\n", 2, "`lora_rank` .* not with tabs"),
        ("model:\n\xa0\xa0lora_rank: 4\n", 2, "lora_rank.* invisible"),
        ("model:\n  lora_rank: 4\n lora_alpha: 4\n", 3, "`lora_alpha` .* indentation"),
        ("model:\n  lora_rank: 4\n    lora_alpha: 4\n", 3, "`lora_alpha` .* indentation"),
        ("model:\nlora_rank: 4\n", 2, "Did you mean model.lora_rank"),
        ("model:\n  lora_rank:4\n", 1, "lora_rank:4.* space after the colon"),
        ("model:\n  lora_rank:4\n  lora_alpha: 4\n", 2, "`lora_rank` .* space after the colon"),
        ("model:\n  lora_alpha: 4\n  lora_rank = 4\n", 3, "lora_rank.* space after the colon"),
        ("model:\n  - lora_rank: 4\n", 1, "model is a list.* no dash"),
        ("data:\n  instance_prompt: a photo: sks\n", 2, "`instance_prompt` .* quotes"),
        ("data:\n  instance_prompt: 'a dog\n  repeats: 2\n", 2, "`instance_prompt`"),
        ("data:\n  instance_prompt: *sks dog\n", 2, "`instance_prompt` .* quotes"),
        ('data:\n  instance_data: "C:\\Users\\me"\n', 2, "`instance_data` .* backslashes"),
        ("data:\n  trigger: a\x1bb\n", 2, "trigger.* control character"),
        (
            "data:\n  subjects:\n  - instance_data: a\n  - instance_data: b\n    repeats: 0\n",
            5,
            r"subjects\[1\].repeats",
        ),
        ("seed_everything:\xa042\nsync: exact\n", 1, "`seed_everything` .* no-break space"),
        ("```yaml\nsync: exact\n```\n", 1, "Remove this line"),
        ('// Mine.\n{"sync": "exact"}', 1, "comment begins with #"),
        ("sync: exact\n---\ntimeout: 5\n", 2, "--config of its own"),
        ('output_dir = "runs/dog"\n', 1, "no keys"),
        ("sync: exact\nconfig: gone.yaml\n", 2, "gone.yaml does not exist"),
    ],
)
def test_a_wrong_layout_is_refused_at_its_line(parse, text, line, words):
    with pytest.raises(UserError, match=rf"^my.yaml, line {line}: .*{words}"):
        parse(file=text)


@pytest.mark.parametrize(
    ("key", "typed", "value", "words"),
    [
        ("trainer.max_steps", "", 400, "changes nothing"),
        ("keep_checkpoints", "", 2, "changes nothing"),
        ("data.buckets", "", True, "changes nothing"),
        ("data.background", "#808080", "white", "in quotes if it begins with #"),
        ("data.trigger", "none", None, 'write "none"'),
        ("data.global_batch_size", "null", 1, "takes its default"),
        ("data.instance_prompt", "'$PROMPT'", "$PROMPT", "only filled in in paths"),
        ("output_dir", "runs/ca$h", "runs/ca$h", "as it stands"),
    ],
)
def test_a_doubtful_value_is_pointed_out(parse, said, key, typed, value, words):
    assert parse("--config", "sd15-lora", "--config", "my.yaml", file=under(key, typed))[key] == value
    assert len(said) == 1 and said[0].startswith("my.yaml, line 3: ")
    assert key in said[0] and words in said[0]


@pytest.mark.parametrize(
    ("key", "typed", "words"),
    [
        ("data.trigger", "#sks", "is a comment"),
        ("data.instance_prompt", "a #1 dog", "is a comment"),
        ("data.instance_prompt", "\u201ca dog\u201d", "curly quotes"),
        ("data.instance_prompt", "a $NAME", "only filled in in paths"),
    ],
)
def test_words_that_are_hardly_meant_are_refused_until_they_have_quotes(parse, key, typed, words):
    with pytest.raises(UserError, match=rf"^my.yaml, line 3: .*{words}"):
        parse(file=under(key, typed))
    assert parse(file=under(key, f"'{typed}'"))[key] == typed


def test_a_second_section_adds_to_the_first(parse, said):
    config = parse(file="model:\n  lora_rank: 4\n  warmup_steps: 1\ndata: {}\nmodel:\n  warmup_steps: 2\n")
    assert (config.model.lora_rank, config.model.warmup_steps) == (4, 2)
    assert len(said) == 1 and said[0].startswith("my.yaml, line 6: model.warmup_steps is set again")
    assert "line 3" in said[0]


def test_a_section_of_comments_alone_changes_nothing(parse, said):
    text = "model:\n  # lora_rank: 4\ntrainer:\nsamples: null\n"
    assert parse("--config", "sd15-lora", "--config", "my.yaml", file=text) == parse("--config", "sd15-lora")
    assert not said


def test_variables_are_filled_in_in_paths(parse, monkeypatch):
    monkeypatch.setenv("HOME", "/home/me")
    monkeypatch.setenv("BUCKET", "mine")
    text = "output_dir: $HOME/run\ndata:\n  subjects:\n  - instance_data: s3://${BUCKET}/dog\n"
    config = parse("--data.instance_data=https://me:pa$HOME@x/a.tar", "--data.cache_dir=$HOME/c", file=text)
    assert config.output_dir == "/home/me/run"
    assert config.data.subjects[0].instance_data == "s3://mine/dog"
    assert config.data.cache_dir == "/home/me/c"
    assert config.data.instance_data == "https://me:pa$HOME@x/a.tar"


def test_a_folder_with_a_dollar_in_its_name_is_still_found(parse, said):
    os.makedirs("$HOME/run")
    os.makedirs("$DOGS")
    config = parse(file="output_dir: $HOME/run\ndata:\n  class_data: $DOGS/new\n")
    assert (config.output_dir, config.data.class_data) == ("$HOME/run", "$DOGS/new")
    assert len(said) == 1 and "output_dir is taken as it stands" in said[0]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_the_ways_to_save_a_file(parse, encoding, newline):
    text = f"---{newline}data:{newline}  trigger: \u72ac caf\xe9{newline}"
    assert parse(file=codecs.encode(text, encoding)).data.trigger == "\u72ac caf\xe9"


def test_json_and_dotted_keys(parse):
    keys = {"$schema": "x.json", "data.trigger": "\U0001f436", "model.optimizer_args.eps": 1e-8}
    config = parse(file=json.dumps(keys))
    assert (config.data.trigger, config.model.optimizer_args) == ("\U0001f436", {"eps": 1e-8})


def test_anchors_and_merges(parse):
    text = "data:\n  subjects:\n  - &a {instance_data: a, repeats: 3}\n  - <<: *a\n    instance_data: b\n"
    assert [(one.instance_data, one.repeats) for one in parse(file=text).data.subjects] == [("a", 3), ("b", 3)]


def test_files_that_a_config_names_lie_beside_it(parse, tmp_path):
    (tmp_path / "mine").mkdir()
    for name, text in {
        "all": "config: base.yaml\nmodel: model.yaml\ndata: {subjects: subjects.yaml}\ntrainer: {strategy: ddp.yaml}",
        "base": "timeout: 5",
        "model": "lora_rank: 010",
        "subjects": "- instance_data: 007",
        "ddp": "class_path: lit_dreambooth.parallel.ddp.DDP\ninit_args: {bucket_cap_mb: 050}",
    }.items():
        (tmp_path / f"mine/{name}.yaml").write_text(text)
    config = parse("--config", "mine/all.yaml")
    assert (config.timeout, config.model.lora_rank, config.data.subjects[0].instance_data) == (5, 10, "007")
    assert config.trainer.strategy.init_args.bucket_cap_mb == 50


def test_a_subject_never_takes_the_prompt_of_another(parse):
    text = "data:\n  subjects:\n  - {instance_data: dog, instance_prompt: sks dog}\n"
    assert parse("--data.subjects=[{instance_data: cat}]", file=text).data.subjects[0].instance_prompt is None
    assert parse("--data.subjects=[{repeats: 2}]", file=text).data.subjects[0].instance_prompt == "sks dog"


@pytest.mark.parametrize("path", [*RECIPES, ROOT / "tests/stored/run-v1/config.yaml"], ids=lambda path: path.stem)
def test_a_released_config_means_what_plain_yaml_says(parse, said, path):
    prior = ["--data.class_prompt=a dog"] if path.stem.endswith("-lora") else []  # Their class images need one.
    scoring = ["--validation.every=100"] if path.stem == "style" else []
    config = parse(*prior, *scoring, file=path.read_text())
    for section, values in yaml.safe_load(path.read_text()).items():
        for name, value in values.items() if isinstance(values, dict) else [("", values)]:
            if name != "strategy" or isinstance(value, str):
                assert config[f"{section}.{name}".rstrip(".")] == value
    assert not said


def test_what_the_release_saved_without_quotes_stays_as_it_ran(parse, said):
    values = {"output_dir": "/runs/$HOME", "data": {"class_prompt": "None", "trigger": "1e5"}, "config_version": 1}
    config = parse(file=yaml.safe_dump(values))
    assert (config.output_dir, config.data.class_prompt, config.data.trigger) == ("/runs/$HOME", "None", "1e5")
    assert len(said) == 1 and "as the run saved it" in said[0]


@pytest.mark.parametrize("text", ["null", "None", "~", "#x", "---", "0123", "true", "[a]", "a: b", "", "[" * 19_000])
def test_a_quoted_text_reaches_the_objects_and_the_printed_config(cli, parse, capsys, text):
    subjects = [{"instance_data": "a", "trigger": text}]
    parsed = cli(file=json.dumps({"data": {"trigger": text, "subjects": subjects}, "samples": {"prompts": [text]}}))
    data = parsed.build_data()
    assert data.trigger == data.subjects[0].trigger == parsed.build_settings().samples.prompts[0] == text
    with pytest.raises(SystemExit, match="0"):
        cli("--config", "my.yaml", "--print_config")
    assert parse(file=capsys.readouterr().out) == parsed.config


def test_a_text_reaches_a_class_as_it_was_typed(cli):
    logger = {"class_path": "CSVLogger", "init_args": {"save_dir": "#logs", "name": "2:00:00", "version": "1.10"}}
    parsed = cli(file=json.dumps({"trainer": {"accelerator": "cpu", "logger": logger}}))
    assert parsed.as_dict()["trainer"]["logger"]["init_args"].items() >= logger["init_args"].items()
    assert parsed.build(joins_cluster=False).logger.log_dir == "#logs/2:00:00/1.10"


def test_a_later_error_has_its_line_too(command, tmp_path):
    (tmp_path / "my.yaml").write_text("trainer:\n  accelerator: cpu\n  strategy: fsdb\n")
    result = command("fit", "--config", tmp_path / "my.yaml").wait()
    assert result.status == 2 and "my.yaml, line 3: trainer.strategy: fsdb" in result.stderr
