"""`lit-dreambooth sbatch`: writes a job script that agrees with the config, and submits it."""

import argparse
import logging
import os
import re
import shlex
import subprocess
from dataclasses import replace
from pathlib import Path

from lit_dreambooth.cli import portable, sweeping
from lit_dreambooth.cli.commands import parsers
from lit_dreambooth.cli.elsewhere import build_for
from lit_dreambooth.cli.lightning_cli import DreamBoothCLI
from lit_dreambooth.clusters import hardware, job_secrets
from lit_dreambooth.clusters.sbatch import Script, last_task, memory_bytes, notice_seconds
from lit_dreambooth.doctor import submitting
from lit_dreambooth.doctor.speed import Hardware
from lit_dreambooth.errors import UserError
from lit_dreambooth.job import places
from lit_dreambooth.job.run_trainer import RunTrainer
from lit_dreambooth.model.memory_rules import why_not
from lit_dreambooth.planning import cards, choosing
from lit_dreambooth.system import console
from lit_dreambooth.system.console import memory_size

log = logging.getLogger(__name__)

ELSEWHERE = ("slurm.", "vertex.")
_LEAST_RAM_BYTES = 3 * choosing.HOST_RESERVED_BYTES
"""A task that offloads nothing still reads the base, compiles, and copies its checkpoints."""
_SDXL_CHECKPOINT_BYTES = 12 * 2.6e9
"""This is 2.6 billion fp32 weights with AdamW's state. It stands in where a dry run cannot see the model."""


