"""The cache and the class images: made once, shared, and never a cause of a wrong step."""

import errno
import os
import shutil
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from itertools import islice

import pytest
from PIL import Image

from lit_dreambooth.data.cache import encodings, filling
from lit_dreambooth.data.ranks import OneRank
from lit_dreambooth.data.sources import files
from lit_dreambooth.errors import RunError, Stopped, UserError
from tests.data.fakes import (
    FakeBase,
    img2dataset,
    indexed,
    on_ranks,
    photos,
    picture,
    prepared,
    rows,
    run_of,
    warning_with,
)
from tests.data.servers import http_server

PRIOR = {"class_prompt": "a thing", "num_class_images": 40}


@pytest.fixture
def folder(tmp_path):
    return photos(tmp_path / "photos", 10, captions=True)


def work_of(source, name="base", **keys):
    base = FakeBase(name)
    prepared(source, base, **keys)
    return base.images, len(base.captions)


def entries(cache_folder):
    return sorted(path for path in (cache_folder / "encodings-v1").rglob("*") if path.is_file())


def test_only_what_changed_or_is_reached_is_encoded(folder, tmp_path):
    assert work_of(folder, steps=(3, 7)) == (4, 4)
    assert work_of(folder) == (6, 6)
    assert work_of(shutil.copytree(folder, tmp_path / "moved"), seed=5, global_batch_size=2) == (0, 0)
    picture(99).save(folder / "000.png")
    (folder / "001.txt").write_text("new")
    assert work_of(folder) == (1, 1)
    assert work_of(folder, resolution=64) == work_of(folder, background="black") == (10, 0)
    assert work_of(folder, random_flip=True, steps=(0, 10**9)) == (10, 0)
    assert work_of(folder, "another base") == (10, 10)


def test_trained_text_encoders_get_tokens(folder):
    data = prepared(folder, base := FakeBase(trains_text=True))
    assert (data.needs_vae, data.needs_text_encoders, base.captions) == (False, True, [])
    assert data.load_step(0).micro_batches[0].text is None


def test_auto_starts_a_large_set_at_once_and_fills_as_it_goes(folder, monkeypatch):
    monkeypatch.setattr(filling, "AHEAD_PER_RANK", 3)
    assert prepared(folder, steps=(0, 10)).report()["cache"]["latents"] == "off", "nothing would be used twice"
    data = prepared(folder, base := FakeBase(), steps=(0, 30))
    assert (base.images, data.needs_vae, data.report()["cache"]["latents"]) == (0, True, "during")
    assert [rows(step) for step in islice(data.train_dataloader(), 30)] == run_of(prepared(folder, cache="off"), 30)
    data.teardown("fit")
    assert (base.images, len(base.captions), base.threads) == (10, 10, {threading.current_thread()})
    assert not prepared(folder, steps=(0, 30)).needs_vae


def test_the_size_limit_holds_and_old_entries_go_first(folder, cache_folder):
    size = indexed(folder).cache_bytes(FakeBase(), 20)
    assert prepared(folder, cache_limit_gb=size / 2e9).needs_vae
    with pytest.raises(UserError, match=r"data\.cache_limit_gb"):
        prepared(folder, cache=True, cache_limit_gb=size / 2e9)
    for age, name in enumerate("abcd"):
        known = set(entries(cache_folder))
        assert work_of(folder, name, cache_limit_gb=2.5 * size / 1e9) == (10, 10)
        new = set(entries(cache_folder)) - known
        assert sum(path.stat().st_size for path in new) == pytest.approx(size, rel=0.1)
        assert sum(path.stat().st_size for path in entries(cache_folder)) <= 2.5 * size
        for path in new:
            os.utime(path, (age, age))
    assert work_of(folder, "c") == work_of(folder, "d") == (0, 0)
    assert work_of(folder, "a") == (10, 10)


