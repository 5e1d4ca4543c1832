"""Data above a limit is refused at once. The bounds are on CPU time and memory, which no other load changes."""

import gzip
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest

from lit_dreambooth.data.sources.index import INDEX_NAME
from lit_dreambooth.errors import UserError
from tests.data.fakes import folder_of, indexed, photos
from tests.data.servers import http_server

CAPPED = """
import resource, sys, time
from pathlib import Path
from lit_dreambooth.data.cache.folder import Cache
from lit_dreambooth.data.ranks import OneRank
from lit_dreambooth.data.sources import opening
from lit_dreambooth.data.sources.reading import Reading
from lit_dreambooth.errors import UserError

resource.setrlimit(resource.RLIMIT_DATA, (2 * 10**9, 2 * 10**9))
seconds = int(time.process_time()) + 5
resource.setrlimit(resource.RLIMIT_CPU, (seconds, seconds))
try:
    index = opening.open_source(sys.argv[1], "KEY", Reading(), Cache(Path(sys.argv[2]), 10**9), OneRank()).index
    opening.check_skips(index.skipped, len(index), 0)
except UserError as error:
    print(str(error)[-500:])
"""
HUGE = 20 * 10**9


@pytest.fixture
def refusal(tmp_path):
    def run(source):
        command = [sys.executable, "-c", CAPPED, str(source), str(tmp_path / "cache")]
        return subprocess.run(
            command, cwd=Path(__file__).parents[2], check=True, stdout=subprocess.PIPE, text=True
        ).stdout

    return run


def sparse(path, start=b""):
    with path.open("wb") as file:
        file.write(start)
        file.truncate(HUGE)
    return path


def header(name, size):
    member = tarfile.TarInfo(name)
    member.size = size
    return member.tobuf(tarfile.GNU_FORMAT)


@pytest.mark.parametrize(
    ("pattern", "message"),
    [
        ("{0..999999999999}.tar", "names over 1,000,000 shards"),
        ("{a,{999999999999..0..2}}.tar", "names over 1,000,000 shards"),
        ("{0..9999}/{0..9999}/{a..z}.tar", "names over 1,000,000 shards"),
        ("{a,b}" * 60 + ".tar", "names over 1,000,000 shards"),
        ("x" * 9000 + "{0..999999}.tar", "limit of 500,000,000 characters"),
        ("{a," * 2000 + "}" * 2000 + ".tar", "do not pair up"),
    ],
    ids=range(6),
)
def test_a_pattern_of_too_many_shards(refusal, pattern, message):
    assert message in refusal(pattern)


@pytest.mark.parametrize(
    ("name", "limit"),
    [
        *((f"metadata.{kind}", "1,024 MiB") for kind in ("jsonl", "csv", "json", "parquet")),
        *(("000.txt", "4 MiB"), ("000.mask.png", "512 MiB"), (INDEX_NAME, "16 GiB")),
    ],
)
def test_a_20_gb_file_in_a_folder(refusal, tmp_path, name, limit):
    sparse(photos(tmp_path / "set", 1) / name)
    assert f"above the limit of {limit}" in refusal(tmp_path / "set")


@pytest.mark.parametrize("name", ["metadata.jsonl", "a.png"])
def test_a_20_gb_member_of_a_shard(refusal, tmp_path, name):
    path = sparse(tmp_path / "a.tar", header(name, HUGE - 4096))
    message = refusal(path)
    assert name in message
    assert "above the limit of" in message


def test_a_small_shard_that_unpacks_to_20_gb_of_captions(refusal, tmp_path):
    content = gzip.compress(bytes(4 * 2**20))
    members = (gzip.compress(header(f"{number}.txt", 4 * 2**20)) + content for number in range(5000))
    (tmp_path / "a.tar.gz").write_bytes(b"".join(members))
    assert "in a.tar.gz are above the limit of" in refusal(tmp_path / "a.tar.gz")


def test_a_20_gb_file_on_a_server(refusal, tmp_path):
    folder_of(tmp_path / "set", {"a.png": None})
    sparse(tmp_path / "set" / "metadata.jsonl")
    with http_server(tmp_path / "set") as server:
        assert "above the limit of 1,024 MiB" in refusal(server.url)


def test_a_small_parquet_file_that_unpacks_to_20_gb(refusal, tmp_path):
    pyarrow = pytest.importorskip("pyarrow")
    rows = pyarrow.array([0] * 10_000)
    columns = {"file_name": "000.png", "text": "x" * 2_000_000}
    table = pyarrow.table({name: pyarrow.DictionaryArray.from_arrays(rows, [text]) for name, text in columns.items()})
    path = photos(tmp_path / "set", 1) / "metadata.parquet"
    pytest.importorskip("pyarrow.parquet").write_table(table, path, store_schema=False)
    assert "once unpacked, is" in refusal(path.parent)


def test_too_many_images_with_their_repeats(tmp_path, monkeypatch):
    monkeypatch.setattr("lit_dreambooth.data.indexed.MAX_EPOCH_IMAGES", 19_999)
    with pytest.raises(UserError, match=r"are 20,000, above the limit of 19,999\. Lower data\.repeats"):
        indexed(photos(tmp_path / "set", 2), repeats=10_000)
