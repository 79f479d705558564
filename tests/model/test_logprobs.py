import jax
import numpy as np
import pytest
import torch
from flax import nnx

from msa_jax import ModelConfig, Transformer, load_model
from msa_jax.model import vocabulary
from msa_jax.model.sequences import call_jitted
from pallas_kernels.options import H100, Options
from tests.helpers.checkpoints import load_torch, random_tokens, write_m3
from tests.helpers.engines import small_model
from tests.helpers.jaxprs import equations
from tests.helpers.overrides import override


def test_logprobs_and_their_gradients_equal_pytorchs(tmp_path, monkeypatch):
    monkeypatch.setattr(vocabulary, "_ROWS", 32)
    folder, tokens = write_m3(tmp_path, sparse=(0, 1), moe=(0, 1), block_size=8, top_k=3), random_tokens(50)
    theirs, ids = load_torch(folder), torch.tensor([tokens])
    expected = theirs(input_ids=ids, use_cache=False).logits[0, :-1].log_softmax(-1).gather(1, ids[0, 1:, None])[:, 0]
    expected.sum().backward()

    def total(model):
        logprobs = model.logprobs([[7] + [-1] * 52, tokens + [999] * 3], [1, 50])
        return logprobs.sum(), logprobs

    gradients, logprobs = jax.jit(nnx.grad(total, has_aux=True))(load_model(folder))
    assert logprobs.shape == (2, 52) and not logprobs[0].any() and not logprobs[1, 49:].any()
    np.testing.assert_allclose(logprobs[1, :49], expected.detach(), rtol=0, atol=1e-4)
    decoder, layers = theirs.get_decoder(), gradients["layers"]
    for ours, weight in [
        (gradients["embed"]["weight"], decoder.embed_tokens.weight),
        (gradients["head"]["weight"], theirs.lm_head.weight),
        (layers[0]["attention"]["out"]["weight"], decoder.layers[0].self_attn.o_proj.weight),
        (layers[1]["attention"]["k_norm"]["weight"], decoder.layers[1].self_attn.k_norm.weight),
        (layers[1]["mlp"]["router"]["weight"], decoder.layers[1].mlp.gate.weight),
    ]:
        np.testing.assert_allclose(ours[...], weight.grad, rtol=0, atol=1e-4 * weight.grad.abs().max().item())


@pytest.mark.parametrize("code", ["none", "selector", "subclass", "patched class"])
def test_a_program_is_kept_unless_it_holds_code_whose_variables_may_change(code, monkeypatch):
    model, traces = nnx.clone(small_model()), []
    if code == "selector":
        model = model.reconfigured(selector=lambda seen: seen.k[:, 0, 0])
    if code == "subclass":
        override(model.layers[0].mlp, abs)
    if code == "patched class":
        monkeypatch.setattr(type(model.norm), "__call__", lambda self, x: x)

    def function(model, *, name):
        traces.append(name)

    for _ in range(2):
        call_jitted(function, model, name="traced")
    assert traces == ["traced"] * (1 if code == "none" else 2)


@pytest.fixture(scope="module")
def m3():
    return nnx.eval_shape(lambda: Transformer(ModelConfig().first_layers(6), dtype="bfloat16", rngs=nnx.Rngs(0)))


def test_a_gradient_keeps_little_more_than_each_layers_input(m3):
    def kept(model, tokens, lengths):
        return jax.tree.leaves(jax.vjp(lambda model: model.logprobs(tokens, lengths), model)[1])

    length = 8200
    arrays = jax.eval_shape(kept, m3, np.zeros((1, length), np.int32), np.array([length]))
    weights = {(x.shape, x.dtype) for x in jax.tree.leaves(m3)}
    size = sum(x.size * x.dtype.itemsize for x in arrays if (x.shape, x.dtype) not in weights)
    stream, final_norm_and_head = length * m3.config.hidden_size * 2, 8
    assert 6 * stream < size < (6 + final_norm_and_head) * stream


def test_a_gradient_on_hopper_runs_a_layer_again_but_not_its_selection():
    config = ModelConfig(sparse_layers=(True,), moe_layers=(False,), hidden_size=256, num_heads=16, num_kv_heads=1)
    model = nnx.eval_shape(lambda: Transformer(config, dtype="bfloat16", rngs=nnx.Rngs(0)))
    hopper = Options.for_device(H100)

    def total(model, tokens, lengths):
        return model.logprobs(tokens, lengths, backend=hopper).sum()

    traced = jax.jit(jax.grad(total)).trace(model, np.zeros((1, 4096), np.int32), np.array([4096]))
    assert "@mosaic_gpu" in traced.lower(lowering_platforms=("cuda",)).as_text()
    kernels = [equation.params.get("name") for equation in equations(traced.jaxpr.jaxpr)]
    assert [kernels.count(f"msa_{name}") for name in ("front", "block_scores", "attention_backward")] == [2, 1, 1]
