"""`lit-dreambooth ray`: `fit` on a Ray cluster."""

from lit_dreambooth import cli, portable
from lit_dreambooth.arguments import OwnFlags
from lit_dreambooth.clusters import hardware, ray
from lit_dreambooth.commands.flags import TYPES
from lit_dreambooth.process import console


def _fit(argv: list[str]) -> None:
    console.start()
    cli.fit(argv)


def main(argv: list[str]) -> None:
    parser = OwnFlags("ray", "Train on a Ray cluster, with trainer.devices x trainer.num_nodes workers.")
    parser.add_argument("--address", help="the cluster's (default: RAY_ADDRESS, a running one, or a new local one)")
    parser.add_argument(
        "--restarts", type=TYPES["ray"]["--restarts"], default=0, help="how often a failed run goes on by itself"
    )
    own, rest = parser.parse_known_args(argv)
    parsed = cli.DreamBoothCLI(rest, "ray")
    asked, flags = parsed.config.trainer, portable.as_flags(parsed.changed(absolute=True))
    workers = hardware.count(asked.devices) * asked.num_nodes
    ray.run(_fit, flags, workers, asked.accelerator != "cpu", own.address, own.restarts)
