"""What every run on the null GPU must show."""

EXPORT = {"model/pytorch_lora_weights.safetensors", "samples/before-after.png", "report.json"}


def is_clean(found, warnings=()):
    """A shortcut that falls back, a step that runs out of memory and a grid that fails each leave a warning."""
    assert "refusal" not in found, found["refusal"]
    assert (found["illegal_calls"], found["stray_launches"], found["math_attention"]) == (0, 0, [])
    assert len(found["warnings"]) == len(warnings), found["warnings"]
    assert all(wanted in said for wanted, said in zip(warnings, found["warnings"], strict=True))
    return "report.json" in found["files"]


def has_export(found):
    return set(found["files"]) >= EXPORT


def excess(found):
    """The prediction is this share above what was reserved."""
    return found["predicted_bytes"] / found["reserved_bytes"] - 1
