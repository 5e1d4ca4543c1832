"""On a GPU the named optimizers compute and save what their libraries do, with no host wait and no loop of kernels."""

import io
import json
from concurrent.futures import ProcessPoolExecutor

import pytest
import torch
from torch import nn

import twin
from lit_dreambooth.optim import optimizer_state
from lit_dreambooth.optim.chunked import optimizer
from lit_dreambooth.optim.optimizers import OptimizerSpec
from lit_dreambooth.parallel.strategy import SingleDevice, skips_on_device
from lit_dreambooth.storage import tensorfile
from tests import hooks
from tests.running import FORKS, disagreement
from tests.twins import ON_GPU, STEADY_STEP, counted, needs_twin
from twin import counting, ledger

SHAPES = [(70, 65), (70, 65), (70, 65), (64, 128), (24, 20, 3, 3), (8, 6, 1, 1), (8, 6, 1, 1), (33,), (33,), (5000,)]
"""Some are below the 8-bit optimizer's least size, and most do not fill its last block."""
SMALL_CHUNK = 10_000
CASES = {
    "adamw8bit": ("adamw8bit", {}),
    "adamw8bit with arguments": (
        "adamw8bit",
        {"betas": [0.8, 0.9], "eps": 1e-2, "weight_decay": 2, "min_8bit_size": 40},
    ),
    "adafactor": ("adafactor", {}),
    "adafactor with arguments": (
        "adafactor",
        {"eps": [1e-4, 1e-3], "clip_threshold": 0.5, "decay_rate": -0.5, "weight_decay": 2},
    ),
    "prodigy": ("prodigy", {"d0": 1e-4, "d_coef": 10}),
    "prodigy with arguments": (
        "prodigy",
        {"d0": 1e-3, "betas": [0.8, 0.9], "beta3": 0.7, "eps": 1e-2, "d_coef": 2, "growth_rate": 1.2}
        | {"decouple": False, "weight_decay": 0.5, "safeguard_warmup": False, "use_bias_correction": False},
    ),
    "sgd": ("sgd", {"momentum": 0.9}),
    "sgd with arguments": ("sgd", {"momentum": 0.9, "nesterov": True, "weight_decay": 0.1}),
}
NAMES = ["adamw8bit", "adafactor", "prodigy", "sgd"]
STEPS = 12
SKIPPED = (0, 5)
WITHOUT_GRADIENT = (3, 4)
"""In these steps one weight has no gradient, so that it falls behind the others."""


@pytest.fixture(
    scope="module", params=[pytest.param("twin", marks=needs_twin), pytest.param("cuda", marks=pytest.mark.gpu)]
)
def on_gpu(request):
    """on_gpu(function, *arguments) calls it in a process with that device, which is its first argument."""
    with ProcessPoolExecutor(1, FORKS, twin.start if request.param == "twin" else None) as process:
        process.submit(int).result()  # It starts now, since a process that a test starts ends with that test.
        yield lambda function, *arguments: process.submit(function, request.param, *arguments).result()


