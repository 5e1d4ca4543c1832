"""How fast `doctor` finds a job that splits its images, beside one device and beside a larger batch."""

import math
from dataclasses import replace

from lit_dreambooth.doctor.speed import UPDATE_TRAFFIC, WITH_PREDICTION, Findings, Speed
from lit_dreambooth.parallel.sync.cost import Link, Sync, Workload
from lit_dreambooth.planning import choosing, roofline, splitting
from lit_dreambooth.planning.cards import CARDS, Card
from lit_dreambooth.planning.memory import Placement
from lit_dreambooth.planning.pace import LINK_BYTES_PER_SECOND

NO_COMPUTING = replace(CARDS["H100"], rated_tflops=math.inf, rated_gb_per_second=math.inf)
"""Where the device is not known, no part of an exchange is taken to be hidden."""


class SplitSpeed(Speed):
    price: splitting.Price | None = None
    """It leaves out a sharded strategy's own traffic, which is no fault of the split."""

    def _whole_image_on(self, card: Card) -> float:
        """One device has a memory plan of its own."""
        meant = self.meant
        unsplit = self.trainer.sizing.unsplit()
        room = replace(meant, devices=1, nodes=1).room(meant.memory or card.memory, meant.host_memory)
        choice = choosing.Chooser(unsplit, room, self._size).choose()
        kernels = unsplit.modelled_pass(card, 1, choice.placement.checkpointing, self._size, plan=choice.plan)
        return self._on_card(kernels, choice.footprint, replace(choice.placement, micro_batch_size=1))

    def _image_seconds(self, placement: Placement, kernels: roofline.Kernels) -> tuple[float, float] | None:
        """Gives the time in which a device computes its share of an image, and that for a whole one."""
        meant = self.meant
        sizing = self.trainer.sizing
        if meant.step_seconds:
            self.notes.append("One device is taken to need as long for an image as all of its shares take.")
            return meant.step_seconds / placement.images, sizing.split * meant.step_seconds / placement.images
        factor = WITH_PREDICTION if self.trainer.module.prior == "prediction" and self.trainer.data.has_prior else 1
        if meant.card:
            self.notes.append("The speeds are modelled from the GPU's ratings, and have not been checked on any.")
            share = self._on_card(kernels, self._footprint, placement)
            return factor * share, factor * self._whole_image_on(meant.card)
        if not meant.at_hand:
            self.notes.append("For speeds, name the GPU with --gpu, or give --step_seconds.")
            return None
        ranks = self.trainer.parallel.ranks
        whole = sizing.unsplit().footprint(meant.kind, self._size)
        peaks = [one.peak(replace(placement, micro_batch_size=1)) for one in (self._footprint, whole)]
        share_fits, whole_fits = (all(ranks.share(peak <= sizing.device_memory)) for peak in peaks)
        if not share_fits:
            self.notes.append("A pass did not fit, so it was not timed. Run doctor again with the settings below.")
            return None
        share = factor * max(ranks.share(self._pass_seconds(1, sizing.split)))
        return share, factor * max(ranks.share(self._pass_seconds(1))) if whole_fits else sizing.split * share

    def examine_split(self, placement: Placement, tokens_link: Link | None, slowest: Link | None) -> Findings | None:
        meant = self.meant
        trainer = self.trainer
        sizing = trainer.sizing
        card = meant.card if meant.card and not meant.step_seconds else NO_COMPUTING
        kernels = sizing.modelled_pass(card, 1, placement.checkpointing, self._size, tokens_link)
        seconds = self._image_seconds(placement, kernels)
        if seconds is None:
            return None
        share, whole = seconds
        update = UPDATE_TRAFFIC * self._footprint.trained / card.bytes_per_second
        compute = placement.images * share + update
        images = trainer.data.images_per_step
        found: Findings = {
            "compute_seconds": compute,
            "one_device_images_per_second": images / (images * whole + update),
        }
        if tokens_link is None or slowest is None:
            self.notes.append("The link was not timed. Start doctor as you would start fit, or give --link_speed.")
            return found

        # The host's launches run ahead of a device that waits. Offloaded blocks share the link with the tokens.
        passing = share + kernels.waited_seconds
        if card is meant.card:
            copying = 2 * self._footprint.offloaded_bytes(placement) / LINK_BYTES_PER_SECOND
            on_link = copying + kernels.sent_bytes / tokens_link.bytes_per_second if copying else 0.0
            passing = max(share, kernels.device_seconds + kernels.waited_seconds, on_link)
        work = Workload(self._footprint.trained_shapes, meant.devices, placement.images * passing + update)
        work = self._with_modelled_overheads(replace(work, needs_ranks_alike=True))
        sync = Sync(trainer.settings.sync, trainer.settings.sync_period, trainer.settings.sync_rank)
        sync = work.choose(slowest) if sync.mode == "auto" else sync
        step = work.step_seconds(sync, slowest)
        price = splitting.Price(sizing, meant.devices, meant.nodes, whole, step, step - work.compute_seconds)
        self.price = price
        gradient_bytes = work.bytes_per_step(sync)
        if trainer.parallel.shards_optimizer:
            step = self._sharded_seconds(placement, work, slowest)
            price = replace(price, step_seconds=step, gradient_seconds=step - work.compute_seconds)
            gradient_bytes = sizing.bytes_per_step(work, placement, self._footprint)

        now = price.images_per_second
        larger = price.larger_batch()
        found |= {"seconds_per_step": step, "images_per_second": now, "communication_share": 1 - compute / step}
        found["pays"] = now >= splitting.PAYING_EFFICIENCY * meant.devices * found["one_device_images_per_second"]
        found["split"] = {
            "context_parallel_size": sizing.split,
            "bytes_per_step": placement.images * kernels.sent_bytes + gradient_bytes,
            "token_bytes_per_step": placement.images * kernels.sent_bytes,
            "larger_batch": {"settings": larger.flags, "images_per_second": larger.images_per_second},
        }
        self.fixes = [] if found["pays"] else [fix for fix in price.fixes() if fix.helps(now)]
        return found
