"""A converted config trains the images, the captions and the parts that the other trainer would."""

import json
import re
from pathlib import Path

import pytest
import yaml
from PIL import Image
from safetensors.torch import load_file

from lit_dreambooth import DreamBoothDataModule
from lit_dreambooth.convert import kinds
from lit_dreambooth.data.ranks import OneRank
from lit_dreambooth.errors import UserError
from tests.convert.converting import convert, differences, train

NETWORK = "train_network.py --network_module networks.lora --resolution 32"
FLUX_NETWORK = "flux_train_network.py --network_module networks.lora_flux --model_prediction_type raw"
MUSUBI = "zimage_train_network.py --network_module networks.lora_zimage"
DREAMBOOTH = "--instance_data_dir img --instance_prompt sks"
GUI_LORA = {"LoRA_type": "Standard", "max_resolution": "512,512", "learning_rate": 1e-4}
GUI_DREAMBOOTH = {"max_resolution": "512,512", "learning_rate": 1e-5, "reg_data_dir": "reg"}


def kohya(*subsets, command=NETWORK):
    rows = ", ".join(
        "{" + ", ".join(f"{key} = {json.dumps(value)}" for key, value in row.items()) + "}" for row in subsets
    )
    return {"a": command, "b_toml": f'[[datasets]]\ncaption_extension = ".txt"\nsubsets = [{rows}]'}


def musubi(folder="img"):
    return {"a": MUSUBI, "b_toml": f'[[datasets]]\nimage_directory = "{folder}"\ncaption_extension = ".txt"'}


def ai_toolkit(arch="sd1", datasets=({"folder_path": "img"},), **process):
    process = {"type": "sd_trainer", "model": {"arch": arch}, "network": {"linear": 4}, **process}
    job = {"job": "extension", "config": {"name": "mine", "process": [process | {"datasets": list(datasets)}]}}
    return {"a_yaml": yaml.safe_dump(job)}


def typed_trigger(word):
    return {"a_yaml": ai_toolkit(trigger_word="WORD")["a_yaml"].replace("WORD", word)}


def one_trainer(*concepts, **settings):
    return {"a_json": {"training_method": "LORA", "concepts": list(concepts or [{"path": "img"}]), **settings}}


def simple_tuner(*backends, **settings):
    usual = {"type": "local", "instance_data_dir": "img", "caption_strategy": "textfile"}
    return {
        "a_json": {"model_family": "sdxl", "model_type": "lora", **settings},
        "b_json": [usual | backend for backend in backends or [{}]],
    }


@pytest.fixture
def folders(tmp_path, monkeypatch):
    """Each image's caption is its own name. The caption files of another ending must never be read."""
    monkeypatch.chdir(tmp_path)
    names = ["img/kept", "img/rejects/blurred", "img/5_trip/far", "more/other", "more/old/stale", "reg/dog"]
    for number, name in enumerate([*names, "reg/rejects/cat", "reg2/horse"]):
        path = Path(f"{name}.png")
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (32, 32), (number, 0, 0)).save(path)
        path.with_suffix(".txt").write_text(path.stem)
        path.with_suffix(".caption").write_text("from another tool")
    Path("bare").mkdir()
    Image.new("RGB", (32, 32)).save("bare/a.png")
    Path("prompt.txt").write_text("sks dog\n")


def indexed(tmp_path, files):
    _, text = convert(tmp_path, **files)
    keys = yaml.safe_load(text)["data"] | {"resolution": 32, "cache_dir": str(tmp_path / "cache")}
    data = DreamBoothDataModule(**keys)
    data.check()
    data.index(resolution=32, size_multiple=8, seed=0, ranks=OneRank())
    return data


def epoch(samples):
    return sorted(str(samples.caption(n)) for n in range(len(samples)) for _ in range(samples.repeats[n]))


