import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from msa_jax.config import ModelConfig
from msa_jax.model.context import LayerContext
from msa_jax.model.mlp import MoE
from msa_jax.model.packing import Rows


def plain_mlp(x, gate_up, down):
    gate, up = np.split(np.float64(gate_up) @ x, 2)
    gate, up = np.minimum(gate, 7), np.clip(up, -7, 7)
    return np.float64(down) @ ((up + 1) * gate / (1 + np.exp(-1.702 * gate)))


def test_padding_reaches_no_expert_and_live_rows_follow_the_definition():
    config = ModelConfig(hidden_size=16, expert_width=12, shared_width=20, num_experts=24, experts_per_token=3)
    moe, rng = MoE(config, dtype="float32", rngs=nnx.Rngs(0)), np.random.default_rng(0)
    moe.router_bias[...] = jnp.asarray(rng.normal(0, 0.3, 24), jnp.float32)
    x = np.concatenate([rng.normal(0, 5, (3, 16)), np.full((5, 16), np.nan)]).astype(np.float32)

    expected, chosen = [], []
    for row in np.float64(x[:3]):
        scores = 1 / (1 + np.exp(-np.float64(moe.router.weight[...]) @ row))
        chosen.append(np.argsort(-scores - np.float64(moe.router_bias[...]))[:3])
        routed = sum(scores[e] * plain_mlp(row, moe.gate_up[e], moe.down[e]) for e in chosen[-1])
        shared = plain_mlp(row, moe.shared.gate_up.weight[...], moe.shared.down.weight[...])
        expected.append(2 * routed / scores[chosen[-1]].sum() + shared)

    def run(moe, x):
        context = LayerContext(Rows(None, jnp.arange(8) < 3, None), None)
        return moe(x, context), context.experts

    out, experts = jax.jit(run)(moe, x)
    np.testing.assert_allclose(out[:3], expected, atol=1e-4)
    np.testing.assert_array_equal(experts, [*chosen, *[[-1] * 3] * 5])
    assert not out[3:].any()
