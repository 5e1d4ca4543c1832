import logging

import pytest

from lit_dreambooth.cli import early
from lit_dreambooth.cli.lightning_cli import DreamBoothCLI
from lit_dreambooth.errors import UserError


@pytest.fixture
def said():
    """The warnings that were logged."""
    messages = []
    handler = logging.Handler(logging.WARNING)
    handler.emit = lambda record: messages.append(record.getMessage())
    logger = logging.getLogger("lit_dreambooth")
    logger.addHandler(handler)
    yield messages
    logger.removeHandler(handler)


@pytest.fixture
def cli(tmp_path, monkeypatch):
    """cli(*argv, file=TEXT) parses. TEXT is written to my.yaml, which comes first unless argv names it."""
    monkeypatch.chdir(tmp_path)

    def run(*argv, file=None):
        if file is not None:
            (tmp_path / "my.yaml").write_bytes(file if isinstance(file, bytes) else file.encode())
            argv = argv if "my.yaml" in argv else ("--config", "my.yaml", *argv)
        parsed = DreamBoothCLI(argv)
        try:
            early.answer("fit", argv)
        except UserError as error:
            pytest.fail(f"The check before the imports refuses what the command takes: {error}")
        return parsed

    return run


@pytest.fixture
def parse(cli):
    """As `cli`, but it gives the config."""
    return lambda *argv, file=None: cli(*argv, file=file).config
