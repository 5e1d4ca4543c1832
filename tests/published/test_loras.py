"""kohya's LoRAs on the published block layouts."""

import re

import pytest
import torch

from lit_dreambooth.weights.opening import open_family
from tests import reference
from tests.foreign_loras import KOHYA, kohyas, layer_weights, merged_from, original_weights, random_lora, renamed, saved

# One layer of each kind that kohya adapts, in every block that has it.
ADAPTED = r"(blocks\.0\.attn2\.to_k|proj_in|conv1|in_layers\.2|conv_shortcut|skip_connection|\.conv|\.op)$"


@pytest.mark.parametrize("name", ["sd15", "sd21", "sdxl"])
def test_a_unets_lora_changes_what_it_changes_in_diffusers(published, tmp_path, name):
    torch.manual_seed(0)
    pipeline = reference.load(published(name))
    if name == "sdxl":
        weights = original_weights(open_family(str(published(name))), {})
        stem_of = kohyas
    else:
        weights = {key: weight for key, weight in layer_weights(pipeline).items() if key.startswith("unet")}
        stem_of = renamed({"unet": "lora_unet"}, flat=True)
    adapted = {key: weight for key, weight in weights.items() if re.search(ADAPTED, key)}
    file = saved(random_lora(adapted, stem_of, KOHYA, 2.0)[0], tmp_path)
    pipeline.load_lora_weights(file)
    pipeline.fuse_lora()
    pipeline.unload_lora_weights()

    found = merged_from(published(name), file, train_text_encoder=False)
    assert len(found) == len(adapted) > 40
    for key, lazy in found.items():
        torch.testing.assert_close(lazy.load(), pipeline.unet.get_parameter(key.removeprefix("unet.")))


@pytest.mark.parametrize("name", ["sd35", "flux"])
def test_a_transformers_lora_on_every_layer(published, tmp_path, name):
    torch.manual_seed(0)
    family = open_family(str(published(name)))
    tensors, expected = random_lora(original_weights(family, {}), kohyas, KOHYA, 2.0)
    changed = merged_from(published(name), saved(tensors, tmp_path), train_text_encoder=False)
    torch.testing.assert_close(original_weights(family, changed), expected)
