"""A saved config repeats its run, and a resume with any other value is refused or changes nothing."""

import dataclasses
import json
import random
import re
import shutil
import struct
import typing
from functools import partial
from types import NoneType, UnionType

import pytest
import yaml
from jsonargparse import Namespace

from lit_dreambooth.callbacks.comparison import Comparison
from lit_dreambooth.cli import inheritance, lightning_cli
from lit_dreambooth.cli.commands import export
from lit_dreambooth.cli.lightning_cli import DreamBoothCLI
from lit_dreambooth.errors import UserError
from lit_dreambooth.job import identity, options
from lit_dreambooth.run import checkpoint, config_paths, saved_config
from lit_dreambooth.storage.secrecy import WORDS
from tests import hooks
from tests.running import contents, disagreement, flags, metrics

TEXTS = [
    *["a photo of sks dog", "see https://x/y?id=7", "None", "null", "no", "1e5", "0100", "2:00:00", "2024-01-01", "~"],
    *["#1 dog", "a: b", "[a]", "{subject}", "*a", "$HOME", 'it\'s "so"', "a\\b", " a ", "two\nlines", "犬 🐕", ""],
]
NUMBERS = {int: [1, 7, 100, 2**31], float: [0.1, 1e-5, 1 / 3, 2.0, 1e20]}
PATHS = [*config_paths.PLACES.split(), *config_paths.MODELS.split(), *config_paths.LISTS_OF_MODELS]


@pytest.fixture(scope="module")
def hints():
    """The type of every config key that the parser knows."""
    found = {key: hint for key, hint in DreamBoothCLI([]).reader.hints.items() if key != "config_version"}
    assert typing.Any not in found.values() and len(found) > 100
    return found


def values_for(key, hint, rng):
    """Gives values of each kind that the type admits, but for classes."""
    origin, arguments = typing.get_origin(hint), typing.get_args(hint)
    if origin in (typing.Union, UnionType):
        return [value for member in arguments for value in values_for(key, member, rng)]
    if origin is typing.Literal:
        return list(arguments)
    if origin is list:
        items = values_for(key, arguments[0], rng)
        return [[], items] if items else []
    if origin is dict:
        return [{"rate": 1e-5, "list": [1, 0.5], "null": None, "flag": True, "text": rng.choice(TEXTS[2:])}]
    if dataclasses.is_dataclass(hint):
        fields = typing.get_type_hints(hint)
        return [{name: rng.choice(values_for(name, field, rng)) for name, field in fields.items()}]
    if hint is str:
        if key in PATHS or key.endswith(("_data", ".references")):
            return [rng.choice(["/a b/#1", "/photos/$HOME", "/犬: 1", "s3://bucket/dog"])]
        return rng.sample(TEXTS if key.endswith(WORDS) else [text for text in TEXTS if "?" not in text], 2)
    if hint in NUMBERS:
        return [rng.choice(NUMBERS[hint])]
    return {bool: [False, True], NoneType: [None]}.get(hint, [])


NARROWER = {
    "seed_everything": [0, 7],
    "samples.prompts": [None, [], TEXTS, [{"prompt": "a: b", "size": [64, 32], "seed": 7, "negative_prompt": "no"}]],
    "slurm.setup": [[], ["module load cuda/12.4", "export NCCL_DEBUG=INFO"]],
    "slurm.options": [{}, {"qos": "0100", "nice": 5, "exclusive": True, "comment": "None"}],
    "trainer.accelerator": ["cpu", "auto"],
    "trainer.devices": [2, "auto", [0, 1], "0,1"],
    "trainer.profiler": [None, "simple"],
    "trainer.precision": [None, "32-true", "16-mixed", "bf16-mixed"],
    "trainer.strategy": ["auto", "fsdp"],
    "trainer.max_time": [None, "00:12:00:00"],
    "trainer.val_check_interval": [None, 0.5],
    "trainer.default_root_dir": [None],
    "trainer.callbacks": [None, hooks.callback(hooks.StuckAt, step=2)["trainer.callbacks"]],
    "model.optimizer": ["sgd", "torch.optim.RMSprop"],
    "model.lr_schedule": ["cosine", "torch.optim.lr_scheduler.StepLR"],
    "model.class_path": [None],
    "data.class_path": [None],
}
"""Keys that do not take every value of their type."""


def plain(value):
    if isinstance(value, Namespace):
        return plain(value.as_dict())
    if isinstance(value, dict):
        return {name: plain(one) for name, one in value.items()}
    return [plain(one) for one in value] if isinstance(value, list) else value


