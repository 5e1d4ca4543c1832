"""Runs a command of the lit-dreambooth that Python finds, which may be release 0.1, on this checkout's twin.

python tools/benchmarks/on_twin.py COMMAND ARGUMENTS...

Its last line is the number of operators that ran on the twin. Release 0.1 names CUDA in its own code, so it takes its
branches for the CPU. Its tensors lie on the twin all the same, where CUDA's autocast lists apply.
"""

import sys
from importlib import import_module
from pathlib import Path

import lit_dreambooth
from lit_dreambooth.__main__ import run

ROOT = Path(__file__).resolve().parents[2]


def main() -> int:
    sys.path.insert(0, str(ROOT / "tools/rigs"))
    knows_only_cuda = not Path(lit_dreambooth.__path__[0], "system/gpu.py").exists()
    if knows_only_cuda:
        lit_dreambooth.__path__.append(str(ROOT / "lit_dreambooth"))  # The twin imports `system` from here.
        import_module("lit_dreambooth.hardware").accelerator = lambda _: "twin"
    import_module("twin").start(cards=1)
    status = run(sys.argv[1:])
    print(import_module("twin.ledger").current.operators.total())
    return status


if __name__ == "__main__":
    sys.exit(main())
