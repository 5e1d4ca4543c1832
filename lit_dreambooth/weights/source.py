"""A base model's files, in a diffusers folder or on the hub."""

import hashlib
import json
import pickle
import posixpath
import re
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from types import MappingProxyType
from typing import Any

import torch

from lit_dreambooth import storage
from lit_dreambooth.errors import UserError
from lit_dreambooth.storage import shipped, tensorfile
from lit_dreambooth.storage.tensorfile import Lazy
from lit_dreambooth.weights import scaled
from lit_dreambooth.weights.doubts import Doubt
from lit_dreambooth.weights.hub import Repository, Unreachable

TOKENIZER_FILES = (
    "tokenizer_config.json",
    "tokenizer.json",
    "vocab.json",
    "merges.txt",
    "special_tokens_map.json",
    "added_tokens.json",
    "spiece.model",
    "chat_template.jinja",
)
PROCESSOR_FILES = (
    "chat_template.json",
    "processor_config.json",
    "preprocessor_config.json",
    "video_preprocessor_config.json",
)
"""A tokenizer that is part of a processor has these beside its own."""
INDEX = "model_index.json"
MODULAR_INDEX = "modular_model_index.json"
WEIGHT_FILES = (
    "diffusion_pytorch_model.safetensors",
    "model.safetensors",
    "diffusion_pytorch_model.safetensors.index.json",
    "model.safetensors.index.json",
    "diffusion_pytorch_model.fp16.safetensors",
    "model.fp16.safetensors",
    "diffusion_pytorch_model.bin",
    "pytorch_model.bin",
    # The order decides which copy a pipeline is trained from, so new names go to the end.
    *(
        f"{stem}.{ending}"
        for ending in (
            "safetensors.index.fp16.json",
            "safetensors.fp16.index.json",
            "fp16.safetensors.index.json",
            "bf16.safetensors",
            "safetensors.index.bf16.json",
        )
        for stem in ("diffusion_pytorch_model", "model")
    ),
    *(
        f"{stem}.{ending}"
        for ending in ("bin.index.json", "fp16.bin")
        for stem in ("diffusion_pytorch_model", "pytorch_model")
    ),
)
VOCABULARIES = ({"tokenizer.json"}, {"vocab.json", "merges.txt"}, {"spiece.model"})
"""A tokenizer needs all files of one of these. Without them, transformers makes one that knows no word."""
HUB_NAME = re.compile(r"[\w][\w.-]*/[\w][\w.-]*")
KINDS = "a hub name (owner/name), a diffusers folder or one .safetensors file"
SMALL_FILE_BYTES = 20_000_000


class Lacking(UserError):
    """A model's folder or repository does not have a file that is needed."""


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
        return tensorfile.read_file(path)
    except tensorfile.UnknownType as error:
        raise UserError(f"Cannot read {path}: {error}. {scaled.USE_ANOTHER}") from error
    except (ValueError, RuntimeError, EOFError, pickle.UnpicklingError) as error:
        raise UserError(f"Cannot read {path}: {error}. Download or copy it again.") from error


def is_modular(index: Mapping[str, Any]) -> bool:
    return "_blocks_class_name" in index


def config_name(component: str) -> str:
    return posixpath.join(component, "scheduler_config.json" if component == "scheduler" else "config.json")


