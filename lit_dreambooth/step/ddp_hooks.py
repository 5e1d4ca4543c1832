"""What torch's DDP must be told of the network before Lightning wraps the module."""

from lightning.pytorch import LightningModule
from torch.autograd.graph import get_gradient_edge

from lit_dreambooth.model.model import Model
from lit_dreambooth.parallel import internals


def prepare(module: LightningModule, model: Model) -> list[object]:
    """Gives what must be held until DDP holds it."""
    network = model.network
    constant = {name for name, _ in network.named_buffers()} | network.waiting_names()
    internals.keep_from_ddp(module, [f"network.{name}" for name in constant])
    is_fitting = model.attached is not None and model.attached.state.fn == "fit"
    if not (is_fitting and model.suits_cuda_graphs and model.parallel.ranks.size > 1):
        return []
    # DDP's hooks run on the stream on which the weights' autograd nodes were made, and Lightning builds DDP on a side
    # stream. That one would not wait for gradients that a replay or a joined LoRA adds by itself. So the nodes are
    # made here, on the stream that computes.
    module.to(model.parallel.root_device)
    return [get_gradient_edge(weight).node for weight in network.trained().values()]
