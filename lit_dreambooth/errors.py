"""The failures that have an exit status of their own."""


class UserError(Exception):
    """Bad input or config. The message names the cause and the fix; the command exits 2 with no traceback."""


class Fixable(UserError):
    """Flags would mend it. Each of `fixes` is enough alone, and the best comes first."""

    def __init__(self, message: str, *fixes: str) -> None:
        super().__init__(message)
        self.fixes = fixes


class RunError(Exception):
    """A run failed for a known reason. The message names it and the fix; the command exits 1 with no traceback."""


class Stopped(Exception):
    """A signal stopped the run, and what it had done is saved. The command exits 75."""

    def __init__(self, message: str = "", signal: int = 0) -> None:
        super().__init__(message)
        self.signal = signal


def first_line(error: BaseException) -> str:
    """Gives an error as a clause of another message. One of ours needs no name."""
    line = str(error).strip().partition("\n")[0].rstrip(".")
    return line if isinstance(error, UserError | RunError) else f"{type(error).__name__}: {line}"
