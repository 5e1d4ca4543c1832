"""How tensor parallelism splits a family's transformer blocks."""

from dataclasses import dataclass


@dataclass(frozen=True)
class TensorPlan:
    """Each field holds the ends of the names of modules in a block."""

    split_output: tuple[str, ...]
    """Each device computes some of these layers' outputs."""
    split_input: tuple[str, ...]
    """Each device reads some of these layers' inputs, and the results are added."""
    gathered: tuple[str, ...]
    """These layers' outputs are split, and then gathered because they are needed whole."""
    head_norms: tuple[str, ...]
    """All heads share these norms, so the devices add their gradients."""
    attentions: tuple[str, ...]
    """These whole names are the attentions, whose heads are shared out."""
    head_counts: tuple[str, ...] = ("heads",)
    """These attributes of an attention are divided by the number of devices."""


JOINT_ATTENTION = TensorPlan(
    split_output=("to_q", "to_k", "to_v", "add_q_proj", "add_k_proj", "add_v_proj", "net.0.proj"),
    split_input=("to_out.0", "to_add_out", "net.2"),
    # These are the modulations, and the layers of a block that joins its attention and MLP before projecting.
    gathered=("linear", "proj_mlp", "proj_out"),
    head_norms=("norm_q", "norm_k", "norm_added_q", "norm_added_k"),
    attentions=("attn", "attn2"),
)
"""This plan fits the blocks of SD 3 and FLUX.1."""
