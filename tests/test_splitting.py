"""Ranks that split an image's tokens train the model of one process."""

import sys

import pytest
import torch
from PIL import Image, ImageChops

import twin
from lit_dreambooth.families import splitting
from tests import hooks
from tests.language_flows import pipelines
from tests.running import disagreement, metrics, report
from tests.test_compile import needs_compiler
from tests.twins import ON_GPU, STEADY_STEP, counted, needs_twin
from twin import counting

FAMILIES = ("sd3", "flux", *pipelines.CLASSES)
ONE_IMAGE = {"data.global_batch_size": 1, "data.class_prompt": None, "data.num_class_images": 100}
SGD = {"model.optimizer": "sgd", "model.learning_rate": 0.3, "model.max_grad_norm": 0.3, "data.micro_batch_size": None}
LORA = {"model.lora_rank": 2, "model.lora_alpha": 5}
SHOWN = {"samples.prompts": ["a sks thing"], "samples.steps": 2, "samples.images_per_prompt": 3}
PRIOR = {"data.class_prompt": "a thing", "data.num_class_images": 3}
RECIPES = {
    "lora": LORA,
    "full": {"model.gradient_checkpointing": 0.5},
    "pairs": {**LORA, **PRIOR, **SHOWN, "data.buckets": False, "data.micro_batch_size": 2},
    "prediction": {**PRIOR, "data.num_class_images": 100, "model.prior": "prediction"},
    "lean": {**LORA, "model.quantize": "int8", "model.offload_blocks": 2, "model.gradient_checkpointing": True},
    "text": {**LORA, "model.train_text_encoder": True},
}


def in_pieces():
    """A small model's heads would otherwise all go in one."""
    splitting.QUERIES_IN_A_PIECE = 1


@pytest.fixture(scope="module")
def keys(tiny_base, unequal_photos, gradient_masks):
    def find(name, recipe):
        own = pipelines.keys(tiny_base, name) if name in pipelines.CLASSES else {"model.base": tiny_base(name)}
        data = {"data.instance_data": unequal_photos, "data.mask_data": gradient_masks}
        return {**own, **data, **ONE_IMAGE, **SGD, **RECIPES[recipe]}

    return find


@pytest.fixture(scope="module")
def check(fit_here, keys, tiny_base):
    """check(run, name, recipe) holds a run against that of one process, whose folder it gives."""
    alone = {}

    def compare(run, name, recipe):
        if (name, recipe) not in alone:
            alone[name, recipe] = fit_here(keys(name, recipe))
        assert disagreement(alone[name, recipe], run, tiny_base(name)) < 1e-4
        for column in ("train/loss", "train/grad_norm"):
            ours, theirs = ([row[column] for row in metrics(one)] for one in (run, alone[name, recipe]))
            assert ours == pytest.approx(theirs, rel=1e-4)
        return alone[name, recipe]

    return compare


@pytest.mark.parametrize("ranks", [2, 3, 4])
@pytest.mark.parametrize("recipe", ["lora", "full"])
@pytest.mark.parametrize("name", FAMILIES)
@pytest.mark.slow("*-lora-?", "*-full-2", "*-full-4", "flux2-dev-*", "flux-*", "qwen-image-full-*")
def test_one_image_a_step_gives_one_model_on_any_number_of_ranks(fit, keys, check, name, recipe, ranks):
    result = fit(keys(name, recipe), ranks=ranks, before=in_pieces)
    assert f"Split:    {ranks} devices share each image's tokens" in result.stderr
    assert report(result.run)["context_parallel_size"] == ranks
    check(result.run, name, recipe)


