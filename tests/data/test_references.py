"""An edit's references are found in each trainer's layout, and stay on their result's pixels."""

import json

import numpy as np
import pytest
import torch
from PIL import Image

from lit_dreambooth.cli.commands import inspect, pack
from lit_dreambooth.data.sources import index
from lit_dreambooth.errors import UserError
from tests.data.fakes import FakeBase, encoded, folder_of, indexed, moments_of, picture, prepared, text_of, write_tar

SQUARE, WIDE, TALL = (32, 32), (64, 32), (32, 64)


def png(size):
    return encoded(picture(size[0], size))


def sizes_of(data):
    samples = data.instances
    return {
        samples.key(number).rpartition("/")[2]: [tuple(one.size) for one in samples.index.references(number)]
        for number in range(len(samples))
    }


def open_pairs(root, folders, **keys):
    return indexed(root / "after", reference_data=[str(root / name) for name in folders] or None, **keys)


LAYOUTS = {
    "a folder for each": ({"one/a.jpg": WIDE, "two/a.png": TALL, "one/b.webp": TALL}, ["one", "two"]),
    "numbered": ({"one/a_0.png": WIDE, "one/a_1.png": TALL, "one/b.png": TALL}, ["one"]),
    "numbers, not letters, give the order": (
        {"one/a_2.png": WIDE, "one/a_10.png": TALL, "one/b_0000.png": TALL},
        ["one"],
    ),
    "another case": (
        {"one/A.PNG": WIDE, "two/a.png": TALL, "one/B.png": TALL, "one/Thumbs.db": SQUARE},
        ["one", "two"],
    ),
    "beside": ({"after/a.reference_1.png": WIDE, "after/a.reference_2.png": TALL, "after/b.reference.png": TALL}, []),
    "inside": ({"after/one/a_0.png": WIDE, "after/one/a_1.png": TALL, "after/one/b.png": TALL}, ["after/one"]),
}


@pytest.mark.parametrize(("files", "folders"), LAYOUTS.values(), ids=LAYOUTS)
def test_each_layout_gives_the_same_pairs_and_so_does_its_pack(tmp_path, files, folders):
    folder_of(tmp_path, {"after/a.png": None, "after/b.jpg": None} | {name: png(size) for name, size in files.items()})
    wanted = {"a.png": [WIDE, TALL], "b.jpg": [TALL]}
    assert sizes_of(open_pairs(tmp_path, folders)) == wanted
    pack.main(
        [str(tmp_path / "after"), str(tmp_path / "pack"), *(f"--reference_data={tmp_path / one}" for one in folders)]
    )
    assert sizes_of(indexed(tmp_path / "pack")) == wanted


def test_a_result_whose_name_ends_in_a_number_keeps_its_own_reference(tmp_path):
    folder_of(tmp_path, {"after/a.png": None, "after/a_1.png": None, "one/a.png": png(WIDE), "one/a_1.png": png(TALL)})
    assert sizes_of(open_pairs(tmp_path, ["one"])) == {"a.png": [WIDE], "a_1.png": [TALL]}


def test_foreign_shards_hold_references_as_members(tmp_path):
    members = {"a.reference_2.png": png(TALL), "a.png": png(SQUARE), "a.txt": b"join", "a.reference_1.png": png(WIDE)}
    assert sizes_of(indexed(write_tar(tmp_path / "0.tar", members))) == {"a.png": [WIDE, TALL]}


def test_only_a_pack_with_references_has_the_newer_index(tmp_path, monkeypatch):
    """So earlier releases still read a pack of plain images, and refuse one whose references they would drop."""
    folder_of(tmp_path, {"after/a.png": None, "one/a.png": None})
    for name, flags in (("plain", []), ("pairs", [f"--reference_data={tmp_path / 'one'}"])):
        pack.main([str(tmp_path / "after"), str(tmp_path / name), *flags])
    monkeypatch.setattr(index, "VERSION_WITH_REFERENCES", 1)
    assert len(indexed(tmp_path / "plain").instances) == 1
    with pytest.raises(UserError, match="has version 2, newer than this release"):
        indexed(tmp_path / "pairs")


