"""LoKr, a rank for convolutions, LoRA+, and an adapter's strength."""

import json
import os
import subprocess

import pytest
import torch
from peft import LoKrConfig, inject_adapter_in_model
from safetensors.torch import load_file
from torch import nn

import twin
from lit_dreambooth import DreamBooth, load_run
from lit_dreambooth.adapters.lokr_layer import make_lean
from lit_dreambooth.adapters.strength import at_strength
from lit_dreambooth.errors import UserError
from lit_dreambooth.families.inputs import Inputs
from lit_dreambooth.storage.tensorfile import Lazy
from tests import hooks, reference
from tests.in_process import SGD, parts, train
from tests.running import ROOT, weights
from tests.twins import ON_GPU, needs_twin

PLAIN = {"data.class_prompt": None, "model.learning_rate": 1e-2}
LOKR = {**PLAIN, "model.adapter": "lokr", "model.lora_rank": 1, "model.lora_alpha": 3, "model.lokr_factor": 2}
CONVOLUTIONS = {"model.lora_rank": 4, "model.lora_alpha": 2, "model.lora_conv_rank": 2, "model.lora_conv_alpha": 5}
NOISY = torch.randn(1, 4, 8, 8, generator=torch.Generator().manual_seed(0))


def saved(run):
    return load_file(max(run.glob("checkpoints/*")) / "weights.safetensors")


@torch.no_grad()
def output_of(model):
    """Gives what `reference.output` gives, from the network that trained."""
    text = (
        model.model.frozen.tokenize(["a sks thing"])
        if model.network.encoders
        else model.model.frozen.embed_prompt("a sks thing")
    )
    return model.network(Inputs(NOISY, torch.tensor([500]), text, torch.tensor([[32.0, 32, 0, 0, 32, 32]])))


def assert_near(ours, wanted, base):
    assert (ours - wanted).norm() < 1e-3 * (wanted - base).norm()


@pytest.mark.parametrize(("rank", "factor"), [(2, 2), (2, -1), (100, 3)])
def test_the_lean_lokr_layer_is_pefts(rank, factor):
    torch.manual_seed(0)
    config = LoKrConfig(
        r=rank, alpha=rank if rank > 2 else 5, decompose_factor=factor, target_modules=["0"], init_weights=False
    )
    model = inject_adapter_in_model(config, nn.Sequential(nn.Linear(36, 60)))
    x = torch.randn(2, 5, 36)
    trained = [weight for weight in model.parameters() if weight.requires_grad]

    def output_and_gradients():
        output = model(x)
        return output, *torch.autograd.grad(output.square().sum(), trained)

    theirs = output_and_gradients()
    make_lean(model)
    assert type(model[0]).__name__ == "LeanLokr"
    torch.testing.assert_close(output_and_gradients(), theirs, rtol=1e-4, atol=1e-4)


def applied_as_in_comfyui(pipeline, file):
    """Its rule: the product of the two matrices, times alpha / rank only where the second is split."""
    tensors = load_file(file)
    layers = {f"lora_unet_{path.replace('.', '_')}": layer for path, layer in pipeline.unet.named_modules()}
    layers |= {
        f"lora_te_text_model_{path.replace('.', '_')}": layer for path, layer in pipeline.text_encoder.named_modules()
    }
    for stem in {key.partition(".")[0] for key in tensors}:
        if f"{stem}.lokr_w2" in tensors:
            large = tensors[f"{stem}.lokr_w2"]
        else:
            down = tensors[f"{stem}.lokr_w2_b"]
            large = tensors[f"{stem}.lokr_w2_a"] @ down * tensors[f"{stem}.alpha"] / len(down)
        small = tensors[f"{stem}.lokr_w1"].view(*tensors[f"{stem}.lokr_w1"].shape, *[1] * (large.ndim - 2))
        layers[stem].weight.data += torch.kron(small, large).reshape(layers[stem].weight.shape)
    return pipeline


@pytest.mark.parametrize(
    "more",
    [
        {"model.train_text_encoder": True},
        {"model.lora_rank": 1000},
        {"model.lora_conv_rank": 2, "model.lora_conv_alpha": 1},
    ],
)
def test_a_lokrs_file_and_its_merged_pipeline_are_the_trained_model(usual, tiny_base, tmp_path, more):
    model = train({**usual, **LOKR, **more}).lightning_module
    model.export(tmp_path / "model")
    wanted, base = output_of(model), reference.output(reference.load(tiny_base()))
    pipeline = applied_as_in_comfyui(reference.load(tiny_base()), tmp_path / "model/kohya/lora.safetensors")
    assert_near(reference.output(pipeline), wanted, base)
    merged = reference.load(tiny_base())
    trained = {name: Lazy.of(weight.detach()) for name, weight in model.network.trained().items()}
    for name, weight in model.spec.lora.merged(model.family, trained).items():
        component, _, path = name.partition(".")
        getattr(merged, component).get_parameter(path).data = weight.load()
    assert_near(reference.output(merged), wanted, base)


