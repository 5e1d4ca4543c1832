"""`lit-dreambooth sbatch`: writes a job script that agrees with the config, and submits it."""

import logging
import os
import subprocess
from pathlib import Path

from lit_dreambooth.cli import portable
from lit_dreambooth.cli.lightning_cli import DreamBoothCLI
from lit_dreambooth.clusters import hardware
from lit_dreambooth.clusters.sbatch import Script, notice_seconds
from lit_dreambooth.commands import parsers
from lit_dreambooth.errors import UserError
from lit_dreambooth.fitting import places, preflight

log = logging.getLogger(__name__)

_SDXL_CHECKPOINT_BYTES = 12 * 2.6e9
"""This is 2.6 billion fp32 weights with AdamW's state. It stands in where a dry run cannot see the model."""


def main(argv: list[str]) -> None:
    own, rest = parsers.sbatch().parse_known_args(argv)
    if own.count is not None and not own.sweep:
        raise UserError("--count is the number of a sweep's trials. Give --sweep too.")
    parsed = DreamBoothCLI(rest, "sbatch")
    asked = parsed.config.trainer
    values = parsed.changed(leave_out=("slurm.", "vertex."))
    nodes = asked.num_nodes
    on_node = hardware.count(asked.devices)
    on_gpus = asked.accelerator != "cpu"
    trainer = parsed.build_elsewhere()
    if own.sweep and trainer.settings.slurm.array:
        raise UserError("--sweep makes an array of its own. Set slurm.array to null.")

    checkpoint_bytes = _SDXL_CHECKPOINT_BYTES
    try:
        preflight.check(trainer, nodes * on_node, nodes, with_data=not own.sweep)
        checkpoint_bytes = trainer.sizing.checkpoint_bytes()
    except UserError as error:
        if not own.dry_run:
            raise
        log.warning(f"The job would not start: {error}")

    secrets = {portable.variable(key): values.pop(key) for key in portable.signed(values)}
    logs = os.getcwd() if trainer.run.is_remote else trainer.run.root
    notice = notice_seconds(trainer.settings.slurm, checkpoint_bytes)
    script = Script(
        slurm=trainer.settings.slurm,
        nodes=nodes,
        on_node=on_node,
        on_gpus=on_gpus,
        notice=notice,
        folder=os.getcwd(),
        logs=logs,
        output_dir=trainer.settings.output_dir,
        seed=trainer.module.seed,
        flags=portable.as_flags(values),
        sweep=own.sweep,
        trials=own.count or 1,
    ).text([f"{name} holds a secret, and comes from the environment." for name in secrets])
    if own.dry_run:
        print(script, end="")
        return

    places.fetch(trainer)
    Path(logs).mkdir(parents=True, exist_ok=True)
    try:
        done = subprocess.run(["sbatch"], input=script, env=os.environ | secrets, capture_output=True, text=True)
    except FileNotFoundError:
        raise UserError("There is no sbatch here. Run this on the cluster's login node, or add --dry_run.") from None
    if done.returncode:
        raise UserError(f"{done.stderr.strip()}\nCheck the keys under `slurm`; --dry_run shows the script.")
    print(done.stdout, end="")
    log.info(f"Its log will be in {logs}.")
