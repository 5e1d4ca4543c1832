"""The datamodule gives somebody else's LightningModule pixels and captions."""

import json
from collections import Counter
from functools import partial

import lightning
import pytest
import torch

from lit_dreambooth import DreamBoothDataModule
from lit_dreambooth.errors import UserError
from tests.in_process import QUIET


class MeanColour(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.colour = torch.nn.Parameter(torch.zeros(3))
        self.seen = []

    def training_step(self, step):
        loss = 0
        for images in step.micro_batches:
            assert images.pixels.dtype == torch.uint8 and images.moments is None
            self.seen += [one for one, weight in zip(images.captions, images.weights, strict=True) if weight]
            errors = (images.pixels / 255 - self.colour).square().mean(dim=(1, 2, 3))
            loss = loss + errors @ images.weights
        return loss

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.5)


def train(photos, steps=7, ckpt_path=None, **options):
    lightning.seed_everything(0, verbose=False)
    module = MeanColour()
    data = DreamBoothDataModule(photos, resolution=32, global_batch_size=3)
    trainer = lightning.Trainer(**{**QUIET, "accelerator": "cpu", "max_steps": steps, **options})
    trainer.fit(module, data, ckpt_path=ckpt_path)
    return trainer


def test_each_image_comes_equally_often_with_its_caption(mixed_photos):
    module = train(mixed_photos).lightning_module
    assert Counter(module.seen) == {f"a sks thing number {number}": 3 for number in range(7)}
    assert module.colour.tolist() == pytest.approx([0.5] * 3, abs=0.15)


def test_a_resume_goes_on_with_the_next_images(mixed_photos, tmp_path):
    train(mixed_photos, steps=2).save_checkpoint(tmp_path / "two.ckpt")
    resumed = train(mixed_photos, ckpt_path=tmp_path / "two.ckpt").lightning_module
    assert resumed.seen == train(mixed_photos).lightning_module.seen[6:]


def _train_on_two(photos, folder):
    trainer = train(photos, devices=2, strategy="ddp")
    (folder / f"{trainer.global_rank}.json").write_text(json.dumps(trainer.lightning_module.seen))


def test_ranks_share_each_steps_images(command, mixed_photos, tmp_path):
    command(ranks=2, program=partial(_train_on_two, mixed_photos, tmp_path)).wait().succeeded()
    first, second = (json.loads((tmp_path / f"{rank}.json").read_text()) for rank in (0, 1))
    assert first and second
    assert Counter(first + second) == Counter(train(mixed_photos).lightning_module.seen)


def test_it_needs_no_trainer(mixed_photos):
    data = DreamBoothDataModule(mixed_photos, resolution=32, global_batch_size=7)
    data.setup("fit")
    data.setup("fit")
    (step,) = data.train_dataloader()
    data.teardown("fit")
    assert sum(len(images.pixels) for images in step.micro_batches) == 7
    assert len({images.pixels.shape[1:] for images in step.micro_batches}) == 3


def test_class_images_that_nothing_can_generate_are_refused(mixed_photos):
    data = DreamBoothDataModule(mixed_photos, resolution=32, class_prompt="a thing")
    with pytest.raises(UserError, match=r"data\.class_data"):
        data.train_dataloader()
