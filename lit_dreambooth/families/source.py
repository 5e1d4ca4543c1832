"""A base model's files, in a diffusers folder or on the hub."""

import hashlib
import json
import re
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch

from lit_dreambooth import shipped, storage, tensorfile
from lit_dreambooth.errors import UserError
from lit_dreambooth.tensorfile import Lazy

TOKENIZER_FILES = (
    "tokenizer_config.json",
    "tokenizer.json",
    "vocab.json",
    "merges.txt",
    "special_tokens_map.json",
    "added_tokens.json",
    "spiece.model",
)
WEIGHT_FILES = (
    "diffusion_pytorch_model.safetensors",
    "model.safetensors",
    "diffusion_pytorch_model.safetensors.index.json",
    "model.safetensors.index.json",
    "diffusion_pytorch_model.fp16.safetensors",
    "model.fp16.safetensors",
    "diffusion_pytorch_model.bin",
    "pytorch_model.bin",
)
HUB_NAME = re.compile(r"[\w][\w.-]*/[\w][\w.-]*")
KINDS = "a hub name (owner/name), a diffusers folder or one .safetensors file"
SMALL_FILE_BYTES = 20_000_000


def file_digest(path: Path) -> str:
    """The SHA-256 of a file. A large file's is remembered for as long as the file is untouched."""
    path = path.resolve()
    if path.parent.name == "blobs" and re.fullmatch("[0-9a-f]{64}", path.name):  # The hub's cache names it so.
        return path.name
    facts = path.stat()
    identity = f"{path}:{facts.st_size}:{facts.st_mtime_ns}:{facts.st_ctime_ns}"
    note = storage.cache_root(None) / "digests" / hashlib.sha256(identity.encode()).hexdigest()
    if note.is_file():
        return note.read_text()
    with path.open("rb") as file:
        digest = hashlib.file_digest(file, "sha256").hexdigest()
    if facts.st_size > SMALL_FILE_BYTES:
        try:
            storage.write_atomic(str(note), digest.encode())
        except (OSError, UserError):
            return digest  # Without a writable cache the file is hashed again next time.
    return digest


def read_weights(path: Path) -> tuple[dict[str, Lazy], dict[str, str]]:
    try:
        if path.suffix == ".bin":
            tensors = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
            return {name: Lazy(tuple(t.shape), t.dtype, t.clone) for name, t in tensors.items()}, {}
        return tensorfile.read(partial(path.open, "rb"))
    except (ValueError, RuntimeError) as error:
        raise UserError(f"Cannot read {path}: {error}. Download or copy it again.") from error


class Source:
    """Files are fetched one by one, so that checks need no weights and unused components are never downloaded."""

    def __init__(self, name: str, key: str = "model.base") -> None:
        self.name, self.key = name, key
        path = Path(shipped.resolve(name))
        self.folder = path if path.is_dir() else None
        self._found: dict[str, Path | None] = {}
        if self.folder is None and (path.exists() or not HUB_NAME.fullmatch(name)):
            problem = "is no pipeline" if path.exists() else "does not exist"
            raise UserError(f"{key}: {name} {problem}. Give {KINDS}.")

    def find(self, relative: str) -> Path | None:
        if self.folder is not None:
            return path if (path := self.folder / relative).is_file() else None
        if relative not in self._found:
            self._found[relative] = self._download(relative)
        return self._found[relative]

    def _download(self, relative: str) -> Path | None:
        from huggingface_hub import errors, hf_hub_download, try_to_load_from_cache

        # What was fetched once is used as it is: a node may have no internet, and a resume needs the same weights.
        if known := try_to_load_from_cache(self.name, relative):
            return Path(known) if isinstance(known, str) else None
        try:
            return Path(hf_hub_download(self.name, relative))
        except errors.GatedRepoError as error:
            raise UserError(
                f"{self.key}: {self.name} is gated. Accept its terms at https://huggingface.co/{self.name}, "
                "then run `hf auth login` or set HF_TOKEN."
            ) from error
        except errors.RemoteEntryNotFoundError:
            return None
        except (errors.LocalEntryNotFoundError, errors.HfHubHTTPError) as error:
            if relative != "model_index.json" and isinstance(error, errors.LocalEntryNotFoundError):
                return None  # Offline, a file that was never fetched looks the same as one that does not exist.
            raise UserError(
                f"{self.key}: {self.name} is no folder here, and the hub did not give it "
                f"({type(error).__name__}). Check the name and the connection; for a private or gated model, "
                "run `hf auth login` or set HF_TOKEN."
            ) from error

    def _json(self, relative: str) -> dict[str, Any]:
        path = self.find(relative)
        if path is None:
            raise UserError(f"{self.key}: {self.name} is no whole pipeline: it has no {relative}. Give {KINDS}.")
        try:
            return dict(json.loads(path.read_bytes()))
        except (ValueError, TypeError) as error:
            raise UserError(f"{self.key}: {path} is damaged ({error}). Download or copy it again.") from error

    @cached_property
    def index(self) -> dict[str, Any]:
        return self._json("model_index.json")

    def config(self, component: str) -> dict[str, Any]:
        return self._json(f"{component}/{'scheduler_' if component == 'scheduler' else ''}config.json")

    def tokenizer_files(self, component: str) -> list[Path]:
        files = [path for name in TOKENIZER_FILES if (path := self.find(f"{component}/{name}"))]
        if not files:
            raise UserError(f"{self.key}: {self.name} has no files in {component}/. Download or copy it again.")
        return files

    def weight_files(self, component: str) -> list[Path]:
        for name in WEIGHT_FILES:
            if not (path := self.find(f"{component}/{name}")):
                continue
            if not name.endswith(".json"):
                return [path]
            parts = sorted(set(self._json(f"{component}/{name}")["weight_map"].values()))
            files = [path for part in parts if (path := self.find(f"{component}/{part}"))]
            if len(files) == len(parts):
                return files
        raise UserError(f"{self.key}: {self.name} lacks the weights of {component}/. Download or copy it again.")

    def check_weights(self, components: tuple[str, ...]) -> None:
        """Finds missing and cut-off files by their headers, where that needs no download."""
        if self.folder is not None:
            for component in components:
                self.weights(component)

    def weights(self, component: str) -> dict[str, Lazy]:
        return {name: lazy for path in self.weight_files(component) for name, lazy in read_weights(path)[0].items()}

    def digest(self, *components: str) -> str:
        """Identifies the components by their content, wherever they lie."""
        parts: list[object] = []
        for component in components:
            if component.startswith("tokenizer"):
                parts += map(file_digest, self.tokenizer_files(component))
                continue
            parts.append({key: value for key, value in self.config(component).items() if not key.startswith("_")})
            if component != "scheduler":
                parts += self._weight_digests(component)
        return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()

    def _weight_digests(self, component: str) -> list[str]:
        return [file_digest(path) for path in self.weight_files(component)]
