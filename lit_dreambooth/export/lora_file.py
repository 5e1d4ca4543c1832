"""Any program's LoRA file, resized, scaled or added to others under its own names, with no base at hand."""

import json
import math
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import NamedTuple, Self

import torch
from torch import Tensor
from torch.nn.functional import pad

from lit_dreambooth.errors import UserError
from lit_dreambooth.storage.tensorfile import Lazy
from lit_dreambooth.weights.loras.foreign_names import ALPHA, split_key
from lit_dreambooth.weights.loras.layers import DOWN, MAGNITUDE, UP
from lit_dreambooth.weights.source import read_weights

PEFT_SETTINGS = "lora_adapter_metadata"
"""diffusers keeps a file's ranks and alphas under this key of its metadata."""
HASHES = ("sshs_model_hash", "sshs_legacy_hash", "modelspec.hash_sha256")
_TEXT_ENCODER = re.compile(r"(lora_te|text_encoder)")


class Pair(NamedTuple):
    """A layer's change is `up` times `down`. A convolution's keep their kernel axes."""

    keys: Mapping[str, str]
    """These are the file's keys, by part."""
    up: Tensor
    down: Tensor

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.up), self.down[0].numel()

    def with_matrices(self, up: Tensor, down: Tensor) -> Self:
        """Takes them without kernel axes."""
        return self._replace(up=up.reshape(*up.shape, *self.up.shape[2:]), down=down.reshape(-1, *self.down.shape[1:]))


class Error(NamedTuple):
    """What a resizing has lost, as a share of the change's norm."""

    whole: float
    worst_layer: float


