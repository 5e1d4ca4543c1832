"""A LoRA that this or another program wrote, as one pair of matrices for each of the base's layers."""

import json
import logging
import math
import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from lit_dreambooth.errors import UserError
from lit_dreambooth.families.contract import Family
from lit_dreambooth.families.original_format import swap_halves
from lit_dreambooth.storage import shipped
from lit_dreambooth.storage.tensorfile import Lazy
from lit_dreambooth.weights.components import stored_name
from lit_dreambooth.weights.doubts import Doubt
from lit_dreambooth.weights.loras import refusals
from lit_dreambooth.weights.loras.foreign_names import ALPHA, Target, split_key, targets_by_stem
from lit_dreambooth.weights.loras.layers import DIFFUSERS_FILE, DORA_NORM, DOWN, MAGNITUDE, UP, Layer
from lit_dreambooth.weights.source import read_weights

log = logging.getLogger(__name__)

FILE_NAMES = (DIFFUSERS_FILE, "adapter_model.safetensors", "pytorch_lora_weights.bin", "adapter_model.bin")
PEFT_CONFIG = "adapter_config.json"
PEFT_WRAPPER = "base_model.model."
# With these, peft takes the LoRA's first value out of the base, so the saved one fits only that changed base.
PEFT_STARTS_THAT_CHANGE_THE_BASE = ("pissa", "olora", "corda", "astra", "loftq", "lora_ga")
PEFT_VARIANTS = (
    "alora_invocation_tokens",
    "arrow_config",
    "kasa_config",
    "layer_replication",
    "use_bdlora",
    "use_qalora",
)


def adaptable_layers(component: str, model: nn.Module) -> list[Layer]:
    return [Layer(component, path) for path, layer in model.named_modules() if isinstance(layer, nn.Linear | nn.Conv2d)]


def _file_in(folder: Path) -> Path | None:
    return next((folder / name for name in FILE_NAMES if (folder / name).is_file()), None)


def find_files(location: str) -> list[Path]:
    """The file itself, the one in a folder or in a run, or one for each component as peft's examples save them."""
    path = Path(shipped.resolve(location))
    if path.is_file():
        return [path]
    file = _file_in(path) or _file_in(path / "model")
    if file:
        return [file]
    folders = (path / name for name in ("unet", "transformer", "text_encoder", "text_encoder_2"))
    return [file for file in map(_file_in, folders) if file]


@dataclass(frozen=True)
class _Share:
    """One layer's share of a file's matrices, which may be those of several layers that are fused."""

    rows: slice
    """Its outputs in the up matrix and the magnitudes."""
    columns: list[int]
    """The columns of the up matrix, and the rows of the down matrix, that act on it."""
    swapped: bool