class Training:
    """Our optimizer gets the strategy's two scalars. The library's gets divided gradients, and no skipped step."""

    def __init__(self, device, name, arguments, by_library=False, shapes=SHAPES):
        optimizer.CHUNK_SIZE = SMALL_CHUNK
        generator = torch.Generator().manual_seed(0)
        values = [0.02 * torch.randn(shape, generator=generator) for shape in shapes]
        values[2].zero_()  # Half of a LoRA starts so.
        self.slopes = [torch.randn(shape, generator=generator) for shape in shapes]
        self.weights = {
            f"{'text' if index % 4 == 3 else 'unet'}.{index}": nn.Parameter(value.to(device))
            for index, value in enumerate(values)
        }
        self.first = self.flat()
        for weight in self.weights.values():
            if weight.ndim == 4:
                weight.data = weight.data.contiguous(memory_format=torch.channels_last)
        spec = OptimizerSpec(name, arguments)
        rate = spec.kind.rate(1e-3)
        self.by_library = by_library
        if by_library:
            spec = OptimizerSpec(
                spec.kind.class_path, {key: value for key, value in spec.arguments.items() if key != "fused"}
            )
        self.optimizer = spec.build_for(self.weights, {"unet": rate, "text": rate if name == "prodigy" else rate / 2})
        self.strategy = SingleDevice(torch.device(device))
        self.strategy.optimizers = [self.optimizer]

    def flat(self):
        return torch.cat([weight.detach().cpu().flatten() for weight in self.weights.values()])

    def prepare(self, step):
        generator = torch.Generator().manual_seed(step)
        scale = 2.0 ** (step % 3)
        for weight, slope in zip(self.weights.values(), self.slopes, strict=True):
            gradient = 0.01 * (slope + torch.randn(slope.shape, generator=generator))
            if step in SKIPPED:
                gradient.view(-1)[:2] = torch.tensor([torch.inf, torch.nan])
            weight.grad = torch.empty_like(weight).copy_(gradient if self.by_library else gradient * scale)
        if step in WITHOUT_GRADIENT:
            self.weights["unet.1"].grad = None
        for group in self.optimizer.param_groups:
            group["lr"] = group["full_lr"] * (1 - step / (2 * STEPS))
        if not self.by_library:
            self.optimizer.grad_scale = torch.tensor(scale, device=weight.device)
            self.optimizer.found_inf = torch.tensor(float(step in SKIPPED), device=weight.device)

    def train(self, steps):
        for step in steps:
            self.prepare(step)
            if not (self.by_library and step in SKIPPED):
                self.optimizer.step()
        return self

    def saved(self):
        sections, facts = optimizer_state.collect(self.weights, self.strategy)
        for name, tensors in sections.items():
            file = io.BytesIO()
            tensorfile.write(file, tensors)
            sections[name], _ = tensorfile.read(lambda file=file: io.BytesIO(file.getvalue()))
        return sections, json.loads(json.dumps(facts))

    def resume(self, other):
        sections, facts = other.saved()
        for name, weight in self.weights.items():
            weight.detach().copy_(sections["weights"][name].load())
        optimizer_state.restore(self.weights, self.strategy, sections, facts)
        return self

    def distance(self, other):
        """Gives it as a share of how far the other's weights have moved."""
        return float((self.flat() - other.flat()).norm() / (other.flat() - other.first).norm())


def tolerance(name):
    """Rounding now and then tips an 8-bit moment to the next code."""
    return 2e-3 if name == "adamw8bit" else 2e-5


def _compare_with_library(device, name, arguments):
    ours = Training(device, name, arguments).train(range(STEPS))
    theirs = Training(device, name, arguments, by_library=True).train(range(STEPS))
    assert skips_on_device(ours.optimizer)
    assert not skips_on_device(theirs.optimizer)
    assert ours.distance(theirs) < tolerance(name)

    our_sections, our_facts = ours.saved()
    their_sections, their_facts = theirs.saved()
    assert our_facts.keys() == their_facts.keys()
    assert json.dumps(our_facts["numbers"]) == json.dumps(their_facts["numbers"])
    for group, values in their_facts["groups"].items():
        assert our_facts["groups"][group] == pytest.approx(values, rel=1e-4)
    if name == "prodigy":
        assert their_facts["groups"]["unet"]["d"] > 2 * arguments["d0"]
    assert our_sections["optimizer"].keys() == their_sections["optimizer"].keys()
    for key, lazy in their_sections["optimizer"].items():
        expected = lazy.load()
        found = our_sections["optimizer"][key].load()
        assert (found.shape, found.dtype) == (expected.shape, expected.dtype), key
        assert (found.float() - expected.float()).norm() <= tolerance(name) * expected.float().norm(), key


@pytest.mark.parametrize("case", CASES)
def test_weights_and_saved_state_are_the_librarys(on_gpu, case):
    on_gpu(_compare_with_library, *CASES[case])