REFUSED = {
    "a result with none": ({"one/a.png": None}, ["one"], r"no reference for b\.png"),
    "a reference with none": (
        {"one/a.png": None, "one/b.png": None, "one/c.png": None},
        ["one"],
        r"no result for one/c",
    ),
    "one of two beside": ({"after/a.reference.png": None}, [], r"no reference for b\.png"),
    "no order": ({"one/a.png": None, "one/a.jpg": None, "one/b.png": None}, ["one"], "have no clear order"),
    "a gap": ({"one/a.png": None, "two/a.png": None, "two/b.png": None}, ["one", "two"], "no reference in one/"),
    "in both places": ({"one/a.png": None, "one/b.png": None, "after/a.reference.png": None}, ["one"], "keep one"),
    "damaged": ({"one/a.png": None, "one/b.png": "no image"}, ["one"], r"its reference b\.png cannot be used"),
    "the results' folder": ({}, ["after"], "is the folder of the results"),
    "no folder": ({}, ["lost"], r"data\.reference_data"),
}


@pytest.mark.parametrize(("files", "folders", "said"), REFUSED.values(), ids=REFUSED)
def test_what_does_not_pair_up_is_named(tmp_path, files, folders, said):
    folder_of(tmp_path, {"after/a.png": None, "after/b.png": None, **files})
    with pytest.raises(UserError, match=said):
        open_pairs(tmp_path, folders)


@pytest.fixture
def pairs(tmp_path):
    """Each result is its own first reference, and has a second one of another shape."""
    files = {}
    for number, size in enumerate([(97, 41), (45, 83), (50, 50)]):
        noise = Image.fromarray(np.random.default_rng(number).integers(256, size=(*size[::-1], 3), dtype=np.uint8))
        files |= {f"{folder}/{number}.png": encoded(noise) for folder in ("after", "one")}
        files[f"two/{number}.png"] = png((128, 32))
    return folder_of(tmp_path, files)


def passes(pairs, base=None, **keys):
    keys |= {"reference_data": [str(pairs / "one"), str(pairs / "two")], "bucket_step": 8, "min_bucket_size": 16}
    data = prepared(pairs / "after", base, random_flip=True, random_crop=True, global_batch_size=3, **keys)
    return [one for number in range(12) for one in data.load_step(number).micro_batches]


def test_a_reference_shares_its_results_crop_and_flip_and_another_keeps_its_shape(pairs):
    found = passes(pairs, cache="off")
    assert len({one.pixels.numpy().tobytes() for one in found}) > 6
    for one in found:
        assert torch.equal(one.reference_pixels["1"], one.pixels)
        assert one.reference_pixels["2"].shape[1:] == (16, 64, 3)


def test_the_cache_holds_the_same_references(pairs):
    for plain, cached in zip(passes(pairs, cache="off"), passes(pairs, cache="on"), strict=True):
        for place, pixels in plain.reference_pixels.items():
            assert torch.equal(cached.reference_moments[place], torch.stack(list(map(moments_of, pixels))))


def test_a_changed_reference_is_encoded_again(pairs):
    before = passes(pairs, cache="on")
    for file in (pairs / "two").iterdir():
        picture(7, (128, 32)).save(file)
    after = passes(pairs, cache="on")
    assert torch.equal(before[0].moments, after[0].moments)
    assert not torch.equal(before[0].reference_moments["2"], after[0].reference_moments["2"])


class SeeingBase(FakeBase):
    sees_references = True

    def instruction_bytes(self, caption, sizes):
        return self.caption_bytes

    def encode_instruction(self, caption, references):
        return text_of(caption + references[0].tobytes().hex())


@pytest.mark.parametrize("cache", ["on", "off"])
def test_where_the_encoder_sees_them_an_embedding_belongs_to_the_pair_in_that_view(pairs, cache):
    for plain, one in zip(passes(pairs, cache="off"), passes(pairs, SeeingBase("seeing"), cache=cache), strict=True):
        wanted = SeeingBase().encode_instruction(one.captions[0], [plain.pixels[0].numpy()])
        assert one.text["hidden"][0] == wanted["hidden"]


def test_inspect_shows_the_pairs_side_by_side(tmp_path, capsys):
    colours = {"after": "red", "one": "blue"}
    folder_of(
        tmp_path, {f"{folder}/a.png": encoded(Image.new("RGB", WIDE, colour)) for folder, colour in colours.items()}
    )
    sheet = tmp_path / "sheet.png"
    inspect.main([str(tmp_path / "after"), f"--data.reference_data={tmp_path / 'one'}", "--json", f"--sheet={sheet}"])
    (sample,) = json.loads(capsys.readouterr().out)["samples"]
    assert sample["references"] == [{"size": list(WIDE), "bucket": sample["bucket"], "aligned": True}]
    pixels = np.asarray(Image.open(sheet))
    before, after = (np.argwhere((pixels == colour).all(axis=2)) for colour in ((0, 0, 255), (255, 0, 0)))
    assert set(before[:, 0]) == set(after[:, 0]) and before[:, 1].max() < after[:, 1].min()
