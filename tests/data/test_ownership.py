"""`pack`, class images, the cache and `inspect` replace only what they wrote."""

import random
import shutil
import tarfile
from pathlib import Path

import pytest
from PIL import Image

from lit_dreambooth.cli.commands import inspect, pack
from lit_dreambooth.data.sources.destination import PARTS_FOLDER, UNFINISHED_NAME
from lit_dreambooth.data.sources.index import INDEX_NAME
from lit_dreambooth.errors import UserError
from lit_dreambooth.storage import filesystem
from tests.data.fakes import (
    FakeBase,
    captions_of,
    contents,
    encoded,
    indexed,
    interrupted_pack,
    photos,
    picture,
    prepared,
    warning_with,
    write_tar,
)
from tests.data.servers import s3_server

PACK_NAMES = [
    *(f"00000{number}.tar" for number in range(5)),
    *(f"{PARTS_FOLDER}/00000{number}.tar.index" for number in range(5)),
    *(INDEX_NAME, UNFINISHED_NAME, f"{PARTS_FOLDER}/notes.txt", "000001.tar.gz", "README.md", "film.mp4.partial"),
    *(".000001.tar.0123456789ab.partial", f".{INDEX_NAME}.0123456789ab.partial", "old/000000.tar"),
]


def plant(rng, folder, names, scratch):
    """Puts files of the user's under some of `names`, also in place of ours. Gives their contents."""
    tar = write_tar(scratch / "theirs.tar", {"a.png": encoded(picture(rng.randrange(99)))}).read_bytes()
    planted = {}
    for name in rng.sample(names, rng.choice([1, 1, 2, 4])):
        path = folder / name
        if not path.exists() and rng.random() < 0.15:
            path /= "inside"
        path.parent.mkdir(parents=True, exist_ok=True)
        planted[path] = rng.choice([b"mine", rng.randbytes(5000), tar, encoded(picture(rng.randrange(99)))])
        path.write_bytes(planted[path])
    return planted


def test_pack_changes_no_foreign_byte(tmp_path):
    source = photos(tmp_path / "set", 6)
    starts = [tmp_path / name for name in ("empty", "whole", "interrupted", "released")]
    starts[0].mkdir()
    pack.main([str(source), str(starts[1]), "--shard_size=2"])
    interrupted_pack([str(source), str(starts[2]), "--shard_size=2"])
    shutil.copytree(Path(__file__).parent / "pack-v1", starts[3])
    outcomes = set()
    for seed in range(120):
        rng = random.Random(seed)
        start = starts[seed % len(starts)]
        folder = shutil.copytree(start, tmp_path / str(seed))
        planted = plant(rng, folder, PACK_NAMES, tmp_path)
        before = contents(folder)
        try:
            pack.main([str(source), str(folder), f"--shard_size={rng.choice([2, 3, 6])}"])
        except UserError as error:
            assert "Move it away" in str(error)
            assert contents(folder) == before, seed
            outcomes.add((start, "refused"))
        else:
            assert {path: path.read_bytes() for path in planted} == planted, seed
            assert len(indexed(folder).instances) == 6
            outcomes.add((start, "packed"))
    assert len(outcomes) == 2 * len(starts)


def test_a_released_pack_and_a_damaged_one_are_ours_and_one_that_was_added_to_is_not(tmp_path):
    folder = shutil.copytree(Path(__file__).parent / "pack-v1", tmp_path / "pack")
    arguments = [str(photos(tmp_path / "set", 4)), str(folder), "--shard_size=2"]
    pack.main(arguments)
    whole = contents(folder)
    for name in ("000001.tar", INDEX_NAME):
        (folder / name).write_bytes(whole[folder / name][:-1100] if "tar" in name else whole[folder / name][:-9])
        pack.main(arguments)
        assert contents(folder) == whole
    with tarfile.open(folder / "000001.tar", "a") as tar:
        tar.add(tmp_path / "set" / "000.png", "added.png")
    with pytest.raises(UserError, match=r"000001\.tar was not written there by `pack`, or has changed"):
        pack.main(arguments)


