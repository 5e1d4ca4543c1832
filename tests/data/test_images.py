"""Image files as people have them give the pixels of the clean file."""

import struct
import zlib

import numpy as np
import pytest
from PIL import Image, ImageCms, ImageDraw

from lit_dreambooth.data.images import decoding
from lit_dreambooth.data.images.decoding import View
from lit_dreambooth.data.limits import BadSample
from tests.data.fakes import encoded, picture, prepared

CLEAN = picture(1, (96, 64))
GREY = CLEAN.convert("L")
WHITE = (255, 255, 255)


def seen(data, background=WHITE):
    size = decoding.examine(data).size
    return decoding.render(data, View(size, 0, 0, size, False), background).astype(int)


def difference(data, expected, **options):
    return np.abs(seen(data, **options) - np.asarray(expected.convert("RGB"))).mean()


@pytest.mark.parametrize(
    ("image", "kind", "expected", "tolerance"),
    [
        *((CLEAN, kind, CLEAN, 0) for kind in ("PNG", "BMP", "TIFF")),
        *((CLEAN, kind, CLEAN, 3) for kind in ("JPEG", "WEBP", "AVIF", "HEIF")),
        (CLEAN, "GIF", CLEAN, 6),
        (GREY, "PNG", GREY, 0),
        (GREY.convert("LA"), "PNG", GREY, 0),
        (GREY.convert("1"), "PNG", GREY.convert("1"), 0),
        (CLEAN.convert("CMYK"), "JPEG", CLEAN, 3),
        (CLEAN.convert("CMYK"), "TIFF", CLEAN, 0),
        (CLEAN.quantize(), "PNG", CLEAN.quantize(), 0),
        (Image.fromarray(np.asarray(GREY).astype(np.uint16) * 257), "PNG", GREY, 0),
        (Image.fromarray(np.asarray(GREY).astype(np.uint16) * 257), "TIFF", GREY, 0),
        (Image.fromarray(np.asarray(GREY).astype(np.float32) / 255), "TIFF", GREY, 0),
    ],
    ids=lambda value: getattr(value, "mode", value),
)
def test_formats_and_modes(image, kind, expected, tolerance):
    assert difference(encoded(image, kind), expected) <= tolerance


# How a camera stores the upright picture for each orientation, from the EXIF standard's table.
STORED = {
    2: np.fliplr,
    3: lambda a: np.rot90(a, 2),
    4: np.flipud,
    5: lambda a: a.transpose(1, 0, 2),
    6: np.rot90,
    7: lambda a: np.rot90(a, 2).transpose(1, 0, 2),
    8: lambda a: np.rot90(a, -1),
}


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "TIFF", "AVIF", "HEIF"])
def test_exif_orientation(kind):
    for orientation, store in STORED.items():
        exif = Image.Exif()
        exif[0x0112] = orientation
        data = encoded(Image.fromarray(store(np.asarray(CLEAN))), kind, exif=exif.tobytes())
        assert decoding.examine(data).size == (96, 64), orientation
        assert difference(data, CLEAN) < 3, orientation
        small = decoding.render(data, View((24, 16), 4, 0, (16, 16), False), WHITE).astype(int)
        assert np.abs(small - np.asarray(CLEAN.resize((24, 16)))[:, 4:20]).mean() < 4, orientation


def test_transparency_lands_on_the_background():
    clear = Image.new("RGBA", (8, 8), (200, 0, 0, 0))
    clear.putpixel((0, 0), (200, 0, 0, 128))
    pixels = seen(encoded(clear), background=(0, 0, 100))
    assert pixels[0, 0].tolist() == [100, 0, 50]
    assert pixels[4, 4].tolist() == [0, 0, 100]
    for keyed in (Image.new("P", (8, 8), 0), Image.new("L", (8, 8), 0), Image.new("I;16", (8, 8), 0)):
        with pytest.raises(BadSample, match="transparent all over"):
            seen(encoded(keyed, transparency=0))
        keyed.putpixel((0, 0), 1)
        pixels = seen(encoded(keyed, transparency=0))
        assert (pixels[1:] == 255).all() and (pixels[0, 0] <= 1).all()


