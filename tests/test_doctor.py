"""`doctor` predicts from configs alone. `tools/benchmark doctor_accuracy` holds its figures against real runs."""

import json

import pytest
import torch

import true_size
from tests.running import flags


@pytest.fixture(scope="module")
def doctor(command, usual, tmp_path_factory):
    def run(settings, status=0, **options):
        settings = {**usual, "output_dir": tmp_path_factory.mktemp("doctor") / "run", **settings}
        result = command("doctor", "--json", *flags(settings), **options).wait()
        assert result.status == status, result.stderr
        assert not settings["output_dir"].exists()
        return json.loads(result.stdout)

    return run


@pytest.fixture(scope="module")
def sd15(tmp_path_factory):
    base = true_size.write("sd15", tmp_path_factory.mktemp("sd15"))
    return {"model.base": base, "trainer.accelerator": "auto", "trainer.precision": "16-mixed", "data.buckets": False}


def test_two_ranks_time_their_link_and_step(doctor):
    found = doctor({}, ranks=2)
    assert found["devices"]["count"] == 2 and torch.__version__ in found["devices"]["torch"]
    assert found["links"]["inside the node"]["bytes_per_second"] > 0
    assert list(found["speed"]["by_sync"]) == ["exact", "bf16", "powersgd", "local", "sparse"]
    assert found["data"]["cache_bytes"] > 0 and found["output"]["writable"] and found["memory"]["fits"]


@pytest.mark.parametrize(
    ("strategy", "ranks"), [("fsdp", 2), ("deepspeed_stage_2", 2), ("deepspeed_stage_3", 2), ("fsdp_offload", 1)]
)
@pytest.mark.slow("deepspeed_stage_2-2", "deepspeed*")
def test_a_sharded_step_is_timed_whole(doctor, strategy, ranks):
    settings = {"trainer.strategy": strategy, "model.train_text_encoder": True, "data.micro_batch_size": 1}
    found = doctor(settings, ranks=ranks)
    assert found["speed"]["seconds_per_step"] > 0 and not any("best case" in note for note in found["notes"])


def test_a_sharded_speed_from_bytes_alone_says_so(doctor):
    found = doctor({"trainer.strategy": "fsdp", "device_count": 2, "link_speed": "1gbit", "step_seconds": 1})
    assert found["speed"]["seconds_per_step"] > 1 and any("best case" in note for note in found["notes"])


def test_all_problems_are_named_at_once(doctor):
    found = doctor(
        {"data.instance_data": "nowhere", "model.optimizer": "prodigy", "trainer.strategy": "fsdp"}, status=2
    )
    assert ["nowhere" in found["problems"][0], "prodigy" in found["problems"][1]] == [True, True]
    assert found["memory"]["peak_bytes"] > 0


def test_two_a100s_on_a_slow_link(doctor, sd15):
    """Reported: one card makes 2.72 steps/s, and two take 2.98 s a step."""
    case = {**sd15, "model.train_text_encoder": True, "data.global_batch_size": 2}
    case |= {"device_count": 2, "device_memory": "40GB", "link_speed": "1.5GB/s", "step_seconds": 1 / 2.72}
    found = doctor(case)
    assert found["speed"]["seconds_per_step"] == pytest.approx(2.98, rel=0.05)
    assert found["memory"]["fits"] and not found["speed"]["pays"]
    assert found["settings"] == "--sync auto"
    fixed = doctor({**case, "sync": "auto"})["speed"]
    assert fixed["pays"] and fixed["images_per_second"] > 1.7 * fixed["one_device_images_per_second"]


def test_four_16_gb_cards(doctor, command, usual, sd15):
    """Reported: full fine-tuning with EMA runs out of memory."""
    case = {**sd15, "model.ema_decay": 0.9999, "model.gradient_checkpointing": True, "data.class_prompt": None}
    case |= {"data.global_batch_size": 16, "data.micro_batch_size": 1, "device_count": 4, "device_memory": "16GB"}
    found = doctor(case)
    assert found["memory"]["fits"] is False
    assert found["settings"] == "--trainer.strategy fsdp"
    assert doctor({**case, "trainer.strategy": "fsdp"})["memory"]["peak_bytes"] < 9e9
    text = command("doctor", *flags({**usual, **case})).wait().succeeded().stdout
    assert "it will run out of memory" in text and text.splitlines()[-1].endswith("--trainer.strategy fsdp")


@pytest.fixture(scope="module")
def flux(tmp_path_factory):
    base = true_size.write("flux", tmp_path_factory.mktemp("flux"))
    return {"model.base": base, "trainer.accelerator": "auto", "trainer.precision": "bf16-mixed", "data.buckets": False}


def test_a_named_card_gives_memory_link_and_speed(doctor, sd15):
    case = {**sd15, "data.micro_batch_size": None, "model.lora_rank": 4, "data.global_batch_size": 2, "device_count": 2}
    long, short = (doctor({**case, "gpu": "h100", "trainer.max_steps": steps}) for steps in (800, 50))
    assert long["devices"]["memory_bytes"] == int(79.1 * 2**30) and list(long["links"]) == ["usual for this GPU"]
    # Two images' passes have 3.5 TFLOP, of which an H100 does at most 989 in a second.
    assert 3.5 / 989 < long["speed"]["compute_seconds"] < short["speed"]["compute_seconds"] < 0.2
    assert any("modelled" in note for note in long["notes"])
    # A short run records no CUDA graphs, so one device takes twice the images in little more time.
    assert long["speed"]["pays"] and not short["speed"]["pays"], short["speed"]


def test_an_unknown_card_is_refused_with_the_known_ones(command, usual):
    result = command("doctor", *flags({**usual, "gpu": "H900"})).wait()
    assert result.status == 2 and "RTX4090" in result.stderr and "--step_seconds" in result.stderr


def test_devices_that_do_not_pay_never_end_with_as_they_are(command, usual, sd15):
    case = {**sd15, "trainer.strategy": "fsdp", "device_count": 2, "link_speed": "1gbit", "step_seconds": 1}
    text = command("doctor", *flags({**usual, **case, "device_memory": "40GB"})).wait().succeeded().stdout
    assert (
        "wastes much of them" in text and "skip connections" in text and "--trainer.devices 1" in text.splitlines()[-1]
    )


def test_offloading_says_what_it_takes_of_the_host(doctor, flux):
    """11.9 billion weights, their gradients and AdamW's two moments take 16 bytes each."""
    case = {**flux, "device_memory": "24GB", "device_count": 1}
    found = doctor(case)
    assert "fsdp_offload" in found["settings"] and any("about 181" in note for note in found["notes"])
    assert doctor({**case, "host_memory": "64GB"})["settings"].startswith("--model.lora_rank")
    refused = doctor({**case, "host_memory": "64GB", "trainer.strategy": "fsdp_offload"}, status=2)
    assert "too little RAM for fsdp_offload" in refused["problems"][0]


def test_a_pipeline_is_offered_where_it_wins(doctor, flux):
    case = {**flux, "data.global_batch_size": 8, "device_count": 2, "device_memory": "300GB", "step_seconds": 8}
    assert doctor({**case, "link_speed": "10gbit"})["settings"] == "--trainer.strategy pipeline"
    assert "pipeline" not in doctor({**case, "link_speed": "400GB/s"})["settings"]
    found = doctor({**case, "link_speed": "10gbit", "trainer.strategy": "pipeline"})
    assert found["speed"]["pays"] and found["memory"]["peak_bytes"] < 0.8 * found["memory"]["by_strategy"]["ddp"]
