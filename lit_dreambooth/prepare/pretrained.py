"""A model of transformers' own classes, by hub name or folder. Code that comes with one is never run."""

from collections.abc import Callable, Collection
from functools import cached_property
from typing import Any

import torch

from lit_dreambooth.errors import UserError, first_line
from lit_dreambooth.weights.source import PROCESSOR_FILES, TOKENIZER_FILES, ModelSource


class Pretrained:
    """Its weights load on first use. `flag` named it, and `wanted` says in words what that takes."""

    def __init__(self, name: str, flag: str, wanted: str, device: torch.device) -> None:
        self.name = name
        self.flag = flag
        self.wanted = wanted
        self.device = device
        self.source = ModelSource(name, flag)

    def open(self, load: Callable[..., Any], **options: Any) -> Any:
        """Loads from the files that are here. transformers would take a failed download for an absent file."""
        folder = self.source.need("config.json").parent
        try:
            return load(folder, trust_remote_code=False, **options)
        except Exception as error:  # The tokenizers and safetensors libraries raise nothing narrower.
            raise UserError(
                f"{self.flag}: {self.name} cannot be loaded ({first_line(error)}). Name {self.wanted}."
            ) from error

    @cached_property
    def kind(self) -> str:
        return str(self.source.config("").get("model_type"))

    def check_kind(self, kinds: Collection[str]) -> None:
        if self.kind not in kinds:
            raise UserError(f"{self.flag}: {self.name} is of the kind {self.kind}. Name {self.wanted}.")

    def fetch_processor(self) -> None:
        for name in (*TOKENIZER_FILES, *PROCESSOR_FILES, "generation_config.json"):
            self.source.find(name)

    def load(self, kind: Any, dtype: torch.dtype = torch.float32) -> Any:
        from transformers.utils import logging

        logging.disable_progress_bar()
        self.source.weight_files("")
        # By default transformers may fetch kernels from the hub, and run them.
        model, outcome = self.open(kind.from_pretrained, dtype=dtype, output_loading_info=True, use_kernels=False)
        if missing := sorted(outcome["missing_keys"]):
            raise self.source.lacks(f"{len(missing)} of its model's tensors, such as {missing[0]}")
        return model.to(self.device).eval()
