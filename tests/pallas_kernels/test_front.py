import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pallas_kernels as pk
from tests.helpers.paged import BF16, FP8, filled, relative_error, rounded

PAGES = 6


def patterned(groups=2, kv_dtype=BF16, index_dtype=FP8, **options):
    cache = pk.init_cache(PAGES, groups, kv_dtype=kv_dtype, index_dtype=index_dtype, **options)
    return filled(cache, lambda shape: np.resize(np.arange(1.0, 14), shape))


def contents(cache):
    return [np.array(x, np.float64) for x in pk.read_pages(cache, np.arange(PAGES))]


def negative_rows(rows, groups=2):
    rng = np.random.default_rng(0)
    return [jnp.asarray(rng.integers(-8, 0, (rows, *shape)), BF16) for shape in [(groups, 128), (groups, 128), (128,)]]


def assert_written(cache, rows, slots):
    """`slots` maps a row to its page and offset. Everything else still holds the pattern."""
    for got, want, x in zip(contents(cache), contents(patterned()), rows, strict=True):
        for row, slot in slots.items():
            want[slot] = np.float32(x[row])
        np.testing.assert_array_equal(got, want)


@pytest.mark.parametrize("leftover", [-1, 0, PAGES - 1])
def test_padding_is_not_written(backend, leftover):
    table = np.full((8, 2), leftover)
    table[:3] = [[1, 2], [3, leftover], [4, leftover]]
    kv_lens, rows = np.array([129, 128, 1, 7, 7, 7, 7, 7]), negative_rows(8)
    for live, slots in [(3, {0: (2, 0), 1: (3, 127), 2: (4, 0)}), (0, {})]:
        spans = pk.Spans(table, (np.arange(8) < live).astype(int), kv_lens, 1)
        assert_written(pk.append(patterned(), *rows, spans, backend=backend), rows, slots)


def test_a_page_outside_the_pool_is_not_written(backend):
    table = np.array([-1, -1, PAGES, PAGES, PAGES + 1, PAGES + 1, 2, 3])[:, None].repeat(2, axis=1)
    spans, rows = pk.Spans(table, np.ones(8, int), np.array([1, 70] * 4), 1), negative_rows(8)
    assert_written(pk.append(patterned(), *rows, spans, backend=backend), rows, {6: (2, 0), 7: (3, 69)})


@pytest.mark.parametrize(
    ("q_len", "kv_len", "message"),
    [(7, 20, "sum to 9"), (3, 2, "above kv_lens"), (8, 20, "max_q_len"), (2, 257, "page_table"), (-1, 5, "from 0")],
)
def test_lengths_that_contradict_the_shapes(backend, q_len, kv_len, message):
    spans = pk.Spans(np.array([[1, 2], [3, 4]]), np.array([2, q_len]), np.array([129, kv_len]), 7)
    rows = negative_rows(8)
    with pytest.raises(ValueError, match=f"append: .*{message}"):
        pk.append(patterned(), *rows, spans, backend=backend)
    traced = jax.jit(pk.append, static_argnames="backend")(patterned(), *rows, spans, backend=backend)
    assert_written(traced, rows, {0: (1, 127), 1: (2, 0)})


def test_e4m3_saturates_and_rounds_once(backend):
    values = np.resize([448, 464, 465, 1000, -1000, 1.05, 1.0635, np.inf], 128)
    want = np.resize([448, 448, 448, 448, -448, 1, 1, 448], 128)
    x = jnp.asarray(np.broadcast_to(values, (1, 3, 128)), BF16)
    spans, cache = pk.Spans(np.array([[2]]), np.array([1]), np.array([1]), 1), patterned(1, FP8)
    for stored in contents(pk.append(cache, x[:, :1], x[:, :1], x[:, 0], spans, backend=backend)):
        np.testing.assert_array_equal(stored[2, 0].ravel(), want)

    # Ones keep their value through the norm, so the gain arrives in float32 and must pass through bfloat16.
    gain = jnp.asarray(np.minimum(values, 1e4), jnp.float32)
    rope, gains, ones = pk.rope_table(np.zeros(1), 64, 1e4), pk.Gains(gain, gain, gain, gain), jnp.ones_like(x)
    _, index_q, cache = pk.rotate_and_append(cache, ones, ones[:, :2], spans, rope=rope, gains=gains, backend=backend)
    k, _, index_k = contents(cache)
    for got in (index_q, k[2, 0], index_k[2, 0]):
        np.testing.assert_array_equal(np.float32(got).ravel(), want)


