"""Bad input ends in exit 2 and a few lines that name the cause and the fix, before any weights load."""

import os
import shutil
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
import torch

from tests.running import flags, metrics


def forbid_weights():
    from lit_dreambooth.data.contract import Step
    from lit_dreambooth.model.network import Network
    from lit_dreambooth.weights import components

    components.fill = Network.initial_weights = Step.__init__ = lambda *_, **__: os._exit(98)


@pytest.mark.parametrize(
    ("settings", "cause", "fix"),
    [
        ({"data.instance_data": "nowhere"}, "nowhere", "data.instance_data"),
        ({"data.instance_data": "empty"}, "no image", "data.instance_data"),
        ({"data.instance_data": None}, "No images", "Set data.instance_data"),
        ({"model.learning_rat": 1}, "Unknown key model.learning_rat", "model.learning_rate?"),
        ({"lora_rank": 1}, "Unknown key lora_rank", "model.lora_rank?"),
        ({"config": "typo.yaml"}, "Unknown key data.instance_promt", "data.instance_prompt?"),
        ({"config": "missing.yaml"}, "does not exist", "demo"),
        ({"config": "broken.yaml"}, "broken.yaml", "line"),
        ({"config": "blank.yaml"}, "blank.yaml is empty", "leave it out"),
        ({"data.global_batch_size": "many"}, "data.global_batch_size", "int"),
        ({"model.learning_rate": -1}, "model.learning_rate is -1", "at least 0"),
        ({"model.base": "empty"}, "model_index.json", "diffusers folder"),
        ({"model.base": "cut"}, "cut off", "again"),
        ({"model.base": "./typo.yaml"}, "no pipeline", "diffusers folder"),
        ({"model.base": "old.ckpt"}, "pickle", ".safetensors"),
        ({"model.optimizer": "adam-w"}, "adam-w is unknown", "adamw"),
        ({"model.optimizer_args": {"beta": 1}}, "beta", "weight_decay"),
        ({"model.lora_rank": 2, "model.lora_targets": ["nope"]}, "nope", "to_q"),
        ({"model.lora_alpha": 4}, "all weights would train", "model.lora_rank"),
        ({"trainer.accumulate_grad_batches": 2}, "accumulate_grad_batches", "data.global_batch_size"),
        ({"trainer.gradient_clip_val": 1}, "gradient_clip_val", "model.max_grad_norm"),
        ({"trainer.precision": "bf16-true"}, "bf16-true", "bf16-mixed"),
        ({"trainer.strategy": "fsdb"}, "fsdb", "Did you mean fsdp"),
        ({"trainer.strategy": "fsdp", "model.optimizer": "prodigy"}, "whole tensors", "adamw"),
        ({"trainer.strategy": "deepspeed_stage_2", "sync": "local"}, "whole gradients", "ddp"),
        ({"trainer.num_nodes": 2}, "nothing has started the other nodes", "torchrun"),
        ({"output_dir": "typo.yaml/run"}, "cannot write", "Choose a folder"),
        (
            {"trainer.devices": 4, "data.global_batch_size": 1, "trainer.max_steps": 800},
            "too few for 4 devices",
            "--data.global_batch_size 2 --trainer.max_steps 400 --model.learning_rate 0.00141",
        ),
        pytest.param(
            {"trainer.accelerator": "auto"},
            "No GPU was found",
            "--trainer.accelerator cpu",
            marks=pytest.mark.skipif(torch.cuda.is_available(), reason="there is a GPU"),
        ),
    ],
)
def test_bad_input(fit, tiny_base, tmp_path, monkeypatch, settings, cause, fix):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "empty").mkdir()
    (tmp_path / "typo.yaml").write_text("data:\n  instance_promt: a dog\n")
    (tmp_path / "broken.yaml").write_text("data:\n  instance_prompt: 'a dog\n")
    (tmp_path / "blank.yaml").write_text("# Nothing yet.\n")
    os.truncate(shutil.copytree(tiny_base(), tmp_path / "cut") / "unet/diffusion_pytorch_model.safetensors", 100_000)
    result = fit(settings, status=2, before=forbid_weights)
    error = result.stderr[result.stderr.index("error: ") :]
    assert cause in error and fix in error
    assert len(error.splitlines()) <= 3
    assert not os.path.exists(result.run)


class GatedHub(BaseHTTPRequestHandler):
    def do_HEAD(self):
        self.send_response(401)
        self.send_header("X-Error-Code", "GatedRepo")
        self.send_header("Content-Length", "0")
        self.end_headers()

    do_GET = do_HEAD

    def log_message(self, *_):
        pass


def test_a_gated_model_with_no_token(usual, tmp_path):
    with HTTPServer(("127.0.0.1", 0), GatedHub) as hub:
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        env = {**os.environ, "HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}", "HF_HOME": str(tmp_path)}
        settings = flags({**usual, "model.base": "someone/gated", "output_dir": tmp_path / "run"})
        command = [sys.executable, "-m", "lit_dreambooth", "fit", *settings]
        done = subprocess.run(command, env=env, capture_output=True, text=True)
        hub.shutdown()
    assert done.returncode == 2
    assert "someone/gated is gated" in done.stderr and "HF_TOKEN" in done.stderr
    assert "Traceback" not in done.stderr


def test_help_imports_nothing_heavy():
    done = subprocess.run([sys.executable, "-X", "importtime", "-m", "lit_dreambooth", "--help"], capture_output=True)
    assert done.returncode == 0 and b"fit" in done.stdout
    assert not any(name in done.stderr for name in (b"torch", b"numpy", b"jsonargparse"))


def test_a_lasting_nan_stops_the_run_and_is_never_saved(fit):
    settings = {"model.optimizer": "sgd", "model.learning_rate": 1e30, "checkpoint_every": 2, "trainer.max_steps": 30}
    result = fit(settings, status=1)
    assert "NaN" in result.stderr and "model.learning_rate" in result.stderr
    assert len(metrics(result.run)) < 10
    assert not list(result.run.glob("checkpoints/*/manifest.json")) and not (result.run / "model").exists()


def run_out_of_memory():
    from lit_dreambooth.module import DreamBooth

    DreamBooth.losses = lambda *_: torch.empty(2**60, dtype=torch.uint8)


def test_out_of_memory_becomes_advice(fit):
    result = fit(status=1, before=run_out_of_memory)
    assert "Out of memory" in result.stderr and "--data.micro_batch_size 1" in result.stderr
    assert "Traceback" not in result.stderr
