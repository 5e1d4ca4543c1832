"""A folder in which we replace and remove only what we wrote."""

import io
import itertools
import json
import logging
import posixpath
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import IO

from lit_dreambooth import storage
from lit_dreambooth.errors import UserError
from lit_dreambooth.run import migrations, names, recognition
from lit_dreambooth.run.folder import Folder, checksum_of
from lit_dreambooth.run.lease import LOCK, FileLock, Lease
from lit_dreambooth.run.record import RECORD, UNKNOWN, RunRecord

log = logging.getLogger(__name__)


class Run(Folder):
    """A file is entered in the record before it gets its name, so that a kill leaves none of ours unknown.

    That holds for all that is written under the lock or through `replace_folder`. Checkpoints are not entered: their
    manifests list them, also when they come back from a backup. Only where a run has no record are its files known by
    their content, until `adopt` enters them.
    """

    def __init__(self, location: str, key: str = "output_dir") -> None:
        super().__init__(location, key)
        self._lock: FileLock | Lease | None = None
        self._staged: dict[str, dict[str, str]] = {}
        """For each folder that is being filled, this holds the checksums of its files."""

    # ---- The lock ----

    def lock(self) -> None:
        """Keeps other jobs out while this process lives, and clears what a killed one left half written."""
        self.refuse(self.foreign(map(re.escape, (LOCK, RECORD))))
        was_run = self.is_run  # The lock that we are about to replace may be the only sign of that.
        self._lock = Lease(self) if self.is_remote else FileLock(Path(self.root), self.name)
        # Another job may have changed the folder before we held it, so the cached properties are dropped.
        for outdated in ("record", "is_run", "config_name"):
            vars(self).pop(outdated, None)
        self.is_run = was_run or self.is_run
        for folder in ("", names.SAMPLES, f"{names.SAMPLES}/full", names.LORAS):
            self.remove_unfinished(folder)

    def check_lock(self) -> None:
        if self._lock:
            self._lock.check()

    def unlock(self) -> None:
        if self._lock:
            self._lock.release()
        self._lock = None

    # ---- What is ours ----

    @cached_property
    def record(self) -> RunRecord:
        return RunRecord.read(self)

    @cached_property
    def is_run(self) -> bool:
        """A saved config alone makes no run, since users copy one to start from."""
        if self.record.training:
            return True
        signs = self.find([f"{names.CHECKPOINTS}/{names.STEP}/{re.escape(names.MANIFEST)}"])
        if any(recognition.is_saved_config(self, name) for name in (names.CONFIG, names.OTHER_CONFIG)):
            if migrations.FIRST_LOCK.fullmatch(self.head(LOCK, recognition.HEAD_BYTES) or b""):
                return True
            signs += self.find([names.GRIDS, re.escape(names.METRICS), re.escape(names.REPORT)])
        return any(self.head(name, 1) and recognition.looks_like_ours(self, name) for name in signs)

    @cached_property
    def config_name(self) -> str:
        """Returns the name of the saved config. It takes a second name where the first is a file of the user's."""
        if self.exists(names.OTHER_CONFIG) and self.owns(names.OTHER_CONFIG):
            return names.OTHER_CONFIG
        if self.exists(names.CONFIG) and not self.owns(names.CONFIG):
            return names.OTHER_CONFIG
        return names.CONFIG

    def owns(self, name: str) -> bool:
        """Says whether we wrote the file of that name. It may have been changed since."""
        if name in self.record.files:
            return self.is_remote or self.is_file(name)
        if name in (LOCK, RECORD):
            return recognition.looks_like_ours(self, name)
        if names.matches(name, [names.CHECKPOINT_FILES]):
            return self.is_run and name in self.checkpoint_files(posixpath.dirname(name))
        if self.record.training:
            return False
        if name in (names.CONFIG, names.OTHER_CONFIG):
            return self.is_run and recognition.is_saved_config(self, name)
        if names.matches(name, names.SIDE_FILES):
            return self.is_run and recognition.looks_like_ours(self, name)
        if posixpath.basename(name) == names.CARD:
            return recognition.is_unedited_card(self, name)
        return self._is_unlisted_model_file(name)

    def _is_unlisted_model_file(self, name: str) -> bool:
        """A model that no record lists is ours if its card says so, or the report of the run around it."""
        files = "|".join((*names.LORA_FILES, *names.PIPELINE_FILES))
        places = "|".join(names.MODEL_FOLDERS)
        found = re.fullmatch(f"(?:({places})/)?(?:{files})", name)
        if not found:
            return False
        folder = found[1] or ""
        if self.listed_model_files(folder):
            return False
        if folder and not self.is_run:
            return False
        is_vouched_for = (
            folder.startswith(names.LORAS)
            or recognition.has_card(self, folder)
            or (folder == names.MODEL and self.exists(names.REPORT) and self.owns(names.REPORT))
        )
        is_copied = posixpath.dirname(name).endswith("safety_checker")
        return is_vouched_for and (is_copied or recognition.looks_like_ours(self, name))

    def listed_model_files(self, folder: str) -> list[str]:
        return [name for name in self.record.files if names.matches(name, names.any_model_files(folder))]

    def own(self, patterns: Iterable[str]) -> list[str]:
        """Gives our files of those patterns."""
        return [name for name in self.find(patterns) if self.owns(name)]

    def checkpoint_files(self, folder: str) -> list[str]:
        """Gives the files of a checkpoint that are ours, be it whole, half written or damaged."""
        present = [name for name in self.names(folder) if re.fullmatch(names.CHECKPOINT_FILE, name)]
        try:
            manifest = json.loads(self.read(f"{folder}/{names.MANIFEST}") or b"")
            ours = {*manifest["files"], names.MANIFEST} if "crc32" in manifest else set()
        except (ValueError, KeyError, TypeError):
            ours = set()
        ours = ours or {name for name in present if recognition.looks_like_ours(self, f"{folder}/{name}")}
        if ours and self.is_file(f"{folder}/{names.MANIFEST}"):
            ours.add(names.MANIFEST)
        return [f"{folder}/{name}" for name in present if name in ours]

    def is_unchanged(self, name: str) -> bool:
        """Says whether a file of ours is as we wrote it, as far as the record knows. It reads all of the file."""
        checksums = self.record.files.get(name)
        return not checksums or self.checksum(name) in checksums

    def foreign(self, patterns: Iterable[str], changed_too: bool = False) -> list[str]:
        """Gives what is in the way of files of those patterns."""
        found = self.find(patterns)
        return [name for name in found if not self.owns(name) or (changed_too and not self.is_unchanged(name))]

    def objection_to(self, name: str) -> str:
        if name in self.record.files:
            return "was changed after lit-dreambooth wrote it, and would be replaced"
        return "is not lit-dreambooth's, and would be replaced"

    def refuse(self, foreign: list[str]) -> None:
        """Raises an error that names the files, if there are any."""
        if foreign:
            name = foreign[0]
            others = f" That holds for {len(foreign) - 1} more." if len(foreign) > 1 else ""
            raise UserError(
                f"{self.key}: {self.name}/{name} {self.objection_to(name)}.{others} "
                f"Move it away, or choose another {self.key}."
            )

    def read_own(self, name: str) -> bytes | None:
        """Reads a file, and takes one that is not ours as absent."""
        content = self.read(name)
        return content if content is not None and self.owns(name) else None

    # ---- Writing ----

    @contextmanager
    def create(self, relative: str) -> Iterator[IO[bytes]]:
        staging = next((folder for folder in self._staged if relative.startswith(f"{folder}/")), None)
        is_exempt = relative in (LOCK, RECORD) or storage.is_temporary(relative)
        if self._lock and not staging and not is_exempt:
            self._claim(relative)
        with super().create(relative) as file:
            yield file
            if staging:
                file.flush()
                with open(file.name, "rb") as written:
                    self._staged[staging][relative.removeprefix(f"{staging}/")] = checksum_of(written)

    def _claim(self, name: str) -> None:
        if name in self.record.files:
            return
        if self.exists(name) and not self.owns(name):
            self.refuse([name])
        if not name.startswith(f"{names.CHECKPOINTS}/"):
            self.record.files[name] = []
            self.record.write(self)

    def adopt(self) -> None:
        """Enters the files of a run that has no record. Call under the lock."""
        if self.record.training or not self.is_run:
            return
        fixed = [re.escape(self.config_name)]
        for folder in names.MODEL_FOLDERS:
            fixed += [*names.any_model_files(folder), f"{folder}/{re.escape(names.CARD)}"]
        files = {name: [self.checksum(name)] for name in self.own(fixed)}
        if self.config_name in files and re.search(rb"(^|\s)#", self.read(self.config_name) or b""):
            self.keep_copy(self.config_name)  # We write no comments.
        self.record.files.update(files)
        self.record.files.update({name: [] for name in self.own(names.SIDE_FILES)})
        self.record.training = UNKNOWN
        self.record.write(self)

    def discard(self, own: list[str]) -> None:
        """Removes files of ours, and takes them off the record."""
        for name in own:
            self.remove(name)
        if self.record.files.keys() & set(own):
            self.record.files = {name: sums for name, sums in self.record.files.items() if name not in own}
            self.record.write(self)

    def keep_copy(self, name: str) -> None:
        """Saves what somebody else put into a file of ours, before we write that file again."""
        content = self.read(name) or b""
        for number in itertools.count(1):
            copy = f"{name}.orig" if number == 1 else f"{name}.orig{number}"
            if not self.exists(copy):
                with super().create(copy) as file:
                    file.write(content)
                log.warning(f"{self.name}/{name} is not as it was written. What it holds is kept as {copy}.")
            if self.read(copy) == content:
                return

    def write_config(self, content: bytes, training: str) -> None:
        """Saves the run's config. `training` identifies what it trains on."""
        name = self.config_name
        checksums = [checksum_of(io.BytesIO(content))]
        if self.exists(name):
            if not self.owns(name):
                self.refuse([name])
            if not self.is_unchanged(name) and self.read(name) != content:
                self.keep_copy(name)
            checksums.append(self.checksum(name))
        self.record.files[name] = checksums
        self.record.training = training
        self.record.location = self.location
        self.record.write(self)
        self.is_run = True
        self.write(name, content)

    @contextmanager
    def replace_folder(self, relative: str) -> Iterator[str]:
        """Yields a folder to fill with a model. The old one stays until the new one is whole. Foreign files stay."""
        parent, name = posixpath.split(relative)
        self.remove_unfinished(relative)
        if relative:
            self.remove_unfinished(parent, of=name)
        # A new folder on disk appears at once. One that exists may be a link to another disk.
        appears_at_once = bool(relative) and not self.is_remote and not self.exists(relative)
        staging = names.join(parent if appears_at_once else relative, storage.temporary_name(name or "export"))
        staged: dict[str, str] = {}
        self._staged[staging] = staged
        try:
            yield staging
            self._enter(relative, staged)
            if appears_at_once and not self.exists(relative):
                self.move(staging, relative)
            else:
                for file in staged:
                    self.move(f"{staging}/{file}", names.join(relative, file))
            self._settle(relative, staged)
        finally:
            del self._staged[staging]
            self.remove(staging)

    def _enter(self, folder: str, staged: dict[str, str]) -> None:
        """Enters the new files beside the old ones. A card that is the user's stays, and ours is dropped."""
        card = names.join(folder, names.CARD)
        if names.CARD in staged and self.foreign([names.pattern_of(card)], changed_too=True):
            log.warning(f"{self.name}/{card} is yours, so it stays, and no model card is written.")
            del staged[names.CARD]
        new = {names.join(folder, file): checksum for file, checksum in staged.items()}
        self.refuse(self.foreign(map(names.pattern_of, new), changed_too=True))
        for name, checksum in new.items():
            old = self.record.files.get(name, [])
            if not old and self.exists(name):
                old = [self.checksum(name)]
            self.record.files[name] = [checksum, *old]
        self.record.write(self)

    def _settle(self, folder: str, staged: dict[str, str]) -> None:
        """Removes what only the old model had, since a loader would mix it into the new one."""
        new = {names.join(folder, file): [checksum] for file, checksum in staged.items()}
        is_lora = any(names.matches(file, names.LORA_FILES) for file in staged)
        patterns = names.model_files(folder, is_lora)
        leftovers = [name for name in self.record.files if name not in new and names.matches(name, patterns)]
        for name in leftovers:
            if self.is_file(name) and self.is_unchanged(name):
                self.remove(name)
                self.remove_if_empty(posixpath.dirname(name))
            del self.record.files[name]
        self.record.files |= new
        self.record.write(self)
