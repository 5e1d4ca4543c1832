"""`export` and `merge` on LoRAs: diffusers loads the result, and it gives what an independent computation does."""

import base64
import io
import re
import shutil

import pytest
import torch
from peft import LoraConfig, get_peft_model_state_dict
from PIL import Image
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from lit_dreambooth.cli.commands import export, merge
from lit_dreambooth.errors import UserError
from tests import reference
from tests.data.fakes import picture
from tests.running import contents

LORA = {"model.lora_rank": 4, "model.lora_alpha": 6, "model.learning_rate": 3e-2, "model.train_text_encoder": True}
DIFFUSERS, KOHYA = "model/pytorch_lora_weights.safetensors", "model/kohya/lora.safetensors"


@pytest.fixture(scope="module")
def first(fit_here):
    return fit_here({**LORA, "model.lora_conv_rank": 3, "data.trigger": "sks"})


@pytest.fixture(scope="module")
def second(fit_here):
    others = {"model.lora_rank": 2, "model.lora_targets": ["to_q", "ff.net.2"], "data.trigger": "thing"}
    return fit_here({**LORA, **others, "model.train_text_encoder": False})


def changes(file):
    """Gives each layer's change, from a file in diffusers' names."""
    tensors = load_file(file)
    downs = {key.removesuffix(".lora_A.weight"): value for key, value in tensors.items() if "lora_A" in key}
    return {name: tensors[f"{name}.lora_B.weight"].flatten(1) @ down.flatten(1) for name, down in downs.items()}


def truncated(change, rank):
    left, values, right = torch.linalg.svd(change, full_matrices=False)
    return left[:, :rank] * values[:rank] @ right[:rank]


@pytest.fixture(scope="module")
def check(tiny_base):
    """check(file, changes, ...): diffusers' output with that LoRA is that of the base with the changes added."""

    def run(file, *wanted):
        loaded, by_hand = reference.load(tiny_base()), reference.load(tiny_base())
        plain = reference.output(by_hand)
        loaded.load_lora_weights(load_file(file))
        for name, change in (item for some in wanted for item in some.items()):
            component, path = name.replace("text_model.", "").split(".", 1)
            weight = getattr(by_hand, component).get_submodule(path).weight
            weight.data += change.view_as(weight)
        expected = reference.output(by_hand)
        assert (reference.output(loaded) - expected).norm() < 1e-3 * (expected - plain).norm()

    return run


def run_export(source, out, *flags):
    export.main([str(source), f"--out={out}", *map(str, flags)])
    return out


@pytest.mark.parametrize("source", ["", DIFFUSERS, KOHYA])
def test_a_resized_and_scaled_lora_is_the_truncated_svd(first, check, tmp_path, source):
    source = shutil.copy(first / source, tmp_path / "theirs.safetensors") if source else first
    file = run_export(source, tmp_path / "small.safetensors", "--rank=2", "--lora_scale=0.8")
    whole = changes(first / DIFFUSERS)
    check(file, {name: 0.8 * truncated(change, 2) for name, change in whole.items()})
    assert {len(value) for key, value in load_file(file).items() if re.search("lora_A|lora_down", key)} == {2}


def test_the_error_is_stated(first, command, tmp_path):
    said = command("export", first / KOHYA, "--rank=1", f"--out={tmp_path}/a.safetensors").wait().succeeded().stderr
    whole = changes(first / DIFFUSERS).values()
    error = (
        sum((one - truncated(one, 1)).square().sum() for one in whole) / sum(one.square().sum() for one in whole)
    ) ** 0.5
    assert 0.05 < error < 0.95 and f"to 1, with an error of {error:.1%}" in said


def test_a_folder_and_a_merged_model_take_them_too(first, check, tiny_base, tmp_path):
    whole = changes(first / DIFFUSERS)
    folder = run_export(first, tmp_path / "folder", "--format=diffusers-lora", "--rank=2", "--lora_scale=-0.5")
    for file in (DIFFUSERS, KOHYA):
        check(folder / file.removeprefix("model/"), {name: -0.5 * truncated(one, 2) for name, one in whole.items()})
    assert "Resized from rank 4 to 2" in (folder / "README.md").read_text()
    half = reference.load(tiny_base())
    half.load_lora_weights(load_file(run_export(first, tmp_path / "half.safetensors", "--lora_scale=0.5")))
    theirs = shutil.copy(first / KOHYA, tmp_path / "theirs.safetensors")
    for name, source in {"run": [first], "file": [theirs, f"--base={tiny_base()}"]}.items():
        merged = run_export(source[0], tmp_path / name, "--format=diffusers", "--lora_scale=0.5", *source[1:])
        torch.testing.assert_close(
            reference.output(reference.load(merged)), reference.output(half), atol=1e-4, rtol=1e-4
        )