def test_a_lokr_on_convolutions_is_sized_and_trains(fit_here):
    trained = saved(fit_here({**LOKR, "model.lora_conv_rank": 2, "data.micro_batch_size": None}))
    assert all(weight.any() for name, weight in trained.items() if "conv1.lokr_w2" in name)
    assert any("conv1.lokr_w2" in name for name in trained)


def test_a_lokr_starts_as_the_base_and_has_fewer_weights(usual, tiny_base):
    lokr, lora = (parts({**usual, "model.lora_rank": 4, "model.adapter": kind})[0] for kind in ("lokr", "lora"))
    for model in (lokr, lora):
        model.configure_model()
    torch.testing.assert_close(output_of(lokr), reference.output(reference.load(tiny_base())), atol=1e-5, rtol=0)
    counts = [sum(map(torch.numel, model.network.trained().values())) for model in (lokr, lora)]
    assert counts[0] < counts[1] / 2


def test_a_lokr_run_resumes_under_fsdp_and_is_used_by_the_commands(fit, command, tiny_base, tmp_path):
    settings = {
        **LOKR,
        **SGD,
        "model.base": tiny_base("flux"),
        "data.class_prompt": "a thing",
        "model.prior": "prediction",
    }
    whole = fit(settings).run
    run = fit({**settings, **hooks.callback(hooks.SignalAt, step=2)}, status=75).run
    fit({**settings, "output_dir": run, "trainer.strategy": "fsdp"}, ranks=2)
    torch.testing.assert_close(saved(run), saved(whole), rtol=1e-3, atol=1e-7)
    assert all(key.startswith("lycoris_") for key in load_file(run / "model/kohya/lora.safetensors"))
    command("export", run, "--format=diffusers", f"--out={tmp_path}/merged").wait().succeeded()
    moved = weights(tmp_path / "merged")["transformer.transformer_blocks.0.attn.to_v.weight"]
    assert not moved.equal(weights(tiny_base("flux"))["transformer.transformer_blocks.0.attn.to_v.weight"])
    refused = command("export", run, "--format=diffusers-lora", f"--out={tmp_path}/lora").wait()
    assert refused.status == 2 and "diffusers cannot load a LoKr" in refused.stderr
    assert len(load_run(run).generate("a thing", steps=1, lora_scale=0.5)) == 1


@needs_twin
def test_a_lokr_trains_in_bf16_on_a_quantized_and_offloaded_base(fit):
    settings = {**LOKR, **ON_GPU, "model.quantize": "int8", "model.offload_blocks": 2, "trainer.max_steps": 2}
    trained = saved(fit(settings, before=twin.start).run)
    assert all(weight.any() for name, weight in trained.items() if "lokr_w2_b" in name)


