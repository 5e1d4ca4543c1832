"""What a file says of its base, in the words of Stability AI's ModelSpec 1.0.1 and of kohya's `ss_` keys.

A1111 lists a LoRA only beside a base of its own version, which it reads from `ss_base_model_version` and `ss_v2`.
"""

from lit_dreambooth.families.contract import Family

MODEL_SPEC_VERSION = "1.0.1"


def describe(family: Family, is_lora: bool, original_names: bool) -> dict[str, str]:
    """`original_names` says that the file's keys are those of the model's first code base, and not diffusers'."""
    spec = family.model_spec
    return {
        "modelspec.sai_model_spec": MODEL_SPEC_VERSION,
        "modelspec.architecture": f"{spec.architecture}/lora" if is_lora else spec.architecture,
        "modelspec.implementation": spec.implementation if original_names else "diffusers",
        "ss_base_model_version": spec.kohya_version,
        "ss_v2": str(spec.is_sd2),
    }
