"""SD 3 and FLUX.1: the loss, the strategies, a quantized base and the exports."""

import math

import pytest
import torch
from diffusers import FluxPipeline
from diffusers.loaders import single_file_utils
from diffusers.pipelines.flux.pipeline_flux import calculate_shift
from peft import LoraConfig
from PIL import Image
from safetensors.torch import load_file

from lit_dreambooth.families.inputs import Inputs
from tests import hooks, reference
from tests.running import disagreement, metrics
from tests.test_loss import ONE_STEP

TOKENS = 24
SGD = {"model.optimizer": "sgd", "model.learning_rate": 0.1, "model.max_grad_norm": 0.1, "model.ema_decay": 0.9}
SHOWN = {"samples.prompts": ["a sks thing"], "samples.steps": 2}
LORA = {"model.lora_rank": 2, "model.lora_alpha": 5}


@pytest.fixture(scope="module")
def keys_of(tiny_base):
    return lambda family: {"model.base": tiny_base(family), "model.max_caption_tokens": TOKENS, "data.bucket_step": 8}


@pytest.fixture(scope="module")
def train(fit, keys_of):
    return lambda family, settings, **options: fit({**keys_of(family), **settings}, **options)


@pytest.fixture(scope="module")
def train_here(fit_here, keys_of):
    return lambda family, settings: fit_here({**keys_of(family), **settings})


def velocity(pipeline, noisy, sigma, caption, guidance=1.0):
    if not isinstance(pipeline, FluxPipeline):
        options = {"do_classifier_free_guidance": False, "max_sequence_length": TOKENS}
        states, _, pooled, _ = pipeline.encode_prompt(caption, None, None, "cpu", **options)
        return pipeline.transformer(noisy, states, pooled, 1000 * sigma).sample
    states, pooled, text_ids = pipeline.encode_prompt(caption, None, "cpu", max_sequence_length=TOKENS)
    _, channels, height, width = noisy.shape
    image_ids = pipeline._prepare_latent_image_ids(1, height // 2, width // 2, "cpu", torch.float32)
    packed = pipeline._pack_latents(noisy, 1, channels, height, width)
    output = pipeline.transformer(packed, states, pooled, sigma, image_ids, text_ids, torch.tensor([guidance])).sample
    return pipeline._unpack_latents(output, 4 * height, 4 * width, 4)


@torch.no_grad()
def output(pipeline):
    noisy = torch.randn(1, 4, 8, 12, generator=torch.Generator().manual_seed(0))
    return velocity(pipeline, noisy, torch.tensor([0.5]), "a sks thing")


def flow_loss(pipeline, passes, settings):
    errors, config = {False: [], True: []}, pipeline.vae.config
    for one in passes:
        for n, caption in enumerate(one["captions"]):
            row = {name: value[n : n + 1] for name, value in one.items() if torch.is_tensor(value)}
            posterior = pipeline.vae.encode(row["pixels"].permute(0, 3, 1, 2) / 127.5 - 1).latent_dist
            latents = (
                posterior.mean + posterior.std * row["latent_draw"] - config.shift_factor
            ).detach() * config.scaling_factor
            sigma = row["time_draw"]
            is_flux = isinstance(pipeline, FluxPipeline)
            if settings.get("model.timestep_sampling", "uniform" if is_flux else "logit_normal") == "logit_normal":
                sigma = torch.distributions.Normal(0, 1).icdf(sigma).sigmoid()
            mu = calculate_shift(latents[0, 0].numel() // 4) if is_flux else math.log(pipeline.scheduler.config.shift)
            if not is_flux or "model.timestep_sampling" in settings:
                sigma = pipeline.scheduler.time_shift(mu, 1.0, sigma)
            noisy = (1 - sigma) * latents + sigma * row["noise"]
            predicted, target = (
                velocity(pipeline, noisy, sigma, caption, settings.get("model.guidance", 1.0)),
                row["noise"] - latents,
            )
            if "model.flow_target" in settings:
                predicted, target = noisy - sigma * predicted, latents
            errors[bool(row["is_prior"])].append((predicted - target).square().mean())
    return sum(torch.stack(some).mean() for some in errors.values())


def with_weights(base, values):
    pipeline = reference.load(base)
    for component in {name.split(".")[0] for name in values if ".lora_" in name}:
        layers = {name.split(".", 1)[1].split(".lora_")[0] for name in values if name.startswith(f"{component}.")}
        getattr(pipeline, component).add_adapter(LoraConfig(r=2, lora_alpha=5, target_modules=sorted(layers)))
    parameters = {name: getattr(pipeline, name.split(".")[0]).get_parameter(name.split(".", 1)[1]) for name in values}
    for name, parameter in parameters.items():
        parameter.data.copy_(values[name])
    return pipeline, parameters


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("sd3", {"model.train_text_encoder": True, "model.text_encoder_learning_rate": 1.0}),
        ("sd3", {**LORA, "model.timestep_sampling": "uniform", "model.flow_target": "image"}),
        (
            "flux",
            {"model.guidance": 3.5, "model.gradient_checkpointing": True, "model.timestep_sampling": "logit_normal"},
        ),
        ("flux", {**LORA, "model.train_text_encoder": True, "model.text_encoder_learning_rate": 1.0}),
    ],
)
def test_loss_and_gradients(train_here, tiny_base, family, settings):
    run = train_here(family, {**ONE_STEP, **settings, "trainer.callbacks": [hooks.Record()]})
    passes, before = torch.load(run / "first-step.pt")
    after = load_file(run / "checkpoints/step-00000001/weights.safetensors")
    pipeline, parameters = with_weights(tiny_base(family), before)
    loss = flow_loss(pipeline, passes, settings)
    assert metrics(run)[0]["train/loss"] == pytest.approx(loss.item(), rel=1e-5)
    expected = torch.cat([gradient.flatten() for gradient in torch.autograd.grad(loss, list(parameters.values()))])
    moved = torch.cat([(before[name] - after[name]).flatten() for name in parameters])
    assert (moved - expected).norm() < 2e-3 * expected.norm()
    assert not any(name.startswith("text_encoder_3" if family == "sd3" else "text_encoder_2") for name in after)


