import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from flax import nnx

import pallas_kernels as pk
from msa_jax import ModelConfig, SparseAttention, Transformer
from msa_jax.weights import load_model
from tests.helpers.checkpoints import LAYOUTS, load_torch, random_tokens, torch_logits, write_llama, write_m3

logits_of = jax.jit(lambda model, tokens, lengths: model(tokens, lengths))


def alone(model, tokens):
    return logits_of(model, np.array([tokens]), np.array([len(tokens)]))[0]


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    return write_m3(tmp_path_factory.mktemp("small"), sparse=(1,), moe=(1,), block_size=8, top_k=3)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_long_prompt_in_a_mixed_batch_gives_transformers_logits(tmp_path, layout):
    folder = write_m3(tmp_path, layout, shard_size="200KB")
    prompts = [random_tokens(40, seed=1), [], random_tokens(3000)]
    padded = np.array([prompt + [-1] * (3000 - len(prompt)) for prompt in prompts])
    logits = np.asarray(logits_of(load_model(folder), padded, np.array([40, 0, 3000])))
    for row, prompt in zip(logits, prompts, strict=True):
        assert not row[len(prompt) :].any()
        if prompt:
            expected = torch_logits(folder, prompt)
            np.testing.assert_allclose(row[: len(prompt)], expected, rtol=0, atol=1e-3)
            np.testing.assert_array_equal(row[: len(prompt)].argmax(-1), expected.argmax(-1))


@pytest.mark.parametrize(("groups", "head_dim"), [(3, 64), (6, 24)])
def test_nothing_needs_to_be_a_power_of_two(tmp_path, groups, head_dim):
    """Also a sparse layer with a dense MLP, a dense layer with experts, and two local blocks."""
    heads = {"num_attention_heads": 3 * groups, "num_key_value_heads": groups, "head_dim": head_dim, "index_dim": 40}
    experts = {"num_local_experts": 5, "num_experts_per_tok": 3}
    folder = write_m3(tmp_path, sparse=(1, 0), moe=(0, 1), block_size=12, top_k=5, local_blocks=2, **heads, **experts)
    tokens = random_tokens(17 * 12 - 5)
    np.testing.assert_allclose(alone(load_model(folder), tokens), torch_logits(folder, tokens), rtol=0, atol=1e-4)


@pytest.mark.parametrize("tied", [False, True])
def test_llama_gives_transformers_logits(tmp_path, tied):
    folder, tokens = write_llama(tmp_path, tie_word_embeddings=tied), random_tokens(150)
    model = load_model(folder)
    assert (model.head is None) == tied
    np.testing.assert_allclose(alone(model, tokens), torch_logits(folder, tokens), rtol=0, atol=1e-4)


def test_chunks_over_a_cache_give_transformers_logits(small):
    model, tokens = load_model(small), random_tokens(70)
    caches, table, logits = model.init_cache(9), np.arange(9)[None, ::-1], []
    step = jax.jit(lambda model, *args: model.forward(*args))
    for start, end in [(0, 33), (33, 69), (69, 70)]:
        chunk = np.array(tokens[start:end] + [999] * (40 - end + start))
        hidden, caches = step(model, chunk, caches, pk.Spans(table, np.array([end - start]), np.array([end]), 40))
        assert not hidden[end - start :].any()
        logits.append(model.logits(hidden)[: end - start])
    np.testing.assert_allclose(np.concatenate(logits), torch_logits(small, tokens), rtol=0, atol=1e-4)


def test_gradients_equal_pytorchs_despite_padding(small):
    tokens = random_tokens(50)
    theirs = load_torch(small)
    theirs(input_ids=torch.tensor([tokens]), use_cache=False).logits.square().sum().backward()
    loss = lambda model: jnp.square(model(jnp.array([tokens + [-1] * 6]), jnp.array([50]))).sum()  # noqa: E731
    grads = jax.jit(nnx.grad(loss))(load_model(small))

    decoder, layer = theirs.get_decoder(), grads["layers"][0]
    for ours, expected in [
        (grads["embed"]["weight"], decoder.embed_tokens.weight),
        (layer["attention"]["k_norm"]["weight"], decoder.layers[0].self_attn.k_norm.weight),
        (layer["mlp"]["router"]["weight"], decoder.layers[0].mlp.gate.weight),
        (layer["mlp"]["gate_up"], decoder.layers[0].mlp.experts.gate_up_proj),
    ]:
        np.testing.assert_allclose(ours[...], expected.grad, rtol=0, atol=1e-4 * expected.grad.abs().max().item())
    assert not layer["attention"]["index_qk"]["weight"][...].any()