class ModelSource:
    """Files are fetched one by one, so that checks need no weights and unused components are never downloaded.

    A component is a subfolder. The component "" is the folder itself, for one that holds a single model.
    """

    doubts: tuple[Doubt, ...] = ()
    edit_config: str | None = None
    """A single file that has an edit model's tensors is that model with this `model.base_config`."""
    _places: Mapping[str, Mapping[str, Any]] = MappingProxyType({})
    """A modular pipeline's index says where each component lies, which may be another's folder or repository."""

    def __init__(self, name: str, key: str = "model.base") -> None:
        self.name = name
        self.key = key
        path = Path(shipped.resolve(name))
        self.folder = path if path.is_dir() else None
        self._hub = Repository(name, key)
        if self.folder is None and (path.exists() or not HUB_NAME.fullmatch(name)):
            problem = "is no pipeline" if path.exists() else "does not exist"
            raise UserError(f"{key}: {name} {problem}. Give {KINDS}.")

    def find(self, relative: str) -> Path | None:
        component, _, name = relative.partition("/")
        if component not in self._places:
            return self._find(relative)
        place = self._places[component]
        subfolder = place.get("subfolder") or ""
        if not re.fullmatch(r"(\w[\w.-]*(/|$))*", subfolder):
            raise UserError(f"{self.key}: {MODULAR_INDEX} puts {component} outside {self.name}. Correct its subfolder.")
        return self._holder_of(component)._find(posixpath.join(subfolder, name))

    def _holder_of(self, component: str) -> "ModelSource":
        place = self._places[component]
        named = place.get("pretrained_model_name_or_path") or ""
        marks = (posixpath.join(place.get("subfolder") or "", name) for name in ("config.json", TOKENIZER_FILES[0]))
        if (
            named == self.name
            or not HUB_NAME.fullmatch(named)
            or component == "scheduler"
            or any(map(self._find, marks))
        ):
            return self
        return ModelSource(named, self.key)

    def _find(self, relative: str) -> Path | None:
        if self.folder is None:
            return self._hub.find(relative)
        path = self.folder / relative
        return path if path.is_file() else None

    def lacks(self, what: str, fix: str = "Download or copy it again.") -> UserError:
        """The error for a file that is needed and was not found."""
        if self._hub.is_cache_alone:
            return Unreachable(
                f"{self.key}: the cached copy of {self.name} lacks {what}, and the hub does not answer. "
                "Run `lit-dreambooth fetch` with the same config where there is internet."
            )
        return Lacking(f"{self.key}: {self.name} lacks {what}. {fix}")

    def need(self, relative: str) -> Path:
        path = self.find(relative)
        if path is None:
            raise self.lacks(relative, f"Give {KINDS}." if self.key == "model.base" else "Check the name.")
        return path

    def _json(self, relative: str) -> dict[str, Any]:
        path = self.need(relative)
        try:
            return dict(json.loads(path.read_bytes()))
        except (ValueError, TypeError) as error:
            raise UserError(f"{self.key}: {path} is damaged ({error}). Download or copy it again.") from error

    @cached_property
    def index(self) -> dict[str, Any]:
        if self._find(INDEX) or not self._find(MODULAR_INDEX):
            return self._json(INDEX)
        index = self._json(MODULAR_INDEX)
        entries = {name: value for name, value in index.items() if isinstance(value, list) and len(value) == 3}
        self._places = {name: place or {} for name, (_, _, place) in entries.items()}
        return index | {
            name: [*(place.get("type_hint") or entries[name][:2]), place] for name, place in self._places.items()
        }

    @property
    def is_pipeline(self) -> bool:
        return bool(self.find(INDEX) or self.find(MODULAR_INDEX))

    @property
    def prediction_is_guessed(self) -> bool:
        return False

    def is_processor(self, component: str) -> bool:
        """Says whether a tokenizer's folder holds a processor, which also reads images."""
        return self.has(component) and str(self.index[component][1]).endswith("Processor")

    def has(self, component: str) -> bool:
        return bool((self.index.get(component) or [None])[0])

    def config(self, component: str) -> dict[str, Any]:
        if component == "scheduler" and is_modular(self.index) and not self.has(component):
            return {}  # The pipeline's blocks make one, and the family knows which.
        return self._json(config_name(component))

    def tokenizer_files(self, component: str) -> list[Path]:
        is_in_processor = "index" in vars(self) and self.is_processor(component)  # A lone tokenizer has no index.
        known = TOKENIZER_FILES + PROCESSOR_FILES if is_in_processor else TOKENIZER_FILES
        files = [path for name in known if (path := self.find(posixpath.join(component, name)))]
        names = {path.name for path in files}
        if not any(vocabulary <= names for vocabulary in VOCABULARIES):
            wanted = "tokenizer.json, vocab.json with merges.txt, or spiece.model"
            raise self.lacks(f"the vocabulary of {component or 'its tokenizer'} ({wanted})")
        return files

    def weight_files(self, component: str) -> list[Path]:
        for name in WEIGHT_FILES:
            relative = posixpath.join(component, name)
            path = self.find(relative)
            if path is None:
                continue
            if not name.endswith(".json"):
                return [path]
            # A download of one variant may hold the other variants' indexes too, without their shards.
            shards = sorted(set(self._json(relative).get("weight_map", {}).values()))
            files = [path for shard in shards if (path := self.find(posixpath.join(component, shard)))]
            if files and len(files) == len(shards):
                return files
            if files:
                raise self.lacks(f"{len(shards) - len(files)} of the {len(shards)} files that {relative} lists")
        raise self.lacks(f"the weights of {component}/" if component else "a model's weights")

    def is_local(self, component: str) -> bool:
        """Whether the component's weights can be looked at with no download."""
        return self.folder is not None

    def is_replaced(self, component: str) -> bool:
        """Says whether the component's weights come from elsewhere than the pipeline that names its class."""
        return False

    def origin(self, component: str) -> str:
        """The key and the place that the component comes from, to begin a message with."""
        return f"{self.key}: {self.name}"

    def weights(self, component: str) -> dict[str, Lazy]:
        files = [read_weights(path) for path in self.weight_files(component)]
        stored = {name: lazy for tensors, _ in files for name, lazy in tensors.items()}
        metadata = {key: value for _, header in files for key, value in header.items()}
        return scaled.widened(stored, metadata, self.origin(component))

    def digest(self, *components: str) -> str:
        """Identifies the components by their content, wherever they lie."""
        parts: list[object] = []
        for component in components:
            if "tokenizer" in component or component.startswith("processor"):
                parts += map(file_digest, self.tokenizer_files(component))
                continue
            parts.append({key: value for key, value in self.config(component).items() if not key.startswith("_")})
            if component != "scheduler":
                parts += self._weight_digests(component)
        return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()

    def _weight_digests(self, component: str) -> list[str]:
        return [file_digest(path) for path in self.weight_files(component)]