TOP = ["kept"]
ALL = ["blurred", "far", "kept"]
EPOCHS = {
    "kohya": (kohya({"image_dir": "img", "class_tokens": "sks dog"}), TOP),
    "kohya, 0 repeats": (kohya({"image_dir": "img"}, {"image_dir": "more", "num_repeats": 0}), TOP),
    "kohya, 0 repeats by default": (
        kohya({"image_dir": "img", "num_repeats": 2}, {"image_dir": "more"}, command=f"{NETWORK} --dataset_repeats 0"),
        TOP * 2,
    ),
    "kohya's default ending": (
        {"a": NETWORK, "b_toml": '[[datasets]]\nsubsets = [{image_dir = "img"}]'},
        ["from another tool"],
    ),
    "kohya's folder names": ({"a": f"{NETWORK} --train_data_dir img --caption_extension .txt"}, ["far"] * 5),
    "musubi-tuner": (musubi(), TOP),
    "OneTrainer": (one_trainer(), TOP),
    "OneTrainer, with subfolders": (one_trainer({"path": "img", "include_subdirectories": True}), ALL),
    "OneTrainer, both ways": (
        one_trainer({"path": "img", "include_subdirectories": False}, {"path": "more", "include_subdirectories": True}),
        ["kept", "other", "stale"],
    ),
    "OneTrainer, balanced to 0": (one_trainer({"path": "img"}, {"path": "more", "balancing": 0}), TOP),
    "OneTrainer, one prompt": (
        one_trainer({"path": "bare", "text": {"prompt_source": "concept", "prompt_path": "prompt.txt"}}),
        ["sks dog"],
    ),
    "ai-toolkit": (ai_toolkit(datasets=[{"folder_path": "img", "default_caption": "sks dog", "num_repeats": 0}]), ALL),
    "ai-toolkit, no text encoder": (
        ai_toolkit(
            datasets=[{"folder_path": "bare", "default_caption": "a dog"}],
            trigger_word="sks",
            train={"unload_text_encoder": True},
        ),
        ["sks"],
    ),
    "ai-toolkit, no captions": (ai_toolkit(datasets=[{"folder_path": "bare"}], trigger_word="sks"), ["sks"]),
    "kohya, no captions": (kohya({"image_dir": "bare", "class_tokens": "sks dog"}), ["sks dog"]),
    "ai-toolkit, cached text": (ai_toolkit(train={"unload_text_encoder": True, "cache_text_embeddings": True}), ALL),
    "ai-toolkit, a quoted number": (typed_trigger('"0123"'), [f"0123, {name}" for name in ALL]),
    "ai-toolkit, its name": (typed_trigger('"[name]"'), [f"mine, {name}" for name in ALL]),
    "SimpleTuner": (simple_tuner({"instance_prompt": "sks dog"}, {"instance_data_dir": "more", "probability": 0}), ALL),
    "SimpleTuner, its prompt": (
        simple_tuner({"caption_strategy": "instanceprompt", "instance_prompt": "sks", "instance_data_dir": "bare"}),
        ["sks"],
    ),
    "SimpleTuner, prepended": (
        simple_tuner({"prepend_instance_prompt": True, "instance_prompt": "sks"}),
        [f"sks, {name}" for name in ALL],
    ),
    "diffusers, a data set": (
        {"a": "train_dreambooth_lora_sdxl.py --dataset_name ./bare --instance_prompt sks"},
        ["sks"],
    ),
    "diffusers, a column": (
        {"a": "train_dreambooth_lora_sdxl.py --dataset_name img --instance_prompt 'sks dog' --caption_column txt"},
        ALL,
    ),
}


@pytest.mark.parametrize("name", EPOCHS)
def test_an_epoch_has_the_other_trainers_images_and_captions(folders, tmp_path, name):
    files, expected = EPOCHS[name]
    assert epoch(indexed(tmp_path, files).instances) == expected


