"""`auto` for the memory keys, and what a run does when a step runs out of memory all the same."""

import json
from functools import partial

import pytest
import torch
import yaml
from lightning.pytorch import Callback

import true_size
import twin
from lit_dreambooth import load_run
from lit_dreambooth.cli.lightning_cli import DreamBoothCLI
from lit_dreambooth.model.memory_plan import MemoryPlan
from lit_dreambooth.planning import memory
from lit_dreambooth.planning.cards import CARDS
from lit_dreambooth.planning.choosing import Chooser, Room
from tests import hooks
from tests.running import disagreement, flags
from tests.twins import ON_GPU, needs_twin

GIB = 2**30
AUTO = {f"model.{key}": "auto" for key in ("gradient_checkpointing", "offload_blocks", "quantize")}


@pytest.fixture(scope="module")
def flux(tmp_path_factory):
    return true_size.write("flux", tmp_path_factory.mktemp("flux"))


@pytest.fixture(scope="module")
def sizing(flux):
    return DreamBoothCLI(["--config=flux-lora", f"--model.base={flux}"]).build_elsewhere().sizing


@pytest.fixture(scope="module")
def choose(sizing):
    """choose(card, host) gives what `flux-lora` takes at true size, for so many GiB."""
    return lambda card, host: Chooser(sizing, Room("cuda", card * GIB, host * GIB), (1024, 1024)).choose()


def test_a_large_card_takes_nothing(choose):
    assert choose(80, 32).plan == MemoryPlan()


def test_exact_settings_come_first_and_go_no_further_than_needed(choose):
    plans = [choose(card, 64).plan for card in (44, 38, 32, 23.5, 16, 8)]
    assert not any(plan.quantize or plan.quantized_matmul for plan in plans)
    assert all(plan.modulations_ahead for plan in plans[1:])
    shares, counts = [plan.gradient_checkpointing for plan in plans], [plan.offload_blocks for plan in plans]
    assert shares[0] < shares[1] < shares[2] < shares[3] and plans[3].keep_attention
    assert not any(counts[:4]) and 0 < counts[4] < counts[5]


def test_a_slow_gpu_hides_more_copies_and_so_checkpoints_less(sizing):
    rooms = [Room("cuda", 12 * GIB, 64 * GIB, card=CARDS[name]) for name in ("RTX3060", "H100")]
    slow, fast = (Chooser(sizing, room, (1024, 1024)).choose().plan for room in rooms)
    assert slow.offload_blocks > fast.offload_blocks and slow.gradient_checkpointing < fast.gradient_checkpointing


def test_8_bit_products_come_with_a_quantized_base_that_auto_chose_and_will_compile(sizing, choose, monkeypatch):
    assert choose(8, 24).plan.quantized_matmul
    old_gpu = Room("cuda", 8 * GIB, 24 * GIB, compiles_int8=False)
    assert not Chooser(sizing, old_gpu, (1024, 1024)).choose().plan.quantized_matmul
    for key, value in (("compiles", False), ("quantize", "int8")):
        with monkeypatch.context() as patch:
            patch.setattr(sizing.model.keys, key, value)
            plan = choose(8, 24).plan
        assert plan.quantize == "int8" and not plan.quantized_matmul


def test_a_lora_that_adapts_the_modulations_keeps_them_on_the_device(flux):
    arguments = ["--config=flux-lora", f"--model.base={flux}", "--model.lora_targets=[to_q, norm.linear]"]
    sizing = DreamBoothCLI(arguments).build_elsewhere().sizing
    plan = Chooser(sizing, Room("cuda", 24 * GIB, 64 * GIB), (1024, 1024)).choose().plan
    assert plan.offload_blocks and not plan.modulations_ahead


def test_a_small_host_takes_the_least_loss_that_fits(choose):
    pytest.importorskip("bitsandbytes")
    choices = [choose(card, host) for card, host in ((8, 64), (8, 24), (6, 14))]
    assert [choice.plan.quantize for choice in choices] == [None, "int8", "nf4"]
    assert all(choice.fits for choice in choices)
    assert not choose(2, 64).fits


def test_doctor_shows_the_plan_with_the_hosts_memory_and_the_cost(command, flux, choose, mixed_photos, tmp_path):
    settings = {"config": "flux-lora", "model.base": flux, "output_dir": tmp_path, "data.instance_data": mixed_photos}
    settings |= {"data.buckets": False, "device_memory": "8GB", "host_memory": "24GB", "step_seconds": 5}
    shown = command("doctor", *flags(settings)).wait().succeeded().stdout
    count = choose(8, 24).plan.offload_blocks
    assert f"model.offload_blocks {count}, model.quantize int8, model.quantized_matmul true" in shown
    for said in ("of the 24.0 GB of RAM", "a pass takes at least", "int8 changes the model", ": it fits"):
        assert said in shown


def _on_a_card_that_needs(lossy):
    """The model is tiny, so the memory model is told that only the leanest exact or a quantized plan fits."""
    twin.start()

    def peak(footprint, placement, tiled=False):
        return 0 if (footprint.frozen < footprint.buffer_bytes if lossy else placement.offloaded > 2) else 10**15

    memory.Footprint.peak = peak


