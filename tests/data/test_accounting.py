"""Each file in the data is used, is known litter, or is named and counted."""

import json
import os
import random

import pytest

from lit_dreambooth.cli.commands import inspect, pack
from lit_dreambooth.storage import filesystem
from tests.data.fakes import captions_of, folder_of, img2dataset, indexed, photos, prepared, warning_with, write_tar
from tests.data.servers import http_server, s3_server

# Each group's files have one fate. None stands for a picture, and N for a number that keeps groups apart.
USED = [
    {"N.png": None},
    {"N.JPG": None, "N.txt": "sks"},
    {"N.png": None, "N.png.caption": "sks", "N.mask.png": None},
    {"N.png": None, "N.json": '{"caption": "sks"}', "N-masklabel.png": None},
    {"N/a.png": None, "N/metadata.csv": "file_name,text\na.png,sks"},
]
LITTER = [
    *({name: "x"} for name in ("._N.png", "N/Thumbs.db", "N/desktop.ini", "N.npz", "N.xmp", "N.png:Zone.Identifier")),
    *({name: "x"} for name in ("_latent_cache/N.safetensors", "N/.aitk_size.json", "aspect_ratio_bucket_N.json")),
    *({name: None} for name in ("_controls/N.depth.jpg", "N-condlabel.png", "__MACOSX/N.png", ".hidden/N.png")),
]
NAMED = [
    *({name: None} for name in ("N.mpo", "N.jpg_large", "N.tga", "N", "N.mask.png", "N.cr2")),
    *({name: "x"} for name in ("N.txt", "N.json", "N.mp4", "N.zip", "N.png", "N/default.txt", "N/metadata.parquet")),
]


def inspected(capsys, source, *more):
    capsys.readouterr()
    inspect.main([str(source), "--json", "--data.instance_prompt=sks", *more])
    return json.loads(capsys.readouterr().out)


def drawn_files(seed):
    """The files, and the names of those of each fate."""
    rng = random.Random(seed)
    groups = [("used", one) for one in USED] + [("litter", one) for one in LITTER] + [("named", one) for one in NAMED]
    files = {}
    fates = {"used": set(), "litter": set(), "named": set()}
    for number, (fate, group) in enumerate([groups[0], *rng.sample(groups, len(groups) - 4)]):
        folder = rng.choice(["", "trip/", "3_sks/é/"])
        placed = {folder + name.replace("N", f"n{number}"): content for name, content in group.items()}
        files |= placed
        fates[fate] |= placed.keys()
    return files, fates


@pytest.mark.parametrize(("seed", "kind"), list(enumerate(["folder", "folder", "shard", "shard", "http", "s3"])))
def test_every_file_is_used_or_litter_or_named(tmp_path, capsys, seed, kind):
    files, fates = drawn_files(seed)
    source = root = folder_of(tmp_path / "set", files)
    if kind == "shard":
        source = write_tar(tmp_path / "set.tar", {name: (root / name).read_bytes() for name in files})
    if kind == "http":
        with http_server(root) as server:
            found = inspected(capsys, server.url)
    elif kind == "s3":
        with s3_server() as bucket:
            fs, path = filesystem(bucket)
            fs.pipe({f"{path}/set/{name}": (root / name).read_bytes() for name in files})
            found = inspected(capsys, f"{bucket}/set")
    else:
        found = inspected(capsys, source)

    def keys(*lists):
        return sorted(one["key"].removeprefix("set.tar/") for name in lists for one in found[name])

    pictures = {name for name in fates["used"] if files[name] is None and "mask" not in name}
    assert keys("samples") == sorted(pictures)
    assert keys("skipped", "unused") == sorted(fates["named"])
    assert sum(one["mask"] for one in found["samples"]) == sum("mask" in name for name in fates["used"])


def test_unused_files_are_named_by_inspect_and_counted_by_fit(tmp_path, capsys, said):
    root = folder_of(tmp_path / "set", dict.fromkeys(["ok.png", "a.mpo", "b.jpg_large", "c.tga", "d.svg"]))
    folder_of(root, {"old/config.yaml": "", "old/samples/photo.png": None})
    (root / "more photos").symlink_to(tmp_path / "unmounted", target_is_directory=True)
    os.mkfifo(root / "pipe.png")
    inspect.main([str(root), "--sheet_images=0"])
    text = capsys.readouterr().out
    assert all(name in text for name in ("a.mpo", "b.jpg_large", "c.tga", "d.svg", "more photos", "pipe.png", "old/"))
    data = prepared(root)
    assert list(captions_of(data)) == ["ok.png"]
    assert data.summary()[-1] == "7 files not used"
    assert data.report()["unused_files"] == 7
    assert any(line.startswith("Links to nothing are not used (1): more photos") for line in said)


def test_inspect_names_all_of_many_unused_files(tmp_path, capsys):
    root = folder_of(photos(tmp_path / "set", 1), {f"{number}.mp4": "x" for number in range(1500)})
    assert len(inspected(capsys, root)["unused"]) == 1500
    assert "(1,500): 0.mp4, 1.mp4, 10.mp4 and 1,497 more" in warning_with(indexed(root), "0.mp4")


def test_what_lies_beside_shards_is_named(tmp_path):
    theirs = folder_of(img2dataset(tmp_path / "theirs"), {"more.zip": "x", "deep/a.txt": "x", ".DS_Store": "x"})
    pack.main([str(photos(tmp_path / "set", 2)), str(tmp_path / "ours")])
    ours = folder_of(tmp_path / "ours", {"late.png": None, "new/a.png": None})
    assert [name for name, _ in indexed(theirs).remarks.unused()] == ["more.zip", "deep/a.txt"]
    assert [name for name, _ in indexed(ours).remarks.unused()] == ["late.png", "new/"]


def test_masks_and_class_files_that_are_not_used_are_named(tmp_path):
    root = folder_of(tmp_path / "set", {"a.png": None, "b.png": None, "b.mask.png": None})
    masks = folder_of(tmp_path / "masks", {"a.png": None, "b.png": None, "c.png": None, "a.psd": "x"})
    classes = folder_of(tmp_path / "class", {"notes.doc": "x"})
    prior = {"class_data": str(classes), "class_prompt": "a thing"}
    prepared(root, num_class_images=2, **prior)
    surplus = max(path.name for path in classes.glob("*.png"))
    data = indexed(root, mask_data=str(masks), num_class_images=1, **prior)
    expected = {"masks/b.png", "masks/c.png", "masks/a.psd", "class/notes.doc", f"class/{surplus}"}
    assert {name for name, _ in data.remarks.unused()} == expected
    assert "(1): b.png" in warning_with(indexed(root, masks="alpha"), "data.masks")


def test_a_cache_among_the_images_is_not_trained_on(tmp_path):
    root = photos(tmp_path / "set", 2)
    keys = {"cache_dir": str(root), "class_prompt": "a thing", "num_class_images": 1}
    assert prepared(root, **keys).fingerprint == prepared(root, **keys).fingerprint
    assert indexed(root, **keys).warnings() == []
