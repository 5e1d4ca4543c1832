"""Winograd's convolution against torch's in fp64."""

import copy

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

from lit_dreambooth.model.transforms import winograd
from lit_dreambooth.model.transforms.winograd import WinogradConv, use_winograd
from tests.running import disagreement


def fast(conv):
    conv = copy.deepcopy(conv)
    use_winograd(conv)
    return conv


def error(found, wanted):
    return ((found - wanted).norm() / wanted.norm()).item()


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("size", [(24, 24), (22, 19), (1, 121)])
def test_the_output_and_all_gradients_are_the_convolutions(size, layout, monkeypatch):
    monkeypatch.setattr(winograd, "CHUNK_VALUES", 2**21)
    torch.manual_seed(0)
    plain = nn.Conv2d(256, 300, 3, padding=1)  # Each direction ends on a partial chunk.
    ours = fast(plain).to(memory_format=layout)
    images = torch.randn(2, 256, *size).contiguous(memory_format=layout).requires_grad_()
    gradient = torch.randn(2, 300, *size)
    with FlopCounterMode(display=False) as counter:
        output = ours(images)
    assert counter.get_total_flops() == 0  # It knows torch's convolution, and not our operator.
    wanted = plain.double()(images.double())
    assert error(output, wanted) < 1e-5
    our_gradients = torch.autograd.grad(output, [images, *ours.parameters()], gradient)
    gradients = torch.autograd.grad(wanted, [images, *plain.parameters()], gradient.double())
    assert max(map(error, our_gradients, gradients)) < 1e-5


def test_a_frozen_layer_keeps_no_activation_and_can_be_checkpointed():
    plain = nn.Conv2d(256, 256, 3, padding=1, bias=False).requires_grad_(False)
    images = torch.randn(2, 256, 24, 24, requires_grad=True)
    kept = []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: kept.append(tensor.shape), lambda _: None):
        fast(plain)(images)
    assert kept == [plain.weight.shape]
    (found,) = torch.autograd.grad(checkpoint(fast(plain), images, use_reentrant=False).square().sum(), images)
    assert error(found, torch.autograd.grad(plain(images).square().sum(), images)[0]) < 1e-5


@pytest.mark.parametrize(
    "change",
    [{"stride": 2}, {"dilation": 2}, {"groups": 2}, {"padding": 0}, {"padding_mode": "reflect"}, {"kernel_size": 1}],
)
def test_other_kinds_of_convolution_stay_torchs(change):
    assert not isinstance(fast(nn.Conv2d(256, 256, **{"kernel_size": 3, "padding": 1, **change})), WinogradConv)


def test_16_bits_take_torchs_kernel():
    plain = nn.Conv2d(256, 256, 3, padding=1)
    images = torch.randn(60, 256, 1, 1)
    with torch.autocast("cpu", torch.bfloat16):
        assert torch.equal(fast(plain)(images), plain(images))


@pytest.mark.parametrize("trains", [True, False])
def test_a_compiled_layer_keeps_the_method(trains):
    plain = nn.Conv2d(256, 256, 3, padding=1).requires_grad_(trains)
    compiled = torch.compile(fast(plain), backend="aot_eager", dynamic=True, fullgraph=True)
    images = torch.randn(2, 256, 24, 28, requires_grad=True)
    (found,) = torch.autograd.grad(compiled(images).square().sum(), images)
    assert torch.equal(found, torch.autograd.grad(fast(plain)(images).square().sum(), images)[0])
    assert not torch.equal(found, torch.autograd.grad(plain(images).square().sum(), images)[0])


def _at_any_size():
    winograd.MIN_CHANNELS = winograd.MIN_TILES = 1


@pytest.mark.parametrize(
    "more",
    [
        {},
        {"model.lora_rank": 2, "model.lora_targets": ["conv1", "to_q"], "model.gradient_checkpointing": True},
        {"trainer.strategy": "fsdp"},
        {"trainer.strategy": "deepspeed_stage_3"},
    ],
    ids=["full", "lora", "fsdp", "zero3"],
)
@pytest.mark.slow("zero3", "fsdp")
def test_a_run_gives_the_model_of_torchs_convolutions(fit, tiny_base, more):
    settings = {"model.optimizer": "sgd", "model.learning_rate": 0.1, "data.global_batch_size": 2, **more}
    ranks = 2 if "trainer.strategy" in more else 1
    plain = fit(settings, ranks=ranks).run
    assert 0 < disagreement(plain, fit(settings, ranks=ranks, before=_at_any_size).run, tiny_base()) < 1e-4