@needs_twin
def test_a_resume_keeps_what_changes_the_model_and_chooses_the_rest_anew(fit, lora_of, tmp_path):
    settings = {**lora_of("flux"), **ON_GPU, **AUTO, "trainer.precision": "32-true", "data.cache_dir": tmp_path}
    first = fit({**settings, "trainer.max_steps": 1}, before=partial(_on_a_card_that_needs, True))
    assert "model.quantize int8 changes the model" in first.stderr
    saved = yaml.safe_load((first.run / "config.yaml").read_text())["model"]
    assert (saved["quantize"], saved["offload_blocks"]) == ("int8", "auto")
    resumed = fit({**settings, "output_dir": first.run}, before=partial(_on_a_card_that_needs, False))
    assert "model.gradient_checkpointing false, model.offload_blocks 3:" in resumed.stderr
    given = {"model.quantize": "int8", "model.offload_blocks": 0, "model.gradient_checkpointing": False}
    assert disagreement(fit({**settings, **given}, before=twin.start).run, first.run) < 1e-5
    assert len(load_run(first.run).generate("a thing", steps=1)) == 1


def _on_a_host_with_no_room():
    memory.capacity = lambda *_: 10**8


def test_where_nothing_fits_auto_refuses_and_binds_the_next_start_to_nothing(fit, lora_of):
    refused = fit({**lora_of("sd1"), **AUTO}, before=_on_a_host_with_no_room, status=2)
    assert "This run does not fit" in refused.stderr and "Generating" not in refused.stderr
    assert "model.quantize null" in fit({**lora_of("sd1"), **AUTO, "output_dir": refused.run}).stderr


def test_a_run_that_chose_no_loss_keeps_that(fit_here, fit, lora_of, plain):
    run = fit_here({**lora_of("sd1"), **AUTO, "trainer.max_steps": 1})
    assert json.loads((run / "checkpoints/step-00000001/manifest.json").read_text())["config"]["model.quantize"] is None
    assert "model.quantize" not in fit({**lora_of("sd1"), **AUTO, "output_dir": run}).stderr
    assert disagreement(plain("sd1"), run) < 1e-5


class RunsOut(Callback):
    """The second step's passes run out of memory halfway, so many times.

    On the CPU that is in the backward pass. On the twin an error there ends the process, so it is in the forward pass.
    """

    def __init__(self, times: int):
        self.left = times

    def on_train_start(self, trainer, module):
        def fail(_):
            if trainer.global_step == 1 and self.left:
                self.left -= 1
                raise torch.OutOfMemoryError("CUDA out of memory.")

        def watch(_block, _inputs, output):
            if output.requires_grad:
                output.register_hook(fail) if output.is_cpu else fail(output)

        blocks = module.network.blocks(["BasicTransformerBlock"])
        blocks[len(blocks) // 2].register_forward_hook(watch)


STEPS_DOWN = ["data.micro_batch_size 3", "data.micro_batch_size 2", "data.micro_batch_size 1"]
STEPS_DOWN += ["model.gradient_checkpointing 0.5", "model.gradient_checkpointing 1"]
ONE_PASS = {"data.buckets": False, "data.micro_batch_size": None, "model.cuda_graphs": False}


def said_settings(result):
    lines = [line for line in result.stderr.splitlines() if "Step 2 ran out of memory" in line]
    return [line.partition("with --")[2].partition(",")[0] for line in lines]


def test_a_full_run_steps_down_to_the_same_model(fit, fit_here, tiny_base):
    settings = {
        **ONE_PASS,
        "model.optimizer": "sgd",
        "model.learning_rate": 0.1,
        "model.gradient_checkpointing": "auto",
    }
    result = fit({**settings, **hooks.callback(RunsOut, times=len(STEPS_DOWN))})
    assert said_settings(result) == STEPS_DOWN
    assert disagreement(fit_here(settings), result.run, tiny_base()) < 1e-4


@needs_twin
def test_a_lora_on_a_card_steps_down_to_offloading(fit, lora_of, tmp_path):
    settings = {**lora_of("sdxl"), **ONE_PASS, **AUTO, **ON_GPU, "trainer.precision": "32-true"}
    settings |= {"data.cache_dir": tmp_path}
    result = fit({**settings, **hooks.callback(RunsOut, times=len(STEPS_DOWN) + 2)}, before=twin.start)
    assert [said.split()[0] for said in said_settings(result)[len(STEPS_DOWN) :]] == ["model.offload_blocks"] * 2
    assert disagreement(fit(settings, before=twin.start).run, result.run) < 1e-4


@pytest.mark.parametrize(("ranks", "micro_batch_size"), [(2, None), (1, 6)], ids=["on two ranks", "with no auto"])
def test_otherwise_it_stops_with_the_setting_to_use(fit, ranks, micro_batch_size):
    settings = {**ONE_PASS, "data.micro_batch_size": micro_batch_size, **hooks.callback(RunsOut, times=1)}
    result = fit(settings, ranks=ranks, status=None)
    assert 0 not in result.statuses and not said_settings(result)
    assert "Out of memory on" in result.stderr and "--data.micro_batch_size 1" in result.stderr
