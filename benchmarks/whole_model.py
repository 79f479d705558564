"""`msa bench` on one device's share of all 60 layers, as jobs of `benchmarks.kernels`.

One such model fills the card, and takes far longer to compile than to time. So each job first rehearses its command
with shapes in place of the large arrays, which lets all of them compile at once.
"""

import contextlib
import functools
import io
import json
from collections.abc import Callable
from typing import Any
from unittest import mock

_M3 = "minimax-m3 --kv-dtype float8_e4m3fn"
_MXFP8, _NVFP4 = f"{_M3} --weights mxfp8", f"{_M3} --weights nvfp4"

# The pool's size is part of a program. It would follow from the free memory, which a rehearsal does not use up.
COMMANDS = {
    "nvfp4 1x8": f"{_NVFP4} --mesh 1x8 --num-pages 4400 --profile",
    "mxfp8 1x8": f"{_MXFP8} --mesh 1x8 --num-pages 4400 --profile --sampling greedy,top-p",
    "mxfp8 draft": f"{_MXFP8} --mesh 1x8 --num-pages 400 --requests 1 --prefill 0 --draft mtp --draft-tokens 3",
    "mxfp8 512K": f"{_MXFP8} --mesh 1x8 --num-pages 4200 --requests 1 --context 524288 --prefill 0 --chunk-size 128",
    "nvfp4 clients": f"{_NVFP4} --mesh 1x8 --num-pages 4800 --requests 0 --prefill 0 --clients 64 --warmup",
    "nvfp4 2x4": f"{_NVFP4} --mesh 2x4 --num-pages 4400",
    "nvfp4 1x4": f"{_NVFP4} --mesh 1x4 --num-pages 1200 --requests 1,16",
}
FIXED_SPLITS = (1, 2, 4, 8, 16)


class _Compiled(Exception):
    """Ends a rehearsal at its first launch."""


def share(command: str) -> Callable[[], dict]:
    """Compiles `msa bench COMMAND`, and returns the function that runs it."""
    from msa_jax.cli.memory import claim_memory

    claim_memory()  # The rehearsal starts JAX before the command can.
    _rehearse(command)
    return functools.partial(_measure, command)


def with_splits(splits: int | None) -> Callable[[], dict]:
    """The decoding of "nvfp4 1x8", with one choice in the place of the dispatch table, or for None with the table."""
    from pallas_kernels.attention import policy

    if splits:
        mock.patch.object(policy, "rung", return_value=splits).start()
    return share(f"{_NVFP4} --mesh 1x8 --num-pages 4400 --prefill 0 --chunk-size 128")


def _measure(command: str) -> dict:
    report = _bench(command)
    del report["compilation"]  # The rehearsal has done that. `msa bench --warmup` times it.
    return report


def _bench(command: str) -> dict:
    from msa_jax.cli import app

    with contextlib.redirect_stdout(io.StringIO()) as output:
        app(["bench", *command.split(), "--json"], standalone_mode=False)
    return json.loads(output.getvalue(), parse_float=lambda digits: round(float(digits), 3))


def _rehearse(command: str) -> None:
    import jax

    from msa_jax.bench import cases, random_model
    from msa_jax.engine.device.runner import Runner

    on_device = jax.device_put(0).sharding

    def shapes_of(make: Callable[[], Any]) -> Any:
        return jax.tree.map(lambda x: x.update(sharding=on_device), jax.eval_shape(make))

    def make_vectors(recipe: Any, finish: Any, seed: int, make: Any = random_model.make_parameter) -> Any:
        """The engine finds its device from a real array, so the norms' weights are made."""
        shapes = shapes_of(lambda: make(recipe, finish, seed))
        return make(recipe, finish, seed) if len(shapes.shape) == 1 else shapes

    def put_arrays(arrays: Any, where: Any, put: Any = jax.device_put) -> Any:
        return jax.tree.map(lambda x, to: x if isinstance(x, jax.ShapeDtypeStruct) else put(x, to), arrays, where)

    with (
        mock.patch.object(random_model, "make_parameter", make_vectors),
        mock.patch.object(jax, "device_put", put_arrays),
        mock.patch.object(cases, "random_pages", lambda caches: caches),
        mock.patch.object(Runner, "_allocate", lambda _, make: shapes_of(make)),
        mock.patch.object(Runner, "launch", side_effect=_Compiled),
        contextlib.suppress(_Compiled),
    ):
        _bench(command)
