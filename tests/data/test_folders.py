"""Folders and captions as people have them."""

import json
import os
import unicodedata
from collections import Counter

import pytest

from lit_dreambooth.data.sources import shards
from lit_dreambooth.datamodule import DreamBoothDataModule
from lit_dreambooth.errors import UserError
from lit_dreambooth.settings.data import Subject
from tests.data.fakes import captions_of, encoded, folder_of, indexed, photos, picture, prepared, warning_with

TEXT = "café, a “small” dog"


def reasons(source, **keys):
    return {skip.key: skip.reason for skip in indexed(source, strict=False, **keys).skipped}


def test_odd_names_and_litter(tmp_path):
    long, decomposed = "x" * 200, unicodedata.normalize("NFD", "é")
    files = {
        **dict.fromkeys(["a.jpg", "a.png", "a.b.JPG", "a.c.jpg", "my dog/犬 1.PNG", f"{long}.png", "IMG_1.HEIC"]),
        **dict.fromkeys(["$(touch x); `y`.png", f"{decomposed}.png", os.fsdecode(b"\xff.png")]),
        **{"a.txt": "both", "a.png.txt": "the png", "a.b.caption": "dots", "my dog/犬 1.TXT": "犬", "é.txt": "accent"},
        **{"img_1.txt": "case", "a.c.txt": " \n", "IMG_1.MOV": b"\0", "IMG_1.AAE": "<xml>", "IMG_1.DNG": b"\0"},
        **dict.fromkeys([".DS_Store", "._a.jpg", "Thumbs.db", "desktop.ini", "a.npz", "a.jpg:Zone.Identifier"], b"\0"),
        **dict.fromkeys([".ipynb_checkpoints/a-checkpoint.jpg", "__MACOSX/a.jpg", "@eaDir/a.jpg", ".trashed-1.jpg"]),
        **{"run/config.yaml": "", "run/samples/before.png": None},
    }
    root = folder_of(tmp_path / "{my} set [1]", files)
    (root / "loop").symlink_to(root)
    before = sorted(root.rglob("*"))
    assert captions_of(prepared(root)) == {
        **{"a.jpg": "both", "a.png": "the png", "a.b.JPG": "dots", "my dog/犬 1.PNG": "犬", "é.png": "accent"},
        **{"IMG_1.HEIC": "case"},
        **dict.fromkeys(["a.c.jpg", f"{long}.png", "$(touch x); `y`.png", "\\udcff.png"], "sks thing"),
    }
    assert sorted(root.rglob("*")) == before


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_caption_encodings(tmp_path, encoding):
    folder_of(tmp_path / "set", {"a.png": None, "a.txt": f"{TEXT}\r\n\r\n".encode(encoding)})
    assert captions_of(indexed(tmp_path / "set")) == {"a.png": TEXT}


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("metadata.jsonl", json.dumps({"file_name": "in/a.png", "text": TEXT}) + "\n\n"),
        ("metadata.jsonl", json.dumps({"file_name": "./in\\a.png", "caption": TEXT.split(", ")}).encode("utf-16")),
        ("in/metadata.jsonl", json.dumps({"file_name": "a.png", "prompt": TEXT}, ensure_ascii=False)),
        ("metadata.csv", f'file_name,text\nin/a.png,"{TEXT}"\n'),
        ("metadata.csv", f'file_name, text\nin/a.png, "{TEXT}"\n'),
        ("Metadata.CSV", f"File Name;Caption;;\r\nin/a.png;{TEXT};;\r\n;;;\r\n".encode()),
        ("metadata.csv", f"sep=;\nMy dogs\n\nid;text;file_name\n1;{TEXT};in/a.png".encode("utf-8-sig")),
        ("metadata.csv", f"file_name\ttext\rin/a.png\t{TEXT}\r".encode("utf-16")),
        ("metadata.csv", 'file_name,text\nin/a.png,"café,\na “small” dog"\n'),
        ("in/a.json", json.dumps({"caption": TEXT})),
    ],
)
def test_metadata_files(tmp_path, name, content):
    data = indexed(folder_of(tmp_path / "set", {"in/a.png": None, "in/b.png": None, name: content}))
    assert captions_of(data) == {"in/a.png": TEXT, "in/b.png": "sks thing"}
    assert "1 with no caption of their own" in data.summary()[0]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("metadata.csv", "file_name,text\na.png,one, two\n", "metadata.csv, line 2: more cells"),
        ("metadata.csv", 'file_name,text\na.png,"one\nb.png,two\n', "metadata.csv, line 2: not valid CSV"),
        ("metadata.csv", "a.png,one\n", "metadata.csv has no header"),
        ("metadata.csv", "file_name,notes\na.png,one\n", "data.caption_field .*notes"),
        ("metadata.csv", "file_name,text\na.png,one\na.png,two\n", "a.png a second, different caption"),
        ("metadata.csv", "file_name,text\n../other.png,one\n", "../other.png: a metadata file lists it"),
        ("metadata.jsonl", '{"file_name": "a.png", "text": "one"}\n{"file', "metadata.jsonl, line 2: not valid JSON"),
        ("metadata.jsonl", '{"text": "one"}', "line 1: no file_name"),
    ],
)
def test_unclear_metadata_is_refused(tmp_path, name, content, message):
    with pytest.raises(UserError, match=message):
        indexed(folder_of(tmp_path / "set", {"a.png": None, name: content}))


