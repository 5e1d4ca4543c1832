import logging

import pytest

from lit_dreambooth.cli.lightning_cli import DreamBoothCLI


@pytest.fixture(scope="session")
def shared_cli():
    """Building the parser takes longer than a parse."""
    return DreamBoothCLI([])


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
def parse(shared_cli, tmp_path, monkeypatch):
    """parse(*argv, file=TEXT) gives the config. TEXT is written to my.yaml, which comes first unless argv names it."""
    monkeypatch.chdir(tmp_path)

    def run(*argv, file=None):
        if file is not None:
            (tmp_path / "my.yaml").write_bytes(file if isinstance(file, bytes) else file.encode())
            argv = argv if "my.yaml" in argv else ("--config", "my.yaml", *argv)
        shared_cli.parse_arguments(shared_cli.parser, list(argv))
        return shared_cli.config

    return run
