"""Our packs, and shards that others wrote."""

import gzip
import json
import pickle
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest
import webdataset

from lit_dreambooth.cli.commands import pack
from lit_dreambooth.data.sources import index, shards
from lit_dreambooth.data.sources.index import INDEX_NAME
from lit_dreambooth.errors import UserError
from tests.data.fakes import (
    captions_of,
    encoded,
    img2dataset,
    indexed,
    interrupted_pack,
    photos,
    picture,
    prepared,
    rows,
    run_of,
    write_tar,
)


@pytest.fixture
def packed(tmp_path):
    source = photos(tmp_path / "set" / "2_sks thing", 7, ((32, 32), (64, 40)), captions=True).parent
    for name in ("a.b.jpg", "a.c.png", "é" * 90 + ".png"):
        picture(len(name)).save(source / name)
    picture(0).convert("L").save(source / "a.b.mask.png")
    pack.main([str(source), str(tmp_path / "pack"), "--shard_size", "4"])
    return source, tmp_path / "pack"


@pytest.mark.filterwarnings("ignore::ResourceWarning")
def test_plain_webdataset_reads_a_pack(packed):
    source, destination = packed
    urls = str(destination / "{000000..000002}.tar")
    found = {json.loads(one["json"])["file_name"]: one for one in webdataset.WebDataset(urls, shardshuffle=False)}
    assert len(found) == 10
    assert found["2_sks thing/003.png"]["txt"] == b"picture 3"
    assert found["a.b.jpg"]["mask.png"] == (source / "a.b.mask.png").read_bytes()
    assert all(one[name[-3:]] == (source / name).read_bytes() for name, one in found.items())


def test_a_pack_trains_like_its_folder_with_or_without_its_index(packed, monkeypatch):
    source, destination = packed
    expected = prepared(source, cache="off", global_batch_size=3)
    with monkeypatch.context() as patch:
        patch.delattr(shards, "scan")
        data = prepared(destination, cache="off", global_batch_size=3)
        assert len(indexed(destination / "00000{0,2}.tar").instances) == 6
    (destination / INDEX_NAME).unlink()
    for one in (data, prepared(destination, cache="off", global_batch_size=3)):
        assert (one.fingerprint, captions_of(one)) == (expected.fingerprint, captions_of(expected))
        assert run_of(one) == run_of(expected)


def test_a_version_1_pack_stays_readable():
    data = prepared(
        Path(__file__).parent / "pack-v1", cache="off", kohya_folders=True, global_batch_size=4, buckets=False
    )
    assert captions_of(data) == {"3_sks dog/red.png": "sks dog", "blue.png": "a blue square"}
    assert data.fingerprint == "9296d09e06e4acfee8bf9dd362127836"
    one = data.load_step(0).micro_batches[0]
    assert [(key, pixels[0, 0].tolist()) for key, pixels in zip(one.keys, one.pixels, strict=True)] == [
        ("3_sks dog/red.png", [255, 0, 0]),
        ("3_sks dog/red.png", [255, 0, 0]),
        ("blue.png", [0, 0, 255]),
        ("3_sks dog/red.png", [255, 0, 0]),
    ]
    assert one.mask.mean((1, 2, 3)).tolist() == [0.5 if key == "blue.png" else 1 for key in one.keys]
    assert one.time_draw.tolist() == pytest.approx([0.567981, 0.94924, 0.184906, 0.620874], abs=1e-6)


def test_a_shard_has_the_bytes_that_the_first_release_wrote(tmp_path):
    """The stored shard is unpacked into the folder that it was made of, and packed again."""
    stored = Path(__file__).parent / "pack-v1" / "000000.tar"
    with tarfile.open(stored) as tar:
        members = {member.name: tar.extractfile(member).read() for member in tar}
    for name, data in members.items():
        stem, _, suffix = name.partition(".")
        image = tmp_path / "set" / json.loads(members[f"{stem}.json"])["file_name"]
        image.parent.mkdir(parents=True, exist_ok=True)
        if suffix != "json":
            image.with_suffix(f".{suffix}").write_bytes(data)
    pack.main([str(tmp_path / "set"), str(tmp_path / "pack")])
    assert (tmp_path / "pack" / stored.name).read_bytes() == stored.read_bytes()
    written, released = (index.read_index(str(folder / INDEX_NAME)) for folder in (tmp_path / "pack", stored.parent))
    assert written.rows.tobytes() == released.rows.tobytes()
    assert written.shards[0]["size"] == stored.stat().st_size


