"""Each family's prediction and images are those of its pipeline in diffusers."""

import pytest
import torch

from lit_dreambooth import DreamBooth
from lit_dreambooth.families.inputs import Inputs
from tests.language_flows import pipelines
from tests.language_flows.pipelines import DISTILLED, FAMILIES, TOKENS, case, largest_difference

LONG = "a caption that is a good deal longer than the others, and so has more tokens than eighty of them"
CAPTIONS = ["a sks thing", "", LONG, "a [IMG] thing {of} ünïcode 犬"]


def loaded(base, tokens=TOKENS):
    model = DreamBooth(base=str(base), max_caption_tokens=tokens)
    model.configure_model()
    return model


@pytest.mark.parametrize("name", [*FAMILIES, case("flux3-klein-distilled")])
@torch.no_grad()
def test_captions_that_share_a_pass_get_what_each_gets_alone_in_diffusers(tiny_base, name):
    model = loaded(tiny_base(name))
    theirs = pipelines.load(tiny_base(name))
    captions = CAPTIONS if name == "qwen-image-21" else [*CAPTIONS, LONG * 5]  # That pipeline cuts no caption.
    noisy = torch.randn(len(captions), 4, 8, 12, generator=torch.Generator().manual_seed(0))
    sigmas = torch.linspace(0.1, 0.9, len(captions))
    wanted = [theirs.velocity(noisy[n : n + 1], sigmas[n : n + 1], caption) for n, caption in enumerate(captions)]
    conditions = model.family.conditions(torch.zeros(len(captions), 6), 1.0)
    cached = model.model.frozen.embed_together(captions)
    uncached = model.model.frozen.embed(model.model.frozen.tokenize(captions))
    for text in (cached, uncached):
        ours = model.network(Inputs(noisy, 1000 * sigmas, text, conditions))
        torch.testing.assert_close(ours, torch.cat(wanted), atol=2e-4, rtol=1e-4)
    alone = model.network(
        Inputs(noisy[:1], 1000 * sigmas[:1], model.model.frozen.embed_together(captions[:1]), conditions[:1])
    )
    torch.testing.assert_close(alone, wanted[0], atol=2e-4, rtol=1e-4)
    assert not torch.allclose(alone, theirs.velocity(noisy[:1], sigmas[:1], LONG), atol=1e-3)


@pytest.mark.parametrize("name", [*FAMILIES, *DISTILLED])
def test_a_seed_gives_the_pipelines_image(tiny_base, name):
    model = loaded(tiny_base(name))
    theirs = pipelines.load(tiny_base(name))
    for guidance in (model.family.usual_guidance, 2.5):
        _, other, ours = model.generate(
            [LONG, "a thing"], count=2, seed=1, steps=3, guidance_scale=guidance, size=(64, 32)
        )[1:]
        wanted = theirs.draw("a thing", 2, (64, 32), 3, guidance)
        assert largest_difference(ours, wanted) <= (2 if name == "qwen-image-21" else 1)  # Its alpha is rounded too.
        assert largest_difference(other, wanted) > 10
