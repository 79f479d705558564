"""How the engine's programs are compiled, and kept between runs."""

import os
from typing import Any

import jax
from jax.experimental.compilation_cache import compilation_cache

from msa_jax.engine.device.program_store import cache_home
from msa_jax.parallel.mesh import Mesh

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
    # A worker cannot time cuBLAS's algorithms, and one that is picked by the clock may round in its own way.
    "xla_gpu_autotune_level": 0,
    # The page table is a slice of the call's input. XLA would fuse that slice with each kernel that reads it, and
    # launch those outside the graph.
    "xla_gpu_enable_dynamic_slice_fusion": False,
    # Joining two products of one input would copy their weights, and then their results, in every step.
    "xla_gpu_dot_merger_threshold_mb": 0,
    # A graph cannot hold CUB's sort, so the host would have to take a branch around it. Nor can a worker compile it.
    "xla_gpu_enable_cub_radix_sort": False,
}


_CAPTURED_ON_A_MESH = (
    *("FUSION", "CUBLAS", "CUBLASLT", "CUDNN", "CUSTOM_CALL", "CONDITIONAL", "DYNAMIC_SLICE_FUSION"),
    "COLLECTIVES",  # NCCL's.
    "COLLECTIVES_KERNEL",  # XLA's own, which it uses for small sums over NVLink.
)

type CompilerOptions = tuple[tuple[str, Any], ...]


def step_compiler_options(platform: str, mesh: Mesh | None) -> CompilerOptions:
    """XLA would end a graph at every collective, so on a mesh they are captured too, unless the user says what is."""
    if platform != "gpu":
        return ()
    options = dict(_STEP_OPTIONS)
    if mesh is not None and mesh.size > 1:
        # A program that spans all GPUs would keep its temporaries in the memory for collectives, which cannot grow.
        options["xla_gpu_temp_buffer_use_collective_color"] = False
        # Rows and their experts are gathered in one call of NCCL. By default XLA joins gathers only up to 30 MiB.
        options["xla_gpu_all_gather_combine_threshold_bytes"] = 2**34
        if _GRAPH_KINDS not in os.environ.get("XLA_FLAGS", ""):
            options[_GRAPH_KINDS] = ",".join(_CAPTURED_ON_A_MESH)
    return tuple(options.items())


def use_compile_cache() -> None:
    """Turn on JAX's own cache, unless the user has chosen a folder or turned it off. It spares compiling, not tracing.

    It serves what `executables.py` does not keep: a model with a user's code, and all that is compiled outside a step.
    Of several processes only the first writes to it, so they need a folder that all can see, which the user must name.
    """
    if jax.config.values["jax_compilation_cache_dir"] is None and jax.process_count() == 1:
        compilation_cache.set_cache_dir(str(cache_home() / "xla"))
        compilation_cache.reset_cache()
