"""A joined LoRA gives peft's output and gradients, in far fewer operators."""

import copy

import pytest
import torch
from diffusers.models.attention import BasicTransformerBlock
from peft import LoraConfig, inject_adapter_in_model
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

from lit_dreambooth import DreamBooth
from lit_dreambooth.adapters.joined_lora import JoinedLora
from lit_dreambooth.adapters.lora_layer import make_lean
from lit_dreambooth.families.contract import Family
from lit_dreambooth.families.inputs import Inputs

ATTENTION = ["to_q", "to_k", "to_v", "to_out.0"]


def blocks(targets=ATTENTION, bias=False, same_input=Family.same_input, dtype=torch.float32, **options):
    """Gives peft's block, ours, and what joins ours. The text is as wide as the image, so shapes tell nothing."""
    torch.manual_seed(0)
    theirs = BasicTransformerBlock(16, 2, 8, cross_attention_dim=16, attention_bias=bias).requires_grad_(False)
    config = LoraConfig(**{"r": 2, "lora_alpha": 3, **options}, target_modules=targets, init_lora_weights=False)
    inject_adapter_in_model(config, theirs)
    ours = copy.deepcopy(theirs)
    make_lean(ours)
    for weight in ours.parameters():
        if not weight.requires_grad:
            weight.data = weight.data.to(dtype)
    return theirs, ours, JoinedLora(ours, same_input, dtype)


def one_pass(block, seed=1, recompute=False, dtype=torch.float32):
    torch.manual_seed(seed)
    image = torch.randn(2, 5, 16, requires_grad=True)
    text = torch.randn(2, 5, 16)
    inputs = (image.to(dtype), None, text.to(dtype))
    output = (checkpoint(block, *inputs, use_reentrant=False) if recompute else block(*inputs)).float()
    output.sin().sum().backward()
    return output, image.grad, {name: weight.grad for name, weight in block.named_parameters() if weight.requires_grad}


class CountProducts(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        self.count += operator.overloadpacket.__name__ in ("mm", "addmm", "addmm_")
        return operator(*args, **(kwargs or {}))


CASES = {
    "attention": {},
    "with biases": {"bias": True},
    "q and v alone": {"targets": ["to_q", "to_v"]},
    "feed-forward too": {"targets": [*ATTENTION, "ff.net.0.proj", "ff.net.2"]},
    "a rank too high to join": {"r": 65},
    "siblings that read other inputs after all": {"same_input": [("to_out", "to_q", "to_k", "to_v")]},
}


@pytest.mark.parametrize("recompute", [False, True])
@pytest.mark.parametrize("case", CASES)
def test_output_and_summed_gradients_of_two_passes_are_pefts(case, recompute):
    theirs, ours, joined = blocks(**CASES[case])
    for seed in (1, 2):
        with joined.one_pass():
            result = one_pass(ours, seed, recompute)
        torch.testing.assert_close(result, one_pass(theirs, seed), rtol=1e-4, atol=1e-4)


def test_each_layer_draws_its_own_dropout():
    theirs, ours, joined = blocks(lora_dropout=0.5)
    with joined.one_pass():
        torch.testing.assert_close(one_pass(ours), one_pass(theirs), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("is_joined", [True, False])
def test_plain_bf16_stays_near_fp32_and_gives_fp32_gradients(is_joined):
    theirs, ours, joined = blocks(dtype=torch.bfloat16)
    with joined.one_pass() if is_joined else torch.enable_grad():
        gradients = one_pass(ours, dtype=torch.bfloat16)[2]
    for name, expected in one_pass(theirs)[2].items():
        assert gradients[name].dtype == torch.float32
        assert 0 < (gradients[name] - expected).norm() < 0.1 * expected.norm()


def test_q_k_and_v_take_the_products_of_one_layer():
    """Forward, a LoRA's layer takes three. Joining spares three of the block's eight layers."""
    theirs, ours, joined = blocks()
    inputs = (torch.randn(2, 5, 16), None, torch.randn(2, 5, 16))
    with CountProducts() as before:
        theirs(*inputs)
    with joined.one_pass(), CountProducts() as after:
        ours(*inputs)
    assert before.count - after.count == 3 * 3


def test_joined_weights_are_kept_once_and_the_network_can_be_copied(tiny_base):
    model = DreamBooth(str(tiny_base("sd1")), lora_rank=2)
    model.configure_model()

    def stored_bytes(network):
        storages = {weight.untyped_storage().data_ptr(): weight.untyped_storage() for weight in network.parameters()}
        return sum(storage.nbytes() for storage in storages.values()), len(storages)

    size, storages = stored_bytes(model.network)
    assert size == sum(weight.nbytes for weight in model.network.parameters())
    assert storages < len(list(model.network.parameters()))
    text = {"states": torch.randn(1, *model.family.embedding_shapes(7)["states"])}
    inputs = (torch.randn(1, 4, 16, 16), torch.tensor([5]), text, torch.zeros(1, 6))
    copied = copy.deepcopy(model.network)
    with copied.one_pass():
        torch.testing.assert_close(copied(Inputs(*inputs)), model.network(Inputs(*inputs)))
