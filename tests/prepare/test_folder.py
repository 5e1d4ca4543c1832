"""What `prepare` writes, keeps and says. Stand-ins for the models find red shapes; test_models.py has the real ones."""

import re
import shutil
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, ImageDraw, ImageFilter, ImageOps
from scipy import ndimage

from lit_dreambooth.cli.commands import inspect, prepare
from lit_dreambooth.data.plan.buckets import Buckets, Views
from lit_dreambooth.errors import UserError
from lit_dreambooth.prepare import preparer
from lit_dreambooth.prepare.captioning import caption_of
from lit_dreambooth.prepare.cropping import crop_for
from lit_dreambooth.prepare.finding import Found
from tests.data.fakes import captions_of, contents, indexed

RED, DARK_RED = (255, 0, 0), (215, 0, 0)


def is_red(image):
    pixels = np.asarray(image, int)
    return (pixels[..., 0] > 200) & (pixels[..., 1:].max(axis=2) < 40)


def photo(seed, size=(600, 520), boxes=((200, 100, 440, 380),), colour=RED):
    rng = np.random.default_rng(seed)
    coarse = Image.fromarray(rng.integers(60, 190, (6, 6, 3), dtype=np.uint8)).resize(size)
    image = Image.fromarray(np.asarray(coarse) + rng.integers(0, 30, (*size[::-1], 1), dtype=np.uint8))
    for box in boxes:
        ImageDraw.Draw(image).ellipse(box, colour)
    return image


@pytest.fixture(autouse=True)
def asked(monkeypatch):
    """It lists the models' calls. A call past `stop_at` is a Ctrl-C."""
    calls = SimpleNamespace(made=[], stop_at=None)

    def model(name, **methods):
        def noted(method):
            def call(*arguments):
                if len(calls.made) == calls.stop_at:
                    raise KeyboardInterrupt
                calls.made.append(name)
                return method(*arguments)

            return call

        quiet = {"check": lambda: None, "forget": lambda: None}
        made = SimpleNamespace(**quiet, **{key: noted(method) for key, method in methods.items()})
        monkeypatch.setattr(preparer, name, lambda *_: made)

    def find(image, _):
        mask = Image.fromarray(ndimage.binary_opening(is_red(image), iterations=2))
        return Found(mask.getbbox(), ndimage.label(mask)[1]) if mask.getbbox() else None

    def embedding(images):
        is_dark = np.median(np.asarray(images[0])[is_red(images[0])][:, 0]) < 235
        return torch.tensor([[0.0, 1.0] if is_dark else [1.0, 0.0]])

    model("Detector", find=find)
    model("Segmenter", outline=lambda image, _: Image.fromarray(is_red(image)).convert("L"))
    model("Captioner", caption=lambda _, subject, __: f"a photo of {subject} <b>outside</b>")
    model("Encoder", images=embedding)
    return calls


@pytest.fixture
def photos(tmp_path):
    (folder := tmp_path / "photos").mkdir()
    for number in range(3):
        photo(number).save(folder / f"{number}.png")
    return folder


@pytest.fixture
def run(photos, tmp_path, capsys):
    def call(*flags, source=photos, out=tmp_path / "out"):
        subject = [] if any(flag.startswith("--subject") for flag in flags) else ["--subject=sks ball"]
        prepare.main([str(source), str(out), *subject, *flags])
        return capsys.readouterr().out

    return call


def visible(folder):
    return sorted(str(path.relative_to(folder)) for path in folder.rglob("*.*") if ".prepare" not in path.parts)


