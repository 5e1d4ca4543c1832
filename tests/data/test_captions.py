"""Captions train on the words that were written, or the user is told which key decides."""

import codecs
import io
import json
import sys
import tarfile
from collections import Counter

import pytest

from lit_dreambooth.cli.commands import pack
from lit_dreambooth.data.limits import BadSample
from lit_dreambooth.data.sources.index import INDEX_NAME
from lit_dreambooth.data.sources.text import decode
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
def test_a_file_that_is_not_unicode_is_refused_until_its_encoding_is_set(source, name, text, encoding):
    root = source({"a.png": None, name: caption_file(name, text).encode(encoding)})
    with pytest.raises(UserError, match=rf"{name} is not UTF-8 text.*data\.caption_encoding"):
        indexed(root)
    data = indexed(root, caption_encoding=encoding)
    assert texts(data) == [text]
    assert data.warnings() == []


@pytest.mark.parametrize("setting", [None, "gbk"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be"])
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
        ("sks dog".encode("utf-32"), None),
        (codecs.BOM_UTF8 + "café".encode("cp1252"), None),
        ("café".encode("cp1252"), "utf-8"),
        ("sks 犬".encode(), "ascii"),
    ],
)
def test_bytes_that_the_encoding_lacks_are_never_guessed_at(source, content, setting):
    with pytest.raises(UserError, match=r"a\.png: \S*a\.txt (is not|holds NUL) .*data\.caption_encoding"):
        indexed(source({"a.png": None, "a.txt": content}), caption_encoding=setting)


@pytest.mark.parametrize("name", ["klingon", "rot13", "base64", ""])
def test_an_unknown_encoding_is_refused(tmp_path, name):
    with pytest.raises(UserError, match=r"data\.caption_encoding: .* is no text encoding"):
        indexed(folder_of(tmp_path / "set", {"a.png": None}), caption_encoding=name)


def test_other_text_files_are_refused_where_they_are_not_unicode():
    assert decode(WESTERN.encode("utf-16"), "first.txt") == WESTERN
    with pytest.raises(BadSample, match=r"second\.txt is not UTF-8"):
        decode(WESTERN.encode("cp1252"), "second.txt")


def test_a_pack_takes_an_encoding_and_keeps_its_captions(tmp_path):
    root = folder_of(tmp_path / "set", {"a.png": None, "a.txt": "sks 犬\nphoto".encode("shift_jis")})
    packed = tmp_path / "pack"
    with pytest.raises(UserError, match=r"a\.txt is not UTF-8.* --caption_encoding"):
        pack.main([str(root), str(packed)])
    pack.main([str(root), str(packed), "--caption_encoding", "shift_jis"])
    data = indexed(packed, caption_encoding="sjis", caption_lines="first")
    assert (texts(data), data.warnings()) == (["sks 犬"], [])
    assert "Run `pack` again" in warning_with(indexed(packed, caption_encoding="gbk"), "data.caption_encoding")
    with pytest.raises(UserError, match=r"data\.caption_field is tags, but .* keeps the captions"):
        indexed(packed, caption_field="tags")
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
        ({"instance_prompt": "sks ball", "trigger": None}, ["sks ball on grass", "red, sks ball, ball"]),
        ({"instance_prompt": None}, ["on grass", "red, ball"]),
    ],
)
def test_placeholders_are_filled_in(source, keys, expected):
    files = {"a.png": None, "a.txt": "[trigger] on grass", "b.png": None, "b.txt": "red, [name], ball"}
    data = indexed(source(files), **keys)
    assert texts(data) == expected
    assert ["Set data.trigger" in warning for warning in data.warnings()] == (
        [] if keys.get("trigger", "") is not None else [True]
    )


@pytest.mark.parametrize("placeholder", ["[trigger]", "{subject}"])
def test_a_placeholder_with_nothing_to_fill_it_is_refused(source, placeholder):
    root = source({"a.png": None, "a.txt": f"{placeholder} on grass"})
    with pytest.raises(UserError, match=r"a\.png has a placeholder .* Set data\.trigger"):
        indexed(root, instance_prompt=None, trigger=None)
    assert texts(indexed(root, instance_prompt=None, trigger="sks dog")) == ["sks dog on grass"]


def test_captions_that_never_name_the_prompts_subject_are_refused(source):
    root = source({"a.png": None, "a.txt": "a dog on grass", "b.png": None, "b.txt": "a dog asleep"})
    keys = {"instance_prompt": "a photo of sks dog"}
    with pytest.raises(UserError, match=r"2 of its 2 images have captions without 'sks'.*data\.trigger"):
        indexed(root, trigger=None, **keys)
    named = indexed(root, trigger="sks", **keys)
    assert (texts(named), named.triggers) == (["sks, a dog on grass", "sks, a dog asleep"], ["sks"])
    plain = indexed(root, trigger="", **keys)
    assert (texts(plain), plain.triggers, plain.warnings()) == (["a dog on grass", "a dog asleep"], [], [])


def test_a_folders_words_that_never_train_are_no_trigger(source):
    assert indexed(source({"5_sks dog/a.png": None, "5_sks dog/a.txt": "a dog"}), instance_prompt=None).triggers == []


JSON_CAPTION = json.dumps({"scene": "sks dog,  on {a|b}", "style": ["soft", "warm"]}, indent=2)