def test_colour_profiles_are_applied_and_broken_ones_ignored():
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    # The same primaries under each other's names: what is stored as red is then blue.
    swapped = profile.replace(b"rXYZ", b"####").replace(b"bXYZ", b"rXYZ").replace(b"####", b"bXYZ")
    swapped = swapped.replace("sRGB".encode("utf-16-be"), "Test".encode("utf-16-be"))
    stored = Image.fromarray(np.asarray(CLEAN)[..., ::-1])
    for kind in ("PNG", "JPEG", "HEIF"):
        assert difference(encoded(stored, kind, icc_profile=swapped), CLEAN) < 3
    assert difference(encoded(stored.convert("RGBA"), icc_profile=swapped), CLEAN) < 1
    assert difference(encoded(CLEAN, icc_profile=b"broken"), CLEAN) == 0


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "AVIF", "HEIF", "TIFF"])
def test_a_cut_off_file_is_found(kind):
    noise = Image.fromarray(np.random.default_rng(0).integers(256, size=(64, 64, 3), dtype=np.uint8))
    data = encoded(noise, kind)
    with pytest.raises(BadSample, match="damaged"):
        decoding.examine(data[: len(data) * 3 // 4])


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("side", [17_000, 100_000])
def test_too_many_pixels_are_refused_from_the_header(side):
    data = bytearray(encoded(CLEAN))
    data[16:24] = struct.pack(">II", side, side)
    data[29:33] = struct.pack(">I", zlib.crc32(data[12:29]))
    with pytest.raises(BadSample, match="limit of 268,435,456 pixels"):
        decoding.examine(bytes(data))


@pytest.mark.parametrize("keys", [{}, {"buckets": False}, {"upscale": False}, {"random_crop": True}])
def test_a_circle_stays_round_in_instance_and_class_images(tmp_path, keys):
    for name, (width, height) in {"instance": (900, 520), "class": (470, 900)}.items():
        image = Image.new("RGB", (width, height))
        ImageDraw.Draw(image).circle((width / 2, height / 2), 150, "white")
        (tmp_path / name).mkdir()
        image.save(tmp_path / name / "circle.jpg")
    prior = {"class_data": str(tmp_path / "class"), "class_prompt": "a circle", "num_class_images": 1}
    data = prepared(tmp_path / "instance", resolution=128, cache="off", **prior, **keys)
    found = [pixels[..., 0] > 127 for one in data.load_step(0).micro_batches for pixels in one.pixels]
    assert len(found) == 2
    for circle in found:
        assert abs(int(circle.any(0).sum()) - int(circle.any(1).sum())) <= 1
        assert (circle.shape[0] == circle.shape[1]) == ("buckets" in keys)


def test_views_are_opt_in_and_geometry_and_masks_follow_them(tmp_path):
    ramp = Image.fromarray(np.tile(np.arange(0, 240, 4, dtype=np.uint8), (32, 1)))
    ramp.save(tmp_path / "a.png")
    ramp.save(tmp_path / "a-masklabel.png")

    def views(**keys):
        data = prepared(tmp_path, buckets=False, cache="off", **keys)
        found = set()
        for one in (data.load_step(number).micro_batches[0] for number in range(120)):
            first, last = (int(value) // 4 for value in one.pixels[0, 0, [0, -1], 0])
            assert one.geometry[0].tolist() == [32, 60, 0, first if first < last else 59 - first, 32, 32]
            assert np.allclose(one.mask[0, 0, 0] * 255, one.pixels[0, 0, :, 0].float().view(8, 4).mean(1), atol=1)
            found.add((first, last))
        return found

    assert views() == {(14, 45)}
    assert views(random_flip=True) == {(14, 45), (45, 14)}
    assert views(random_crop=True) == {(left, left + 31) for left in range(0, 29, 4)}
    assert len(views(random_crop=True, random_flip=True)) == 16


@pytest.mark.parametrize("cache", ["on", "off"])
def test_masks_from_a_folder_from_alpha_or_not_at_all(tmp_path, cache):
    half = Image.new("L", (32, 32))
    half.paste(255, (0, 0, 16, 32))
    (tmp_path / "set" / "masks").mkdir(parents=True)
    half.rotate(180).resize((64, 64), Image.Resampling.NEAREST).save(tmp_path / "set" / "masks" / "a.png")
    Image.merge("RGBA", (*picture(0).split(), half)).save(tmp_path / "set" / "a.png")
    picture(1).save(tmp_path / "set" / "b.jpg")

    def masks(**keys):
        one = prepared(tmp_path / "set", global_batch_size=3, cache=cache, **keys).load_step(0).micro_batches[0]
        return None if one.mask is None else dict(zip(one.keys, one.mask[:, 0, 0].tolist(), strict=True))

    assert masks(mask_data=str(tmp_path / "set" / "masks")) == {"a.png": [0] * 4 + [1] * 4, "b.jpg": [1] * 8}
    assert masks(masks="alpha")["a.png"] == [1] * 4 + [0] * 4
    assert masks(masks="none") is None
