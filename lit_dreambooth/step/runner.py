"""Runs a step's passes, forward and backward, in the way that the strategy asks for."""

from contextlib import nullcontext
from functools import partial

import torch
from torch import Tensor

from lit_dreambooth.data.contract import MicroBatch
from lit_dreambooth.model.model import Model
from lit_dreambooth.step.denoising import Denoising
from lit_dreambooth.step.graphs import StepGraphs
from lit_dreambooth.step.loss import Loss
from lit_dreambooth.step.pass_trial import size_of
from lit_dreambooth.step.seeding import seed_torch
from lit_dreambooth.step.updater import Updater
from lit_dreambooth.system import gpu


class Runner:
    def __init__(self, model: Model, loss: Loss, denoising: Denoising, updater: Updater) -> None:
        self.model = model
        self.loss = loss
        self.denoising = denoising
        self.updater = updater

    def seed(self, number: int) -> None:
        if self.model.network.has_dropout or self.loss.subclass:
            seed_torch(self.model.seed, number, self.model.parallel.data_rank)

    def accumulate(self, number: int, passes: list[MicroBatch], graphs: StepGraphs | None) -> tuple[Tensor, Tensor]:
        """Adds up the passes' gradients, and gives this rank's share of the instance loss and of the prior loss."""
        parallel = self.model.parallel
        self.seed(number)
        if parallel.schedules_passes:
            with self.denoising.targets_ahead(passes):
                results = parallel.run_passes([partial(self.loss, images) for images in passes], self.loss.muted)
        else:
            with self.denoising.split(parallel.exchange), parallel.exchange.timed():
                results = [self._one_pass(number, images, images is passes[-1], graphs) for images in passes]

        instance_loss = prior_loss = torch.zeros((), device=parallel.root_device)
        for images, losses in zip(passes, results, strict=True):
            instance_loss = instance_loss + torch.where(images.is_prior, 0.0, losses).sum()
            prior_loss = prior_loss + torch.where(images.is_prior, losses, 0.0).sum()
        return instance_loss, prior_loss

    def _one_pass(self, number: int, images: MicroBatch, is_last: bool, graphs: StepGraphs | None) -> Tensor:
        parallel = self.model.parallel
        gpu.make_room_for("a pass", size_of(images))
        with parallel.one_pass(last=is_last), self.updater.in_last_pass(number) if is_last else nullcontext():
            replayed = graphs.replay(images) if graphs else None
            with self.model.network.one_pass() if replayed is None else nullcontext():
                losses = self.loss(images) if replayed is None else replayed
                self.loss.backward(losses.sum() * parallel.loss_factor)
        return losses.detach()

    def bare_pass(self, images: MicroBatch) -> Tensor:
        """Adds the images' gradients to the weights', and gives their losses. It sends nothing but tokens."""
        parallel = self.model.parallel
        with self.loss.muted(), self.denoising.split(parallel.exchange), self.model.network.one_pass():
            losses = self.loss.losses(images)
            (losses.sum() * parallel.loss_factor * parallel.mixed.scale).backward()
        return losses.detach()

    def lone_pass(self, images: MicroBatch) -> Tensor:
        """This bare pass needs no other rank. Where an image is split, its result is only good for a trial."""
        with self.model.parallel.exchange.alone():
            return self.bare_pass(images)
