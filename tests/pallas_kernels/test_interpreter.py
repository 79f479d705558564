"""The tests of every kernel rely on the interpreter to raise at a race or a stray read. Here both are planted.

The kernels run in a process of their own, since an error inside one spoils the interpreter for the next.
"""

import os
import subprocess
import sys

import jax
import jax.numpy as jnp
import pytest
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels import mosaic


def pass_along(waits, row):
    """One warpgroup puts `row` of the input in shared memory, and another takes it out."""

    def body(x, index, out, shared, ready):
        @pl.when(lax.axis_index("warpgroup") == 0)
        def _():
            shared[...] = x[index[0]]
            plgpu.barrier_arrive(ready)

        @pl.when(lax.axis_index("warpgroup") == 1)
        def _():
            if waits == "before":
                plgpu.barrier_wait(ready)
            out[...] = shared[...]
            if waits == "after":
                plgpu.barrier_wait(ready)

    kernel = mosaic.launch(
        body,
        name="pass_along",
        grid={"only": 1},
        out_type=jax.ShapeDtypeStruct((128,), jnp.int32),
        scratch={"shared": plgpu.SMEM((128,), jnp.int32), "ready": plgpu.Barrier()},
        warpgroups=2,
        interpret=True,
    )
    return kernel(jnp.arange(256).reshape(2, 128), jnp.array([row])).tolist()


@pytest.mark.parametrize(("waits", "row", "message"), [("after", 1, "RACE DETECTED"), ("before", 2, "Out-of-bounds")])
def test_a_planted_fault_raises(waits, row, message):
    command = [sys.executable, "-m", "tests.pallas_kernels.test_interpreter", waits, str(row)]
    run = subprocess.run(
        command, env=os.environ | {"JAX_PLATFORMS": "cpu"}, capture_output=True, text=True, timeout=300
    )
    assert run.stdout.splitlines()[:1] == ["sound: True"], run.stderr
    assert run.returncode == 1
    assert message in run.stderr


if __name__ == "__main__":
    print("sound:", pass_along("before", 1) == list(range(128, 256)), flush=True)
    pass_along(sys.argv[1], int(sys.argv[2]))
