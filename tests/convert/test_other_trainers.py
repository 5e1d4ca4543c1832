"""Each trainer's settings mean here what they mean there, and what `convert` prints of them trains."""

import os
import re
from pathlib import Path

import pytest

from lit_dreambooth.convert import kinds
from lit_dreambooth.errors import UserError
from tests.convert.converting import convert, convert_files, differences, train

KOHYA_FLUX = """
    pretrained_model_name_or_path = "flux1-dev.safetensors"
    clip_l = "clip_l.safetensors"
    t5xxl = "t5xxl_fp16.safetensors"
    ae = "ae.safetensors"
    train_data_dir = "img"
    resolution = "1024,1024"
    enable_bucket = true
    caption_extension = ".txt"
    network_module = "networks.lora_flux"
    network_dim = 8
    network_args = ["split_qkv=True", "loraplus_lr_ratio=4"]
    network_train_unet_only = true
    timestep_sampling = "shift"
    discrete_flow_shift = 3.1582
    model_prediction_type = "raw"
    guidance_scale = 1.0
    min_snr_gamma = 5
    noise_offset = 0.05
    clip_skip = 2
    max_token_length = 225
    fp8_base = true
    blocks_to_swap = 20
    color_aug = false
"""
KOHYA_SD3 = """sd3_train.py --pretrained_model_name_or_path sd3.safetensors --train_data_dir img --resolution 1024
    --weighting_scheme logit_normal --logit_mean 0.5 --training_shift 2 --optimizer_type adafactor --full_bf16
    --optimizer_args relative_step=False scale_parameter=False --fused_backward_pass --caption_extension .txt"""
KOHYA_LOCON = """train_network.py --pretrained_model_name_or_path m --train_data_dir img --resolution 512 --clip_skip 2
    --network_module networks.lora --network_dim 8 --network_args conv_dim=4 --loss_type huber --huber_schedule constant
    --huber_scale 2 --caption_tag_dropout_rate 0.1 --keep_tokens 1 --optimizer_type DAdaptAdam --learning_rate 1"""
KOHYA_SS = {
    **{"LoRA_type": "LyCORIS/LoKr", "LyCORIS_preset": "attn-mlp", "factor": 4, "sdxl": True, "clip_skip": "2"},
    **{"pretrained_model_name_or_path": "model.safetensors", "train_data_dir": "img", "reg_data_dir": ""},
    **{"max_resolution": "1024,1024", "enable_bucket": True, "bucket_no_upscale": True, "bucket_reso_steps": 64},
    **{"network_dim": 100000, "network_alpha": 1, "conv_dim": 1, "optimizer": "Prodigy", "optimizer_args": "d_coef=2"},
    **{"learning_rate": 1.0, "unet_lr": 1.0, "text_encoder_lr": 0, "lr_scheduler": "cosine", "lr_warmup": "10"},
    **{"epoch": 7, "max_train_steps": "", "max_train_epochs": 0, "train_batch_size": 2, "caption_extension": ".txt"},
    **{"noise_offset_type": "Original", "noise_offset": 0.05, "multires_noise_iterations": 8, "max_timestep": 1000},
    **{"ae": "unused.safetensors", "discrete_flow_shift": 3, "xformers": "sdpa", "color_aug": False, "seed": ""},
    **{
        "sample_prompts": "a sks dog --w 1024 --h 1024",
        "additional_parameters": "--flip_aug",
        "mixed_precision": "bf16",
    },
}
MUSUBI = """accelerate launch --mixed_precision bf16 src/musubi_tuner/zimage_train_network.py --dit z.safetensors
    --vae ae.safetensors --text_encoder qwen.safetensors --network_module networks.lora_zimage --network_dim 32
    --timestep_sampling shift --discrete_flow_shift 2 --weighting_scheme none
    --max_train_epochs 16 --num_timestep_buckets 4"""