@dataclass(frozen=True)
class LoraFile:
    name: str
    """Messages call it so."""
    tensors: Mapping[str, Lazy]
    metadata: Mapping[str, str]

    @classmethod
    def read(cls, path: Path, name: str) -> Self:
        tensors, metadata = read_weights(path)
        return cls(name, tensors, {key: value for key, value in metadata.items() if key not in HASHES})

    @cached_property
    def _keys(self) -> dict[str, dict[str, str]]:
        """These are by stem and part. A file with any other tensor is refused."""
        found: dict[str, dict[str, str]] = defaultdict(dict)
        for key in self.tensors:
            stem, part = split_key(key) or ("", "")
            if not part or part == MAGNITUDE or part in found[stem]:
                kind = "a DoRA" if part == MAGNITUDE else "a LoKr" if "lokr_" in key else "no plain LoRA"
                raise UserError(
                    f"{self.name} is {kind} (it has {key}), which cannot be resized, scaled or added. Export it "
                    "without that, or merge it into its base with --format single-file."
                )
            found[stem][part] = key
        if not found:
            raise UserError(f"{self.name} holds no tensors. Download or copy it again.")
        return dict(found)

    @cached_property
    def _peft_settings(self) -> dict[str, object]:
        try:
            return dict(json.loads(self.metadata.get(PEFT_SETTINGS, "{}")))
        except (ValueError, TypeError) as error:
            raise UserError(f"{self.name} has a damaged peft config ({error}). Download or copy it again.") from None

    def _strength(self, keys: Mapping[str, str], rank: int) -> float:
        """This is alpha / rank, as the file's own loader would apply it."""
        from peft.utils.other import get_pattern_key

        if ALPHA in keys:
            return float(self.tensors[keys[ALPHA]].load()) / rank
        component, _, path = keys[DOWN].partition(".lora_A")[0].partition(".")
        own: dict = {key.removeprefix(f"{component}."): value for key, value in self._peft_settings.items()}
        patterns = own.get("alpha_pattern") or {}
        alpha = patterns.get(get_pattern_key(list(patterns), path), own.get("lora_alpha", rank))
        return float(alpha) / (math.sqrt(rank) if own.get("use_rslora") else rank)

    def _pair(self, keys: Mapping[str, str]) -> Pair:
        if DOWN not in keys or UP not in keys:
            raise UserError(
                f"{self.name} has {min(keys.values())}, but not both of that layer's matrices. Save it again."
            )
        up, down = (self.tensors[keys[part]].load().float() for part in (UP, DOWN))
        if min(up.ndim, down.ndim) < 2 or up[0].numel() != len(down):
            raise UserError(f"{self.name}: {keys[DOWN]} and its up matrix do not fit each other. Save it again.")
        up = up * self._strength(keys, len(down))
        if not (up.isfinite().all() and down.isfinite().all()):
            raise UserError(f"{self.name} has NaN or infinity at {keys[DOWN]}. Use an earlier save of it.")
        return Pair(keys, up, down)

    def pairs(self) -> dict[str, Pair]:
        return {stem: self._pair(keys) for stem, keys in self._keys.items()}

    @property
    def rank(self) -> int:
        return max(self.tensors[keys[DOWN]].shape[0] for keys in self._keys.values() if DOWN in keys)

    @property
    def naming(self) -> set[str]:
        """Two files name the denoiser's layers alike if their stems have a beginning in common."""
        return {re.split(r"_\d", stem)[0] for stem in self._keys if not _TEXT_ENCODER.match(stem)}

    def with_pairs(self, pairs: Mapping[str, Pair]) -> Self:
        """All layers get one rank, and that as their alpha. diffusers would misread the strength of unequal ones."""
        rank = max(len(pair.down) for pair in pairs.values())
        tensors: dict[str, Lazy] = {}
        for pair in pairs.values():
            lacking = rank - len(pair.down)
            keys, up, down = pair.with_matrices(
                pad(pair.up.flatten(1), (0, lacking)), pad(pair.down.flatten(1), (0, 0, 0, lacking))
            )
            tensors |= {keys[UP]: Lazy.of(up), keys[DOWN]: Lazy.of(down)}
            if ALPHA in keys:
                tensors[keys[ALPHA]] = Lazy.of(torch.tensor(float(rank)))
        metadata = {key: value for key, value in self.metadata.items() if key not in (PEFT_SETTINGS, "ss_network_args")}
        sizes = {"ss_network_dim": str(rank), "ss_network_alpha": str(float(rank))}
        metadata |= {key: value for key, value in sizes.items() if key in metadata}
        return replace(self, tensors=tensors, metadata=metadata)

    def scaled(self, strength: float) -> Self:
        if strength == 1:
            return self
        ups = {keys[UP] for keys in self._keys.values() if UP in keys}
        changed = {key: Lazy.of(self.tensors[key].load().float() * strength) for key in ups}
        return replace(self, tensors={**self.tensors, **changed})

    def resized(self, rank: int) -> tuple[Self, Error]:
        """Gives the nearest LoRA of that lower rank, by each layer's singular values."""
        pairs = {}
        squares = []
        for stem, pair in self.pairs().items():
            left, up = torch.linalg.qr(pair.up.flatten(1).double())
            right, down = torch.linalg.qr(pair.down.flatten(1).double().T)
            outputs, values, inputs = torch.linalg.svd(up @ down.T, full_matrices=False)
            roots = values[:rank].sqrt()
            matrices = (left @ outputs[:, :rank] * roots, roots[:, None] * inputs[:rank] @ right.T)
            pairs[stem] = pair.with_matrices(*(matrix.float() for matrix in matrices))
            squares.append([float(some.square().sum()) for some in (values[rank:], values)])
        lost, whole = torch.tensor(squares, dtype=torch.float64).T
        shares = (lost.sum() / whole.sum(), (lost / whole).nan_to_num().max())
        return self.with_pairs(pairs), Error(*(float(share.nan_to_num().sqrt()) for share in shares))


def added(files: Sequence[LoraFile]) -> LoraFile:
    """The sum is exact, and a layer's rank is the sum of its ranks. The files must name their layers alike."""
    pairs: dict[str, Pair] = {}
    for file in files:
        if file.naming and files[0].naming and file.naming.isdisjoint(files[0].naming):
            raise UserError(
                f"{files[0].name} and {file.name} name their layers in other ways. If they are for one model, give "
                "that as --base, which tells the names apart."
            )
        for stem, pair in file.pairs().items():
            earlier = pairs.setdefault(stem, pair)
            if earlier.shape != pair.shape:
                raise UserError(
                    f"{file.name} is for another model than the LoRAs before it: {pair.keys[DOWN]} has another size. "
                    "Add only LoRAs of one base."
                )
            if earlier is not pair:
                up = torch.cat([earlier.up.flatten(1), pair.up.flatten(1)], dim=1)
                pairs[stem] = earlier.with_matrices(up, torch.cat([earlier.down.flatten(1), pair.down.flatten(1)]))
    first, *others = (file.metadata for file in files)
    metadata = {key: value for key, value in first.items() if all(one.get(key) == value for one in others)}
    triggers = (words for file in files for words in file.metadata.get("modelspec.trigger_phrase", "").split("; "))
    if phrase := "; ".join(dict.fromkeys(filter(None, triggers))):
        metadata["modelspec.trigger_phrase"] = phrase
    return LoraFile("the sum", {}, metadata).with_pairs(pairs)
