"""What the user sees: log lines and progress on standard error, free of secrets and of libraries' noise."""

import io
import logging
import os
import re
import sys
import time
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

from tqdm import tqdm

from lit_dreambooth.storage import redact
from lit_dreambooth.system import told

log = logging.getLogger("lit_dreambooth")
SECONDS_BETWEEN_LINES = 15.0
LIBRARIES = ("lightning", "lightning.pytorch", "lightning.fabric", "torch", "DeepSpeed", "bitsandbytes", "accelerate")
_QUIET_ENVIRONMENT = {
    "TRANSFORMERS_VERBOSITY": "error",
    "DIFFUSERS_VERBOSITY": "error",
    "HF_HUB_VERBOSITY": "error",
    "TORCH_CPP_LOG_LEVEL": "ERROR",
    "KINETO_LOG_LEVEL": "6",
    "TOKENIZERS_PARALLELISM": "false",
}
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_STDOUT = 1
_STDERR = 2


def printable(text: str) -> str:
    """Gives text that is safe on a terminal: with no URL's secret, and with control characters escaped."""
    return _CONTROL.sub(lambda found: found[0].encode("unicode_escape").decode(), redact(text))


class _Handler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        prefix = f"{record.levelname.lower()}: " if record.levelno >= logging.WARNING else ""
        tqdm.write(printable(prefix + record.getMessage()), file=sys.stderr)
        sys.stderr.flush()


def start() -> None:
    """Routes our log to standard error. LIT_DREAMBOOTH_DEBUG=1 leaves the libraries' own messages on."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # A caption must not crash a terminal that is not UTF-8.
    log.handlers = []
    told.forget()
    speak_up()
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    if debugging():
        return
    for name, value in _QUIET_ENVIRONMENT.items():
        os.environ.setdefault(name, value)
    quiet_libraries()


@contextmanager
def only_errors() -> Iterator[None]:
    level = log.level
    log.setLevel(logging.ERROR)
    try:
        yield
    finally:
        log.setLevel(level)


def speak_up() -> None:
    """Routes our log to standard error, unless the program has given it a handler of its own."""
    log.addHandler(told.KEEPER)
    if log.handlers == [told.KEEPER]:
        log.addHandler(_Handler())
        log.propagate = False
        set_rank(int(os.environ.get("RANK") or os.environ.get("SLURM_PROCID") or os.environ.get("LOCAL_RANK") or 0))


def let_lightnings_parts_speak() -> None:
    """Profilers and callbacks that the user has asked for report through Lightning's log."""
    for name in ("lightning.pytorch.profilers", "lightning.pytorch.callbacks"):
        logging.getLogger(name).setLevel(logging.INFO)


def let_lightning_speak() -> None:
    """A verbose ModelCheckpoint reports through the log that also carries Lightning's own chatter at the start."""
    logging.getLogger("lightning.pytorch.utilities.rank_zero").setLevel(logging.INFO)


def quiet_libraries() -> None:
    """Libraries set their own log levels as they are imported, so this is called again after that."""
    if debugging():
        return
    warnings.simplefilter("ignore")
    # These say why a card or its driver does not suit the installed torch.
    warnings.filterwarnings("default", category=UserWarning, module=r"torch\.cuda$")
    for name in LIBRARIES:
        logging.getLogger(name).setLevel(logging.ERROR)


def debugging() -> bool:
    return os.environ.get("LIT_DREAMBOOTH_DEBUG", "") not in ("", "0")


def set_rank(rank: int) -> None:
    """Only the first rank speaks, since all would say the same. Errors get through from any."""
    log.setLevel(logging.INFO if rank == 0 else logging.ERROR)


def speaks() -> bool:
    """Says whether to report an error that all ranks meet. The ranks that share rank 0's terminal do not."""
    return "LIT_DREAMBOOTH_PARENT" not in os.environ


@contextmanager
def stdout_kept_clean() -> Iterator[None]:
    """Sends to standard error what is printed meanwhile. torch 2.9's gloo prints a line for each group, from C++."""
    stdout = os.dup(_STDOUT)
    os.dup2(_STDERR, _STDOUT)
    try:
        yield
    finally:
        sys.stdout.flush()
        os.dup2(stdout, _STDOUT)
        os.close(stdout)


class Progress:
    """Progress shows as a bar on a terminal, and elsewhere as a plain line now and then."""

    def __init__(self, total: int | None, description: str, unit: str, done: int = 0) -> None:
        self.total = total
        self.description = description
        self.unit = unit
        self.done = done
        self._done_at_start = done
        self._started = self._last_line = time.monotonic()
        self._bar = None
        if sys.stderr.isatty() and log.isEnabledFor(logging.INFO):
            # No rate: tqdm flips between it/s and s/it, which people misread.
            shape = "{desc} {percentage:3.0f}% |{bar}| {n_fmt}/{total_fmt} {unit}{postfix}, {remaining} left"
            self._bar = tqdm(
                total=total,
                initial=done,
                desc=description,
                unit=unit,
                bar_format=shape if total else "{desc} {n_fmt} {unit}",
                dynamic_ncols=True,
                leave=False,
            )

    def update(self, n: int = 1, note: str = "") -> None:
        self.done += n
        now = time.monotonic()
        if self._bar is not None:
            self._bar.set_postfix_str(note, refresh=False)
            self._bar.update(n)
        elif now - self._last_line >= SECONDS_BETWEEN_LINES:
            self._last_line = now
            count = f"{self.done}/{self.total}" if self.total else f"{self.done}"
            parts = [f"{self.description}: {count} {self.unit}", note]
            if self.total and self.done > self._done_at_start:
                seconds_each = (now - self._started) / (self.done - self._done_at_start)
                parts.append(f"{tqdm.format_interval(seconds_each * (self.total - self.done))} left")
            log.info(", ".join(filter(None, parts)))

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()


@contextmanager
def progress(total: int | None, description: str, unit: str) -> Iterator[Progress]:
    shown = Progress(total, description, unit)
    try:
        yield shown
    finally:
        shown.close()


def gigabytes(count: float) -> str:
    return f"{count / 1e9:.1f} GB" if count >= 1e9 else f"{count / 1e6:.1f} MB"


def memory_size(count: float) -> str:
    """Gives RAM and VRAM as they are sold, and as nvidia-smi counts: a GB has 1,024 MB."""
    return f"{count / 2**30:.1f} GB" if count >= 2**30 else f"{count / 2**20:.1f} MB"


def duration(seconds: float) -> str:
    hours, minutes = divmod(round(seconds / 60), 60)
    if hours:
        return f"{hours} h {minutes} min"
    return f"{minutes} min" if seconds >= 60 else f"{seconds:.0f} s"
