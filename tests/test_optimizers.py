"""An optimizer class trains, resumes and gives its eval weights, or is refused at start-up."""

import inspect
import json
from functools import partial
from pkgutil import resolve_name

import pytest
import torch
from safetensors.torch import load_file

import twin
from lit_dreambooth.errors import UserError
from lit_dreambooth.model import checks
from lit_dreambooth.model.network import Network
from lit_dreambooth.module import DreamBooth
from lit_dreambooth.optim.optimizer_trial import Trial
from lit_dreambooth.optim.optimizers import OptimizerSpec
from lit_dreambooth.parallel.sync import link
from lit_dreambooth.parallel.sync.cost import Link
from lit_dreambooth.run import Run, checkpoint
from tests import hooks, odd_optimizers
from tests.running import flags, metrics, report, weights
from tests.twins import ON_GPU, needs_twin

PACKAGES = [pytest.importorskip(name) for name in ("schedulefree", "prodigyplus", "dadaptation")]

SCHEDULE_FREE = "schedulefree.AdamWScheduleFree"
PRODIGY_PLUS = "prodigyplus.ProdigyPlusScheduleFree"
D_ADAPT = "dadaptation.DAdaptAdam"
ODD = "tests.odd_optimizers"
LORA_SHAPES = {"unet.a": (4, 320), "text_encoder.a": (768, 4)}
ALL_SHAPES = LORA_SHAPES | {"unet.b": (320,), "unet.c": (320, 320, 3, 3)}


def try_out(name, arguments=None, shapes=ALL_SHAPES, text_share=1):
    choice = OptimizerSpec(name, arguments)
    rate = choice.kind.rate(1e-4)
    Trial(choice, shapes, {"unet": rate, "text_encoder": rate * text_share}, 0.9, torch.device("cpu")).check()


def classes_in(package):
    return [
        f"{package.__name__}.{name}"
        for name, found in inspect.getmembers(package, inspect.isclass)
        if issubclass(found, torch.optim.Optimizer) and found is not torch.optim.Optimizer
    ]


REFUSED_CLASSES = {
    "torch.optim.LBFGS": "through a closure",
    "torch.optim.SparseAdam": "fails in a trial step.*dense gradients",
    "torch.optim.Muon": "refuses its arguments or the weights.*2D",
    "schedulefree.AdamWScheduleFreeClosure": "through a closure",
    "schedulefree.RAdamScheduleFreeClosure": "through a closure",
    "schedulefree.SGDScheduleFreeClosure": "through a closure",
    "prodigyplus.CoreOptimiser": "refuses its arguments",
    f"{ODD}.LooksTwice": "through a closure",
    f"{ODD}.Secretive": "state that a checkpoint cannot hold",
    f"{ODD}.LosesItsCounter": "state that a checkpoint cannot hold",
    f"{ODD}.FusedItsOwnWay": "would not be clipped. Add fused: false",
}


@pytest.mark.parametrize("name", [name for one in (torch.optim, *PACKAGES, odd_optimizers) for name in classes_in(one)])
def test_every_class_of_these_packages_passes_the_trial_or_is_refused_with_the_cause(name):
    if name in REFUSED_CLASSES:
        with pytest.raises(UserError, match=REFUSED_CLASSES[name]):
            try_out(name)
    else:
        try_out(name)


@pytest.mark.parametrize(
    ("name", "options", "reason"),
    [
        (PRODIGY_PLUS, {"arguments": {"fused_back_pass": True}}, "changed no weight"),
        (D_ADAPT, {"text_share": 0.5}, "one rate for all weights. Set model.text_encoder_learning_rate to 1"),
        ("adamw", {"arguments": {"betas": [0.9]}}, "Correct model.optimizer_args"),
        ("adamw", {"arguments": {"capturable": True, "fused": False}}, "fails in a trial step"),
        ("prodigyplus.Nothing", {}, "pip install prodigy-plus-schedule-free"),
        (".Adam", {}, "cannot import"),
        ("torch.nn.Linear", {}, "is no torch optimizer"),
    ],
)
def test_settings_that_cannot_work_are_refused(name, options, reason):
    with pytest.raises(UserError, match=reason):
        try_out(name, **options)


def test_the_advice_of_a_refusal_can_be_followed():
    try_out("torch.optim.Muon", shapes=LORA_SHAPES)
    try_out(f"{ODD}.FusedItsOwnWay", {"fused": False})


def test_a_refusal_comes_before_any_work(fit):
    result = fit({"model.optimizer": "torch.optim.LBFGS"}, status=2)
    assert "through a closure" in result.stderr
    assert "adamw" in result.stderr
    assert not (result.run / "config.yaml").exists()


