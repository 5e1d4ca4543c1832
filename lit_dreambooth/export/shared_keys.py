"""The settings that a model's card and its files' headers show. A key that is not listed here stays on the machine."""

from collections.abc import Mapping
from typing import Any

_MODEL = """
    prediction_type train_text_encoder adapter lora_rank lora_alpha lora_targets lora_dropout lora_dora lora_conv_rank
    lora_conv_alpha lora_plus_ratio lora_start lokr_factor prior prior_loss_weight loss huber_c huber_schedule
    min_snr_gamma noise_offset max_caption_tokens clip_skip optimizer optimizer_args learning_rate
    text_encoder_learning_rate lr_schedule lr_schedule_args warmup_steps warmup_share lr_cycles lr_power max_grad_norm
    ema_decay class_image_steps class_image_guidance_scale timestep_sampling logit_mean logit_std timestep_shift
    flow_target guidance quantize quantized_matmul weights_dtype
"""
_DATA = """
    instance_prompt class_prompt trigger num_class_images resolution resolutions global_batch_size repeats kohya_folders
    caption_dropout shuffle_tags keep_tags tag_dropout random_flip random_crop buckets bucket_step min_bucket_size
    max_bucket_size upscale background masks stratify_timesteps
"""
SHARED_KEYS = frozenset(
    ["seed_everything", *(f"model.{name}" for name in _MODEL.split()), *(f"data.{name}" for name in _DATA.split())]
)


def _is_numbers(value: Any) -> bool:
    return all(map(_is_numbers, value)) if isinstance(value, list) else isinstance(value, int | float | None)


def shared(settings: Mapping[str, Any]) -> dict[str, Any]:
    """The arguments of an optimizer or a schedule may be anything, so only the numbers among them are shown."""
    listed = {key: value for key, value in settings.items() if key in SHARED_KEYS}
    for key, value in listed.items():
        if isinstance(value, dict):
            listed[key] = {name: argument for name, argument in value.items() if _is_numbers(argument)}
    return listed
