import os
import sys

# The interpreter blocks one of XLA's threads for each warpgroup, and deadlocks if there are only as many as cores.
os.environ.setdefault("PJRT_NPROC", "8")

import jax
import pytest

from msa_jax.cli import main

if jax.default_backend() == "cpu":
    # These tests spend most of their time compiling small programs, which this shortens by a third.
    os.environ["JAX_DISABLE_MOST_OPTIMIZATIONS"] = "1"
    jax.config.update("jax_disable_most_optimizations", True)


def pytest_collection_modifyitems(items):
    if jax.default_backend() != "gpu":
        for item in items:
            if item.get_closest_marker("gpu"):
                item.add_marker(pytest.mark.skip(reason="needs a GPU"))


@pytest.fixture
def msa(monkeypatch, capsys):
    """Runs the command in this process, and returns its status, its output and its errors."""

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["msa", *map(str, arguments)])
        with pytest.raises(SystemExit) as stop:
            main()
        return stop.value.code or 0, *capsys.readouterr()

    return run
