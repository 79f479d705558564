import jax
import pytest

ON_GPU = [pytest.param(name, marks=pytest.mark.gpu) for name in ("mosaic", "triton")]


def has_triton_kernel(test):
    """Only selection and sparse attention have one."""
    dense = test.callspec.params.get("choose") == "dense" or test.callspec.params.get("sparse") is False
    return test.path.stem in ("test_indexer", "test_attention") and not dense


@pytest.fixture(params=["reference", "interpret", *ON_GPU])
def backend(request):
    """Every back end is held to the same tests."""
    if request.param == "interpret" and (jax.__version_info__ < (0, 12) or jax.default_backend() != "cpu"):
        pytest.skip("the interpreter runs these kernels from JAX 0.12 on, on a CPU")
    if request.param == "triton":
        pytest.importorskip("jax_triton")
        if not has_triton_kernel(request.node):
            pytest.skip("this operation has no Triton kernel")
    return request.param