def test_an_alpha_in_diffusers_metadata_counts(check, tiny_base, tmp_path):
    pipeline = reference.load(tiny_base())
    config = LoraConfig(r=4, lora_alpha=12, target_modules=["to_k", "to_v"], init_lora_weights=False)
    pipeline.unet.add_adapter(config)
    layers = get_peft_model_state_dict(pipeline.unet)
    pipeline.save_lora_weights(tmp_path, unet_lora_layers=layers, unet_lora_adapter_metadata=config.to_dict())
    wanted = {
        name: 3 * truncated(one, 2) for name, one in changes(tmp_path / "pytorch_lora_weights.safetensors").items()
    }
    check(run_export(tmp_path, tmp_path / "small.safetensors", "--rank=2"), wanted)


@pytest.mark.parametrize(
    ("one", "other", "names_base"),
    [(DIFFUSERS, DIFFUSERS, False), (KOHYA, KOHYA, False), ("", KOHYA, False), (KOHYA, DIFFUSERS, True)],
)
def test_merge_adds_loras_of_other_ranks_and_layers(first, second, check, tiny_base, tmp_path, one, other, names_base):
    out = tmp_path / "sum.safetensors"
    merge.main([str(first / one), f"{second / other}:0.5", f"--out={out}", *[f"--base={tiny_base()}"] * names_base])
    check(out, changes(first / DIFFUSERS), {name: 0.5 * one for name, one in changes(second / DIFFUSERS).items()})
    assert safe_open(out, "pt").metadata()["modelspec.trigger_phrase"] == "sks; thing"


def test_a_title_an_author_and_a_preview_without_its_metadata(first, tmp_path):
    exif = Image.Exif()
    exif[0x010F] = "a secret camera"
    picture(0, (1200, 600)).save(tmp_path / "a.jpg", exif=exif)
    for number, source in enumerate((first, first / KOHYA)):
        flags = ("--title=My <dog>", "--author=Zoë", f"--preview={tmp_path}/a.jpg")
        metadata = safe_open(run_export(source, tmp_path / f"{number}.safetensors", *flags), "pt").metadata()
        assert (metadata["modelspec.title"], metadata["modelspec.author"]) == ("My <dog>", "Zoë")
        data = base64.b64decode(metadata["modelspec.thumbnail"].removeprefix("data:image/jpeg;base64,"))
        assert Image.open(io.BytesIO(data)).size == (512, 256) and b"secret" not in data
    assert "Author: Zoë" in (tmp_path / "0.md").read_text()
    run_export(first / KOHYA, tmp_path / "1.safetensors", "--overwrite")


def test_what_cannot_be_done_is_refused_and_nothing_changes(first, second, fit_here, tiny_base, tmp_path):
    ours = shutil.copy(first / KOHYA, tmp_path / "ours.safetensors")
    tensors = load_file(ours)
    key = min(key for key in tensors if "lora_up" in key)
    for name, change in {"wider": {key: tensors[key].repeat(2, 1)}, "nan": {key: tensors[key] * torch.nan}}.items():
        save_file(tensors | change, tmp_path / f"{name}.safetensors")
    save_file(tensors | {key.replace("lora_up.weight", "dora_scale"): torch.ones(2)}, tmp_path / "dora.safetensors")
    new = f"--out={tmp_path}/new.safetensors"
    before = contents(tmp_path)
    for main, words, said in [
        (export.main, [ours, f"--out={ours}", "--overwrite", "--rank=1"], "which is read"),
        (export.main, [ours, f"--out={tmp_path}/nan.safetensors", "--overwrite"], "is not lit-dreambooth's"),
        (export.main, [ours, new, "--format=diffusers-lora"], "Add --base MODEL"),
        (export.main, [ours, new, f"--preview={ours}"], "--preview"),
        (export.main, [first, new, "--format=single-file", "--rank=2"], "is a whole model"),
        (export.main, [tmp_path / "dora.safetensors", new, "--rank=2"], "is a DoRA"),
        (export.main, [tmp_path / "nan.safetensors", new, "--rank=2"], "has NaN"),
        (export.main, [tiny_base() / "unet/diffusion_pytorch_model.safetensors", new], "is no LoRA"),
        (merge.main, [ours, new], "Give two LoRAs"),
        (merge.main, [ours, tmp_path / "lost.safetensors", new], "does not exist"),
        (merge.main, [ours, second / DIFFUSERS, new], "give that as --base"),
        (merge.main, [ours, tmp_path / "wider.safetensors", new], "is for another model"),
        (merge.main, [ours, f"{second}:4", new], "a strength, such as 0.5, and no step"),
    ]:
        with pytest.raises(UserError, match=said):
            main(list(map(str, words)))
    assert contents(tmp_path) == before
