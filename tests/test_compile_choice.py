"""With `model.compile: null`, a run compiles the blocks that it is long enough to repay, and checks them."""

from collections import Counter
from functools import partial
from traceback import extract_stack

import pytest
import torch

import true_size
from lit_dreambooth import DreamBooth
from lit_dreambooth.planning import compiling
from lit_dreambooth.planning.cards import CARDS
from lit_dreambooth.planning.planner import Sizing
from lit_dreambooth.step.pass_trial import try_pass
from tests.in_process import SGD, parts, stock_trainer
from tests.running import disagreement

SHORT = {**SGD, "model.lora_rank": 2, "data.class_prompt": None, "data.global_batch_size": 1}


@pytest.fixture(scope="module")
def chosen(usual, tmp_path_factory):
    """chosen(steps, gpu) counts the compiled blocks of an SDXL LoRA at its true size, by their class."""
    base = true_size.write("sdxl", tmp_path_factory.mktemp("sdxl") / "base", False)
    settings = {**usual, **SHORT, "model.base": base, "trainer.precision": "bf16-mixed"}
    model, data = parts(settings)
    model.trainer = stock_trainer(settings)
    data.index(resolution=1024, size_multiple=64, seed=0, ranks=model.model.parallel.ranks)
    denoiser = model.model.empty_network(torch.bfloat16).denoiser
    sizing = Sizing(model.model, data)
    footprint = sizing.footprint

    sizing.footprint = partial(footprint, "cuda", (1024, 1024))

    def count(steps, gpu, checkpointing=False):
        model.gradient_checkpointing = checkpointing
        price = 1 / CARDS[gpu].bytes_per_second if gpu else compiling.seconds_per_byte(torch.device("cpu"))
        return Counter(type(block).__name__ for block in compiling.blocks_that_repay(sizing, denoiser, steps, price))

    return count


def test_the_blocks_that_repeat_most_are_compiled_first(chosen):
    assert not chosen(1000, "H100")
    assert chosen(20_000, "H100") == {"BasicTransformerBlock": 60}
    assert chosen(10**8, "H100") == {"BasicTransformerBlock": 70, "ResnetBlock2D": 14}


def test_a_slower_gpu_and_checkpointing_each_repay_it_sooner(chosen):
    assert not chosen(3000, "H100") and chosen(3000, "RTX3060")
    assert not chosen(6000, "H100") and chosen(6000, "H100", checkpointing=True)


def test_neither_a_cpu_nor_a_run_of_unknown_length_compiles(chosen):
    assert not chosen(10**8, None) and not chosen(-1, "H100")


class Compiler:
    """Makes every run long enough. In place of torch.compile, a block is wrapped, with a fault on request."""

    def __init__(self, fault=None):
        self.fault = fault

    def __call__(self):
        compiling.FEWEST_STEPS = compiling.SMALLEST_BLOCK_BYTES = compiling.MARGIN = 0
        torch.compile = lambda forward, **_: partial(self.run, forward)

    def run(self, forward, *args, **kwargs):
        output = forward(*args, **kwargs)
        if torch._dynamo.eval_frame._stance.stance == "force_eager" or not output.requires_grad:
            return output
        print("a compiled block ran")
        if self.fault == "no compiler":
            raise RuntimeError("No working C++ compiler found.\nSet TORCH_LOGS for more.")
        if self.fault == "no memory":  # The later blocks have their gradients by then.
            output.register_hook(self.run_out)
        if self.fault == "a fault after the trial" and all(frame.name != "try_pass" for frame in extract_stack()):
            raise RuntimeError("The block could not be compiled again.")
        if self.fault == "wrong gradients":
            output.register_hook(lambda gradient: 1.1 * gradient)
        return output

    def run_out(self, _):
        raise torch.OutOfMemoryError("Out of memory.")


@pytest.fixture(scope="module")
def eager(fit):
    result = fit(SHORT)
    assert "Compiling" not in result.stderr
    return result.run


def test_a_long_run_compiles_and_says_so(fit, eager):
    result = fit(SHORT, before=Compiler())
    assert result.stderr.count("long enough to repay") == 1 and "Compiling is off" not in result.stderr
    assert "a compiled block ran" in result.stdout
    assert disagreement(eager, result.run) == 0


@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        ("no compiler", "compiler found)"),
        ("no memory", "OutOfMemoryError"),
        ("wrong gradients", "pass differs"),
        ("a fault after the trial", "compiled again"),
    ],
)
def test_a_fault_is_told_in_one_line_and_nothing_is_lost(fit, eager, fault, reason):
    result = fit(SHORT, before=Compiler(fault))
    (line,) = [line for line in result.stderr.splitlines() if "Compiling is off" in line]
    assert reason in line and "nothing is lost" in line
    assert disagreement(eager, result.run) == 0


def test_two_ranks_check_their_blocks_without_an_exchange(fit):
    settings = {**SHORT, "data.global_batch_size": 2}
    result = fit(settings, before=Compiler(), ranks=2)
    assert "long enough to repay" in result.stderr and "Compiling is off" not in result.stderr
    assert disagreement(fit(settings).run, result.run) < 1e-4


@pytest.mark.parametrize(
    "setting", [{"model.compile": False}, {"model.lora_dropout": 0.1}, {"trainer.deterministic": True}], ids=str
)
def test_a_run_that_must_not_or_cannot_be_checked_stays_eager(fit, setting):
    assert "Compiling" not in fit({**SHORT, **setting}, before=Compiler()).stderr


def test_the_trial_sees_the_down_matrices_while_the_up_matrices_are_zero():
    layer = torch.nn.ModuleDict({name: torch.nn.Linear(8, 8, bias=False) for name in ("lora_A", "lora_B")})
    torch.nn.init.zeros_(layer["lora_B"].weight)

    def run(fault):
        hidden = layer["lora_A"](torch.ones(8))
        hidden.register_hook(lambda gradient: fault * gradient)
        loss = (layer["lora_B"](hidden) - 1).square().sum()
        loss.backward()
        return loss.detach()

    right, again, wrong = (try_pass(layer, partial(run, fault), off_zero=True) for fault in (1.0, 1.0, 1.5))
    assert right.distances(again).max() == 0 and right.distances(wrong).max() == pytest.approx(0.5)
    assert not layer["lora_B"].weight.any()


class Noisy(DreamBooth):
    def distance(self, prediction, target):
        return super().distance(prediction, target + torch.randn_like(target))


def test_a_subclass_whose_distance_draws_random_numbers_compiles(fit):
    settings = {**SHORT, "model.class_path": "tests.test_compile_choice.Noisy"}
    result = fit(settings, before=Compiler())
    assert "a compiled block ran" in result.stdout and "Compiling is off" not in result.stderr
    assert disagreement(fit(settings).run, result.run) == 0
