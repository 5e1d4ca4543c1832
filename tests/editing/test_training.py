"""What is promised of any run holds for edits, also beside plain images and class images."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file

import twin
from tests import hooks
from tests.editing.pipelines import FAMILIES, MOST_REFERENCES
from tests.in_process import train_run
from tests.language_flows.pipelines import case
from tests.language_flows.settings import LAST_WEIGHTS
from tests.running import disagreement, metrics, report
from tests.test_compile import CountGraphs
from tests.twins import ON_GPU, counted, needs_twin
from twin import counting

SHOWN = {"samples.prompts": ["invert it", "a thing"], "samples.steps": 2}
ONE_IMAGE = {"data.global_batch_size": 1, "data.class_prompt": None, "data.num_class_images": 100}


@pytest.mark.parametrize("name", FAMILIES)
@pytest.mark.slow("flux2-dev", "qwen-image-edit", "qwen-image-edit-2509")
def test_micro_batches_and_the_cache_do_not_change_the_model(fit_here, mixed, alone, name):
    run = fit_here({**mixed(name, "lora"), "data.micro_batch_size": 4, "data.cache": "off"})
    assert report(alone(name, "lora"))["data"]["cache"]["text"] == "ahead"
    assert disagreement(alone(name, "lora"), run) < 1e-4


IN_CI = [
    ("flux2-klein", "lora", "ddp"),
    ("flux3-klein", "full", "fsdp"),
    ("qwen-image-edit-2511", "lora", "pipeline"),
    ("qwen-image-21", "lora", "tensor_parallel"),
]
SPREADS = [("lora", "ddp"), ("full", "ddp"), ("lora", "fsdp"), ("full", "deepspeed_stage_3")]
SPREADS += [("full", "fsdp"), ("lora", "tensor_parallel"), ("lora", "pipeline")]


@pytest.mark.parametrize(
    ("name", "recipe", "strategy"), [case(name, *spread) for name in MOST_REFERENCES for spread in SPREADS]
)
@pytest.mark.slow(but=["-".join(one) for one in IN_CI])
def test_two_ranks_go_on_to_the_model_of_one_process(fit, fit_here, mixed, alone, tiny_base, name, recipe, strategy):
    run = fit_here({**mixed(name, recipe), "trainer.max_steps": 1})
    others = {"output_dir": run, "trainer.strategy": strategy, "data.micro_batch_size": 4}
    said = fit({**mixed(name, recipe), **SHOWN, **others}, ranks=2).stderr
    assert "resuming from step 1" in said and (run / "samples/step-00000003.png").exists()
    assert disagreement(alone(name, recipe), run, tiny_base(name)) < 1e-4


@pytest.mark.parametrize(("name", "ranks"), [case(name, ranks) for name in MOST_REFERENCES for ranks in (2, 3)])
@pytest.mark.slow(but=["qwen-image-21-2", "flux3-klein-3", "qwen-image-edit-2511-2"])
def test_ranks_that_split_the_tokens_train_the_same_model(fit, fit_here, mixed, name, ranks):
    settings = {**mixed(name, "lora"), **ONE_IMAGE, "model.gradient_checkpointing": 0.5, "trainer.max_steps": 6}
    run = fit(settings, ranks=ranks).run
    assert report(run)["context_parallel_size"] == ranks
    assert disagreement(fit_here(settings), run) < 1e-4


@pytest.mark.parametrize("name", FAMILIES)
@pytest.mark.slow(but=["qwen-image-21", "flux2-klein"])
def test_a_run_resumes_to_the_same_bits(fit_here, usual, mixed, alone, name):
    settings = {**mixed(name, "lora"), "data.micro_batch_size": 1}
    run = fit_here({**settings, "trainer.max_steps": 2})
    train_run({**usual, **settings}, run)
    torch.testing.assert_close(*(load_file(one / LAST_WEIGHTS) for one in (run, alone(name, "lora"))), atol=0, rtol=0)


def test_a_resume_knows_references_by_their_content(fit, fit_here, keys_of, pairs, tmp_path):
    settings = {**keys_of("flux2-klein"), "model.lora_rank": 2, "data.reference_data": pairs / "before"}
    run = fit_here({**settings, "trainer.max_steps": 1})
    moved = shutil.copytree(pairs / "before", tmp_path / "moved")
    settings |= {"output_dir": run, "data.reference_data": moved}
    assert "resuming from step 1" in fit({**settings, "trainer.max_steps": 2}).stderr
    shutil.copy(moved / "1.jpg", moved / "0.jpg")
    assert "images or captions differ" in fit({**settings, "trainer.max_steps": 3}, status=2).stderr


@pytest.mark.parametrize("name", [case(name) for name in ("flux-kontext", "qwen-image-edit-2511")])
def test_the_savings_give_the_same_model(fit_here, mixed, alone, name):
    lean = {"model.modulations_ahead": True, "model.offload_blocks": 2, "model.gradient_checkpointing": True}
    run = fit_here({**mixed(name, "lora"), **lean, "model.keep_attention": True, **SHOWN})
    assert disagreement(alone(name, "lora"), run) < 1e-4 and (run / "samples/step-00000003.png").exists()


def test_the_bases_prediction_of_an_edit_is_the_prior(fit_here, keys_of):
    """A LoRA starts as the base, so that this loss is 0 only if both passes see the references."""
    prior = {"model.prior": "prediction", "data.class_prompt": "keep it", "model.lora_rank": 2}
    rows = metrics(fit_here({**keys_of("qwen-image-edit-2509"), **prior, "trainer.max_steps": 2}))
    assert rows[0]["train/prior_loss"] < 1e-10 < rows[1]["train/prior_loss"]


@needs_twin
@pytest.mark.parametrize("name", FAMILIES)
@pytest.mark.slow(but=["qwen-image-edit-2511"])
def test_on_the_twin_it_follows_the_cpu_and_never_waits(fit, mixed, alone, tmp_path, name):
    fast = {"trainer.precision": "bf16-mixed", "model.cuda_graphs": False, "data.micro_batch_size": 4}
    settings = {**mixed(name, "lora"), **SHOWN, **ON_GPU, **fast, **counted(tmp_path)}
    run = fit({**settings, "trainer.max_steps": 4}, before=twin.start).run
    losses = [[row["train/loss"] for row in metrics(one)[:3]] for one in (run, alone(name, "lora"))]
    assert losses[0] == pytest.approx(losses[1], rel=0.03)
    assert not counting.read(tmp_path, 0)[3].waits and (run / "samples/step-00000004.png").exists()


@needs_twin
@pytest.mark.parametrize("name", FAMILIES)
@pytest.mark.slow(but=["flux2-klein"])
def test_a_graph_replays_other_references_of_the_same_shape(fit, keys_of, name):
    one_pass = {"data.buckets": False, "data.global_batch_size": 5, "data.micro_batch_size": 5, "data.resolution": 32}
    one_pass |= {"data.min_bucket_size": 32, "data.random_flip": True, "model.lora_rank": 2}
    settings = {**keys_of(name), **ON_GPU, **one_pass, "trainer.precision": "32-true", "trainer.max_steps": 6}
    eager, replayed = (fit({**settings, "model.cuda_graphs": graphs}, before=twin.start) for graphs in (False, True))
    assert "CUDA graphs are on" in replayed.stderr
    assert disagreement(eager.run, replayed.run) < 1e-4


@pytest.mark.slow
@pytest.mark.parametrize("name", FAMILIES)
def test_blocks_compile_whole_and_not_once_for_each_shape(fit, mixed, alone, name):
    """A pass has one image or several, a mask or none, and references or none."""
    settings = {**mixed(name, "lora"), "data.micro_batch_size": 4, "model.compile": True}
    run = fit({**settings, **hooks.callback(CountGraphs)}).run
    assert 1 <= max(json.loads((run / "graphs.json").read_text())) <= 8
    assert disagreement(alone(name, "lora"), run) < 1e-4
