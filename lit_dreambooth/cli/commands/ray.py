"""`lit-dreambooth ray`: `fit` on a Ray cluster."""

from lit_dreambooth.cli import lightning_cli, portable
from lit_dreambooth.cli.commands import parsers
from lit_dreambooth.clusters import hardware, ray
from lit_dreambooth.system import console


def _fit(argv: list[str]) -> None:
    console.start()
    lightning_cli.fit(argv)


def main(argv: list[str]) -> None:
    own, rest = parsers.ray().parse_known_args(argv)
    parsed = lightning_cli.DreamBoothCLI(rest, "ray")
    asked = parsed.config.trainer
    flags = portable.as_flags(parsed.changed(absolute=True))
    workers = hardware.count(asked.devices) * asked.num_nodes
    ray.run(_fit, flags, workers, on_gpus=asked.accelerator != "cpu", address=own.address, restarts=own.restarts)
