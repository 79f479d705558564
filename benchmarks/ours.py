"""This library's operations, timed through the public functions. Each returns a `harness.Job`'s second half."""

import dataclasses
import functools
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import pallas_kernels as pk
from benchmarks.cases import BYTES, CASES, DIM, PAGE, POOL_PAGES, TOP_K, Case, K
from msa_jax import functional
from pallas_kernels import timing
from pallas_kernels.timing import microseconds, normal, normal_like, program

FP8, BF16, Shape = jnp.float8_e4m3fn, jnp.bfloat16, jax.ShapeDtypeStruct
type Measure = Callable[[], dict]


def timers(loops: int = 1, /, **programs: tuple[Callable, Any, list]) -> Measure:
    """Compile each `(call, shared, inputs)` now, and later give its microseconds a call."""
    runs = {name: timing.compiled(program(call, loops), *inputs) for name, (call, *inputs) in programs.items()}
    for x in {x for x in jax.tree.leaves([p[1] for p in programs.values()]) if isinstance(x, Shape)}:
        normal.lower(0, x.shape, x.dtype).compile()

    def measure(name: str) -> float:
        shared, inputs = normal_like(programs[name][1:])
        return round(microseconds(lambda: runs[name](shared, inputs)) / len(inputs) / loops, 1)

    return lambda: {name: measure(name) for name in programs}


def cache_shape(groups: int, kv_dtype: Any, pages: int = POOL_PAGES) -> pk.Cache:
    return jax.eval_shape(lambda: pk.init_cache(pages, groups, kv_dtype=kv_dtype))


def page_tables(case: Case, shape: tuple[int, int] | None = None) -> list[np.ndarray]:
    rng, shape = np.random.default_rng(0), shape or (len(case.contexts), case.width)
    return [np.resize(rng.permutation(POOL_PAGES), shape).astype(np.int32) for _ in range(case.calls)]


def layer(
    case: Case, kv_dtype: Any, backend: pk.Backend = "auto", *, attend: bool = True, bucket: Case | None = None
) -> tuple[Callable, Any, list]:
    """`select_blocks` and `sparse_attention`, for `case` inside the static sizes of `bucket`."""
    bucket = bucket or case
    spare = (0, len(bucket.contexts) - len(case.contexts))
    q_lens, kv_lens = np.pad([case.q_len] * len(case.contexts), spare), np.pad(case.contexts, spare)
    index_q = bucket.index_queries().astype(FP8)
    q = Shape((bucket.rows, case.groups * case.heads, DIM), BF16)

    def call(shared: tuple, table: jax.Array) -> jax.Array:
        cache, index_q, q, q_lens, kv_lens = shared
        spans = pk.Spans(table, q_lens, kv_lens, bucket.q_len)
        blocks = pk.select_blocks(index_q, cache, spans, TOP_K, backend=backend)
        return pk.sparse_attention(q, cache, blocks, spans, backend=backend) if attend else blocks

    shared = cache_shape(case.groups, kv_dtype), index_q, q, np.int32(q_lens), np.int32(kv_lens)
    return call, shared, page_tables(bucket)


def loops_for(case: Case) -> int:
    """A case so short that the host would set its pace runs in a loop on the device, as the engine's decode does."""
    return 8 if case.decode and case.floor() < 40 else 1


def sparse(name: str) -> Measure:
    case = CASES[name]
    return timers(loops_for(case), select=layer(case, FP8, attend=False), fp8=layer(case, FP8), bf16=layer(case, BF16))


