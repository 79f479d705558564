import os

# The interpreter blocks one of XLA's threads for each warpgroup, and deadlocks if there are only as many as cores.
os.environ.setdefault("PJRT_NPROC", "8")

import jax
import pytest


def pytest_collection_modifyitems(items):
    if jax.default_backend() != "gpu":
        for item in items:
            if item.get_closest_marker("gpu"):
                item.add_marker(pytest.mark.skip(reason="needs a GPU"))
