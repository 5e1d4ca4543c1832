"""What a model says of itself: its card, and the metadata of its files."""

import json
import os
from dataclasses import dataclass
from typing import Any

import yaml

from lit_dreambooth import __version__
from lit_dreambooth.checkpoint import Checkpoint


@dataclass(frozen=True)
class Card:
    base: str
    prompts: list[str]
    """That the subjects were trained with."""
    step: int
    settings: dict[str, Any]

    @classmethod
    def of(cls, base: str, saved: Checkpoint) -> "Card":
        return cls(base, saved.manifest["prompts"], saved.step, saved.manifest["config"])

    @property
    def is_lora(self) -> bool:
        return bool(self.settings["model.lora_rank"])

    @property
    def _base_name(self) -> str:
        """A card is shared, so it holds no path of the machine."""
        return os.path.basename(self.base.rstrip("/")) if os.path.exists(self.base) else self.base

    def metadata(self) -> dict[str, str]:
        return {
            "modelspec.trigger_phrase": "; ".join(self.prompts),
            "modelspec.prediction_type": self.settings["model.prediction_type"].removesuffix("_prediction"),
            "ss_sd_model_name": self._base_name,
            "ss_steps": str(self.step),
            "lit_dreambooth": json.dumps({"release": __version__, "settings": self.settings}),
        }

    def text(self) -> bytes:
        tags = ["text-to-image", "dreambooth", *["lora"] * self.is_lora]
        head = {"library_name": "diffusers", "instance_prompt": self.prompts[0], "tags": tags}
        if self._base_name == self.base and "/" in self.base:
            head["base_model"] = self.base
        settings = {key: value for key, value in self.settings.items() if value is not None}
        lines = [
            f"---\n{yaml.safe_dump(head, allow_unicode=True)}---\n",
            f"# A DreamBooth {'LoRA for' if self.is_lora else 'fine-tuning of'} {self._base_name}\n",
            f"Trained for {self.step:,} steps with lit-dreambooth {__version__}. The base model's licence applies.\n",
            "## Trigger\n",
            *(f"    {prompt}\n" for prompt in self.prompts),
            "## Settings\n",
            *(f"    {line}" for line in yaml.safe_dump(settings, allow_unicode=True).splitlines()),
        ]
        return "\n".join([*lines, ""]).encode()
