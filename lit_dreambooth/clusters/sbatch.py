"""A SLURM job script that agrees with the config."""

import json
import math
import re
import shlex
import sys
from dataclasses import dataclass

from lit_dreambooth.clusters import trial
from lit_dreambooth.errors import UserError
from lit_dreambooth.settings import Slurm

DERIVED = ("nodes", "ntasks", "ntasks-per-node", "gpus", "gpus-per-node", "signal", "no-requeue")
LEAST_NOTICE_SECONDS = 120
SAVED_BYTES_PER_SECOND = 50e6
"""This is the speed of a busy shared file system."""
_LEAST_TRAINING_MINUTES = 2
_CPUS_PER_GPU = 4
TASK = "${SLURM_ARRAY_TASK_ID}"


def seconds_of(time: str) -> int:
    """Returns the seconds in a time that is written as SLURM's M, M:S, H:M:S, D-H, D-H:M or D-H:M:S."""
    found = re.fullmatch(r"(?:(\d+)-)?(\d+(?::\d+){0,2})", time)
    if not found:
        raise UserError(f"slurm.time is {time}. Write minutes, hours:minutes:seconds or days-hours, as in 4:00:00.")
    days, clock = found.groups()
    parts = [int(part) for part in clock.split(":")]
    starts_with_hours = days or len(parts) == 3
    units = (3600, 60, 1) if starts_with_hours else (60, 1)
    seconds = sum(part * unit for part, unit in zip(parts, units, strict=False))
    return 24 * 3600 * int(days or 0) + seconds


def last_task(array: str) -> int:
    found = re.fullmatch(r"(\d[\d,:-]*)(%\d+)?", array)
    if not found:
        raise UserError(f"slurm.array is {array}. Write it as 0-19, or as 0-19%4 for four tasks at once.")
    return max(int(number) for number in re.findall(r"(?<![:\d])\d+", found[1]))


def memory_bytes(memory: str | int | None) -> int | None:
    """Returns the bytes in a size as SLURM writes it. None stands for null, and for 0, which is all of a node."""
    if memory is None:
        return None
    found = re.fullmatch(r"(\d+)([KMGT]?)B?", str(memory).upper())
    if not found:
        raise UserError(f"slurm.memory is {memory}. Write a whole number and its unit, as in 64G.")
    return int(found[1]) << 10 * (1 + "KMGT".index(found[2] or "M")) or None


def notice_seconds(slurm: Slurm, checkpoint_bytes: float) -> int:
    """Returns how long before its time limit the job is told to save."""
    notice = slurm.notice_seconds or int(LEAST_NOTICE_SECONDS + checkpoint_bytes / SAVED_BYTES_PER_SECOND)
    # SLURM may signal a minute early, and a job that is signalled as it starts would requeue for ever.
    if slurm.time is not None and 0 < seconds_of(str(slurm.time)) < notice + 60 * _LEAST_TRAINING_MINUTES:
        least_minutes = math.ceil(notice / 60) + _LEAST_TRAINING_MINUTES
        raise UserError(
            f"slurm.time is {slurm.time}, which leaves no time to train: the job stops {notice} s before it to save. "
            f"Raise it to at least {least_minutes} minutes, or lower slurm.notice_seconds."
        )
    return notice


def _option_name(key: object) -> str:
    """Returns sbatch's spelling of a key of slurm.options."""
    name = str(key).lstrip("-").replace("_", "-")
    if not re.fullmatch(r"[a-z][a-z0-9-]+", name):
        raise UserError(
            f"slurm.options: {key!r} is not the long name of an sbatch option. Write the name alone, and then its "
            "value, as in {qos: long}. Shell lines belong in slurm.setup."
        )
    # sbatch also takes any beginning of a name.
    if "wrap".startswith(name):
        raise UserError(f"slurm.options: {key} would replace the job's script. Shell lines belong in slurm.setup.")
    if any(derived.startswith(name) for derived in DERIVED):
        raise UserError(
            f"slurm.options: {key} follows from trainer.num_nodes, trainer.devices or slurm.notice_seconds. Remove it."
        )
    return name


def _directive(name: str, value: object) -> str:
    """Returns an #SBATCH line. It is a comment to the shell, so only a line break could make its text a command."""
    if value is True:
        return f"#SBATCH --{name}"
    if isinstance(value, list | dict):
        raise UserError(f"slurm.options: {name} must be one text or number, as sbatch takes it, but is {value}.")
    text = str(value)
    if not text.isprintable():
        raise UserError(f"SLURM's --{name} cannot hold a line break or a control character: {text!r}.")
    if re.search(r"""[\s"'\\#]""", text):
        text = '"' + re.sub(r'(["\\])', r"\\\1", text) + '"'
    return f"#SBATCH --{name}={text}"


