"""What trains is what a viewer shows, and what cannot be shown as one still picture is a bad file."""

import io
import struct
import tarfile

import numpy as np
import pytest
from PIL import Image, PngImagePlugin

from lit_dreambooth.cli.commands import pack
from lit_dreambooth.data import preview
from lit_dreambooth.data.images import decoding, marks
from lit_dreambooth.data.sources import packing
from lit_dreambooth.data.sources.index import INDEX_NAME
from lit_dreambooth.data.sources.reading import Reading
from lit_dreambooth.errors import UserError
from lit_dreambooth.quality import grid
from lit_dreambooth.run.migrations import Rules
from tests.data.colours import (
    RED,
    RED_IN_P3,
    RED_IN_REC_2020,
    flat,
    p3_profile_named_srgb,
    png_with,
    srgb_profile,
    with_codes,
)
from tests.data.fakes import (
    captions_of,
    encoded,
    folder_of,
    indexed,
    picture,
    prepared,
    run_of,
    warning_with,
    write_tar,
)

PRIVATE = "my-home-address"


def seen(data):
    size = decoding.examine(data).size
    return decoding.render(data, decoding.View(size, 0, 0, size, False), (255, 255, 255)).astype(int)


@pytest.fixture(params=["folder", "shard", "pack"])
def source(request, tmp_path):
    def write(files):
        root = folder_of(tmp_path / "set", files)
        if request.param == "shard":
            return write_tar(tmp_path / "set.tar", {name: (root / name).read_bytes() for name in files})
        if request.param == "pack":
            pack.main([str(root), str(root := tmp_path / "pack")])
        return root

    return write


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "HEIF", "AVIF", "TIFF"])
def test_a_profile_is_known_by_its_content(kind):
    data = encoded(
        flat(RED_IN_P3), kind, icc_profile=p3_profile_named_srgb(), **({} if kind == "TIFF" else {"quality": 95})
    )
    assert seen(data)[16, 16] == pytest.approx(RED, abs=3)


def test_an_srgb_profile_changes_nothing():
    assert (seen(encoded(picture(1), icc_profile=srgb_profile())) == np.asarray(picture(1))).all()


@pytest.mark.parametrize("kind", ["PNG", "HEIF", "AVIF"])
@pytest.mark.parametrize(("primaries", "stored"), [(1, RED), (12, RED_IN_P3), (9, RED_IN_REC_2020)])
def test_primaries_that_are_stated_by_a_code(kind, primaries, stored):
    assert seen(with_codes(flat(stored), kind, primaries, 13))[16, 16] == pytest.approx(RED, abs=4)


@pytest.mark.parametrize("mode", ["L", "RGB"])
def test_a_linear_png(mode):
    data = png_with(flat(55, "L").convert(mode), b"gAMA", struct.pack(">I", 100_000))
    assert seen(data)[0, 0] == pytest.approx([128] * 3, abs=1)


@pytest.mark.parametrize("kind", ["PNG", "HEIF", "AVIF"])
@pytest.mark.parametrize(("transfer", "name"), [(16, "PQ"), (18, "HLG")])
def test_hdr_is_a_bad_file(tmp_path, kind, transfer, name):
    root = folder_of(tmp_path / "set", {"a.png": with_codes(flat((148, 148, 148)), kind, 9, transfer)})
    with pytest.raises(UserError, match=rf"a\.png: it is HDR \({name}\); export it"):
        indexed(root)


@pytest.mark.parametrize("kind", ["GIF", "WEBP", "PNG", "AVIF"])
def test_an_animation_is_a_bad_file(source, kind):
    with pytest.raises(UserError, match=r"a\.gif: it is an animation"):
        indexed(source({"a.gif": encoded(picture(0), kind, save_all=True, append_images=[picture(1)])}))


def test_a_jpeg_with_a_second_picture_is_one_photo():
    data = encoded(picture(0), "MPO", save_all=True, append_images=[picture(1)])
    assert (seen(data) == seen(encoded(picture(0), "JPEG"))).all()


@pytest.mark.parametrize(("white", "cause"), [(0, "black all over"), (1, "white is 1 of 255")])
def test_a_mask_that_leaves_nothing_is_a_bad_file(source, white, cause):
    with pytest.raises(UserError, match=rf"a\.png: its mask leaves nothing to learn, since .*{cause}"):
        indexed(source({"a.png": None, "a.mask.png": encoded(flat(white, "L"))}))


