"""The host's side of the Triton kernels: what they accept, and their launch. Importing it needs no Triton."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.interpreters import partial_eval

from pallas_kernels import dispatch
from pallas_kernels.cache import BF16, FP8, Cache
from pallas_kernels.dispatch import at_most, needs

PAGE_SIZES = (16, 32, 64, 128)
DIMS = (32, 64, 128)
MOST_GROUPS = 64
MOST_HEADS = 64
MOST_BLOCKS = 128
PTX_VERSION = 88
"""CUDA 12.9's. Triton would write the newest that it knows, which the assembler that JAX finds may refuse."""


def select_unsupported(cache: Cache, groups: int, top_k: int) -> str | None:
    return at_most(groups=(groups, MOST_GROUPS), top_k=(top_k, MOST_BLOCKS)) or needs(
        page_size=(cache.page_size, PAGE_SIZES),
        index_dim=(cache.index_dim, DIMS),
        index_dtype=(cache.index_dtype, (FP8, BF16)),
    )


def attention_unsupported(q: jax.Array, cache: Cache, blocks: jax.Array | None) -> str | None:
    if blocks is None:
        return dispatch.NO_TRITON_KERNEL
    heads, top_k = q.shape[1] // cache.num_kv_heads, blocks.shape[2]
    return at_most(heads_per_group=(heads, MOST_HEADS), top_k=(top_k, MOST_BLOCKS)) or needs(
        page_size=(cache.page_size, PAGE_SIZES),
        head_dim=(cache.head_dim, DIMS),
        kv_dtype=(cache.kv_dtype, (BF16, FP8)),
        q_dtype=(q.dtype, (BF16,)),
    )


def launches_in_graphs() -> bool:
    """Whether the installed jax-triton runs at full speed. Before 0.4.1, it takes the host 11 µs a launch."""
    import jax_triton

    return jax_triton.__version_info__ >= (0, 4, 1)


def operand(x: jax.Array, has_e4m3: bool) -> jax.Array:
    """`x` as a kernel can take it. Before sm_89 Triton refuses E4M3, which then goes as bytes. XLA makes no copy."""
    return lax.bitcast_convert_type(x, jnp.uint8) if x.dtype == FP8 and not has_e4m3 else x


def launch(kernel: Any, *inputs: jax.Array | int, grid: tuple[int, ...], out: Any, **settings: Any) -> Any:
    """Run `kernel(*inputs, *outputs)`. `settings` are its constants, `num_warps` and `num_stages`."""
    import jax_triton

    # jax-triton registers a rule for dead code that JAX 0.12 cannot call. JAX's default rule is right for it.
    partial_eval.dce_rules.pop(jax_triton.triton_lib.triton_kernel_call_p, None)
    if launches_in_graphs():
        settings |= {"out_type": out, "backend_options": {"ptx_version": PTX_VERSION}}
    else:
        settings["out_shape"] = out
    return jax_triton.triton_call(*inputs, kernel=kernel, grid=grid, name=kernel.__name__, **settings)
