"""`prepare` with real small models on real photos, and with random models of the default ones' classes."""

import re
import shutil

import numpy as np
import pytest
import torch
import transformers
from PIL import Image, ImageFilter

import random_language_flows
import random_models
from lit_dreambooth.errors import UserError
from lit_dreambooth.prepare.captioning import Captioner
from lit_dreambooth.prepare.finding import Detector, Segmenter
from tests.data.fakes import picture
from tests.running import report

CPU = torch.device("cpu")
SUBJECTS = {"dog": "sks dog", "dog2": "sks dog", "dog8": "sks dog", "teapot": "sks teapot"}


def test_one_photo_is_prepared_and_trains(command, fit, small_models, real_photos, tmp_path):
    (photos := tmp_path / "photos").mkdir()
    shutil.copy(real_photos / "dog/01.jpg", photos)
    said = command("prepare", photos, tmp_path / "out", "--subject=sks dog", *small_models).wait().succeeded().stdout
    assert said.startswith("Prepared 1 photo.")
    assert (tmp_path / "out/01.txt").read_text().startswith("a photo of sks dog sitting")
    mask = np.asarray(Image.open(tmp_path / "out/01.mask.png"))
    assert mask[len(mask) // 2, len(mask) // 2] == 255 and mask[0, 0] == 64 and 0.1 < (mask > 200).mean() < 0.5
    result = fit({"data.instance_data": tmp_path / "out", "data.resolution": 32, "trainer.max_steps": 1})
    assert report(result.run)["steps"] == 1 and "1 with a mask" in result.stderr and "not used" not in result.stderr


@pytest.mark.slow
@pytest.mark.parametrize("name", SUBJECTS)
def test_no_true_photo_is_flagged_and_planted_ones_are(command, small_models, real_photos, tmp_path, name):
    photos = shutil.copytree(real_photos / name, tmp_path / "photos", copy_function=shutil.copyfile)
    photos.chmod(0o755)
    count = len(list(photos.iterdir()))
    words = ("prepare", photos, tmp_path / "out", f"--subject={SUBJECTS[name]}", *small_models)
    assert command(*words).wait().succeeded().stdout.startswith(f"Prepared {count} photos.")
    assert sum(SUBJECTS[name] in file.read_text() for file in (tmp_path / "out").glob("*.txt")) == count
    assert not any(
        re.search(r"sks \w+ (brown|purple|white|made)", file.read_text()) for file in tmp_path.glob("out/*.txt")
    )
    shutil.copy(photos / "00.jpg", photos / "copy.jpg")
    Image.open(photos / "01.jpg").filter(ImageFilter.GaussianBlur(6)).save(photos / "soft.jpg")
    Image.new("RGB", (600, 600)).save(photos / "black.jpg")
    shutil.copy(real_photos / ("dog" if name == "teapot" else "teapot") / "00.jpg", photos / "other.jpg")
    flagged = [line.split(":")[0].strip() for line in command(*words).wait().stdout.splitlines() if line[0] == " "]
    assert sorted(flagged) == ["black.jpg", "copy.jpg", "other.jpg", "soft.jpg"]


def test_a_qwen3_vl_captions_with_what_its_own_processor_gives(tmp_path, monkeypatch):
    saved = random_language_flows.seeing_processor(16)
    saved.tokenizer.chat_template = (
        "<|im_start|><|vision_start|><|image_pad|><|vision_end|>{{ messages[0].content[1].text }}<|im_end|>\n\n"
    )
    model = random_language_flows.qwen_image_21().text_encoder
    for part in (model, saved.tokenizer, saved.image_processor):
        part.save_pretrained(tmp_path)
    captioner = Captioner(str(tmp_path), CPU)
    image = picture(0, (96, 64))
    assert captioner.caption(image, "sks dog", "dog").startswith("a photo of sks dog")
    ours = captioner._inputs(image, "dog")
    monkeypatch.setattr(transformers.Qwen3VLProcessor, "check_argument_for_proper_class", lambda *_: None)
    text = saved.tokenizer.decode(ours["input_ids"][0]).replace("<|image_pad|>" * 6, "<|image_pad|>")
    theirs = transformers.Qwen3VLProcessor(saved.image_processor, saved.tokenizer)(image, text, return_tensors="pt")
    assert ours.keys() == theirs.keys() and all(torch.equal(ours[key].to(one), one) for key, one in theirs.items())


def test_an_owlv2_gives_a_box_within_the_photo(tmp_path):
    torch.manual_seed(0)
    words = random_models.tokenizer(length=16)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2, "num_hidden_layers": 1}
    text, vision = sizes | {"vocab_size": len(words)}, sizes | {"image_size": 64, "patch_size": 16}
    model = transformers.Owlv2ForObjectDetection(
        transformers.Owlv2Config(text_config=text, vision_config=vision, projection_dim=16)
    )
    for weight in (*model.box_head.dense2.parameters(), *model.class_head.logit_scale.parameters()):
        weight.data.zero_()  # Each patch then finds itself.
    for part in (model, transformers.Owlv2Processor(transformers.Owlv2ImageProcessorPil(size=64), words)):
        part.save_pretrained(tmp_path)
    left, top, right, bottom = Detector(str(tmp_path), CPU).find(picture(0, (400, 300)), "dog").box
    assert 0 <= left < right <= 400 and 0 <= top < bottom <= 300 and max(right - left, bottom - top) <= 101


@pytest.mark.parametrize(
    ("kind", "flag"), [(Captioner, "--captioner"), (Detector, "--detector"), (Segmenter, "--segmenter")]
)
def test_a_model_of_another_kind_is_refused_before_any_work(tiny_base, kind, flag):
    with pytest.raises(UserError, match=f"{flag}: .* is of the kind clip_text_model. Name a"):
        kind(str(tiny_base() / "text_encoder"), CPU)
