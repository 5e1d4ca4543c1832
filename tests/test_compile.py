"""`model.compile` trains the same model, and a block's graphs serve every bucket."""

import copy
import json
import shutil
from collections import Counter

import numpy as np
import pytest
import torch
from diffusers.models.attention import BasicTransformerBlock
from peft import LoraConfig, inject_adapter_in_model
from PIL import Image

from lit_dreambooth.model.transforms.compiling import compile_blocks
from tests import hooks
from tests.running import disagreement

# Case 3's buckets over 8, with a multiple of 16 for a side.
SIZES = [(64, 232), (72, 216), (72, 224), (80, 192), (80, 200), (88, 176), (88, 184), (96, 160), (96, 168), (104, 152)]
SIZES += [(112, 144), (120, 136), (128, 128), (136, 120), (144, 112), (152, 104), (160, 96), (168, 96), (176, 88)]
SIZES += [(184, 88), (192, 80)]
SGD = {"model.optimizer": "sgd", "model.learning_rate": 0.1, "model.max_caption_tokens": 24}
needs_compiler = pytest.mark.skipif(not shutil.which("g++"), reason="needs a C++ compiler")


class CountGraphs(hooks.Callback):
    """Compiles through the whole of torch's front end and autograd, but generates no kernels."""

    def setup(self, trainer, module, stage):
        self.graphs, self.running, compile = Counter(), [], torch.compile

        def backend(graph, inputs):
            self.graphs[self.running[-1]] += 1
            return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

        def counted(call, **_):
            compiled = compile(call, backend=backend, fullgraph=True)
            return lambda *args, **kwargs: self.running.append(id(call.__self__)) or compiled(*args, **kwargs)

        torch.compile = counted

    def on_train_end(self, trainer, module):
        with open(f"{trainer.default_root_dir}/graphs.json", "w") as file:
            json.dump(list(self.graphs.values()), file)


@pytest.fixture(scope="module")
def many_buckets(tmp_path_factory):
    folder, rng = tmp_path_factory.mktemp("buckets"), np.random.default_rng(0)
    for number, (width, height) in enumerate([*SIZES, *SIZES[10:13]]):
        Image.fromarray(rng.integers(0, 256, (height, width, 3), dtype=np.uint8)).save(folder / f"{number}.png")
    sizes = {"data.resolution": 128, "data.bucket_step": 8, "data.min_bucket_size": 64, "data.max_bucket_size": 256}
    steps = {"data.global_batch_size": 8, "trainer.max_steps": 3, "data.class_prompt": None}
    return {"data.instance_data": folder, "data.instance_prompt": "a thing", **sizes, **steps}


@pytest.mark.parametrize(("family", "rank"), [("sdxl", 2), ("flux", None)])
@pytest.mark.slow("sdxl-*")
def test_21_buckets_compile_a_block_at_most_3_times(fit, tiny_base, many_buckets, family, rank):
    settings = {**SGD, **many_buckets, "model.base": tiny_base(family), "model.lora_rank": rank}
    compiled = fit({**settings, "model.compile": True, **hooks.callback(CountGraphs)})
    assert "in 21 buckets" in compiled.stderr
    assert 1 <= max(json.loads((compiled.run / "graphs.json").read_text())) <= 3
    assert disagreement(fit(settings).run, compiled.run, tiny_base(family)) < 1e-4


@needs_compiler
@pytest.mark.slow
def test_a_generated_block_gives_a_transposed_sequence_its_gradient(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr("torch._inductor.config.compile_threads", 1)
    torch.manual_seed(0)
    plain = BasicTransformerBlock(16, 2, 8, cross_attention_dim=12).requires_grad_(False)
    inject_adapter_in_model(LoraConfig(r=2, target_modules=["to_q", "to_k", "to_v", "to_out.0"]), plain)
    compile_blocks([compiled := copy.deepcopy(plain)], tmp_path)
    pixels, text = torch.randn(1, 16, 5, 3, requires_grad=True), torch.randn(1, 7, 12)
    sequence = pixels.permute(0, 2, 3, 1).reshape(1, 15, 16)
    outputs = (block(sequence, encoder_hidden_states=text) for block in (compiled, plain))
    torch.testing.assert_close(*(torch.autograd.grad(output.sin().sum(), sequence) for output in outputs))
    assert list(tmp_path.glob("**/*.so"))


@needs_compiler
@pytest.mark.slow
@pytest.mark.parametrize("family", ["sd1", "sdxl", "sd3", "flux"])
def test_generated_kernels_give_the_same_model_and_outlive_the_run(fit, tiny_base, tmp_path, monkeypatch, family):
    monkeypatch.setattr("tests.running.PATIENCE", 1800)  # A UNet has about a hundred kernels for g++.
    settings = {**SGD, "model.base": tiny_base(family), "data.cache_dir": tmp_path, "data.bucket_step": 8}
    settings |= {"data.micro_batch_size": 1, "model.lora_rank": 2, "model.gradient_checkpointing": True}
    first = fit({**settings, "model.compile": True}).run
    assert disagreement(fit(settings).run, first) < 1e-4
    kernels = set(tmp_path.glob("compiled/**/*.so"))
    assert disagreement(fit({**settings, "model.compile": True}).run, first) == 0
    assert kernels and kernels == set(tmp_path.glob("compiled/**/*.so"))