def test_phone_photos_become_a_folder_that_trains_and_the_originals_stay(run, photos, tmp_path):
    exif = Image.Exif()
    exif[0x0112], exif[0x010F] = 6, "a secret camera"
    photo(5, (800, 600)).rotate(90, expand=True).save(photos / "0.JPG", exif=exif, quality=95)
    (photos / "trip").mkdir()
    photo(6).save(photos / "trip/a #1.heic")
    (photos / "1.txt").write_text("my own words")
    before = contents(photos)
    run()
    out = tmp_path / "out"
    assert contents(photos) == before and not any(b"secret" in data for data in contents(out).values())
    data = indexed(out, instance_prompt="a photo of sks ball", trigger=None)
    usual = "a photo of sks ball <b>outside</b>"
    assert captions_of(data) == {"1.jpg": "sks ball, my own words"} | dict.fromkeys(
        ("0.jpg", "0-2.jpg", "2.jpg", "trip/a #1.jpg"), usual
    )
    assert not list(data.remarks.unused())
    image, mask = (Image.open(out / name) for name in ("0.jpg", "0.mask.png"))
    assert image.size == mask.size == (800, 600)
    assert np.asarray(mask)[ndimage.binary_erosion(is_red(image), iterations=2)].min() == 255
    assert mask.getpixel((0, 0)) == 64
    page = (out / "index.html").read_text()
    assert "<b>outside" not in page and 'src="trip/a%20%231.jpg"' in page


def test_it_says_what_would_spoil_the_run(run, photos, tmp_path, capsys):
    shutil.copy(photos / "0.png", photos / "copy.png")
    ImageOps.mirror(photo(1).resize((560, 485))).save(photos / "near.jpg")
    photo(10).filter(ImageFilter.GaussianBlur(4)).save(photos / "soft.png")
    Image.new("RGB", (600, 600)).save(photos / "black.png")
    photo(11, boxes=()).save(photos / "empty.png")
    photo(12, boxes=[(0, 0, 250, 250), (300, 260, 550, 510)]).save(photos / "two.png")
    photo(13, boxes=[(100, 100, 160, 160)]).save(photos / "tiny.png")
    photo(14, boxes=[(20, 200, 300, 500)], colour=DARK_RED).save(photos / "stranger.png")
    (photos / "broken.jpg").write_text("no image")
    without_models = {
        "copy.png": "a copy of 0.png",
        "near.jpg": "nearly the same as 1.png",
        "soft.png": "blurred",
        "black.png": "blank",
    }
    wanted = without_models | {"empty.png": "no ball was found", "two.png": "shows 2", "tiny.png": "too small"}
    wanted |= {"stranger.png": "another ball", "broken.jpg": "not an image"}
    said = dict(re.findall(r"^  (\S+): (.*)", run(), re.M))
    assert said.keys() == wanted.keys() and all(words in said[name] for name, words in wanted.items())
    written = {name.partition(".")[0] for name in visible(tmp_path / "out")}
    assert written == {"0", "1", "2", "near", "soft", "two", "tiny", "stranger", "index"}
    run("--keep_all")
    assert {"copy.jpg", "black.txt", "empty.jpg"} <= set(visible(tmp_path / "out"))

    inspect.main([str(photos), "--sheet_images=0", "--data.instance_prompt=a ball"])
    said = dict(re.findall(r"^  (\S+): (.*)", capsys.readouterr().out.partition("Could spoil")[2], re.M))
    assert said.keys() == without_models.keys() and all(words in said[name] for name, words in without_models.items())


@pytest.mark.parametrize("stop_at", range(4, 9))
def test_it_goes_on_after_a_stop_and_repeats_no_finished_photo(run, asked, tmp_path, stop_at):
    asked.stop_at = stop_at
    with pytest.raises(KeyboardInterrupt):
        run()
    asked.stop_at = None
    run()
    assert asked.made.count("Captioner") == 3
    asked.made.clear()
    run()
    assert asked.made == []
    run(out=tmp_path / "at once")
    for name in visible(tmp_path / "at once"):
        assert (
            name == "index.html" or (tmp_path / "out" / name).read_bytes() == (tmp_path / "at once" / name).read_bytes()
        )


