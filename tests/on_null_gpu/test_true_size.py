"""The shipped recipes at true size with their default settings, on the GPUs that people have."""

import itertools

import pytest

from null_gpu import Machine
from tests import manual
from tests.on_null_gpu.checks import excess, has_export, is_clean

pytestmark = pytest.mark.slow

GIB = 2**30
UNETS = ("sd15-lora", "sdxl-lora")
NEED_BF16 = ("z-image-lora", "qwen-image-lora")
RECIPES = (*UNETS, "flux-lora", "flux2-klein-lora", *NEED_BF16)


def check_prediction(recipe, found):
    """A UNet has an allowance for cuDNN."""
    assert excess(found) >= 0
    assert recipe in UNETS or excess(found) <= 0.07


@pytest.mark.parametrize(("recipe", "gpu"), list(itertools.product(RECIPES, ("T4", "RTX3060", "RTX4090", "H100"))))
def test_from_photos_to_an_export(run, recipe, gpu):
    found = run(recipe, Machine(gpu, is_unbacked=True))
    if gpu == "T4" and recipe in NEED_BF16:
        assert "has no bf16" in found["refusal"] and not found["loaded_bytes"]
    else:
        assert is_clean(found) and has_export(found)
        check_prediction(recipe, found)


@pytest.mark.parametrize("recipe", RECIPES)
def test_under_wsl_beside_a_desktop(run, recipe):
    found = run(
        recipe, Machine("RTX3060", desktop_gib=1.5, pinnable_gib=0.1, is_unbacked=True), ["--model.compile=false"]
    )
    assert is_clean(found, ["pins no more RAM"] if found["refused_pins"] else []) and has_export(found)
    assert found["refused_pins"] or not found["host_bytes"]
    check_prediction(recipe, found)


@pytest.mark.parametrize(("gpu", "kind"), [("RTX3060", "int8"), ("RTX4090", "int8"), ("H100", "fp8")])
def test_8_bit_blocks_compile_for_each_generation(run, gpu, kind):
    flags = ["--config=fast", f"--model.quantize={kind}", "--model.cuda_graphs=false"]
    found = run("z-image-lora", Machine(gpu, is_unbacked=True), flags, n_layers=2, n_refiner_layers=0)
    assert is_clean(found) and found["compiled_blocks"] == 2 and found["layers_in_8_bits"] == 16


@pytest.mark.parametrize(("recipe", "gpu"), [("flux2-klein-edit-lora", "RTX4060"), ("qwen-image-edit-lora", "RTX3060")])
def test_an_edit_fits_a_small_gpu(run, recipe, gpu):
    found = run(recipe, Machine(gpu, is_unbacked=True))
    assert is_clean(found) and has_export(found) and abs(excess(found)) < 0.03


def test_qwen_image_offloads_nothing_on_24_gb_with_fast(run):
    found = run("qwen-image-lora", Machine("RTX4090", is_unbacked=True), ["--config=fast"])
    assert is_clean(found) and "offload_blocks" not in found["plan"] and found["compiled_blocks"] == 60
    check_prediction("qwen-image-lora", found)


@pytest.mark.parametrize("row", [row for row in manual.recipe_rows() if row.devices == 1], ids=lambda row: row.recipe)
def test_the_manuals_peaks(run, row):
    no_prior = ["--data.class_prompt=null"] if row.recipe == "sdxl-full-10gb" else []
    found = run(row.recipe, Machine(row.gpu, is_unbacked=True), [*manual.MEASURED_WITH, *no_prior], host_gib=row.ram)
    assert is_clean(found, ["num_class_images has no effect"] if no_prior else [])
    too_low = {"sd3-lora": 0.03, "sd3-full": 0.03, "qwen-image-lora": 0.06}  # docs/memory.md has the reason.
    too_low |= {"flux2-klein-edit-lora": 0.01, "qwen-image-edit-lora": 0.04}
    assert excess(found) >= -too_low.get(row.recipe, 0)
    assert (found["reserved_bytes"] / GIB, found["host_bytes"] / GIB) == pytest.approx(
        (row.peak, row.offloaded), abs=0.15
    )
