"""`lit-dreambooth fit`."""

import os

from lit_dreambooth.clusters import trial
from lit_dreambooth.system import libraries, signals


def main(argv: list[str]) -> None:
    if trial.JOB in os.environ:
        return trial.run(argv)
    signals.install()  # Before the slow imports, so that an early signal ends the run as a late one does.

    with libraries.uncollected():
        import torch.distributed as dist

        import lit_dreambooth.trainer  # noqa: F401
        from lit_dreambooth.cli import lightning_cli
        from lit_dreambooth.parallel import children

    try:
        lightning_cli.fit(argv)
        if dist.is_initialized():
            dist.destroy_process_group()
    finally:
        children.end(grace=10)
