"""What the fork server imports once for all test processes."""

import gc
import os
from importlib.util import find_spec

from lit_dreambooth.system import console, libraries

console.start()
libraries.import_bitsandbytes()
os.environ["DS_ACCELERATOR"] = "cpu"

if find_spec("deepspeed"):
    import deepspeed  # noqa: F401

import diffusers  # noqa: E402
import peft  # noqa: E402, F401
import transformers  # noqa: E402

import lit_dreambooth.cli.lightning_cli  # noqa: E402
import lit_dreambooth.trainer  # noqa: E402, F401

LAZY = (
    diffusers.UNet2DConditionModel,
    diffusers.AutoencoderKL,
    diffusers.DDIMScheduler,
    transformers.CLIPTextModel,
    transformers.CLIPTokenizer,
)
gc.freeze()  # Or each process would copy all of this as it collects garbage.
