"""What a run on several devices says of one device. `tools/benchmark speed_report` holds it against real runs."""

import pytest

import twin
from lit_dreambooth.callbacks import one_device
from lit_dreambooth.callbacks.step_log import StepLog
from lit_dreambooth.planning.alone import PassTimes, sizes_to_time
from tests.running import disagreement, report
from tests.twins import ON_GPU, needs_twin

EIGHT = {"trainer.max_steps": 8}


def test_two_sizes_give_the_line_through_them():
    times = PassTimes({1: 3.0, 2: 4.0})
    assert (times.of(5), times.step(7, at_once=3), times.fixed_share(2)) == (7, 2 * 5 + 3, 0.5)
    assert PassTimes({2: 4.0}).of(3) == 6


def test_noise_gives_neither_a_falling_line_nor_a_negative_fixed_cost():
    assert PassTimes({1: 3.0, 2: 2.9}).of(8) == 2.9
    assert PassTimes({1: 1.0, 2: 3.0}).of(4) == 6


@pytest.mark.parametrize(
    ("own", "alone", "fitting", "sizes"), [(2, 4, 9, [2, 4]), (2, 16, 9, [2, 4]), (4, 4, 4, [2, 4]), (1, 1, 1, [1])]
)
def test_only_passes_that_fit_are_timed(own, alone, fitting, sizes):
    assert sizes_to_time(own, alone, fitting) == sizes


def passes_take(fixed, each):
    """Puts a known law in place of the clock. A rank has 2 of the step's 4 images, and exchanges for `fixed + each`."""

    def install():
        one_device.pass_seconds = lambda _trainer, _network, _images, count: fixed + each * count
        row = StepLog._row
        step = 2 * fixed + 3 * each

        def lawful(log, number, rate, by_rank):
            exchange = 0 if log.trainer.parallel.shards_optimizer else fixed + each
            return row(log, number, rate, [[step, step, exchange, 0, 0, *rank[5:]] for rank in by_rank])

        StepLog._row = lawful

    return install


def compute_bound():
    passes_take(0, 100)()


def host_bound():
    passes_take(100, 0)()


@pytest.mark.parametrize(
    ("law", "strategy", "gain", "lost"),
    [(compute_bound, "ddp", 4 / 3, 1 / 3), (host_bound, "ddp", 1 / 2, 1 / 2), (host_bound, "fsdp", 1 / 2, 1 / 2)],
)
def test_the_gain_follows_from_one_devices_passes_and_not_from_the_ranks_sum(fit, law, strategy, gain, lost):
    settings = {"data.global_batch_size": 2, "data.micro_batch_size": None, "trainer.strategy": strategy, **EIGHT}
    result = fit(settings, ranks=2, before=law)
    assert f"({gain:.2f} times)" in result.stderr
    assert report(result.run)["communication_share"] == pytest.approx(lost, abs=0.01)
    assert ("waits for the CPU" in result.stderr) == (law is host_bound)


def untimed():
    one_device.is_wanted = lambda _: False


def test_the_timing_leaves_the_model_as_it_was(fit, tiny_base):
    settings = {"model.lora_rank": 2, "model.lora_dropout": 0.2, **EIGHT}
    without = fit(settings, ranks=2, before=untimed)
    assert "on one" not in without.stderr and report(without.run)["one_device_images_per_second"] is None
    assert disagreement(fit(settings, ranks=2).run, without.run, tiny_base()) == 0


@needs_twin
@pytest.mark.parametrize("more", [{"model.cuda_graphs": True}, {"trainer.strategy": "fsdp"}])
def test_cards_are_timed_as_they_will_run(fit, tmp_path, more):
    settings = {**ON_GPU, **EIGHT, **more, "model.lora_rank": 2, "data.buckets": False, "data.cache_dir": tmp_path}
    result = fit({**settings, "data.class_prompt": None, "data.global_batch_size": 2}, ranks=2, before=twin.start)
    assert report(result.run)["one_device_images_per_second"] > 0 and "eagerly" not in result.stderr