def test_a_newer_or_damaged_index_is_refused(packed, monkeypatch):
    path = packed[1] / INDEX_NAME
    data = path.read_bytes()
    with monkeypatch.context() as patch:
        patch.setattr(index, "VERSION", 3)
        path.write_bytes(index.Index.from_bytes(data, "").to_bytes())
    with pytest.raises(UserError, match=r"version 3.*Upgrade"):
        indexed(packed[1])
    for damaged in (data[:-9], data.replace(b"picture 3", b"picture 4")):
        path.write_bytes(damaged)
        with pytest.raises(UserError, match="is damaged"):
            indexed(packed[1])


def test_an_interrupted_pack_is_refused_and_then_finished(packed, tmp_path, capsys):
    source, whole = packed
    arguments = [str(source), str(tmp_path / "again"), "--shard_size=4"]
    interrupted_pack(arguments)
    with pytest.raises(UserError, match="did not finish"):
        indexed(tmp_path / "again")
    pack.main(arguments)
    assert "2 of them already there" in capsys.readouterr().out
    for path in whole.glob("*.tar"):
        assert (tmp_path / "again" / path.name).read_bytes() == path.read_bytes()
    shutil.rmtree(source / "2_sks thing")
    pack.main(arguments)
    assert len(list((tmp_path / "again").glob("*.tar"))) == 1
    assert len(indexed(tmp_path / "again").instances) == 3


def test_pack_refuses_bad_files_and_bad_destinations(tmp_path):
    source = photos(tmp_path / "set", 3)
    for destination, message in {
        source / "out": "outside the source",
        img2dataset(tmp_path / "theirs"): "another DEST",
    }.items():
        with pytest.raises(UserError, match=message):
            pack.main([str(source), str(destination)])
    with pytest.raises(UserError, match="Cannot write"):
        pack.main([str(source), str(tmp_path / "theirs" / "00000.tar")])
    (source / "bad.jpg").write_bytes(b"no")
    with pytest.raises(UserError, match=r"(?s)bad\.jpg.*--max_skipped_share to 0\.25"):
        pack.main([str(source), str(tmp_path / "out")])
    pack.main([str(source), str(tmp_path / "out"), "--max_skipped_share", "0.25"])
    assert len(indexed(tmp_path / "out").instances) == 3


def test_pack_starts_without_torch():
    code = "import sys, lit_dreambooth.cli.commands.pack; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], cwd=Path(__file__).parents[2]).returncode == 0


@pytest.mark.parametrize("suffix", [".tar", ".tar.gz"])
def test_img2dataset_shards_are_scanned_once_and_left_alone(tmp_path, suffix, said):
    folder = img2dataset(tmp_path / "shards", suffix)
    before = {path: path.stat().st_mtime_ns for path in folder.iterdir()}
    data = prepared(folder, instance_prompt=None, cache="off", global_batch_size=12)
    assert captions_of(data) == {f"{n // 4:05d}{suffix}/{n:09d}.jpg": f"alt {n}" for n in range(12)}
    assert len({row[1] for row in rows(data.load_step(0))}) == 12
    assert len(indexed(folder / f"{{00000..00001}}{suffix}").instances) == 8
    assert len(indexed(folder / f"*2{suffix}").instances) == 4
    assert sum("once, to index them" in line for line in said) == 1
    for field in ("blip", "json.blip"):
        assert list(captions_of(indexed(folder, caption_field=field)).values()) == [f"blip {n}" for n in range(12)]
    assert {path: path.stat().st_mtime_ns for path in folder.iterdir()} == before


