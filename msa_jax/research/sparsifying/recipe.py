"""The settings of a conversion."""

import dataclasses

from msa_jax.checks import checked_float, checked_int
from msa_jax.config import ModelConfig
from msa_jax.research.sparsifying.graft import sparse_config


@dataclasses.dataclass(frozen=True, kw_only=True)
class Recipe:
    """All that a result depends on, apart from the model and the text. `sparsify` says what each setting means."""

    length: int
    sequences: int
    steps: int
    queries: int
    learning_rate: float
    seed: int
    top_k: int
    block_size: int
    local_blocks: int
    init_blocks: int
    index_dim: int
    retrieval: float

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            if field.type is int:
                low = 0 if field.name in ("seed", "init_blocks") else 1
                object.__setattr__(self, field.name, checked_int(field.name, getattr(self, field.name), low))
        object.__setattr__(self, "learning_rate", checked_float("learning_rate", self.learning_rate, 0, 1, above=True))
        object.__setattr__(self, "retrieval", checked_float("retrieval", self.retrieval, 0, 1))
        if self.length <= self.block_size:
            raise ValueError(f"length is {self.length}; it must be above block_size, {self.block_size}")
        if self.queries > self.length:
            raise ValueError(f"queries is {self.queries}; it must be at most length, {self.length}")

    def applied_to(self, dense: ModelConfig) -> ModelConfig:
        if count := sum(dense.sparse_layers):
            raise ValueError(f"source already has {count} sparse layers; it must be a dense model, such as a Llama")
        if self.length > dense.max_positions:
            raise ValueError(f"length is {self.length}; the model takes at most {dense.max_positions} tokens")
        selection = ("top_k", "block_size", "local_blocks", "init_blocks", "index_dim")
        return sparse_config(dense, **{name: getattr(self, name) for name in selection})
