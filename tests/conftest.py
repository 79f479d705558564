import gc
import os
import socket
import sys
import tempfile
from pathlib import Path

# The interpreter blocks one of XLA's threads for each warpgroup, and deadlocks if there are only as many as cores.
os.environ.setdefault("PJRT_NPROC", "8")

import jax
import pytest

from msa_jax.cli import main
from msa_jax.engine.device import programs
from msa_jax.engine.host.scheduler import Scheduler

# Equal engines share their compiled steps while one of them lives. Here they do so from one test to the next.
programs._IN_USE = {}

if jax.default_backend() == "cpu":
    # These tests spend most of their time compiling small programs, which this shortens by a third.
    os.environ["JAX_DISABLE_MOST_OPTIMIZATIONS"] = "1"
    jax.config.update("jax_disable_most_optimizations", True)
    # Tracing makes so many objects that the collector would take a twentieth of the time. A GPU needs its arrays freed.
    gc.set_threshold(50_000)


def pytest_configure(config):
    """Keeps the run, with its workers and subprocesses, away from the user's compile cache and tune table.

    Set MSA_TEST_HOME to a folder to keep what is compiled for the next run.
    """
    if "MSA_TEST_HOME" not in os.environ:
        home = tempfile.TemporaryDirectory(prefix="msa-jax-tests-", ignore_cleanup_errors=True)
        config.add_cleanup(home.cleanup)
        os.environ["MSA_TEST_HOME"] = home.name
    user_cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    os.environ.setdefault("HF_HOME", os.path.join(user_cache, "huggingface"))  # Downloads stay where they are.
    os.environ["XDG_CACHE_HOME"] = os.path.join(os.environ["MSA_TEST_HOME"], "cache")
    os.environ["XDG_CONFIG_HOME"] = os.path.join(os.environ["MSA_TEST_HOME"], "config")
    os.environ.pop("JAX_COMPILATION_CACHE_DIR", None)
    jax.config.update("jax_compilation_cache_dir", None)


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_setupnodes():
    """The other workers have the other cores, on which PyTorch's and NumPy's threads would spin while they wait.

    This runs before a worker starts, since a plugin may import NumPy there before this file is read.
    """
    os.environ.update(dict.fromkeys(["OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"], "1"))


def pytest_collection_modifyitems(items):
    if jax.default_backend() != "gpu":
        for item in items:
            if item.get_closest_marker("gpu"):
                item.add_marker(pytest.mark.skip(reason="needs a GPU"))


@pytest.fixture(scope="module", autouse=True)
def room_for_programs():
    """Each kernel compiled for a CPU takes a few memory maps, and Linux gives a process only 65,530."""
    maps = Path("/proc/self/maps")
    if maps.exists() and maps.read_bytes().count(b"\n") > 25_000:
        jax.clear_caches()
        gc.collect()


@pytest.fixture
def empty_cache(monkeypatch, tmp_path):
    """A home for saved programs, which this test and its subprocesses have to themselves."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def optimized():
    """For a test that spends longer running its programs than compiling them."""
    before = jax.config.values["jax_disable_most_optimizations"]
    jax.config.update("jax_disable_most_optimizations", False)
    yield
    jax.config.update("jax_disable_most_optimizations", before)


@pytest.fixture
def no_decode_programs(monkeypatch):
    """Engines decode in their smallest prompt bucket, as they do beside a prompt, which halves what they compile.

    It is for a test that has a model or sizes of its own, and is not about the decode buckets.
    """
    monkeypatch.setattr(Scheduler, "_decode_bucket", lambda self, _: next(b for b in self.buckets if b.chunk))


@pytest.fixture
def address():
    """A socket that is bound and does not listen keeps the port from others, and lets the coordinator have it."""
    with socket.socket() as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("127.0.0.1", 0))
        yield f"127.0.0.1:{holder.getsockname()[1]}"


@pytest.fixture
def msa(monkeypatch, capsys):
    """Runs the command in this process, and returns its status, its output and its errors."""

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["msa", *map(str, arguments)])
        with pytest.raises(SystemExit) as stop:
            main()
        return stop.value.code or 0, *capsys.readouterr()

    return run