def test_each_of_kohyas_class_folders_trains_without_its_subfolders(folders, tmp_path):
    classes = [{"image_dir": folder, "is_reg": True, "class_tokens": folder} for folder in ("reg", "reg2")]
    unused = {"image_dir": "more", "is_reg": True, "num_repeats": 0}
    data = indexed(tmp_path, kohya({"image_dir": "img"}, unused, *classes))
    assert epoch(data.classes) == ["dog", "horse"]


@pytest.mark.parametrize(("files", "missing"), [(musubi(), "img/kept"), (simple_tuner(), "img/rejects/blurred")])
def test_an_image_that_is_left_out_for_its_missing_caption_is_refused(folders, tmp_path, files, missing):
    Path("img/rejects/blurred.txt").unlink()
    Path(f"{missing}.txt").unlink(missing_ok=True)
    with pytest.raises(UserError, match=f"{missing}.png has no .txt file"):
        convert(tmp_path, **files)


@pytest.mark.parametrize(
    "files",
    [
        one_trainer({"path": "img", "text": {"prompt_source": "concept", "prompt_path": "prompt.txt"}}),
        ai_toolkit(trigger_word="sks", train={"unload_text_encoder": True}),
        simple_tuner({"caption_strategy": "instanceprompt", "instance_prompt": "sks"}),
        simple_tuner(only_instance_prompt=True, instance_prompt="sks"),
        {"a": "train_dreambooth_lora_sdxl.py --dataset_name ./img --instance_prompt sks"},
        {"a": NETWORK, "b_toml": '[[datasets]]\nsubsets = [{image_dir = "img", class_tokens = "sks"}]'},
    ],
)
def test_a_caption_that_the_other_trainer_does_not_read_is_refused(folders, tmp_path, files):
    Path("img/kept.caption").unlink()
    with pytest.raises(UserError, match=r"does not read (\./)?img/kept\.txt"):
        convert(tmp_path, **files)
    Path("img").rename("elsewhere")
    assert "reads no other captions" in " ".join(convert(tmp_path, **files)[1].replace("#", "").split())


def test_musubi_tuners_subfolders_need_no_captions(folders, tmp_path):
    Path("img/rejects/blurred.txt").unlink()
    assert "leaves out" not in convert(tmp_path, **musubi())[1]
    assert "leaves out images that have no .txt" in convert(tmp_path, **musubi("elsewhere"))[1]


def sampled(arch, **sample):
    return ai_toolkit(arch, sample={"prompts": ["a dog"], **sample})