@pytest.mark.parametrize("seed", range(12))
@pytest.mark.slow(but=["0", "1"])
def test_every_value_of_every_key_is_read_back_as_it_was_saved(hints, tmp_path, monkeypatch, seed):
    """Each round sets all keys. The config that it follows on the command line is the round before."""
    monkeypatch.setattr(options, "check", lambda _: None)  # The values need not go together.
    monkeypatch.setattr(lightning_cli, "check_together", lambda _: None)
    monkeypatch.setattr(inheritance, "from_source_run", lambda *_: None)  # The run in start_from need not exist.
    rng = random.Random(seed)
    choices = {key: NARROWER.get(key) or values_for(key, hint, rng) for key, hint in hints.items()}
    assert all(choices.values())
    parsed = DreamBoothCLI([])
    files = []
    for number in range(max(map(len, choices.values()))):
        wanted = {key: values[number % len(values)] for key, values in choices.items()}
        for key, value in wanted.items():
            parsed.config[key] = value
        files.append(tmp_path / f"{number}.yaml")
        files[-1].write_bytes(saved_config.as_yaml(saved_config.for_saving(parsed.as_dict())))
        loaded = DreamBoothCLI([f"--config={file}" for file in files[-2:]]).config
        for key, value in wanted.items():
            assert plain(loaded[key]) == value, key


@pytest.fixture(scope="module")
def photos(mixed_photos, tmp_path_factory):
    """Their captions depend on the field, the encoding and the reading of lines."""
    folder = shutil.copytree(mixed_photos, tmp_path_factory.mktemp("unusual") / "photos")
    (folder / "0.txt").write_text("a sks café\nat night", encoding="utf-8")
    (folder / "0.other").write_text("another caption")
    return folder


@pytest.fixture(scope="module")
def unusual(mixed_photos, photos):
    subject = {"instance_data": str(mixed_photos), "class_prompt": "a thing", "num_class_images": 2}
    return {
        "data.instance_data": photos,
        "model.max_grad_norm": None,
        "model.optimizer": "sgd",
        "model.learning_rate": 0.05,
        "checkpoint_every": None,
        "data.class_prompt": "a dog",
        "data.trigger": "see https://x/y?id=7",
        "data.subjects": [{**subject, "class_data": str(photos.parent / "things")}],
        "slurm.setup": ["module load cuda", "export HF_TOKEN=s3cr3t", "wandb login s3cr3t", "module list; X=s3cr3t"],
        "slurm.options": {"export": "ALL,HF_TOKEN=s3cr3t", "qos": "long"},
    }


@pytest.fixture(scope="module")
def whole(fit, unusual):
    return fit(unusual).run


@pytest.fixture(scope="module")
def half(fit, unusual):
    return fit({**unusual, **hooks.callback(hooks.SignalAt, step=2)}, status=75).run


def test_nulls_and_a_url_in_a_prompt_repeat_the_run_and_resume_it(command, whole, half, tiny_base, tmp_path):
    assert max(row["train/grad_norm"] for row in metrics(whole)) > 1  # Clipping would show.
    command("fit", "--config", whole / "config.yaml", "--output_dir", tmp_path / "again").wait().succeeded()
    assert disagreement(whole, tmp_path / "again", tiny_base()) == 0
    moved = shutil.copytree(half, tmp_path / "moved")
    assert "resuming from step 2" in command("fit", "--config", moved / "config.yaml").wait().succeeded().stderr
    assert disagreement(whole, moved, tiny_base()) == 0
    assert not (half / "model").exists()


def test_no_secret_of_slurm_is_saved(whole):
    assert not any(b"s3cr3t" in content for content in contents(whole).values())
    slurm = yaml.safe_load((whole / "config.yaml").read_text())["slurm"]
    assert (slurm["setup"], slurm["options"]) == (["module load cuda"], {"qos": "long"})


# ---- A resume with another value ----

