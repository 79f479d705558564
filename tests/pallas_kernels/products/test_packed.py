import dataclasses
import pickle

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest

import pallas_kernels as pk
from pallas_kernels.products.packed import E2M1, E4M3, E8M0, UINT4, UINT8
from tests.helpers.paged import BF16
from tests.helpers.random_weights import FORMATS, random_weight


@pytest.mark.parametrize("kind", FORMATS[1:])
def test_packing_loses_no_bit(kind):
    weight, values = random_weight(np.random.default_rng(0), (2, 128, 192), kind)
    packed = pk.pack(weight)
    assert sum(x.nbytes for x in jax.tree.leaves(packed)) == sum(x.nbytes for x in jax.tree.leaves(weight))
    assert isinstance(packed, pk.Quantized) and (packed.shape, packed.kind) == (weight.shape, kind)
    assert not hasattr(packed, "codes") and weight.unpack() is weight
    np.testing.assert_array_equal(packed.unpack().codes.view(np.uint8), weight.codes.view(np.uint8))
    np.testing.assert_array_equal(packed.unpack().scales.view(np.uint8), weight.scales.view(np.uint8))
    dtype = BF16 if kind.startswith("int4") else jnp.float32
    np.testing.assert_allclose(np.float32(packed[1].dequantize(dtype)), values[1], rtol=1e-6)


@pytest.mark.parametrize(
    ("encoding", "dtype"),
    [(E8M0, ml_dtypes.float8_e8m0fnu), (E4M3, ml_dtypes.float8_e4m3fn), (E2M1, ml_dtypes.float4_e2m1fn)],
)
def test_every_code_spreads_to_its_value(encoding, dtype):
    """The kernels read these bits as bfloat16, which the interpreter does not: a CPU flushes subnormals."""
    codes = np.random.default_rng(0).integers(0, 2**encoding.bits, (4096, len(encoding.moves), 2), np.uint8)
    want = codes.view(dtype).astype(np.float64)
    registers = np.stack(encoding.spread(encoding.encode(jnp.asarray(codes))), axis=1)
    got = registers[..., None].view(ml_dtypes.bfloat16).astype(np.float64) * 2.0**encoding.shortfall
    usual = np.isfinite(want) & (want != 2.0**-127)  # which `dequantize` takes for 0 too
    np.testing.assert_array_equal(got[usual], want[usual])


@pytest.mark.parametrize("encoding", [UINT4, UINT8])
def test_an_integer_spreads_to_a_subnormal(encoding):
    codes = np.random.default_rng(0).integers(0, 2**encoding.bits, (4096, len(encoding.moves), 2), np.uint8)
    registers = np.stack(encoding.spread(encoding.encode(jnp.asarray(codes))), axis=1)
    got = registers[..., None].view(ml_dtypes.bfloat16).astype(np.float64) * 2.0**encoding.shortfall
    np.testing.assert_array_equal(got, codes)


def test_a_weight_that_cannot_be_packed_is_named():
    weight, _ = random_weight(np.random.default_rng(0), (64, 96), "mxfp8")
    with pytest.raises(ValueError, match=r"pack: weight has shape \[64, 96\]; the last two must be multiples of 64"):
        pk.pack(weight)


@pytest.mark.parametrize(
    ("kind", "changes", "message"),
    [
        ("int4", {"scales": jnp.ones((64, 1), BF16)}, r"weight.scales has shape \[64, 1\]; it must be \[64, 4\]"),
        ("mxfp4", {"zeros": jnp.ones((64, 4), jnp.uint8)}, "weight is mxfp4 by its dtypes, and only INT4 has zeros"),
        ("nvfp4", {"row_scales": jnp.ones(1)}, r"weight.row_scales has shape \[1\]; it must be \[64\]"),
        ("bf16", {}, "weight is a .*; it must be a Quantized"),
    ],
)
def test_packing_refuses_what_a_product_would(kind, changes, message):
    weight, _ = random_weight(np.random.default_rng(0), (64, 128), kind)
    with pytest.raises(ValueError, match=f"pack: {message}"):
        pk.pack(dataclasses.replace(weight, **changes) if changes else weight)


@pytest.mark.parametrize("layout", [lambda weight: weight, pk.pack], ids=["unpacked", "packed"])
def test_either_layout_is_a_quantized_after_jit_and_pickling(layout):
    weight, values = random_weight(np.random.default_rng(0), (2, 64, 64), "mxfp8")
    copy = pickle.loads(pickle.dumps(jax.jit(lambda weight: weight[1])(layout(weight))))
    assert isinstance(copy, pk.Quantized) and type(copy) is type(layout(weight))
    np.testing.assert_array_equal(copy.dequantize(), values[1])
