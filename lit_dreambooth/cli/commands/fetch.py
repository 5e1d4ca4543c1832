"""`lit-dreambooth fetch`: downloads every model that a config needs, for nodes with no internet."""

from lit_dreambooth.cli.lightning_cli import DreamBoothCLI
from lit_dreambooth.job import places


def main(argv: list[str]) -> None:
    names = places.fetch(DreamBoothCLI(argv, "fetch").build_elsewhere())
    print(f"Ready without a network: {', '.join(names)}")
