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
import webdataset  # noqa: E402, F401
from lightning import Trainer  # noqa: E402

import lit_dreambooth.cli.lightning_cli  # noqa: E402
import lit_dreambooth.trainer  # noqa: E402, F401
from lit_dreambooth import DreamBoothDataModule  # noqa: E402
from lit_dreambooth.cli.arguments.parser import make_parser  # noqa: E402
from lit_dreambooth.settings.model import ModelKeys  # noqa: E402

LAZY = (
    diffusers.UNet2DConditionModel,
    diffusers.AutoencoderKL,
    diffusers.DDIMScheduler,
    diffusers.FlowMatchEulerDiscreteScheduler,
    diffusers.FluxTransformer2DModel,
    transformers.T5EncoderModel,
    transformers.CLIPTextModel,
    transformers.CLIPTokenizer,
)
for command in ("fit", "doctor", "generate", "export"):  # Building a parser takes a fifth of a short run.
    make_parser(command, ModelKeys, DreamBoothDataModule, trainer=Trainer)
gc.freeze()  # Or each process would copy all of this as it collects garbage.
