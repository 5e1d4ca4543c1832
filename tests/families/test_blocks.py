"""The way into a denoiser's blocks."""

import pytest
import torch
from torch import nn

from lit_dreambooth.families.blocks import find_blocks, wrap_calls


class Double(nn.Module):
    def forward(self, states):
        return 2 * states


class Backwards(nn.Module):
    def __init__(self):
        super().__init__()
        self.late = nn.Sequential(Double(), nn.Identity())
        self.early = Double()

    def forward(self, states):
        return self.late(self.early(states=states))


def test_wrappers_nest_and_meet_the_blocks_as_they_run():
    model = Backwards()
    blocks = find_blocks(model, ["Double"])
    assert list(blocks) == ["late.0", "early"]
    seen = []

    def note(path, call, *args, **kwargs):
        seen.append((path, int(output := call(*args, **kwargs))))
        return output

    with wrap_calls(blocks, lambda _, call, *args, **kwargs: call(*args, **kwargs) + 1):
        with wrap_calls(blocks, note):
            assert model(torch.tensor(1)) == 7
        assert model(torch.tensor(1)) == 7
    assert seen == [("early", 3), ("late.0", 7)] and model(torch.tensor(1)) == 4


def test_a_skipped_block_runs_no_hook_and_an_error_leaves_no_wrapper():
    model = Backwards()
    model.early.register_forward_hook(lambda _block, _inputs, output: output + 10)
    with pytest.raises(KeyError), wrap_calls({"early": model.early}, lambda _path, _call, states: states):
        assert model(torch.tensor(1)) == 2
        raise KeyError
    assert model(torch.tensor(1)) == 24
