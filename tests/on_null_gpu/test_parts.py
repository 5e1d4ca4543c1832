"""The rig itself, and single parts of the package on CUDA's own allocator. programs.py holds their code."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

import null_gpu

pytestmark = pytest.mark.xdist_group("programs")


@pytest.fixture(scope="module")
def found(needs_null_gpu, tmp_path_factory):
    environment = os.environ | null_gpu.environment(null_gpu.Machine("RTX4090", desktop_gib=1.5))
    environment["TORCHINDUCTOR_CACHE_DIR"] = str(tmp_path_factory.mktemp("compiled"))
    program = Path(__file__).with_name("programs.py")
    done = subprocess.run([sys.executable, program], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def test_the_rig_counts_math_attention_and_what_a_capture_forbids(found):
    assert found["the_rig_sees_faults"] == [0, 1, 1, 1]


def test_a_run_plans_with_the_free_memory_and_cannot_take_more(found):
    assert found["the_cap"] == [22.0, True, 1.0]


def test_a_compiled_quantized_layer_keeps_no_expanded_weights(found):
    eager, compiled = found["kept_by_a_quantized_mlp"]
    assert 0 < compiled <= eager + 1 < 32


def test_compiled_8_bit_products_have_the_tensor_cores_layout_and_keep_no_copy_of_the_weights(found):
    products, held = found["a_compiled_8_bit_mlp"]
    assert products == [[f"torch.{kind}", 1, 1] for kind in ("int8", "float8_e4m3fn", "float8_e4m3fn", "int8")]
    assert 0 < held < 8


def test_graphs_of_rising_sizes_take_the_pool_of_the_largest(found):
    (largest, _), (rising, replayed), _ = found["graph_pools"]
    assert replayed == 4 and 0 < rising < 1.15 * largest


def test_a_shape_beyond_the_budget_stays_eager_and_the_others_replay(found):
    (largest, _), _, (held, replayed) = found["graph_pools"]
    assert replayed == 1 and held < 500 < largest
