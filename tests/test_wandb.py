"""W&B's own client, offline and against a stand-in for its service."""

import sys

import pytest
import yaml

from lit_dreambooth.run import Run
from tests import hooks
from tests.data.servers import gcs_server, s3_server

Record = pytest.importorskip("wandb.proto.wandb_internal_pb2").Record


def records(file):
    """Of an offline run: LevelDB's log format, after a 7-byte header."""
    data, place, whole = file.read_bytes(), 7, b""
    while place + 7 <= len(data):
        if (left := 32768 - place % 32768) < 7:
            place += left
            continue
        length, kind = int.from_bytes(data[place + 4 : place + 6], "little"), data[place + 6]
        whole, place = whole + data[place + 7 : place + 7 + length], place + 7 + length
        if kind in (1, 4):
            yield Record.FromString(whole)
            whole = b""


@pytest.mark.parametrize("asked", ["ours", "lightnings"])
@pytest.mark.slow("lightnings")
def test_one_offline_run_over_ranks_and_restarts(fit, validating, tmp_path, asked):
    logger = {"class_path": "lightning.pytorch.loggers.WandbLogger", "init_args": {"offline": True, "log_model": False}}
    wanted = {"wandb.project": "dogs", "wandb.offline": True} if asked == "ours" else {"trainer.logger": logger}
    settings = {**validating, **wanted, "output_dir": tmp_path / "run", "trainer.log_every_n_steps": 1}
    options = {"ranks": 2 if asked == "ours" else 1, "env": {"WANDB_DATA_DIR": tmp_path, "HOME": tmp_path}}
    fit({**settings, **hooks.callback(hooks.SignalAt, step=3)}, status=75, before=hooks.refuse_connections, **options)
    fit(settings, before=hooks.refuse_connections, **options)

    files = sorted(tmp_path.glob("run/wandb/offline-run-*/*.wandb"))
    assert len(files) == 2 and files[0].name == files[1].name
    found = [record for file in files for record in records(file)]
    assert [record.exit.exit_code for record in found if record.HasField("exit")] == [75, 0]
    rows = [
        {item.key or item.nested_key[0]: item.value_json for item in r.history.item} for r in found if r.history.item
    ]
    assert [row["trainer/global_step"] for row in rows if "train/loss" in row] == ["1", "2", "3", "4"]
    assert [row["trainer/global_step"] for row in rows if "val/score" in row] == ["0", "2", "4"]
    assert sum("validation" in row for row in rows) == 3
    assert any("prior_loss_weight" in str(record.config) for record in found)
    models = [record.artifact for record in found if record.artifact.type == "model"]
    assert [any("unet" in entry.path for entry in one.manifest.contents) for one in models] == [True] * (
        asked == "ours"
    )


def without_wandbs_bucket_clients():
    sys.modules.update(dict.fromkeys(["boto3", "boto3.session"]))
    hooks.refuse_connections()


@pytest.mark.parametrize("server", [s3_server, gcs_server])
def test_a_model_in_a_bucket_is_logged_as_a_reference(fit, tmp_path, server):
    env = {"WANDB_DATA_DIR": tmp_path, "WANDB_DIR": tmp_path, "HOME": tmp_path}
    with server() as bucket:
        settings = {"wandb.project": "dogs", "wandb.offline": True, "output_dir": f"{bucket}/run"}
        fit({**settings, "trainer.max_steps": 1}, before=without_wandbs_bucket_clients, env=env)
        assert "unet" in Run(f"{bucket}/run").names("model")
    (file,) = tmp_path.glob("wandb/offline-run-*/*.wandb")
    models = [record.artifact for record in records(file) if record.artifact.type == "model"]
    assert [entry.ref for model in models for entry in model.manifest.contents] == [f"{bucket}/run/model"]


def test_no_account_is_named_with_the_fix(fit, tmp_path):
    env = {"HOME": tmp_path, "WANDB_BASE_URL": "http://127.0.0.1:1"}
    assert "wandb.offline" in fit({"wandb.project": "dogs"}, status=2, env=env).stderr


def test_the_agents_spelling_of_values(command):
    passed = {"model.lora_rank": 8.0, "model.min_snr_gamma": None, "model.train_text_encoder": False}
    passed |= {"model.learning_rate": 1e-05, "model.lora_targets": ["to_q", "to_v"], "data.class_prompt": None}
    printed = command("fit", *(f"--{key}={value}" for key, value in passed.items()), "--print_config").wait().stdout
    config = yaml.safe_load(printed)
    assert {key: config[key.split(".")[0]][key.split(".")[1]] for key in passed} == passed
