"""Steps that are replayed from CUDA graphs give the eager model, on the twin and on a real GPU."""

import itertools
import json
import math
import shutil
import weakref
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from lightning.pytorch import Callback

import twin
from lit_dreambooth import DreamBooth
from lit_dreambooth.planning import graphs as graph_sizing
from lit_dreambooth.planning import memory
from lit_dreambooth.step.graphs import passes, recording, update
from lit_dreambooth.step.loss import can_replay
from lit_dreambooth.system import gpu
from tests import hooks
from tests.running import disagreement, metrics
from tests.twins import ON_GPU, counted, needs_twin
from twin import counting

LORA = {"model.lora_rank": 2, "model.lora_alpha": 3, "model.train_text_encoder": True}
FALLING = {"model.lr_schedule": "linear", "model.learning_rate": 1e-2}
OFF = "CUDA graphs are off"


class NoteReplays(Callback):
    """Writes, for each step, how many passes were replayed and whether the update was."""

    def __init__(self):
        self.rows = []
        self.before = 0

    def on_train_batch_end(self, trainer, module, *_):
        graphs = module.shortcuts.graphs
        if graphs:
            is_replayed = bool(graphs._update and graphs._update.is_checked)
            self.rows.append([graphs.replayed_passes - self.before, is_replayed])
            self.before = graphs.replayed_passes
        Path(trainer.default_root_dir, f"replays-{trainer.global_rank}.json").write_text(json.dumps(self.rows))


def replays(run, rank=0):
    return json.loads((run / f"replays-{rank}.json").read_text())


def with_callbacks(*settings):
    return {"trainer.callbacks": [one for some in settings for one in some["trainer.callbacks"]]}


NOTED = hooks.callback(NoteReplays)


@pytest.fixture(scope="module")
def two_shapes(mixed_photos, tmp_path_factory):
    folder = tmp_path_factory.mktemp("two-shapes")
    for number, suffix in itertools.product(range(3, 7), ("png", "txt")):
        shutil.copy(mixed_photos / f"{number}.{suffix}", folder)
    return folder


@pytest.fixture(scope="module")
def train(fit, two_shapes):
    """train(settings, graphs) runs on the twin, with one image a step from two buckets."""

    def run(settings, graphs, plant=None, on_twin=True, **options):
        usual = {**ON_GPU, "data.instance_data": two_shapes, "data.class_prompt": None, "data.global_batch_size": 1}
        usual |= {"trainer.max_steps": 8, "trainer.precision": "32-true", "model.cuda_graphs": graphs, **NOTED}
        before = Start(plant, on_twin)
        return fit({**usual, **settings}, before=before, **options)

    return run


class Start:
    def __init__(self, plant, on_twin):
        self.plant = plant
        self.on_twin = on_twin

    def __call__(self):
        if self.on_twin:
            twin.start()
        if self.plant:
            self.plant()


class Overflow(Callback):
    """Raises the loss scale until fp16 overflows in that step, and then sets it back."""

    def __init__(self, step: int):
        self.step = step

    def on_train_batch_start(self, trainer, module, *_):
        scale = module.model.parallel.mixed.scale
        if trainer.global_step == 0 or trainer.global_step == self.step:
            scale.fill_(1024.0)
        elif trainer.global_step + 1 == self.step:
            scale.fill_(2.0**40)


LONG = {**LORA, **FALLING, "trainer.precision": "16-mixed", "trainer.max_steps": 28}
SKIPPED = 15


@needs_twin
def test_20_replayed_steps_over_two_buckets_with_a_falling_rate_and_a_skipped_step(train, tmp_path):
    overflow = hooks.callback(Overflow, step=SKIPPED)
    eager = train({**LONG, **overflow}, graphs=False).run
    result = train({**LONG, **counted(tmp_path, NOTED, overflow)}, graphs=True)
    assert "in 2 buckets" in result.stderr and result.stderr.count("CUDA graphs are on") == 1
    assert replays(result.run)[-20:] == [[1, True]] * 20
    rows = metrics(result.run)
    assert [step for step, row in enumerate(rows, 1) if not math.isfinite(row["train/grad_norm"])] == [SKIPPED]
    assert all(before["train/lr"] > after["train/lr"] for before, after in itertools.pairwise(rows))
    assert [row["train/loss"] for row in rows] == pytest.approx([row["train/loss"] for row in metrics(eager)], 1e-3)
    # A replayed update reads its rate in fp32, and fp16's rounding widens that difference.
    assert disagreement(eager, result.run) < 1e-2
    steady = counting.read(tmp_path)[25]
    assert steady.operators["graph_replay"] == 2 and steady.operators.total() < 60 and not steady.waits


