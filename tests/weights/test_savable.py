"""A model is saved whole, or refused by name before anything is written."""

import dataclasses
import gc
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from msa_jax import Transformer, load_model, save_model
from msa_jax.model.linear import Linear
from msa_jax.weights import savable
from msa_jax.weights.hugging_face import export
from msa_jax.weights.orbax import handler
from msa_jax.weights.parameters import parameters
from pallas_kernels.products.packed import Packed
from tests.helpers.checkpoints import write_m3
from tests.helpers.engines import small_model
from tests.helpers.overrides import override
from tests.helpers.quantized import quantize

pytestmark = pytest.mark.parametrize("format", ["orbax", "hf"])


class Wrapper(nnx.Module):
    def __init__(self, inner):
        self.inner = inner


def with_bias(model):
    rows, columns = model.layers[0].attention.out.weight.shape
    model.layers[0].attention.out = Linear(columns, rows, bias=True, dtype="float32", rngs=nnx.Rngs(0))


CHANGES = {
    "model.value_head was added": lambda m: setattr(m, "value_head", nnx.Linear(4, 1, rngs=nnx.Rngs(0))),
    "model.layers.1.gain was added": lambda m: setattr(m.layers[1], "gain", nnx.Param(jnp.ones(()))),
    "model.norm._steps was added": lambda m: setattr(m.norm, "_steps", nnx.BatchStat(0)),
    "model.push was added": lambda m: setattr(m, "push", nnx.data({"up": jnp.ones(3)})),
    "model.layers.2 was added": lambda m: m.layers.append(nnx.clone(m.layers[0])),
    "model.layers.1 was removed": lambda m: setattr(m, "layers", nnx.List([m.layers[0]])),
    "model.head is None": lambda m: setattr(m, "head", None),
    "model.norm is a Wrapper": lambda m: setattr(m, "norm", Wrapper(m.norm)),
    "attention.out.bias is a Param, where a load gives None": with_bias,
    r"model.embed.weight has shape \(7, ": lambda m: m.embed.weight.set_value(m.embed.weight[:7]),
    "model.layers.0.mlp is of class Overridden, which overrides __call__": lambda m: override(m.layers[0].mlp, abs),
    "model is of class Overridden": lambda m: override(m, abs),
    "model.logits is a builtin": lambda m: setattr(m, "logits", abs),
    "model.norm.eps is 0.5": lambda m: setattr(m.norm, "eps", 0.5),
    "layers.1.attention.config.top_k is 9": lambda m: setattr(
        m.layers[1].attention, "config", dataclasses.replace(m.config, top_k=9)
    ),
}


@pytest.mark.parametrize("message", CHANGES)
def test_what_a_load_would_lose_is_refused_by_name(tmp_path, format, message):
    model = nnx.clone(small_model())
    CHANGES[message](model)
    with pytest.raises(ValueError, match=message):
        save_model(model, tmp_path / "out", format)
    assert not list(tmp_path.iterdir())


def test_changes_that_a_load_gives_back_are_saved(tmp_path, format):
    class WithHelper(Transformer):
        def size(self):
            return len(self.layers)

    model = nnx.clone(small_model()).reconfigured(top_k=2)
    model.__class__, model.note = WithHelper, "run 7"
    model.config = dataclasses.replace(model.config, eos_token_ids=(5,))
    model.head.weight = model.embed.weight
    model.norm.weight = nnx.Variable(model.norm.weight[...] + 1)  # Frozen, since it is no Param.
    save_model(model, tmp_path, format)
    loaded = load_model(tmp_path)
    assert loaded.config == model.config
    np.testing.assert_array_equal(loaded.head.weight[...], model.embed.weight[...])
    np.testing.assert_array_equal(loaded.norm.weight[...], model.norm.weight[...])


@pytest.fixture(scope="module")
def packed(tmp_path_factory):
    source = write_m3(tmp_path_factory.mktemp("m3"), shared_intermediate_size=64)
    return load_model(quantize(source, tmp_path_factory.mktemp("twins"), "mxfp8")[0], "bfloat16")


def test_packed_weights_reach_the_host_one_at_a_time(packed, tmp_path, format, monkeypatch):
    copies, alive = [], []

    def watched(weight, as_stored=savable.as_stored):
        stored = as_stored(weight)
        if isinstance(weight, Packed):
            gc.collect(0)
            alive.append(sum(copy() is not None for copy in copies))
            copies.append(weakref.ref(stored.codes))
        return stored

    monkeypatch.setattr(savable, "as_stored", watched)
    monkeypatch.setattr(export, "SHARD_BYTES", 1)
    monkeypatch.setattr(handler, "BATCH_BYTES", 1)
    save_model(packed, tmp_path, format)
    assert len(copies) == sum(isinstance(x, Packed) for x in parameters(packed).values()) > 8
    assert max(alive) <= 2
    if format == "orbax":
        jax.tree.map(np.testing.assert_array_equal, parameters(load_model(tmp_path, "bfloat16")), parameters(packed))
