"""The loss and its gradients equal a plain computation with diffusers on the same noise."""

import math

import pytest
import torch
from diffusers.optimization import get_scheduler
from safetensors.torch import load_file

from lit_dreambooth.optim.optimizers import schedule_factor
from tests import hooks, reference
from tests.in_process import train
from tests.running import metrics, weights

# One step of SGD at rate 1 moves each weight by minus its gradient.
ONE_STEP = {
    "model.optimizer": "sgd",
    "model.learning_rate": 1.0,
    "model.max_grad_norm": None,
    "data.cache": "off",
    "data.global_batch_size": 5,
    "trainer.max_steps": 1,
}
TEXT = {"model.train_text_encoder": True, "model.text_encoder_learning_rate": 0.5}
WEIGHTED = {"model.prior_loss_weight": 0.3, "model.min_snr_gamma": 0.5, "model.noise_offset": 0.1}


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("sd1", {}),
        ("sd1", {**TEXT, **WEIGHTED}),
        ("sd2", {**TEXT, **WEIGHTED}),
        ("sdxl", {"model.max_grad_norm": 0.1}),
        ("sdxl", {**TEXT, **WEIGHTED}),
        ("sd2", {**TEXT, "model.lora_rank": 2, "model.lora_alpha": 5}),
        ("sdxl", {**TEXT, "model.lora_rank": 2, "model.lora_alpha": 1, "model.lora_dora": True}),
    ],
)
def test_loss_and_gradients(usual, tiny_base, tmp_path, family, settings):
    given = {**usual, **ONE_STEP, **settings, "model.base": tiny_base(family)}
    trainer = train(given, callbacks=[hooks.Record()], default_root_dir=tmp_path)
    passes, before = torch.load(tmp_path / "first-step.pt")
    after = trainer.lightning_module.network.trained()
    logged = {name: float(value) for name, value in trainer.callback_metrics.items()}
    assert len({one["noise"].shape[2:] for one in passes}) > 1

    pipeline = reference.load(tiny_base(family))
    if rank := settings.get("model.lora_rank"):
        reference.add_lora(pipeline, rank, settings["model.lora_alpha"], "model.lora_dora" in settings, before)
    loss = reference.loss(pipeline, passes, *(WEIGHTED.values() if WEIGHTED.items() <= settings.items() else ()))
    loss.backward()
    assert logged["train/loss"] == pytest.approx(loss.item(), rel=1e-5)

    trained = [name for name in reference.models(pipeline) if name == "unet" or TEXT.items() <= settings.items()]
    gradients = {
        component: {
            f"{component}.{k}": p.grad for k, p in getattr(pipeline, component).named_parameters() if p.grad is not None
        }
        for component in trained
    }
    assert {name for some in gradients.values() for name in some} == set(after)
    norm = math.hypot(*(gradient.norm() for some in gradients.values() for gradient in some.values()))
    assert logged["train/grad_norm"] == pytest.approx(norm, rel=1e-4)
    clipped = min(1, settings.get("model.max_grad_norm", math.inf) / norm)
    assert (clipped < 1) == ("model.max_grad_norm" in settings)
    for component, some in gradients.items():
        expected = torch.cat([gradient.flatten() for gradient in some.values()]) * clipped
        moved = torch.cat([(before[name] - after[name]).flatten() for name in some]) / (
            1 if component == "unet" else 0.5
        )
        assert (moved - expected).norm() < 2e-3 * expected.norm()


@pytest.mark.parametrize("schedule", ["constant", "linear", "cosine", "cosine_with_restarts", "polynomial"])
def test_after_the_warm_up_schedules_are_diffusers(schedule):
    optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)], lr=1.0)
    theirs = get_scheduler(schedule, optimizer, num_warmup_steps=4, num_training_steps=20, num_cycles=2, power=2)
    ours = [schedule_factor(schedule, step, 4, 20, 2, 2) for step in range(20)]
    assert ours[:4] == [0.25, 0.5, 0.75, 1.0]
    assert ours[4:] == pytest.approx([theirs.lr_lambdas[0](step) for step in range(4, 20)], abs=1e-6)


def test_the_moving_average_follows_the_weights(fit_here):
    run = fit_here({"model.ema_decay": 0.2, "checkpoint_every": 1, "keep_checkpoints": 4})
    name, average = "unet.conv_in.weight", None
    for step in range(4):
        now = load_file(run / f"checkpoints/step-{step + 1:08d}/weights.safetensors")[name]
        average = now if average is None else now.lerp(average, min(0.2, (1 + step) / (10 + step)))
    assert torch.allclose(weights(run / "model-ema")[name], average, atol=1e-7)
    assert not torch.allclose(now, average, atol=1e-5)


class CheckTypes(hooks.Callback):
    def on_train_batch_end(self, trainer, module, *_):
        types = {(parameter.requires_grad, parameter.dtype) for parameter in module.network.parameters()}
        assert types == {(True, torch.float32), (False, torch.bfloat16)}
        assert not module.model.frozen._loaded


def test_in_mixed_precision_trained_weights_are_fp32_and_unused_models_are_gone(fit_here):
    lora = {"model.lora_rank": 2}
    mixed = fit_here({**lora, "trainer.precision": "bf16-mixed", "trainer.callbacks": [CheckTypes()]})
    ours, exact = ([row["train/loss"] for row in metrics(run)] for run in (mixed, fit_here(lora)))
    assert ours != exact
    assert ours == pytest.approx(exact, rel=0.02)
