"""Which rows of a packed batch are live, and where their pages are."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from pallas_kernels.checks import check_array, check_at_least, check_type, checked_ids


class Tiles(NamedTuple):
    """Runs of consecutive live rows that each lie within one request. `live` counts them: 0 in an unused tile."""

    request: jax.Array
    row: jax.Array
    live: jax.Array
    position: jax.Array
    """Of the tile's first row."""


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Spans:
    """The live lengths of a packed batch.

    Request `b` owns the next `q_lens[b]` rows, which are the last of its `kv_lens[b]` tokens. Rows from `sum(q_lens)`
    on are padding. Block `j` of request `b` is stored in page `page_table[b, j]`. `max_q_len` is a static bound on
    `q_lens`, and chooses between the decode and the prefill kernels.
    """

    page_table: jax.Array
    q_lens: jax.Array
    kv_lens: jax.Array
    max_q_len: int = dataclasses.field(metadata={"static": True})

    def rows(self, num_rows: int) -> tuple[jax.Array, jax.Array]:
        """The request and the position of each row. Padding rows get request 0 and position -1."""
        q_lens = jnp.clip(self.q_lens, 0, num_rows + 1)
        owns, offset = _assign(q_lens, num_rows)
        live = owns.any(axis=1)
        return _pick(owns, jnp.arange(len(q_lens))), jnp.where(live, _pick(owns, self.kv_lens - q_lens) + offset, -1)


def live_rows(spans: Spans, num_rows: int, page_size: int) -> tuple[jax.Array, jax.Array]:
    """`Spans.rows`, with the rows of a request whose lengths contradict the shapes turned into padding."""
    tiles = _cut(spans, num_rows, page_size, 1, num_rows)
    return tiles.request, jnp.where(tiles.live > 0, tiles.position, -1)