MUSUBI_DATA = """
    [general]
    caption_extension = ".txt"
    enable_bucket = true
    [[datasets]]
    image_directory = "img"
    cache_directory = "cache"
    resolution = [1024, 1024]
    num_repeats = 3
    [[datasets]]
    image_directory = "img"
    resolution = 512
    num_repeats = 3
"""
AI_TOOLKIT = """
job: extension
config:
  name: mine
  process:
    - type: sd_trainer
      training_folder: output
      trigger_word: ohwx
      network: {type: lora, linear: 16, linear_alpha: 4, conv: 16}
      datasets:
        - {folder_path: img, token_dropout_rate: 0.05, resolution: [512, 768], shuffle_tokens: false}
      train:
        steps: 2000
        gradient_accumulation_steps: 2
        optimizer: adamw
        optimizer_params: {weight_decay: 1e-4}
        lr: 1e-4
        lr_scheduler: linear
        dtype: bf16
        ema_config: {use_ema: true, ema_decay: 0.99}
      model: {name_or_path: Qwen/Qwen-Image, arch: qwen_image, quantize: true}
      sample: {prompts: ["[trigger] at sea --m 0.5"], width: 1024}
"""
ONE_TRAINER = {
    **{"__version": 10, "training_method": "LORA", "model_type": "STABLE_DIFFUSION_15", "base_model_name": "m"},
    **{"batch_size": 2, "gradient_accumulation_steps": 2, "learning_rate_scaler": "BOTH", "learning_rate": 1e-4},
    **{"epochs": 20, "resolution": "512,768", "layer_filter": "attn1,attn2", "text_encoder_layer_skip": 1},
    **{"loss_weight_fn": "MIN_SNR_GAMMA", "mae_strength": 0.0, "unet": {"train": True, "weight_dtype": "FLOAT_16"}},
    "text_encoder": {
        "train": True,
        "learning_rate": 2e-5,
        "stop_training_after": 30,
        "stop_training_after_unit": "EPOCH",
    },
    "optimizer": {"optimizer": "ADAMW", "beta2": 0.99, "weight_decay": None},
    "concepts": [
        {
            "path": "img",
            "balancing": 2.0,
            "text": {"enable_tag_shuffling": True},
            "image": {"enable_random_flip": True},
        },
        {"path": "other", "enabled": False},
    ],
}
SIMPLE_TUNER = {
    **{"--model_family": "flux2", "--model_flavour": "klein-4b", "--model_type": "lora", "--lora_rank": 8},
    **{"--learning_rate": "1e-4", "--max_train_steps": 100, "--num_train_epochs": 0, "--train_batch_size": 1},
    **{
        "--grad_clip_method": "norm",
        "--max_grad_norm": 0.01,
        "--data_backend_config": "config/b.json",
        "--use_ema": "false",
    },
}
SIMPLE_TUNER_DATA = [
    {
        "id": "a",
        "type": "local",
        "instance_data_dir": "img",
        "repeats": 4,
        "caption_strategy": "textfile",
        "resolution": 768,
    },
    {"id": "text", "type": "local", "dataset_type": "text_embeds", "cache_dir": "cache"},
]
SCRIPT = "--pretrained_model_name_or_path m --instance_data_dir in --instance_prompt sks"
CAPTIONED = "--pretrained_model_name_or_path m --train_data_dir in"