def test_members_are_matched_by_name_and_never_unpacked_or_unpickled(tmp_path):
    class Marker:
        def __reduce__(self):
            return Path.touch, (tmp_path / "unpickled",)

    image = encoded(picture(0))
    members = {"./a.b.txt": b"one", "a.c.png": image, "./a.b.png": image, "a.c.txt": b"two", "._a.b.png": b"\0"}
    members |= {"../../outside.png": image, "k.image.png": image, "k.txt": b"key", "k.pyd": pickle.dumps(Marker())}
    members |= {"m/1.png": image, "m/metadata.csv": b"file_name,text\n1.png,listed"}
    data = prepared(write_tar(tmp_path / "deep" / "down" / "s.tar.gz", members), global_batch_size=5)
    assert sorted(data.load_step(0).micro_batches[0].captions) == ["key", "listed", "one", "sks thing", "two"]
    assert not [path for path in tmp_path.rglob("*") if path.name in ("outside.png", "unpickled")]


@pytest.mark.parametrize("suffix", [".tar", ".tar.gz"])
def test_a_shard_cut_anywhere_is_named(tmp_path, suffix):
    path = img2dataset(tmp_path / "shards", suffix) / f"00001{suffix}"
    whole = path.read_bytes()
    with tarfile.open(path) as tar:
        between = [member.offset for member in tar.getmembers()[6:8]] if suffix == ".tar" else []
    for length in (0, 100, len(whole) // 2, *between, *([] if between else [len(whole) - 3])):
        path.write_bytes(whole[:length])
        with pytest.raises(UserError, match=f"00001{suffix}: the shard is cut off"):
            indexed(path.parent)
        data = prepared(path.parent, max_skipped_share=0.4, global_batch_size=12)
        assert data.report()["images"] + data.report()["skipped_images"] == 12
        assert all(caption.startswith("alt ") for caption in captions_of(data).values())
        assert len(rows(data.load_step(0))) == 12


def test_cut_missing_and_added_shards_of_a_pack_are_noticed(packed):
    destination = packed[1]
    (destination / "000000.tar").write_bytes((destination / "000000.tar").read_bytes()[:700])
    (destination / "000002.tar").unlink()
    img2dataset(destination, count=1)
    data = indexed(destination, strict=False)
    assert [(skip.key, skip.images) for skip in data.skipped] == [("000000.tar", 4), ("000002.tar", 2)]
    assert len(data.instances) == 8


@pytest.mark.parametrize("kind", [tarfile.REGTYPE, tarfile.XHDTYPE])
def test_a_huge_member_is_refused_from_its_header(tmp_path, kind):
    header = tarfile.TarInfo("huge.jpg")
    header.size, header.type = 2**32, kind
    (tmp_path / "s.tar.gz").write_bytes(gzip.compress(header.tobuf(tarfile.USTAR_FORMAT) + bytes(4096)))
    with pytest.raises(UserError, match="above the limit"):
        indexed(tmp_path / "s.tar.gz")


@pytest.mark.parametrize("cache", ["on", "off"])
def test_damage_found_in_mid_run_stops_it_or_weighs_nothing(packed, cache):
    source, destination = packed
    expected = run_of(prepared(destination, cache="off", global_batch_size=3))
    image = (source / "2_sks thing" / "001.png").read_bytes()
    path = next(one for one in destination.glob("*.tar") if image in one.read_bytes())
    path.write_bytes(path.read_bytes().replace(image, image[::-1]))
    with pytest.raises(UserError, match=r"001\.png: its bytes in 00000.\.tar are not those"):
        run_of(prepared(destination, cache=cache, global_batch_size=3))
    keys = {"cache": cache, "global_batch_size": 3, "max_skipped_share": 0.1}
    data = prepared(destination, **keys)
    found = run_of(data)
    assert found == [[row for row in step if row[0] != "picture 1"] for step in expected] != expected
    assert [skip["key"] for skip in data.report()["skipped"]] == ["2_sks thing/001.png"]
    assert rows(prepared(destination, steps=(5, 8), **keys).load_step(5)) == found[5]