def live_tiles(spans: Spans, num_rows: int, page_size: int, size: int) -> Tiles:
    """Cut each request's rows into tiles of up to `size`. The number of tiles is a static bound."""
    requests = len(spans.q_lens)
    return _cut(spans, num_rows, page_size, size, min(num_rows, (num_rows + requests * (size - 1)) // size))


def places_in_tiles(tiles: Tiles, num_rows: int) -> tuple[jax.Array, jax.Array]:
    """Each row's tile, or -1 if it has none, and its place there.

    They follow from the lengths alone, so a model works them out once, and a layer's results need only be gathered.
    """
    offset = jnp.arange(num_rows)[:, None] - tiles.row
    owns = (offset >= 0) & (offset < tiles.live)
    return _pick(owns, jnp.arange(len(tiles.row)) + 1) - 1, _pick(owns, offset)


def rows_from_tiles(tiled: jax.Array, tiles: Tiles, num_rows: int, fill: ArrayLike) -> jax.Array:
    """Pack `[tiles, size, ...]` back into `[num_rows, ...]`, with `fill` in the rows of no tile."""
    offset = jnp.arange(tiled.shape[1])
    target = jnp.where(offset < tiles.live[:, None], tiles.row[:, None] + offset, num_rows)
    return jnp.full((num_rows, *tiled.shape[2:]), fill, tiled.dtype).at[target].set(tiled, mode="drop")


def tiles_from_rows(x: jax.Array, tiles: Tiles, size: int) -> jax.Array:
    """Spread `[num_rows, ...]` over `[tiles, size, ...]`, with zeros where a tile has no live row."""
    offset = jnp.arange(size)
    source = jnp.where(offset < tiles.live[:, None], tiles.row[:, None] + offset, len(x))
    return x.at[source].get(mode="fill", fill_value=0)


def _cut(spans: Spans, num_rows: int, page_size: int, size: int, num_tiles: int) -> Tiles:
    q_lens = jnp.clip(spans.q_lens, 0, num_rows + 1)
    starts = starts_of(q_lens)
    fits = (starts + q_lens <= num_rows) & (q_lens <= spans.max_q_len) & (q_lens <= spans.kv_lens)
    fits &= spans.kv_lens <= spans.page_table.shape[1] * page_size
    owns, nth = _assign((q_lens + size - 1) // size, num_tiles)
    owns &= fits
    count = jnp.clip(_pick(owns, q_lens) - nth * size, 0, size)
    offset = jnp.where(count > 0, nth * size, 0)
    request = _pick(owns, jnp.arange(len(q_lens)))
    return Tiles(request, _pick(owns, starts) + offset, count, _pick(owns, spans.kv_lens - q_lens) + offset)


# The helpers below compare and sum where cumsum and searchsorted would do. XLA fuses those into few launches, and a
# launch costs more than all of this arithmetic.
def starts_of(counts: jax.Array) -> jax.Array:
    """The sum of the counts before each."""
    index = jnp.arange(len(counts))
    return _pick(index < index[:, None], counts)


def assign(counts: jax.Array, num_slots: int) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Give owner `i` the next `counts[i]` slots. Returns each slot's owner, its rank there, and whether it is used."""
    owns, nth = _assign(counts, num_slots)
    return _pick(owns, jnp.arange(len(counts))), nth, owns.any(axis=1)


def _assign(counts: jax.Array, num_slots: int) -> tuple[jax.Array, jax.Array]:
    nth = jnp.arange(num_slots)[:, None] - starts_of(counts)
    owns = (nth >= 0) & (nth < counts)
    return owns, _pick(owns, nth)


def _pick(mask: jax.Array, values: jax.Array) -> jax.Array:
    return jnp.where(mask, values, 0).sum(axis=1, dtype=jnp.int32)


def checked_spans(op: str, spans: Spans, num_rows: int, page_size: int) -> Spans:
    """`spans` as int32 arrays, after checking its shapes, and its lengths too where they are concrete."""
    check_type(op, "spans", spans, Spans)
    table, q_lens, kv_lens = (
        x if isinstance(x, jax.Array) else np.asarray(x) for x in (spans.page_table, spans.q_lens, spans.kv_lens)
    )
    check_at_least(op, 1, max_q_len=spans.max_q_len)
    check_array(op, "page_table", table, ("requests", "blocks"), jnp.integer)
    check_array(op, "q_lens", q_lens, table.shape[:1], jnp.integer)
    check_array(op, "kv_lens", kv_lens, table.shape[:1], jnp.integer)
    if not isinstance(q_lens, jax.core.Tracer) and not isinstance(kv_lens, jax.core.Tracer):
        _check_lengths(op, np.asarray(q_lens), np.asarray(kv_lens), spans.max_q_len, table.shape[1] * page_size)
        if (total := np.asarray(q_lens).sum()) > num_rows:
            raise ValueError(f"{op}: q_lens sum to {total}, above the {num_rows} rows given")
    q_lens, kv_lens = (jnp.asarray(x, jnp.int32) for x in (q_lens, kv_lens))
    return Spans(checked_ids(op, "page_table", table), q_lens, kv_lens, min(int(spans.max_q_len), num_rows))


def _check_lengths(op: str, q_lens: np.ndarray, kv_lens: np.ndarray, max_q_len: int, capacity: int) -> None:
    for b in np.flatnonzero(q_lens):
        if not 0 <= q_lens[b] <= max_q_len:
            raise ValueError(f"{op}: q_lens[{b}] is {q_lens[b]}; it must be from 0 to max_q_len, {max_q_len}")
        if q_lens[b] > kv_lens[b]:
            raise ValueError(f"{op}: q_lens[{b}] is {q_lens[b]}, above kv_lens[{b}], {kv_lens[b]}, which includes it")
        if kv_lens[b] > capacity:
            raise ValueError(f"{op}: kv_lens[{b}] is {kv_lens[b]}, above the {capacity} tokens that page_table holds")