FREE = {
    "model.gradient_checkpointing": True,
    "model.channels_last": True,
    "model.train_distilled": True,
    "data.micro_batch_size": 1,
    "data.max_skipped_share": 0.5,
    "data.cache": "off",
    "data.cache_limit_gb": 1,
    "timeout": 900,
    "checkpoint_every": 1,
    "checkpoint_every_minutes": 1,
    "keep_checkpoints": 1,
    "samples.prompts": ["a thing"],
    "samples.images_per_prompt": 2,
    "samples.steps": 1,
    "samples.guidance_scale": 2,
    "samples.sampler": "euler",
    "samples.every": 1,
    "samples.grids": 2,
    "accept_changes": True,
    "validation.every": 1,
    "validation.prompts": ["a thing"],
    "validation.images_per_prompt": 1,
    "validation.class_prompt": "a dog",
    "validation.loss_draws": 2,
    "validation.max_share": 1,
    "trainer.log_every_n_steps": 1,
    "trainer.enable_progress_bar": False,
    "trainer.deterministic": True,
    "trainer.benchmark": False,
    "trainer.enable_model_summary": True,
    "trainer.detect_anomaly": True,
    "trainer.inference_mode": False,
    "trainer.use_distributed_sampler": False,
    "trainer.enable_autolog_hparams": False,
    "trainer.profiler": "simple",
    "trainer.logger": False,
    "trainer.max_time": "01:00:00:00",
    "wandb.entity": "team",
    "wandb.name": "name",
    "wandb.tags": ["tag"],
    "wandb.offline": True,
    "wandb.log_model": False,
}
FREE_PLACES = ["output_dir", "data.cache_dir", "validation.data"]
FREE_PLACES += [f"validation.{name}_encoder" for name in ("image", "text_image", "diversity")]
BY_CONTENT = {
    **{key: f"weights of .*{key} differ" for key in ("model.base", "model.vae", "model.text_encoders")},
    "model.lora_init": r"model\.lora_init is .* began from none",
    **dict.fromkeys(["data.instance_data", "data.mask_data", "data.caption_field"], "images or captions differ"),
    **dict.fromkeys(["data.caption_encoding", "data.caption_lines"], "images or captions differ"),
    "data.class_data": "images in class_data differ",
    "data.subjects": r"data\.subjects\[0\]\.class_prompt is \"a teapot\"",
}
"""Keys that name files, and what a resume with other files says."""
SHOWN_ELSEWHERE = {
    "test_same_model.py": ["trainer.accelerator", "trainer.devices", "trainer.num_nodes", "trainer.strategy"],
    "test_compile.py": ["model.compile"],
    "test_fork.py": ["start_from"],
    "test_splitting.py": ["context_parallel_size"],
    "memory/test_modulations.py": ["model.modulations_ahead"],
    "memory/test_checkpointing.py": ["model.keep_attention"],
    "test_graphs.py": ["model.cuda_graphs"],
    "memory/test_offloading.py": ["model.offload_blocks"],
    "memory/test_piecewise.py": ["model.step_in_backward"],
    "test_wandb.py": ["wandb.project"],
    "language_flows/test_distilled.py": ["model.frozen_lora", "samples.base", "samples.base_config"],
    "editing/": ["data.reference_data", "samples.references", "validation.reference_data"],
    "this file": ["model.base_config"],
}
LENGTH = ["trainer.max_steps", "trainer.max_epochs", "validation.patience"]
USERS_CODE = ["trainer.callbacks", "trainer.plugins"]


@pytest.fixture(scope="module")
def trainer(usual, unusual, half):
    trainer = DreamBoothCLI(flags({**usual, **unusual, "output_dir": half})).build(joins_cluster=False)
    trainer.index_alone()
    return trainer


def test_every_key_is_compared_unless_a_test_shows_what_it_does(hints, trainer):
    """A new key is compared by default. One that is declared free belongs in `FREE` or `BY_CONTENT`."""
    shown = {*FREE, *FREE_PLACES, *BY_CONTENT, *(key for some in SHOWN_ELSEWHERE.values() for key in some)}
    said = {*identity.ADJUSTABLE_KEYS, *LENGTH, *USERS_CODE}
    never_used = {f"trainer.{name}" for name in options.REFUSED_TRAINER_KEYS}
    assert {key for key in hints if not key.startswith(("slurm.", "vertex."))} - identity.identity(trainer).keys() == (
        shown | said | never_used
    )


