"""Lets trainers take turns on one device, until the ratios of their speeds are known well enough."""

import json
import os
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from intervals import Ratio

MARGIN = 0.05
MIN_ROUNDS = 4
"""Fewer could agree by chance."""
MAX_STEPS = 20_000
"""Every trainer is told to take this many steps, and is ended long before."""
PEERS_MEMORY = 1.4
"""A contestant is taken to need this many times the memory of the first one."""


@dataclass
class Contestant:
    name: str
    command: Callable[[], Sequence[str]]
    """It readies a run, and gives the script or module with its arguments."""
    python: str = sys.executable
    environment: Mapping[str, str] = field(default_factory=dict)
    times: list[float] = field(default_factory=list)
    """The seconds of a step, as the mean of each turn."""
    starts: list[float] = field(default_factory=list)
    """The seconds from each of its processes' start to the end of the warm-up."""
    peak_bytes: int = 0
    trained: int = 0
    """The number of weights in its optimizer."""


class Running:
    """A contestant's process, which has warmed up and waits for its turn."""

    def __init__(self, contestant: Contestant, warm_up: int) -> None:
        self.contestant = contestant
        started = time.monotonic()
        self._log = tempfile.TemporaryFile("w+", errors="replace")  # noqa: SIM115
        near, far = socket.socketpair()
        with near, far:
            script = str(Path(__file__).with_name("taking_turns.py"))
            self._command = [contestant.python, script, str(far.fileno()), str(warm_up), *contestant.command()]
            self._process = subprocess.Popen(
                self._command,
                env={**os.environ, **contestant.environment},
                stdin=subprocess.DEVNULL,
                stdout=self._log,
                stderr=subprocess.STDOUT,
                pass_fds=[far.fileno()],
            )
            self._channel = near.makefile("rw")
        self.first_peak_bytes = self._report()["peak_bytes"]
        contestant.starts.append(time.monotonic() - started)

    def _report(self) -> dict:
        with suppress(ConnectionError):
            line = self._channel.readline()
            if line:
                return json.loads(line)
        status = self._process.wait()
        self._log.seek(0)
        output = self._log.read()[-4000:]
        sys.exit(f"{' '.join(self._command)}\n{output}\n{self.contestant.name} ended early, with status {status}.")

    def take_turn(self, steps: int) -> None:
        with suppress(ConnectionError):  # The missing report then tells why.
            print(steps, file=self._channel, flush=True)
        report = self._report()
        self.contestant.times.append(report["seconds"] / steps)
        self.contestant.peak_bytes = max(self.contestant.peak_bytes, report["peak_bytes"])
        self.contestant.trained = report["trained"]

    def end(self) -> None:
        self._process.kill()
        self._process.wait()
        self._log.close()
        with suppress(ConnectionError):
            self._channel.close()


@dataclass
class Race:
    """In a round each contestant has a turn. Every other round is in reverse order."""

    contestants: Sequence[Contestant]
    """The others are compared with the first."""
    steps: int
    warm_up: int
    seconds: float
    free_bytes: float
    rounds: int | None = None
    stay_alive: bool | None = None
    """Whether the processes wait for their next turn. Otherwise each turn is a new run. None decides by memory."""

    def ratios(self) -> dict[str, Ratio]:
        first, *others = self.contestants
        return {other.name: Ratio.of(other.times, first.times) for other in others}

    @property
    def is_decided(self) -> bool:
        has_enough_rounds = len(self.contestants[0].times) >= MIN_ROUNDS
        return has_enough_rounds and all(ratio.margin <= MARGIN for ratio in self.ratios().values())

    def run(self, after_round: Callable[[], None]) -> str:
        """Gives a sentence on why the race ended. It starts no round that it expects to end after the time limit."""
        deadline = time.monotonic() + self.seconds
        most_rounds = min(self.rounds or MAX_STEPS, (MAX_STEPS - self.warm_up) // self.steps)
        alive: dict[str, Running] = {}
        try:
            for number in range(most_rounds):
                started = time.monotonic()
                for contestant in reversed(self.contestants) if number % 2 else self.contestants:
                    self._turn(contestant, alive)
                after_round()
                if self.is_decided:
                    return f"Every ratio's 95% interval is within {MARGIN:.0%}."
                if self.stay_alive:
                    next_round = self.steps * sum(contestant.times[-1] for contestant in self.contestants)
                else:
                    next_round = time.monotonic() - started
                if time.monotonic() + next_round > deadline:
                    return f"The time limit ended the race before every ratio was known within {MARGIN:.0%}."
            return f"The limit on rounds ended the race before every ratio was known within {MARGIN:.0%}."
        finally:
            for running in alive.values():
                running.end()

    def _turn(self, contestant: Contestant, alive: dict[str, Running]) -> None:
        if contestant.name not in alive:
            alive[contestant.name] = Running(contestant, self.warm_up)
        running = alive[contestant.name]
        running.take_turn(self.steps)
        if self.stay_alive is None:
            peak = max(running.first_peak_bytes, contestant.peak_bytes)
            self.stay_alive = peak * (1 + PEERS_MEMORY * (len(self.contestants) - 1)) <= self.free_bytes
        if not self.stay_alive:
            alive.pop(contestant.name).end()