@pytest.mark.parametrize(
    ("name", "rates"),
    [
        (D_ADAPT, [1, 1]),
        (PRODIGY_PLUS, [1, 1]),
        ("prodigyopt.Prodigy", [1, 1]),
        ("prodigy", [1, 1]),
        (SCHEDULE_FREE, [1e-4, 5e-5]),
    ],
)
def test_default_rates(tiny_base, name, rates):
    model = DreamBooth(str(tiny_base()), optimizer=name, lora_rank=2, train_text_encoder=True)
    assert list(model.spec.rates().values()) == rates


LORA = {"model.lora_rank": 2, "model.train_text_encoder": True, "data.class_prompt": None, "data.num_class_images": 0}
# With a high first estimate of the step size, four steps move the weights well beyond rounding.
FINDS_RATE = {"model.learning_rate": None, "model.optimizer_args": {"d0": 1e-3}}
EMA = {"model.ema_decay": 0.9}
HOARDER = {"model.optimizer": f"{ODD}.Hoarder", "model.lora_targets": ["conv1", "q_proj"], "model.channels_last": True}
RESUMED = {
    "schedule-free": {"model.optimizer": SCHEDULE_FREE, **LORA, **EMA},
    "prodigy plus": {"model.optimizer": PRODIGY_PLUS, **FINDS_RATE, "model.train_text_encoder": True},
    "d-adaptation": {"model.optimizer": D_ADAPT, **LORA, **FINDS_RATE, "model.warmup_steps": 3},
    "hoarder": LORA | HOARDER,
    "prodigy plus on the twin": {"model.optimizer": PRODIGY_PLUS, **LORA, **FINDS_RATE, **EMA, **ON_GPU},
    "hoarder on the twin": LORA | HOARDER | ON_GPU,
}


@pytest.mark.parametrize("case", [pytest.param(case, marks=needs_twin if "twin" in case else ()) for case in RESUMED])
@pytest.mark.slow("prodigy plus*", "d-adaptation", "hoarder on the twin")
def test_a_stopped_run_ends_as_an_undisturbed_one(fit, case):
    fit = partial(fit, before=twin.start if "twin" in case else None)
    whole = fit(RESUMED[case])
    assert ("Device:   CPU" in whole.stderr) != ("twin" in case)
    whole = whole.run
    # Samples and checkpoints swap the eval weights in and out, which must leave no trace either.
    settings = {**RESUMED[case], "checkpoint_every": 1, "samples.prompts": ["a"], "samples.every": 1}
    settings |= {"samples.steps": 1, "samples.images_per_prompt": 1}
    run = fit(settings | hooks.callback(hooks.SignalAt, step=2), status=75).run
    assert "resuming from step 2" in fit({**settings, "output_dir": run}).stderr
    assert metrics(run) == metrics(whole)
    files = list((whole / "checkpoints/step-00000004").glob("*.safetensors"))
    assert len(files) >= 2
    for file in files:
        assert (run / file.relative_to(whole)).read_bytes() == file.read_bytes()


@pytest.mark.parametrize("name", [SCHEDULE_FREE, "torch.optim.Muon"])
def test_doctor_times_a_class_that_fit_accepts(command, usual, tmp_path, name):
    settings = {**usual, **LORA, "model.optimizer": name, "output_dir": tmp_path}
    found = json.loads(command("doctor", "--json", *flags(settings)).wait().succeeded().stdout)
    assert found["speed"]["compute_seconds"] > 0


def on_a_very_slow_link():
    link.measure = lambda *_: Link(10.0)


def test_ranks_do_not_train_apart_with_a_rate_or_average_of_their_own(fit):
    settings = {**LORA, "trainer.max_steps": 1}
    refused = fit({**settings, "model.optimizer": D_ADAPT, "sync": "local"}, ranks=2, status=2)
    assert "another rate or average" in refused.stderr
    for name, trains_apart in (("adamw", True), (SCHEDULE_FREE, False)):
        run = fit({**settings, "model.optimizer": name, "sync": "auto"}, ranks=2, before=on_a_very_slow_link).run
        assert (report(run)["sync"] in ("local", "sparse")) == trains_apart