@pytest.mark.parametrize(
    ("name", "recipe", "strategy", "ranks", "nodes", "size"),
    [
        ("qwen-image", "pairs", "ddp", 3, 1, 3),
        ("z-image", "pairs", "ddp", 4, 2, 2),
        ("flux2-klein", "lean", "ddp", 2, 1, 2),
        ("flux", "prediction", "fsdp", 3, 1, 3),
        ("krea2", "pairs", "fsdp", 4, 1, 2),
        ("qwen-image-21", "pairs", "ddp", 3, 1, 3),
        ("flux3-klein", "pairs", "fsdp_hybrid", 4, 2, 2),
        ("sd3", "text", "deepspeed_stage_2", 2, 1, 2),
        ("flux", "text", "deepspeed_stage_3", 2, 1, 2),
    ],
)
@pytest.mark.slow("krea2-*", "qwen-image-21-*", "flux3-*", "*-deepspeed_stage_3-*")
def test_it_composes(fit, keys, check, name, recipe, strategy, ranks, nodes, size):
    run = fit({**keys(name, recipe), "trainer.strategy": strategy}, ranks=ranks, nodes=nodes).run
    assert report(run)["context_parallel_size"] == size
    alone = check(run, name, recipe)
    if recipe == "pairs":
        grids = [Image.open(folder / "samples/before-after.png") for folder in (run, alone)]
        assert max(high for _, high in ImageChops.difference(*grids).getextrema()) <= 3


def test_a_run_that_is_killed_on_two_ranks_goes_on_on_three(fit, keys, check, tmp_path):
    settings = {**keys("flux", "lora"), "output_dir": tmp_path, "checkpoint_every": 2}
    fit({**settings, **hooks.callback(hooks.SignalAt, step=4, name="SIGKILL")}, status=None, ranks=2)
    assert "resuming from step 2" in fit(settings, ranks=3).stderr
    check(tmp_path, "flux", "lora")


@needs_twin
def test_on_the_twin_a_steady_step_never_waits(fit, keys, check, tmp_path):
    settings = {**keys("qwen-image", "full"), **ON_GPU, "trainer.precision": "32-true", "context_parallel_size": 2}
    run = fit({**settings, **counted(tmp_path)}, ranks=2, before=twin.start).run
    check(run, "qwen-image", "full")
    for rank in range(2):
        counts = counting.read(tmp_path, rank)[STEADY_STEP]
        assert not counts.waits
        # Each of two blocks swaps twice in each direction, though one is computed again. The prediction is gathered.
        assert [counts.operators[f"collective:{name}_base_"] for name in ("_allgather", "alltoall")] == [1, 8]


@needs_twin
def test_a_graph_replays_the_exchanges_too(fit, fit_here, keys):
    settings = {**keys("flux2-klein", "lora"), "data.buckets": False, "trainer.max_steps": 8}
    replayed = {**ON_GPU, "trainer.precision": "32-true", "model.cuda_graphs": True, "context_parallel_size": 2}
    result = fit({**settings, **replayed}, ranks=2, before=twin.start)
    assert "CUDA graphs are on" in result.stderr and "are off" not in result.stderr
    assert "In place of splitting, --data.global_batch_size 2" in result.stderr or "does not pay" in result.stderr
    assert disagreement(fit_here(settings), result.run) < 1e-4


def with_no_kernels():
    """Compiles through torch's front end and autograd, and says so for each graph."""
    compile = torch.compile

    def backend(graph, inputs):
        print("a graph is compiled", file=sys.stderr)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    torch.compile = lambda call, **options: compile(call, backend=backend, **options)


@pytest.mark.parametrize("name", FAMILIES)
@pytest.mark.slow
def test_compiled_blocks_give_the_same_model(fit, keys, check, name):
    settings = {**keys(name, "lora"), "model.compile": True, "model.gradient_checkpointing": 0.7}
    result = fit(settings, ranks=2, before=with_no_kernels)
    check(result.run, name, "lora")
    assert "a graph is compiled" in result.stderr


@needs_compiler
@pytest.mark.slow
def test_generated_kernels_give_the_same_model(fit, keys, check):
    check(fit({**keys("flux2-klein", "lora"), "model.compile": True}, ranks=2).run, "flux2-klein", "lora")
