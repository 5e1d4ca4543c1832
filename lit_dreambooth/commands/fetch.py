"""`lit-dreambooth fetch`: downloads every model that a config needs, for nodes with no internet."""

from lit_dreambooth import cli


def main(argv: list[str]) -> None:
    names = cli.DreamBoothCLI(argv, "fetch").job_elsewhere().fetch()
    print(f"Ready without a network: {', '.join(names)}")
