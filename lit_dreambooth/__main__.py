"""The command table. It imports nothing heavy, so that --help answers at once."""

import os
import sys
from collections.abc import Sequence
from importlib import import_module

from lit_dreambooth import __version__
from lit_dreambooth.errors import RunError, Stopped, UserError

COMMANDS = {
    "fit": "Train, or go on with the run in output_dir.",
    "doctor": "Check a config, and predict its memory and speed. Trains nothing.",
    "prepare": "Caption, mask and crop a folder of photos, and say which would spoil a run.",
    "inspect": "Show what fit would read: buckets, crops, captions and skipped files.",
    "pack": "Write a folder of images and captions as WebDataset shards.",
    "generate": "Sample images from a run or a LoRA.",
    "compare": "Put runs side by side: their images, scores and keys.",
    "evaluate": "Score a run, or any pipeline or LoRA, with the DreamBooth paper's metrics.",
    "export": "Write a run's weights for diffusers, ComfyUI or A1111.",
    "merge": "Add LoRAs together, each at its strength.",
    "convert": "Print our config for another trainer's command or settings.",
    "sweep": "Run a W&B sweep file's grid or random search with no server, and rank its trials.",
    "sbatch": "Submit a config, or a sweep, to SLURM.",
    "fetch": "Download the models that a config needs, for nodes with no internet.",
    "ray": "Train on a Ray cluster.",
    "vertex": "Print the spec of a Vertex AI custom job.",
}
USAGE = "\n".join(
    [
        "usage: lit-dreambooth COMMAND [--config FILE]... [--key value]...\n",
        *(f"  {name:<10}{purpose}" for name, purpose in COMMANDS.items()),
        "\nTry:  lit-dreambooth fit --config configs/demo.yaml",
        "`lit-dreambooth COMMAND --help` lists a command's keys.",
    ]
)


def _trains_here(argv: Sequence[str]) -> bool:
    """A sweep's trial on SLURM only starts the `fit` that trains."""
    from lit_dreambooth.clusters import trial

    only_prints = any(word.partition("=")[0] in ("-h", "--help", "--print_config") for word in argv)
    return not only_prints and trial.JOB not in os.environ


def run(argv: Sequence[str]) -> int:
    """Runs a command, and returns its exit status."""
    if not argv or argv[0] in ("-h", "--help", "--version"):
        print(__version__ if "--version" in argv else USAGE, file=sys.stdout if argv else sys.stderr)
        return 0 if argv else 2

    from lit_dreambooth.system import console, libraries

    console.start()
    if argv[0] == "fit" and console.speaks() and _trains_here(argv):
        console.log.info(f"lit-dreambooth {__version__} is starting.")  # The imports that follow take seconds.

    from lit_dreambooth.cli import early

    try:
        if argv[0] not in COMMANDS:
            raise UserError(f"There is no command {argv[0]}. The commands are {', '.join(COMMANDS)}.")
        if early.answer(argv[0], argv[1:]):
            return 0
        with libraries.uncollected():
            command = import_module(f"lit_dreambooth.cli.commands.{argv[0]}")
        command.main(list(argv[1:]))
    except Stopped as stop:
        console.log.info(str(stop))
        return 75
    except (UserError, RunError) as error:
        if console.debugging():
            raise
        if isinstance(error, RunError) or console.speaks():
            console.log.error(str(error))
        return 2 if isinstance(error, UserError) else 1
    except OSError as error:
        if console.debugging() or not error.strerror:
            raise
        place = f" at {error.filename}" if error.filename else ""
        console.log.error(f"{error.strerror}{place}. Once that is fixed, the same command goes on from what was saved.")
        return 1
    except KeyboardInterrupt:
        return 130
    return 0


def main() -> None:
    status = run(sys.argv[1:])  # Lightning starts ranks by running sys.argv again, so it must stay as it is.
    distributed = sys.modules.get("torch.distributed")
    if status and distributed and distributed.is_initialized():
        # After a failure, a process group's threads can abort or hang the interpreter's shutdown.
        sys.stdout.flush()
        os._exit(status)
    sys.exit(status)


if __name__ == "__main__":
    main()