ABSENT = object()
TEXT = "model.train_text_encoder"
VALUES = [
    ({"a": f"train_dreambooth.py {DREAMBOOTH} --seed 0"}, {"seed_everything": 0, "data.subfolders": False}),
    ({"a": "train_text_to_image.py --train_data_dir img"}, {"data.subfolders": True, "data.caption_field": "text"}),
    ({"a": f"{NETWORK} --seed 0 --min_snr_gamma 0"}, {"seed_everything": 0, "model.min_snr_gamma": ABSENT}),
    (ai_toolkit("sd2"), {"model.prediction_type": "epsilon"}),
    ({"a": f"{NETWORK} --v2"}, {"model.prediction_type": "epsilon"}),
    ({"a": f"{NETWORK} --v2 --v_parameterization"}, {"model.prediction_type": "v_prediction"}),
    (
        one_trainer(model_type="STABLE_DIFFUSION_21", base_model_name="m.safetensors"),
        {"model.prediction_type": "v_prediction"},
    ),
    ({"a": f"{NETWORK} --learning_rate 0 --unet_lr 1e-4"}, {TEXT: False, "model.learning_rate": 1e-4}),
    ({"a": f"{NETWORK} --text_encoder_lr 0"}, {TEXT: False, "model.lora_targets": kinds.UNET_LAYERS}),
    ({"a": f"sdxl_{NETWORK} --text_encoder_lr 1e-5 0"}, {TEXT: True, "model.text_encoder_learning_rate": 1e-5}),
    ({"a": f"sdxl_{NETWORK} --text_encoder_lr 0 1e-5"}, {TEXT: False}),
    ({"a": f"{NETWORK} --network_alpha 0 --network_dim 8"}, {"model.lora_alpha": 8}),
    ({"a": f"{NETWORK} --network_args conv_dim=8 conv_alpha=0"}, {"model.lora_conv_alpha": 8}),
    (
        {"a": "train_network.py --network_module lycoris.kohya --network_args conv_dim=0"},
        {"model.lora_conv_rank": ABSENT},
    ),
    (
        {
            "a": f"{FLUX_NETWORK} --network_train_unet_only "
            "--network_args train_double_block_indices=0 train_single_block_indices=2-3,7"
        },
        {"model.lora_targets": ["transformer_blocks.0.*", *(f"single_transformer_blocks.{n}.*" for n in (2, 3, 7))]},
    ),
    (
        {"a": f"{MUSUBI} --dit z_turbo.safetensors --base_weights a.safetensors"},
        {"model.frozen_lora": ["a.safetensors"], "model.train_distilled": ABSENT},
    ),
    ({"a": f"{MUSUBI} --base_weights a.safetensors --base_weights_multiplier 0"}, {"model.frozen_lora": ABSENT}),
    ({"a": f"{MUSUBI} --dit z_turbo.safetensors"}, {"model.train_distilled": True}),
    ({"a": f"{MUSUBI} --dit turbo/z.safetensors"}, {"model.train_distilled": ABSENT}),
    (simple_tuner(model_family="flux2"), {"model.train_distilled": ABSENT}),
    ({"a_json": GUI_LORA | {"max_grad_norm": 0, "seed": 0}}, {"model.max_grad_norm": 1, "seed_everything": ABSENT}),
    (
        {"a_json": GUI_LORA | {"LoRA_type": "LyCORIS/LoCon", "conv_dim": 0, "network_dim": 8}},
        {"model.lora_conv_rank": ABSENT},
    ),
    (
        {
            "a_json": GUI_LORA
            | {"LoRA_type": "Flux1", "flux1_checkbox": True, "unet_lr": 1e-4, "train_double_block_indices": "none"}
        },
        {"model.lora_targets": ["single_transformer_blocks.*"]},
    ),
    (
        {"a_json": GUI_DREAMBOOTH | {"max_grad_norm": 0, "prior_loss_weight": 0}},
        {"model.max_grad_norm": None, "model.prior_loss_weight": 0},
    ),
    ({"a_json": GUI_DREAMBOOTH | {"flux1_checkbox": True, "guidance_scale": 0}}, {"model.guidance": 0}),
    (
        {"a": f"train_dreambooth_lora_sdxl.py {DREAMBOOTH} --train_text_encoder --text_encoder_lr 0"},
        {TEXT: True, "model.text_encoder_learning_rate": 1e-4},
    ),
    (
        {"a": f"train_dreambooth_lora_flux_advanced.py {DREAMBOOTH} --train_text_encoder --text_encoder_lr 0"},
        {TEXT: ABSENT},
    ),
    (
        {"a": f"train_dreambooth_lora_sdxl_advanced.py {DREAMBOOTH} --train_text_encoder --train_text_encoder_frac 0"},
        {TEXT: ABSENT},
    ),
    (
        {"a": f"train_dreambooth_lora_sd3.py {DREAMBOOTH} --lora_blocks 0 --lora_layers attn.to_q"},
        {"model.lora_targets": ["transformer_blocks.0.attn.to_q"]}
        | {"model.timestep_sampling": "logit_normal", "model.logit_mean": 0, "model.logit_std": 1},
    ),
    (
        {"a": f"train_dreambooth_lora_z_image.py {DREAMBOOTH}"},
        {"model.timestep_sampling": "uniform", "model.timestep_shift": None},
    ),
    (one_trainer(text_encoder={"learning_rate": 0}), {TEXT: ABSENT}),
    (one_trainer(text_encoder={"stop_training_after": 0}), {TEXT: ABSENT}),
    (one_trainer(learning_rate=0, unet={"learning_rate": 1e-4}), {TEXT: ABSENT, "model.learning_rate": 1e-4}),
    (
        one_trainer(model_type="QWEN", base_model_name="a/b", transformer={"model_name": "t.safetensors"}),
        {"model.base": "t.safetensors", "model.base_config": "a/b"},
    ),
    (simple_tuner(train_text_encoder=True, text_encoder_lr=0, seed=0), {TEXT: ABSENT, "seed_everything": ABSENT}),
    (simple_tuner(learning_rate=1e-4, lr_scale=True, lr_scale_sqrt=True), {"model.learning_rate": 2e-4}),
    (simple_tuner({"disable_multiline_split": True}), {"data.caption_lines": "space"}),
    (
        ai_toolkit(train={"lr": 1e-4, "unet_lr": 0, "text_encoder_lr": 1e-5, "train_text_encoder": True}),
        {"model.learning_rate": 1e-4, "model.text_encoder_learning_rate": 1e-4},
    ),
    (ai_toolkit(network={"linear": 8, "linear_alpha": 0}), {"model.lora_alpha": 8}),
    (
        ai_toolkit(training_seed=0, save={"save_every": 0, "max_step_saves_to_keep": 0}),
        {"seed_everything": 0, "checkpoint_every": None, "keep_checkpoints": 1_000_000},
    ),
    (ai_toolkit("flux", train={"cfg_scale": 3.5}), {"model.guidance": 3.5}),
    (ai_toolkit(datasets=[{"folder_path": "img", "alpha_mask": True}]), {"data.masks": "alpha"}),
    (
        ai_toolkit(model={"arch": "zimage", "name_or_path": "z.safetensors", "extras_name_or_path": "a/b"}),
        {"model.base_config": "a/b"},
    ),
    (
        ai_toolkit(model={"arch": "qwen_image_2", "name_or_path": "Comfy-Org/Qwen-Image-2.1"}),
        {"model.base": "Qwen/Qwen-Image-2.1"},
    ),
    (sampled("zimage:turbo", guidance_scale=1), {"samples.guidance_scale": 0}),
    (sampled("zimage", guidance_scale=0), {"samples.guidance_scale": 0}),
    (sampled("krea2", guidance_scale=4), {"samples.guidance_scale": 3}),
    (sampled("krea2"), {"samples.guidance_scale": 6}),
    (sampled("flux3", guidance_scale=1), {"samples.guidance_scale": 1}),
    (sampled("flux", guidance_scale=0), {"samples.guidance_scale": 0}),
]


