import jax
import jax.numpy as jnp
import numpy as np
import pytest

from msa_jax import SamplingParams, research
from msa_jax.model.packing import checked_batch
from tests.helpers.engines import assert_greedy, assert_same_choices, prompt, small_llm, small_model

TOKENS, LENGTHS = np.array([prompt(70), prompt(70, seed=1)]), np.array([45, 70])
capture = jax.jit(lambda model: model.capture(TOKENS, LENGTHS))


def true_attention(seen):
    logits = jnp.einsum("hd,bkd->hbk", seen.q, seen.k) / seen.q.shape[-1] ** 0.5
    return jax.nn.softmax(logits, axis=(1, 2), where=seen.visible).sum(axis=(0, 2))


def test_the_indexer_written_as_a_rule_makes_the_indexers_choices():
    model = small_model().reconfigured(init_blocks=1, top_k=4, index_dtype="float8_e4m3fn")
    with_rule = model.reconfigured(selector=lambda seen: (seen.index_k @ seen.index_q).max(axis=1))
    assert_same_choices(capture(with_rule), capture(model))
    assert with_rule.reconfigured(top_k=5).layers[1].attention.selector is not None
    assert with_rule.reconfigured(selector="indexer").layers[1].attention.selector is None
    assert model.layers[1].attention.selector is None


def test_a_rule_sees_the_layers_own_queries_and_keys():
    model = small_model().reconfigured(selector=true_attention)
    blocks = np.asarray(capture(model)[1][1].blocks)[1]

    @jax.jit
    def heads(model):
        _, spans = checked_batch(TOKENS[1:], LENGTHS[1:], model.config)
        stream = model.trace(TOKENS[1], model.init_cache(spans.page_table.size), spans).residuals[1]
        return research.attention_heads(model.layers[1].attention, model.layers[1].attention_norm(stream)[None])

    q, k, *_ = (np.float64(x[0]) for x in heads(model))
    for t, g in np.ndindex(70, 2):
        weights = np.exp(q[t, 2 * g : 2 * g + 2] @ k[: t + 1, g].T / 4)
        mass = np.add.reduceat((weights / weights.sum(1, keepdims=True)).sum(0), range(0, t + 1, 8))
        expected = sorted([*np.argsort(-mass[:-1])[:2], t // 8])
        assert blocks[t, g].tolist() == expected + [-1] * (3 - len(expected))


def test_ties_go_to_the_lower_block_and_refused_blocks_are_not_read():
    def rule(seen):
        assert seen.layer == 1
        scores = jnp.array([jnp.nan, -jnp.inf, -0.0, 0.0, 0.0, -1, jnp.inf, jnp.inf, jnp.inf])
        return jnp.where(seen.position == 69, scores.at[5].set(jnp.inf), scores)

    blocks = np.asarray(capture(small_model().reconfigured(selector=rule))[1][1].blocks)[:, :, 0]
    expected = [[0, -1, -1], [2, -1, -1], [2, 3, 5], [6, 7, 8], [5, 6, 8]]
    assert blocks[1, [3, 20, 44, 68, 69]].tolist() == expected
    assert (blocks[0, 45:] == -1).all()


@pytest.mark.usefixtures("no_decode_programs")
def test_the_engine_follows_a_rule():
    model, tokens = small_model().reconfigured(selector=true_attention), prompt(60)
    (completion,) = small_llm(model, index_dtype="float32").generate([tokens], SamplingParams(max_tokens=8))
    assert_greedy(tokens, completion, 8, model)
    with pytest.raises(AssertionError):
        assert_greedy(tokens, completion, 8)


@pytest.mark.parametrize(
    ("rule", "message"),
    [("quest", "selector='quest' must be a function"), (lambda seen: seen.q, r"returned shape \[2, 16\].* 9 blocks")],
)
def test_a_bad_rule_is_named(rule, message):
    with pytest.raises(ValueError, match=message):
        capture(small_model().reconfigured(selector=rule))
