"""Block scores on the tensor cores, for decode and prefill alike."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels import intrinsics, mosaic
from pallas_kernels.cache import FP8, in_pool
from pallas_kernels.indexer.ranking import ordered
from pallas_kernels.mosaic import DIM, PAGE, WGMMA_ROWS, Ref
from pallas_kernels.spans import Tiles, assign

SHORTEST_SHARE = 8
"""In pages. With fewer, another wave would cost more in loading its queries than it evens out."""
SHORT_TILE = 16
"""In rows. A request that decodes beside a prompt has no more, and its tile is multiplied and stored only that far."""


def block_scores(
    index_q: jax.Array,
    pool: jax.Array,
    page_table: jax.Array,
    tiles: Tiles,
    lengths: jax.Array,
    *,
    tile_rows: int,
    width: int,
    by_row: int | None,
    multiprocessors: int,
    interpret: bool,
) -> jax.Array:
    """Score each tile's first `lengths` blocks: `[T, G, Di]` -> `[tiles, width, tile_rows]`, the rest unwritten.

    Scores are given as their `ordered` keys. Given `by_row`, a power of two, the result is `[tiles, by_row, width]`
    and holds just a tile's first rows. Row `r` of a tile is its token `r // G` and group `r % G`.

    Only blocks before a query's own are ever ranked, so no mask is needed inside a block.

    Grid: one CUDA block for each share of a tile's pages, the shares being about equal whatever the requests' lengths.
    It keeps its queries in registers and streams pages through a ring of TMA copies. Each page gives one WGMMA
    per 64 rows, then a row maximum. A maximum overlaps the next product, and so do a multiprocessor's CUDA blocks.
    """
    slices, groups = tile_rows // WGMMA_ROWS, index_q.shape[1]
    resident, stages = _occupancy(slices, fp8=pool.dtype == FP8)
    wave = resident * multiprocessors
    # Decode is bound by memory, and wants one wave. Prefill wants several, so that the last is a small part.
    decode = len(index_q) * groups <= len(page_table) * 2 * WGMMA_ROWS
    most_pages = pl.cdiv(len(index_q) * groups, tile_rows) * page_table.shape[1]
    waves = 1 if decode else min(max(most_pages // (wave * SHORTEST_SHARE), 1), 4)
    page_costs = jnp.where(tiles.live * groups <= SHORT_TILE, 1, slices)
    tile, first, count = _share_out(lengths, page_costs, width, wave, waves)
    fields = tile, tiles.request[tile], tiles.row[tile] * groups, tiles.live[tile] * groups, first, count
    work = jnp.stack(fields, axis=1)
    q_layout = plgpu.Layout.WGMMA_8BIT if pool.dtype == FP8 else mosaic.WGMMA

    def kernel(
        q_ref: Ref, pool_ref: Ref, table_ref: Ref, work_ref: Ref, out_ref: Ref,
        q_smem: Ref, k_smem: Ref, scores_smem: Ref, q_ready: Ref, k_ready: Ref,
    ) -> None:  # fmt: skip
        tile, request, row, live, first, count = (work_ref[lax.axis_index("share"), i] for i in range(len(fields)))

        def page_at(i: jax.Array | int) -> jax.Array:
            return table_ref[request, first + jnp.minimum(i, count - 1)]

        def fetch(i: jax.Array | int, page: jax.Array, slot: jax.Array | int) -> None:
            @pl.when(i < count)
            def _() -> None:
                source = pool_ref.at[jnp.clip(page, 0, len(pool) - 1)]
                mosaic.fetch(source, k_smem.at[slot], k_ready.at[slot], once=decode)

        def score(kept: int) -> None:
            """For the tile's first `kept` rows."""
            slices, pages, queries = pl.cdiv(kept, WGMMA_ROWS), [page_at(i) for i in range(stages)], []
            for s in range(slices):
                plgpu.copy_gmem_to_smem(q_ref.at[pl.ds(row + s * WGMMA_ROWS, WGMMA_ROWS)], q_smem, q_ready)
                if s == 0:
                    for i, page in enumerate(pages):
                        fetch(i, page, i)
                plgpu.barrier_wait(q_ready)
                queries.append(mosaic.convert(mosaic.load(q_smem, q_layout), pool.dtype))
                plgpu.commit_smem()

            def step(i: jax.Array, pages: list[jax.Array]) -> list[jax.Array]:
                slot, upcoming = mosaic.rem(i, stages), page_at(i + stages)
                plgpu.barrier_wait(k_ready.at[slot])

                def store(s: int, products: jax.Array) -> None:
                    scores = ordered(jnp.where(in_pool(pages[0], len(pool)), products.max(axis=1), -jnp.inf))
                    rows = pl.ds(s * WGMMA_ROWS, WGMMA_ROWS)
                    if by_row is None:
                        mosaic.store(out_ref.at[tile, first + i, rows], scores)
                    elif kept >= WGMMA_ROWS:
                        mosaic.store(out_ref.at[tile, rows, first + i], scores)
                    else:  # registers cannot be sliced this finely
                        scores_smem[i & 1] = scores
                        intrinsics.sync_warps()
                        few = mosaic.load(scores_smem.at[i & 1, :kept], mosaic.vector_layout(kept))
                        mosaic.store(out_ref.at[tile, :kept, first + i], few)

                last = _multiply_in_turn(queries, k_smem.at[slot].transpose((1, 0)), store)
                intrinsics.sync_warps()  # all are done with the slot
                fetch(i + stages, upcoming, slot)
                store(slices - 1, last)
                return [*pages[1:], upcoming]

            lax.fori_loop(0, count, step, pages)

        is_short = live <= (SHORT_TILE if slices > 1 else 0)
        pl.when((count > 0) & ~is_short)(lambda: score(by_row or tile_rows))
        if slices > 1:
            pl.when((count > 0) & is_short)(lambda: score(SHORT_TILE))

    return mosaic.launch(
        kernel,
        name="msa_block_scores",
        grid={"share": len(work)},
        out_type=jax.ShapeDtypeStruct((len(lengths), *((by_row, width) if by_row else (width, tile_rows))), jnp.int32),
        scratch={
            "q_smem": plgpu.SMEM((WGMMA_ROWS, DIM), index_q.dtype),
            "k_smem": mosaic.operand((stages, PAGE, DIM), pool.dtype),
            "scores_smem": plgpu.SMEM((2, WGMMA_ROWS), jnp.int32),
            "q_ready": plgpu.Barrier(),
            "k_ready": plgpu.Barrier(num_barriers=stages),
        },
        interpret=interpret,
    )(index_q.reshape(-1, DIM), pool, page_table, work)


