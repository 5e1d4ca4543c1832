"""The newer families by their names on the hub."""

import json
import shutil

import pytest
import torch
from safetensors.torch import save_file

from lit_dreambooth import DreamBooth
from lit_dreambooth.cli.commands import export, fetch
from lit_dreambooth.settings import SampleSettings
from tests.language_flows import pipelines
from tests.running import flags, metrics

ADAPTER = "ostris/zimage_turbo_training_adapter/zimage_turbo_training_adapter_v2.safetensors"


@pytest.fixture(scope="module")
def publish(hub_root, tiny_base):
    def copy(name, repository):
        pipelines.need(name)
        return shutil.copytree(tiny_base(name), hub_root / repository, dirs_exist_ok=True)

    return copy


def downloaded(hub):
    return {"/".join((path.parts[-5], *path.parts[-2:])) for path in hub.cache.glob("*/snapshots/*/*/*.safetensors")}


def test_the_turbo_recipes_adapter_comes_from_the_hub(hub, hub_root, publish, fit_here, tiny_base):
    publish("z-image-distilled", "Tongyi-MAI/Z-Image-Turbo")
    (hub_root / ADAPTER).parent.mkdir(parents=True)
    stem = "diffusion_model.layers.0.attention.to_v"
    save_file(
        {f"{stem}.lora_A.weight": torch.ones(1, 48), f"{stem}.lora_B.weight": torch.eye(48, 1)}, hub_root / ADAPTER
    )
    settings = {
        **pipelines.keys(tiny_base, "z-image"),
        "model.base": "Tongyi-MAI/Z-Image-Turbo",
        "model.train_distilled": True,
        "trainer.max_steps": 1,
    }
    by_name, by_path, without = (
        metrics(fit_here({**settings, "model.frozen_lora": loras}))[0]["train/loss"]
        for loras in ([ADAPTER], [hub_root / ADAPTER], None)
    )
    assert by_name == by_path != without


def test_of_a_sample_base_only_the_transformer_is_fetched(hub, publish, usual):
    publish("krea2", "krea/Krea-2-Raw")
    publish("krea2-distilled", "krea/Krea-2-Turbo")
    fetch.main(["--config=krea2-lora", *flags({"data.instance_data": usual["data.instance_data"]})])
    of_turbo = [name for name in downloaded(hub) if "Turbo" in name]
    assert of_turbo == ["models--krea--Krea-2-Turbo/transformer/diffusion_pytorch_model.safetensors"]


def test_a_single_file_takes_the_rest_from_its_published_pipeline(hub, publish, fit_here, tiny_base, tmp_path):
    publish("z-image", "Tongyi-MAI/Z-Image")
    publish("z-image-distilled", "Tongyi-MAI/Z-Image-Turbo")
    run = fit_here({**pipelines.keys(tiny_base, "z-image"), "trainer.max_steps": 1})
    export.main([str(run), "--format=single-file", f"--out={tmp_path}/mine.safetensors"])
    turbo = shutil.copy(tmp_path / "mine.safetensors", tmp_path / "z_image_Turbo_bf16.safetensors")
    model = DreamBooth(base=str(tmp_path / "mine.safetensors"), lora_rank=2)
    assert not model.family.is_distilled
    assert model.sampling.resolved_samples(SampleSettings(base=turbo)).steps == 8
    assert model.sampling.resolved_samples(SampleSettings(base=turbo, base_config=tiny_base("z-image"))).steps == 10
    assert model.generate("a thing", steps=1, size=(32, 32))[0].size == (32, 32)
    assert not [name for name in downloaded(hub) if "transformer" in name]


def test_a_modular_pipeline_may_keep_a_component_in_another_repository(hub, publish, tiny_base):
    publish("flux3-klein", "someone/whole")
    partial = publish("flux3-klein", "someone/partial")
    index = json.loads((partial / "modular_model_index.json").read_text())
    for component in ("text_encoder", "tokenizer"):
        shutil.rmtree(partial / component)
        index[component][2]["pretrained_model_name_or_path"] = "someone/whole"
    (partial / "modular_model_index.json").write_text(json.dumps(index))
    bases = ("someone/partial", str(tiny_base("flux3-klein")))
    torch.testing.assert_close(*(DreamBooth(base=base).model.frozen.encode_caption("a thing") for base in bases))
