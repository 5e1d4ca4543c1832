import pytest

import null_gpu
import peak_memory


@pytest.fixture(scope="module", autouse=True)
def needs_null_gpu():
    if reason := null_gpu.why_unavailable():
        pytest.skip(reason)


@pytest.fixture(scope="module")
def run(needs_null_gpu, subject_photos, tmp_path_factory):
    """run(recipe, machine, flags) gives what a whole run took. Compiled code is shared between a module's runs."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path_factory.mktemp("compiled")))
        yield lambda *args, **options: peak_memory.measure(*args, photos=subject_photos / "dog", **options)
