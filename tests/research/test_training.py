import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from flax import nnx
from transformers.models.minimax_m3_vl.modeling_minimax_m3_vl import apply_rotary_pos_emb

from msa_jax import load_model, research
from msa_jax.functional import agreement
from msa_jax.weights.parameters import fill, parameters
from msa_jax.weights.placing import as_stored
from pallas_kernels.products.packed import Packed
from tests.helpers.checkpoints import load_torch, random_tokens, write_m3
from tests.helpers.overrides import override
from tests.helpers.quantized import quantize

BLOCK, TOP_K, LENGTHS = 8, 3, (53, 0, 30)
TOKENS = np.array([random_tokens(length, seed=length) + [-1] * (53 - length) for length in LENGTHS])
QUERIES = np.array([[52, 9, 40, 53, 31], [0, 1, 2, 3, 4], [29, 30, -1, 0, 10**6]])


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_m3(tmp_path_factory.mktemp("m3"), sparse=(0, 1), moe=(0, 0), block_size=BLOCK, top_k=TOP_K)


def in_torch(folder, warmup, queries):
    """The paper's formulas, a query at a time and in float64, on Transformers' own activations."""
    model, seen = load_torch(folder).double(), {}
    decoder = model.get_decoder()
    attention = decoder.layers[1].self_attn
    indexer = attention.indexer
    if warmup:
        indexer.topk_blocks = 100
    decoder.layers[1].input_layernorm.register_forward_hook(lambda _, __, out: seen.update(x=out.detach()))
    decoder.rotary_emb.register_forward_hook(lambda _, __, out: seen.update(rope=out))

    def heads(projection, norm):
        x = norm(projection(seen["x"]).unflatten(-1, (-1, 32))).transpose(1, 2)
        return apply_rotary_pos_emb(x, x, *seen["rope"])[0][0]

    surprises, divergences, recalls = [], [], []
    for row, length in enumerate(LENGTHS):
        if not length:
            continue
        ids = torch.tensor(TOKENS[row, :length])
        logits = model(input_ids=ids[None], use_cache=False).logits[0]
        surprises.append(torch.nn.functional.cross_entropy(logits[:-1], ids[1:], reduction="none"))
        q, k = heads(attention.q_proj, attention.q_norm).detach(), heads(attention.k_proj, attention.k_norm).detach()
        index_q, (index_k,) = heads(indexer.q_proj, indexer.q_norm), heads(indexer.k_proj, indexer.k_norm)
        for t in range(length) if queries is None else [t for t in queries[row] if 0 <= t < length]:
            for g in range(2):
                teacher, student = q[2 * g : 2 * g + 2, t] @ k[g, : t + 1].T, index_k[: t + 1] @ index_q[g, t]
                *earlier, _ = student.split(BLOCK)
                ranked = sorted(range(len(earlier)), key=lambda b: -earlier[b].max().item())
                chosen = {len(earlier), *(ranked if warmup else ranked[: TOP_K - 1])}
                support = [j for j in range(t + 1) if j // BLOCK in chosen]
                p = (teacher[:, support] / 32**0.5).softmax(-1).mean(0)
                divergences.append((p * (p.log() - (student[support] / 32**0.5).log_softmax(-1))).sum())
                mass = np.array([part.sum() for part in (teacher / 32**0.5).softmax(-1).mean(0).split(BLOCK)])
                best = np.argsort(-mass)[:TOP_K]
                found = list(chosen & set(best))
                recalls.append((len(found) / len(best), mass[found].sum() / mass[best].sum()))
    return model, torch.cat(surprises).mean(), torch.stack(divergences).mean(), np.mean(recalls, axis=0)


def gradients(model, **options):
    """The two losses, and the gradient of each by the parameter's name."""

    def both(model):
        result = research.losses(model, jnp.asarray(TOKENS), jnp.array(LENGTHS), **options)
        return (jnp.stack([result.language, *result.indexer]),) * 2

    jacobian, values = jax.jit(jax.jacrev(both, has_aux=True))(model)
    named = {".".join(map(str, path)): np.asarray(x[...]) for path, x in nnx.to_flat_state(nnx.state(jacobian))}
    return values, *({name: x[which] for name, x in named.items()} for which in range(2))


@pytest.mark.parametrize(("warmup", "queries"), [(False, None), (True, QUERIES)])
def test_losses_and_gradients_equal_pytorchs(folder, warmup, queries):
    values, of_language, of_indexer = gradients(load_model(folder), warmup=warmup, queries=queries)
    theirs, language, divergence, _ = in_torch(folder, warmup, queries)
    np.testing.assert_allclose(values, [language.item(), divergence.item()], rtol=1e-5)

    (language + divergence).backward()
    decoder = theirs.get_decoder()
    attention = decoder.layers[1].self_attn
    for ours, parts in [
        (of_indexer["layers.1.attention.index_qk.weight"], [attention.indexer.q_proj, attention.indexer.k_proj]),
        (of_indexer["layers.1.attention.index_q_norm.weight"], [attention.indexer.q_norm]),
        (of_indexer["layers.1.attention.index_k_norm.weight"], [attention.indexer.k_norm]),
        (of_language["layers.1.attention.qkv.weight"], [attention.q_proj, attention.k_proj, attention.v_proj]),
        (of_language["embed.weight"], [decoder.embed_tokens]),
    ]:
        expected = torch.cat([part.weight.grad for part in parts]).numpy()
        np.testing.assert_allclose(ours, expected, rtol=0, atol=1e-4 * np.abs(expected).max())

    index_branch = {name for name in of_indexer if ".index_" in name}
    assert {name for name, x in of_indexer.items() if x.any()} == index_branch
    assert {name for name, x in of_language.items() if not x.any()} == index_branch


def test_a_mask_picks_the_tokens_to_predict(folder):
    mask = np.random.default_rng(0).random(TOKENS.shape) < 0.4
    result = jax.jit(research.losses)(load_model(folder), TOKENS, np.array(LENGTHS), mask=mask)
    labels = torch.tensor(np.where(mask & (TOKENS >= 0), TOKENS, -100))
    theirs = load_torch(folder)(input_ids=torch.tensor(TOKENS.clip(0)), labels=labels, use_cache=False)
    np.testing.assert_allclose(result.language, theirs.loss.item(), rtol=1e-5)


def test_recalls_equal_the_definition(folder):
    *_, expected = in_torch(folder, False, None)
    assert expected.max() < 0.95
    result = jax.jit(research.recall)(load_model(folder), TOKENS, np.array(LENGTHS))
    np.testing.assert_allclose(np.ravel(result), expected, rtol=1e-5)


@pytest.mark.slow
def test_an_fp8_indexer_learns_as_an_unrounded_one_does(folder):
    def gradient(model):
        return research.losses(model, TOKENS, np.array(LENGTHS), warmup=True).indexer.sum()

    fp8, exact = (
        jax.jit(jax.grad(gradient))(load_model(folder, index_dtype=dtype)).layers[1].attention.index_qk.weight[...]
        for dtype in ("float8_e4m3fn", "float32")
    )
    assert exact.any()
    np.testing.assert_array_equal(fp8, exact)


def test_chunks_add_up_to_the_whole():
    """At this size 301 queries take three chunks, the last of them padded, and 43 take one."""
    rng = np.random.default_rng(0)
    k, index_k, q, index_q = (
        rng.standard_normal(shape, np.float32)
        for shape in [(1, 8192, 1, 4), (1, 8192, 4), (1, 301, 4, 4), (1, 301, 1, 4)]
    )
    queries, keys = agreement.Queries(rng.integers(0, 8192, (1, 301)), q, index_q, None), agreement.Keys(k, index_k)
    parts = [jax.tree.map(lambda x, i=i: x[:, i : i + 43], queries) for i in range(0, 301, 43)]
    expected = np.mean([agreement.divergence(part, keys, 128) for part in parts])
    np.testing.assert_allclose(agreement.divergence(queries, keys, 128), expected, rtol=1e-5)


@pytest.mark.parametrize("warmup", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_the_backward_pass_needs_memory_linear_in_the_sequence(tmp_path, warmup):
    model = load_model(write_m3(tmp_path, sparse=(1,), moe=(0,)))

    def total(model, tokens, lengths):
        result = research.losses(model, tokens, lengths, warmup=warmup)
        return result.language + result.indexer.sum()

    def scratch(length):
        lowered = jax.jit(jax.grad(total)).lower(model, np.zeros((1, length), np.int32), np.array([length]))
        return lowered.compile().memory_analysis().temp_size_in_bytes

    assert scratch(2**18) < 4.4 * scratch(2**16)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"queries": [1, 2]}, r"queries is int32\[2\]; it must be integers of shape \[1, at least 1\]"),
        ({"queries": [[0.5]]}, "queries is float32"),
        ({"tokens": [[1, 256]]}, "id 256"),
        ({"mask": [[0.5, 1]]}, r"mask is float32\[1, 2\]; it must be booleans or integers of shape \[1, 2\]"),
        ({"lengths": [3]}, r"lengths=\[3\]"),
        ({"model": "tiny-m3"}, "model is a str"),
        ({"warmup": "no"}, "warmup is 'no'"),
    ],
)
def test_bad_input_is_named(folder, changes, message):
    with pytest.raises(ValueError, match=message):
        research.losses(**{"model": load_model(folder), "tokens": [[1, 2]], "lengths": [2]} | changes)


