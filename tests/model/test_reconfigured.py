import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from msa_jax import MTPDraft, SamplingParams, Transformer, load_model, save_model
from msa_jax.weights.parameters import parameters
from tests.helpers.checkpoints import torch_logits, write_m3
from tests.helpers.engines import CONFIG, assert_greedy, prompt, randomized, small_llm, small_model

TOKENS = prompt(60)
logits_of = jax.jit(lambda model: model(jnp.array([TOKENS]), jnp.array([len(TOKENS)]))[0])


def with_mtp():
    return randomized(
        lambda rngs: Transformer(dataclasses.replace(CONFIG, num_mtp_modules=1), mtp_modules=1, rngs=rngs)
    )


def test_new_settings_give_the_logits_of_a_checkpoint_that_has_them(tmp_path):
    layers = {"sparse": (1,), "moe": (0,)}
    model = load_model(write_m3(tmp_path / "a", block_size=8, top_k=2, **layers))
    other = write_m3(tmp_path / "b", block_size=5, top_k=4, local_blocks=2, **layers)
    changed = model.reconfigured(block_size=5, top_k=4, local_blocks=2)
    np.testing.assert_allclose(logits_of(changed), torch_logits(other, TOKENS), rtol=0, atol=1e-4)

    everything = torch_logits(write_m3(tmp_path / "c", block_size=8, top_k=8, **layers), TOKENS)
    np.testing.assert_allclose(logits_of(model.reconfigured(dense=True)), everything, rtol=0, atol=1e-4)
    assert np.abs(logits_of(changed) - everything).max() > 0.1


def test_the_weights_are_shared_and_the_settings_are_not():
    model = with_mtp()
    changed = model.reconfigured(init_blocks=1, index_dtype="float8_e4m3fn", dense=True)
    assert all(x is parameters(model)[name] for name, x in parameters(changed).items())
    assert changed.norm.weight is model.norm.weight
    for attention in changed.layers[1].attention, changed.mtp[0].layer.attention:
        assert (attention.config.init_blocks, attention.config.attend_densely) == (1, True)
        assert attention.index_dtype == changed.index_dtype == jnp.float8_e4m3fn
    assert (model.layers[1].attention.config, model.layers[1].attention.index_dtype) == (model.config, jnp.float32)
    assert not model.config.attend_densely
    assert changed.reconfigured(top_k=2).config.attend_densely
    undone = changed.reconfigured(init_blocks=0, index_dtype="float32", dense=False)
    assert nnx.graphdef(undone) == nnx.graphdef(model)


@pytest.mark.slow
@pytest.mark.parametrize("grad", [jax.grad, nnx.grad])
def test_gradients_reach_the_original(grad):
    def loss(model, **settings):
        return jnp.square(logits_of(model.reconfigured(**settings))).mean()

    dense = jax.jit(grad(lambda model: loss(model, dense=True)))(small_model())
    every_block = jax.jit(grad(lambda model: loss(model, top_k=8)))(small_model())
    assert sum(bool(x.any()) for x in jax.tree.leaves(dense)) > 20
    for ours, expected in zip(jax.tree.leaves(dense), jax.tree.leaves(every_block), strict=True):
        np.testing.assert_allclose(ours, expected, rtol=0, atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("settings", [{"dense": True}, {"block_size": 12, "top_k": 2, "init_blocks": 1}])
def test_the_engine_and_its_draft_follow_the_settings(settings):
    model = with_mtp().reconfigured(**settings)
    (completion,) = small_llm(model, draft=MTPDraft(2)).generate([TOKENS], SamplingParams(max_tokens=8))
    assert_greedy(TOKENS, completion, 8, model)


def test_a_save_keeps_the_settings(tmp_path):
    changed = small_model().reconfigured(top_k=5, block_size=4, local_blocks=2, init_blocks=1, dense=True)
    save_model(changed, tmp_path)
    loaded = load_model(tmp_path)
    assert loaded.config == changed.config
    jax.tree.map(np.testing.assert_array_equal, parameters(loaded), parameters(small_model()))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"top_k": 0}, "top_k is 0; it must be an integer from 1"),
        ({"block_size": 8.0}, "block_size is 8.0"),
        ({"local_blocks": 2, "init_blocks": 2}, "count within top_k=3"),
        ({"index_dtype": "int8"}, "index_dtype='int8' must be one of"),
        ({"dense": 1}, "dense is 1; it must be True or False"),
    ],
)
def test_bad_settings_are_named(settings, message):
    with pytest.raises(ValueError, match=message):
        small_model().reconfigured(**settings)