def _ram_bytes(trainer: RunTrainer, meant: Hardware, planned_bytes: int) -> float:
    """Gives the RAM that a node needs. For a GPU that is not known, it is enough to offload all that `auto` may."""
    module = trainer.module
    if (
        meant.card is None
        and "offload_blocks" in module.spec.keys_to_plan
        and not why_not(module.model, "offload_blocks", 1, 1)
    ):
        footprint = trainer.sizing.footprint(meant.kind, module.model.square)
        placement = trainer.sizing.placement(meant.devices, meant.nodes)
        placement = replace(placement, offloaded=len(footprint.waiting_bytes), modulates_ahead=True)
        planned_bytes = choosing.host_bytes(footprint, placement)
    return max(planned_bytes, meant.devices // meant.nodes * _LEAST_RAM_BYTES) / choosing.HOST_SHARE


def _is_file(sweep: str) -> bool:
    return os.path.isfile(sweep) or sweep.endswith((".yaml", ".yml"))


def _array(own: argparse.Namespace, given: str | None, trials: int) -> str:
    """slurm.array may choose a sweep's trials and limit them, in place of the flags."""
    if not given:
        return f"0-{trials - 1}" + (f"%{own.at_once}" if own.at_once else "")
    if own.count or own.at_once:
        raise UserError(f"slurm.array is {given}, which says how many trials run. Leave out --count and --at_once.")
    if _is_file(own.sweep) and last_task(given) >= trials:
        raise UserError(f"slurm.array is {given}, but {own.sweep} has only the trials 0-{trials - 1}.")
    return given


def _plan(own: argparse.Namespace, rest: list[str]) -> sweeping.Sweep:
    with console.only_errors():
        array = sweeping.plan(own.sweep, 1, rest, "sbatch").trials[0].parsed.config.slurm.array
    return sweeping.plan(own.sweep, last_task(array) + 1 if array else own.count, rest, "sbatch")


def _flags_of_trials(sweep: sweeping.Sweep) -> tuple[dict[str, str], list[list[str]]]:
    """Gives the keys that all trials have in common, and each one's other flags."""
    each = [one.parsed.changed(leave_out=ELSEWHERE) | {"output_dir": one.output_dir} for one in sweep.trials]
    common = {key: text for key, text in each[0].items() if all(values.get(key) == text for values in each)}
    others = [{key: text for key, text in values.items() if key not in common} for values in each]
    if secret := [key for values in others for key in portable.signed(values)]:
        raise UserError(f"{secret[0]} holds a secret, which would stand in the job's script. Do not sweep over it.")
    return common, [portable.as_flags(values) for values in others]


def _submit(script: str, secrets: dict[str, str], *options: str) -> str:
    """Gives the job's number."""
    try:
        done = subprocess.run(
            ["sbatch", *options], input=script, env=os.environ | secrets, capture_output=True, text=True
        )
    except FileNotFoundError:
        raise UserError("There is no sbatch here. Run this on the cluster's login node, or add --dry_run.") from None
    if done.returncode:
        raise UserError(f"{done.stderr.strip()}\nCheck the keys under `slurm`; --dry_run shows the script.")
    print(done.stdout, end="")
    return "".join(re.findall(r"\d+", done.stdout)[:1])


def main(argv: list[str]) -> None:
    own, rest = parsers.sbatch().parse_known_args(argv)
    if (own.count or own.at_once) and not own.sweep:
        raise UserError("--count and --at_once are for a sweep's trials. Give --sweep too.")
    sweep = _plan(own, rest) if own.sweep and _is_file(own.sweep) else None
    parsed = sweep.trials[0].parsed if sweep else DreamBoothCLI(rest, "sbatch")
    asked = parsed.config.trainer
    values, trial_flags = _flags_of_trials(sweep) if sweep else (parsed.changed(leave_out=ELSEWHERE), None)
    nodes = asked.num_nodes
    on_node = hardware.count(asked.devices)
    on_gpus = asked.accelerator != "cpu"
    slurm = parsed.config.slurm
    sizes = cards.sizes_of(slurm.gpu_type) if on_gpus and slurm.gpu_type else []
    meant = submitting.hardware_of(next(iter(sizes), None), on_node, nodes, memory_bytes(slurm.memory), on_gpus)
    trainer = build_for(parsed, meant, may_outline=own.dry_run)
    array = _array(own, slurm.array, len(sweep.trials) if sweep else own.count or 1) if own.sweep else slurm.array

    checkpoint_bytes = _SDXL_CHECKPOINT_BYTES
    ram_bytes = None
    if not own.dry_run or submitting.can_see_base(trainer):
        # W&B's sweep may give the data and the batch.
        looks_at = ["output"] if own.sweep and not sweep else ["output", "data", "batch"]
        try:
            found = submitting.check(trainer, meant, looks_at)
        except submitting.TooLarge:
            if len(sizes) < 2:  # Clusters call both sizes of a model by one name.
                raise
            meant = replace(meant, card=sizes[-1], memory=sizes[-1].memory)
            trainer = build_for(parsed, meant, may_outline=own.dry_run)
            found = submitting.check(trainer, meant, looks_at)
            log.warning(f"The job fits only the larger {slurm.gpu_type}, which has {memory_size(sizes[-1].memory)}.")
        checkpoint_bytes = trainer.sizing.checkpoint_bytes()
        ram_bytes = _ram_bytes(trainer, meant, found["memory"]["host_bytes"]) if on_gpus else None

    secrets = {portable.variable(key): values.pop(key) for key in portable.signed(values)}
    without_secrets, variables = job_secrets.moved_out(trainer.settings.slurm)
    secrets |= variables
    logs = os.getcwd() if trainer.run.is_remote else trainer.run.root
    notice = notice_seconds(trainer.settings.slurm, checkpoint_bytes)
    script = Script(
        slurm=replace(without_secrets, array=array),
        nodes=nodes,
        on_node=on_node,
        on_gpus=on_gpus,
        notice=notice,
        folder=os.getcwd(),
        logs=logs,
        output_dir=trainer.settings.output_dir,
        seed=trainer.module.model.seed,
        flags=portable.as_flags(values),
        sweep=None if sweep else own.sweep,
        trial_flags=trial_flags,
        ram_bytes=ram_bytes,
    )
    comments = [f"{name} holds a secret, and comes from the environment." for name in secrets]
    if own.dry_run:
        print(script.text(comments), end="")
        if sweep:
            log.info(f"A second job would then rank the trials: lit-dreambooth compare {shlex.join(sweep.comparison)}")
        return

    places.fetch(trainer)
    Path(logs).mkdir(parents=True, exist_ok=True)
    job = _submit(script.text(comments), secrets)
    if sweep:
        ranking = replace(script, slurm=replace(script.slurm, array=None), nodes=1, on_node=1)
        _submit(replace(ranking, comparison=sweep.comparison).text(comments), secrets, f"--dependency=afterany:{job}")
        log.info(f"The second job ranks the trials, and writes {trainer.run.name}/{sweeping.PAGE}.")
    log.info(f"Its log will be in {logs}.")
