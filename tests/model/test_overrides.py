"""A subclass's `__call__` takes effect on any module, though the stock modules are fused with their neighbours."""

import functools
import operator

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import pallas_kernels as pk
from msa_jax import SamplingParams, SparseAttention
from msa_jax.model.linear import Linear
from msa_jax.model.norm import RMSNorm
from msa_jax.weights.parameters import variables
from tests.helpers.engines import CONFIG, assert_greedy, fewer_programs, prompt, small_llm, small_model
from tests.helpers.overrides import override

TOKENS, LENGTHS = np.array([prompt(60)]), np.array([60])
logits = jax.jit(lambda model: model(TOKENS, LENGTHS))

# Each module, and the weights whose negation negates its result.
NEGATED_BY = {
    "attention_norm": [],
    "attention": ["out.weight"],
    "attention.qkv": ["weight"],
    "attention.q_norm": [],
    "attention.k_norm": [],
    "attention.index_q_norm": [],
    "attention.index_k_norm": [],
    "attention.out": ["weight"],
    "mlp_norm": [],
    "mlp": ["down", "shared.down.weight"],
    "mlp.router": ["weight"],
    "mlp.shared": ["down.weight"],
    "mlp.shared.gate_up": ["weight"],
    "mlp.shared.down": ["weight"],
}


def in_mxfp8(values):
    codes = values.astype(jnp.float8_e4m3fn)
    return pk.Quantized(codes, jnp.full((*values.shape[:-1], values.shape[-1] // 32), 127, jnp.uint8))


def copy_of_model(quantized):
    model = nnx.clone(small_model())
    for weight in variables(model).values() if quantized else ():
        if weight.get_metadata().get("quantizable") and weight.shape[-1] % 32 == 0:
            weight.set_value(in_mxfp8(weight[...]))
    return model


def negate_weights(module, names):
    if isinstance(module, RMSNorm):
        module.weight[...] = -module.gain - module.offset
    for weight in (operator.attrgetter(name)(module) for name in names):
        value = weight.get_value()
        weight.set_value(in_mxfp8(-value.dequantize()) if isinstance(value, pk.Quantized) else -value)


def halves(x):
    """Negating index queries and keys alike would change no score, so only the key's half is negated."""
    return x.at[..., -CONFIG.index_dim :].multiply(-1)


@pytest.mark.parametrize(
    ("paths", "quantized"),
    [
        (["attention_norm", "attention.q_norm", "attention.index_k_norm", "attention.out", "mlp.router"], False),
        (["attention", "attention.k_norm", "attention.index_q_norm", "mlp", "mlp_norm", "mlp.shared"], False),
        (["attention.qkv", "mlp.shared.gate_up"], True),
        (["attention.out", "mlp.shared.down"], True),
    ],
)
def test_negating_a_modules_result_is_negating_its_weights(paths, quantized):
    """Several at once, since each model is a compilation. None of those in one case undoes another."""
    overridden, expected = copy_of_model(quantized), copy_of_model(quantized)
    for path in paths:
        module = operator.attrgetter(path)
        override(module(overridden.layers[1]), operator.neg)
        before = logits(expected)
        negate_weights(module(expected.layers[1]), NEGATED_BY[path])
        assert np.abs(logits(expected) - before).max() > 0.05, path
    np.testing.assert_allclose(logits(overridden), logits(expected), atol=1e-4)


def test_the_index_projection_is_called_though_it_shares_a_launch():
    overridden, expected = copy_of_model(quantized=True), copy_of_model(quantized=True)
    override(overridden.layers[1].attention.index_qk, halves)
    weight = expected.layers[1].attention.index_qk.weight
    weight.set_value(in_mxfp8(halves(weight.get_value().dequantize().T).T))
    np.testing.assert_allclose(logits(overridden), logits(expected), atol=1e-4)
    assert np.abs(logits(overridden) - logits(copy_of_model(quantized=True))).max() > 0.05


def test_the_engine_calls_a_layer_the_embedding_the_last_norm_and_the_head():
    model = nnx.clone(small_model())
    stock = np.asarray(logits(model))
    for module in model.embed, model.layers[0], model.norm, model.head:
        override(module, functools.partial(jnp.roll, shift=1, axis=-1))
        changed = np.asarray(logits(model))
        assert np.abs(changed - stock).max() > 0.05
        stock = changed
    (completion,) = fewer_programs(small_llm(model)).generate([prompt(30)], SamplingParams(6, ignore_eos=True))
    assert_greedy(prompt(30), completion, 6, model)


def test_an_attention_that_overrides_the_documented_call_serves_as_a_layers_too():
    class Silent(SparseAttention):
        def __call__(self, x, lengths, *, backend="auto"):
            return 0 * super().__call__(x, lengths, backend=backend)

    overridden, expected = nnx.clone(small_model()), nnx.clone(small_model())
    overridden.layers[1].attention.__class__ = Silent
    expected.layers[1].attention.out.weight[...] *= 0
    np.testing.assert_allclose(logits(overridden), logits(expected), atol=1e-4)


def test_a_patched_class_is_called_too(monkeypatch):
    called, original = [], Linear.__call__

    def watched(self, *arguments, **options):
        called.append(self)
        return original(self, *arguments, **options)

    monkeypatch.setattr(Linear, "__call__", functools.wraps(original)(watched))
    model = copy_of_model(quantized=True)
    jax.eval_shape(lambda: model(TOKENS, LENGTHS))
    projections = [module for _, module in nnx.iter_modules(model) if isinstance(module, Linear)]
    assert sorted(map(id, called)) == sorted(map(id, projections))