def norm_and_rotate(x, gain, positions, rotary_dim):
    x = np.asarray(x, np.float64)
    if gain is not None:
        x = x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-6) * gain
    out, half = x.copy(), rotary_dim // 2
    for i in range(half):
        angle = np.asarray(positions)[:, None] * 5e6 ** (-i / half)
        out[..., i] = x[..., i] * np.cos(angle) - x[..., i + half] * np.sin(angle)
        out[..., i + half] = x[..., i + half] * np.cos(angle) + x[..., i] * np.sin(angle)
    return out


@pytest.mark.parametrize(
    ("heads", "groups", "rotary_dim", "kv_dtype", "sparse"),
    [(64, 4, 64, BF16, True), (32, 2, 64, FP8, True), (16, 1, 64, BF16, True), (9, 3, 128, BF16, False)],
)
def test_the_fused_front_matches_a_plain_loop(backend, heads, groups, rotary_dim, kv_dtype, sparse):
    rng = np.random.default_rng(1)
    qkv, index_qk = (rng.normal(size=(6, n, 128)) * 3 for n in (heads + 2 * groups, groups + 1))
    qkv[4:] = index_qk[4:] = np.nan
    qkv, index_qk = jnp.asarray(qkv, BF16), jnp.asarray(index_qk, BF16)
    gains = pk.Gains(*rng.uniform(0.5, 2, (4, 128)).astype(np.float32)) if sparse else pk.Gains()
    spans = pk.Spans(np.array([[4, 1], [0, 0], [3, -1]]), np.array([3, 0, 1]), np.array([130, 9, 5]), 3)
    positions, slots = [127, 128, 129, 4], ([4, 1, 1, 3], [127, 0, 1, 4])
    cache = patterned(groups, kv_dtype, BF16, index_dim=128 * sparse, k_scale=0.5, v_scale=4.0)
    rope = pk.rope_table(spans.rows(6)[1], rotary_dim, 5e6)
    q, index_q, cache = pk.rotate_and_append(
        cache, qkv, index_qk if sparse else None, spans, rope=rope, gains=gains, backend=backend
    )
    k, v, index_k = (x[slots] for x in contents(cache))

    def expected(x, gain):
        return rounded(norm_and_rotate(x[:4], gain, positions, rotary_dim), BF16)

    assert relative_error(q[:4], expected(qkv[:, :heads], gains.q)) < 1e-3
    assert relative_error(k, rounded(expected(qkv[:, heads:-groups], gains.k) * 2, kv_dtype)) < 4e-3
    np.testing.assert_array_equal(v, rounded(np.float32(qkv[:4, -groups:]) / 4, kv_dtype))
    assert not np.float32(q[4:]).any()
    if sparse:
        assert relative_error(index_q[:4], expected(index_qk[:, :-1], gains.index_q)) < 1e-3
        assert relative_error(index_k, expected(index_qk[:, -1:], gains.index_k)[:, 0]) < 1e-3
        assert not np.float32(index_q[4:]).any()


def test_pages_are_copied_whole_and_bad_ids_are_skipped():
    before = contents(cache := patterned())
    after = contents(pk.copy_pages(cache, np.array([1, -1, 2, PAGES]), np.array([3, 4, -1, 0])))
    for got, want in zip(after, before, strict=True):
        want[3] = want[1]
        np.testing.assert_array_equal(got, want)
    assert not any(np.float32(x).any() for x in pk.read_pages(cache, np.array([-1, PAGES])))


def test_the_fused_front_in_float32(backend):
    rng = np.random.default_rng(2)
    qkv, gain = rng.normal(size=(1, 34, 128)).astype(np.float32), rng.uniform(0.5, 2, 128).astype(np.float32)
    spans, cache = pk.Spans(np.array([[2]]), np.array([1]), np.array([8]), 1), patterned(1, jnp.float32, index_dim=0)
    rope, gains = pk.rope_table(np.array([7]), 64, 5e6), pk.Gains(gain, gain)
    q, _, cache = pk.rotate_and_append(cache, qkv, None, spans, rope=rope, gains=gains, backend=backend)
    got = np.concatenate([q[0], contents(cache)[0][2, 7]])
    np.testing.assert_allclose(got, norm_and_rotate(qkv[:, :33], gain, [7], 64)[0], atol=1e-5)