class ExistingLora:
    """A LoRA to go on from. Every tensor of its files is used, or the LoRA is refused."""

    def __init__(
        self, location: str, family: Family, models: Mapping[str, nn.Module], key: str = "model.lora_init"
    ) -> None:
        self._key = key
        self._location = location
        self._family = family
        self._models = models
        self.tensors: dict[str, Lazy] = {}
        self.keys: dict[Layer, dict[str, str]] = {}
        """For each adapted layer, the keys of its parts."""
        self.divides_by_base_norm = False
        """Whether its magnitudes are divided by the base's norms, as ComfyUI does, and not by the adapted weights'."""
        self.doubts: list[Doubt] = []
        self._shares: dict[Layer, _Share] = {}
        self._peft_settings: dict[Layer, dict[str, Any]] = {}

        files = find_files(location)
        if not files:
            raise UserError(
                f"{key}: there is no LoRA at {location}. Give a .safetensors file, the folder of a "
                "diffusers LoRA or a peft adapter, or a run that trained a LoRA."
            )
        self.path = files[0]
        layers = [layer for component, model in models.items() for layer in adaptable_layers(component, model)]
        targets = targets_by_stem(family, layers)
        for file in files:
            self._read(file, targets)
        self.rank = max(len(share.columns) for share in self._shares.values())
        if not self.rank:  # It has only fused layers, and none of them has been trained.
            self.rank = max(self.tensors[parts[DOWN]].shape[0] for parts in self.keys.values())
        self.is_dora = any(MAGNITUDE in parts for parts in self.keys.values())

    def strength(self, layer: Layer) -> float:
        """alpha / rank, as the file's own loader would apply it."""
        parts = self.keys[layer]
        rank = self.tensors[parts[DOWN]].shape[0]
        if ALPHA in parts:
            return float(self._load(parts[ALPHA])) / rank
        settings = self._peft_settings[layer]
        alpha = self._peft_alpha(layer, settings, default=rank)
        return alpha / (math.sqrt(rank) if settings.get("use_rslora") else rank)

    def load(self, layer: Layer, part: str) -> Tensor | None:
        """The layer's down or up matrix or its magnitudes, in fp32 and with no kernel axes. None if it has none."""
        key = self.keys.get(layer, {}).get(part)
        if key is None:
            return None
        share = self._shares[layer]
        whole = self._load(key)
        if part == DOWN:
            return whole.flatten(1)[share.columns]
        whole = whole.flatten(1)[:, share.columns] if part == UP else whole.flatten()
        return (swap_halves(whole) if share.swapped else whole)[share.rows]

    def _refusal(self, reason: str) -> UserError:
        return UserError(f"{self._key}: {self._location} {reason}")

    def _load(self, key: str) -> Tensor:
        tensor = self.tensors[key].load().float()
        if not tensor.isfinite().all():
            raise self._refusal(f"has NaN or infinity in {key}, so its training diverged. Use an earlier save of it.")
        return tensor

    def _read(self, file: Path, targets: Mapping[str, Target]) -> None:
        if file.suffix in (".pt", ".ckpt"):
            raise self._refusal("is a pickle, which is not read. Save it as .safetensors.")
        tensors, metadata = read_weights(file)
        if not tensors:
            raise self._refusal("holds no tensors. Save it again.")
        is_peft = file.stem == "adapter_model" or any(key.startswith(PEFT_WRAPPER) for key in tensors)
        if is_peft and file.parent.name in self._models:  # Only the folder says which text encoder it is for.
            tensors = {f"{file.parent.name}.{key}": lazy for key, lazy in tensors.items()}
        self.tensors |= tensors
        self.divides_by_base_norm |= metadata.get(DORA_NORM) == "base"

        found = self._sort_keys(tensors, targets)
        settings = self._read_peft_settings(file, metadata, is_peft)
        if is_peft and not settings and not any(ALPHA in parts for parts in found.values()):
            log.warning(
                f"{file} is a peft adapter with no {PEFT_CONFIG} beside it, so its alpha is taken to equal its rank."
            )
            # peft writes both files, so one was lost. A file of another name is loaded like this by every program.
            if file.stem == "adapter_model":
                cause = f"{self._key}: {self._location} lacks the {PEFT_CONFIG} that tells its strength."
                fix = f'Set {self._key} to a folder that holds both files. A config of {{"lora_alpha": N}} is enough.'
                self.doubts.append(Doubt(cause, fix))
        components = {target.layers[0].component for target in found}
        by_component = {component: self._settings_for(component, settings) for component in components}
        for target, parts in found.items():
            self._check_shapes(target, parts)
            for layer, share in self._share_out(target, parts).items():
                if layer in self.keys:
                    raise self._adapts_twice(self.keys[layer][DOWN], parts[DOWN])
                self.keys[layer] = parts
                self._shares[layer] = share
                self._peft_settings[layer] = by_component[layer.component]

    def _adapts_twice(self, first: str, second: str) -> UserError:
        return self._refusal(f"adapts one layer twice, as {first} and as {second}. Save one LoRA to a file.")

    def _sort_keys(self, tensors: Mapping[str, Lazy], targets: Mapping[str, Target]) -> dict[Target, dict[str, str]]:
        found: dict[Target, dict[str, str]] = defaultdict(dict)
        unused = []
        for key in sorted(tensors):
            stem, part = split_key(key) or ("", "")
            target = targets.get(stem)
            if target is None:
                unused.append(key)
            elif part in found[target]:
                raise self._adapts_twice(found[target][part], key)
            else:
                found[target][part] = key
        # This comes first, since no removal of unused tensors would help such a file.
        for target, parts in found.items():
            self._check_dora_axis(target, parts)
        if unused:
            raise self._refusal(refusals.unused_tensors(unused, tensors, self._family))
        return found

    def _weight(self, layer: Layer) -> Tensor:
        return self._models[layer.component].get_parameter(f"{layer.path}.weight")

    def _check_dora_axis(self, target: Target, parts: Mapping[str, str]) -> None:
        # peft's own magnitudes of a convolution are (1, outputs, 1, 1), so there the shape says nothing of the axis.
        if DOWN not in parts or "dora_scale" not in parts.get(MAGNITUDE, ""):
            return
        shape = self.tensors[parts[MAGNITUDE]].shape
        if shape[:2] == (1, self._weight(target.layers[0]).shape[1]):
            raise self._refusal(
                f"is a DoRA with a magnitude for each input ({parts[MAGNITUDE]} has the shape {shape}). Here each "
                f"output has one, and no such DoRA gives the same model. {refusals.MERGE_IT}"
            )

    def _check_shapes(self, target: Target, parts: Mapping[str, str]) -> None:
        if DOWN not in parts or UP not in parts:
            lacking = "up" if DOWN in parts else "down"
            raise self._refusal(f"has {min(parts.values())}, but no {lacking} matrix for that layer. Save it again.")
        outputs = sum(len(self._weight(layer)) for layer in target.layers)
        inputs = math.prod(self._weight(target.layers[0]).shape[1:])
        shapes = {part: self.tensors[key].shape for part, key in parts.items()}
        down = shapes[DOWN]
        up = shapes[UP]
        rank = down[0] if down else 0
        if not rank or math.prod(down[1:]) != inputs or up[:2] != (outputs, rank) or math.prod(up[2:]) != 1:
            raise self._refusal(
                refusals.other_family(self.tensors, self._family)
                or f"does not fit this base: {parts[DOWN]} and its up matrix have the shapes {down} and {up}, and the "
                f"base's layer has {inputs} inputs and {outputs} outputs. {refusals.USE_ITS_BASE}"
            )
        for part, size in ((MAGNITUDE, outputs), (ALPHA, 1)):
            if part in shapes and math.prod(shapes[part]) != size:
                raise self._refusal(f"has the shape {shapes[part]} in {parts[part]}, not ({size},). Save it again.")

    def _share_out(self, target: Target, parts: Mapping[str, str]) -> dict[Layer, _Share]:
        """Each of a fused layer's layers takes only the columns that are not zero in its rows.

        kohya's layers share all columns. Our export and kohya's `split_qkv` give each layer columns of its own, and
        so come back at the rank that they were trained with.
        """
        if len(target.layers) == 1:
            every_column = list(range(self.tensors[parts[DOWN]].shape[0]))
            return {target.layers[0]: _Share(slice(None), every_column, target.swapped)}
        acts = self._load(parts[UP]).flatten(1) != 0
        has_idle_columns = not acts.any(dim=0).all()
        shares = {}
        start = 0
        for layer in target.layers:
            rows = slice(start, start + len(self._weight(layer)))
            start = rows.stop
            columns = torch.nonzero(acts[rows].any(dim=0)).flatten().tolist()
            # Columns that are zero throughout belong to a layer that was adapted and has not moved yet.
            if columns or has_idle_columns or MAGNITUDE in parts:
                shares[layer] = _Share(rows, columns, target.swapped)
        return shares

    def _read_peft_settings(self, file: Path, metadata: Mapping[str, str], is_peft: bool) -> dict[str, Any]:
        """peft keeps its LoraConfig in a file beside the tensors, and diffusers in their metadata."""
        config = file.with_name(PEFT_CONFIG)
        text = config.read_bytes() if is_peft and config.is_file() else metadata.get("lora_adapter_metadata", "{}")
        try:
            return dict(json.loads(text))
        except (ValueError, TypeError) as error:
            raise self._refusal(f"has a damaged peft config ({error}). Download or copy it again.") from error

    def _settings_for(self, component: str, settings: Mapping[str, Any]) -> dict[str, Any]:
        """A pipeline's file puts the component before each setting, and a single model's does not."""
        own = {name.removeprefix(f"{component}."): value for name, value in settings.items()}
        start = str(own.get("init_lora_weights")).lower()
        if start.startswith(PEFT_STARTS_THAT_CHANGE_THE_BASE):
            raise self._refusal(
                f"was started with peft's {start}, which changes the base's own weights. {refusals.MERGE_IT}"
            )
        for variant in PEFT_VARIANTS:
            if own.get(variant):
                raise self._refusal(f"was trained with peft's {variant}, so it is no plain LoRA. {refusals.MERGE_IT}")
        return own

    def _peft_alpha(self, layer: Layer, settings: Mapping[str, Any], default: float) -> float:
        from peft.utils.other import get_pattern_key

        try:
            patterns = settings.get("alpha_pattern") or {}
            # CLIP's layers had another path before transformers 5, and a pattern may be for either.
            for path in (layer.path, stored_name(layer.component, layer.path)):
                pattern = get_pattern_key(list(patterns), path)
                if pattern in patterns:
                    return float(patterns[pattern])
            return float(settings.get("lora_alpha", default))
        except (ValueError, TypeError, re.error) as error:
            raise self._refusal(f"has a damaged alpha in its peft config ({error}). Correct it.") from error