@pytest.mark.parametrize("keys", [{}, {"caption_lines": "random"}, {"shuffle_tags": True, "tag_dropout": 0.5}])
def test_a_json_caption_trains_intact(source, keys):
    root = source({"a.png": None, "a.txt": JSON_CAPTION.replace("\n", "\r\n") + "\r\n"})
    data = prepared(root, literal_captions=True, **keys)
    assert {data.load_step(number).micro_batches[0].captions[0] for number in range(4)} == {JSON_CAPTION}


@pytest.mark.parametrize("count", [1, 2])
def test_json_lines_in_metadata_json_are_read(source, count):
    rows = [json.dumps({"file_name": f"{number}.png", "text": f"sks {number}"}) for number in range(count)]
    files = {f"{number}.png": None for number in range(count)} | {"metadata.json": "\n".join(rows)}
    data = indexed(source(files))
    assert (texts(data), data.warnings()) == ([f"sks {number}" for number in range(count)], [])


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("metadata.json", '[{"file_name": "a.png", "text": "sks"},]', "not valid JSON"),
        ("metadata.json", '{"a.png": "sks пёс"}'.encode("cp1251"), "data.caption_encoding"),
        ("metadata.json", '[{"file_name": "a.png", "description": "sks dog"}]', "data.caption_field"),
        ("metadata.parquet", "PAR1", "parquet"),
    ],
)
def test_captions_that_cannot_be_read_never_give_way_to_the_prompt(source, name, content, cause):
    with pytest.raises(UserError, match=rf"{cause}.*a\.png has no other"):
        indexed(source({"a.png": None, name: content}))
    data = indexed(source({"a.png": None, "a.txt": "sks own", name: content}))
    assert texts(data) == ["sks own"] and "not used" in warning_with(data, name)


@pytest.mark.parametrize("names", [("a.png", "a.txt", "a.png", "a.txt"), ("a.png", "a.txt", "a.txt")])
def test_a_name_that_a_shard_holds_twice_is_refused(tmp_path, names):
    with tarfile.open(tmp_path / "set.tar", "w") as tar:
        for number, name in enumerate(names):
            tar.add(folder_of(tmp_path / str(number), {name: None if "png" in name else f"sks {number}"}) / name, name)
    with pytest.raises(UserError, match=r"the shard holds a\.(png|txt) 2 times"):
        indexed(tmp_path / "set.tar")


def test_the_trigger_fills_a_prompt_and_never_a_class_caption(tmp_path):
    classes = folder_of(tmp_path / "class", {"c.png": None, "c.txt": "[trigger] on grass"})
    keys = {"class_data": str(classes), "class_prompt": "a dog", "num_class_images": 1}
    data = prepared(folder_of(tmp_path / "set", {"a.png": None}), instance_prompt="a [trigger]", trigger="sks", **keys)
    assert data.load_step(0).micro_batches[0].captions == ["a sks", "a dog on grass"]


@pytest.mark.parametrize("text", ["sks {red|blue} ball", "sks ||| red, ball", "sks [filewords]"])
def test_other_trainers_syntax_that_we_do_not_follow_is_refused(tmp_path, text):
    root = folder_of(tmp_path / "set", {"a.png": None, "a.txt": text})
    with pytest.raises(UserError, match=r"a\.png holds .*data\.literal_captions"):
        indexed(root)
    data = indexed(root, literal_captions=True)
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
        ("metadata.json", '{"b.png": "sks other"}'),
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
    with pytest.raises(UserError, match=r"metadata\.parquet.*\[parquet\]"):
        indexed(folder_of(tmp_path / "set", {"a.png": None, "metadata.parquet": "PAR1"}), instance_prompt=None)


@pytest.mark.parametrize("captions", [{}, {"12_xmas/b.txt": "sks thing"}])
def test_a_folder_name_that_the_prompt_does_not_hold_is_refused(source, captions):
    root = source({"01_beach/a.png": None, "12_xmas/b.png": None} | captions)
    with pytest.raises(UserError, match=r"12_xmas/b\.png .*data\.kohya_folders to false.* to true.*'xmas'"):
        indexed(root)


@pytest.mark.parametrize("prompt", [None, "a photo of SKS dog"])
def test_kohyas_reading_stands_where_the_prompt_agrees(source, prompt):
    data = indexed(source({"10_sks dog/a.png": None}), instance_prompt=prompt)
    assert (texts(data), data.images_per_epoch, data.resolved()["kohya_folders"]) == (["sks dog"], 10, True)


def test_a_folder_name_that_wins_over_the_prompt_is_said(source):
    root = source({"1_home/a.png": None, "12_25 christmas/b.png": None})
    data = indexed(root, kohya_folders=True)
    assert sorted(texts(data)) == ["25 christmas", "home"]
    warning = warning_with(data, "data.kohya_folders")
    assert all(words in warning for words in ("data.instance_prompt", "a.png gets 'home'", "'25 christmas'"))
    plain = indexed(root, kohya_folders=False)
    assert (texts(plain), plain.images_per_epoch, plain.warnings()) == (["sks thing"] * 2, 2, [])
    assert indexed(root, instance_prompt=None).warnings() == []


def test_a_folder_name_that_wins_over_the_class_prompt_is_said(tmp_path, said):
    classes = folder_of(tmp_path / "class", {"1_download/c.png": None})
    root = folder_of(tmp_path / "set", {"a.png": None})
    keys = {"class_data": str(classes), "class_prompt": "a dog", "num_class_images": 2}
    with pytest.raises(UserError, match=r"1_download/c\.png .*data\.kohya_folders"):
        prepared(root, **keys)
    prepared(root, kohya_folders=True, **keys)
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
