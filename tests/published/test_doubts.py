"""What would train something that the user cannot have meant is refused, with the key that settles it."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from lit_dreambooth import DreamBooth, preflight, trained
from lit_dreambooth.clusters import hardware
from lit_dreambooth.errors import UserError
from lit_dreambooth.export import single_file
from lit_dreambooth.model import checks
from lit_dreambooth.weights.opening import open_family
from tests import in_process
from tests.language_flows import pipelines

pytestmark = pytest.mark.usefixtures("hub")


@pytest.fixture
def check(usual, tmp_path):
    """check(base, **model_keys) makes the checks with which `fit` begins, and gives the module."""

    def run(base, precision=None, references=None, **keys):
        settings = usual | {f"model.{key}": value for key, value in {"base": base, **keys}.items()}
        settings["data.reference_data"] = references
        trainer = in_process.our_trainer(settings, tmp_path / "run", precision=precision)
        trainer.attach(*in_process.parts(settings))
        preflight.check(trainer, devices=1, nodes=1)
        return trainer.module

    return run


@pytest.fixture
def file_of(tiny_base, hub_root, tmp_path):
    """file_of(name, file_name) is that family's transformer in one file. Its pipelines are on the hub."""

    def write(name, file_name, metadata=None, marker=None):
        pipelines.need(name)
        homes = {"z-image": "Tongyi-MAI/Z-Image", "z-image-distilled": "Tongyi-MAI/Z-Image-Turbo"}
        qwens = {
            f"qwen-image{end.lower()}": f"Qwen/Qwen-Image{end}" for end in ("", "-Edit", "-Edit-2509", "-Edit-2511")
        }
        for other, repository in (homes if name == "z-image" else qwens).items():
            shutil.copytree(tiny_base(other), hub_root / repository, dirs_exist_ok=True)
        lazies = single_file.tensors(open_family(str(tiny_base(name))), {}, torch.float32)
        tensors = {key: lazy.load().contiguous() for key, lazy in lazies.items()}
        save_file(tensors | ({marker: torch.zeros(0)} if marker else {}), tmp_path / file_name, metadata)
        return tmp_path / file_name

    return write


@pytest.mark.parametrize("name", pipelines.DISTILLED)
def test_a_distilled_base_needs_the_key(check, tiny_base, name):
    with pytest.raises(UserError, match=r"distilled.*samples\.base.*model\.frozen_lora.*model\.train_distilled"):
        check(tiny_base(name))
    check(tiny_base(name), train_distilled=True)


def test_a_stock_trainer_refuses_it_too_and_it_still_samples(usual, tiny_base):
    settings = usual | pipelines.keys(tiny_base, "z-image-distilled")
    model, data = in_process.parts(settings)
    with pytest.raises(UserError, match=r"model\.train_distilled"):
        in_process.stock_trainer(settings).fit(model, data)
    assert not hasattr(model, "network")
    assert DreamBooth(tiny_base("z-image-distilled")).generate("a thing", steps=1, size=(32, 32))


@pytest.mark.parametrize(
    ("file_name", "is_distilled"),
    [
        ("z_image_de_turbo_v1_bf16", False),
        ("ZImageDeTurbo", False),
        ("z-image-turbo-dedistilled", False),
        ("z_image_turbo_bf16", True),
        ("jade_turbo", True),
    ],
)
def test_a_de_distilled_file_is_known_by_its_name(file_of, file_name, is_distilled):
    model = DreamBooth(file_of("z-image", f"{file_name}.safetensors"))
    assert (model.family.is_distilled, bool(checks.doubts_of(model.model))) == (is_distilled, is_distilled)
    assert model.family.scheduler_config["shift"] == 3
    assert model.family.usual_guidance == (0 if is_distilled else 5)


def test_a_key_overrides_a_guess_from_the_name(check, file_of, tiny_base):
    turbo = file_of("z-image", "my_turbo.safetensors")
    with pytest.raises(UserError, match=r"set model\.base_config"):
        check(turbo)
    check(turbo, base_config=tiny_base("z-image"))
    assert DreamBooth(file_of("z-image", "de_turbo.safetensors"), tiny_base("z-image-distilled")).family.is_distilled


def test_an_sd2_file_says_what_it_predicts_or_the_key_does(check, single_files, tmp_path):
    marked = single_files("sd21")["base"]
    assert check(marked).family.prediction_type == "v_prediction"
    unmarked = tmp_path / "unmarked.safetensors"
    save_file({name: value for name, value in load_file(marked).items() if name != "v_pred"}, unmarked)
    with pytest.raises(UserError, match=r"Set model\.prediction_type"):
        check(unmarked)
    assert check(unmarked, prediction_type="epsilon").family.prediction_type == "epsilon"


