"""What a model needs of each device's memory, worked out from its config alone."""

import dataclasses
from typing import NamedTuple

import jax
from jax.typing import DTypeLike

from msa_jax.config import ModelConfig
from msa_jax.config.vision import VisionConfig
from msa_jax.engine.device import memory
from msa_jax.engine.host.buckets import Sizes
from msa_jax.model import Transformer
from msa_jax.parallel.collectives import Collectives
from msa_jax.parallel.mesh import Mesh, check_mesh, planned_mesh
from msa_jax.speculative.drafter import Drafter
from msa_jax.speculative.drafts import Draft, MTPDraft
from msa_jax.speculative.loading import abstract_drafter
from msa_jax.trees import num_bytes
from msa_jax.weights.folding import is_fp8
from msa_jax.weights.formats import FormatOf
from msa_jax.weights.offload import REMEDY, Footprint, num_offloaded
from msa_jax.weights.parameters import abstract_model, parameters
from msa_jax.weights.placing import footprint, set_collectives


class Budget(NamedTuple):
    """Bytes on one device."""

    weights: int
    workspace: int
    page: int
    """One page of every layer's cache, and of the draft's."""
    request_pages: int
    """How many pages the longest request takes."""
    footprint: Footprint
    """Of the model's own weights as they are loaded, with nothing offloaded."""
    resident: Footprint
    """The same after any folding for FP8, which leaves offloaded experts as they are."""
    offloaded: int = 0

    def with_offload(self, count: int) -> "Budget":
        """With the routed experts of `count` layers in host memory."""
        weights, workspace = (
            self.weights - self.resident.on_host(count),
            self.workspace + self.footprint.staging(count),
        )
        return self._replace(weights=weights, workspace=workspace, offloaded=count)

    def pages(self, available: int) -> int:
        return max(memory.pages_within(available - self.weights, self.workspace, self.page), 0)

    def check(self, available: int, num_pages: int | None) -> None:
        """Refuses what the engine would refuse after the load. A pool of a given size is the user's own risk."""
        fits = self.pages(available) > 0 if num_pages is None else self.weights + num_pages * self.page <= available
        if not fits:
            beside = f"{gib(self.workspace)} of workspace and a cache"
            beside = beside if num_pages is None else f"{gib(num_pages * self.page)} for num_pages={num_pages}"
            remedy = f"{REMEDY}, " if self.offloaded < len(self.footprint.experts) else ""
            raise ValueError(
                f"the model does not fit: each device has {gib(available)}, and needs {gib(self.weights)} of weights, "
                f"{beside}; {remedy}XLA_CLIENT_MEM_FRACTION sets JAX's share of a GPU, and `msa plan` compares meshes"
            )


def budget(
    config: ModelConfig,
    format_of: FormatOf,
    sizes: Sizes,
    mesh: Mesh | None,
    *,
    dtype: DTypeLike,
    index_dtype: DTypeLike | None,
    kv_dtype: DTypeLike | None,
    activation_dtype: DTypeLike | None = None,
    draft: Draft | None = None,
    vision: VisionConfig | None = None,
) -> Budget:
    """Builds the model out of shapes, and places them by the table that the loader uses."""
    mesh = planned_mesh(1, 1) if mesh is None else mesh
    check_mesh(mesh, config)
    mtp_modules = config.num_mtp_modules if isinstance(draft, MTPDraft) else 0
    model = abstract_model(config, dtype, index_dtype, mtp_modules, vision)
    own = footprint(model, format_of, mesh)
    resident = footprint(model, format_of, mesh, folded=True) if is_fp8(activation_dtype) else own
    weights = resident.whole
    set_collectives(model, Collectives(mesh))
    page = num_bytes(jax.eval_shape(lambda: model.device_cache(1, kv_dtype)))
    if draft is not None:
        drafter = abstract_drafter(draft, model)
        sizes = engine_sizes(sizes, model, drafter)
        weights += num_bytes(parameters(drafter))

        def state(num_pages: int) -> int:
            return num_bytes(jax.eval_shape(lambda: drafter.init_state(model, num_pages, 1, kv_dtype, index_dtype)))

        page += state(2) - state(1)
    workspace = memory.workspace_bytes(config, sizes, model.dtype.itemsize, mesh)
    return Budget(weights, workspace, page, sizes.pages_for(sizes.max_len), own, resident)


def engine_sizes(sizes: Sizes, model: Transformer, drafter: Drafter | None) -> Sizes:
    """`sizes`, with what only the model and its drafter know."""
    if drafter is not None:
        sizes = dataclasses.replace(
            sizes, draft_len=drafter.num_tokens, lookahead=drafter.lookahead, draft_rows=drafter.block_rows
        )
    return dataclasses.replace(sizes, selecting_ranks=model.selecting_ranks, paced=not num_offloaded(model))


def gib(size: int) -> str:
    return f"{size / 2**30:,.1f} GiB"