TWO_BY_TWO = {
    "class_path": "lightning.pytorch.strategies.ModelParallelStrategy",
    "init_args": {"tensor_parallel_size": 2},
}
RECIPES = {
    "full": {},
    "lora": LORA,
    "int8": {**LORA, "model.quantize": "int8"},
    "text": {"model.train_text_encoder": True},
}


@pytest.fixture(scope="module")
def alone(train_here):
    runs = {}

    def find(family, recipe):
        if (family, recipe) not in runs:
            runs[family, recipe] = train_here(family, {**SGD, **SHOWN, **RECIPES[recipe]})
        return runs[family, recipe]

    return find


@pytest.mark.parametrize(
    ("family", "recipe", "strategy", "ranks"),
    [
        ("sd3", "text", "ddp", 2),
        ("sd3", "text", "fsdp", 2),
        ("sd3", "text", "tensor_parallel", 2),
        ("sd3", "lora", TWO_BY_TWO, 4),
        ("sd3", "lora", "deepspeed_stage_2", 2),
        ("flux", "int8", "ddp", 2),
        ("flux", "int8", "fsdp", 2),
        ("flux", "int8", "deepspeed_stage_3", 2),
        ("flux", "lora", "tensor_parallel", 2),
        ("flux", "full", TWO_BY_TWO, 4),
    ],
)
@pytest.mark.slow(
    "*-4", "sd3-text-ddp-2", "flux-int8-fsdp-2", "sd3-text-fsdp-2", "flux-lora-tensor*", "sd3-lora-deepspeed*"
)
def test_ranks_give_the_model_of_one_process(train, alone, tiny_base, family, recipe, strategy, ranks):
    """The first step is one process's, so that the strategy also loads a checkpoint."""
    settings, whole = {**SGD, **SHOWN, **RECIPES[recipe]}, alone(family, recipe)
    run = train(family, {**settings, **hooks.callback(hooks.SignalAt, step=1)}, status=75).run
    train(family, {**settings, "output_dir": run, "trainer.strategy": strategy}, ranks=ranks)
    assert disagreement(whole, run, tiny_base(family)) < 1e-4
    for column in ("train/loss", "train/grad_norm"):
        assert [row[column] for row in metrics(run)] == pytest.approx([row[column] for row in metrics(whole)], rel=1e-4)
    grids = (Image.open(folder / "samples/before-after.png").tobytes() for folder in (run, whole))
    assert max(abs(a - b) for a, b in zip(*grids, strict=True)) <= 3


def test_a_quantized_base_trains_nearly_the_same_lora(alone, train_here):
    dora = {**SGD, **LORA, "model.lora_dora": True}
    assert 0 < disagreement(train_here("sd3", dora), train_here("sd3", {**dora, "model.quantize": "int8"})) < 0.05
    assert 0 < disagreement(alone("flux", "lora"), alone("flux", "int8")) < 0.05


