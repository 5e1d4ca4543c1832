"""Each edit model's loss, gradients and images are those of its pipeline in diffusers."""

import re
import shutil
from functools import cache

import pytest
import torch
from safetensors.torch import load_file, save_file

from lit_dreambooth import DreamBooth, DreamBoothDataModule
from tests import hooks
from tests.data.fakes import picture
from tests.editing import pipelines
from tests.editing.pipelines import FAMILIES, MOST_REFERENCES
from tests.language_flows.pipelines import case, largest_difference
from tests.language_flows.settings import RECIPES
from tests.running import metrics
from tests.test_loss import ONE_STEP


@pytest.fixture(scope="module")
def attentive_base(tiny_base, tmp_path_factory):
    """A random model's attention is faint and nearly even, and would hide a wrong reference or a wrong position."""

    @cache
    def folder(name):
        base = shutil.copytree(tiny_base(name), tmp_path_factory.mktemp("attentive") / name)
        file = base / "transformer/diffusion_pytorch_model.safetensors"
        is_raised = re.compile(r"(norm_q|to_v|to_out(\.0)?|modulation.*)\.weight").search
        save_file({key: 3 * value if is_raised(key) else value for key, value in load_file(file).items()}, file)
        return base

    return folder


@pytest.mark.parametrize("recipe", ["full", "lora"])
@pytest.mark.parametrize("name", FAMILIES)
@pytest.mark.slow("*-full", "flux2-dev-*", "qwen-image-edit-2509-*")
def test_loss_and_gradients_are_diffusers(fit_here, keys_of, attentive_base, pairs, name, recipe):
    extras = {"model.gradient_checkpointing": True} if recipe == "full" else {"data.mask_data": pairs / "masks"}
    batch = {"data.global_batch_size": 5, "data.micro_batch_size": 2, "trainer.callbacks": [hooks.Record()]}
    run = fit_here(
        {**ONE_STEP, **keys_of(name), **RECIPES[recipe], **extras, **batch, "model.base": attentive_base(name)}
    )
    micro_batches, before = torch.load(run / "first-step.pt")
    assert {batch["pixels"].shape[:3] for batch in micro_batches} >= {(2, 64, 128), (2, 128, 64)}
    assert {len(batch["reference_pixels"]) for batch in micro_batches} == {MOST_REFERENCES[name]}
    after = load_file(run / "checkpoints/step-00000001/weights.safetensors")
    theirs = pipelines.load(name, attentive_base(name))
    parameters = theirs.set_weights(before)
    loss = theirs.loss(micro_batches)
    assert metrics(run)[0]["train/loss"] == pytest.approx(loss.item(), rel=1e-5)
    expected = torch.cat([gradient.flatten() for gradient in torch.autograd.grad(loss, list(parameters.values()))])
    moved = torch.cat([(before[key] - after[key]).flatten() for key in parameters])
    assert (moved - expected).norm() < 2e-3 * expected.norm()


@pytest.mark.parametrize("name", [*FAMILIES, case("flux2-klein-distilled"), case("flux3-klein-distilled")])
def test_a_seed_gives_the_pipelines_edit(attentive_base, name):
    model = DreamBooth(base=str(attentive_base(name)), max_caption_tokens=pipelines.tokens_of(name))
    model.model.stand_alone(torch.device("cpu"), "32-true", 0, data=DreamBoothDataModule(resolution=96))
    theirs = pipelines.load(name, attentive_base(name))
    references = [picture(1, (128, 64)), picture(2, (96, 96))][: MOST_REFERENCES.get(name, 2)]
    options = {"count": 2, "seed": 1, "steps": 3, "guidance_scale": 2.5, "size": (128, 64)}
    decoded = []

    def note(module, inputs):
        """A random VAE's pixels hardly depend on its latents, so those are compared too."""
        if "Decoder" in type(module).__name__ and hasattr(module, "conv_in"):
            decoded.append(inputs[0][-1])

    with torch.nn.modules.module.register_module_forward_pre_hook(note):
        *_, ours = model.generate(["a longer instruction than that", "make it red"], references=references, **options)
        own_latents = decoded[-1]
        wanted = theirs.edit("make it red", references, 2, (128, 64), 3, 2.5)
        wanted_latents = decoded[-1]
        model.generate("make it red", references=[picture(3, (128, 64)), *references[1:]], **options)
    assert largest_difference(ours, wanted) <= (2 if name == "qwen-image-21" else 1)  # Its alpha is rounded too.
    error, of_another_reference = ((one - wanted_latents).norm() for one in (own_latents, decoded[-1]))
    assert error < 1e-4 * wanted_latents.norm() and error < 0.01 * of_another_reference