def test_what_the_user_has_edited_or_deleted_stays_so(run, photos, tmp_path):
    out = tmp_path / "out"
    photo(3).save(photos / "3.png")
    run()
    (out / "0.txt").write_text("my caption")
    Image.new("L", Image.open(out / "0.jpg").size, 200).save(out / "0.mask.png")
    (out / "1.jpg").unlink()
    (out / "2.txt").unlink()
    (photos / "3.png").unlink()
    photo(4).save(photos / "4.png")
    (out / "4.txt").write_text("written ahead")
    said = run("--subject=zwx ball", "--background=0")
    assert "1.png: you deleted its image" in said
    assert [name for name in visible(out) if name.endswith(".jpg")] == ["0.jpg", "2.jpg", "4.jpg"]
    assert [(out / f"{name}.txt").read_text()[:14] for name in "024"] == [
        "my caption",
        "a photo of zwx",
        "written ahead",
    ]
    assert [Image.open(out / f"{name}.mask.png").getpixel((0, 0)) for name in "02"] == [200, 0]
    assert not list(out.glob("[13].*")) and "with your caption and mask" in (out / "index.html").read_text()


def test_bad_places_and_words_are_refused(run, photos, tmp_path):
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine/0.jpg").write_text("mine")
    (tmp_path / "other").mkdir()
    photo(0, boxes=()).save(tmp_path / "other/x.png")
    run()
    for flags, places, said in [
        ([], {"out": photos}, "never changed"),
        ([], {"out": photos / "inside"}, "never changed"),
        ([], {"out": tmp_path / "mine"}, "did not write"),
        ([], {"source": tmp_path / "lost"}, "PHOTOS"),
        ([], {"source": tmp_path / "other"}, "from other photos"),
        ([], {"source": tmp_path / "other", "out": tmp_path / "new"}, "No photo is left"),
        (["--subject=sks"], {}, "--class_name"),
        (["--background=2"], {}, "at most 1"),
    ]:
        with pytest.raises(UserError, match=said):
            run(*flags, **places)
    assert len(list(photos.iterdir())) == 3 and (tmp_path / "mine/0.jpg").read_text() == "mine"


@given(st.tuples(*[st.integers(600, 4200)] * 2), st.tuples(*[st.floats(0, 1)] * 4))
@settings(derandomize=True, max_examples=150, deadline=None)
def test_no_bucket_cuts_a_subject_that_fits_a_square(size, draws):
    sides = [max(round(draw * min(size)), 30) for draw in draws[:2]]
    corner = [round(draw * (whole - side)) for draw, whole, side in zip(draws[2:], size, sides, strict=True)]
    left, top, right, bottom = crop_for((*corner, corner[0] + sides[0], corner[1] + sides[1]), size)
    cropped = (right - left, bottom - top)
    assert min(left, top) >= 0 and right <= size[0] and bottom <= size[1]
    for resolution in (512, 768, 1024):
        buckets = Buckets.choose(resolution, 16, None, None, None, upscale=True, enabled=True)
        (bucket,), _ = buckets.assign(*np.array(cropped)[:, None])
        view = Views().view(0, buckets.scaled(cropped, bucket), bucket)
        for axis, (start, cut) in enumerate([(left, view.left), (top, view.top)]):
            scale = view.scaled[axis] / cropped[axis]
            first = (corner[axis] - start) * scale - cut
            assert first >= -3 and first + sides[axis] * scale <= bucket[axis] + 3


@pytest.mark.parametrize(
    ("answer", "rest"),
    [
        (" sitting on a rock. It is brown.", " sitting on a rock"),
        (" on a table, by a cup, by a cup, and the li", " on a table, by a cup"),
        (" on a {red|blue} sofa.", " on a redblue sofa"),
        ("", ""),
    ],
)
def test_a_caption_names_the_subject_in_one_plain_sentence(answer, rest):
    assert caption_of(answer, "sks dog") == f"a photo of sks dog{rest}"