@pytest.mark.parametrize(("files", "expected"), VALUES)
def test_a_value_means_what_it_does_in_that_trainer(tmp_path, files, expected):
    found, _ = convert(tmp_path, **files)
    assert {key: found.get(key, ABSENT) for key in expected} == expected


FROZEN = "is 0, which leaves the denoiser frozen"
ONE_ENCODER = "one text encoder trains and the other is frozen"


@pytest.mark.parametrize(
    ("files", "said"),
    [
        ({"a": f"{NETWORK} --learning_rate 1e-4 --unet_lr=0"}, f"unet_lr {FROZEN}"),
        ({"a": f"{NETWORK} --unet_lr=0 --optimizer_type Adafactor"}, f"unet_lr {FROZEN}"),
        ({"a": "sdxl_train.py --learning_rate 0 --train_text_encoder --learning_rate_te1 1e-6"}, FROZEN),
        ({"a_json": GUI_DREAMBOOTH | {"learning_rate": 0, "learning_rate_te": 1e-6}}, FROZEN),
        ({"a": f"train_dreambooth.py {DREAMBOOTH} --learning_rate 0"}, FROZEN),
        (one_trainer(unet={"learning_rate": 0}), FROZEN),
        (simple_tuner(learning_rate=0), FROZEN),
        (ai_toolkit(train={"lr": 0}), FROZEN),
        ({"a": "sdxl_train.py --train_text_encoder --learning_rate_te2 0"}, ONE_ENCODER),
        (one_trainer(model_type="STABLE_DIFFUSION_XL_10_BASE", text_encoder_2={"train": False}), ONE_ENCODER),
        ({"a": f"{NETWORK} --network_dim 0"}, "model.lora_rank is 0"),
        ({"a": f"{NETWORK} --max_train_steps 0"}, "trainer.max_steps is 0"),
        ({"a": f"{NETWORK} --max_train_epochs 0"}, "trainer.max_epochs is 0"),
        ({"a": f"{FLUX_NETWORK} --timestep_sampling sigmoid --sigmoid_scale 0"}, "model.logit_std is 0"),
        ({"a": f"train_dreambooth_lora.py {DREAMBOOTH} --rank 0"}, "model.lora_rank is 0"),
        ({"a": f"train_dreambooth_lora_sdxl.py {DREAMBOOTH} --repeats 0"}, "data.repeats is 0"),
        ({"a": f"train_dreambooth.py {DREAMBOOTH} --max_train_steps 0"}, "trainer.max_steps is 0"),
        (one_trainer(lora_alpha=0), "model.lora_alpha is 0"),
        (one_trainer(clip_grad_norm=0), "model.max_grad_norm is 0"),
        (ai_toolkit(network={"linear": 0}), "model.lora_rank is 0"),
        (typed_trigger("0123"), "trigger_word is read as 83, which is no text, and ai-toolkit stops at it too. Put"),
        (typed_trigger("1.10"), "trigger_word is read as 1.1,"),
        (typed_trigger("2024-01-01"), "Put the value in quotes"),
        (ai_toolkit(datasets=[{"folder_path": 83}]), "folder_path is read as 83"),
    ],
)
def test_what_would_train_other_parts_or_nothing_is_refused(tmp_path, files, said):
    with pytest.raises(UserError, match=re.escape(said)):
        convert(tmp_path, **files)


