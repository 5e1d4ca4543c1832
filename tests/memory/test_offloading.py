"""Blocks that wait on the host, and checkpointing by share. Neither changes the model."""

from functools import partial

import numpy as np
import pytest
import torch
from PIL import Image

import twin
from lit_dreambooth import DreamBooth, load_run
from lit_dreambooth.errors import UserError
from lit_dreambooth.families.inputs import Inputs
from lit_dreambooth.model.frozen import FrozenBase
from lit_dreambooth.model.transforms import offloading
from tests.in_process import train, train_run
from tests.language_flows.pipelines import CLASSES, case
from tests.language_flows.settings import SHOWN
from tests.memory.test_quantized import NF4
from tests.running import disagreement
from tests.twins import ON_GPU, counted, needs_twin
from twin import counting

ALL = {"model.offload_blocks": 1000}
FP32_ON_GPU = {**ON_GPU, "trainer.precision": "32-true"}


def device_bytes(module):
    storages = (tensor.untyped_storage() for tensor in (*module.parameters(), *module.buffers()))
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())


@pytest.mark.parametrize("name", ["sd1", "sdxl", "sd3", "flux", *map(case, CLASSES)])
@pytest.mark.slow("sd1", "sd3", "flux[23]-*", "qwen-image-21", "krea2")
def test_every_family_gives_the_same_model(fit_here, lora_of, plain, tmp_path, name):
    """With a cache of its own, the text encoder and the maker of the class images are offloaded too."""
    lean = {**ALL, "model.gradient_checkpointing": 0.5, "data.cache_dir": tmp_path}
    assert disagreement(plain(name), fit_here({**lora_of(name), **lean})) < 1e-4


@pytest.mark.parametrize(("count", "share"), [(1, 0), (2, 1), (3, 0.3), (1000, 0), (0, 0.3), (0, 0.8)])
def test_any_count_and_share_give_the_same_model(fit_here, lora_of, plain, count, share):
    lean = {"model.offload_blocks": count, "model.gradient_checkpointing": share}
    assert disagreement(plain("sdxl"), fit_here({**lora_of("sdxl"), **lean})) < 1e-5


@pytest.mark.parametrize("quantize", ["int8", "fp8", NF4])
@pytest.mark.slow("int8")
def test_a_quantized_base_gives_the_same_bits(fit_here, lora_of, plain, quantize):
    lean = {**ALL, "model.quantize": quantize, "model.gradient_checkpointing": True}
    assert disagreement(plain("flux", quantize), fit_here({**lora_of("flux"), **lean})) == 0


def test_a_share_of_the_blocks_runs_twice(tiny_base):
    model = DreamBooth(base=tiny_base("sdxl"), lora_rank=2, gradient_checkpointing=0.5)
    model.configure_model()
    blocks = model.network.blocks(model.family.repeated_blocks)
    calls = []
    for block in blocks:
        block.register_forward_pre_hook(lambda called, _: calls.append(called))
    text = {name: torch.ones(1, *shape) for name, shape in model.family.embedding_shapes(77).items()}
    noisy = torch.ones(1, 4, 8, 8, requires_grad=True)
    model.network(Inputs(noisy, torch.ones(1), text, torch.ones(1, 6))).sum().backward()
    assert len(calls) - len(blocks) == (len(blocks) + 1) // 2


def test_the_device_holds_two_blocks_however_the_network_is_moved(tiny_base):
    whole, lean = (DreamBooth(base=tiny_base("sdxl"), lora_rank=2, offload_blocks=count) for count in (0, 1000))
    for model in (whole, lean):
        model.configure_model()
    sizes = sorted(map(offloading.waiting_bytes, whole.network.offloadable_blocks().values()))
    lean.to("cpu").load_state_dict(lean.state_dict())
    assert len(sizes) > 2
    assert device_bytes(whole) - device_bytes(lean) >= 0.99 * sum(sizes[:-2])
    drawn = [np.array(model.generate("a thing", steps=2)[0]) for model in (whole, lean)]
    assert np.array_equal(*drawn)


@pytest.mark.parametrize("name", ["flux", case("qwen-image"), case("flux2-dev")])
def test_a_text_encoder_runs_a_layer_at_a_time_to_the_same_bits(tiny_base, name):
    whole, lean = (DreamBooth(base=tiny_base(name), lora_rank=2, offload_blocks=count).model.frozen for count in (0, 1))
    torch.testing.assert_close(lean.encode_caption("a thing"), whole.encode_caption("a thing"), atol=0, rtol=0)
    for component in lean.family.text_encoders:
        assert any(map(offloading.is_waiting, FrozenBase._part(lean, component).modules()))