def measures(model):
    attention = model.layers[1].attention
    x = jax.random.normal(jax.random.key(0), (1, 9, model.config.hidden_size), model.dtype)
    losses, recall = (
        research.losses(model, TOKENS, np.array(LENGTHS)),
        research.recall(model, TOKENS, np.array(LENGTHS)),
    )
    return losses.language, losses.indexer, recall, research.attention_heads(attention, x)


def test_a_packed_model_is_measured_as_an_unpacked_one(tmp_path):
    # Only a weight whose sides are multiples of 64 is packed.
    folder = write_m3(tmp_path / "m3", sparse=(0, 1), moe=(0, 0), block_size=BLOCK, top_k=TOP_K, index_dim=64)
    model = load_model(quantize(folder, tmp_path, "mxfp8")[0], "bfloat16")
    assert isinstance(model.layers[1].attention.index_qk.weight.get_value(), Packed)
    unpacked = nnx.clone(model)
    fill(unpacked, {name: jax.device_put(as_stored(x)) for name, x in parameters(model).items()})
    jax.tree.map(np.testing.assert_array_equal, jax.jit(measures)(model), jax.jit(measures)(unpacked))


def test_the_index_heads_are_those_of_an_overridden_projection(folder):
    attention, x = load_model(folder).layers[1].attention, np.random.default_rng(0).normal(size=(1, 9, 64))
    before = research.attention_heads(attention, jnp.asarray(x))
    override(attention.index_qk, jnp.negative)
    after = research.attention_heads(attention, jnp.asarray(x))
    np.testing.assert_allclose(after.index_q, -before.index_q, atol=1e-5)
    np.testing.assert_allclose(after.index_k, -before.index_k, atol=1e-5)
