"""Runs that read from and write to real local S3, GCS and HTTP servers."""

import os
import re
import shutil
import tarfile

import pytest
from safetensors.torch import load

from lit_dreambooth import storage
from lit_dreambooth.errors import UserError
from lit_dreambooth.run import Run, lease
from tests import hooks
from tests.data.servers import gcs_server, http_server, s3_server
from tests.running import disagreement, report, wait_for, weights

UNET = "model/unet/diffusion_pytorch_model.safetensors"


def quick_and_local():
    lease.RENEW_SECONDS, storage.RETRY_PAUSES = 0.2, (0.01,) * 5
    hooks.refuse_connections()


@pytest.fixture(scope="module")
def packed(command, mixed_photos, tmp_path_factory):
    folder = tmp_path_factory.mktemp("site") / "shards"
    command("pack", mixed_photos, folder).wait().succeeded()
    return folder


@pytest.fixture(scope="module")
def on_disk(fit):
    return fit().run


@pytest.mark.parametrize("kind", ["s3", "gs"])
def test_a_run_reads_from_a_bucket_writes_to_it_and_resumes(fit, command, packed, on_disk, tmp_path, kind):
    faults = []
    with s3_server(faults=faults) if kind == "s3" else gcs_server() as bucket:
        for file in filter(os.path.isfile, packed.iterdir()):
            storage.write_atomic(f"{bucket}/shards/{file.name}", file.read_bytes())
        settings = {"data.instance_data": f"{bucket}/shards", "output_dir": f"{bucket}/run", "checkpoint_every": 1}
        settings |= {"data.cache": "off"}
        faults += [None, None, "drop", 503] * (kind == "s3")
        fit({**settings, **hooks.callback(hooks.SignalAt, step=4, name="SIGKILL")}, status=-9, before=quick_and_local)
        assert not faults
        # The kill may come while step 3's checkpoint is being uploaded.
        assert re.search("resuming from step [23]", fit(settings, before=quick_and_local).stderr)

        run = Run(f"{bucket}/run")
        assert run.read("metrics.csv") == (on_disk / "metrics.csv").read_bytes()
        assert all(
            value.equal(weights(on_disk / "model")[f"unet.{name}"]) for name, value in load(run.read(UNET)).items()
        )
        assert run.names() == sorted(set(os.listdir(on_disk)) - {".lock"})
        command("export", run.name, "--format=diffusers", "--out", tmp_path / "out").wait().succeeded()
        assert (tmp_path / "out" / UNET.removeprefix("model/")).read_bytes() == run.read(UNET)


class Clock:
    """Stands in for the time module. It moves only when somebody sleeps, and `meanwhile` happens then."""

    def __init__(self):
        self.now = 0.0
        self.meanwhile = lambda: None

    def sleep(self, seconds):
        self.now += seconds
        self.meanwhile()

    def time(self):
        return self.now

    monotonic = time


def test_a_lease_keeps_out_a_second_job_and_fences_a_first_that_lost_it(monkeypatch):
    clock = Clock()
    monkeypatch.setattr(lease, "time", clock)
    monkeypatch.setattr(lease, "RENEW_SECONDS", 3600)  # So that only the test renews it.
    with s3_server() as bucket:
        first, second = Run(f"{bucket}/run"), Run(f"{bucket}/run")
        first.lock()
        clock.meanwhile = first._lock.renew
        with pytest.raises(UserError, match="Another job"):
            second.lock()
        clock.meanwhile = lambda: None  # The first job is cut off from the bucket.
        second.lock()
        for attempt in (first.check_lock, first._lock.renew):
            with pytest.raises(UserError, match="Another job"):
                attempt()
        first.unlock()
        assert second.exists(".lock")
        second.unlock()


def test_a_lease_renews_itself(monkeypatch, tmp_path):
    monkeypatch.setattr(lease, "RENEW_SECONDS", 0.01)
    folder = Run(str(tmp_path))
    held = lease.Lease(folder)
    first = folder.read(".lock")
    wait_for(lambda: folder.read(".lock") != first)
    held.release()


def test_http_with_a_fault_in_mid_shard_and_a_signature_that_is_kept_nowhere(fit, packed, on_disk, tiny_base, tmp_path):
    with http_server(packed, token="s3cr3t") as server:
        server.faults += [None, "drop", 503]
        settings = {"data.instance_data": f"{server.url}/000000.tar?signature=s3cr3t", "data.cache_dir": tmp_path}
        result = fit(settings, before=quick_and_local, env={"HF_TOKEN": "hf_s3cr3t"})
        assert not server.faults
    assert disagreement(on_disk, result.run, tiny_base()) == 0
    kept = [file.read_bytes() for folder in (result.run, tmp_path) for file in folder.rglob("*") if file.is_file()]
    assert not any(b"s3cr3t" in content for content in [*kept, result.stderr.encode()])


def test_skips_are_counted_in_the_report_and_keep_a_resume_exact(fit, packed, mixed_photos, tiny_base, tmp_path):
    """One image is known to be bad before training, and one is found to be in a step."""
    shards = shutil.copytree(packed, tmp_path / "shards")
    with tarfile.open(shards / "000000.tar") as tar:
        offset = next(member.offset_data for member in tar if member.name.endswith(".png"))
    with (shards / "000000.tar").open("r+b") as file:
        file.seek(offset + 100)
        file.write(b"damage")
    folder = shutil.copytree(mixed_photos, tmp_path / "folder")
    (folder / "bad.jpg").write_bytes(b"no image")
    for source in (shards, folder):
        settings = {"data.instance_data": source, "data.cache": "off"}
        assert "data.max_skipped_share" in fit(settings, status=None).stderr.split("error: ")[1]
        settings["data.max_skipped_share"] = 0.2
        whole, run = fit(settings).run, fit({**settings, **hooks.callback(hooks.SignalAt, step=3)}, status=75).run
        fit({**settings, "output_dir": run})
        assert disagreement(whole, run, tiny_base()) == 0
        assert report(whole)["data"]["skipped_images"] == report(run)["data"]["skipped_images"] == 1
