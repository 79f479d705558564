import os

# The interpreter blocks one of XLA's threads for each warpgroup, and deadlocks if there are only as many as cores.
os.environ.setdefault("PJRT_NPROC", "8")

import jax
import pytest

if jax.default_backend() == "cpu":
    # These tests spend most of their time compiling small programs, which this shortens by a third.
    os.environ["JAX_DISABLE_MOST_OPTIMIZATIONS"] = "1"
    jax.config.update("jax_disable_most_optimizations", True)


def pytest_collection_modifyitems(items):
    if jax.default_backend() != "gpu":
        for item in items:
            if item.get_closest_marker("gpu"):
                item.add_marker(pytest.mark.skip(reason="needs a GPU"))
