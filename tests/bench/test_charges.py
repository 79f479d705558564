import pytest

from msa_jax.bench.charges import charge
from msa_jax.parallel.collectives import Collective

KIB, MIB = 2**10, 2**20


@pytest.mark.parametrize(
    ("collective", "as_compiled", "all_nccl"),
    [
        (Collective("sum", 8, 100), 5.1, 16.0),
        (Collective("sum", 8, 192 * KIB), 9.35, 19.05),
        (Collective("sum", 2, 448 * KIB), 10.8, 19.1),  # Half of it leaves a device, as 7/8 of 256 KiB do.
        (Collective("sum", 8, 96 * MIB), 452, 452),
        (Collective("sum", 8, 192 * MIB), 833, 833),
        (Collective("gather", 8, 16 * MIB), 325, 325),
        (Collective("scatter", 8, 128 * MIB), 325, 325),
        (Collective("exchange", 8, 2 * MIB), 25.4, 25.4),
    ],
)
def test_a_collective_is_charged_by_the_table(collective, as_compiled, all_nccl):
    assert charge([collective] * 1000) == pytest.approx((as_compiled, all_nccl))
