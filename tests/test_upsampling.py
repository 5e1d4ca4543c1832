"""The folded upsampler is diffusers' own, with less arithmetic."""

import copy

import pytest
import torch
from diffusers.models.upsampling import Upsample2D
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from lit_dreambooth.model.transforms.upsampling import fold_upsamplers


def results(model, small, size):
    small = small.clone().requires_grad_()
    with FlopCounterMode(display=False) as counter:
        output = model[0](small, size)
    output.sin().sum().backward()
    return [output, small.grad, *(weight.grad for weight in model.parameters())], counter.get_total_flops()


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize(
    ("shape", "size", "share"),
    [((16, 12), None, 0.5), ((15, 13), (30, 26), 0.5), ((15, 13), (29, 26), 1), ((1, 1), None, 1)],
)
def test_output_and_gradients_are_diffusers(shape, size, share, layout):
    torch.manual_seed(0)
    theirs = nn.Sequential(Upsample2D(12, use_conv=True, out_channels=5)).double().to(memory_format=layout)
    fold_upsamplers(ours := copy.deepcopy(theirs))
    small = torch.randn(2, 12, *shape, dtype=torch.float64)
    (expected, their_work), (found, our_work) = results(theirs, small, size), results(ours, small, size)
    torch.testing.assert_close(found, expected)
    assert our_work <= share * their_work
    assert list(ours.state_dict()) == list(theirs.state_dict())


@pytest.mark.parametrize("other", [{"use_conv": False}, {"kernel_size": 1, "padding": 0}, {"norm_type": "ln_norm"}])
def test_other_kinds_stay(other):
    block = Upsample2D(4, **{"use_conv": True, "eps": 1e-5, "elementwise_affine": True, **other})
    fold_upsamplers(model := nn.Sequential(block))
    assert model[0] is block


def test_a_frozen_kernel_is_folded_once():
    torch.manual_seed(0)
    theirs = nn.Sequential(Upsample2D(12, use_conv=True)).requires_grad_(False)
    fold_upsamplers(ours := copy.deepcopy(theirs))
    ours[0].conv.set_constant(True)
    small = torch.randn(2, 12, 16, 12)
    with torch.inference_mode(), FlopCounterMode(display=False) as first:
        ours[0](small)
    found, work = results(ours, small, None)
    torch.testing.assert_close(found, results(theirs, small, None)[0])
    assert work < first.get_total_flops()
