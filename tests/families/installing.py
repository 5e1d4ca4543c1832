"""Packages that declare families, as pip would leave them."""

import site
from functools import partial

OVIS = "tests.families.ovis:Ovis"


def install(folder, package="ovis-family", **entry_points):
    """Gives what a process calls to have the package installed."""
    record = folder / f"{package.replace('-', '_')}-1.0.dist-info"
    record.mkdir(parents=True)
    (record / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {package}\nVersion: 1.0\n")
    lines = [f"{name} = {target}" for name, target in entry_points.items()]
    (record / "entry_points.txt").write_text("\n".join(["[lit_dreambooth.families]", *lines]))
    return partial(site.addsitedir, str(folder))
