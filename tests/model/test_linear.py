import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from msa_jax.engine.device.compiling import GPU_COMPILER_OPTIONS
from msa_jax.model.linear import Linear
from msa_jax.model.vocabulary import Embedding


def test_a_frequent_token_gets_its_whole_gradient_in_bfloat16():
    embedding, tokens = Embedding(4, 3, dtype=jnp.bfloat16, rngs=nnx.Rngs(0)), jnp.array([0] * 4096 + [2])
    gradient = jax.grad(lambda embedding: embedding(tokens).sum(dtype=jnp.float32))(embedding)
    np.testing.assert_array_equal(np.float32(gradient.weight[...]), np.repeat([[4096], [0], [1]], 4, axis=1))


@pytest.mark.gpu
@pytest.mark.parametrize("bias", [False, True])
def test_a_single_row_gets_float32_outputs_with_no_widened_copy_of_the_weight(bias):
    linear = nnx.eval_shape(lambda: Linear(6144, 32000, bias=bias, dtype=jnp.bfloat16, rngs=nnx.Rngs(0)))
    product = jax.jit(lambda linear, x: linear(x, jnp.float32), compiler_options=GPU_COMPILER_OPTIONS)
    compiled = product.lower(linear, jnp.zeros((1, 6144), jnp.bfloat16)).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 6144 * 32000