def _hand_over(device, name, arguments):
    def start(by_library):
        return Training(device, name, arguments, by_library)

    whole = start(False).train(range(STEPS))
    for stop in (1, 7):  # The first has made nothing but a skipped step.
        stopped = start(False).train(range(stop))
        assert start(False).resume(stopped).train(range(stop, STEPS)).distance(whole) == 0
        assert start(True).resume(stopped).train(range(stop, STEPS)).distance(whole) < tolerance(name)
        assert stopped.train(range(stop, STEPS)).distance(whole) == 0
    by_library = start(True).train(range(7))
    assert start(False).resume(by_library).train(range(7, STEPS)).distance(whole) < tolerance(name)
    # An optimizer that has stepped takes up a state too.
    used = start(False).train(range(3))
    assert used.resume(start(False).train(range(7))).train(range(7, STEPS)).distance(whole) == 0


@pytest.mark.parametrize("name", NAMES)
def test_a_resume_is_exact_and_either_class_goes_on_from_the_other(on_gpu, name):
    on_gpu(_hand_over, *CASES[name])


def _steady_counts(device, name, arguments, copies):
    training = Training(device, name, arguments, shapes=SHAPES * copies)
    optimizer.CHUNK_SIZE = 100 * SMALL_CHUNK
    training.train([1]).prepare(2)
    ledger.begin(1)
    training.optimizer.step()
    counts = ledger.begin(2)
    return counts.operators.total(), counts.waits.total()


@pytest.mark.parametrize("on_gpu", [pytest.param("twin", marks=needs_twin)], indirect=True)
@pytest.mark.parametrize("name", NAMES)
def test_a_step_does_not_wait_and_its_operators_do_not_grow_with_the_tensors(on_gpu, name):
    operators, waits = on_gpu(_steady_counts, *CASES[name], 4)
    assert operators > 0
    assert waits == 0
    assert on_gpu(_steady_counts, *CASES[name], 16) == (operators, 0)


def _largest_operand(device, name, arguments):
    training = Training(device, name, arguments, shapes=SHAPES * 8).train([1])
    training.prepare(2)
    sizes = []
    ledger.listeners.append(lambda _, args, __: sizes.extend(arg.numel() for arg in args if torch.is_tensor(arg)))
    training.optimizer.step()
    ledger.listeners.pop()
    return max(sizes)


@pytest.mark.parametrize("on_gpu", [pytest.param("twin", marks=needs_twin)], indirect=True)
@pytest.mark.parametrize("name", ["adamw8bit", "adafactor", "prodigy"])
def test_no_temporary_is_larger_than_a_chunk(on_gpu, name):
    assert on_gpu(_largest_operand, *CASES[name]) <= SMALL_CHUNK + 2 * 256


RARE = [
    ("adamw8bit", {"is_paged": True}),
    ("adafactor", {"beta1": 0.9}),
    ("adafactor", {"scale_parameter": True}),
    ("prodigy", {"slice_p": 11}),
    ("prodigy", {"betas": [0, 0.99]}),
    ("sgd", {"momentum": 0.9, "dampening": 0.5}),
    ("sgd", {"momentum": 0.9, "foreach": True}),
]


def _skips_on_device(device, name, arguments):
    return skips_on_device(Training(device, name, arguments).optimizer)


@pytest.mark.parametrize(("name", "arguments"), RARE)
def test_rare_arguments_take_the_librarys_step(on_gpu, name, arguments):
    assert not on_gpu(_skips_on_device, name, arguments)


@needs_twin
def test_a_run_with_prodigy_in_fp16_does_not_wait_and_resumes_exactly(fit, tmp_path):
    settings = {**ON_GPU, "trainer.precision": "16-mixed", "data.class_prompt": None, "model.ema_decay": 0.9}
    settings |= {"model.optimizer": "prodigy", "model.learning_rate": None, "model.optimizer_args": {"d0": 1e-3}}
    settings |= {"model.lora_rank": 2, "model.lora_targets": ["conv1", "to_q"]}
    whole = fit({**settings, **counted(tmp_path)}, before=twin.start).run
    assert not counting.read(tmp_path)[STEADY_STEP].waits
    run = fit({**settings, **hooks.callback(hooks.SignalAt, step=2)}, status=75, before=twin.start).run
    assert "resuming from step 2" in fit({**settings, "output_dir": run}, before=twin.start).stderr
    assert disagreement(whole, run) == 0
