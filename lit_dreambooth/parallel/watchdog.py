"""Names a rank that has died or frozen. A collective's own error names none, and NCCL's ends the process."""

import json
import os
import socket
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from lit_dreambooth.parallel import internals
from lit_dreambooth.parallel.ranks import Ranks

BEAT_SECONDS = 0.5
GONE_AFTER_SECONDS = 3.0
BROKEN_COLLECTIVE = ("gloo", "nccl", "connection closed", "connection reset", "broken pipe", "timed out")


@dataclass
class _Seen:
    """This is what one rank last posted, and when this rank saw each of those values change."""

    place: str
    beat: int = -1
    collectives: int = 0
    beat_at: float = 0.0
    moved_at: float = 0.0


class Watchdog:
    """Every rank posts a heartbeat, and how many collectives it has entered, to the store that started the job."""

    def __init__(self, ranks: Ranks, timeout: float, end_job: Callable[[str], None]) -> None:
        self.ranks = ranks
        self.timeout = timeout
        self.end_job = end_job
        self._store: Any = internals.own_store_client()
        self._store.set(f"watchdog/{ranks.rank}", "[0, 0]")
        places = ranks.share(f"process {os.getpid()} on {socket.gethostname()}")
        now = time.monotonic()
        self._seen = [_Seen(place, beat_at=now, moved_at=now) for place in places]
        self._stopped = threading.Event()
        self._threads = [threading.Thread(target=work, daemon=True) for work in (self._beat, self._judge)]
        for thread in self._threads:
            thread.start()

    def _beat(self) -> None:
        """Posts and reads the heartbeats. It blocks while the store's host is frozen, so it cannot also judge."""
        keys = [f"watchdog/{rank}" for rank in range(self.ranks.size)]
        beat = 0
        with suppress(RuntimeError, ValueError):  # The store's host is gone, or this rank has left the job.
            while not self._stopped.wait(BEAT_SECONDS):
                beat += 1
                self._store.set(keys[self.ranks.rank], json.dumps([beat, internals.collectives(self.ranks.group)]))
                for seen, posted in zip(self._seen, self._store.multi_get(keys), strict=True):
                    their_beat, collectives = json.loads(posted)
                    if their_beat != seen.beat:
                        seen.beat = their_beat
                        seen.beat_at = time.monotonic()
                    if collectives != seen.collectives:
                        seen.collectives = collectives
                        seen.moved_at = time.monotonic()

    def _names(self, ranks: list[int]) -> str:
        return " and ".join(f"Rank {rank} ({self._seen[rank].place})" for rank in ranks)

    def _silent(self, seconds: float) -> list[int]:
        silent = [rank for rank, seen in enumerate(self._seen) if time.monotonic() - seen.beat_at > seconds]
        if self.ranks.rank in silent:  # Not even our own beat comes back, and the store is on the first node.
            return [] if self.ranks.rank == 0 else [0]
        return silent

    def _culprits(self, now: float) -> list[int]:
        """Returns the ranks that have fallen silent, or else those that the others wait for in a collective."""
        silent = self._silent(self.timeout)
        if silent:
            return silent
        counts = [seen.collectives for seen in self._seen]
        last_move = max(seen.moved_at for seen in self._seen)
        if min(counts) == max(counts) or now - last_move <= self.timeout:
            return []
        behind = [rank for rank, count in enumerate(counts) if count == min(counts)]
        return self._silent(GONE_AFTER_SECONDS) or behind

    def _judge(self) -> None:
        looked = awake_since = time.monotonic()
        while not self._stopped.wait(BEAT_SECONDS):
            if time.monotonic() - looked > GONE_AFTER_SECONDS:  # We were suspended, perhaps with the whole job.
                awake_since = time.monotonic()
            looked = time.monotonic()
            if looked - awake_since < self.timeout:
                continue
            culprits = self._culprits(looked)
            if culprits and self.ranks.rank not in culprits:
                self.end_job(
                    f"{self._names(culprits)} has kept the others waiting for {self.timeout:g} s. Check that node, or "
                    "raise `timeout`. The same command continues the run."
                )

    def explain(self, error: Exception) -> str | None:
        """Says which rank's death broke a collective, or returns None if the error has another cause."""
        if not any(sign in str(error).lower() for sign in BROKEN_COLLECTIVE):
            return None
        time.sleep(GONE_AFTER_SECONDS + BEAT_SECONDS)
        gone = self._silent(GONE_AFTER_SECONDS)
        return f"{self._names(gone)} has died; see its own log. The same command continues the run." if gone else None

    def stop(self) -> None:
        self._stopped.set()
        for thread in self._threads:
            thread.join(1)
