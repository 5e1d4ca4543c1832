"""The three trainers' settings for edit models, and for Chroma and Anima."""

import re

import pytest

from lit_dreambooth.errors import UserError
from tests.convert.converting import convert, differences, train
from tests.running import report

EDIT = "Qwen/Qwen-Image-Edit"
KONTEXT = "black-forest-labs/FLUX.1-Kontext-dev"


def ai_toolkit(architecture, base, control, sample=None):
    process = {"type": "sd_trainer", "model": {"arch": architecture, "name_or_path": base}, "network": {"linear": 2}}
    process |= {"datasets": [{"folder_path": "after", **control}], "sample": sample or {}}
    return {"a_json": {"job": "extension", "config": {"name": "mine", "process": [process]}}}


def musubi(script, flags="", data='control_directory = "before"'):
    module = "flux" if "kontext" in script else script
    command = f"{script}_train_network.py --dit m.safetensors --network_module networks.lora_{module} {flags}"
    data_set = f'[general]\ncaption_extension = ".txt"\n[[datasets]]\nimage_directory = "after"\n{data}'
    return {"a": command, "b_toml": data_set}


def simple_tuner(family, flavour, kinds=("reference_strict",), **more):
    names = ["before", "other"][: len(kinds)]
    data = [{"id": "after", "type": "local", "instance_data_dir": "after", "conditioning_data": names}]
    for name, kind in zip(names, kinds, strict=True):
        data.append({"id": name, "dataset_type": "conditioning", "conditioning_type": kind, "instance_data_dir": name})
    settings = {"model_family": family, "model_flavour": flavour, "model_type": "lora", "caption_strategy": "textfile"}
    return {"a_json": settings | more, "b_json": data}


BOTH = ["before", "other"]
TWO = ("reference_strict", "reference_loose")
CASES = {
    "ai-toolkit, Kontext": (ai_toolkit("flux_kontext", KONTEXT, {"control_path": "before"}), KONTEXT, None, "before"),
    "ai-toolkit, a list": (
        ai_toolkit("qwen_image_edit_plus", None, {"control_path": BOTH}),
        f"{EDIT}-2509",
        None,
        BOTH,
    ),
    "ai-toolkit, numbered": (
        ai_toolkit(
            "qwen_image_edit_plus:2511", "a_2511.safetensors", {"control_path_1": "before", "control_path_3": "other"}
        ),
        *("a_2511.safetensors", f"{EDIT}-2511", BOTH),
    ),
    "ai-toolkit, klein": (ai_toolkit("flux2_klein_4b", "a/b", {"control_path": ["before"]}), "a/b", None, "before"),
    "ai-toolkit, Chroma": (ai_toolkit("chroma", "lodestones/Chroma", {}), "lodestones/Chroma1-HD", None, None),
    "ai-toolkit, Anima": (ai_toolkit("anima", "a/b", {}), "a/b", None, None),
    "musubi, --edit": (musubi("qwen_image", "--edit"), "m.safetensors", EDIT, "before"),
    "musubi, --edit_plus": (musubi("qwen_image", "--edit_plus"), "m.safetensors", f"{EDIT}-2509", "before"),
    "musubi, 2511": (
        musubi("qwen_image", "--edit --model_version edit-2511"),
        "m.safetensors",
        f"{EDIT}-2511",
        "before",
    ),
    "musubi, Kontext": (musubi("flux_kontext"), "m.safetensors", KONTEXT, "before"),
    "musubi, FLUX.2": (musubi("flux_2", "--model_version klein-base-4b"), "m.safetensors", None, "before"),
    "SimpleTuner, Kontext": (simple_tuner("flux", "kontext"), KONTEXT, None, "before"),
    "SimpleTuner, combined": (
        simple_tuner("qwen_image", "edit-v3", TWO, conditioning_multidataset_sampling="combined"),
        *(f"{EDIT}-2511", None, BOTH),
    ),
    "SimpleTuner, Chroma": (simple_tuner("chroma", "hd", ()), "lodestones/Chroma1-HD", None, None),
}


