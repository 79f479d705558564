"""The two kinds of feed-forward block: a gated MLP, and a mixture of such MLPs."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike

import pallas_kernels as pk
from msa_jax.config import ModelConfig
from msa_jax.model.context import LayerContext
from msa_jax.model.fusion import can_fuse, fusable, partial_result
from msa_jax.model.linear import Linear, bare_weight
from msa_jax.model.offload import host_arrays, offloaded_expert_mlp
from msa_jax.model.taps import Taps
from msa_jax.model.weights import random_weight
from msa_jax.parallel.collectives import Collectives
from msa_jax.parallel.mesh import DATA, MODEL, expert_axes
from msa_jax.parallel.placement import Units
from pallas_kernels.experts import as_multiplied
from pallas_kernels.products.quantized import Weight
from pallas_kernels.router import choose_experts
from pallas_kernels.router.reference import choose_by_scores

MOST_ROWS_FOR_ALL = 16
"""Of all `data` ranks together, for each `model` rank that cuts the shared expert's width. With so few, a device gains
by running that expert on all of them, among its routed ones, which saves five launches."""


@fusable
class MLP(nnx.Module):
    """A gated MLP. One projection yields the gate, then the value that it multiplies."""

    collectives = Collectives()

    def __init__(self, config: ModelConfig, width: int, *, dtype: DTypeLike, rngs: nnx.Rngs) -> None:
        self.config = config
        hidden, gate_and_up = config.hidden_size, (Units("width", width),) * 2
        self.gate_up = Linear(hidden, 2 * width, axes=(gate_and_up, "hidden"), quantizable=True, dtype=dtype, rngs=rngs)
        self.down = Linear(width, hidden, axes=("hidden", "width"), quantizable=True, dtype=dtype, rngs=rngs)

    def __call__(
        self, x: jax.Array, context: LayerContext | None = None, *, backend: pk.BackendLike = "auto"
    ) -> jax.Array:
        return self.collectives.sum(self.partial(x, context, backend=backend))

    def partial(
        self, x: jax.Array, context: LayerContext | None = None, *, backend: pk.BackendLike = "auto"
    ) -> jax.Array:
        """What this device's part of the width adds to the output."""
        gate, up = jnp.split(self.gate_up(x, backend=backend), 2, axis=-1)
        if self.config.activation == "silu":
            inner = (jax.nn.silu(gate.astype(jnp.float32)) * up).astype(up.dtype)
        else:
            inner = pk.swiglu(gate, up, self.config.swiglu_alpha, self.config.swiglu_limit)
        return partial_result(self.down, self.collectives, inner, backend=backend)


