"""Data from HTTP, S3 and GCS servers that the tests start."""

import sys
from itertools import islice

import pytest

from lit_dreambooth import storage
from lit_dreambooth.cli.commands import pack
from lit_dreambooth.data.contract import Layout
from lit_dreambooth.data.sources import files
from lit_dreambooth.errors import RunError, UserError
from tests.data.fakes import img2dataset, indexed, on_ranks, photos, prepared, rows, run_of
from tests.data.servers import gcs_server, http_server, s3_server


@pytest.fixture
def site(tmp_path):
    photos(tmp_path / "site" / "my photos" / "é", 24, captions=True)
    pack.main([str(tmp_path / "site" / "my photos"), str(tmp_path / "site" / "pack"), "--shard_size=8"])
    img2dataset(tmp_path / "site" / "plain")
    img2dataset(tmp_path / "site" / "zipped", ".tar.gz")
    return tmp_path / "site"


def streamed(data, steps=8):
    found = [rows(step) for step in islice(data.train_dataloader(), steps)]
    data.teardown("fit")
    return found


@pytest.mark.parametrize("ranges", [True, False])
@pytest.mark.parametrize("name", ["pack", "plain", "zipped", "plain/{00000..00002}.tar", "my photos"])
def test_http_with_faults_in_mid_shard_equals_the_disk(site, name, ranges, monkeypatch):
    monkeypatch.setattr(files, "BLOCK_BYTES", 4096)
    expected = prepared(site / name, cache="off", global_batch_size=3)
    with http_server(site, ranges=ranges) as server:
        server.faults = [None, "drop", 503, None, "drop", None, 500, None, None, 429]
        data = prepared(f"{server.url}/{name}", cache="off", global_batch_size=3)
        assert data.fingerprint == expected.fingerprint
        assert streamed(data) == run_of(expected)
        assert len(server.faults) <= 5 or name == "my photos"


def test_an_index_spares_the_scan_and_each_rank_reads_its_share(site):
    images = sum(path.stat().st_size for path in site.rglob("*.png"))
    with http_server(site, listing=False) as server:
        data = prepared(f"{server.url}/pack/", cache="off", global_batch_size=4, steps=(0, 6))
        assert server.shard_bytes() == 0
        for rank in range(2):
            server.sent.clear()
            data.layout = Layout(rank, 2)
            streamed(data, 6)
            assert server.shard_bytes() == pytest.approx(images / 2, rel=0.1)


@pytest.mark.parametrize("name", ["plain", "zipped"])
def test_foreign_shards_cost_one_pass_over_all_ranks_and_runs(site, tmp_path, name):
    total = sum(path.stat().st_size for path in (site / name).glob("*.tar*"))
    with http_server(site) as server:
        for _ in range(2):
            found = on_ranks(
                2, lambda ranks: indexed(f"{server.url}/{name}", ranks, cache_dir=str(tmp_path / str(ranks.rank)))
            )
            assert [len(data.instances) for data in found] == [12, 12]
            assert server.shard_bytes() == total


@pytest.mark.parametrize("stamps", [True, False])
def test_a_changed_shard_is_noticed(site, stamps):
    with http_server(site, stamps=stamps) as server:
        before = prepared(f"{server.url}/plain").fingerprint
        path = site / "plain" / "00001.tar"
        path.write_bytes(path.read_bytes().replace(b"alt 5", b"new 5"))
        assert prepared(f"{server.url}/plain").fingerprint != before


def test_whole_shards_stay_within_the_cache_limit(site, cache_folder, said):
    expected = run_of(prepared(site / "plain", cache="off"), 24)
    size = (site / "plain" / "00000.tar").stat().st_size
    with http_server(site, ranges=False) as server:
        data = prepared(f"{server.url}/plain", cache="off", cache_limit_gb=1.2 * size / 1e9)
        assert run_of(data, 24) == expected
    assert len(list((cache_folder / "downloads-v1").iterdir())) == 1
    assert any("Raise data.cache_limit_gb" in line for line in said)


def test_signatures_reach_no_log_error_or_file(site, cache_folder, said):
    with http_server(site, token="signature=SECRET") as server:
        url = server.url.replace("//", "//user:SECRET@") + "/plain/{00000..00002}.tar?signature=SECRET"
        data = prepared(url, subjects=[], cache="off")
        assert len(run_of(data)[0]) == 1
        server.faults = [503] * 50
        with pytest.raises(RunError, match=r"Cannot reach http://127.*\.tar \(.*503") as gone:
            data.load_step(0)
        with pytest.raises(UserError, match=r"403.*credentials") as refused:
            indexed(url.replace("signature", "wrong"))
    with pytest.raises(RunError, match="Cannot reach") as closed:
        indexed(url.replace("127.0.0.1", "localhost"))
    assert "SECRET" not in str([said, data.report(), data.summary(), gone.value, refused.value, closed.value])
    assert not [path for path in cache_folder.rglob("*") if path.is_file() and b"SECRET" in path.read_bytes()]


@pytest.mark.parametrize("server", [s3_server, gcs_server])
def test_pack_to_a_bucket_and_train_from_it(site, server, capsys):
    expected = prepared(site / "pack", cache="off", global_batch_size=3)
    with server() as bucket:
        for _ in range(2):
            pack.main([str(site / "my photos"), f"{bucket}/sets/pack", "--shard_size=8"])
        assert "3 of them already there" in capsys.readouterr().out
        for path in (*site.glob("my photos/*/*"), *site.glob("plain/*.tar"), *site.glob("zipped/*.gz")):
            storage.write_atomic(f"{bucket}/{path.relative_to(site)}", path.read_bytes())
        for name in ("sets/pack", "my photos"):
            data = prepared(f"{bucket}/{name}", cache="off", global_batch_size=3)
            assert (data.fingerprint, streamed(data)) == (expected.fingerprint, run_of(expected))
        for name in ("plain/{00000..00002}.tar", "zipped"):
            assert run_of(prepared(f"{bucket}/{name}", cache="off")) == run_of(prepared(site / name, cache="off"))
        with pytest.raises(UserError, match=r"nothing (does not exist|holds no images)"):
            indexed(f"{bucket}/nothing")


@pytest.mark.parametrize(
    ("location", "module", "extra"), [("s3://a/b", "s3fs", "s3"), ("gs://a/b", "gcsfs.core", "gcs")]
)
def test_a_missing_extra_is_named(monkeypatch, location, module, extra):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(UserError, match=rf"\[{extra}\]"):
        storage.filesystem(location)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("see https://me:p@ss@host/a.tar?X-Amz-Signature=1&b=2, then", "see https://host/a.tar, then"),
        ("'s3://key:secret@bucket/a' failed", "'s3://bucket/a' failed"),
        ("Max retries with url: /a.tar?sig=1 (Caused by", "Max retries with url: /a.tar (Caused by"),
        ("Did you mean /home/me@work/dog?", "Did you mean /home/me@work/dog?"),
    ],
)
def test_redact(text, expected):
    assert storage.redact(text) == expected


def test_s3_with_faults_in_mid_shard(site):
    faults = []
    with s3_server(faults=faults) as bucket:
        pack.main([str(site / "my photos"), f"{bucket}/pack"])
        data = prepared(f"{bucket}/pack", cache="off")
        faults += [None, "drop", None, 503, None, "drop"]
        assert streamed(data) == run_of(prepared(site / "pack", cache="off"))
        assert not faults