def test_an_unfinished_pack_is_ours_even_where_a_shard_lacks_its_index(tmp_path):
    arguments = [str(photos(tmp_path / "set", 6)), str(tmp_path / "pack"), "--shard_size=2"]
    interrupted_pack(arguments)
    (tmp_path / "pack" / PARTS_FOLDER / "000001.tar.index").unlink()
    pack.main(arguments)
    assert len(indexed(tmp_path / "pack").instances) == 6


def test_pack_writes_a_deleted_shard_again(tmp_path):
    arguments = [str(photos(tmp_path / "set", 4)), str(tmp_path / "pack"), "--shard_size=2"]
    pack.main(arguments)
    whole = contents(tmp_path / "pack")
    (tmp_path / "pack" / "000001.tar").unlink()
    pack.main(arguments)
    assert contents(tmp_path / "pack") == whole


def test_pack_keeps_a_foreign_shard_in_a_bucket(tmp_path):
    with s3_server() as bucket:
        fs, path = filesystem(f"{bucket}/pack")
        arguments = [str(photos(tmp_path / "set", 4)), f"{bucket}/pack"]
        pack.main([*arguments, "--shard_size=2"])
        pack.main(arguments)
        assert not fs.exists(f"{path}/000001.tar")
        fs.pipe_file(f"{path}/000001.tar", b"mine")
        with pytest.raises(UserError, match=r"000001\.tar was not written there"):
            pack.main(arguments)
        assert fs.cat_file(f"{path}/000001.tar") == b"mine"


def test_filling_class_data_changes_no_foreign_byte(tmp_path):
    source = photos(tmp_path / "set", 2)
    keys = {"class_prompt": "a thing", "num_class_images": 6, "max_skipped_share": 0.9, "steps": (0, 1)}
    prepared(source, class_data=str(tmp_path / "ours"), **keys)
    ours = sorted(path.name for path in (tmp_path / "ours").iterdir())
    names = [*ours, *(f".{name}.0123456789ab.partial" for name in ours[:2]), "in-use"]
    for seed in range(12):
        folder = tmp_path / str(seed)
        planted = plant(random.Random(seed), folder, names, tmp_path)
        data = prepared(source, class_data=str(folder), **keys)
        assert {path: path.read_bytes() for path in planted} == planted, seed
        assert len(data.classes) + len(data.classes.skipped) == 6


def test_tidying_the_cache_changes_no_foreign_byte(tmp_path, cache_folder):
    source = photos(tmp_path / "set", 2)
    prepared(source)
    folders = [path for path in cache_folder.rglob("*") if path.is_dir()]
    planted = {folder / name: b"mine" * 999 for folder in folders for name in ("a.tar", "a.index", "film.partial")}
    for path, content in planted.items():
        path.write_bytes(content)
    (source / "000.txt").write_text("sks new")
    before = contents(cache_folder)
    prepared(source, FakeBase("another"), cache_limit_gb=5e-6)
    assert before.keys() - contents(cache_folder).keys(), "our own old entries have gone"
    assert {path: path.read_bytes() for path in planted} == planted


def test_inspect_replaces_only_its_own_sheet(tmp_path, cache_folder, said):
    source = photos(tmp_path / "set", 2)
    sheet = tmp_path / "sheet.png"
    for count in (1, 2):
        inspect.main([str(source), "--sheet", str(sheet), f"--sheet_images={count}"])
    assert Image.open(sheet).size == (510, 339)
    assert said == []
    rng = random.Random(0)
    default = cache_folder / "contact-sheet.png"
    for content in (b"", rng.randbytes(99), encoded(picture(0)), encoded(picture(0, (510, 339)))):
        for path, flags in {sheet: ["--sheet", str(sheet)], default: []}.items():
            path.write_bytes(content)
            with pytest.raises(UserError, match="is no contact sheet"):
                inspect.main([str(source), *flags])
            assert path.read_bytes() == content
    inspect.main([str(source), f"--data.cache_dir={source}/cache"])
    assert said == []
    inspect.main([str(source), "--sheet", str(source / "sheet.png")])
    data = indexed(source)
    assert "sheet.png" not in captions_of(data) and "sheet.png" in warning_with(data, "Contact sheets")
