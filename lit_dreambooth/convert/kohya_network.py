"""kohya's `network_` options, for its own LoRA modules, LyCORIS's and musubi-tuner's."""

from typing import Any

from lit_dreambooth.convert import kinds, shared
from lit_dreambooth.convert.draft import Draft, ForeignOptions, is_off, number, switch, whole
from lit_dreambooth.convert.kinds import Kind
from lit_dreambooth.convert.kohya_optimizer import pairs
from lit_dreambooth.errors import UserError

FUSED_IN_THE_ORIGINAL = (kinds.FLUX, kinds.FLUX2, kinds.SD3, kinds.CHROMA)
MUSUBI_LAYERS = {kinds.Z_IMAGE: ["layers.*.attention.*", "layers.*.feed_forward.*"], kinds.KREA2: ["*"]}
_TRAINED_BLOCKS = {"double": ["transformer_blocks.*"], "single": ["single_transformer_blocks.*"]}
_BLOCK_INDICES = {
    "transformer_blocks.*": "train_double_block_indices",
    "single_transformer_blocks.*": "train_single_block_indices",
}
_MOST_BLOCKS = 1000
_NOT_OFF_AT_ZERO = (
    "down_lr_weight mid_lr_weight up_lr_weight img_attn_dim img_mlp_dim img_mod_dim txt_attn_dim txt_mlp_dim "
    "txt_mod_dim single_dim single_mod_dim context_attn_dim context_mlp_dim context_mod_dim x_attn_dim x_mlp_dim "
    "x_mod_dim train_block_indices"
)
_DEFAULTS = {"factor": -1, **dict.fromkeys(_NOT_OFF_AT_ZERO.split(), "all")}
"""A 0 in these leaves layers out, so it must not pass for an option that is switched off."""
_NOT_NEEDED = {
    "bypass_mode verbose": "it changes no result",
    "train_on_input block_size": "it is for another algorithm",
}
_NOT_SUPPORTED = {
    "*dropout*": "only a LoRA's inputs are dropped here, by model.lora_dropout",
    "*_lr_weight *block_dims *block_alphas *_dim in_dims network_reg_* block_lr_*": "all layers have one rank and rate",
    "*_patterns *_block_indices": "name the layers in model.lora_targets",
    "use_cp use_tucker use_conv_cp": "a convolution's adapter has two factors here",
    "train_t5xxl": "that encoder never trains here",
}


def _algorithm(module: str, arguments: ForeignOptions) -> str:
    if module.startswith("lycoris"):
        return str(arguments.get("algo") or "lora").lower().replace("locon", "lora")
    name = module.rpartition(".")[2]
    return "lora" if name.startswith("lora") and name != "lora_fa" else name


def _unet_layers(arguments: ForeignOptions, draft: Draft, is_lycoris: bool, rank: int, alpha: float) -> list[str]:
    preset = (arguments.get("preset") or "full") if is_lycoris else None
    conv_rank = arguments.get("conv_dim", whole)
    conv_alpha = arguments.get("conv_alpha", number)
    if is_lycoris and conv_rank is None:
        conv_rank = rank
    if conv_alpha is None:
        conv_alpha = alpha if is_lycoris else 1.0
    conv_alpha = conv_alpha or conv_rank  # Both libraries read an alpha of 0 as the rank.
    if preset == "full" and not conv_rank:
        return [*kinds.UNET_LAYERS, *kinds.RESIDUAL_LAYERS, "time_embedding.linear_1", "time_embedding.linear_2"]
    if preset == "full":
        shared.convolutions(draft, conv_rank, conv_alpha, "network_args conv_dim, conv_alpha")
        return [*kinds.UNET_LAYERS, *kinds.RESIDUAL_LAYERS, *kinds.OUTER_LAYERS]
    if conv_rank and not is_lycoris:
        shared.convolutions(draft, conv_rank, conv_alpha, "network_args conv_dim, conv_alpha")
        return [*kinds.UNET_LAYERS, *kinds.RESIDUAL_LAYERS]
    if preset not in (None, "attn-mlp"):
        arguments.refuse(
            "preset", "the transformer blocks are adapted instead. Name other layers in model.lora_targets"
        )
    return list(kinds.UNET_LAYERS)