def replay(name, record, rates, **arguments):
    """The weights after each step and in eval mode, from the package's optimizer and the recorded gradients."""
    results = [record["first"]]
    for steps in range(1, len(record["gradients"]) + 1):
        trained = {key: torch.nn.Parameter(value.clone()) for key, value in record["first"].items()}
        groups = [
            {"params": [weight for key, weight in trained.items() if key.startswith(component)], "lr": rate}
            for component, rate in rates.items()
        ]
        optimizer = resolve_name(name)(groups, **arguments)
        optimizer.train()
        for gradients in record["gradients"][:steps]:
            for key, weight in trained.items():
                weight.grad = gradients[key].clone()
            optimizer.step()
        in_train_mode = {key: weight.detach().clone() for key, weight in trained.items()}
        optimizer.eval()
        results.append({key: weight.detach() for key, weight in trained.items()})
    with pytest.raises(AssertionError):
        assert_same(in_train_mode, results[-1])
    return results


def assert_same(found, expected):
    def plain(tensors):
        return {key.replace(".default", "").replace("text_model.", ""): value for key, value in tensors.items()}

    torch.testing.assert_close(plain(found), plain(expected), rtol=0, atol=1e-6)


def record_what_is_loaded(file):
    def record(module, _):
        if isinstance(module, Network):
            torch.save({key: weight.data for key, weight in module.named_parameters() if ".lora_" in key}, file)

    torch.nn.modules.module.register_module_forward_pre_hook(record)


@pytest.mark.parametrize(("name", "ranks"), [(SCHEDULE_FREE, 1), (PRODIGY_PLUS, 2)])
def test_all_that_is_sampled_scored_or_exported_has_the_eval_weights(
    fit, command, validating, mixed_photos, tmp_path, name, ranks
):
    settings = {"model.optimizer": name, "output_dir": tmp_path / "run", "trainer.max_steps": 6, **LORA, **EMA}
    settings |= {**validating, "validation.every": 3, "validation.data": mixed_photos, "validation.loss_draws": 2}
    settings |= {"validation.class_prompt": "a thing", "samples.prompts": ["a"], "samples.steps": 1}
    settings |= FINDS_RATE if name == PRODIGY_PLUS else {}
    run = fit(settings | hooks.callback(odd_optimizers.RecordSteps), ranks=ranks).run
    records = [torch.load(tmp_path / f"record-{rank}.pt") for rank in range(ranks)]
    if name == PRODIGY_PLUS:
        expected = replay(name, records[0], {"unet": 1.0, "text_encoder": 1.0}, d0=1e-3)
    else:
        expected = replay(name, records[0], {"unet": 1e-3, "text_encoder": 5e-4})

    for record in records:
        assert {step for step, _ in record["judged"]} == {0, 3, 6}
        for step, used in record["judged"]:
            assert_same(used, expected[step])
    assert "val/loss" in (run / "metrics.csv").read_text()
    assert_same(weights(run / "model"), expected[6])
    assert_same(weights(run / "loras/step-00000003"), expected[3])
    command("export", run, "--checkpoint=3", "--format=diffusers-lora", f"--out={tmp_path / 'out'}").wait().succeeded()
    assert_same(weights(tmp_path / "out"), expected[3])

    generate = ["generate", run, "--checkpoint=3", "--prompt=a", f"--out={tmp_path / 'images'}"]
    command(*generate, before=partial(record_what_is_loaded, tmp_path / "loaded.pt")).wait().succeeded()
    assert_same(torch.load(tmp_path / "loaded.pt"), expected[3])

    average = expected[1]
    for step, later in enumerate(expected[2:], start=1):
        average = {key: torch.lerp(later[key], value, (1 + step) / (10 + step)) for key, value in average.items()}
    assert_same(weights(run / "model-ema"), average)


def allow_any_rate():
    checks.LOWEST_USUAL_MULTIPLIER = 0


def test_a_run_of_the_first_release_goes_on_with_its_rate(fit):
    """That release took Adam's rate for any class, and saved a group's tensors as numbers and no eval weights."""
    settings = {"model.optimizer": PRODIGY_PLUS, **LORA, "model.learning_rate": 1e-4}
    first = fit({**settings, "trainer.max_steps": 2}, before=allow_any_rate)
    saved = checkpoint.newest(Run(str(first.run)))
    facts = {key: value for key, value in saved.manifest.items() if key not in ("version", "step", "files", "crc32")}
    del facts["optimizer"]["extras"]
    for group in facts["optimizer"]["groups"].values():
        group |= {"running_d_numerator": 0.0, "running_d_denom": 0.0}
    checkpoint.commit(saved.run, 2, saved.manifest["files"], facts)

    assert (
        "It will learn next to nothing"
        in fit({**settings, "model.learning_rate": None, "output_dir": first.run}).stderr
    )
    whole = fit(settings, before=allow_any_rate)
    last = "checkpoints/step-00000004/weights.safetensors"
    torch.testing.assert_close(load_file(first.run / last), load_file(whole.run / last), rtol=0, atol=0)
