"""The sampling methods that `samples.sampler` names, as diffusers' schedulers."""

import inspect
from typing import Any

import torch

from lit_dreambooth.errors import UserError
from lit_dreambooth.families.contract import Family

_DPM = {"algorithm_type": "dpmsolver++", "solver_order": 2}
SCHEDULERS: dict[str, tuple[str, dict[str, Any]]] = {
    "euler": ("EulerDiscreteScheduler", {}),
    "euler_a": ("EulerAncestralDiscreteScheduler", {}),
    "ddim": ("DDIMScheduler", {}),
    "dpmpp_2m": ("DPMSolverMultistepScheduler", _DPM),
    "dpmpp_2m_karras": ("DPMSolverMultistepScheduler", {**_DPM, "use_karras_sigmas": True}),
    "dpmpp_2m_sde": ("DPMSolverMultistepScheduler", {**_DPM, "algorithm_type": "sde-dpmsolver++"}),
    "unipc": ("UniPCMultistepScheduler", {}),
}


def check(family: Family, method: str | None) -> None:
    if method not in (None, *SCHEDULERS):
        raise UserError(f"The sampler {method} is not known. Choose from {', '.join(SCHEDULERS)}.")
    if family.prediction_type == "flow" and method not in (None, "euler"):
        raise UserError(f"The sampler {method} is for diffusion models, and {family.name} has only euler. Choose that.")


def start(family: Family, method: str | None, steps: int, cells: int, device: torch.device) -> Any:
    """Gives a scheduler that is set for a latent of so many cells."""
    if method is None or family.prediction_type == "flow":
        return family.start_sampling(steps, cells, device)
    import diffusers

    name, options = SCHEDULERS[method]
    kind = getattr(diffusers, name)
    if "use_karras_sigmas" in inspect.signature(kind.__init__).parameters:  # The base's config may have them on.
        options = {"use_karras_sigmas": False, **options}
    scheduler = kind.from_config(family.scheduler_config, **options)
    scheduler.set_timesteps(steps, device=device)
    return scheduler
