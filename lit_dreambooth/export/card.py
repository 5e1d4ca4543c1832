"""What a model says of itself: its card, and the metadata of its files."""

import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import yaml

from lit_dreambooth import __version__
from lit_dreambooth.export import model_spec
from lit_dreambooth.export.shared_keys import shared
from lit_dreambooth.families.contract import Family
from lit_dreambooth.run.checkpoint import Checkpoint
from lit_dreambooth.storage import redact
from lit_dreambooth.weights.source import HUB_NAME

DORA_NOTE = (
    "This is a DoRA, which programs normalise in different ways. diffusers needs the file of "
    "`--format diffusers-lora`, and ComfyUI that of `--format comfyui`. A1111 gives another model from any of these "
    "files, so merge it for A1111 with `--format single-file`."
)
PEFT_NOTE = "To load it in diffusers, take peft 0.22 or later. With older ones, a text encoder's LoRA can be left out."
SKIP_NOTE = "Sample it with clip skip {} in A1111 and ComfyUI, which is `clip_skip={}` in diffusers."


@dataclass(frozen=True)
class Card:
    base: str
    prompts: list[str]
    """It was trained with these. They may be captions, so no file that is shared shows them."""
    step: int
    settings: dict[str, Any]
    triggers: list[str] | None = None
    """These are the words that call the subjects up. Where a stored run has not noted them, they are None."""
    credits: Mapping[str, str] = field(default_factory=dict)
    """These keys of ModelSpec were given to `export`, such as a title."""
    remarks: Sequence[str] = ()
    """These sentences say what `export` has done to the weights."""

    @classmethod
    def of(cls, base: str, saved: Checkpoint) -> "Card":
        manifest = saved.manifest
        return cls(base, manifest["prompts"], saved.step, manifest["config"], manifest.get("triggers"))

    @property
    def _triggers(self) -> list[str]:
        if self.triggers is not None:
            return self.triggers
        owners = dict.fromkeys(key.rpartition(".")[0] for key in self.settings if key.startswith("data."))
        typed = (
            self.settings.get(f"{owner}.trigger") or self.settings.get(f"{owner}.instance_prompt") for owner in owners
        )
        return list(dict.fromkeys(words for words in typed if words))

    @property
    def is_lora(self) -> bool:
        return bool(self.settings["model.lora_rank"])

    @property
    def is_dora(self) -> bool:
        return bool(self.settings["model.lora_dora"])

    @property
    def _clip_skip(self) -> int:
        return int(self.settings.get("model.clip_skip") or 1)

    @property
    def _is_on_hub(self) -> bool:
        return bool(HUB_NAME.fullmatch(self.base)) and not os.path.exists(self.base)

    @property
    def _base_name(self) -> str:
        """A card is shared, so it holds no path of the machine, and no address."""
        return self.base if self._is_on_hub else os.path.basename(redact(self.base).rstrip("/"))

    def metadata(
        self, family: Family | None = None, is_lora: bool = False, original_names: bool = True
    ) -> dict[str, str]:
        """For a file's header. Other programs recognise the file's base only if the `family` is given.

        The other arguments describe the file, and their defaults a single file: it has the original model's names,
        and a LoRA is merged into it.
        """
        metadata = {
            "modelspec.title": f"{(self._triggers or [self._headline])[0]} (step {self.step})",
            "modelspec.description": f"{self._headline}.",
            "modelspec.prediction_type": self.settings["model.prediction_type"].removesuffix("_prediction"),
            "ss_sd_model_name": self._base_name,
            "ss_steps": str(self.step),
            "lit_dreambooth": json.dumps({"release": __version__, "settings": shared(self.settings)}),
        }
        if self._triggers:
            metadata["modelspec.trigger_phrase"] = "; ".join(self._triggers)
        if family:
            side = self.settings.get("data.resolution") or family.resolution
            metadata["modelspec.resolution"] = f"{side}x{side}"
            metadata["ss_resolution"] = f"({side}, {side})"
            metadata |= model_spec.describe(family, is_lora, original_names)
        if self._clip_skip > 1:
            metadata["ss_clip_skip"] = str(self._clip_skip)
        if is_lora and self.is_dora:
            metadata["modelspec.usage_hint"] = DORA_NOTE
        return metadata | dict(self.credits)

    @property
    def _headline(self) -> str:
        adapter = "LoKr" if self.settings.get("model.adapter") == "lokr" else "LoRA"
        return f"A DreamBooth {f'{adapter} for' if self.is_lora else 'fine-tuning of'} {self._base_name}"

    def text(self) -> bytes:
        tags = ["text-to-image", "dreambooth"]
        if self.is_lora:
            tags.append("lora")
        head: dict[str, Any] = {"library_name": "diffusers", "tags": tags}
        if self._triggers:
            head["instance_prompt"] = self._triggers[0]
        if self._is_on_hub:
            head["base_model"] = self.base
        settings = {key: value for key, value in shared(self.settings).items() if value is not None}
        named = [key for key in ("modelspec.title", "modelspec.author") if key in self.credits]
        lines = [
            f"---\n{yaml.safe_dump(head, allow_unicode=True)}---\n",
            f"# {self._headline}\n",
            f"Trained for {self.step:,} steps with lit-dreambooth {__version__}. The base model's licence applies.\n",
            *(
                f"    {key.removeprefix('modelspec.').title()}: {' '.join(self.credits[key].split())}\n"
                for key in named
            ),
            *(f"{remark}\n" for remark in self.remarks),
            *([f"{PEFT_NOTE}\n"] if self.is_lora and self.settings.get("model.train_text_encoder") else []),
            *([f"{DORA_NOTE}\n"] if self.is_dora else []),
            *([f"{SKIP_NOTE.format(self._clip_skip, self._clip_skip - 1)}\n"] if self._clip_skip > 1 else []),
            *(["## Trigger\n"] if self._triggers else []),
            *(f"    {words}\n" for words in self._triggers),
            "## Settings\n",
            *(f"    {line}" for line in yaml.safe_dump(settings, allow_unicode=True).splitlines()),
        ]
        return "\n".join([*lines, ""]).encode()