CASES = {
    "a LoRA with accumulation": {**LORA, **FALLING, "data.global_batch_size": 3, "data.micro_batch_size": 1},
    "all weights with an average": {"model.train_text_encoder": True, "model.ema_decay": 0.9},
    "dropout": {**LORA, "model.lora_dropout": 0.2},
    "no cache, and another optimizer": {**LORA, "data.cache": "off", "model.optimizer": "torch.optim.RMSprop"},
}


@needs_twin
@pytest.mark.parametrize("case", CASES)
@pytest.mark.slow("dropout")
def test_graphs_give_the_eager_model(train, tiny_base, case):
    result = train(CASES[case], graphs=True)
    assert OFF not in result.stderr and replays(result.run)[-1][0] >= 1
    assert disagreement(train(CASES[case], graphs=False).run, result.run, tiny_base()) < 1e-5


@needs_twin
@pytest.mark.parametrize("family", ["sdxl", "sd3", "flux"])
@pytest.mark.slow("sdxl")
def test_every_family_is_replayed_in_bf16(train, tiny_base, family):
    settings = {**LORA, "model.base": tiny_base(family), "trainer.precision": "bf16-mixed", "data.buckets": False}
    settings |= {"model.gradient_checkpointing": True, "model.quantize": "int8" if family == "flux" else None}
    result = train({**settings, "trainer.max_steps": 5}, graphs=True)
    assert OFF not in result.stderr and replays(result.run)[-1] == [1, True]


@needs_twin
def test_a_run_with_graphs_resumes_bit_equal_and_samples_between_replays(train):
    settings = {**LORA, **FALLING, "data.buckets": False, "trainer.max_steps": 10}
    whole = train(settings, graphs=True).run
    settings |= {"samples.prompts": ["a sks thing"], "samples.every": 2, "samples.steps": 1}
    run = train({**settings, **hooks.callback(hooks.SignalAt, step=5)}, graphs=True, status=75).run
    train({**settings, "output_dir": run}, graphs=True)
    assert replays(run)[-1] == [1, True]
    assert disagreement(whole, run) == 0


def _stale_noise():
    """The graph goes on reading the noise that it was recorded with."""
    launch = passes.RecordedPass._launch

    def launch_without_noise(self, images):
        place = list(passes.tensors_of(images)).index(("noise",))
        return launch(self, replace(images, noise=self._inputs[place].clone()))

    passes.RecordedPass._launch = launch_without_noise


def _fixed_rate():
    """The update's graph holds the rate as a number."""
    update.RecordedUpdate.record = lambda self, recorder: setattr(
        self, "_graph", recorder.record(lambda: _update_at_rate_of_now(self))
    )


def _update_at_rate_of_now(recorded):
    optimizer = recorded._optimizer
    recorded._norm.copy_(recorded._strategy.update(optimizer, recorded._max_norm, optimizer.step, True))


def _host_wait():
    distance = DreamBooth.distance
    DreamBooth.distance = lambda self, prediction, target: distance(self, prediction, target) + 0 * target.sum().item()


def _no_memory():
    distance = DreamBooth.distance

    def fail_while_recording(self, prediction, target):
        from twin import graphs

        if graphs.recording:
            raise torch.OutOfMemoryError("CUDA out of memory.\nTried to allocate 2 GiB.")
        return distance(self, prediction, target)

    DreamBooth.distance = fail_while_recording


def _replay_fails():
    def fail(self, images):
        raise RuntimeError("the graph could not be launched")

    passes.RecordedPass.replay = fail


