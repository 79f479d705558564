"""How the engine's programs are compiled, and kept between runs."""

import contextlib
import os
import time
from pathlib import Path
from typing import Any

import jax
from jax._src.compilation_cache import compress_executable, decompress_executable
from jax.experimental.compilation_cache import compilation_cache

# A step is hundreds of short launches. This puts even the shortest runs of them into CUDA graphs. Custom calls, and so
# the Mosaic kernels, are among the kinds that XLA captures by default, as are conditionals.
# Products go to cuBLAS: searching Triton tilings for each would take most of a bucket's compilation.
GPU_COMPILER_OPTIONS = {"xla_gpu_graph_min_graph_size": 1, "xla_gpu_enable_triton_gemm": False}
_GRAPH_KINDS = "xla_gpu_enable_command_buffer"
_STEP_OPTIONS = GPU_COMPILER_OPTIONS | {
    # XLA assumes 80% of the card, whatever JAX was given. Past that it recomputes values, though weights and pages are
    # what fill it: a step gains some 20 launches, and needs as much memory as before.
    "xla_disable_hlo_passes": "rematerialization",
    # What is left to XLA's own kernels is small, and trying variants of each would take some ten seconds a bucket.
    "xla_gpu_experimental_enable_fusion_autotuner": False,
    # The page table is a slice of the call's input. XLA would fuse that slice with each kernel that reads it, and
    # launch those outside the graph.
    "xla_gpu_enable_dynamic_slice_fusion": False,
    # Joining two products of one input would copy their weights, and then their results, in every step.
    "xla_gpu_dot_merger_threshold_mb": 0,
}


def gpu_compiler_options(num_devices: int) -> dict[str, Any]:
    """XLA would end a graph at every collective, so on a mesh they are captured too, unless the user says what is."""
    if num_devices == 1 or _GRAPH_KINDS in os.environ.get("XLA_FLAGS", ""):
        return _STEP_OPTIONS
    kinds = "FUSION,CUBLAS,CUBLASLT,CUDNN,CUSTOM_CALL,CONDITIONAL,DYNAMIC_SLICE_FUSION,COLLECTIVES"
    return _STEP_OPTIONS | {_GRAPH_KINDS: kinds}


def use_compile_cache() -> None:
    """Keep compiled steps between runs, unless the user has chosen a folder or turned JAX's cache off.

    Of several processes only the first writes to it, so they need a folder that all can see, which the user must name.
    """
    if jax.config.values["jax_compilation_cache_dir"] is None and jax.process_count() == 1:
        home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
        compilation_cache.set_cache_dir(str(home / "msa-jax" / "xla"))
        compilation_cache.reset_cache()
    if folder := jax.config.values["jax_compilation_cache_dir"]:
        with contextlib.suppress(OSError):  # The folder may be missing, remote or read-only.
            drop_cut_entries(Path(folder))


def drop_cut_entries(folder: Path) -> None:
    """JAX writes an entry in place and never replaces one, so after a full disk it would warn of it in every run.

    Only the entries that are new since the last look are read.
    """
    stamp, now = folder / "msa-jax-checked", time.time()
    checked = stamp.stat().st_mtime if stamp.exists() else 0
    signature = compress_executable(b"")[:2]  # Another installation may compress in a way that this one cannot read.
    for entry in [entry for entry in folder.glob("*-cache") if entry.stat().st_mtime >= checked]:
        if signature.startswith((content := entry.read_bytes())[:2]):
            try:
                decompress_executable(content)
            except Exception:  # Each compressor has an error of its own.
                entry.unlink()
    stamp.touch()
    os.utime(stamp, (now, now - 1))  # A file's clock is coarser than this one.