def test_another_value_of_a_compared_key_is_refused_by_name(hints, trainer, monkeypatch):
    rng = random.Random(0)
    comparison = Comparison(trainer, checkpoint.newest(trainer.run), saved_config.read(trainer.run))
    comparison.keys()
    for key, then in identity.identity(trainer).items():
        name = key.rpartition(".")[2]
        hint = typing.get_type_hints(type(trainer.data.subjects[0]))[name] if "[" in key else hints[key]
        drawn = [value for _ in range(20) for value in NARROWER.get(key) or values_for(key, hint, rng)]
        if name == "class_path":  # No such class has to exist for the comparison.
            drawn = ["mine.Subclass"]
        others = [value for value in drawn if value != then][:10]
        assert others, key
        for value in others:
            with monkeypatch.context() as patch, pytest.raises(UserError, match=f"^{re.escape(key)} is "):
                if key == "seed_everything":
                    patch.setattr(trainer, "seed", value)
                elif "[" in key:
                    patch.setattr(trainer.data.subjects[0], name, value)
                else:
                    owner = trainer.module if key.startswith("model.") else trainer.data
                    patch.setattr(owner, "training_keys", partial(dict, owner.training_keys() | {key: value}))
                comparison.keys()
                comparison.settle_differences()


def test_the_free_keys_change_no_weight(
    fit, hints, unusual, validating, whole, half, mixed_photos, tiny_base, tmp_path
):
    rng = random.Random(0)
    for_clusters = {
        key: [value for value in NARROWER.get(key) or values_for(key, hint, rng) if value not in (None, "", 2**31)][-1]
        for key, hint in hints.items()
        if key.startswith(("slurm.", "vertex."))
    }
    run = shutil.copytree(half, tmp_path / "run")
    places = {"output_dir": run, "data.cache_dir": tmp_path / "cache", "validation.data": mixed_photos}
    moved = {**unusual["data.subjects"][0], "instance_data": str(shutil.copytree(mixed_photos, tmp_path / "photos"))}
    places |= {"data.subjects": [moved], "model.base": shutil.copytree(tiny_base(), tmp_path / "base")}
    assert "resuming from step 2" in fit({**unusual, **validating, **for_clusters, **FREE, **places}).stderr
    assert disagreement(whole, run, tiny_base()) < 1e-4


@pytest.fixture(scope="module")
def other_files(fit, unusual, mixed_photos, tiny_base, tmp_path_factory):
    folder = tmp_path_factory.mktemp("other")
    base = shutil.copytree(tiny_base(), folder / "base")
    for file in base.glob("*/*.safetensors"):
        file.write_bytes(file.read_bytes()[:-4] + struct.pack("<f", 0.5))
    return {
        "model.base": base,
        "model.vae": base / "vae",
        "model.text_encoders": [str(base / "text_encoder")],
        "model.lora_init": fit({"model.lora_rank": 2, "trainer.max_steps": 1, "data.class_prompt": None}).run,
        "data.instance_data": shutil.copytree(mixed_photos, folder / "photos"),
        "data.mask_data": folder / "photos",
        "data.class_data": folder / "photos",
        "data.caption_field": "other",
        "data.caption_encoding": "latin-1",
        "data.caption_lines": "random",
        "data.subjects": [{**unusual["data.subjects"][0], "class_prompt": "a teapot"}],
    }


@pytest.mark.parametrize("key", BY_CONTENT)
def test_other_files_are_refused_even_by_a_finished_run(usual, unusual, other_files, whole, key):
    before = contents(whole) | {".lock": None}
    settings = {**usual, **unusual, key: other_files[key], "output_dir": whole}
    with pytest.raises(UserError, match=BY_CONTENT[key]):
        lightning_cli.fit(flags(settings))
    assert contents(whole) | {".lock": None} == before


def test_another_base_config_is_refused(fit, whole, tiny_base, tmp_path):
    export.main([str(whole), "--format=single-file", f"--out={tmp_path}/base.safetensors"])
    config = shutil.copytree(tiny_base(), tmp_path / "config")
    settings = {"model.base": tmp_path / "base.safetensors", "model.base_config": config, "data.class_prompt": None}
    run = fit({**settings, "trainer.max_steps": 1}).run
    file = config / "scheduler/scheduler_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"beta_end": 0.03}))
    assert "model.base_config differ" in fit({**settings, "output_dir": run}, status=2).stderr


def test_a_change_of_hardware_or_of_length_is_said(fit):
    cosine = {"model.lr_schedule": "cosine", "data.class_prompt": None}
    run = fit(cosine).run
    said = fit({**cosine, "output_dir": run, "trainer.max_steps": 12, "trainer.precision": "bf16-mixed"}).stderr
    last, following = (row["train/lr"] for row in metrics(run)[3:5])
    assert following > 5 * last
    assert f"the learning rate jumps from {last:.3g} to {following:.3g}" in said
    assert "trainer.precision is bf16-mixed, but was 32-true up to step 4" in said
