"""The wheels that travel with the checkout to a GPU machine that has no network."""

import shutil
import subprocess
import sys
from importlib import metadata
from pathlib import Path

from gpu_check import ROOT

FOLDER = ROOT / ".wheels"
LIMIT_BYTES = 64 * 2**20
"""The most that the checkout and the wheels may take together."""
PYTHON = "3.12"
PLATFORMS = ("manylinux_2_28", "manylinux_2_27", "manylinux_2_24", "manylinux_2_17", "manylinux2014")
ASSUMED = [
    "accelerate",
    "fsspec",
    "huggingface-hub",
    "jinja2",
    "lightning",
    "numpy",
    "packaging",
    "pillow",
    "psutil",
    "pyyaml",
    "requests",
    "safetensors",
    "sentencepiece",
    "torch",
    "torchmetrics",
    "tqdm",
    "transformers",
    "xxhash",
]
"""The package's dependencies that the machine must have."""
UNUSED = ("gguf", "scipy", "wandb")
"""The package's dependencies that no part imports."""
CARRIED = (
    "diffusers==0.43.0",
    "importlib-metadata==8.7.0",
    "jsonargparse==4.55.0",
    "docstring-parser==0.18.0",
    "typeshed-client==2.15.0",
    "pillow-heif==1.1.1",
    "webencodings==0.6.1",
    "peft==0.22.0",
    "braceexpand==0.1.7",
    "prodigyopt==1.1.2",
    "webdataset==1.0.2",
    "bitsandbytes==0.50.2",
)
"""The other dependencies, and what those need in turn, since no wheel brings its own. Each is pinned to a release that
asks little of the machine. bitsandbytes is large and optional, and stays behind if there is no room for it."""


def _checkout_bytes() -> int:
    listing = ["git", "ls-files", "-z", "--cached", "--others", "--exclude-standard"]
    names = subprocess.run(listing, cwd=ROOT, check=True, capture_output=True, text=True).stdout.split("\0")
    return sum((ROOT / name).stat().st_size for name in names if (ROOT / name).is_file())


def _packed_bytes() -> int:
    return _checkout_bytes() + sum(wheel.stat().st_size for wheel in FOLDER.glob("*.whl"))


def pack() -> None:
    for wheel in FOLDER.glob("*.whl"):  # Two versions of one package would stop the installation.
        wheel.unlink()
    target = [f"--python-version={PYTHON}", *(f"--platform={name}_x86_64" for name in PLATFORMS)]
    download = [sys.executable, "-m", "pip", "download", "--quiet", "--no-deps", "--only-binary=:all:", *target]
    if subprocess.run([*download, f"--dest={FOLDER}", *CARRIED]).returncode:
        sys.exit("check-gpu: pip could not download the wheels. Pack on a machine that has a network.")
    if _packed_bytes() > LIMIT_BYTES:
        next(FOLDER.glob("bitsandbytes-*.whl")).unlink()
        print("There is no room for bitsandbytes, so the parts that need it will be skipped.")
    size = f"The checkout and {FOLDER.name}/ take {_packed_bytes() / 2**20:.1f} of {LIMIT_BYTES // 2**20} MiB."
    if _packed_bytes() > LIMIT_BYTES:
        sys.exit(f"{size} Remove or ignore the checkout's large untracked files.")
    print(size)


def _is_installed(wheel: Path) -> bool:
    return any(metadata.distributions(name=wheel.name.partition("-")[0]))


def install(site: Path) -> None:
    """Puts the packed wheels that this Python lacks into `site`, and leaves its environment as it is."""
    shutil.rmtree(site, ignore_errors=True)
    wheels = [str(wheel) for wheel in sorted(FOLDER.glob("*.whl")) if not _is_installed(wheel)]
    if wheels:
        options = ["--quiet", "--no-index", "--no-deps", "--no-compile", "--no-cache-dir", f"--target={site}"]
        if subprocess.run([sys.executable, "-m", "pip", "install", *options, *wheels]).returncode:
            sys.exit(f"check-gpu: pip could not install {FOLDER.name}/. Its wheels are for Python {PYTHON} on x86-64.")
