"""The names that LoRA weights have in diffusers' files and in kohya's."""

from dataclasses import dataclass

from lit_dreambooth.families.contract import Family
from lit_dreambooth.weights import original_names
from lit_dreambooth.weights.components import stored_name

DIFFUSERS_FILE = "pytorch_lora_weights.safetensors"

# A layer's parts, by the name that they have in the network.
DOWN = "lora_A.default.weight"
UP = "lora_B.default.weight"
MAGNITUDE = "lora_magnitude_vector.default.weight"
LOKR_SMALL = "lokr_w1.default"
LOKR_LARGE = "lokr_w2.default"
LOKR_UP = "lokr_w2_a.default"
LOKR_DOWN = "lokr_w2_b.default"
"""A LoKr's change is the Kronecker product of its small and its large matrix. The large one may be up @ down."""
LOKR_PARTS = (LOKR_SMALL, LOKR_LARGE, LOKR_UP, LOKR_DOWN)
DIFFUSERS_PARTS = {DOWN: "lora_A.weight", UP: "lora_B.weight", MAGNITUDE: "lora_magnitude_vector.weight"}
KOHYA_PARTS = {DOWN: "lora_down.weight", UP: "lora_up.weight", MAGNITUDE: "dora_scale"}
DORA_NORM = "lit_dreambooth.dora_norm"
"""A key of a file's metadata. It is "base" where a DoRA's magnitudes are those that ComfyUI needs."""


@dataclass(frozen=True)
class Layer:
    component: str
    path: str

    @classmethod
    def of(cls, parameter: str) -> tuple["Layer", str]:
        """Gives the layer and part of a LoRA parameter of the network."""
        part = next(part for part in (*DIFFUSERS_PARTS, *LOKR_PARTS) if parameter.endswith(part))
        return cls(*parameter.removesuffix(f".{part}").split(".", 1)), part

    @property
    def diffusers_name(self) -> str:
        return f"{self.component}.{stored_name(self.component, self.path)}"

    def kohya_name(self, family: Family) -> str:
        path = stored_name(self.component, self.path)
        if self.component == "unet" and family.kohya_uses_original_names:
            path = original_names.rename(path, original_names.unet_pairs(family.configs[self.component])) or path
        return f"{family.kohya_prefixes[self.component]}_{path.replace('.', '_')}"
