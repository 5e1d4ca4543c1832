"""Sharing work over ranks, so that none waits long and all meet the same error."""

import errno
import secrets
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Protocol, TypeVar

from lit_dreambooth.data.threads import Pool
from lit_dreambooth.errors import RunError, Stopped, UserError
from lit_dreambooth.storage import TEMPORARY_SUFFIX, redact

T = TypeVar("T")

ROUND_SECONDS = 1.0


class RankGroup(Protocol):
    """The processes that share the work before training. They may not share a file system."""

    @property
    def rank(self) -> int: ...

    @property
    def size(self) -> int: ...

    def gather(self, value: T) -> list[T]:
        """Every rank's value. Raises `Stopped` on all ranks once one has been signalled.

        Long work calls this between short rounds, so that no rank waits out the time-out and a stop is prompt.
        """


class OneRank:
    """This is the `RankGroup` of a single process."""

    rank = 0
    size = 1

    def gather(self, value: T) -> list[T]:
        return [value]


def _portable(error: Exception, rank: int) -> Exception:
    """Returns an error that survives being sent to other ranks."""
    if isinstance(error, UserError | RunError | Stopped):
        return error
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
        return RunError(
            "No space is left on the disk for the data being prepared. Free some, or point data.cache_dir at "
            "a larger disk, and run the same command again: finished work is kept."
        )
    return RunError(redact(f"Preparing the data failed on rank {rank}: {type(error).__name__}: {error}"))


def rounds(ranks: RankGroup, results: Iterable[T | None], receive: Callable[[T], None] | None = None) -> Iterator[T]:
    """Runs this rank's lazy `results`, and yields every rank's, meeting the others about once a second.

    A None is no result, only a chance to meet. `receive` sees each result too; it may fail as `results` may.
    """
    mine = iter(results)
    arrived: list[T] = []
    finished = False
    while True:
        batch: list[T] = []
        failure = None
        try:
            if receive:
                for one in arrived:
                    receive(one)
            deadline = time.monotonic() + ROUND_SECONDS
            while not finished and time.monotonic() < deadline:
                result = next(mine)
                if result is not None:
                    batch.append(result)
        except StopIteration:
            finished = True
        except Exception as error:
            failure = error
        reports = ranks.gather((batch, failure and _portable(failure, ranks.rank), finished))
        reported = next((error for _, error, _ in reports if error is not None), None)
        if reported:
            # An unforeseen error keeps its type and traceback where it arose: it may be out of memory, or a bug.
            raise reported if failure is None or isinstance(failure, OSError | UserError | RunError) else failure
        arrived = [result for theirs, _, _ in reports for result in theirs]
        yield from arrived
        if all(done for _, _, done in reports) and not (receive and arrived):
            return


def run_on_all(ranks: RankGroup, fn: Callable[[], T]) -> T:
    """Calls `fn` on every rank, and returns this rank's result. If it fails on one rank, it fails on all."""
    kept: list[T] = []
    # In a thread, so that this rank goes on meeting the others while `fn` takes long.
    with Pool(1) as pool:
        for _ in rounds(ranks, pool.poll(lambda _: kept.append(fn()), [None])):
            pass
    return kept[0]


def sharing(ranks: RankGroup, folder: Path) -> list[int]:
    """Returns the ranks that see the same `folder` as this one, itself included."""
    if ranks.size == 1:
        return [0]
    mark = folder / f".{secrets.token_hex(8)}{TEMPORARY_SUFFIX}"
    with suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
        mark.touch()
    try:
        names = ranks.gather(mark.name)
        seen = ranks.gather([(folder / name).exists() for name in names])
    finally:
        with suppress(OSError):
            mark.unlink()
    me = ranks.rank
    # A network file system may show a new file late. Ranks then count as apart, which only repeats work.
    return [rank for rank in range(ranks.size) if rank == me or (seen[rank] == seen[me] and seen[me][rank])]


def share_of(jobs: Sequence[T], rank: int, among: Sequence[int]) -> Sequence[T]:
    return jobs[among.index(rank) :: len(among)]