@pytest.mark.parametrize("argument", ["mid_lr_weight", "img_mlp_dim"])
def test_a_zero_that_leaves_layers_out_is_not_passed_over(tmp_path, argument):
    assert argument in differences(convert(tmp_path, a=f"{NETWORK} --network_args {argument}=0")[1])


def adapted_blocks(run):
    names = load_file(run / "model/pytorch_lora_weights.safetensors")
    return {re.split(r"\.\d", name.removeprefix("transformer."))[0] for name in names}


FLUX3_BLOCKS = {"mode_blocks.image", "txt_mode_blocks", "single_transformer_blocks"}


@pytest.mark.parametrize(
    ("family", "files", "blocks"),
    [
        ("flux3-klein", ai_toolkit("flux3"), FLUX3_BLOCKS),
        ("flux3-klein", {"a": f"train_dreambooth_lora_flux3_klein.py {DREAMBOOTH}"}, FLUX3_BLOCKS),
        ("qwen-image-21", ai_toolkit("qwen_image_2"), {"transformer_blocks"}),
        ("qwen-image-21", {"a": f"train_dreambooth_lora_qwenimage21.py {DREAMBOOTH}"}, {"transformer_blocks"}),
        (
            "krea2",
            ai_toolkit("krea2"),
            {"transformer_blocks", "text_fusion.layerwise_blocks", "text_fusion.refiner_blocks"},
        ),
    ],
)
def test_the_newer_families_train_the_same_blocks(tiny_base, mixed_photos, tmp_path, family, files, blocks):
    found, text = convert(tmp_path, **files)
    assert differences(text) == ""
    train(found, text, family, tiny_base, mixed_photos, tmp_path)
    assert adapted_blocks(tmp_path / "run") == blocks
