import json
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from lit_dreambooth.cli.commands import inspect

PHOTOS = Path(__file__).parents[3] / "shared" / "photos"


@pytest.fixture
def folder(tmp_path):
    folder = tmp_path / "set" / "3_sks dog"
    folder.mkdir(parents=True)
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.new("RGB", (800, 600), "red").save(folder / "turned.jpg", exif=exif)
    # Green at its ends, which the crop cuts away.
    strip = Image.new("RGB", (1000, 100), "#00ff00")
    strip.paste("blue", (250, 0, 750, 100))
    strip.save(folder.parent / "strip.png")
    (folder.parent / "strip.txt").write_text("a strip")
    (folder.parent / "bad.jpg").write_text("no image")
    return folder.parent


def test_json(folder, capsys):
    inspect.main(["--data.instance_prompt", "unused", str(folder), "--json"])
    found = json.loads(capsys.readouterr().out)
    assert [[one[name] for name in ("key", "caption", "repeats", "size", "bucket")] for one in found["samples"]] == [
        ["strip.png", "a strip", 1, [1000, 100], [1024, 256]],
        ["3_sks dog/turned.jpg", "sks dog", 3, [600, 800], [448, 576]],
    ]
    assert found["skipped"] == [{"key": "bad.jpg", "reason": "it is not an image, or its start is damaged"}]


def test_table_and_sheet(folder, tmp_path, capsys):
    inspect.main([f"--data.instance_data={folder}", "--data.resolution", "256", "--sheet", str(tmp_path / "sheet.png")])
    text = capsys.readouterr().out
    assert ["512x128", "1", "1", "60.0%", "1"] in [line.split() for line in text.splitlines()]
    assert "bad.jpg: it is not an image" in text
    assert "`fit` would stop: 1 of 3 images" in text
    pixels = np.asarray(Image.open(tmp_path / "sheet.png")).astype(int)
    red, green, blue = ((np.abs(pixels - 255 * np.eye(3)[channel]).sum(-1) < 9).sum() for channel in range(3))
    assert (green, blue) == (0, 240 * 60)
    assert red == 186 * 240  # The bucket of `fit`, 224 x 288.


@pytest.mark.skipif(not PHOTOS.is_dir(), reason="the DreamBooth photos are not beside the checkout")
def test_real_photos_need_no_prompt_or_model(capsys):
    inspect.main([str(PHOTOS / "dog"), "--json"])
    found = json.loads(capsys.readouterr().out)
    assert [one["key"] for one in found["samples"]] == [f"0{number}.jpg" for number in range(5)]
    assert {tuple(one["bucket"]) for one in found["samples"]} == {(512, 512)}
