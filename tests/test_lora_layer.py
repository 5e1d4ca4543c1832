"""The lean LoRA layer gives peft's result, and keeps less for the backward pass."""

import copy

import pytest
import torch
from peft import LoraConfig, inject_adapter_in_model
from torch import nn

from lit_dreambooth.adapters.lora_layer import make_lean
from lit_dreambooth.module import DreamBooth


def both(**options):
    torch.manual_seed(0)
    config = LoraConfig(r=2, lora_alpha=3, target_modules=["0"], init_lora_weights=False, **options)
    theirs = inject_adapter_in_model(config, nn.Sequential(nn.Linear(64, 48)))
    make_lean(ours := copy.deepcopy(theirs))
    return ours, theirs


@pytest.mark.parametrize("options", [{}, {"lora_dropout": 0.5}, {"use_dora": True}])
def test_output_and_gradients_are_pefts(options):
    def results(model):
        torch.manual_seed(1)
        output = model(inputs := torch.randn(3, 5, 64, requires_grad=True))
        trained = [weight for weight in model.parameters() if weight.requires_grad]
        return output, torch.autograd.grad(output.sin().sum(), [inputs, *trained])

    torch.testing.assert_close(*map(results, both(**options)))


def test_mixed_precision_keeps_no_copy_of_the_input():
    inputs = torch.randn(1000, 64, dtype=torch.bfloat16, requires_grad=True)

    def copies(model):
        kept = []
        with torch.autocast("cpu"), torch.autograd.graph.saved_tensors_hooks(kept.append, lambda _: None):
            assert model(inputs).dtype == torch.bfloat16
        return sum(one.shape == inputs.shape and one.data_ptr() != inputs.data_ptr() for one in kept)

    assert list(map(copies, both())) == [0, 1]


def test_first_values_do_not_depend_on_the_default_device(tiny_base):
    """Lightning builds the network with the run's device as the default one."""
    network = DreamBooth(str(tiny_base("sd1")), lora_rank=2, lora_dora=True).model.empty_network(torch.float32)
    first = network.initial_weights(seed=0)
    for name in network.trained():
        with torch.device("meta"):
            value = first[name].load()
        torch.testing.assert_close(value, first[name].load())