@pytest.mark.parametrize(("family", "recipe"), [("sd3", "full"), ("sd3", "lora"), ("flux", "full"), ("flux", "lora")])
def test_diffusers_loads_the_exports(alone, command, tiny_base, tmp_path, family, recipe):
    run, base = alone(family, recipe), tiny_base(family)
    wanted = output(with_weights(base, load_file(run / "checkpoints/step-00000004/weights.safetensors"))[0])
    moved = (wanted - output(reference.load(base))).norm()
    pipeline = reference.load(base if recipe == "lora" else run / "model")
    if recipe == "lora":
        pipeline.load_lora_weights(run / "model")
    assert (output(pipeline) - wanted).norm() < 1e-2 * moved

    command("export", run, "--format=single-file", "--out", file := tmp_path / "one.safetensors").wait().succeeded()
    pipeline = reference.load(base)
    pipeline.transformer.load_state_dict(from_original(family, load_file(file)))
    assert (output(pipeline) - wanted).norm() < 1e-2 * moved
    if recipe == "lora":  # The kohya file's change to the base's original layers gives the merged ones.
        merged, change = load_file(file), load_file(run / "model/kohya/lora.safetensors")
        for name in merged:
            if (
                stem := "lora_unet_"
                + name.removeprefix("model.diffusion_model.").removesuffix(".weight").replace(".", "_")
            ) + ".alpha" in change:
                down, up, alpha = (
                    change.pop(f"{stem}.{part}") for part in ("lora_down.weight", "lora_up.weight", "alpha")
                )
                merged[name] -= alpha / len(down) * up @ down
        assert not change
        original = reference.load(base).transformer.state_dict()
        assert all(
            torch.allclose(value, original[name], atol=1e-6) for name, value in from_original(family, merged).items()
        )


def from_original(family, tensors):
    """By diffusers' own converters. FLUX's splits at the published model's width, so it is told ours."""
    tensors = {name: value for name, value in tensors.items() if not name.startswith("first_stage_model.")}
    if family == "sd3":
        return single_file_utils.convert_sd3_transformer_checkpoint_to_diffusers(tensors)
    split = torch.split
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch, "split", lambda tensor, sizes, dim: split(tensor, [size // 192 for size in sizes], dim))
        return single_file_utils.convert_flux_transformer_checkpoint_to_diffusers(tensors)


@pytest.mark.parametrize("family", ["sd3", "flux"])
def test_our_sampler_draws_what_diffusers_does(train_here, tiny_base, tmp_path, family):
    squares = {"data.class_data": tmp_path, "data.buckets": False}
    train_here(family, {**squares, "trainer.max_steps": 1, "model.class_image_guidance_scale": 3})
    pipeline, noise = (
        reference.load(tiny_base(family)),
        torch.randn(1, 4, 8, 8, generator=torch.Generator().manual_seed(1)),
    )
    latents = pipeline._pack_latents(noise, 1, 4, 8, 8) if family == "flux" else noise
    options = {"num_inference_steps": 2, "guidance_scale": 3, "height": 32, "width": 32, "max_sequence_length": TOKENS}
    theirs, ours = (
        pipeline("a thing", latents=latents, **options).images[0],
        Image.open(sorted(tmp_path.glob("*.png"))[1]),
    )
    assert max(abs(a - b) for a, b in zip(theirs.tobytes(), ours.tobytes(), strict=True)) <= 1


@pytest.mark.parametrize(
    ("family", "settings", "said"),
    [
        ("sd1", {"trainer.strategy": "tensor_parallel", "trainer.devices": 2}, "is a UNet"),
        ("flux", {"trainer.strategy": "tensor_parallel", "trainer.devices": 3}, "must divide 2 heads"),
        ("flux", {"model.quantize": "int8"}, "model.lora_rank"),
        ("sd3", {"model.min_snr_gamma": 5}, "not for the loss of SD 3.5"),
    ],
)
def test_what_cannot_be_right_is_refused(train, family, settings, said):
    assert said in train(family, settings, status=2).stderr


def test_fluxs_rotary_tables_are_computed_once_for_each_shape(tiny_base, monkeypatch):
    """A portrait has as many patches as a landscape, and other tables."""
    from diffusers.models.transformers.transformer_flux import FluxPosEmbed

    from lit_dreambooth import DreamBooth

    def network():
        model = DreamBooth(str(tiny_base("flux")), lora_rank=2)
        model.configure_model()
        return model.network

    def predict(network, *size):
        torch.manual_seed(0)
        family = network.family
        text = {name: torch.randn(1, *shape) for name, shape in family.embedding_shapes(7).items()}
        return network(
            Inputs(torch.randn(1, family.latent_channels, *size), torch.tensor([500.0]), text, torch.ones(1, 6))
        )

    expected = predict(network(), 4, 8)
    calls = []
    forward = FluxPosEmbed.forward
    monkeypatch.setattr(FluxPosEmbed, "forward", lambda self, ids: calls.append(1) or forward(self, ids))
    used = network()
    with torch.inference_mode():
        predict(used, 8, 4)
        predict(used, 4, 8)
    found = predict(used, 4, 8)
    found.sum().backward()
    assert torch.equal(found, expected) and len(calls) == 2