CASES = {
    "kohya's FLUX": (
        "flux",
        {"a_toml": KOHYA_FLUX},
        {"model.text_encoders": ["clip_l.safetensors", "t5xxl_fp16.safetensors"], "model.vae": "ae.safetensors"}
        | {"model.timestep_sampling": "logit_normal", "model.timestep_shift": 3.1582, "model.lora_alpha": 1}
        | {"model.lora_plus_ratio": 4, "model.quantize": "fp8", "model.offload_blocks": "auto"}
        | dict.fromkeys(["model.min_snr_gamma", "model.noise_offset", "model.clip_skip", "model.max_caption_tokens"]),
    ),
    "kohya's SD 3": (
        "sd3",
        {"a": KOHYA_SD3},
        {"model.logit_mean": 0.5, "model.timestep_shift": 2, "model.flow_target": "image", "model.lora_rank": None}
        | {"model.weights_dtype": "auto", "model.step_in_backward": "auto", "model.train_text_encoder": False},
    ),
    "kohya's LoCon": (
        "sd1",
        {"a": KOHYA_LOCON},
        {"model.lora_conv_rank": 4, "model.lora_conv_alpha": 1, "model.clip_skip": 2, "model.huber_c": 0.2}
        | {"data.tag_dropout": 0.1, "model.optimizer": "dadaptation.DAdaptAdam", "model.text_encoder_learning_rate": 1}
        | {"data.caption_field": "caption", "model.lora_start": "uniform"},
    ),
    "kohya_ss": (
        "sdxl",
        {"a_json": KOHYA_SS},
        {"model.adapter": "lokr", "model.lokr_factor": 4, "model.lora_conv_rank": None, "model.clip_skip": None}
        | {"model.train_text_encoder": False, "model.warmup_share": 0.1, "trainer.max_epochs": 7, "model.vae": None}
        | {
            "model.noise_offset": 0.05,
            "data.random_flip": True,
            "samples.prompts": ["a sks dog"],
            "data.upscale": False,
        },
    ),
    "musubi-tuner": (
        "z-image",
        {"a": MUSUBI, "b_toml": MUSUBI_DATA},
        {"model.base": "z.safetensors", "data.resolutions": [512, 1024], "data.repeats": 3, "data.instance_data": "img"}
        | {"model.timestep_shift": 2, "data.stratify_timesteps": True, "trainer.precision": "bf16-mixed"},
    ),
    "ai-toolkit": (
        "qwen-image",
        {"a_yaml": AI_TOOLKIT},
        {"output_dir": "output/mine", "model.lora_alpha": 16, "model.lora_conv_rank": None, "data.trigger": "ohwx"}
        | {
            "data.global_batch_size": 2,
            "trainer.max_steps": 1000,
            "data.resolutions": [512, 768],
            "model.timestep_shift": 1,
        }
        | {
            "model.optimizer_args": {"eps": 1e-6, "weight_decay": 1e-4},
            "model.ema_decay": 0.99,
            "model.quantize": "fp8",
        }
        | {"model.lr_schedule_args": {"total_iters": 1000}, "samples.prompts": ["ohwx at sea"]},
    ),
    "OneTrainer": (
        "sd1",
        {"a_json": ONE_TRAINER},
        {"model.learning_rate": 2e-4, "model.text_encoder_learning_rate": 4e-5, "model.warmup_steps": 100}
        | {
            "model.lora_alpha": 1,
            "model.lora_targets": ["*attn1*", "*attn2*", *kinds.TEXT_LAYERS],
            "model.clip_skip": 2,
        }
        | {"data.instance_data": "img", "data.repeats": 2, "data.keep_tags": 1, "data.random_crop": True}
        | {"trainer.max_epochs": 10, "data.global_batch_size": 4, "model.min_snr_gamma": 5, "data.masks": "none"}
        | {"model.optimizer_args": {"betas": [0.9, 0.99], "eps": 1e-8, "weight_decay": 0.01}},
    ),
    "SimpleTuner": (
        "flux2-klein",
        {"a_json": SIMPLE_TUNER, "b_json": SIMPLE_TUNER_DATA},
        {"model.base": "black-forest-labs/FLUX.2-klein-base-4B", "data.repeats": 5, "data.resolution": 768}
        | {
            "model.lora_dropout": 0.1,
            "data.caption_dropout": 0.1,
            "model.timestep_shift": 3,
            "model.max_grad_norm": 0.01,
        },
    ),
    "text_to_image_lora": (
        "sd1",
        {"a": f"train_text_to_image_lora.py {CAPTIONED}"},
        {"model.lora_rank": 4, "data.global_batch_size": 16, "trainer.max_epochs": 100, "model.learning_rate": 1e-4},
    ),
    "text_to_image_sdxl": (
        "sdxl",
        {"a": f"train_text_to_image_sdxl.py {CAPTIONED} --proportion_empty_prompts .2"},
        {"model.lora_rank": None, "data.resolution": 1024, "data.caption_dropout": 0.2},
    ),
    "dreambooth_lora_krea2": (
        "krea2",
        {"a": f"train_dreambooth_lora_krea2.py {SCRIPT} --use_aspect_ratio_buckets"},
        {"model.lora_rank": 32, "model.learning_rate": 3e-4, "model.timestep_shift": 1, "data.buckets": None},
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_a_trainers_settings_keep_their_meaning_and_train(tiny_base, mixed_photos, tmp_path, name):
    family, files, expected = CASES[name]
    found, text = convert(tmp_path, **files)
    assert {key: found.get(key) for key in expected} == expected
    assert differences(text) == "" and "color_aug" not in text and "mae_strength" not in text
    train(found, text, family, tiny_base, mixed_photos, tmp_path)


@pytest.mark.parametrize(
    ("files", "said"),
    [
        ({"a_toml": KOHYA_FLUX.replace('"raw"', '"sigma_scaled"')}, "model_prediction_type sigma_scaled"),
        ({"a_toml": KOHYA_FLUX.replace('"split_qkv=True", ', "")}, "q, k and v share one adapter"),
        ({"a": KOHYA_LOCON.replace("512", "$RES")}, "resolution $RES: only a shell knows"),
        ({"a": f"train_dreambooth.py {SCRIPT} --resolution=$RES"}, "--resolution $RES: only a shell knows"),
        ({"a": f"{KOHYA_LOCON} --text_encoder_lr 0.5"}, "this optimizer takes one rate"),
        ({"a_json": KOHYA_SS | {"LoRA_type": "LyCORIS/LoHa", "network_dim": 8}}, "(loha): a plain LoRA"),
        ({"a_json": KOHYA_SS | {"noise_offset_type": "Multires"}}, "multires_noise_iterations 8"),
        ({"a_yaml": AI_TOOLKIT.replace("optimizer: adamw", "optimizer: automagic")}, "AdamW stands in"),
        ({"a_yaml": AI_TOOLKIT.replace("steps: 2000", "do_cfg: true")}, "train.do_cfg: it has no counterpart"),
        ({"a_yaml": AI_TOOLKIT.replace("token_dropout", "caption_dropout")}, "a dropped caption keeps the trigger"),
        ({"a_json": ONE_TRAINER | {"epochs": 40}}, "text_encoder.stop_training_after 30"),
        ({"a_json": ONE_TRAINER | {"max_noising_strength": 0.8}}, "all timesteps train"),
        (
            {"a_json": SIMPLE_TUNER | {"--grad_clip_method": "value"}, "b_json": SIMPLE_TUNER_DATA},
            "grad_clip_method value",
        ),
        ({"a": f"train_dreambooth_lora_flux2_klein.py {SCRIPT}"}, "--text_encoder_out_layers [10, 20, 30]"),
    ],
)
def test_what_would_train_differently_is_said_first(tmp_path, files, said):
    assert said in differences(convert(tmp_path, **files)[1])


@pytest.mark.parametrize(
    ("files", "said"),
    [
        ({"a_toml": KOHYA_FLUX + 'model_type = "other"'}, "These settings train other"),
        ({"a": f"{KOHYA_LOCON} --network_train_text_encoder_only"}, "the denoiser always trains"),
        ({"a": f"{KOHYA_LOCON} --network_dim 20000"}, "cannot run: model.lora_rank is 20000"),
        ({"a": f"{KOHYA_LOCON} --loss_type log"}, "cannot run: model.loss is log"),
        ({"a_json": KOHYA_SS | {"token_string": "x"}}, "a textual inversion"),
        ({"a": MUSUBI, "b_toml": MUSUBI_DATA + 'control_directory = "c"'}, "with control images"),
        ({"a_yaml": AI_TOOLKIT.replace("arch: qwen_image", "arch: wan21")}, "These settings train wan21"),
        ({"a_json": ONE_TRAINER | {"training_method": "EMBEDDING"}}, "OneTrainer's EMBEDDING"),
        ({"a_json": SIMPLE_TUNER}, "config/b.json is named, but is not here"),
        ({"a_json": SIMPLE_TUNER_DATA}, "Give its main config too"),
        ({"a_json": ONE_TRAINER, "b_yaml": AI_TOOLKIT}, "two different trainers"),
        ({"a_json": '{"model_family": "flux",}'}, "has a syntax error at line 1"),
        ({"a_toml": "[general]"}, "a.toml holds no settings"),
        ({"a_env": "export MODEL_FAMILY=flux\nexport MODEL_NAME=m"}, "Give its config.json"),
    ],
)
def test_what_cannot_train_here_is_refused_with_the_reason(tmp_path, files, said):
    with pytest.raises(UserError, match=re.escape(said)):
        convert(tmp_path, **files)


@pytest.mark.parametrize("trains", [False, True])
@pytest.mark.parametrize("is_sdxl", [False, True])
def test_kohya_ss_fine_tuning_trains_the_text_encoder_when_asked(tmp_path, is_sdxl, trains):
    preset = {"max_resolution": "512,512", "create_buckets": True, "sdxl_checkbox": is_sdxl}
    found, text = convert(tmp_path, a_json=preset | {"train_text_encoder": trains})
    assert found["model.train_text_encoder"] == trains and "train_text_encoder" not in differences(text)


def test_the_first_lines_also_go_to_the_terminal(command, tmp_path):
    convert(tmp_path, a_json=ONE_TRAINER | {"concepts": None, "mae_strength": 1})
    result = command("convert", tmp_path / "a.json").wait().succeeded()
    assert "mae_strength" in differences(result.stdout)
    assert "mae_strength" in result.stderr and "add --data.instance_data FOLDER" in result.stderr


PUBLIC = sorted(Path(os.environ["PUBLIC_CONFIGS"]).glob("*/*")) if "PUBLIC_CONFIGS" in os.environ else []


@pytest.mark.parametrize("folder", PUBLIC, ids=lambda folder: f"{folder.parent.name}/{folder.name}")
def test_a_public_config_trains_or_is_refused(tiny_base, mixed_photos, tmp_path, folder):
    """PUBLIC_CONFIGS holds FAMILY/NAME/FILES, where FAMILY is a small model's name, or `refused`."""
    files = sorted(folder.iterdir())
    if folder.parent.name == "refused":
        with pytest.raises(UserError, match=r"does not take|always trains"):
            convert_files(files)
    else:
        train(*convert_files(files), folder.parent.name, tiny_base, mixed_photos, tmp_path)
