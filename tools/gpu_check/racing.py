"""Runs the one-device benchmark on a model of true size, with random weights."""

import argparse
from pathlib import Path

from lit_dreambooth.system import libraries

libraries.import_bitsandbytes()  # Before diffusers would, since the plain import may ask the hub for code.

with libraries.uncollected():
    import torch

    import one_device
    from gpu_check.bases import Base


def main() -> None:
    parser = argparse.ArgumentParser(description=f"{__doc__} Other flags are the benchmark's.", allow_abbrev=False)
    parser.add_argument("scratch", type=Path)
    parser.add_argument("model", choices=["sd15", "sdxl"])
    parser.add_argument("--rehearse", action="store_true", help="run at a small width")
    own, flags = parser.parse_known_args()
    weights = Base(own.scratch, own.model, own.rehearse, {}).with_weights()
    torch.cuda.empty_cache()  # The weights may have been drawn on the card.
    one_device.main([str(own.scratch / "race"), f"--model={weights}", *flags])


if __name__ == "__main__":
    main()
