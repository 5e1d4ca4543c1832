"""What leaves the machine holds listed settings and the true trigger: no secret, no local path and no caption."""

import html
import json
import re
import shlex
import shutil
import subprocess
from dataclasses import replace

import pytest
from lightning.pytorch.loggers import CSVLogger
from safetensors import safe_open

from lit_dreambooth import DreamBooth
from lit_dreambooth.clusters import job_secrets
from lit_dreambooth.export.card import Card
from lit_dreambooth.settings import Slurm
from lit_dreambooth.storage import secrecy
from lit_dreambooth.system import told
from tests import hooks
from tests.running import contents, flags

SECRET = "s3cr3t"
PRIVATE = "my-private-folder"


class Distilling(DreamBooth):
    def __init__(self, hf_token: str | None = None, teacher_dir: str | None = None, **keys):
        super().__init__(**keys)


class KeyedLogger(CSVLogger):
    def __init__(self, save_dir: str, api_key: str | None = None):
        super().__init__(save_dir)


def with_secrets(folder):
    logger = {"class_path": f"{__name__}.KeyedLogger", "init_args": {"save_dir": str(folder), "api_key": SECRET}}
    keys = {"model.class_path": f"{__name__}.Distilling", "model.hf_token": SECRET, "model.teacher_dir": f"/{PRIVATE}"}
    return keys | {"trainer.logger": logger}


@pytest.fixture(scope="module")
def run(fit, tiny_base, validating, tmp_path_factory):
    home = tmp_path_factory.mktemp("home")
    shutil.copytree(tiny_base(), home / PRIVATE / "base")
    settings = {**with_secrets(home), **validating, "model.base": f"~/{PRIVATE}/base", "model.lora_rank": 2}
    settings |= {"data.trigger": "sks thing", "slurm.setup": [f"export HF_TOKEN={SECRET}"]}
    settings |= {"wandb.project": "dogs", "wandb.offline": True, "output_dir": home / "a `run` of mine"}
    return fit(settings, before=hooks.refuse_connections, env={"HOME": home, "WANDB_DATA_DIR": home}).run


def test_no_file_of_a_run_or_of_wandb_holds_a_secret(run):
    files = contents(run.parent)
    assert any(name.endswith(".wandb") for name in files) and any(name.endswith("hparams.yaml") for name in files)
    assert [name for name, content in files.items() if SECRET.encode() in content] == []


def test_a_shared_file_names_the_trigger_and_the_base_and_no_caption_or_path(run):
    shared = contents(run / "model") | contents(run / "loras")
    for private in (PRIVATE, "thing number", "Distilling"):
        assert [name for name, content in shared.items() if private.encode() in content] == []
    header = safe_open(run / "model/kohya/lora.safetensors", "pt").metadata()
    assert (header["modelspec.trigger_phrase"], header["ss_sd_model_name"]) == ("sks thing", "base")
    assert json.loads(header["lit_dreambooth"])["settings"]["model.lora_rank"] == 2
    assert "base_model" not in (run / "model/README.md").read_text()


def test_the_reports_command_is_quoted_for_the_shell(run):
    (shown,) = re.findall(r"<code>(lit-dreambooth export .*?)</code>", (run / "report.html").read_text())
    assert shlex.split(html.unescape(shown))[2] == str(run)


def test_a_stored_run_that_noted_only_its_captions_shares_none_of_them():
    settings = {"model.lora_rank": 2, "model.lora_dora": False, "model.prediction_type": "epsilon"}
    card = Card("someone/base", ["my private caption"], 7, settings)
    assert b"private" not in card.text() and "private" not in json.dumps(card.metadata())
    named = replace(card, settings=settings | {"data.instance_prompt": "a dog", "data.subjects[0].trigger": "zwx cat"})
    assert named.metadata()["modelspec.trigger_phrase"] == "a dog; zwx cat"


