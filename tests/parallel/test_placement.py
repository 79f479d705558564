import pytest
from flax import nnx
from jax.sharding import PartitionSpec as P

from msa_jax import ModelConfig
from msa_jax.parallel.mesh import planned_mesh
from msa_jax.parallel.placement import Units, placement
from msa_jax.weights.parameters import abstract_model
from msa_jax.weights.placing import shard_model

CONFIG, MESH = ModelConfig(), planned_mesh(2, 4)


def test_a_fused_projection_is_stored_rank_by_rank():
    """Each rank has one of four heads, half of the ranks have each of two groups, and all have the index key."""
    where = placement(((Units("heads", 4, 2), Units("groups", 2), Units("index_key", 1)), "hidden"), CONFIG, MESH)
    assert where.spec == P("model")
    assert where.order.reshape(4, -1).tolist() == [[0, 1, 8, 10], [2, 3, 8, 10], [4, 5, 9, 10], [6, 7, 9, 10]]


def test_a_vocabulary_is_padded_only_if_the_ranks_do_not_divide_it():
    assert placement(((Units("vocabulary", 6),), "hidden"), CONFIG, MESH).order.tolist() == [0, 1, 2, 3, 4, 5, 0, 1]
    assert placement(((Units("vocabulary", 8),), "hidden"), CONFIG, MESH) == (P("model"), None, 0)


def test_experts_too_narrow_to_cut_are_dealt_out_whole():
    axes = "experts", "hidden", "expert_width"
    assert placement(axes, CONFIG, MESH).spec == P("data", None, "model")
    assert placement(axes, ModelConfig(expert_width=64), MESH).spec == P(("data", "model"))


def test_experts_that_have_lost_their_axes_are_refused():
    model = abstract_model(CONFIG.first_layers(4), "bfloat16")
    model.layers[3].mlp.down = nnx.Param(model.layers[3].mlp.down.get_value())
    with pytest.raises(ValueError, match=r"layers.3.mlp.down was replaced by a Param that does not name its axes"):
        shard_model(model, MESH)
