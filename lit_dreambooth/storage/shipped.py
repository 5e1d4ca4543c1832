"""Files that come with the package: the configs, and the demo's base model and pictures."""

from pathlib import Path

PACKAGE = Path(__file__).parents[1]
DEMO_PREFIX = "demo:"


def resolve(location: str) -> str:
    """Turns `demo:NAME` into the path of that shipped folder, and expands `~` in any other location."""
    if location.startswith(DEMO_PREFIX):
        return str(PACKAGE / "demo" / location.removeprefix(DEMO_PREFIX))
    return str(Path(location).expanduser()) if location.startswith("~") else location


def configs_folder() -> Path:
    """A wheel holds the configs inside the package, and a checkout beside it."""
    inside = PACKAGE / "configs"
    return inside if inside.is_dir() else PACKAGE.parent / "configs"