@pytest.mark.parametrize(("files", "base", "config", "references"), CASES.values(), ids=CASES)
def test_the_model_and_the_references_carry_over(tmp_path, files, base, config, references):
    found, text = convert(tmp_path, **files)
    keys = ("model.base", "model.base_config", "data.instance_data", "data.reference_data")
    assert [found.get(key) for key in keys] == [base, config, "after", references]
    assert not re.search("control|conditioning|edit|model_version", differences(text))
    assert not found.get("model.train_text_encoder")


@pytest.mark.parametrize(
    ("name", "family"),
    [
        *(("ai-toolkit, a list", "qwen-image-edit-2509"), ("musubi, Kontext", "flux-kontext")),
        *(("SimpleTuner, Kontext", "flux-kontext"), ("ai-toolkit, Anima", "anima"), ("SimpleTuner, Chroma", "chroma")),
    ],
)
@pytest.mark.slow(but=["musubi*"])
def test_what_is_printed_trains(tiny_base, mixed_photos, tmp_path, name, family):
    files, *_, references = CASES[name]
    small = {"data.reference_data": references and mixed_photos, "model.base_config": None}
    train(*convert(tmp_path, **files), family, tiny_base, mixed_photos, tmp_path, **small)
    assert report(tmp_path / "run")["steps"] == 2


def test_ai_toolkits_samples_keep_their_references(tmp_path):
    listed = [{"prompt": "join", "ctrl_img_1": "a.png", "ctrl_img_2": "b.png"}, {"prompt": "snow", "ctrl_img": "c.png"}]
    files = ai_toolkit(
        "qwen_image_edit_plus", None, {"control_path": BOTH}, {"samples": [*listed, {"prompt": "a cat"}]}
    )
    assert convert(tmp_path, **files)[0]["samples.references"] == [["a.png", "b.png"], ["c.png"], []]
    files = ai_toolkit("flux_kontext", None, {}, {"prompts": ["smile --ctrl_img my photos/a.jpg --w 512"]})
    found, _ = convert(tmp_path, **files)
    assert (found["samples.prompts"], found["samples.references"]) == (["smile"], [["my photos/a.jpg"]])


def test_simple_tuners_masks_and_random_references(tmp_path):
    found, _ = convert(tmp_path, **simple_tuner("flux2", "klein-4b", ("reference_loose", "mask")))
    assert (found["data.reference_data"], found["data.mask_data"]) == ("before", "other")
    found, text = convert(tmp_path, **simple_tuner("flux2", "klein-4b", TWO))
    assert found["data.reference_data"] == "before" and "sampling random" in differences(text)


def test_musubis_own_size_for_references_is_a_difference(tmp_path):
    files = musubi("flux_2", data='control_directory = "before"\nno_resize_control = true')
    assert "no_resize_control: a reference is scaled" in differences(convert(tmp_path, **files)[1])


def test_kohyas_chroma_has_no_clip_and_no_guidance(tmp_path):
    command = """flux_train_network.py --pretrained_model_name_or_path c.safetensors --model_type chroma
        --t5xxl t5.safetensors --network_module networks.lora_flux --guidance_scale 0.0 --apply_t5_attn_mask
        --train_data_dir img"""
    found, text = convert(tmp_path, a=command)
    assert found["model.text_encoders"] == ["t5.safetensors"] and "model.guidance" not in found
    assert "attn_mask" not in differences(text) and not found.get("model.train_text_encoder")


@pytest.mark.parametrize(
    ("files", "said"),
    [
        (ai_toolkit("flux", "a/b", {"control_path": "depth"}), "that is no edit model"),
        (musubi("qwen_image"), "that is no edit model"),
        (musubi("qwen_image", "--model_version layered"), "layered"),
        (simple_tuner("flux", "kontext", ("controlnet",)), "conditioning_type controlnet"),
        (simple_tuner("flux", "kontext") | {"b_json": simple_tuner("", "")["b_json"][:1]}, "has that id"),
    ],
)
def test_other_control_images_are_refused(tmp_path, files, said):
    with pytest.raises(UserError, match=said):
        convert(tmp_path, **files)