def test_it_samples_on_another_base_and_goes_on(fit_here, lora_of, plain, tiny_base):
    settings = {**lora_of("z-image"), **SHOWN, "samples.every": 1, "samples.base": tiny_base("z-image-distilled")}
    whole, lean = (fit_here({**settings, "model.quantize": "int8", "model.offload_blocks": count}) for count in (0, 3))
    assert disagreement(whole, lean) == 0
    grids = [np.array(Image.open(max((run / "samples").glob("step*")))) for run in (whole, lean)]
    assert np.array_equal(*grids)
    assert np.array_equal(*(np.array(load_run(run).generate("a thing")[0]) for run in (whole, lean)))


def test_a_resume_may_offload_otherwise_and_on_two_ranks(fit, usual, lora_of, plain, tmp_path):
    train_run({**usual, **lora_of("flux"), "trainer.max_steps": 1, "model.offload_blocks": 1}, tmp_path)
    fit({**lora_of("flux"), **ALL, **SHOWN, "output_dir": tmp_path}, ranks=2)
    assert disagreement(plain("flux"), tmp_path) < 1e-4


def _under_stock_ddp(settings, folder):
    train(settings, devices=2, strategy="ddp").lightning_module.export(folder / "model")


def test_under_a_stock_ddp(command, usual, lora_of, plain, tmp_path):
    settings = {**usual, **lora_of("flux"), **ALL, "model.quantize": "int8"}
    command(ranks=2, program=partial(_under_stock_ddp, settings, tmp_path)).wait().succeeded()
    assert disagreement(plain("flux", "int8"), tmp_path) < 1e-4


@needs_twin
@pytest.mark.parametrize(("name", "quantize", "share"), [("sdxl", None, 0.5), ("flux", "fp8", 1), ("flux", "nf4", 0)])
@pytest.mark.slow("flux-fp8-*")
def test_on_the_twin_the_host_never_waits_and_nothing_is_copied_back(fit, lora_of, tmp_path, name, quantize, share):
    if quantize == "nf4":
        pytest.importorskip("bitsandbytes")
    settings = {**lora_of(name), **FP32_ON_GPU, **SHOWN, "model.quantize": quantize, "trainer.max_steps": 4}
    settings |= {"data.cache_dir": tmp_path / "cache"}
    lean = {**ALL, "model.gradient_checkpointing": share, **counted(tmp_path)}
    lean_run, whole_run = (fit({**settings, **more}, before=twin.start).run for more in (lean, {}))
    assert disagreement(whole_run, lean_run) < 1e-5
    assert not counting.read(tmp_path, 0)[3].waits


def _without(method):
    twin.start()
    setattr(offloading._Slot, method, lambda _: None)


@needs_twin
@pytest.mark.parametrize(
    ("method", "race"),
    [("wait_for_copy", "uses memory that another stream writes"), ("_wait_for_last_user", "overwrites memory")],
)
def test_on_the_twin_a_missing_wait_is_an_error(fit, lora_of, method, race):
    assert race in fit({**lora_of("sdxl"), **FP32_ON_GPU, **ALL}, status=1, before=partial(_without, method)).stderr


@pytest.mark.parametrize(
    ("settings", "fix"),
    [
        ({"model.lora_rank": None, "model.lora_alpha": None}, "fsdp_offload"),
        ({"trainer.strategy": "fsdp"}, "does not work under fsdp"),
        ({"model.cuda_graphs": True}, "cuda_graphs cannot record"),
        ({"model.offload_blocks": -1}, "must be at least 0"),
        ({"model.gradient_checkpointing": 1.5}, "at most 1"),
    ],
)
def test_what_cannot_work_is_refused_with_the_fix(fit_here, lora_of, settings, fix):
    with pytest.raises(UserError, match=fix):
        fit_here({**lora_of("sd1"), **ALL, **settings})


@pytest.mark.gpu
@pytest.mark.parametrize("quantize", [None, "fp8"])
def test_on_a_gpu_it_gives_the_same_model(fit, lora_of, quantize):
    settings = {**lora_of("sdxl"), **FP32_ON_GPU, "trainer.devices": 1, "model.quantize": quantize}
    lean = {**ALL, "model.gradient_checkpointing": 0.5}
    assert disagreement(fit(settings).run, fit({**settings, **lean}).run) < 1e-3