@pytest.mark.skipif("COMFYUI" not in os.environ, reason="needs a checkout in COMFYUI, and its Python in COMFYUI_PYTHON")
@pytest.mark.parametrize("family", ["sd1", "flux", "sd3"])
def test_comfyuis_own_code_gives_a_lokrs_merged_weights(fit, command, tiny_base, tmp_path, family):
    convolutions = {"model.lora_conv_rank": 2} if family == "sd1" else {}
    run = fit(
        {**LOKR, **convolutions, "model.base": tiny_base(family), "model.lora_targets": ["transformer_blocks.*"]}
    ).run
    denoiser = "unet" if family == "sd1" else "transformer"
    command("export", run, "--format=diffusers", f"--out={tmp_path}/merged").wait().succeeded()
    files = [next(folder.glob(f"{denoiser}/*.safetensors")) for folder in (tiny_base(family), tmp_path / "merged")]
    script = [os.environ["COMFYUI_PYTHON"], ROOT / "tools/comfyui_lokr.py", os.environ["COMFYUI"]]
    done = subprocess.run([*script, run / "model/kohya/lora.safetensors", *files], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    found = json.loads(done.stdout.splitlines()[-1])
    assert found["patched"] > 8 and not found["unloaded"] and found["largest_error"] < 1e-3 * found["largest_change"]


def test_convolutions_have_their_own_rank_and_alpha_in_every_file(usual, tiny_base, tmp_path):
    model = train({**usual, **PLAIN, **CONVOLUTIONS}).lightning_module
    layers = {path: layer for path, layer in model.network.denoiser.named_modules() if hasattr(layer, "lora_A")}
    found = {path.rpartition(".")[2]: (layer.r["default"], layer.scaling["default"]) for path, layer in layers.items()}
    assert found == dict.fromkeys(["conv1", "conv2", "conv"], (2, 2.5)) | dict.fromkeys(
        ["to_q", "to_k", "to_v", "0"], (4, 0.5)
    )
    model.export(tmp_path / "model")
    pipeline = reference.load(tiny_base())
    wanted, base = output_of(model), reference.output(pipeline)
    pipeline.load_lora_weights(tmp_path / "model")
    assert_near(reference.output(pipeline), wanted, base)
    again = DreamBooth(tiny_base(), lora_init=tmp_path / "model/kohya/lora.safetensors", lora_conv_rank=2)
    again.configure_model()
    assert_near(output_of(again), wanted, base)


def test_lora_plus_multiplies_the_up_matrices_steps_alone(usual):
    one_step = {**usual, **PLAIN, **SGD, "model.lora_rank": 2, "model.max_grad_norm": None, "trainer.max_steps": 1}

    class FromOnes(hooks.Callback):
        def on_train_start(self, trainer, module):
            for name, weight in module.network.trained().items():
                weight.data += 0.1 * ("lora_B" in name)
            self.start = {name: weight.detach().clone() for name, weight in module.network.trained().items()}

    moves = []
    for ratio in (1, 8):
        start = FromOnes()
        trained = train(
            {**one_step, "model.lora_plus_ratio": ratio}, callbacks=[start]
        ).lightning_module.network.trained()
        moves.append({name: (weight - start.start[name]).norm().item() for name, weight in trained.items()})
    for side, factor in (("lora_A", 1), ("lora_B", 8)):
        plain, plus = (sum(move for name, move in some.items() if side in name) for some in moves)
        assert plain > 0 and plus == pytest.approx(factor * plain, rel=1e-2)


def test_a_uniform_start_is_torchs_own_for_a_linear_layer(tiny_base):
    model = DreamBooth(tiny_base(), lora_rank=64, lora_start="uniform")
    model.configure_model()
    down = next(weight for name, weight in model.network.trained().items() if "lora_A" in name)
    theirs = nn.Linear(down.shape[1], 64).weight
    assert (down.std().item(), down.abs().max().item()) == pytest.approx(
        (theirs.std().item(), theirs.abs().max().item()), rel=0.1
    )


@pytest.mark.parametrize("kind", [{"model.lora_rank": 2}, {"model.lora_rank": 2, "model.lora_dora": True}, LOKR])
def test_a_strength_scales_each_layers_change(usual, tiny_base, kind):
    model = train({**usual, **PLAIN, **kind}).lightning_module
    whole = output_of(model)
    half = reference.load(tiny_base())
    trained = {name: Lazy.of(weight.detach()) for name, weight in model.network.trained().items()}
    for name, merged in model.spec.lora.merged(model.family, trained).items():
        half.unet.get_parameter(name.removeprefix("unet.")).data.lerp_(merged.load(), 0.5)
    base = reference.output(reference.load(tiny_base()))
    with at_strength(model.network, 0.5):
        assert_near(output_of(model), reference.output(half), base)
    with at_strength(model.network, 0):
        assert_near(output_of(model), base, whole)
    assert output_of(model).equal(whole)


@pytest.mark.parametrize(
    ("settings", "said"),
    [
        ({"model.adapter": "lokr"}, "Set model.lora_rank"),
        ({**LOKR, "model.lora_dora": True}, "is for a LoRA"),
        ({"model.lora_rank": 2, "model.lokr_factor": 4}, "Set model.adapter to lokr"),
        ({"model.lora_rank": 2, "model.lora_conv_alpha": 4}, "model.lora_conv_rank is not"),
        ({"model.lora_rank": 2, "model.lora_conv_rank": 2, "model.base": "flux"}, "has no such convolutions"),
        (
            {"model.lora_rank": 2, "model.lora_plus_ratio": 4, "model.optimizer": "prodigy"},
            "Set model.lora_plus_ratio to 1",
        ),
    ],
)
def test_keys_that_do_not_go_together_are_refused(usual, tiny_base, settings, said):
    with pytest.raises(UserError, match=said):
        train({**usual, **settings, "model.base": tiny_base(settings.get("model.base", "sd1"))})
