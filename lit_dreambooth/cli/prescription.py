"""The command that `doctor` ends with. Each piece of advice is applied and examined again before it is given."""

import re
import shlex
from collections.abc import Sequence
from dataclasses import dataclass, replace

from lit_dreambooth.cli.elsewhere import build_for
from lit_dreambooth.cli.lightning_cli import DreamBoothCLI
from lit_dreambooth.doctor.findings import Doctor
from lit_dreambooth.doctor.speed import Findings, Hardware
from lit_dreambooth.errors import UserError
from lit_dreambooth.parallel.sync.cost import Link
from lit_dreambooth.planning import cards, splitting
from lit_dreambooth.system import console

MOST_REPAIRS = 3
"""The precision, the batch and the memory may each need one."""
YOUR_IMAGES = ["--data.instance_data", "PHOTOS", "--data.instance_prompt", "a photo of sks dog"]


@dataclass(frozen=True)
class Trial:
    flags: str
    doctor: Doctor
    found: Findings

    @property
    def runs(self) -> bool:
        return not self.found["problems"] and self.found["memory"]["fits"] is not False


class Prescriber:
    def __init__(self, argv: Sequence[str], first: Doctor, found: Findings, lasting_problems: Sequence[str]) -> None:
        """`first` has examined the arguments as they were given, and has found that. No flag mends the last."""
        self._lasting_problems = lasting_problems
        self._argv = list(argv)
        self._first = first
        self._given = Trial("", first, found)

    def _hardware_with(self, flags: str) -> Hardware:
        """Nothing is timed again. A step's time follows from the one that was given or measured."""
        meant = self._first.meant
        nodes, on_node = meant.nodes, meant.devices // meant.nodes
        if asked := re.search(r"--trainer\.num_nodes (\d+)", flags):
            nodes = int(asked[1])
        if asked := re.search(r"--trainer\.devices (\d+)", flags):
            on_node = int(asked[1])
        links = [Link(**link) for link in self._given.found.get("links", {}).values()]
        link = meant.link or min(links, key=lambda link: link.bytes_per_second, default=None)
        step_seconds = None if meant.card and not meant.step_seconds else self._first.step_seconds
        card = meant.card
        if not (step_seconds or card) and meant.at_hand and meant.kind == "cuda":
            card = cards.find(self._given.found["devices"]["gpus_seen"][0])
        untimed = replace(meant, at_hand=False, started=False, host_memory=self._first.host_memory)
        return replace(untimed, devices=nodes * on_node, nodes=nodes, link=link, step_seconds=step_seconds, card=card)

    def _try(self, flags: str, with_speed: bool) -> Trial | None:
        first = self._first
        meant = self._hardware_with(flags)
        with console.only_errors():  # The arguments' own warnings have been given.
            try:
                trainer = build_for(DreamBoothCLI([*self._argv, *shlex.split(flags)], "doctor"), meant)
            except UserError:
                return None
            trainer.module.spec.may_outline = first.trainer.module.spec.may_outline
            trainer.sizing.share_footprints(first.trainer.sizing)
            if meant.step_seconds:
                trainer.sizing.split = splitting.size_for(trainer.sizing, meant.devices, meant.nodes)
                images = trainer.sizing.placement(meant.devices, meant.nodes).images / trainer.sizing.split
                first_images = first.placement.images / first.trainer.sizing.split
                meant = replace(meant, step_seconds=meant.step_seconds * images / first_images)
            doctor = Doctor(trainer, meant, list(self._lasting_problems), first.looks_at)
            return Trial(flags, doctor, doctor.examine(with_speed))

    def holds(self, flags: str) -> bool:
        """Says whether `fit` accepts the arguments with those flags, and whether the run then fits."""
        trial = self._try(flags, with_speed=False)
        return trial is not None and trial.runs

    def _repaired(self, trial: Trial | None, repairs_left: int) -> Trial | None:
        if trial is None or trial.runs:
            return trial
        for repair in trial.doctor.repairs if repairs_left else ():
            if mended := self._repaired(self._try(f"{trial.flags} {repair}".strip(), True), repairs_left - 1):
                return mended
        return None

    def best(self) -> Trial | None:
        """Gives the arguments as they should be, or None if no flags make them run."""
        trial = self._repaired(self._given, MOST_REPAIRS)
        if trial is None:
            return None
        for speed_up in trial.doctor.speed_ups:
            faster = self._try(f"{trial.flags} {speed_up}".strip(), with_speed=True)
            if faster and faster.runs:
                return faster
        return trial

    def command(self, trial: Trial, counted_flags: Sequence[str]) -> str:
        """`counted_flags` tell `fit` of the devices that `doctor` was told of."""
        images = YOUR_IMAGES if trial.doctor.lacks_images else []
        return shlex.join(["lit-dreambooth", "fit", *self._argv, *images, *counted_flags, *shlex.split(trial.flags)])