def _occupancy(slices: int, *, fp8: bool) -> tuple[int, int]:
    """How many CUDA blocks fit a multiprocessor, and how many pages each has in flight."""
    if slices == 1:
        return (4, 2) if fp8 else (3, 2)
    return (2, 4) if fp8 else (2, 2)


def _multiply_in_turn(queries: list[jax.Array], keys: Ref, use: Callable[[int, jax.Array], None]) -> jax.Array:
    """Start each product before handing the one before it to `use`. Returns the last."""

    def start(s: int, before: Ref | None) -> jax.Array:
        def with_accumulator(acc: Ref) -> jax.Array:
            plgpu.wgmma(acc, queries[s], keys)
            if before is not None:
                use(s - 1, plgpu.wgmma_accumulator_load(before, wait_n=1))
            return start(s + 1, acc) if s + 1 < len(queries) else acc[...]

        return pl.run_scoped(with_accumulator, plgpu.ACC((WGMMA_ROWS, PAGE), jnp.float32))

    return start(0, None)


def _share_out(
    lengths: jax.Array, page_costs: jax.Array, width: int, wave: int, waves: int
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Cut the tiles' pages into up to `waves` waves of even shares. Returns each one's tile, first block and length."""
    wanted, costs = wave * jnp.clip(lengths.sum() // (wave * SHORTEST_SHARE), 1, waves), lengths * page_costs
    cuts = jnp.minimum(jnp.maximum(costs * wanted // jnp.maximum(costs.sum(), 1), 1), lengths)
    tile, nth, used = assign(cuts, min(wave * waves + len(lengths), width * len(lengths)))
    length = pl.cdiv(lengths, jnp.maximum(cuts, 1))[tile]
    return tile, nth * length, jnp.where(used, jnp.clip(lengths[tile] - nth * length, 0, length), 0)
