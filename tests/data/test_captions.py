"""Captions train on the words that were written, or the user is told which key decides."""

import codecs
import io
import json
import sys
from collections import Counter

import pytest

from lit_dreambooth.commands import pack
from lit_dreambooth.data import captions
from lit_dreambooth.data.index import INDEX_NAME
from lit_dreambooth.errors import UserError
from tests.data.fakes import captions_of, folder_of, indexed, prepared, run_of, warning_with, write_tar

WESTERN = "sks café, a “small” dog"


@pytest.fixture(params=["folder", "shard"])
def source(request, tmp_path):
    """Writes files as a folder, or as a tar of that folder."""

    def write(files):
        root = folder_of(tmp_path / "set", files)
        if request.param == "folder":
            return root
        return write_tar(tmp_path / "set.tar", {name: (root / name).read_bytes() for name in files})

    return write


def texts(data):
    return list(captions_of(data).values())


def caption_file(name, text):
    return {
        "a.txt": text,
        "a.json": json.dumps({"caption": text}, ensure_ascii=False),
        "metadata.jsonl": json.dumps({"file_name": "a.png", "text": text}, ensure_ascii=False),
        "metadata.csv": f'file_name,text\r\na.png,"{text}"\r\n',
    }[name]


@pytest.mark.parametrize("name", ["a.txt", "a.json", "metadata.jsonl", "metadata.csv"])
@pytest.mark.parametrize(
    ("text", "encoding"),
    [("sks ball\uff0cgrass", "gbk"), ("sks 犬 photo", "shift_jis"), ("sks пёс", "cp1251"), (WESTERN, "cp1252")],
)
def test_a_file_that_is_not_unicode_is_named_until_its_encoding_is_set(source, name, text, encoding):
    root = source({"a.png": None, name: caption_file(name, text).encode(encoding)})
    unset = indexed(root)
    assert name in warning_with(unset, "data.caption_encoding")
    assert (texts(unset) == [text]) == (encoding == "cp1252")
    data = indexed(root, caption_encoding=encoding)
    assert texts(data) == [text]
    assert data.warnings() == []