def _broken_allocator():
    """After a failed capture, torch 2.12's empty_cache raises."""
    _no_memory()
    record = recording.Recorder.record

    def assert_no_capture():
        raise RuntimeError("captures_underway.empty() INTERNAL ASSERT FAILED")

    def break_and_record(self, work):
        gpu.backend().empty_cache = assert_no_capture
        return record(self, work)

    recording.Recorder.record = break_and_record


FAULTS = {
    "could not be launched": _replay_fails,
    "CUDA out of memory). Training": _broken_allocator,
    "a replayed pass differs": _stale_noise,
    "a replayed update differs": _fixed_rate,
    "synchronizing CUDA operation": _host_wait,
    "OutOfMemoryError: CUDA out of memory)": _no_memory,
}
SHORT = {**LORA, **FALLING, "data.buckets": False, "trainer.max_steps": 6}


@pytest.fixture(scope="module")
def short_and_eager(train):
    return train(SHORT, graphs=False).run


@needs_twin
@pytest.mark.parametrize("reason", FAULTS)
def test_a_planted_fault_is_told_in_one_line_and_nothing_is_lost(train, short_and_eager, reason):
    result = train(SHORT, graphs=True, plant=FAULTS[reason])
    (line,) = [line for line in result.stderr.splitlines() if OFF in line]
    assert reason in line and "nothing is lost" in line
    assert replays(result.run)[-1] == [0, False]
    assert disagreement(short_and_eager, result.run) < 1e-5


def _stale_noise_on_rank_1():
    import os

    if os.environ["RANK"] == "1":
        _stale_noise()


@needs_twin
@pytest.mark.parametrize("trained", [LORA, {}], ids=["a LoRA", "all weights"])
@pytest.mark.slow("all weights")
def test_under_ddp_one_rank_replays_while_the_other_has_fallen_back(train, tiny_base, trained):
    settings = {**trained, "model.optimizer": "sgd", "model.learning_rate": 0.1, "data.buckets": False}
    settings |= {"data.global_batch_size": 4, "data.micro_batch_size": 1, "trainer.max_steps": 6}
    result = train(settings, graphs=True, ranks=2, plant=_stale_noise_on_rank_1)
    assert [replays(result.run, rank)[-1] for rank in (0, 1)] == [[2, True], [0, False]]
    assert f"{OFF} on rank 1" in result.stderr
    assert disagreement(train(settings, graphs=False).run, result.run, tiny_base()) < 1e-4


class ChangeNumbers(Callback):
    """Changes, after graphs are made, two numbers that they fix."""

    def on_train_batch_start(self, trainer, module, *_):
        if trainer.global_step == 5:
            module.noise_offset = 0.5
            module.model.parallel.optimizer.param_groups[0]["weight_decay"] = 5.0


@needs_twin
def test_graphs_are_recorded_again_when_a_callback_changes_a_number(train):
    settings = {**SHORT, "trainer.max_steps": 9, **with_callbacks(NOTED, hooks.callback(ChangeNumbers))}
    run = train(settings, graphs=True).run
    assert [passes for passes, _ in replays(run)] == [0, 0, 0, 1, 1, 0, 0, 1, 1]
    assert disagreement(train(settings, graphs=False).run, run) < 1e-5


class ChangeBetas(Callback):
    """Changes a number that only the update's graph fixes, and checks that no graph is freed alone."""

    def on_train_batch_start(self, trainer, module, *_):
        if trainer.global_step == 5:
            self.old_graph = weakref.ref(module.shortcuts.graphs._update._graph)
            module.model.parallel.optimizer.param_groups[0]["betas"] = (0.5, 0.9)

    def on_train_batch_end(self, trainer, module, *_):
        assert trainer.global_step <= 5 or self.old_graph() is not None


@needs_twin
def test_an_outdated_update_keeps_its_graph_while_the_passes_keep_theirs(train):
    settings = {**SHORT, "trainer.max_steps": 9, **with_callbacks(NOTED, hooks.callback(ChangeBetas))}
    assert replays(train(settings, graphs=True).run)[4:] == [[1, True], [1, False], [1, False], [1, True], [1, True]]


