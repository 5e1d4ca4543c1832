"""The lossy `sync` modes, against computations that share no code with them."""

import math
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from lightning.pytorch import Callback
from torch import nn

from lit_dreambooth.parallel.sync import four_bits
from lit_dreambooth.parallel.sync.powersgd import PowerSGD
from lit_dreambooth.parallel.sync.streaming import fragments_of
from tests import hooks

RATE = 1e-3


class Gradients(Callback):
    """Saves this rank's first weights, its gradients in each step, and its last weights."""

    def flat(self, module, part):
        return torch.cat([part(weight).detach().flatten() for weight in module.network.trained().values()])

    def on_train_start(self, trainer, module):
        self.seen = {"first": self.flat(module, lambda weight: weight), "gradients": []}
        self.seen["shapes"] = {name: weight.shape for name, weight in module.network.trained().items()}

    def on_before_optimizer_step(self, trainer, module, optimizer):
        self.seen["gradients"].append(self.flat(module, lambda weight: weight.grad))

    def on_train_end(self, trainer, module):
        self.seen["last"] = self.flat(module, lambda weight: weight)
        torch.save(self.seen, f"{trainer.default_root_dir}/rank{trainer.global_rank}.pt")


def recorded(fit, ranks, **more):
    keys = {"model.learning_rate": RATE, "model.max_grad_norm": None, **hooks.callback(Gradients), **more}
    run = fit(keys, ranks=ranks).run
    return [torch.load(run / f"rank{rank}.pt") for rank in range(ranks)]


def test_local_is_adam_at_root_n_times_the_rate_with_an_average_after_each_period(fit):
    seen = recorded(fit, 3, sync="local", sync_period=2, **{"model.optimizer_args": {"weight_decay": 0.0}})
    first = seen[0]["first"]

    def replay(rate):
        weights = [nn.Parameter(first.clone()) for _ in seen]
        optimizer = torch.optim.Adam(weights, rate)
        for step in range(4):
            for weight, rank in zip(weights, seen, strict=True):
                weight.grad = rank["gradients"][step]
            optimizer.step()
            if step % 2:
                mean = torch.stack(weights).detach().mean(0)
                for weight in weights:
                    weight.data.copy_(mean)
        return float((mean - seen[0]["last"]).norm() / (mean - first).norm())

    assert replay(math.sqrt(3) * RATE) < 0.01
    assert min(replay(RATE), replay(3 * RATE)) > 0.3


def rounded(values):
    """Each 64 values become whole multiples of a seventh of their largest."""
    blocks = np.pad(values, (0, -len(values) % 64)).reshape(-1, 64)
    steps = torch.from_numpy(np.abs(blocks).max(1, keepdims=True) / 7).bfloat16().double().numpy()
    return (np.round(np.divide(blocks, steps, out=np.zeros_like(blocks), where=steps > 0)) * steps).ravel()[
        : len(values)
    ]


def test_sparse_sends_rounded_moves_that_land_a_period_later(fit):
    seen = recorded(
        fit,
        2,
        sync="sparse",
        sync_period=4,
        **{"model.optimizer": "sgd", "trainer.max_steps": 10, "model.learning_rate": 0.1},
    )
    shapes = seen[0]["shapes"]
    sizes = [
        sum(math.prod(shapes[name][1:]) * (rows.stop - rows.start) for name, rows in one)
        for one in fragments_of(shapes, 4)
    ]
    parts = [slice(end - size, end) for size, end in zip(sizes, np.cumsum(sizes), strict=True)]
    anchor = seen[0]["first"].double().numpy()
    weights = np.stack([anchor, anchor])
    flying = {}

    def land(fragment):
        if fragment in flying:
            sent = flying.pop(fragment)
            mean = rounded(sent.mean(0))
            weights[:, parts[fragment]] += mean - sent
            anchor[parts[fragment]] += mean

    def send(fragment):
        land(fragment)
        flying[fragment] = np.stack([rounded(move) for move in weights[:, parts[fragment]] - anchor[parts[fragment]]])

    for step in range(1, 11):
        weights -= 0.1 * np.stack([rank["gradients"][step - 1].numpy() for rank in seen])
        for fragment in [step % 4] if step < 10 else range(4):
            send(fragment)
    for fragment in range(4):
        land(fragment)
    moved = np.linalg.norm(anchor - seen[0]["first"].numpy())
    assert np.linalg.norm(anchor - seen[0]["last"].numpy()) < 0.02 * moved


def test_powersgd_follows_the_papers_algorithm():
    """Two ranks, each a thread, take three steps."""
    generator = np.random.default_rng(0)
    weights = [{"matrix": nn.Parameter(torch.zeros(24, 5, 4)), "bias": nn.Parameter(torch.zeros(24))} for _ in "ab"]
    ranks = [PowerSGD(own, rank=2) for own in weights]
    basis = ranks[0].bases["matrix"].double().numpy()
    error = np.zeros((24, 20))
    meeting, posted = threading.Barrier(2, timeout=60), {}

    def exchange(rank):
        def add_up(tensors):
            posted[rank] = [tensor.clone() for tensor in tensors]
            meeting.wait()
            for tensor, theirs in zip(tensors, posted[1 - rank], strict=True):
                tensor += theirs
            meeting.wait()

        ranks[rank].exchange(scale=1.0, add_up=add_up, ranks=2)

    for _ in range(3):
        matrices, biases = generator.normal(size=(2, 24, 20)), generator.normal(size=(2, 24))
        for own, matrix, bias in zip(weights, matrices, biases, strict=True):
            own["matrix"].grad = torch.tensor(matrix).float().view(24, 5, 4)
            own["bias"].grad = torch.tensor(bias).float()
        with ThreadPoolExecutor(2) as pool:
            list(pool.map(exchange, range(2)))
        wanted = matrices.sum(0) + error
        left = np.linalg.svd(wanted @ basis, full_matrices=False)[0]
        basis = wanted.T @ left
        error = wanted - left @ basis.T
        for own in weights:
            np.testing.assert_allclose(own["matrix"].grad.view(24, 20), left @ basis.T, atol=1e-4)
            np.testing.assert_allclose(own["bias"].grad, biases.sum(0), atol=1e-5)


@settings(derandomize=True, max_examples=50, deadline=None)
@given(st.lists(st.lists(st.integers(1, 9), max_size=3), min_size=1, max_size=6), st.integers(1, 40))
def test_fragments_hold_every_row_once(shapes, count):
    shapes = {str(number): torch.Size(shape) for number, shape in enumerate(shapes)}
    held = {name: torch.zeros(shape) for name, shape in shapes.items()}
    for fragment in fragments_of(shapes, count):
        for name, rows in fragment:
            torch.atleast_1d(held[name])[rows] += 1
    assert all((times == 1).all() for times in held.values())


@pytest.mark.parametrize("scale", [0.0, 1e-20, 1.0, 1e20])
def test_four_bits_are_within_half_a_step(scale):
    values = scale * torch.randn(5 * 64, generator=torch.Generator().manual_seed(0))
    packed = four_bits.pack(values)
    steps = values.view(5, 64).abs().amax(1, keepdim=True) / 7
    assert packed.nbytes == 5 * 34 and ((four_bits.unpack(packed) - values).view(5, 64).abs() <= 0.505 * steps).all()