def test_caption_field_chooses_a_file_a_key_or_a_column(tmp_path):
    files = {"a.png": None, "a.txt": "tags", "a.caption": "prose", "a.json": '{"llava": {"short": "nested"}}'}
    root = folder_of(tmp_path / "set", files | {"metadata.csv": "file_name,text,Long Text\na.png,,column"})
    assert "different captions; choose one with data.caption_field" in reasons(root)["a.png"]
    for field, caption in {"txt": "tags", ".caption": "prose", "llava.short": "nested", "Long Text": "column"}.items():
        assert captions_of(indexed(root, caption_field=field)) == {"a.png": caption}
    with pytest.raises(UserError, match=r"No image has a caption under data\.caption_field 'typo'"):
        indexed(root, caption_field="typo")


def test_bad_files_are_named_and_stop_the_run_unless_allowed(tmp_path):
    files = {
        **{"empty.jpg": b"", "cut.png": encoded(picture(0))[:200], "page.jpg": "<html>", "raw.cr2": b"\0"},
        **{"long.png": None, "long.txt": "x" * 20_001, "jis.png": None, "jis.txt": "犬、写真".encode("shift_jis")},
        **{"shape.png": None, "shape.mask.png": encoded(picture(0, (64, 32))), ".far.jpg.icloud": b"\0"},
    }
    root = folder_of(photos(tmp_path / "set", 10), files)
    (root / "link.png").symlink_to("nowhere")
    with (root / "huge.png").open("wb") as file:
        file.truncate(2**33)
    expected = {
        **{"empty.jpg": "empty", "cut.png": "cut off", "page.jpg": "not an image", "raw.cr2": "export it"},
        **{"long.png": "limit of 20,000", "jis.png": "save it as UTF-8", "shape.png": "another shape"},
        **{"far.jpg": "iCloud", "link.png": "No such file", "huge.png": "limit of 512 MiB"},
    }
    found = reasons(root)
    assert found.keys() == expected.keys()
    assert all(expected[key] in reason for key, reason in found.items()), found
    with pytest.raises(UserError, match=r"(?s)10 of 20 images.*cut\.png.*max_skipped_share to 0\.5 "):
        indexed(root, max_skipped_share=0.49)
    report = prepared(root, max_skipped_share=0.5).report()
    assert (report["images"], report["skipped_images"]) == (10, 10)
    assert {skip["key"] for skip in report["skipped"]} == expected.keys()


