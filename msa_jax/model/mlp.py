"""The two kinds of feed-forward block: a gated MLP, and a mixture of such MLPs."""

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike

import pallas_kernels as pk
from msa_jax.config import ModelConfig
from msa_jax.model.linear import Linear, random_weight
from msa_jax.parallel.collectives import expert_rank, gather, scatter_sums, sum_shares
from msa_jax.parallel.mesh import DATA, Mesh, axis_size, expert_axes
from pallas_kernels.router import choose_experts


class MLP(nnx.Module):
    """A gated MLP. One projection yields the gate, then the value that it multiplies."""

    mesh: Mesh | None = None

    def __init__(self, config: ModelConfig, width: int, *, dtype: DTypeLike, rngs: nnx.Rngs) -> None:
        self.config = config
        self.gate_up = Linear(config.hidden_size, 2 * width, dtype=dtype, rngs=rngs)
        self.down = Linear(width, config.hidden_size, dtype=dtype, rngs=rngs)

    def __call__(self, x: jax.Array, *, backend: pk.Backend = "auto") -> jax.Array:
        return sum_shares(self.share(x, backend), self.mesh)

    def share(self, x: jax.Array, backend: pk.Backend) -> jax.Array:
        """What this device's part of the width adds to the output."""
        gate, up = jnp.split(self.gate_up(x, backend=backend), 2, axis=-1)
        if self.config.activation == "silu":
            inner = (jax.nn.silu(gate.astype(jnp.float32)) * up).astype(up.dtype)
        else:
            inner = pk.swiglu(gate, up, self.config.swiglu_alpha, self.config.swiglu_limit)
        return self.down(inner, backend=backend)


class MoE(nnx.Module):
    """A few routed experts for each token, plus one expert that all tokens share."""

    mesh: Mesh | None = None

    def __init__(self, config: ModelConfig, *, dtype: DTypeLike, rngs: nnx.Rngs) -> None:
        self.config = config
        experts, hidden, width = config.num_experts, config.hidden_size, config.expert_width
        # The router stays in float32: a rounding error here changes which experts run.
        self.router = Linear(hidden, experts, dtype=jnp.float32, rngs=rngs)
        self.router_bias = nnx.Param(jnp.zeros(experts, jnp.float32))
        self.gate_up = random_weight((experts, 2 * width, hidden), dtype, rngs)
        self.down = random_weight((experts, hidden, width), dtype, rngs)
        self.shared = MLP(config, config.shared_width, dtype=dtype, rngs=rngs)

    def __call__(
        self, x: jax.Array, live: jax.Array, *, experts: jax.Array | None = None, backend: pk.Backend = "auto"
    ) -> tuple[jax.Array, jax.Array]:
        """Returns the output and the experts used, int32 `[T, k]`. Given `experts`, it uses those.

        A row of -1 in them is chosen as usual. A row that is not `live` goes to no expert (-1) and yields zeros.
        """
        config, mesh = self.config, self.mesh
        experts, weights = self.route(x, live, forced=experts, backend=backend)
        gate_up, down = self.gate_up.get_value(), self.down.get_value()
        # The shared expert is one more group of the routed experts' products, unless those take other ranks' rows too.
        joined = axis_size(mesh, DATA) == 1
        shared = self.shared.gate_up.weight.get_value(), self.shared.down.weight.get_value()

        # A device runs its part of the experts on the rows of every `data` rank, and each rank gets its own back.
        # The experts of other devices fall outside the local range, and so add nothing here.
        chosen = gather(experts, mesh, DATA, ids_below=config.num_experts)
        first_expert = expert_rank(mesh, expert_axes(config, mesh), chosen, config.num_experts) * down.shape[0]
        share = pk.expert_mlp(
            gather(x, mesh, DATA),
            chosen - first_expert,
            gather(weights, mesh, DATA),
            gate_up,
            down,
            gather(live, mesh, DATA),
            shared=shared if joined else None,
            total_experts=config.num_experts,
            alpha=config.swiglu_alpha,
            limit=config.swiglu_limit,
            backend=backend,
        )
        share = scatter_sums(share, mesh, DATA)
        if not joined:
            share += self.shared.share(jnp.where(live[:, None], x, 0), backend)
        return sum_shares(share, mesh), experts

    def route(
        self, x: jax.Array, live: jax.Array, *, forced: jax.Array | None = None, backend: pk.Backend = "auto"
    ) -> tuple[jax.Array, jax.Array]:
        """Each row's experts and their weights. The bias steers the choice, but has no part in the weights."""
        return choose_experts(
            x,
            self.router.weight[...],
            self.router_bias[...],
            live,
            k=self.config.experts_per_token,
            scale=self.config.routed_scale,
            forced=forced,
            backend=backend,
        )
