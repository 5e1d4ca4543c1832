"""Each metric equals a plain computation with transformers, with real encoders on real photos."""

import itertools
import json
import os
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from PIL import Image
from safetensors.torch import save_file
from torch.nn.functional import cosine_similarity
from transformers import AutoModel, AutoTokenizer
from transformers.models.auto.image_processing_auto import AutoImageProcessor

from lit_dreambooth.parallel.ranks import Ranks
from lit_dreambooth.quality.encoders import Encoder, Lpips
from lit_dreambooth.quality.metrics import Diversity, Likeness
from lit_dreambooth.quality.scoring import Scorer, score
from lit_dreambooth.quality.subjects import ScoredSubject
from lit_dreambooth.settings import ValidationSettings
from tests.encoders import DINO, SIGLIP, write_clip
from tests.running import FORKS, free_port


def photos(folder, name):
    return [Image.open(file).convert("RGB").reduce(4) for file in sorted((folder / name).glob("*.jpg"))]


def task(folder):
    """Other photos stand for generated ones, in unequal numbers, so that a mean of the ranks' means would be wrong."""
    dog, other, teapot = (photos(folder, name) for name in ("dog", "dog2", "teapot"))
    images = {"a photo of a dog": dog[3:], "a teapot on a table": teapot[:3], "a dog": other[:2]}
    return ScoredSubject(dog[:3], [], list(images)[:2], "a dog"), images


def measure(folder, rank, size, port, out):
    if size > 1:
        dist.init_process_group("gloo", f"tcp://127.0.0.1:{port}", rank=rank, world_size=size)
    subject, images = task(folder)
    scorer = Scorer(ValidationSettings(image_encoder=DINO, text_image_encoder=SIGLIP, diversity_encoder=DINO), "cpu")
    (out / f"{rank}.json").write_text(json.dumps(scorer.measure([subject], images, Ranks(timedelta(minutes=1)))))
    os._exit(0)


@pytest.fixture(scope="module")
@torch.no_grad()
def expected(subject_photos, served):
    served(DINO)
    served(SIGLIP)
    subject, images = task(subject_photos)
    made = [image for prompt in subject.prompts for image in images[prompt]]
    everything = [*subject.photos, *made, *images["a dog"]]
    dino = AutoModel.from_pretrained(DINO)(**AutoImageProcessor.from_pretrained(DINO)(everything, return_tensors="pt"))
    prompts = [prompt for prompt in subject.prompts for _ in images[prompt]]
    tokens = AutoTokenizer.from_pretrained(SIGLIP)(prompts, padding="max_length", return_tensors="pt").input_ids
    pixels = AutoImageProcessor.from_pretrained(SIGLIP)(everything[:8], return_tensors="pt").pixel_values
    siglip = AutoModel.from_pretrained(SIGLIP)(input_ids=tokens, pixel_values=pixels)

    def cosines(features, pairs):
        return torch.tensor([cosine_similarity(features[a], features[b], dim=0) for a, b in pairs])

    real, generated, features = range(3), range(3, 8), dino.pooler_output
    return {
        "dino": cosines(features, itertools.product(generated, real)).mean(),
        "clip_i": cosines(siglip.image_embeds, itertools.product(generated, real)).mean(),
        "clip_t": cosine_similarity(siglip.image_embeds[3:], siglip.text_embeds).mean(),
        "pres": cosines(features, itertools.product((8, 9), real)).mean(),
        "div": 1 - cosines(features, [(3, 4), (5, 6), (5, 7), (6, 7)]).mean(),
        "copy": cosines(features, itertools.product(generated, real)).view(5, 3).amax(1).mean(),
        "copy_of_photos": cosines(features, itertools.permutations(real, 2)).view(3, 2).amax(1).mean(),
    }


@pytest.mark.parametrize("size", [1, 2])
def test_each_metric_equals_a_plain_computation(subject_photos, expected, tmp_path, size):
    port = free_port()
    ranks = [FORKS.Process(target=measure, args=(subject_photos, rank, size, port, tmp_path)) for rank in range(size)]
    for step in (FORKS.Process.start, FORKS.Process.join):
        list(map(step, ranks))
    for rank in range(size):
        found = json.loads((tmp_path / f"{rank}.json").read_text())
        assert found == pytest.approx({name: float(value) for name, value in expected.items()}, abs=1e-4)


@pytest.mark.parametrize("name", [DINO, SIGLIP])
def test_a_dog_is_nearest_to_itself_then_to_another_dog_then_to_a_teapot(real_photos, served, name):
    likeness, dog = Likeness(Encoder(served(name))), photos(real_photos, "dog")
    own, other, teapot = (
        likeness(dog[:2], real) for real in (dog[2:], *(photos(real_photos, n)[:3] for n in ("dog2", "teapot")))
    )
    assert own > other > teapot


def test_lpips_equals_torchmetrics_own(subject_photos, monkeypatch, tmp_path):
    """Its network comes from torchvision, so both get a VGG-16 built here, with random weights."""
    from torchmetrics.functional.image import lpips

    layers, width = [], 3
    for widths in ([64] * 2, [128] * 2, [256] * 3, [512] * 3, [512] * 3):
        for wider in widths:
            layers, width = [*layers, torch.nn.Conv2d(width, wider, 3, padding=1), torch.nn.ReLU()], wider
        layers.append(torch.nn.MaxPool2d(2))
    vgg = torch.nn.Sequential(*layers)
    for convolution in (layer for layer in layers if isinstance(layer, torch.nn.Conv2d)):
        torch.nn.init.kaiming_normal_(convolution.weight)
    save_file(vgg.state_dict(prefix="features."), tmp_path / "model.safetensors")
    monkeypatch.setattr(Lpips, "BACKBONE", str(tmp_path))
    monkeypatch.setattr(lpips, "_get_tv_model_features", lambda *_, **__: vgg)
    images = [image.resize((64, 64)) for image in photos(subject_photos, "dog")[:2]]
    pixels = [torch.frombuffer(bytearray(one.tobytes()), dtype=torch.uint8).view(1, 64, 64, 3) / 255 for one in images]
    theirs = lpips.learned_perceptual_image_patch_similarity(
        *(p.permute(0, 3, 1, 2) for p in pixels), "vgg", normalize=True
    )
    assert float(Diversity(Lpips("lpips"))(images)) == pytest.approx(float(theirs), rel=1e-3)


def test_the_score_rewards_likeness_and_prompt_and_punishes_copying_and_drift():
    values = {"dino": 0.6, "clip_t": 0.3, "copy": 0.7, "copy_of_photos": 0.8, "pres": 0.4}
    changes = {"dino": 0.7, "clip_t": 0.32, "copy": 0.9, "pres": 0.5}
    gains = [score({**values, name: value}, values) - score(values, values) for name, value in changes.items()]
    assert gains == pytest.approx([0.1, 0.05, -0.2, -0.1])
    assert score({**values, "pres": 0.1, "copy": 0.1}, values) == score(values, values) == pytest.approx(1.35)


def test_a_scorer_takes_no_kernels_from_the_hub(tmp_path):
    write_clip(tmp_path)
    assert not Encoder(str(tmp_path)).load().use_kernels
