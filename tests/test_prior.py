"""`model.prior: prediction` trains towards the frozen base's own prediction, to the same model on any devices."""

import json

import pytest
import torch
from diffusers import DDPMScheduler

import twin
from tests import hooks, reference
from tests.in_process import SGD, parts, stock_trainer
from tests.running import disagreement, flags, metrics, report
from tests.twins import ON_GPU, needs_twin

PREDICTION = {"model.prior": "prediction", "model.prior_loss_weight": 30, "model.train_text_encoder": True}
LORA = {"model.lora_rank": 2, "model.learning_rate": 0.3}
METHODS = {"lora": LORA, "dora": {**LORA, "model.lora_dora": True}, "full": {}}


class Disturb(hooks.Record):
    """Moves the trained weights away from the base's, or the prior's loss would be 0."""

    def on_train_start(self, trainer, module):
        for weight in module.network.trained().values():
            weight.data += 0.03 * torch.randn_like(weight)


@pytest.mark.parametrize("method", METHODS)
def test_the_prior_is_the_distance_from_diffusers_untrained_pipeline(usual, tiny_base, tmp_path, method):
    settings = {**usual, **PREDICTION, **METHODS[method], "data.cache": "off", "trainer.max_steps": 1}
    trainer = stock_trainer(settings, callbacks=[Disturb()], default_root_dir=tmp_path)
    trainer.fit(*parts(settings))
    passes, before = torch.load(tmp_path / "first-step.pt")
    base, trained = reference.load(tiny_base()), reference.load(tiny_base())
    if method == "full":
        for name, model in reference.models(trained).items():
            model.load_state_dict({key: before[f"{name}.{key}"] for key, _ in model.named_parameters()}, strict=False)
    else:
        reference.add_lora(trained, 2, 2, method == "dora", before)

    scheduler = DDPMScheduler.from_config(base.scheduler.config)
    errors, keys = [], {False: [], True: []}
    for one in passes:
        for n, caption in enumerate(one["captions"]):
            keys[bool(one["is_prior"][n])].append(one["keys"][n])
            if one["is_prior"][n]:
                assert caption == "a thing"
                posterior = base.vae.encode(one["pixels"][n : n + 1].permute(0, 3, 1, 2) / 127.5 - 1).latent_dist
                latents = (posterior.mean + posterior.std * one["latent_draw"][n]) * base.vae.config.scaling_factor
                time = (one["time_draw"][n : n + 1] * 1000).long()
                noisy = scheduler.add_noise(latents, one["noise"][n : n + 1], time)
                ours, theirs = (reference.predict(pipe, noisy, time, caption, None) for pipe in (trained, base))
                errors.append((ours - theirs).square().mean().item())
    assert sorted(keys[True]) == sorted(keys[False]) and min(errors) > 1e-6
    assert trainer.callback_metrics["train/prior_loss"] == pytest.approx(30 * sum(errors) / 3, rel=1e-3)


@pytest.fixture(scope="module")
def alone(fit):
    runs = {}

    def run(method):
        if method not in runs:
            runs[method] = fit({**SGD, **PREDICTION, **METHODS[method]})
        return runs[method].run

    return run


def test_no_class_image_is_made_and_the_prior_acts(fit, alone, tiny_base):
    run = alone("lora")
    assert report(run)["data"]["class_images"] == 0 and report(run)["data"]["cache"]["encoded_images"] <= 7
    losses = [row["train/prior_loss"] for row in metrics(run)]
    assert losses[0] < 1e-9 and min(losses[1:]) > 1e-7
    assert disagreement(run, fit({**SGD, **PREDICTION, **LORA, "model.prior_loss_weight": 0}).run) > 1e-2


@pytest.mark.parametrize(
    ("method", "strategy", "ranks"),
    [("lora", "ddp", 2), ("lora", "fsdp", 3), ("lora", "deepspeed_stage_3", 2), ("full", "fsdp", 2)],
)
@pytest.mark.slow("*deepspeed*", "full-fsdp-2")
def test_several_devices_give_the_same_model(fit, alone, tiny_base, method, strategy, ranks):
    settings = {**SGD, **PREDICTION, **METHODS[method], "trainer.strategy": strategy, "data.micro_batch_size": 1}
    assert disagreement(alone(method), fit(settings, ranks=ranks).run, tiny_base()) < 1e-3


def test_a_pipeline_gives_the_same_model(fit, tiny_base):
    settings = {**SGD, **PREDICTION, **LORA, "model.base": tiny_base("flux"), "model.train_text_encoder": False}
    assert disagreement(fit(settings).run, fit({**settings, "trainer.strategy": "pipeline"}, ranks=2).run) < 1e-3


def test_a_stopped_run_ends_with_the_same_model(fit, alone):
    settings = {**SGD, **PREDICTION, **LORA}
    run = fit({**settings, **hooks.callback(hooks.SignalAt, step=2)}, status=75).run
    assert "model.prior is" in fit({**settings, "output_dir": run, "model.prior": "images"}, status=2).stderr
    assert disagreement(alone("lora"), fit({**settings, "output_dir": run}).run) == 0


@needs_twin
def test_cuda_graphs_replay_it(fit):
    settings = {**SGD, **PREDICTION, **LORA, **ON_GPU, "data.buckets": False, "data.global_batch_size": 1}
    settings |= {"trainer.max_steps": 7, "trainer.precision": "32-true"}
    replayed, eager = (fit({**settings, "model.cuda_graphs": on}, before=twin.start) for on in (True, False))
    assert "CUDA graphs are off" not in replayed.stderr
    assert disagreement(eager.run, replayed.run) < 1e-5


def test_doctor_counts_the_copy_of_the_base_where_all_weights_train(command, usual, tmp_path):
    def peak(prior):
        settings = {**usual, "model.prior": prior, "output_dir": tmp_path, "step_seconds": 1}
        return json.loads(command("doctor", "--json", *flags(settings)).wait().succeeded().stdout)["memory"][
            "peak_bytes"
        ]

    assert peak("prediction") > peak("images")
