"""Whole runs on CUDA's own allocator, attention chooser and graph capture."""

import pytest

from null_gpu import Machine
from tests.encoders import write_clip
from tests.on_null_gpu.checks import excess, has_export, is_clean
from tests.running import flags

EAGER = "--model.compile=false"
TWO_BLOCKS = {"num_layers": 1, "num_single_layers": 1}


def test_graphs_replay_beside_sampling_and_scoring_in_fp16(run, tmp_path):
    scoring = {**write_clip(tmp_path), "validation.every": 8, "validation.max_share": 1}
    scoring |= {"validation.images_per_prompt": 2, "validation.prompts": ["{subject}"]}
    found = run("flux-lora", Machine("T4"), [EAGER, *flags(scoring)], steps_per_bucket=4, small=True, **TWO_BLOCKS)
    assert is_clean(found) and has_export(found) and found["precision"] == "16-mixed"
    assert found["replayed_passes"] > 0 and "samples/validation-00000008.png" in found["files"]


def test_at_true_size_beside_a_desktop_the_prediction_is_within_5_percent(run):
    found = run("flux2-klein-lora", Machine("RTX4090", desktop_gib=1.5), [EAGER])
    assert is_clean(found) and has_export(found) and 0 <= excess(found) <= 0.05
    assert found["predicted_bytes"] < 0.95 * 22 * 2**30 and 0 < found["plan"]["gradient_checkpointing"] <= 0.3


def test_a_host_that_refuses_pinned_memory_still_offloads(run):
    machine = Machine("RTX3060", pinnable_gib=0.05, is_unbacked=True)
    found = run("z-image-lora", machine, [EAGER, "--model.offload_blocks=2"], steps_per_bucket=1, n_layers=1)
    assert is_clean(found, ["pins no more RAM"]) and has_export(found) and found["refused_pins"] > 0


@pytest.mark.parametrize(
    ("recipe", "machine", "said"),
    [
        ("z-image-lora", Machine("T4"), "--trainer.precision 32-true"),
        ("flux2-klein-lora", Machine("RTX3060", desktop_gib=9), "Other programs hold 9.0 GB"),
    ],
    ids=["no bf16", "no room"],
)
@pytest.mark.slow("no bf16")
def test_what_cannot_run_is_refused_before_it_loads(run, recipe, machine, said):
    found = run(recipe, machine)
    assert said in found["refusal"] and found["loaded_bytes"] < 50e6