def _short_runs_count():
    graph_sizing.FEWEST_STEPS = 6
    graph_sizing.FEWEST_REPLAYS = 2
    graph_sizing.LEAST_SPEED_UP = 0.0


def _nothing_pays():
    _short_runs_count()
    graph_sizing.LEAST_SPEED_UP = math.inf


def _small_card():
    _short_runs_count()
    memory.capacity = lambda *_: gpu.CONTEXT_BYTES


CHOICES = {
    "a short run": (None, None, 0),
    "a long run": (_short_runs_count, "CUDA graphs are on", 3),
    "no gain": (_nothing_pays, "they would be no faster", 0),
    "no room": (_small_card, "too little spare memory", 0),
}


@needs_twin
@pytest.mark.parametrize("case", CHOICES)
def test_null_takes_graphs_where_they_pay(train, case):
    plant, said, replayed = CHOICES[case]
    result = train(SHORT, graphs=None, plant=plant)
    assert said in result.stderr if said else "CUDA graphs" not in result.stderr
    assert sum(passes for passes, _ in replays(result.run)) == replayed


def test_true_is_refused_where_graphs_cannot_work(fit):
    assert "graphs need a GPU" in fit({"model.cuda_graphs": True}, status=2).stderr


@pytest.mark.gpu
@pytest.mark.parametrize("case", ["fp16", *CASES])
def test_on_a_real_gpu_graphs_give_the_eager_model(train, tiny_base, case):
    settings = (
        {**LONG, **with_callbacks(NOTED, hooks.callback(Overflow, step=SKIPPED))} if case == "fp16" else CASES[case]
    )
    settings = {**settings, "trainer.accelerator": gpu.TYPE, "trainer.devices": 1}
    result = train(settings, graphs=True, on_twin=False)
    assert OFF not in result.stderr and replays(result.run)[-1][0] >= 1
    assert disagreement(train(settings, graphs=False, on_twin=False).run, result.run, tiny_base()) < 0.05


@pytest.mark.gpu
def test_on_a_real_gpu_a_stale_input_and_a_host_wait_fall_back(train):
    for plant in (_stale_noise, _host_wait):
        result = train({**SHORT, "trainer.devices": 1}, graphs=True, plant=plant, on_twin=False)
        assert OFF in result.stderr and replays(result.run)[-1] == [0, False]


class Absolute(DreamBooth):
    sharpness = 1.0

    def distance(self, prediction, target):
        return self.sharpness * (prediction - target).abs()


class Doubled(DreamBooth):
    def losses(self, images):
        return 2 * super().losses(images)


class Declared(Doubled):
    can_replay_loss = True


class LaterLosses(Declared):
    def losses(self, images):
        return super().losses(images) / 2


class Scheduled(DreamBooth):
    def distance(self, prediction, target):
        return (1 + (self.global_step > 5)) * super().distance(prediction, target)


class Sharpened(Absolute):
    def on_train_batch_start(self, *_):
        self.sharpness = 1.0 + (self.global_step > 5)


def _every_graph_pays():
    graph_sizing.worth = lambda *_: graph_sizing.Worth()


def test_which_subclasses_may_be_replayed():
    kinds = (DreamBooth, Absolute, Doubled, Declared, LaterLosses)
    assert [can_replay(kind) for kind in kinds] == [True, True, False, True, False]


@needs_twin
@pytest.mark.parametrize(
    ("name", "is_replayed"), [("Absolute", True), ("Declared", True), ("Scheduled", False), ("Sharpened", True)]
)
@pytest.mark.slow("Sharpened-*")
def test_a_subclass_keeps_graphs_where_they_give_its_model(train, name, is_replayed):
    settings = {"model.lora_rank": 2, "data.buckets": False, "model.class_path": f"tests.test_graphs.{name}"}
    run = train(settings, graphs=None, plant=_every_graph_pays).run
    assert any(passes for passes, _ in replays(run)) == is_replayed
    assert disagreement(train(settings, graphs=False).run, run) < 1e-4
