"""`lit-dreambooth ray`: `fit` on a Ray cluster."""

from lit_dreambooth.cli import lightning_cli, portable
from lit_dreambooth.cli.arguments import OwnFlags
from lit_dreambooth.clusters import hardware, ray
from lit_dreambooth.commands.flags import TYPES
from lit_dreambooth.process import console


def _fit(argv: list[str]) -> None:
    console.start()
    lightning_cli.fit(argv)


def main(argv: list[str]) -> None:
    parser = OwnFlags("ray", "Train on a Ray cluster, with trainer.devices x trainer.num_nodes workers.")
    parser.add_argument(
        "--address",
        help="Use the Ray cluster at this address (default: RAY_ADDRESS, a running cluster, or a new local one).",
    )
    parser.add_argument(
        "--restarts",
        type=TYPES["ray"]["--restarts"],
        default=0,
        help="Resume a failed run automatically, up to this many times (default: 0).",
    )
    own, rest = parser.parse_known_args(argv)
    parsed = lightning_cli.DreamBoothCLI(rest, "ray")
    asked = parsed.config.trainer
    flags = portable.as_flags(parsed.changed(absolute=True))
    workers = hardware.count(asked.devices) * asked.num_nodes
    ray.run(_fit, flags, workers, on_gpus=asked.accelerator != "cpu", address=own.address, restarts=own.restarts)
