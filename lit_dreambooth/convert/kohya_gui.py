"""The JSON that kohya_ss saves. It becomes the command that kohya_ss would start."""

import re
import shlex
from collections.abc import Mapping
from typing import Any, NamedTuple

from lit_dreambooth.convert import kinds, shell
from lit_dreambooth.convert.draft import Draft, ForeignOptions, is_off, number, whole
from lit_dreambooth.errors import UserError

MARKS = frozenset({"max_resolution", "LoRA_type", "model_list", "noise_offset_type"})
"""Its files have one of these keys."""
_FINE_TUNING_MARKS = frozenset({"image_folder", "create_buckets"})
_RENAMED = {
    **{"max_resolution": "resolution", "optimizer": "optimizer_type", "lora_network_weights": "network_weights"},
    **{"image_folder": "train_data_dir", "sdxl_no_half_vae": "no_half_vae", "create_buckets": "enable_bucket"},
}
_LAUNCH = ("num_processes", "num_machines", "multi_gpu", "gpu_ids", "dynamo_backend")
_LYCORIS = {"LoCon": "locon", "LoHa": "loha", "LoKr": "lokr", "iA3": "ia3", "Native Fine-Tuning": "full"}
_MODULES = {"Flux1 OFT": "networks.oft_flux", "Kohya LoHa": "networks.loha", "Kohya LoKr": "networks.lokr"}
_MODULES |= {"LoRA-FA": "networks.lora_fa", "Kohya DyLoRA": "networks.dylora"}
_FOR_ANY_NETWORK = "rank_dropout module_dropout loraplus_lr_ratio loraplus_unet_lr_ratio loraplus_text_encoder_lr_ratio"
_FOR_BLOCKS = "down_lr_weight mid_lr_weight up_lr_weight block_dims block_alphas conv_block_dims conv_block_alphas"
_FOR_FLUX = (
    "img_attn_dim img_mlp_dim img_mod_dim single_dim txt_attn_dim txt_mlp_dim txt_mod_dim single_mod_dim in_dims "
    "train_double_block_indices train_single_block_indices split_qkv train_t5xxl"
)
_FOR_LYCORIS = "conv_dim conv_alpha dora_wd use_tucker use_scalar train_norm"
_ONLY_FLUX = (
    "ae timestep_sampling model_prediction_type discrete_flow_shift guidance_scale split_mode model_type fp8_base_unet"
)
_ONLY_SD3 = "clip_g weighting_scheme logit_mean logit_std clip_g_dropout_rate pos_emb_random_crop_rate"
_ONLY_TRANSFORMERS = "clip_l t5xxl t5xxl_max_token_length apply_t5_attn_mask blocks_to_swap"
_KEPT_AT_ZERO = (
    "max_grad_norm",
    "prior_loss_weight",
    "guidance_scale",
    "learning_rate",
    "learning_rate_te",
    "learning_rate_te1",
    "learning_rate_te2",
)
"""The LoRA tab drops every 0, so that kohya's default holds. The other tabs pass these on."""
_NEVER_PASSED = re.compile(
    r"(flux1?|sd3|sdxl|anima|lumina|hunyuan\w*|ggpo)_\w+|sdxl|model_list|lowvram|use_wandb|save_as_bool|epoch|unit|factor|"
    r"constrain|rescaled|decompose_both|use_cp|bypass_mode|train_on_input|rank_dropout_scale|conv_(dim|alpha)s|t5xxl_lr|"
    r"block_lr_zero_threshold|train_blocks|train_lora_ggpo|enable_all_linear|LoRA_type|LyCORIS_preset|noise_offset_type|"
    r"lr_warmup|stop_text_encoder_training_pct|additional_parameters|extra_accelerate_launch_args|main_process_port|"
    r"num_cpu_threads_per_process|dynamo_\w+|batch_size|train_dir|full_path|use_latent_files|\w+_metadata_filename|"
    r"generate_\w+|create_caption|show_timesteps\w*|use_8bit_adam|mode_scale"
)
"""These are the window's own, or are passed on in another form."""


class Command(NamedTuple):
    script: str
    options: dict[str, Any]
    launch_flags: dict[str, Any]


def _prefix(given: ForeignOptions) -> str:
    for name in ("anima", "lumina", "hunyuan_image"):
        if given.given.get(f"{name}_checkbox"):
            raise kinds.not_trained_here(name.replace("_", " ").title())
    ticked = {"sdxl": "sdxl_", "sdxl_checkbox": "sdxl_", "flux1_checkbox": "flux_", "sd3_checkbox": "sd3_"}
    return next((prefix for name, prefix in ticked.items() if given.given.get(name)), "")


def _is_passed(name: str, value: Any) -> bool:
    """A 0 is passed on where it says which layers train."""
    if value in (None, "", "all"):
        return False
    if name in ("conv_dim", "conv_alpha"):
        return True
    is_typed_choice = isinstance(value, str) and name.endswith(("_dim", "_indices", "_lr_weight"))
    return is_typed_choice or not is_off(value)