def test_a_jobs_script_or_spec_prints_no_secret(command, usual, tmp_path):
    settings = {**usual, **with_secrets(tmp_path), "output_dir": tmp_path / "run"}
    script = command("sbatch", "--dry_run", *flags(settings)).wait().succeeded().stdout
    assert SECRET not in script and "LIT_DREAMBOOTH_TRAINER__LOGGER holds a secret" in script
    job = {"vertex.image": "ours:1", "output_dir": "gs://bucket/run", "data.instance_data": "gs://bucket/in"}
    refused = command("vertex", *flags({**with_secrets(tmp_path), **job})).wait()
    assert refused.status == 2 and "holds a secret" in refused.stderr and SECRET not in refused.stdout + refused.stderr


def test_a_jobs_setup_gets_its_secrets_from_the_environment():
    setup = ["module load cuda", f"export HF_TOKEN='{SECRET} 1'", f"login() {{ echo $2; }}; login --token {SECRET}2"]
    setup.append("export MY_TOKEN=$(echo read); echo $HF_TOKEN $MY_TOKEN")
    slurm, variables = job_secrets.moved_out(Slurm(setup=setup, options={"export": f"ALL,A=1,API_KEY={SECRET}"}))
    assert SECRET not in repr(slurm) and slurm.setup[::3] == setup[::3]
    assert (slurm.options, variables["API_KEY"]) == ({"export": "ALL,A=1,API_KEY"}, SECRET)
    said = subprocess.run(
        ["/bin/bash", "-ec", "\n".join(slurm.setup[1:])], env=variables, capture_output=True, text=True
    )
    assert said.stdout.splitlines() == [f"{SECRET}2", f"{SECRET} 1 read"]


def test_a_reported_warning_holds_no_path_and_no_secret(monkeypatch):
    said = f"/{PRIVATE}/my photos holds a/b.png, see ~/{PRIVATE}/x.yaml, https://me:{SECRET}@host/a and val/score."
    monkeypatch.setattr(told.KEEPER, "messages", {said: None})
    (shown,) = told.warnings([f"/{PRIVATE}/my photos/"])
    assert shown == "my photos holds a/b.png, see x.yaml, https://host/a and val/score."


def test_the_job_takes_those_keys_from_its_environment(command, tmp_path):
    settings = with_secrets(tmp_path)
    variables = {"LIT_DREAMBOOTH_MODEL__HF_TOKEN": settings.pop("model.hf_token")}
    variables["LIT_DREAMBOOTH_TRAINER__LOGGER"] = json.dumps(settings.pop("trainer.logger"))
    config = command("fit", *flags(settings), "--print_config", env=variables).wait().succeeded().stdout
    assert f"hf_token: {SECRET}" in config and f"api_key: {SECRET}" in config


@pytest.mark.parametrize(
    ("name", "value", "is_secret"),
    [
        ("model.hf_token", "x", True),
        ("aws_secret_access_key", "x", True),
        ("notes", "use hf_" + "a" * 34, True),
        ("vertex.hf_token_file", "gs://bucket/token", False),
        ("model.max_caption_tokens", "75", False),
        ("data.instance_prompt", "hf_" + "a" * 34, False),
    ],
)
def test_a_secret_is_known_by_its_name_or_its_form(name, value, is_secret):
    assert secrecy.is_secret(name, value) == is_secret


def test_an_escape_sequence_in_a_files_name_is_shown_escaped(command, mixed_photos, tmp_path):
    photos = shutil.copytree(mixed_photos, tmp_path / "photos")
    shutil.copy(photos / "0.png", photos / "good\x1b[2J.png")
    (photos / "bad\x1b[2J.png").write_bytes(b"no image")
    result = command("inspect", photos, "--data.instance_prompt=a thing", "--data.resolution=32").wait()
    assert "\x1b" not in result.stdout + result.stderr and "\\x1b[2J" in result.stdout + result.stderr
