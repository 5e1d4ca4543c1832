"""Why the tensors of a file cannot start a LoRA, in words that name the cause and the fix."""

import re
from collections.abc import Mapping, Sequence

from lit_dreambooth.families.contract import Family
from lit_dreambooth.storage.tensorfile import Lazy
from lit_dreambooth.weights.loras.foreign_names import split_key
from lit_dreambooth.weights.loras.layers import DOWN

MERGE_IT = "Merge it into its base with the program that made it, and give the result as model.base."
USE_ITS_BASE = "Set model.base to the model that it was trained on."

OTHER_ADAPTERS = {
    r"\.lokr_": "a LoKr",
    r"\.hada_": "a LoHa",
    r"\.b?oft_": "an OFT adapter",
    r"\.ia3_": "an IA3 adapter",
    r"\.lora_E\b": "an AdaLoRA",
    r"\.lora_mid\.": "a LoCon in Tucker's decomposition",
    r"\.(a1|a2|b1|b2)\.weight$": "a GLoRA",
}
EMBEDDINGS = r"^bundle_emb\.|^emb_params$|^string_to_param|^clip_[lg]$|\.lora_embedding_"
T5_LAYERS = r"encoder[._]block[._]\d"
BLOCK_NAMES = {
    r"(double|single|single_transformer)_blocks": "FLUX",
    r"joint_blocks": "SD 3",
    r"(down|up|input|output)_blocks|mid(dle)?_block": "a UNet (SD 1.x, SD 2.x or SDXL)",
}
TEXT_WIDTHS = {768: "SD 1.x", 1024: "SD 2.x", 2048: "SDXL"}


def _made_for(tensors: Mapping[str, Lazy]) -> str | None:
    """The kind of model, as far as the keys tell it. UNets differ in the width of the text that they attend to."""
    for key, lazy in tensors.items():
        stem, part = split_key(key) or ("", "")
        if stem.endswith("attn2_to_k") and part == DOWN and lazy.shape and lazy.shape[-1] in TEXT_WIDTHS:
            return TEXT_WIDTHS[lazy.shape[-1]]
    for pattern, name in BLOCK_NAMES.items():
        if any(re.search(pattern, key) for key in tensors):
            return name
    return None


def other_family(tensors: Mapping[str, Lazy], family: Family) -> str | None:
    """The reason, if the file is plainly for another family."""
    made_for = _made_for(tensors)
    if made_for is None or made_for in family.name or family.name in made_for:
        return None
    return f"was made for {made_for}, but model.base is {family.name}. {USE_ITS_BASE}"


def unused_tensors(unused: Sequence[str], tensors: Mapping[str, Lazy], family: Family) -> str:
    """The reason for which those keys of the file have no place in a LoRA of this family."""

    def first(pattern: str) -> str | None:
        return next((key for key in unused if re.search(pattern, key)), None)

    for pattern, kind in OTHER_ADAPTERS.items():
        if key := first(pattern):
            return f"is {kind} (it has {key}), and only a LoRA or a DoRA can be trained on. {MERGE_IT}"
    if not any(split_key(key) for key in tensors):
        return f"holds no LoRA: its first tensor is {unused[0]}. If it is a whole model, give it as model.base."
    if reason := other_family(tensors, family):
        return reason
    if key := first(T5_LAYERS):
        return f"also adapts T5 (it has {key}), which never trains here. Save it without T5's tensors."
    if key := first(EMBEDDINGS):
        return f"also holds token embeddings (it has {key}), which do not train here. Save it without them."
    if key := next((key for key in unused if not split_key(key)), None):
        return f"also holds {key}, which is no part of a LoRA and would be lost. {MERGE_IT}"
    return (
        f"has {len(unused)} tensors for layers that this {family.name} base does not have, such as {unused[0]}. "
        f"{USE_ITS_BASE}"
    )