@dataclass(frozen=True)
class Script:
    slurm: Slurm
    nodes: int
    on_node: int
    on_gpus: bool
    notice: int
    folder: str
    """The job starts in this folder."""
    logs: str
    output_dir: str
    seed: int
    flags: list[str]
    sweep: str | None = None
    """Each task asks this W&B sweep for a trial."""
    trial_flags: list[list[str]] | None = None
    """Each task trains with the flags of its number."""
    comparison: list[str] | None = None
    """The job runs `compare` with these arguments, and trains nothing."""
    ram_bytes: float | None = None
    """A node needs this much. It is asked for unless the config asks for RAM itself."""

    def _directives(self) -> list[str]:
        slurm = self.slurm
        options = {_option_name(name): value for name, value in slurm.options.items()}
        array = slurm.array
        gpus = self._gpus(options.pop("gpus-per-task", None), has_gres="gres" in options)
        asks_for_ram = slurm.memory is not None or any(name.startswith("mem-per") for name in options)
        values = {
            "job-name": slurm.job_name,
            "nodes": self.nodes,
            "ntasks-per-node": self.on_node,
            **gpus,
            "cpus-per-task": self._cpus,
            "mem": slurm.memory if asks_for_ram else self.ram_bytes and f"{math.ceil(self.ram_bytes / 2**30)}G",
            "partition": slurm.partition,
            "account": slurm.account,
            "time": slurm.time,
            "array": array,
            "signal": None if self.comparison else f"USR1@{self.notice}",
            "requeue": True,
            "open-mode": "append",
            "output": f"{self.logs.replace('%', '%%')}/slurm-{'%A_%a' if array else '%j'}.log",
            **options,
        }
        return [_directive(name, value) for name, value in values.items() if value is not None and value is not False]

    def _gpus(self, per_task: object, has_gres: bool) -> dict[str, str]:
        """Returns the directive that asks for the GPUs. Some clusters want them by the task, or through --gres."""
        kind = f"{self.slurm.gpu_type}:" if self.slurm.gpu_type else ""
        if per_task is None:
            return {"gpus-per-node": f"{kind}{self.on_node}"} if self.on_gpus and not has_gres else {}
        if not self.on_gpus:
            raise UserError("slurm.options: gpus-per-task asks for GPUs, but trainer.accelerator is cpu. Remove one.")
        if str(per_task) != "1":
            raise UserError(
                f"slurm.options: gpus-per-task is {per_task}, but each task trains on one GPU. Set it to 1, the GPUs "
                "of a node as trainer.devices, and their type as slurm.gpu_type."
            )
        return {"gpus-per-task": f"{kind}1"}

    @property
    def _cpus(self) -> int | None:
        return self.slurm.cpus_per_task or (_CPUS_PER_GPU if self.on_gpus else None)

    def _commands(self) -> list[str]:
        ours = [sys.executable, "-m", "lit_dreambooth", "fit"]
        if self.comparison:
            return [f"exec {shlex.join([*ours[:-1], 'compare', *self.comparison])}"]
        srun = ["srun", "--kill-on-bad-exit=1"]
        if self._cpus:
            srun.append(f"--cpus-per-task={self._cpus}")
        srun += ours
        if self.sweep:
            shape = [f"--trainer.num_nodes={self.nodes}", f"--trainer.devices={self.on_node}"]
            job = json.dumps({"srun": srun, "flags": self.flags, "last_flags": shape})
            return [
                f"export {trial.JOB}={shlex.quote(job)}",
                f"export {trial.STATE}={shlex.quote(self.logs)}/slurm-${{SLURM_ARRAY_JOB_ID}}_{TASK}.trial.json",
                "# A requeued job goes on with its trial, and a new one asks the sweep for one.",
                f'if [ -e "${trial.STATE}" ]; then exec {shlex.join(ours)}; fi',
                f"exec {shlex.quote(sys.executable)} -m wandb agent --count 1 --forward-signals "
                + shlex.quote(self.sweep),
            ]
        words = [shlex.join(srun), *map(shlex.quote, self.flags)]
        if self.trial_flags is not None:
            cases = [f"  {number}) set -- {shlex.join(flags)} ;;" for number, flags in enumerate(self.trial_flags)]
            start = [f"export {trial.OF_A_FILE}=1", f"case {TASK} in", *cases, "esac"]
            return [*start, "exec " + " \\\n  ".join([*words, '"$@"'])]
        if self.slurm.array:
            words += [
                f"--output_dir={shlex.quote(self.output_dir)}/task-{TASK}",
                f"--seed_everything=$(({self.seed} + {TASK}))",
            ]
        return ["exec " + " \\\n  ".join(words)]

    def text(self, comments: list[str]) -> str:
        body = ["set -e", f"cd {shlex.quote(self.folder)}", *self.slurm.setup, *(f"# {line}" for line in comments)]
        return "\n".join(["#!/bin/bash", *self._directives(), "", *body, *self._commands(), ""])
