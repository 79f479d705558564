import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from msa_jax.model.linear import Vocabulary


def test_a_frequent_token_gets_its_whole_gradient_in_bfloat16():
    embedding, tokens = Vocabulary(4, 3, dtype=jnp.bfloat16, rngs=nnx.Rngs(0)), jnp.array([0] * 4096 + [2])
    gradient = jax.grad(lambda embedding: embedding.lookup(tokens).sum(dtype=jnp.float32))(embedding)
    np.testing.assert_array_equal(np.float32(gradient.weight[...]), np.repeat([[4096], [0], [1]], 4, axis=1))