@pytest.mark.parametrize("setting", [None, "gbk"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
def test_a_byte_order_mark_decides(tmp_path, encoding, setting):
    files = {"a.png": None, "a.txt": "\ufeffsks 犬".encode(encoding), "b.png": None, "b.txt": "\ufeff".encode(encoding)}
    data = indexed(folder_of(tmp_path / "set", files), caption_encoding=setting)
    assert texts(data) == ["sks 犬", "sks thing"]
    assert data.warnings() == []


@pytest.mark.parametrize(
    ("content", "setting"),
    [
        ("犬、とても小さな犬の写真です。".encode("shift_jis"), None),
        ("sks dog".encode("utf-16-le"), None),
        (codecs.BOM_UTF8 + "café".encode("cp1252"), None),
        ("café".encode("cp1252"), "utf-8"),
        ("sks 犬".encode(), "ascii"),
    ],
)
def test_bytes_that_the_encoding_lacks_are_never_guessed_at(source, content, setting):
    with pytest.raises(UserError, match=r"a\.png: its \.txt file (is not|holds NUL) .*data\.caption_encoding"):
        indexed(source({"a.png": None, "a.txt": content}), caption_encoding=setting)


@pytest.mark.parametrize("name", ["klingon", "rot13", "base64", ""])
def test_an_unknown_encoding_is_refused(tmp_path, name):
    with pytest.raises(UserError, match=r"data\.caption_encoding: .* is no text encoding"):
        indexed(folder_of(tmp_path / "set", {"a.png": None}), caption_encoding=name)


def test_other_text_files_are_named_where_they_are_not_unicode(said):
    assert captions.decode(WESTERN.encode("utf-16"), "first.txt") == WESTERN
    assert captions.decode(WESTERN.encode("cp1252"), "second.txt") == WESTERN
    assert [line.split()[0] for line in said] == ["second.txt"]


def test_a_pack_takes_an_encoding_and_keeps_its_captions(tmp_path, said):
    root = folder_of(tmp_path / "set", {"a.png": None, "a.txt": "sks 犬\nphoto".encode("shift_jis")})
    packed = tmp_path / "pack"
    pack.main([str(root), str(packed)])
    assert any("a.txt" in line and "--caption_encoding" in line for line in said)
    assert "Run `pack` again" in warning_with(indexed(packed, caption_encoding="sjis"), "data.caption_encoding")
    pack.main([str(root), str(packed), "--caption_encoding", "shift_jis"])
    data = indexed(packed, caption_encoding="sjis", caption_lines="first")
    assert (texts(data), data.warnings()) == (["sks 犬"], [])
    (packed / INDEX_NAME).unlink()
    assert texts(indexed(packed, caption_encoding="sjis")) == ["sks 犬, photo"]


@pytest.mark.parametrize(
    "files",
    [
        {"a.txt": "sks dog\r\n\r\non grass\r\n"},
        {"a.json": json.dumps({"caption": "sks dog\non grass"})},
        {"metadata.csv": 'file_name,text\na.png,"sks dog\non grass"'},
        {"metadata.jsonl": json.dumps({"file_name": "a.png", "text": ["sks dog", "on grass"]})},
    ],
)
def test_lines_and_lists_are_kept_apart_and_said(source, files):
    root = source({"a.png": None} | files)
    data = indexed(root)
    assert texts(data) == ["sks dog, on grass"]
    assert "a.png" in warning_with(data, "data.caption_lines")
    wrapped = "sks dog, on grass" if "metadata.jsonl" in files else "sks dog on grass"
    for how, expected in {"comma": "sks dog, on grass", "space": wrapped, "first": "sks dog"}.items():
        data = indexed(root, caption_lines=how)
        assert (texts(data), data.warnings()) == ([expected], [])


def test_a_random_line_is_drawn_for_each_slot_and_cached(tmp_path):
    root = folder_of(tmp_path / "set", {"a.png": None, "a.txt": "sks dog\non grass\nasleep"})
    keys = {"caption_lines": "random", "trigger": "sks", "global_batch_size": 150}
    data = prepared(root, **keys)
    seen = Counter(caption for step in range(2) for caption in data.load_step(step).micro_batches[0].captions)
    assert seen.keys() == {"sks dog", "sks, on grass", "sks, asleep"}
    assert all(70 < count < 130 for count in seen.values())
    assert not data.needs_text_encoders
    assert run_of(data, 1) == run_of(prepared(root, cache="off", **keys), 1)
    assert data.fingerprint != prepared(root, **keys | {"caption_lines": "first"}).fingerprint


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ({"trigger": r"sks\1"}, [r"sks\1 on grass", r"red, sks\1, ball"]),
        ({"instance_prompt": "sks ball"}, ["sks ball on grass", "red, sks ball, ball"]),
        ({"instance_prompt": None}, ["on grass", "red, ball"]),
    ],
)
def test_placeholders_are_filled_in(source, keys, expected):
    files = {"a.png": None, "a.txt": "[trigger] on grass", "b.png": None, "b.txt": "red, [name], ball"}
    data = indexed(source(files), **keys)
    assert texts(data) == expected
    assert ["Set data.trigger" in warning for warning in data.warnings()] == ([] if "trigger" in keys else [True])


def test_the_trigger_fills_a_prompt_and_never_a_class_caption(tmp_path):
    classes = folder_of(tmp_path / "class", {"c.png": None, "c.txt": "[trigger] on grass"})
    keys = {"class_data": str(classes), "class_prompt": "a dog", "num_class_images": 1}
    data = prepared(folder_of(tmp_path / "set", {"a.png": None}), instance_prompt="a [trigger]", trigger="sks", **keys)
    assert data.load_step(0).micro_batches[0].captions == ["a sks", "a dog on grass"]


@pytest.mark.parametrize("text", ["sks {red|blue} ball", "sks ||| red, ball", "sks [filewords]"])
def test_other_trainers_syntax_that_we_do_not_follow_is_said(tmp_path, text):
    data = indexed(folder_of(tmp_path / "set", {"a.png": None, "a.txt": text}))
    assert texts(data) == [text]
    assert "a.png" in warning_with(data, "train as they are written")


