"""The keys that trade speed or precision for memory."""

from dataclasses import asdict, dataclass, fields

AUTO = "auto"
LOSSY_KEYS = ("quantize", "weights_dtype", "quantized_matmul")
"""These change the model, so a resume keeps them."""
UNASKED_KEYS = ("quantized_matmul", "modulations_ahead", "keep_attention")
"""These are `auto` by default, so they are no reason to refuse a run that is predicted not to fit."""


@dataclass(frozen=True)
class MemoryPlan:
    """The values in force of the `model` keys of these names."""

    gradient_checkpointing: bool | float = False
    offload_blocks: int = 0
    step_in_backward: bool = False
    quantize: str | None = None
    weights_dtype: str = "fp32"
    quantized_matmul: bool = False
    modulations_ahead: bool = False
    keep_attention: bool = False

    @property
    def has_bf16_weights(self) -> bool:
        return self.weights_dtype == "bf16"

    @property
    def is_piecewise(self) -> bool:
        return self.has_bf16_weights or self.step_in_backward

    def in_use(self) -> dict[str, object]:
        """Gives the keys that differ from the plainest plan."""
        defaults = asdict(MemoryPlan())
        return {key: value for key, value in asdict(self).items() if value != defaults[key]}


MEMORY_KEYS = tuple(key.name for key in fields(MemoryPlan))