def test_damaged_or_deleted_cache_files_are_made_again(folder, cache_folder):
    expected = run_of(prepared(folder), 10)
    for number, path in enumerate(path for path in sorted(cache_folder.rglob("*")) if path.is_file()):
        data = path.read_bytes()
        path.write_bytes([b"", data[: len(data) // 2], data[:-2] + b"??"][number % 3])
    assert run_of(prepared(folder), 10) == expected
    data = prepared(folder)
    shutil.rmtree(cache_folder / "encodings-v1")
    assert run_of(data, 10) == expected


def change_a_byte(path, place):
    data = bytearray(path.read_bytes())
    data[place] ^= 1
    path.write_bytes(data)


@pytest.mark.parametrize("moment", ["between runs", "in mid-run", "deleted in mid-run"])
def test_changed_bytes_in_the_caches_own_tar_are_made_again(folder, cache_folder, said, moment):
    picture(0).convert("L").save(folder / "003.mask.png")
    data = prepared(folder, cache="off")
    expected = run_of(data, 10)
    (tar,) = cache_folder.rglob("*.tar")
    whole = tar.read_bytes()
    for name in ("003.mask.png", "007.png"):
        change_a_byte(tar, whole.index((folder / name).read_bytes()) + 60)
        if moment == "between runs":
            data = prepared(folder, cache="off")
        if moment == "deleted in mid-run":
            shutil.rmtree(cache_folder)
        assert run_of(data, 10) == expected
        assert tar.read_bytes() == whole
    assert data.report()["skipped"] == []


def test_a_damaged_tar_whose_photos_have_changed_blames_no_photo(folder, cache_folder):
    data = prepared(folder, cache="off")
    change_a_byte(next(cache_folder.rglob("*.tar")), 600)
    picture(99).save(folder / "000.png")
    with pytest.raises(RunError, match=r"The cache's file .* is damaged.*Run the same command again"):
        run_of(data, 10)
    assert len(run_of(prepared(folder, cache="off"), 10)) == 10


def test_a_damaged_copy_of_a_shard_is_fetched_and_unpacked_again(tmp_path, cache_folder):
    with http_server(img2dataset(tmp_path / "shards", ".tar.gz", count=1)) as server:
        expected = run_of(prepared(server.url, cache="off"))
        copies = list((cache_folder / "downloads-v1").iterdir())
        assert len(copies) == 2
        for path in copies:
            change_a_byte(path, 600)
        assert run_of(prepared(server.url, cache="off")) == expected


def test_a_read_that_failed_once_is_tried_again(folder, monkeypatch):
    read = files.read

    def failing(location, *rest):
        if location.endswith("004.png"):
            raise OSError(errno.EIO, "Input/output error")
        return read(location, *rest)

    with monkeypatch.context() as patch:
        patch.setattr(files, "read", failing)
        assert [skip.key for skip in indexed(folder, strict=False).skipped] == ["004.png"]
    assert len(indexed(folder).instances) == 10


def test_a_damaged_class_image_in_the_cache_is_generated_again(folder, cache_folder):
    keys = {"class_prompt": "a thing", "num_class_images": 3}
    expected = run_of(prepared(folder, **keys))
    change_a_byte(next(cache_folder.rglob("generated-*-00001.png")), -30)
    assert run_of(prepared(folder, base := FakeBase(), **keys)) == expected
    assert base.seeds == [[1]]


def test_generated_class_images_serve_only_their_own_prompt(folder, tmp_path):
    keys = {"class_data": str(tmp_path / "class"), "num_class_images": 2}
    dogs = run_of(prepared(folder, class_prompt="a dog", **keys))
    cats = prepared(folder, class_prompt="a cat", **keys)
    assert run_of(cats) == run_of(prepared(folder, class_prompt="a cat", num_class_images=2))
    assert "generated for 'a dog' are not used for 'a cat' (2)" in warning_with(cats, "rename them")
    assert run_of(prepared(folder, base := FakeBase(), class_prompt="a dog", **keys)) == dogs and not base.seeds


def test_class_images_that_keep_no_prompt_are_judged_by_their_names(folder, tmp_path, said):
    keys = {"class_data": str(tmp_path / "class"), "num_class_images": 2}
    prepared(folder, class_prompt="a dog", **keys)
    for path in (tmp_path / "class").iterdir():
        Image.open(path).save(path)
    prepared(folder, class_prompt="a dog", **keys)
    assert said == []
    with pytest.raises(UserError, match=r"made for another prompt.* data\.class_data"):
        prepared(folder, class_prompt="a teapot", **keys)


class BaseIn(FakeBase):
    def __init__(self, dtype):
        super().__init__()
        self.dtype = dtype

    def generate(self, prompt, seeds, size):
        return super().generate(f"{prompt} in {self.dtype}", seeds, size)


def test_class_images_of_another_precision_never_come_from_the_cache(folder, tmp_path):
    keys = {"class_prompt": "a dog", "num_class_images": 2}
    in_bf16 = prepared(folder, BaseIn("bf16"), **keys)
    after = prepared(folder, BaseIn("fp32"), **keys)
    alone = prepared(folder, BaseIn("fp32"), cache_dir=str(tmp_path / "empty"), **keys)
    assert run_of(after) == run_of(alone) != run_of(in_bf16)
    assert after.fingerprint == in_bf16.fingerprint  # So a run can go on in another precision.


def test_several_jobs_fill_one_cache_at_once(folder, tmp_path):
    expected = run_of(prepared(folder, cache_dir=str(tmp_path / "alone"), **PRIOR))
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda _: run_of(prepared(folder, **PRIOR)), range(4))) == [expected] * 4


def test_a_job_keeps_its_shards_while_another_packs_the_edited_folder(folder):
    first = prepared(folder, cache="off")
    expected = run_of(first)
    (folder / "000.png").unlink()
    assert len(indexed(folder).instances) == 9
    assert run_of(first) == expected


@pytest.mark.parametrize("fault", ["kill", "full disk"])
def test_a_fault_at_any_write_is_harmless(folder, tmp_path, monkeypatch, fault):
    keys = {"class_prompt": "a thing", "num_class_images": 3}
    expected, replace = run_of(prepared(folder, **keys)), os.replace
    for moment in (1, 2, 3, 5, 6, 7, 8, 15, 25):
        keys["cache_dir"], writes = str(tmp_path / f"cache{moment}"), iter(range(moment - 1))

        def failing(source, target, writes=writes):
            if next(writes, None) is not None:
                return replace(source, target)
            os.truncate(source, 10)
            if fault == "kill":
                os.kill(os.getpid(), signal.SIGKILL)
            raise OSError(errno.ENOSPC, "No space left on device")

        with monkeypatch.context() as patch:
            patch.setattr(os, "replace", failing)
            if fault == "full disk":
                with pytest.raises(RunError, match=r"No space.*data\.cache_dir"):
                    prepared(folder, **keys)
            elif child := os.fork():
                assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == -signal.SIGKILL
            else:
                try:
                    prepared(folder, **keys)
                finally:
                    os._exit(0)
        assert run_of(prepared(folder, **keys)) == expected


def test_nan_is_never_cached_and_stops_every_rank(folder, cache_folder):
    def work(ranks):
        base = FakeBase()
        if ranks.rank == 1:
            base.encode_image = lambda pixels: FakeBase().encode_image(pixels) * float("nan")
        with pytest.raises(RunError, match=r"NaN or infinite latents for \d+\.png") as caught:
            prepared(folder, base, ranks)
        return str(caught.value)

    assert len(set(on_ranks(2, work))) == 1
    assert len(entries(cache_folder)) == 5
    assert run_of(prepared(folder), 10) == run_of(prepared(folder, cache="off"), 10)


def test_a_cache_that_fills_up_in_mid_run_only_warns(folder, monkeypatch, said):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(filling, "AHEAD_PER_RANK", 0)
    monkeypatch.setattr(encodings.Encodings, "put", full)
    assert run_of(prepared(folder)) == run_of(prepared(folder, cache="off"))
    assert sum("Cannot add to the cache" in line for line in said) == 1


def test_class_images_are_reused_resumed_and_topped_up(folder, monkeypatch):
    class StopsSoon(OneRank):
        def gather(self, value):
            if len(base.seeds) >= 3:
                raise Stopped
            return [value]

    def generated(name="base", **keys):
        data = prepared(folder, one := FakeBase(name), **PRIOR | keys)
        assert len(data.classes) == (PRIOR | keys)["num_class_images"]
        return [seed for seeds in one.seeds for seed in seeds]

    with monkeypatch.context() as patch, pytest.raises(Stopped):
        patch.setattr("lit_dreambooth.data.ranks.ROUND_SECONDS", 1e-4)
        base = FakeBase()
        prepared(folder, base, StopsSoon(), **PRIOR)
    assert base.seeds == [[0, 1], [2, 3], [4, 5]]
    assert generated() == list(range(6, 40))
    assert generated(seed=7) == generated(num_class_images=5) == []
    assert generated(num_class_images=42) == [40, 41]
    assert len(generated("other")) == len(generated(class_prompt="a cat")) == len(generated(resolution=48)) == 40


def test_class_data_is_used_and_made_up_to_the_number(folder):
    own = photos(folder / "class", 3, ((64, 32),), first=50)
    keys = {"class_prompt": "a thing", "class_data": str(own), "num_class_images": 5}
    first = prepared(folder, base := FakeBase(), **keys)
    assert (len(first.instances), len(first.classes), base.seeds) == (10, 5, [[0], [1]])
    assert [Image.open(path).size for path in sorted(own.iterdir())] == [(64, 32)] * 3 + [(32, 32)] * 2
    assert len(prepared(folder, **keys | {"num_class_images": 7}).classes) == 7
    assert len(prepared(folder, **keys | {"num_class_images": 2}).classes) == 3
    # Another GPU would draw them a little differently.
    picture(1).save(sorted(own.iterdir())[3])
    again = prepared(folder, base := FakeBase(), **keys)
    assert (again.fingerprint, base.seeds) == (first.fingerprint, [])


def test_nodes_with_their_own_class_folders_end_with_the_same_images(folder, tmp_path):
    def work(ranks):
        node = tmp_path / f"node{ranks.rank}"
        keys = {"class_prompt": "a thing", "num_class_images": 4, "class_data": str(node / "class")}
        return run_of(prepared(folder, None, ranks, cache_dir=str(node / "cache"), **keys))

    first, second = on_ranks(2, work)
    assert first == second
    min((tmp_path / "node1" / "class").iterdir()).unlink()
    assert on_ranks(2, work) == [first, first]