def test_such_a_mask_stops_no_run_that_uses_none(tmp_path):
    root = folder_of(tmp_path / "set", {"a.png": None, "a.mask.png": encoded(flat(0, "L"))})
    assert len(indexed(root, masks="none").instances) == 1


def test_such_files_in_an_earlier_pack_stop_a_new_run(tmp_path):
    root = folder_of(tmp_path / "set", {"a.png": None, "a.mask.png": encoded(flat(0, "L"))})
    packing.pack(str(root), str(tmp_path / "pack"), Reading(rules=Rules(3)), accept=lambda index: None)
    with pytest.raises(UserError, match="black all over"):
        prepared(tmp_path / "pack")


def sample(seed):
    return encoded(picture(seed), pnginfo=marks.marked("sample"))


def test_our_own_pictures_never_train_beside_photos(source, tmp_path):
    alone = indexed(folder_of(tmp_path / "alone", {"a.png": None}))
    unmarked_sheet = encoded(preview.contact_sheet(alone.instances, alone.store, alone.options, 1))
    ours = {"sheet.png": unmarked_sheet, "grid.png": grid.grid("a", {"b": [picture(2)]}), "out/dog-0.png": sample(3)}
    data = indexed(source({"a.png": None} | ours))
    assert [key.rpartition("/")[2] for key in captions_of(data)] == ["a.png"]
    assert data.instances_fingerprint == alone.instances_fingerprint
    assert "dog-0.png" in warning_with(data, "`generate` made")


def test_generated_pictures_alone_are_meant_to_train(source):
    data = indexed(source({"a.png": sample(0), "b.png": sample(1)}))
    assert (len(data.instances), data.warnings()) == (2, [])


def phone_photo(kind, image, orientation=6):
    exif = Image.Exif()
    exif[0x0112] = orientation
    exif[0x013B] = PRIVATE
    exif.get_ifd(0x8825)[18] = PRIVATE
    options = {"exif": exif.tobytes(), "xmp": f"<x>{PRIVATE}</x>".encode(), "icc_profile": p3_profile_named_srgb()}
    if kind == "PNG":
        options["pnginfo"] = PngImagePlugin.PngInfo()
        options["pnginfo"].add_text("Comment", PRIVATE)
    if kind == "MPO":
        options |= {"save_all": True, "append_images": [picture(9)]}
    if kind in ("JPEG", "MPO", "GIF"):
        options |= {"comment": PRIVATE, "progressive": kind == "JPEG"}
    return encoded(image, kind, **options) + (PRIVATE.encode() if kind in ("JPEG", "PNG") else b"")


@pytest.mark.parametrize("kind", ["JPEG", "MPO", "PNG", "WEBP", "HEIF", "AVIF", "TIFF", "GIF"])
def test_a_pack_holds_no_metadata_and_trains_as_its_folder(tmp_path, kind):
    clear = picture(2, (64, 32)).convert("RGB" if kind in ("JPEG", "MPO") else "RGBA")
    clear.paste(0, (0, 0, 8, 8))
    files = {"a.jpg": phone_photo(kind, picture(0, (64, 32))), "a.mask.png": phone_photo(kind, picture(1, (64, 32)))}
    root = folder_of(tmp_path / "set", files | {"b.jpg": phone_photo(kind, clear, orientation=1)})
    assert all(PRIVATE.encode() in data for data in files.values())
    pack.main([str(root), str(packed := tmp_path / "pack")])
    assert not [path for path in packed.rglob("*") if path.is_file() and PRIVATE.encode() in path.read_bytes()]
    with tarfile.open(packed / "000000.tar") as tar:
        for member in (one for one in tar if not one.name.endswith(".json")):
            assert set(Image.open(io.BytesIO(tar.extractfile(member).read())).getexif()) <= {0x0112}
    expected = prepared(root, cache="off")
    data = prepared(packed, cache="off")
    assert (data.fingerprint, run_of(data, 2)) == (expected.fingerprint, run_of(expected, 2))
    (packed / INDEX_NAME).unlink()
    assert prepared(packed, cache="off").fingerprint == expected.fingerprint