def _network(settings: Mapping[str, Any], prefix: str) -> dict[str, Any]:
    kind = str(settings["LoRA_type"])
    names = _FOR_ANY_NETWORK.split()
    fixed = []
    if kind.startswith("LyCORIS/") or kind == "LoCon":
        module = "lycoris.kohya"
        algorithm = kind.removeprefix("LyCORIS/")
        fixed = [f"algo={_LYCORIS.get(algorithm, algorithm)}", f"preset={settings.get('LyCORIS_preset', 'full')}"]
        names += [*_FOR_LYCORIS.split(), *(["factor", "decompose_both", "use_cp"] if algorithm == "LoKr" else [])]
    elif kind == "Flux1":
        module = "networks.lora_flux"
        names += _FOR_FLUX.split()
        fixed = ["train_blocks=single"] if settings.get("split_mode") else []
    else:
        module = _MODULES.get(kind, "networks.lora_sd3" if prefix == "sd3_" else "networks.lora")
        names += _FOR_BLOCKS.split() + (["conv_dim", "conv_alpha"] if kind.startswith("Kohya") else [])
        names += ["factor"] if kind == "Kohya LoKr" else []
    arguments = [f"{name}={settings[name]}" for name in names if _is_passed(name, settings.get(name))]
    return {"network_module": module, "network_args": fixed + arguments}


def _length(given: ForeignOptions, options: dict[str, Any], processes: int) -> None:
    """It works its steps out from `epoch` as for one GPU, unless a data set TOML hides the images from it."""
    if not (options.get("max_train_steps") or options.get("max_train_epochs") or options.get("dataset_config")):
        options["max_train_epochs"] = (given.get("epoch", whole) or 1) * processes
    options.setdefault("lr_warmup_steps", (given.get("lr_warmup", number) or 0) / 100)


def _for_its_model(options: dict[str, Any], settings: Mapping[str, Any], prefix: str) -> None:
    dropped = [*_FOR_ANY_NETWORK.split(), *_FOR_BLOCKS.split(), *_FOR_FLUX.split(), *_FOR_LYCORIS.split(), *_LAUNCH]
    dropped += [] if prefix == "flux_" else _ONLY_FLUX.split()
    dropped += [] if prefix == "sd3_" else _ONLY_SD3.split()
    dropped += [] if prefix in ("flux_", "sd3_") else _ONLY_TRANSFORMERS.split()
    dropped += ["learning_rate_te"] if prefix else []
    dropped += [] if prefix == "sdxl_" else ["learning_rate_te1", "learning_rate_te2"]
    is_multires = settings.get("noise_offset_type") == "Multires"
    dropped += ["noise_offset", "adaptive_noise_scale"] if is_multires else ["multires_noise_iterations"]
    for name in dropped:
        options.pop(name, None)
    own = {"flux_": "flux1_", "sd3_": "sd3_"}.get(prefix, "")
    for name in ("clip_l", "t5xxl", "fused_backward_pass") if own else ():
        if settings.get(own + name):
            options[name] = settings[own + name]


def _which_parts_train(given: ForeignOptions, options: dict[str, Any], prefix: str) -> None:
    if "LoRA_type" in given.given:
        text_rate, rate = (given.get(name, number) or 0 for name in ("text_encoder_lr", "unet_lr"))
        options["network_train_unet_only"] = bool(rate and not text_rate)
        options["network_train_text_encoder_only"] = bool(text_rate and not rate)
    elif prefix == "sdxl_" and not _FINE_TUNING_MARKS & given.given.keys():
        options["train_text_encoder"] = any(given.get(f"learning_rate_te{n}", number) for n in (1, 2))


def _words(settings: Mapping[str, Any], name: str) -> list[str]:
    try:
        return shlex.split(str(settings.get(name) or ""))
    except ValueError:
        raise UserError(f"{name} has a quote that is never closed. Close it.") from None


def command(settings: Mapping[str, Any], draft: Draft) -> Command:
    given = ForeignOptions(draft, settings, {})
    prefix = _prefix(given)
    keeps_zero = () if "LoRA_type" in settings else _KEPT_AT_ZERO
    options = {
        _RENAMED.get(name, name): value
        for name, value in settings.items()
        if (name in _RENAMED or not _NEVER_PASSED.fullmatch(name))
        and (not is_off(value) or (name in keeps_zero and value not in ("", None)))
    }
    if "optimizer" not in settings and settings.get("use_8bit_adam"):
        options["optimizer_type"] = "AdamW8bit"
    for name in options.keys() & {"optimizer_args", "lr_scheduler_args"}:
        options[name] = str(options[name]).replace('"', "").split()
    _for_its_model(options, settings, prefix)
    _which_parts_train(given, options, prefix)
    launch_flags = {name: settings[name] for name in _LAUNCH if not is_off(settings.get(name))}
    _length(given, options, given.get("num_processes", whole) or 1)
    prompts = [line.partition(" --")[0].strip() for line in str(options.pop("sample_prompts", "")).splitlines()]
    draft.set("samples.prompts", [line for line in prompts if line and line[0] != "#"] or None, "sample_prompts")
    if "LoRA_type" in settings:
        options |= _network(settings, prefix)
        script = f"{prefix}train_network.py"
    elif _FINE_TUNING_MARKS & settings.keys():
        options["in_json"] = settings.get("caption_metadata_filename") or "meta_cap.json"
        script = f"{prefix}train.py" if prefix else "fine_tune.py"
    else:
        script = f"{prefix}train.py" if prefix else "train_db.py"
    options |= shell.options(_words(settings, "additional_parameters"))
    return Command(script, options, launch_flags | shell.options(_words(settings, "extra_accelerate_launch_args")))
