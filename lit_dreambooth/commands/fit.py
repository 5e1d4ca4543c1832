"""`lit-dreambooth fit`."""

from lit_dreambooth import signals


def main(argv: list[str]) -> None:
    signals.install()  # Before the slow imports, so that an early signal ends the run as a late one does.

    import torch.distributed as dist

    from lit_dreambooth import cli
    from lit_dreambooth.parallel import children

    try:
        cli.fit(argv)
        if dist.is_initialized():
            dist.destroy_process_group()
    finally:
        children.end(grace=10)
