"""Ranks that split an image's tokens train the model of one process."""

import json
import os
import shlex
import sys
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from PIL import Image, ImageChops
from torch import nn

import twin
from lit_dreambooth import preflight
from lit_dreambooth.cli.lightning_cli import DreamBoothCLI
from lit_dreambooth.errors import UserError
from lit_dreambooth.families import splitting
from lit_dreambooth.families.splitting import IMAGE
from lit_dreambooth.parallel.context import RankExchange
from lit_dreambooth.parallel.sync import link
from lit_dreambooth.parallel.sync.cost import Link
from tests import hooks
from tests.language_flows import pipelines
from tests.running import disagreement, flags, metrics, report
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
@pytest.mark.slow(
    but=["sd3-full-3", "flux2-klein-lora-4", "flux3-*-full-3", "*-21-full-3", "krea2-full-2", "z*-full-3"]
)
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
    assert "resuming from step 2" in fit({**settings, "context_parallel_size": 3}, ranks=3).stderr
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
    assert "on 2 devices, against about" in result.stderr and "--data.global_batch_size 2" in result.stderr
    assert disagreement(fit_here(settings), result.run) < 1e-4


def with_no_kernels():
    """Compiles through torch's front end and autograd, and says so for each graph."""
    compile = torch.compile

    def backend(graph, inputs):
        print("a graph is compiled", file=sys.stderr)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    torch.compile = lambda call, **_: compile(call, backend=backend)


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


def attend_among_three_ranks():
    """Heads that divide, that do not, and that share keys go in several pieces, with a mask and filling."""
    dist.init_process_group("gloo")
    exchange = RankExchange(3, torch.device("cpu"), timedelta(minutes=5))
    in_pieces()
    torch.manual_seed(0)
    mask = torch.rand(2, 11) > 0.3
    for heads, key_heads, are_copied in [(12, 12, False), (7, 7, False), (12, 6, True), (12, 6, False), (4, 2, False)]:
        model = nn.ModuleDict({"attn": Attention(key_heads, are_copied)})
        inputs = [torch.randn(2, 11, count, 4, requires_grad=True) for count in (heads, key_heads, key_heads)]
        wanted = model.attn(*inputs, mask)
        with splitting.over(exchange, model, {"attn": (IMAGE,)}):
            found = splitting.whole(model.attn(*(splitting.share(one, IMAGE) for one in (*inputs, mask))), IMAGE)
        torch.testing.assert_close(found, wanted)
        gradients = [torch.autograd.grad(output.square().sum(), inputs) for output in (found, wanted)]
        for ours, theirs in zip(*gradients, strict=True):
            dist.all_reduce(ours := ours.contiguous())
            torch.testing.assert_close(ours / 3, theirs)


class Attention(nn.Module):
    def __init__(self, key_heads, are_copied):
        super().__init__()
        self.num_kv_heads, self.are_copied = key_heads, are_copied

    def forward(self, query, key, value, mask):
        if self.are_copied:
            key, value = (one.repeat_interleave(query.shape[2] // one.shape[2], dim=2) for one in (key, value))
        heads = (one.transpose(1, 2) for one in (query, key, value))
        return nn.functional.scaled_dot_product_attention(*heads, mask[:, None, None], enable_gqa=True).transpose(1, 2)


def test_attention_and_its_gradients_are_those_of_one_process(command):
    assert command(ranks=3, program=attend_among_three_ranks).wait().succeeded()


# ---- Refusals and advice ----


@pytest.mark.parametrize(
    ("name", "changes", "devices", "said"),
    [
        ("sd1", {"context_parallel_size": 2}, 2, "is a UNet"),
        ("flux", {"context_parallel_size": 2}, 3, "Use 1, 3 or null"),
        ("flux", {"context_parallel_size": 2}, 4, "too few for 4 devices with context_parallel_size 2"),
        ("flux", {"context_parallel_size": 2, "trainer.strategy": "pipeline"}, 2, "pipeline cannot split"),
        ("flux", {"sync": "sparse"}, 2, "Set sync to auto"),
    ],
)
def test_what_cannot_be_split_is_refused(usual, tiny_base, tmp_path, name, changes, devices, said):
    settings = {**usual, **ONE_IMAGE, "model.base": tiny_base(name), "output_dir": tmp_path, **changes}
    with pytest.raises(UserError, match=said):
        preflight.check(DreamBoothCLI(flags(settings)).build_elsewhere(), devices, nodes=1)


def test_a_unets_refusal_ends_with_a_command_that_works(fit, command):
    last = fit(ONE_IMAGE, status=2, ranks=2).stderr.splitlines()[-1]
    label, program, *argv = shlex.split(last)
    assert (label, program) == ("Use:", "lit-dreambooth")
    assert "of 2 instance images" in command(*argv, ranks=2).wait().succeeded().stderr


def slow_link():
    link.measure = lambda *_, **__: Link(1e5)


def test_over_a_slow_link_a_new_run_is_refused_and_one_that_goes_on_is_not_split(fit, fit_here, keys, check):
    settings = keys("flux", "lora")
    refused = fit(settings, status=2, ranks=2, nodes=2, before=slow_link)
    assert "too slow to split" in refused.stderr and "--data.global_batch_size 2" in refused.stderr
    assert refused.stderr.endswith("--trainer.num_nodes 1\n") and not (refused.run / "checkpoints").exists()

    run = fit_here({**settings, "trainer.max_steps": 2})
    assert "Some devices idle" in fit({**settings, "output_dir": run}, ranks=2, nodes=2, before=slow_link).stderr
    assert report(run)["context_parallel_size"] == 1
    check(run, "flux", "lora")


def count_bytes():
    """Of two ranks, each sends all that it gathers, and half of what it swaps."""
    gather, swap = RankExchange.gather, RankExchange.swap

    def count(size):
        os.write(1, b"%d\n" % size)  # In one piece, or the two ranks' digits could join.

    RankExchange.gather = lambda self, own: count(own.nbytes) or gather(self, own)
    RankExchange.swap = lambda self, parts: count(parts.nbytes // 2) or swap(self, parts)


def test_doctor_counts_the_bytes_and_prices_the_link(fit, command, usual, keys, tmp_path):
    settings = {**keys("flux2-klein", "full"), "data.buckets": False, "trainer.max_steps": 1}
    sent_by_both = sum(map(int, fit(settings, ranks=2, before=count_bytes).stdout.split()))

    def doctor(speed):
        given = {"output_dir": tmp_path, "device_count": 2, "step_seconds": 1, "link_speed": speed}
        return command("doctor", "--json", *flags({**usual, **settings, **given})).wait()

    speed = json.loads(doctor("1MB/s").succeeded().stdout)["speed"]
    assert speed["split"]["token_bytes_per_step"] == sent_by_both / 2
    assert speed["seconds_per_step"] == pytest.approx(1 + speed["split"]["bytes_per_step"] / 1e6, rel=0.01)
    assert speed["split"]["larger_batch"]["images_per_second"] > speed["images_per_second"]
    slow = doctor("100kB/s")
    assert slow.status == 2 and "too slow to split" in slow.stderr
    assert json.loads(slow.stdout)["advised"]["command"].endswith("--trainer.devices 1")
