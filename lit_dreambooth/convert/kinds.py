"""The kinds of base that other trainers name, and what a config must know of each."""

from dataclasses import dataclass

from lit_dreambooth.errors import UserError

UNET_LAYERS = ["to_q", "to_k", "to_v", "to_out.0", "ff.net.0.proj", "ff.net.2", "proj_in", "proj_out"]
"""These are all the layers of a UNet's transformer blocks."""
RESIDUAL_LAYERS = ["conv_shortcut", "time_emb_proj"]
"""These are a UNet's residual blocks' layers, but for the 3 x 3 convolutions."""
OUTER_LAYERS = ["conv_in", "conv_out", "time_embedding.linear_1", "time_embedding.linear_2"]
TEXT_LAYERS = ["q_proj", "k_proj", "v_proj", "out_proj", "fc1", "fc2"]
ATTENTION = ["to_q", "to_k", "to_v", "to_out.0"]
_BLOCKS = ["transformer_blocks.*"]
_BOTH_BLOCKS = [*_BLOCKS, "single_transformer_blocks.*"]


@dataclass(frozen=True, eq=False)
class Kind:
    title: str
    base: str
    """This one is taken where the settings name none."""
    block_layers: list[str]
    """These targets adapt every linear layer of the transformer blocks."""
    is_flow: bool = True
    trains_text: bool = False
    has_guidance: bool = False
    size_multiple: int = 16
    edits: bool = False
    """Each model of the kind takes references."""


SD = Kind(
    "SD 1.x and 2.x",
    "stable-diffusion-v1-5/stable-diffusion-v1-5",
    UNET_LAYERS,
    is_flow=False,
    trains_text=True,
    size_multiple=8,
)
SDXL = Kind(
    "SDXL", "stabilityai/stable-diffusion-xl-base-1.0", UNET_LAYERS, is_flow=False, trains_text=True, size_multiple=8
)
SD3 = Kind("SD 3", "stabilityai/stable-diffusion-3.5-medium", _BLOCKS, trains_text=True)
FLUX = Kind("FLUX.1", "black-forest-labs/FLUX.1-dev", _BOTH_BLOCKS, trains_text=True, has_guidance=True)
FLUX2 = Kind("FLUX.2", "black-forest-labs/FLUX.2-dev", _BOTH_BLOCKS, has_guidance=True, edits=True)
FLUX3 = Kind(
    "FLUX.3",
    "black-forest-labs/flux-3-image-klein-base",
    ["mode_blocks.image.*", "txt_mode_blocks.*", "single_transformer_blocks.*"],
    edits=True,
)
QWEN_IMAGE = Kind("Qwen-Image", "Qwen/Qwen-Image", _BLOCKS)
QWEN_IMAGE_21 = Kind("Qwen-Image 2.1", "Qwen/Qwen-Image-2.1", _BLOCKS, size_multiple=32, edits=True)
Z_IMAGE = Kind("Z-Image", "Tongyi-MAI/Z-Image", ["layers.*"])
KREA2 = Kind("Krea 2", "krea/Krea-2-Raw", _BLOCKS)
CHROMA = Kind("Chroma", "lodestones/Chroma1-HD", _BOTH_BLOCKS)
ANIMA = Kind("Anima", "circlestone-labs/Anima-Base-v1.0-Diffusers", _BLOCKS)

KONTEXT = "black-forest-labs/FLUX.1-Kontext-dev"
QWEN_EDIT, QWEN_EDIT_2509, QWEN_EDIT_2511 = (f"Qwen/Qwen-Image-Edit{version}" for version in ("", "-2509", "-2511"))
"""These edit models are of the kinds FLUX and QWEN_IMAGE, whose tensors they have."""


def not_trained_here(what: str) -> UserError:
    return UserError(
        f"These settings train {what}, which `convert` does not take. docs/switching.md lists what it takes from each "
        "trainer, and docs/models.md what is trained here."
    )