def reference(name: str) -> Measure:
    case = CASES[name]
    call, shared, tables = layer(case, FP8, "reference")
    return timers(fp8=(call, shared, tables[: case.calls // 8 or 1]))


def triton(name: str) -> Measure:
    return timers(fp8=layer(CASES[name], FP8, "triton"), bf16=layer(CASES[name], BF16, "triton"))


def padding(name: str) -> Measure:
    case = CASES[name]
    wide = dataclasses.replace(case, contexts=tuple(8 * context for context in case.contexts))
    if case.decode:
        quarter = layer(case, FP8, bucket=dataclasses.replace(case, contexts=case.contexts * 4))
        wide_table = layer(case, FP8, bucket=wide)
        return timers(loops_for(case), exact=layer(case, FP8), quarter_full=quarter, wide_table=wide_table)
    small = dataclasses.replace(case, q_len=case.q_len // 4)
    wide = dataclasses.replace(wide, q_len=small.q_len)
    return timers(
        exact=layer(small, FP8), quarter_full=layer(small, FP8, bucket=case), wide_table=layer(small, FP8, bucket=wide)
    )


def whole_prefill() -> Measure:
    """A million tokens through one layer, in chunks of 8,192."""
    call, shared, tables = layer(CASES["prefill-1x1M"], FP8)
    chunk = timing.compiled(program(call), shared, tables[:1])

    def measure() -> dict:
        (*fixed, _), table, ends = normal_like((shared, tables[:1], list(np.int32(np.arange(1, 129) * 8 * K)[:, None])))
        jax.block_until_ready(chunk((*fixed, ends[0]), table))
        start = time.perf_counter()
        jax.block_until_ready([chunk((*fixed, end), table) for end in ends])
        return {"seconds": round(time.perf_counter() - start, 3)}

    return measure


def dense(q_len: int, requests: int, context: int) -> Measure:
    case = Case(q_len, (context,) * requests)

    def call(shared: tuple, table: jax.Array) -> jax.Array:
        cache, q, q_lens, kv_lens = shared
        return pk.dense_attention(q, cache, pk.Spans(table, q_lens, kv_lens, q_len))

    def cudnn(shared: tuple, _: Any) -> jax.Array:
        return jax.nn.dot_product_attention(*shared, is_causal=True, implementation="cudnn")

    rest = Shape((case.rows, 64, DIM), BF16), np.int32([q_len] * requests), np.int32(case.contexts)
    tables = page_tables(case)[: 4 if case.decode else 1]
    programs = {name: (call, (cache_shape(4, dtype), *rest), tables) for name, dtype in (("bf16", BF16), ("fp8", FP8))}
    if not case.decode:
        programs["cudnn"] = cudnn, tuple(Shape((1, context, heads, DIM), BF16) for heads in (64, 4, 4)), tables
    measure = timers(**programs)
    floor = {"fp8_floor": round(requests * context * 2 * 4 * DIM / BYTES, 1)} if case.decode else {}
    return lambda: measure() | floor


def dense_baseline(context: int = 128 * K) -> Measure:
    """One call of cuDNN, which is long enough to time alone."""
    attend = jax.jit(functools.partial(jax.nn.dot_product_attention, is_causal=True, implementation="cudnn"))
    shapes = [Shape((1, context, heads, DIM), BF16) for heads in (64, 4, 4)]
    compiled = attend.lower(*shapes).compile()

    def measure() -> dict:
        inputs = normal_like(shapes)
        jax.block_until_ready(compiled(*inputs))
        start = time.perf_counter()
        jax.block_until_ready(compiled(*inputs))
        return {"seconds": round(time.perf_counter() - start, 3)}

    return measure


def training(tokens: int = 64 * K) -> Measure:
    """Forward and backward over one sequence. Ours also selects, and may be made to take the first block."""
    q, kv, lengths = Shape((tokens, 64, DIM), BF16), Shape((tokens, 4, DIM), BF16), np.int32([tokens])

    def both_ways(attend: Callable, d_out: jax.Array, *inputs: jax.Array) -> jax.Array:
        out, pull_back = jax.vjp(attend, *inputs)
        return sum(x.ravel()[0] for x in jax.lax.optimization_barrier((out, *pull_back(d_out))))

    def ours(init_blocks: int, shared: tuple, table: jax.Array) -> jax.Array:
        index_q, index_k, lengths, *tensors = shared
        spans = pk.Spans(table, lengths, lengths, tokens)

        def attend(q: jax.Array, k: jax.Array, v: jax.Array) -> jax.Array:
            cache = pk.append(pk.init_cache(table.size), k, v, index_k, spans)
            return pk.sparse_attention(
                q, cache, pk.select_blocks(index_q, cache, spans, init_blocks=init_blocks), spans
            )

        return both_ways(attend, *tensors)

    def plain_arrays(shared: tuple, _: Any) -> jax.Array:
        index_q, index_k, lengths, *tensors = shared
        blocks = functional.select_blocks(index_q[None], index_k[None], lengths, index_dtype=FP8)
        attend = functools.partial(functional.sparse_attention, blocks=blocks, lengths=lengths)
        return both_ways(attend, *(x[None] for x in tensors))

    def cudnn(tensors: tuple, _: Any) -> jax.Array:
        attend = functools.partial(jax.nn.dot_product_attention, is_causal=True, implementation="cudnn")
        return both_ways(attend, *(x[None] for x in tensors))

    shared, tables = (kv, Shape((tokens, DIM), BF16), lengths, q, q, kv, kv), [np.arange(tokens // PAGE)[None]]
    return timers(
        random=(functools.partial(ours, 0), shared, tables),
        hot_first_block=(functools.partial(ours, 1), shared, tables),
        functional=(plain_arrays, shared, tables),
        cudnn=(cudnn, shared[3:], tables),
    )


def front(tokens: int = 8 * K) -> Measure:
    case = Case(tokens, (128 * K,))
    heads = Shape((tokens, 72, DIM), BF16), Shape((tokens, 5, DIM), BF16), Shape((tokens, 64), jnp.float32)
    shared = heads, pk.Gains(*[Shape((DIM,), jnp.float32)] * 4), np.int32([tokens]), np.int32(case.contexts)

    @functools.partial(jax.jit, donate_argnums=0)
    def run(cache: pk.Cache, shared: tuple, tables: list) -> tuple[pk.Cache, jax.Array]:
        (qkv, index_qk, rope), gains, q_lens, kv_lens = shared
        for table in tables:
            spans = pk.Spans(table, q_lens, kv_lens, tokens)
            q, _, cache = pk.rotate_and_append(cache, qkv, index_qk, spans, rope=rope, gains=gains)
        return cache, q[0, 0, 0]

    shapes = cache_shape(4, BF16), shared, page_tables(case) * 4
    compiled = run.lower(*shapes).compile()

    def measure() -> dict:
        state = list(normal_like(shapes))

        def once() -> jax.Array:
            state[0], out = compiled(*state)
            return out

        moved = tokens * (DIM * (77 * 2 + 72 * 2 + 5) + 64 * 4)
        return {"time": round(microseconds(once) / 8, 1), "floor": round(moved / BYTES, 1)}

    return measure