def test_kohya_folders_and_several_subjects(tmp_path):
    photos(tmp_path / "img" / "3_sks dog", 2)
    (tmp_path / "img" / "3_sks dog" / "000.txt").write_text("sks dog, asleep")
    for name in ("2024_trip", "100_FUJI"):
        photos(tmp_path / "img" / name, 1)
    photos(tmp_path / "5_zwx cat", 1)
    subjects = [
        Subject(str(tmp_path / "img"), "plain", class_prompt="a dog"),
        Subject(str(tmp_path / "5_zwx cat"), class_prompt="a cat", num_class_images=1),
        Subject(str(photos(tmp_path / "pot", 1)), "qq teapot", repeats=2, class_prompt="a dog"),
    ]
    data = prepared(
        None, subjects=subjects, instance_prompt=None, kohya_folders=True, num_class_images=4, global_batch_size=15
    )
    seen = Counter(caption for one in data.load_step(0).micro_batches for caption in one.captions)
    assert seen == {
        "sks dog": 3,
        "sks dog, asleep": 3,
        "plain": 2,
        "zwx cat": 5,
        "qq teapot": 2,
        "a dog": 12,
        "a cat": 3,
    }
    assert (data.images_per_epoch, data.steps_for_epochs(2), data.class_prompts) == (15, 2, ["a dog", "a cat"])
    assert sorted(data.prompts) == ["plain", "qq teapot", "sks dog", "zwx cat"]
    plain = indexed(tmp_path / "img", kohya_folders=False)
    assert (plain.images_per_epoch, plain.prompts) == (4, ["sks thing"])


def test_captions_alone_need_no_prompt(tmp_path):
    root = photos(tmp_path / "set", 5, captions=True)
    assert indexed(root, instance_prompt=None).prompts == [f"picture {number}" for number in range(4)]
    (root / "003.txt").unlink()
    with pytest.raises(UserError, match=r"no caption \(003.png\).*data.instance_prompt"):
        indexed(root, instance_prompt=None)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"instance_data": None}, "Set data.instance_data"),
        ({"instance_data": "photo"}, "photo does not exist. Did you mean .*photos"),
        ({"instance_data": "empty"}, "empty holds no images"),
        ({"instance_data": "photos/000.png"}, "Give the folder"),
        ({"instance_data": "none/{0..3}.tar"}, "0.tar does not exist"),
        ({"instance_data": "pipe:cat a.tar"}, "never run"),
        ({"instance_prompt": None}, "no captions, and there is no prompt"),
        ({"global_batch_size": 0}, "data.global_batch_size is 0, but must be at least 1"),
        ({"caption_dropout": float("nan")}, "data.caption_dropout"),
        ({"subjects": [Subject("photos", repeats=0)]}, r"data.subjects\[0\].repeats"),
        ({"background": "blurple"}, "no colour"),
        ({"class_data": "empty"}, "class_prompt is not"),
        ({"class_data": "photos", "class_prompt": "a"}, "also used for other images"),
        ({"class_prompt": "a", "num_class_images": 0}, "num_class_images is 0"),
        ({"mask_data": "masks"}, "data.mask_data: .*does not exist"),
    ],
)
def test_check_names_the_cause(tmp_path, monkeypatch, keys, message):
    monkeypatch.chdir(tmp_path)
    photos(tmp_path / "photos", 1)
    (tmp_path / "empty").mkdir()
    with pytest.raises(UserError, match=message):
        DreamBoothDataModule(**{"instance_data": "photos", "instance_prompt": "sks"} | keys).check()


def test_only_the_changed_part_of_a_folder_is_packed_again(tmp_path, monkeypatch, cache_folder):
    root, read, original = photos(tmp_path / "set", 600), [], shards.read_entry
    monkeypatch.setattr(shards, "read_entry", lambda entry, **rest: read.append(entry.key) or original(entry, **rest))
    assert len(indexed(root).instances) == len(read) == 600
    count = len(list(cache_folder.rglob("*.tar")))
    read.clear()
    indexed(root)
    assert not read
    (root / "000.txt").write_text("new")
    assert captions_of(indexed(root))["000.png"] == "new"
    assert 0 < len(read) < 600
    assert len(list(cache_folder.rglob("*.tar"))) == count, "the old shard is deleted"