def _transformer_layers(arguments: ForeignOptions, draft: Draft, kind: Kind) -> list[str]:
    arguments.ignore("conv_dim conv_alpha")
    if arguments.get("preset") not in (None, "full", "attn-mlp"):
        arguments.refuse(
            "preset", "the transformer blocks are adapted instead. Name other layers in model.lora_targets"
        )
    arguments.get("split_qkv", switch)
    if kind in FUSED_IN_THE_ORIGINAL and is_off(arguments.given.get("split_qkv")):
        draft.differs(
            "network_module", "there q, k and v share one adapter, and here each has its own, as with split_qkv"
        )
    layers = []
    for pattern in _TRAINED_BLOCKS.get(arguments.get("train_blocks"), MUSUBI_LAYERS.get(kind, kind.block_layers)):
        chosen = arguments.get(_BLOCK_INDICES[pattern], _block_numbers) if kind in (kinds.FLUX, kinds.CHROMA) else None
        if chosen is None:
            layers.append(pattern)
        else:
            layers += [pattern.replace("*", f"{block}.*") for block in chosen]
    if not layers:
        raise UserError("network_args chooses no block, and here the denoiser always trains. Name at least one.")
    return layers


def _block_numbers(selection: Any) -> list[int] | None:
    """Reads `0,2,5-8` or `none`. It gives None for `all`."""
    if selection == "all":
        return None
    if selection == "none":
        return []
    blocks: list[int] = []
    for part in selection if isinstance(selection, list) else str(selection).split(","):
        first, _, last = str(part).partition("-")
        blocks += range(int(first), min(int(last or first), _MOST_BLOCKS) + 1)
    return blocks


def _lora_plus(arguments: ForeignOptions, draft: Draft) -> None:
    both = arguments.get("loraplus_lr_ratio", number)
    ratio = arguments.get("loraplus_unet_lr_ratio", number) or both
    of_text = arguments.get("loraplus_text_encoder_lr_ratio", number) or both
    draft.set("model.lora_plus_ratio", ratio or None, "network_args loraplus_lr_ratio")
    if draft.get("model.train_text_encoder") and (of_text or 1) != (ratio or 1):
        draft.differs("network_args loraplus", "the text encoders have the denoiser's ratio")


def convert(given: ForeignOptions, draft: Draft, kind: Kind) -> None:
    """Call it once model.train_text_encoder is set."""
    if given.get("network_train_text_encoder_only", switch):
        raise UserError("network_train_text_encoder_only is set, and here the denoiser always trains. Remove it.")
    module = given.get("network_module")
    arguments = ForeignOptions(draft, given.get("network_args", pairs) or {}, _DEFAULTS, "network_args ")
    algorithm = _algorithm(module, arguments)
    if algorithm not in ("lora", "lokr"):
        draft.differs(f"network_module {module} ({algorithm})", "a plain LoRA is trained in its place")
    rank = given.get("network_dim", whole)
    alpha = given.get("network_alpha", number) or rank
    is_lokr = algorithm == "lokr"
    is_whole = is_lokr and arguments.get("full_matrix", switch)
    source = given.source("network_dim", "network_alpha")
    shared.adapter(draft, shared.HIGHEST_RANK + 1 if is_whole else rank, alpha, source, is_lokr)
    if is_lokr:
        arguments.copy("model.lokr_factor", "factor", shared.lokr_factor)
    else:
        arguments.copy("model.lora_dora", "dora_wd", switch)
        _lora_plus(arguments, draft)
        if given.copy("model.lora_init", "network_weights") and given.get("dim_from_weights", switch):
            del draft.values["model.lora_rank"], draft.values["model.lora_alpha"]
        if given.copy("model.lora_dropout", "network_dropout", number):
            draft.differs("network_dropout", "there it drops the rank's units, and here the layer's inputs")
    if not given.given.get("network_weights"):
        given.ignore("dim_from_weights")
    if kind.is_flow:
        layers = _transformer_layers(arguments, draft, kind)
    else:
        layers = _unet_layers(arguments, draft, module.startswith("lycoris"), rank, alpha)
    if draft.get("model.train_text_encoder"):
        layers += kinds.TEXT_LAYERS
    draft.set("model.lora_targets", layers, "the layers that network_module adapts")
    arguments.finish(_NOT_NEEDED, _NOT_SUPPORTED)
