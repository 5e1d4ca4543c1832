"""A sweep's trial on SLURM. W&B's agent runs once, outside srun, and the `fit` that it starts calls srun."""

import json
import os
import signal
import subprocess
from pathlib import Path

from lit_dreambooth import storage
from lit_dreambooth.errors import RunError, Stopped, UserError

JOB = "LIT_DREAMBOOTH_TRIAL_JOB"
STATE = "LIT_DREAMBOOTH_TRIAL_STATE"
OF_A_FILE = "LITDREAMBOOTH_SWEEP_TRIAL"
"""This marks a trial of a sweep with no server. With the usual prefix, it would be read as a key."""
IDENTITY = ("WANDB_RUN_ID", "WANDB_SWEEP_ID", "WANDB_PROJECT", "WANDB_ENTITY")
# srun kills its tasks on SIGTERM, with which the agent ends a trial early. It passes SIGUSR2 on.
FOR_SRUN = {signal.SIGTERM: signal.SIGUSR2, signal.SIGINT: signal.SIGUSR2, signal.SIGUSR1: signal.SIGUSR1}
_ERRORS_BY_STATUS = {75: Stopped, 2: UserError}
"""The trial exits with the status that `fit` had under srun, by raising the error that has that status."""


def is_in_sweep() -> bool:
    return "WANDB_SWEEP_ID" in os.environ or OF_A_FILE in os.environ


def in_order(argv: list[str], flags: list[str]) -> list[str]:
    """Returns the sweep's command up to its last config, then what `sbatch` was given, then the trial's own values."""
    split = 0
    for place, word in enumerate(argv):
        if word == "--config":
            split = place + 2
        elif word.startswith("--config="):
            split = place + 1
    return [*argv[:split], *flags, *argv[split:]]


def run(argv: list[str]) -> None:
    job = json.loads(os.environ.pop(JOB))
    state = Path(os.environ.pop(STATE))
    if not state.exists():
        identity = {name: os.environ[name] for name in IDENTITY if name in os.environ}
        storage.write_atomic(state, json.dumps({"version": 1, "argv": argv, "environment": identity}).encode())
    trial = json.loads(state.read_bytes())
    command = [*job["srun"], *in_order(trial["argv"], job["flags"]), *job["last_flags"]]
    srun = subprocess.Popen(command, env=os.environ | trial["environment"])
    for number, passed in FOR_SRUN.items():
        signal.signal(number, lambda *_, passed=passed: srun.send_signal(passed))
    status = srun.wait()
    if status:
        kind = _ERRORS_BY_STATUS.get(status, RunError)
        raise kind(f"The trial {trial['environment'].get('WANDB_RUN_ID')} ended with status {status}.")