def test_the_fingerprint_follows_content_and_not_location(tmp_path):
    def fingerprint(root, **keys):
        return prepared(root, steps=(0, 0), **keys).fingerprint

    first, second = photos(tmp_path / "a"), photos(tmp_path / "b")
    seen = [fingerprint(first)]
    assert fingerprint(second, cache="off", micro_batch_size=1) == seen[0]
    seen += [fingerprint(first, repeats=2), fingerprint(first, instance_prompt="other")]
    seen.append(fingerprint(first, class_prompt="a thing", num_class_images=1))
    for name, content in {"000.png": encoded(picture(9)), "001.txt": "text", "002.mask.png": None}.items():
        seen.append(fingerprint(folder_of(second, {name: content})))
    assert len(set(seen)) == len(seen)


def test_trigger_shuffling_and_dropout(tmp_path, said):
    root = folder_of(
        tmp_path / "set", {"a.png": None, "a.txt": "one, two, three, tasks", "b.png": None, "b.txt": "SKS"}
    )
    prepared(root, instance_prompt="a photo of sks dog", trigger=None)
    assert said == ["The trigger 'sks' is missing from 1 caption (first a.png). Set data.trigger to put it in front."]
    keys = {"trigger": "sks", "shuffle_tags": True, "keep_tags": 1, "caption_dropout": 0.25}
    data = prepared(root, global_batch_size=400, class_prompt="x, y", num_class_images=1, **keys)
    assert "It is put in front" in said[-1]
    assert data.needs_text_encoders
    seen = Counter(data.load_step(0).micro_batches[0].captions)
    assert seen.pop("x, y") == 400
    assert 70 < seen.pop("") < 130
    assert 120 < seen.pop("SKS") < 180
    assert len(seen) == 6
    assert all(text.startswith("sks, one, ") and len(set(text.split(", "))) == 5 for text in seen)


def test_truncation_and_stray_captions_are_said(tmp_path, said):
    data = prepared(folder_of(tmp_path / "set", {"a.png": None, "a.txt": "sks " * 11, "b.png": None, "c.txt": "lost"}))
    assert "go with no image are not used (1): c.txt" in said[0]
    assert "1 caption will be truncated to 10 tokens (a.png has 11). Raise model.max_caption_tokens" in said[1]
    assert data.report()["truncated_captions"] == 1


def test_subfolders_can_be_left_out_for_all_or_for_one_subject(tmp_path):
    root = folder_of(tmp_path / "set", {"a.png": None, "rejects/b.png": None})
    classes = folder_of(tmp_path / "class", {"c.png": None, "old/d.png": None})
    data = indexed(root, subfolders=False, class_data=str(classes), class_prompt="a thing", num_class_images=0)
    assert (list(captions_of(data)), len(data.classes)) == (["a.png"], 1)
    assert "rejects/" in warning_with(data, "data.subfolders")
    subjects = [Subject(str(root), subfolders=False), Subject(str(classes))]
    assert len(indexed(None, subjects=subjects).instances) == 3
    with pytest.raises(UserError, match=r"no image lies directly in .* data\.subfolders"):
        indexed(folder_of(tmp_path / "nested", {"in/a.png": None}), subfolders=False)


def test_kohyas_strict_reading_also_holds_for_its_class_folders(tmp_path):
    root = folder_of(tmp_path / "img", {"2_sks dog/a.png": None})
    classes = folder_of(tmp_path / "reg", {"1_dog/a.png": None, "1_dog/old/b.png": None, "rejects/c.png": None})
    data = indexed(root, kohya_folders="strict", class_data=str(classes), class_prompt="dog", num_class_images=0)
    assert len(data.classes) == 1 and "old, rejects" in warning_with(data, "As in kohya")