def parquet(rows):
    pyarrow = pytest.importorskip("pyarrow")
    pytest.importorskip("pyarrow.parquet").write_table(pyarrow.Table.from_pylist(rows), file := io.BytesIO())
    return file.getvalue()


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("metadata.json", [{"file_name": "in/a.png", "text": "sks 犬, grass"}]),
        ("metadata.json", {"in/a.png": "sks 犬, grass"}),
        ("in/metadata.json", {"a": {"caption": "sks 犬", "tags": "grass"}}),
        ("metadata.parquet", [{"file_name": "in/a.png", "Caption": "sks 犬, grass", "width": 32}]),
    ],
)
def test_metadata_json_and_parquet_are_read(tmp_path, name, content):
    content = parquet(content) if name.endswith("parquet") else json.dumps(content)
    data = indexed(folder_of(tmp_path / "set", {"in/a.png": None, "in/b.png": None, name: content}))
    assert (texts(data), data.warnings()) == (["sks 犬, grass", "sks thing"], [])


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("metadata.json", '{"camera": "X100"}'),
        ("metadata.json", '{"a.png": {"width": 32}}'),
        ("metadata.json", "[1, 2"),
        ("metadata.json", '{"b.png": "sks other"}'),
        ("metadata.parquet", "PAR1"),
    ],
)
def test_another_programs_metadata_is_named_and_stops_nothing(tmp_path, name, content):
    data = indexed(folder_of(tmp_path / "set", {"a.png": None, "b.png": None, "b.txt": "sks own", name: content}))
    assert texts(data) == ["sks thing", "sks own"]
    assert "not used" in warning_with(data, name)


@pytest.mark.parametrize(
    ("name", "content"),
    [("metadata.jsonl", ""), ("metadata.csv", "file_name,text\n"), ("metadata.csv", "file_name,text\na.png,\n")],
)
def test_a_metadata_file_with_no_caption_is_named(source, name, content):
    data = indexed(source({"a.png": None, name: content}))
    assert name in warning_with(data, "give no caption")
    assert data.summary()[-1] == "1 file not used"


def test_parquet_without_its_extra_is_named(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    with pytest.raises(UserError, match=r"(?s)no captions.*metadata\.parquet.*\[parquet\]"):
        indexed(folder_of(tmp_path / "set", {"a.png": None, "metadata.parquet": "PAR1"}), instance_prompt=None)


def test_a_folder_name_that_wins_over_the_prompt_is_said(source):
    root = source({"1_home/a.png": None, "12_25 christmas/b.png": None})
    data = indexed(root)
    assert sorted(texts(data)) == ["25 christmas", "home"]
    warning = warning_with(data, "data.kohya_folders")
    assert all(words in warning for words in ("data.instance_prompt", "a.png gets 'home'", "'25 christmas'"))
    plain = indexed(root, kohya_folders=False)
    assert (texts(plain), plain.images_per_epoch, plain.warnings()) == (["sks thing"] * 2, 2, [])
    assert indexed(root, instance_prompt=None).warnings() == []


def test_a_folder_name_that_wins_over_the_class_prompt_is_said(tmp_path, said):
    classes = folder_of(tmp_path / "class", {"1_download/c.png": None})
    root = folder_of(tmp_path / "set", {"a.png": None})
    prepared(root, class_data=str(classes), class_prompt="a dog", num_class_images=2)
    (warning,) = [line for line in said if "data.kohya_folders" in line]
    assert "data.class_prompt" in warning
    assert "c.png gets 'download'" in warning


def test_a_bucket_step_that_wins_over_a_size_is_said(tmp_path):
    data = indexed(
        folder_of(tmp_path / "set", {"a.png": None}), resolution=100, min_bucket_size=50, max_bucket_size=120
    )
    assert data.instances.sizes == [(96, 96)]
    assert "acts as 96" in warning_with(data, "data.resolution is 100")
    assert "acts as 48" in warning_with(data, "data.min_bucket_size is 50")
    assert ["data.bucket_step" in warning for warning in data.warnings()] == [True, True]
