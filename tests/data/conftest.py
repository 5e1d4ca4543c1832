import logging

import pytest

from lit_dreambooth import storage


@pytest.fixture(autouse=True)
def cache_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "xdg"))
    monkeypatch.setattr(storage, "RETRY_PAUSES", (0.01,) * 4)
    return tmp_path / "xdg" / "lit-dreambooth"


@pytest.fixture
def said(monkeypatch):
    """The lines that the package logs."""
    lines, handler, log = [], logging.Handler(), logging.getLogger("lit_dreambooth")
    handler.emit = lambda record: lines.append(record.getMessage())
    monkeypatch.setattr(log, "handlers", [handler])
    level = log.level
    log.setLevel(logging.INFO)
    yield lines
    log.setLevel(level)