def test_kontext_is_known_by_its_name_or_by_the_data(check, single_files, published, mixed_photos, tmp_path, caplog):
    keys = single_files("flux")
    assert check(**keys).family.name == "FLUX.1"
    kontext = keys | {"base": shutil.copy(keys["base"], tmp_path / "flux1-Kontext-dev.safetensors")}
    assert check(**kontext).family.name == "FLUX.1 Kontext"
    assert check(**kontext, base_config=published("flux")).family.name == "FLUX.1"
    assert check(**keys, references=shutil.copytree(mixed_photos, tmp_path / "before")).family.name == "FLUX.1 Kontext"
    assert "The data has references, so" in caplog.text


@pytest.mark.parametrize(
    ("file_name", "contents", "version", "key_overrides"),
    [
        ("qwen_image_edit_2509_bf16", {}, " 2509", True),
        ("mine", {"metadata": {"modelspec.title": "My QwenEdit"}}, "", True),
        ("mine", {"metadata": {"modelspec.architecture": "Qwen-Image-Edit-Plus"}}, " 2509", False),
        ("mine", {"marker": "__index_timestep_zero__"}, " 2511", False),
    ],
)
def test_a_file_says_which_qwen_image_edit_it_is(
    check, file_of, tiny_base, file_name, contents, version, key_overrides
):
    file = file_of("qwen-image", f"{file_name}.safetensors", **contents)
    assert check(file).family.name == f"Qwen-Image-Edit{version}"
    if key_overrides:
        assert check(file, base_config=tiny_base("qwen-image")).family.name == "Qwen-Image"
    else:
        with pytest.raises(UserError, match=r"is Qwen-Image-Edit.*model\.base_config"):
            check(file, base_config=tiny_base("qwen-image"))


def test_an_edition_is_no_edit_model(check, file_of):
    assert check(file_of("qwen-image", "qwen_anime_edition_credit_me.safetensors")).family.name == "Qwen-Image"


@pytest.mark.parametrize("name", ["z-image", "qwen-image"])
def test_fp16_is_refused_where_it_overflows(check, tiny_base, monkeypatch, name):
    with pytest.raises(UserError, match=r"overflows fp16.*trainer\.precision"):
        check(tiny_base(name), precision="16-mixed")
    check(tiny_base(name), precision="bf16-mixed")
    monkeypatch.setattr(hardware, "precision", lambda *_: "16-mixed")
    assert trained.precision_for(DreamBooth(tiny_base(name)).family, torch.device("cpu")) == "32-true"


def test_a_clip_skip_that_is_not_followed_is_refused(check, tiny_base):
    for name, skip in (("flux", 2), ("sdxl", 1), ("sdxl", 3)):
        with pytest.raises(UserError, match=rf"model\.clip_skip is {skip}"):
            check(tiny_base(name), clip_skip=skip)
    for name, skip in (("flux", 1), ("sdxl", 2), ("sd1", 1), ("sd1", 2)):
        check(tiny_base(name), clip_skip=skip)


def test_another_familys_vae_is_refused(check, published):
    with pytest.raises(UserError, match=r"scales its latents by 0\.18215.*Set model\.vae"):
        check(published("sdxl"), vae=published("sd15") / "vae")
    check(published("sdxl"), vae=published("sdxl") / "vae")


def test_a_rate_at_which_prodigy_learns_nothing_is_refused(check, tiny_base):
    with pytest.raises(UserError, match=r"next to nothing\. Set model\.learning_rate to 1"):
        check(tiny_base(), optimizer="prodigy", learning_rate=1e-4)
    for rate in (None, 0.5):
        check(tiny_base(), optimizer="prodigy", learning_rate=rate)


@pytest.mark.parametrize("key", ["lora_init", "frozen_lora"])
def test_a_peft_adapter_that_lost_its_alpha_is_refused(check, tiny_base, tmp_path, key):
    model = DreamBooth(tiny_base(), lora_rank=2)
    shapes = {name: weight.shape for name, weight in model.model.empty_network(torch.float32).trained().items()}
    names = {name: name.replace("unet.", "base_model.model.").replace(".default", "") for name in shapes}
    (folder := tmp_path / "peft").mkdir()
    save_file({names[name]: torch.ones(shape) for name, shape in shapes.items()}, folder / "adapter_model.safetensors")
    keys = {key: folder if key == "lora_init" else [folder]}
    with pytest.raises(UserError, match=rf"model\.{key}: .* lacks the adapter_config\.json"):
        check(tiny_base(), **keys)
    (folder / "adapter_config.json").write_text(json.dumps({"lora_alpha": 4}))
    check(tiny_base(), **keys)