@fusable
class MoE(nnx.Module):
    """A few routed experts for each token, plus one expert that all tokens share."""

    collectives = Collectives()

    def __init__(self, config: ModelConfig, *, dtype: DTypeLike, rngs: nnx.Rngs) -> None:
        self.config = config
        experts, hidden, width = config.num_experts, config.hidden_size, config.expert_width
        # The router stays in float32: a rounding error here changes which experts run.
        self.router = Linear(hidden, experts, dtype=jnp.float32, rngs=rngs)
        self.router_bias = nnx.Param(jnp.zeros(experts, jnp.float32))
        gate_and_up = (Units("expert_width", width),) * 2
        self.gate_up = random_weight(
            (experts, 2 * width, hidden), dtype, rngs, axes=("experts", gate_and_up, "hidden"), quantizable=True
        )
        self.down = random_weight(
            (experts, hidden, width), dtype, rngs, axes=("experts", "hidden", "expert_width"), quantizable=True
        )
        self.shared = MLP(config, config.shared_width, dtype=dtype, rngs=rngs)

    def __call__(self, x: jax.Array, context: LayerContext, *, backend: pk.BackendLike = "auto") -> jax.Array:
        """A row that is not live goes to no expert, and yields zeros."""
        return self.collectives.sum(self.partial(x, context, backend=backend))

    def partial(self, x: jax.Array, context: LayerContext, *, backend: pk.BackendLike = "auto") -> jax.Array:
        """What this device's part of the experts adds to the output."""
        config, collectives, live = self.config, self.collectives, context.rows.live
        context.experts, weights = self._route_once(x, context, backend)
        gate_up, down, shared = self.gate_up.get_value(), self.down.get_value(), self._shared_as_expert(len(x))

        # A device runs its experts on the rows of every `data` rank, and each rank gets its own rows back.
        # The experts of other devices fall outside the local range, and so add nothing here.
        ranks = collectives.size(DATA)
        rows = as_multiplied(x, gate_up, down, backend=backend) if ranks > 1 and shared is None else x
        chosen, (rows, weights, all_live) = collectives.gather_ids(
            context.experts, (rows, weights, live), DATA, config.num_experts
        )
        # Every rank adds a `shared` expert to every row. The routed ones are made to count as often as that does.
        copies = 1 if shared is None else ranks
        expert_mlp: Any = offloaded_expert_mlp if host_arrays((gate_up, down)) else pk.expert_mlp
        routed = expert_mlp(
            rows,
            collectives.own_experts(chosen, expert_axes(config, collectives.layout), down.shape[0]),
            weights * copies,
            gate_up,
            down,
            all_live,
            shared=shared,
            total_experts=config.num_experts,
            alpha=config.swiglu_alpha,
            limit=config.swiglu_limit,
            backend=backend,
        )
        routed = collectives.scatter(routed, DATA)
        if shared is not None:
            return routed / copies
        x = jnp.where(live[:, None], x, 0)
        return routed + partial_result(self.shared, collectives, x, context, backend=backend)

    def route(
        self,
        x: jax.Array,
        live: jax.Array,
        *,
        forced: jax.Array | None = None,
        taps: Taps | None = None,
        backend: pk.BackendLike = "auto",
    ) -> tuple[jax.Array, jax.Array]:
        """Each row's experts and their weights. The bias steers the choice, but has no part in the weights."""
        bias, k, scale = self.router_bias[...], self.config.experts_per_token, self.config.routed_scale
        taps, is_stock = taps or Taps(), bare_weight(self.router) is not None
        if taps.wants("mlp.router") or not is_stock:
            logits = self.router(jnp.where(live[:, None], x, 0).astype(jnp.float32), backend=backend)
            scores = taps("mlp.router", jax.nn.sigmoid(logits))
            if "mlp.router" in taps.patch or not is_stock:
                return choose_by_scores(scores, bias, live, forced, k=k, scale=scale)
        return choose_experts(x, self.router.weight[...], bias, live, k=k, scale=scale, forced=forced, backend=backend)

    def _route_once(self, x: jax.Array, context: LayerContext, backend: pk.BackendLike) -> tuple[jax.Array, jax.Array]:
        """`route`. In a large step each `model` rank does so for its own run of the rows."""
        collectives, live, forced, taps = self.collectives, context.rows.live, context.forced.experts, context.taps
        if not collectives.splits(x) or taps.wants("mlp.router") or bare_weight(self.router) is None:
            return self.route(x, live, forced=forced, taps=taps, backend=backend)
        x, live, forced = jax.tree.map(collectives.own_rows, (x, live, forced))
        experts, weights = self.route(x, live, forced=forced, backend=backend)
        return collectives.gather_ids(experts, weights, MODEL, self.config.num_experts)

    def _shared_as_expert(self, num_rows: int) -> tuple[Weight, Weight] | None:
        """The shared expert's weights, if it can run as one more group of the routed experts' products."""
        ranks, most_rows = self.collectives.size(DATA), MOST_ROWS_FOR_ALL * self.collectives.size(MODEL)
        if ranks > 1 and (ranks * num_rows > most_rows or self.collectives.invariant):
            return None
        if not can_fuse(self.shared) or self.shared.config != self.config:
            return None
        gate_up, down = bare_weight(self.shared.gate_up), bare_weight(self.shared.down)
        if gate_up is None or down is None:
            return None
        # Their result is summed over the `model` ranks, so an expert that is not cut would count several times.
        return (gate_up, down) if self.shared.down.columns_are_cut or self.collectives.size(MODEL) == 1 else None
