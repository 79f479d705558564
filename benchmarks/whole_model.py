"""`msa bench` on one device's share of all 60 layers, as jobs of `benchmarks.kernels`.

One such model fills the card, and takes far longer to compile than to time. So each job first rehearses its command
with shapes in place of the large arrays, which lets all of them compile at once.
"""

import contextlib
import dataclasses
import functools
import io
import json
import os
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest import mock

_M3 = "minimax-m3 --kv-dtype float8_e4m3fn"
_MXFP8, _NVFP4 = f"{_M3} --weights mxfp8", f"{_M3} --weights nvfp4"
_CLIENTS = f"{_NVFP4} --mesh 1x8 --num-pages 4800 --requests 0 --prefill 0 --clients 64"

# The pool's size is part of a program. It would follow from the free memory, which a rehearsal does not use up.
# The largest come last, when the other processes have left the card.
COMMANDS = {
    "nvfp4 1x8": f"{_NVFP4} --mesh 1x8 --num-pages 4400 --profile",
    "nvfp4 clients": _CLIENTS,
    "nvfp4 dspark": f"{_NVFP4} --mesh 1x8 --num-pages 400 --requests 1 --prefill 0 --draft dspark --chunk-size 128",
    "nvfp4 triton": f"{_NVFP4} --mesh 1x8 --num-pages 4400 --backend triton",
    "nvfp4 invariant": f"{_NVFP4} --mesh 1x8 --num-pages 4400 --invariant",
    "nvfp4 invariant clients": f"{_CLIENTS} --invariant",
    "nvfp4 2x4": f"{_NVFP4} --mesh 2x4 --num-pages 4400",
    "mxfp8 draft": f"{_MXFP8} --mesh 1x8 --num-pages 400 --requests 1 --prefill 0 --draft mtp --draft-tokens 3",
    "mxfp8 512K": f"{_MXFP8} --mesh 1x8 --num-pages 4200 --requests 1 --context 524288 --prefill 0 --chunk-size 128",
    "mxfp8 1x8": f"{_MXFP8} --mesh 1x8 --num-pages 4400 --profile --sampling greedy,top-p",
    "nvfp4 1x4": f"{_NVFP4} --mesh 1x4 --num-pages 1200 --requests 1,16",
}
_JOB = f"{_NVFP4} --requests 0 --prefill 0 --max-len 9600"
JOBS = {
    "4x2": f"{_JOB} --mesh 4x2 --clients 85 --chunk-size 684 --num-pages 6400 --seconds 10",
    "8x1": f"{_JOB} --mesh 8x1 --clients 43 --chunk-size 342 --num-pages 3200 --seconds 15",
}
"""A step's rows are whole tiles, with a prompt's and an answer's tokens in the job's own proportion."""
JOBS["8x1 fp8"] = JOBS["8x1"] + " --activation-dtype float8_e4m3fn"

# For an H200: the loads that other engines have published figures for.
_LONG = "all-sparse --kv-dtype float8_e4m3fn --weights nvfp4 --context 131072 --prefill 0 --chunk-size 128 --profile"
_SERVED = f"{_MXFP8} --mesh 1x8 --num-pages 4800 --requests 0 --prefill 0 --clients 64"
H200_COMMANDS = {
    "mxfp8 clients": _SERVED,
    "mxfp8 clients fp8": f"{_SERVED} --activation-dtype float8_e4m3fn",
    "128K 1x8": f"{_LONG} --mesh 1x8 --num-pages 16600 --requests 1,16",
    "128K 2x4": f"{_LONG} --mesh 2x4 --num-pages 29900 --requests 29",
}
FIXED_SPLITS = (1, 2, 4, 8, 16)


class _Compiled(Exception):
    """Ends a rehearsal at its first step."""


def share(command: str) -> Callable[[], dict]:
    """Compiles `msa bench COMMAND`, and returns the function that runs it."""
    from msa_jax.engine.host.memory_share import claim_memory

    claim_memory()  # The rehearsal starts JAX before the command can.
    _rehearse(command)
    return functools.partial(_measure, command)


def with_splits(splits: int | None) -> Callable[[], dict]:
    """The decoding of "nvfp4 1x8", with one choice in the place of the dispatch table, or for None with the table."""
    from msa_jax.engine.host.memory_share import claim_memory
    from pallas_kernels.attention import sweep

    if splits:  # As a user's table, since a patch would count as a user's code, and so change more of the program.
        os.environ["XDG_CONFIG_HOME"] = tempfile.mkdtemp()
        claim_memory()  # Saving asks JAX for the device.
        sweep.save({"8/1": ((0, splits),)}, times={})
    return share(f"{_NVFP4} --mesh 1x8 --num-pages 4400 --prefill 0 --chunk-size 128")


def _measure(command: str) -> dict:
    report = _bench(command)
    del report["compilation"]  # The rehearsal has done that. `msa bench --warmup` times it.
    return report


def _bench(command: str) -> dict:
    from msa_jax.cli import app

    model, *options = command.split()
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()) as output:
        source = _write_all_sparse(Path(folder)) if model == "all-sparse" else model
        app(["bench", str(source), *options, "--json"], standalone_mode=False)
    return json.loads(output.getvalue(), parse_float=lambda digits: round(float(digits), 3)) | {"model": model}


def _write_all_sparse(folder: Path) -> Path:
    """M3's config with sparse attention in all 60 layers, as M3.1-Flash has it."""
    from msa_jax.config.export import write_config
    from msa_jax.weights import load_config

    config = dataclasses.replace(load_config("minimax-m3"), sparse_layers=(True,) * 60)
    (folder / "config.json").write_text(json.dumps(write_config(config)))
    return folder


def _rehearse(command: str) -> None:
    """Nothing that a program is traced from may be patched here, or no worker would compile it."""
    import jax

    from msa_jax import llm
    from msa_jax.bench import cases, random_model
    from msa_jax.engine.device import programs
    from msa_jax.engine.device.rehearsal import Rehearsal
    from msa_jax.engine.loop import Engine

    mock.patch.object(programs, "_IN_USE", dict(programs._IN_USE)).start()  # They must outlive the rehearsal.
    on_device = jax.device_put(0).sharding

    def shapes(recipe: Any, finish: Any, seed: int, make: Any = random_model.make_parameter) -> Any:
        return jax.tree.map(lambda x: x.update(sharding=on_device), jax.eval_shape(lambda: make(recipe, finish, seed)))

    with (
        mock.patch.object(random_model, "make_parameter", shapes),
        mock.patch.object(cases, "random_pages", lambda caches: caches),
        mock.patch.object(llm, "Runner", Rehearsal),
        mock.patch.object(Rehearsal, "launch", return_value=None),
        mock.patch.object(Engine, "step", side_effect=_Compiled),
        contextlib.suppress(_Compiled),
    ):
        _bench(command)
