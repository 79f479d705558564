import jax
import pytest


@pytest.fixture(params=["reference", "interpret", pytest.param("mosaic", marks=pytest.mark.gpu)])
def backend(request):
    """Every back end is held to the same tests."""
    if request.param == "interpret" and (jax.__version_info__ < (0, 12) or jax.default_backend() != "cpu"):
        pytest.skip("the interpreter runs these kernels from JAX 0.12 on, on a CPU")
    return request.param
