"""Under FSDP and ZeRO-3 a rank holds its share of the state, also while loading and saving."""

import json

import pytest
import torch
from diffusers import UNet2DConditionModel
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import random_models
from tests import hooks


class LiveBytes(TorchDispatchMode):
    """Follows every storage that any operation gives, at its present size."""

    def __init__(self):
        super().__init__()
        self.storages, self.peak = {}, 0

    def now(self):
        self.storages = {key: weak for key, weak in self.storages.items() if not weak.expired()}
        alive = (torch.UntypedStorage._new_with_weak_ptr(weak.cdata) for weak in self.storages.values())
        return sum(storage.nbytes() for storage in alive if storage is not None)

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result, grown = func(*args, **(kwargs or {})), 0
        for tensor in tree_leaves(result):
            tensor = getattr(tensor, "_local_tensor", tensor)
            if type(tensor) is torch.Tensor and not tensor.is_meta:
                storage = tensor.untyped_storage()
                if storage._cdata not in self.storages and storage.nbytes() >= 4096:
                    self.storages[storage._cdata], grown = StorageWeakRef(storage), storage.nbytes()
        if grown > 200_000:
            self.peak = max(self.peak, self.now())
        return result


class Watch(hooks.Callback):
    def setup(self, trainer, module, stage):
        self.live, self.at_rest = LiveBytes().__enter__(), 0
        step = trainer.strategy.optimizer_step

        def with_all_gradients(*args, **kwargs):
            self.at_rest = self.live.now()
            return step(*args, **kwargs)

        trainer.strategy.optimizer_step = with_all_gradients

    def teardown(self, trainer, module, stage):
        self.live.__exit__(None, None, None)
        with open(f"{trainer.default_root_dir}/held{trainer.global_rank}.json", "w") as file:
            json.dump([self.at_rest, self.live.peak], file)


@pytest.fixture(scope="module")
def heavy_base(tmp_path_factory):
    """Its weights far outweigh its activations. With the bytes of all of them, and of its largest block's."""
    words, folder = random_models.tokenizer(), tmp_path_factory.mktemp("heavy")
    blocks = {"down_block_types": ("DownBlock2D",) * 2, "up_block_types": ("UpBlock2D",) * 2, "norm_num_groups": 4}
    unet = UNet2DConditionModel(2, block_out_channels=(128, 128), layers_per_block=2, cross_attention_dim=16, **blocks)
    text = random_models.text_config(words, 16, 2, 2)
    random_models.sd_pipeline(random_models.vae((8, 8, 8), 8), words, text, unet).save_pretrained(folder)
    sizes = {
        block: 4 * sum(weight.numel() for weight in block.parameters())
        for block in unet.modules()
        if block is unet or type(block).__name__ in ("ResnetBlock2D", "Transformer2DModel")
    }
    return folder, sizes.pop(unet), max(sizes.values())


@pytest.mark.parametrize(("strategy", "ranks"), [("fsdp", 3), ("deepspeed_stage_3", 3)])
def test_a_rank_holds_its_share(fit, heavy_base, strategy, ranks):
    base, weights, block = heavy_base
    settings = {"model.base": base, "data.buckets": False, "data.class_prompt": None, "data.bucket_step": 8}
    run = fit({**settings, "trainer.max_steps": 1}).run
    fit(
        {**settings, "output_dir": run, "trainer.max_steps": 3, "trainer.strategy": strategy, **hooks.callback(Watch)},
        ranks=ranks,
    )
    share = 4 * weights / ranks  # Weights, gradients and AdamW's two moments.
    for rank in range(ranks):
        at_rest, peak = json.loads((run / f"held{rank}.json").read_text())
        print(strategy, at_rest / share, (peak - share) / block)
        assert 0.8 * share < at_rest < 1.2 * share
        assert at_rest <= peak < 1.2 * share + 2 * 2 * block  # A block's weights and gradients.
