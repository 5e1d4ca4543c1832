"""The checkpoint format, which docs/architecture.md describes. One reader serves every strategy and world size."""

import json
import logging
import re
import zlib
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from lit_dreambooth.errors import UserError
from lit_dreambooth.run import CHECKPOINTS, Run
from lit_dreambooth.run.folder import BLOCK_BYTES
from lit_dreambooth.run.names import MANIFEST, STEP
from lit_dreambooth.storage import tensorfile
from lit_dreambooth.storage.tensorfile import Lazy

log = logging.getLogger(__name__)

VERSION = 1


def folder_of(step: int) -> str:
    return f"{CHECKPOINTS}/step-{step:08d}"


def file_name(section: str, replica: int = 0) -> str:
    """Under a lossy `sync` the ranks differ, and each replica has files of its own."""
    return f"{section}.replica{replica}.safetensors" if replica else f"{section}.safetensors"


def _digest(manifest: dict[str, Any]) -> int:
    return zlib.crc32(json.dumps({**manifest, "crc32": None}, sort_keys=True).encode())


def commit(run: Run, step: int, files: dict[str, dict[str, int]], facts: dict[str, Any]) -> None:
    """Writes the manifest, which makes the files that are already there a checkpoint."""
    # The checksum is of the manifest as a reader will see it, with JSON's types.
    manifest = json.loads(json.dumps({"version": VERSION, "step": step, "files": files, **facts}))
    run.write(f"{folder_of(step)}/{MANIFEST}", json.dumps({**manifest, "crc32": _digest(manifest)}, indent=1).encode())


def _mean(copies: list[Lazy]) -> torch.Tensor:
    if len(copies) == 1 or not copies[0].dtype.is_floating_point:
        return copies[0].load()
    # Averaging the differences gives back exactly the same values where all replicas agree.
    first = copies[0].load()
    return first + sum(copy.load() - first for copy in copies[1:]) / len(copies)


@dataclass(frozen=True)
class Checkpoint:
    run: Run
    manifest: dict[str, Any]

    @classmethod
    def open(cls, run: Run, step: int) -> "Checkpoint":
        """Raises ValueError for a manifest that is missing or damaged."""
        try:
            manifest = json.loads(run.read(f"{folder_of(step)}/{MANIFEST}") or b"")
            version = manifest["version"]
            if version > VERSION:
                raise UserError(
                    f"{run.name}/{folder_of(step)} has format version {version}, and this release reads up to "
                    f"{VERSION}. Upgrade lit-dreambooth."
                )
            intact = manifest["crc32"] == _digest(manifest)
        except (ValueError, KeyError, TypeError):
            intact = False
        if not intact:
            raise ValueError(f"{MANIFEST} is damaged")
        return cls(run, manifest)

    @property
    def step(self) -> int:
        return int(self.manifest["step"])

    def verify(self, section: str = "") -> None:
        for name, expected in self.manifest["files"].items():
            if not name.startswith(section):
                continue
            try:
                with self.run.local(f"{folder_of(self.step)}/{name}").open("rb") as file:
                    checksum = 0
                    while block := file.read(BLOCK_BYTES):
                        checksum = zlib.crc32(block, checksum)
                    found = {"size": file.tell(), "crc32": checksum}
            except FileNotFoundError:
                raise ValueError(f"{name} is missing") from None
            if found != expected:
                raise ValueError(f"{name} is {'cut off' if found['size'] < expected['size'] else 'damaged'}")

    def section(self, section: str, replica: int | None = None) -> dict[str, Lazy]:
        """Returns one replica's tensors, or the mean over all replicas. A section that was not saved is empty.

        The tensors stay readable when their files are removed.
        """
        names = [name for name in self.manifest["files"] if name.startswith(f"{section}.")]
        if replica is not None:
            # A replica with no file of its own takes the first replica's.
            preferred = (file_name(section, replica), file_name(section))
            names = [name for name in preferred if name in names][:1]
        if not names:
            return {}
        paths = [self.run.local(f"{folder_of(self.step)}/{name}") for name in sorted(names)]
        replicas = [tensorfile.read_file(path)[0] for path in paths]
        tensors = {}
        for name, lazy in replicas[0].items():
            copies = [one[name] for one in replicas if name in one]
            tensors[name] = Lazy(lazy.shape, lazy.dtype, partial(_mean, copies))
        return tensors


def folders(run: Run) -> list[int]:
    """Gives the steps that have a folder, be it whole or not."""
    return sorted(int(name.removeprefix("step-")) for name in run.names(CHECKPOINTS) if re.fullmatch(STEP, name))


def steps(run: Run) -> list[int]:
    """Gives the steps of the checkpoints whose writing was finished, oldest first."""
    return [step for step in folders(run) if run.exists(f"{folder_of(step)}/{MANIFEST}")]


def readable(run: Run) -> Iterator[Checkpoint]:
    """Yields the checkpoints whose manifests are whole, newest first. Their other files are not checked."""
    for step in reversed(steps(run)):
        try:
            saved = Checkpoint.open(run, step)
        except ValueError:
            continue
        yield saved


def newest(run: Run) -> Checkpoint | None:
    """Returns the newest checkpoint that is whole."""
    committed = steps(run)
    for step in reversed(committed):
        try:
            checkpoint = Checkpoint.open(run, step)
            checkpoint.verify()
            return checkpoint
        except ValueError as error:
            run.forget_downloads()
            if step == committed[0]:
                raise UserError(
                    f"No checkpoint in {run.name} is whole (at step {step}, {error}). Restore one from a copy, or "
                    "start again with a new --output_dir."
                ) from None
            log.warning(f"The checkpoint of step {step} is damaged ({error}). Falling back to the one before.")
    return None


def remove(run: Run, step: int) -> None:
    """Removes the checkpoint's own files, and its folder if nothing else is in it."""
    folder = folder_of(step)
    # The manifest goes first, so that no half-removed folder counts as a checkpoint.
    for name in sorted(run.checkpoint_files(folder), key=lambda name: not name.endswith(MANIFEST)):
        run.remove(name)
    run.remove_unfinished(folder)
    run.remove_if_empty(folder)


def prune(run: Run, latest: int, keep: int, protected: Collection[int]) -> None:
    """Keeps the newest whole checkpoints. What lies beyond `latest` is damaged, or the run would have used it."""
    kept = [step for step in steps(run) if step <= latest][-keep:]
    for step in folders(run):
        if step not in kept and step not in protected:
            remove(run, step)