def test_cache_dtypes_follow_the_model_unless_given(small):
    model = load_model(small, dtype="bfloat16", index_dtype="float8_e4m3fn")

    def dtypes(**given):
        pages = jax.eval_shape(lambda: pk.read_pages(model.init_cache(2, **given)[0], jnp.arange(1)))
        return [x.dtype.name for x in pages]

    assert dtypes() == ["bfloat16", "bfloat16", "float8_e4m3fn"]
    assert dtypes(kv_dtype="float32", index_dtype=jnp.bfloat16) == ["float32", "float32", "bfloat16"]


@pytest.mark.parametrize(
    ("changes", "left"),
    [
        ({}, "choose_experts"),
        ({"shared_width": 96}, "choose_experts"),
        ({"hidden_size": 192, "moe_layers": (False,)}, "add_and_norm"),
    ],
    ids=["4 experts", "an odd shared expert", "an odd hidden size"],
)
def test_a_step_that_no_kernel_takes_does_not_keep_a_model_off_mosaic(changes, left):
    sizes = dict(sparse_layers=(True,), moe_layers=(True,), hidden_size=128, num_heads=16, num_kv_heads=1)
    sizes |= dict(num_experts=4, expert_width=128, shared_width=128)
    model = nnx.eval_shape(lambda: Transformer(ModelConfig(**sizes | changes), dtype="bfloat16", rngs=nnx.Rngs(0)))
    with pk.explain() as choices:
        jax.eval_shape(lambda model: model(np.zeros((1, 1), int), [1], backend="mosaic"), model)
    ran = {(choice.op, choice.backend) for choice in choices}
    assert ran >= {(left, "reference"), ("sparse_attention", "mosaic")}
    assert (("expert_mlp", "mosaic") in ran) == model.config.moe_layers[0]


@pytest.mark.parametrize(
    ("size", "setting"), [("page_size", "block_size"), *((x, x) for x in ("num_kv_heads", "head_dim", "index_dim"))]
)
def test_a_cache_of_other_sizes_is_refused_with_both(small, size, setting):
    model, spans = load_model(small), pk.Spans(np.array([[0]]), np.array([2]), np.array([2]), 2)
    own = model.init_cache(1)
    sizes = {name: getattr(own[0], name) for name in ("page_size", "num_kv_heads", "head_dim", "index_dim")}
    other = pk.init_cache(1, **sizes | {size: 2 * sizes[size]})
    with pytest.raises(ValueError, match=f"{size} is {2 * sizes[size]}, but the model's {setting} is {sizes[size]}"):
        jax.eval_shape(model.forward, np.array([1, 2]), (other, *own[1:]), spans)


def test_forward_names_a_wrong_number_of_caches_and_a_live_id_past_the_vocabulary(small):
    model, spans = load_model(small), pk.Spans(np.array([[0]]), np.array([2]), np.array([2]), 3)
    with pytest.raises(ValueError, match="caches holds 0 caches"):
        model.forward(np.array([1, 2, 0]), (), spans)
    with pytest.raises(ValueError, match="the id 256"):
        model.forward(np.array([1, 256, -1]), model.init_cache(1), spans)


@pytest.mark.parametrize("module", [Transformer, SparseAttention])
def test_a_wrong_config_or_rngs_is_named(module):
    with pytest.raises(ValueError, match=r"config is 'tiny-m3'; it must be a ModelConfig; .* use load_model"):
        module("tiny-m3", rngs=nnx.Rngs(0))
    with pytest.raises(ValueError, match=r"rngs is 0; it must be an nnx\.Rngs"):
        module(ModelConfig(), rngs=0)


@pytest.mark.parametrize(
    ("tokens", "lengths", "message"),
    [
        ([[1, 256]], [2], "id 256; ids must lie between 0 and 255"),
        ([[1, -1]], [2], "id -1"),
        ([[1, 2]], [3], r"lengths=\[3\] must lie between 0 and the padded length 2"),
        ([[1, 2]], [1, 1], r"lengths is int32\[2\]"),
        ([1, 2], [2], r"tokens is int32\[2\]"),
        ([[1.0, 2.0]], [2], "tokens is float32"),
    ],
)
def test_bad_input_is_named(small, tokens, lengths, message):
    with pytest.raises(ValueError, match=message):
        load_model(small)(tokens, lengths)
