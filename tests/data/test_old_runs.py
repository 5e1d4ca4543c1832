"""A run of release 0.1 keeps the images and captions that it began with. That release made all in run-v1/."""

import json
import shutil
from pathlib import Path

import pytest

from lit_dreambooth.cli.commands import pack
from lit_dreambooth.data.ranks import OneRank
from lit_dreambooth.data.sources import packing
from lit_dreambooth.data.sources.reading import Reading
from lit_dreambooth.datamodule import DreamBoothDataModule
from lit_dreambooth.errors import UserError
from lit_dreambooth.run.migrations import CURRENT_RULES, Rules
from tests.data.fakes import captions_of, folder_of, indexed, warning_with
from tests.running import metrics, report

STORED = Path(__file__).parent / "run-v1"
MANIFEST = json.loads((STORED / "run/checkpoints/step-00000002/manifest.json").read_text())
LOSSES_V3 = [1.95162547, 2.71235073, 2.15085202, 1.89701992]


def read(source, manifest, max_skipped_share=0.2):
    data = DreamBoothDataModule(str(source), "a sks ball", trigger="sks", max_skipped_share=max_skipped_share)
    data.keep_reading_of(manifest)
    data.index(resolution=32, size_multiple=4, seed=0, ranks=OneRank())
    return data


def test_an_old_run_and_a_new_one_read_one_folder_each_by_its_own_rules():
    new = read(STORED / "photos", {"reading_version": CURRENT_RULES.version}, max_skipped_share=0.5)
    old = read(STORED / "photos", MANIFEST)
    assert old.instances_fingerprint == MANIFEST["instance_data"]
    assert captions_of(old) == {
        "a.png": "sks, [trigger] on grass in the sun",
        "b.png": "sks café",
        "c.png": "a sks ball",
        "_controls/a.depth.png": "a sks ball",
    }
    assert all("A new run" in warning_with(old, name) for name in ("_controls/a.depth.png", "metadata.json", "[name]"))
    assert captions_of(new) == {"a.png": "sks on grass, in the sun", "c.png": "sks ball at sea"}


def test_an_old_run_resumes_twice_with_the_losses_that_its_release_gave(command, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(STORED, tmp_path / "copy"))
    for last in (3, 4):
        result = command("fit", "--config", "run/config.yaml", "--trainer.max_steps", last).wait().succeeded()
        assert f"resuming from step {last - 1}" in result.stderr
        assert "1 file not used" in result.stderr
        assert "generated for" not in result.stderr
    losses = [row["train/loss"] for row in metrics("run")]
    assert losses == pytest.approx([1.68159986, 2.37366277, 1.92789006, 1.36555392], rel=1e-3)


def test_an_old_run_joins_the_lines_of_a_new_pack_as_it_did(tmp_path):
    pack.main([str(STORED / "photos"), str(tmp_path / "pack"), "--max_skipped_share=0.5"])
    assert captions_of(read(tmp_path / "pack", MANIFEST))["a.png"] == "sks, [trigger] on grass in the sun"


def test_a_run_of_reading_version_3_goes_on_with_its_faults_and_names_them(command, tmp_path, monkeypatch):
    """Release 0.2 made all in run-v3/, and gave these losses."""
    monkeypatch.chdir(shutil.copytree(STORED.with_name("run-v3"), tmp_path / "copy"))
    said = command("fit", "--config", "run/config.yaml", "--trainer.max_steps", 4).wait().succeeded().stderr
    assert [row["train/loss"] for row in metrics("run")] == pytest.approx(LOSSES_V3, rel=1e-5)
    faults = said.partition("with these faults:")[2]
    for words in ("Windows-1252", "moving.gif: it is an animation", "p3.png: it trains in other colours", "JSON"):
        assert words in faults
    assert "--start_from" in faults
    assert any("these faults" in warning for warning in report("run")["warnings"])
    assert "would stop" not in command("inspect", "--config=run/config.yaml").wait().succeeded().stdout
    fork = command("fit", "--config=run/config.yaml", "--start_from=run", "--output_dir=fork").wait()
    assert fork.status == 2 and "moving.gif: it is an animation" in fork.stderr


def test_a_pack_that_assumed_an_encoding_needs_the_users_word_for_a_new_run(tmp_path):
    root = folder_of(tmp_path / "set", {"a.png": None, "a.txt": "sks café".encode("cp1252")})
    packing.pack(str(root), str(tmp_path / "pack"), Reading(rules=Rules(3)), accept=lambda index: None)
    with pytest.raises(UserError, match=r"not Unicode, such as a\.txt.*data\.caption_encoding"):
        indexed(tmp_path / "pack")
    assert captions_of(indexed(tmp_path / "pack", caption_encoding="cp1252")) == {"a.png": "sks café"}
    assert captions_of(read(tmp_path / "pack", {"reading_version": 3})) == {"a.png": "sks café"}


def test_a_new_run_leaves_out_the_control_images_of_an_old_pack(tmp_path):
    root = folder_of(tmp_path / "set", {"a.png": None, "_controls/a.depth.png": None})
    packing.pack(str(root), str(tmp_path / "pack"), Reading(rules=Rules(1)), accept=lambda index: None)
    assert len(read(tmp_path / "pack", MANIFEST).instances) == 2
    assert list(captions_of(indexed(tmp_path / "pack"))) == ["a.png"]


def test_a_stored_run_still_reads_utf_32(tmp_path):
    root = folder_of(tmp_path / "set", {"a.png": None, "a.txt": "sks 犬".encode("utf-32")})
    assert captions_of(read(root, {"reading_version": 3})) == {"a.png": "sks 犬"}


def test_a_newer_releases_rules_are_refused():
    with pytest.raises(UserError, match="Upgrade"):
        read(STORED / "photos", {"reading_version": CURRENT_RULES.version + 1})
