import gc
import io
import os
import sys
import tracemalloc

import jax
import numpy as np
import pytest
from safetensors.numpy import save_file

from msa_jax.trees import num_bytes
from msa_jax.weights import load_model
from msa_jax.weights.hugging_face import slabs, tensors
from msa_jax.weights.parameters import parameters
from tests.helpers.checkpoints import write_m3
from tests.helpers.quantized import quantize


def test_any_rows_are_read_across_tensors(tmp_path):
    whole = np.arange(30 * 6, dtype=np.float32).reshape(30, 6)
    save_file({"a": whole[:7], "b": whole[7:27].reshape(4, 5, 6), "c": whole[27:]}, tmp_path / "file")
    stored = sorted(tensors.list_tensors(tmp_path / "file"), key=lambda tensor: tensor.name)
    rows = np.r_[3:20, 0, 0, 29, 25:29]
    np.testing.assert_array_equal(tensors.Stack(stored).read(rows, np.empty((len(rows), 6), np.float16)), whole[rows])
    os.truncate(tmp_path / "file", stored[2].offset + 10)
    with pytest.raises(ValueError, match="file was cut short while it was read"):
        stored[2].read()


def test_the_host_holds_only_the_slabs_in_hand(tmp_path, monkeypatch):
    folder = write_m3(tmp_path, "text", sparse=(1,) * 2, moe=(1,) * 2, intermediate_size=1024, num_local_experts=32)
    # A CPU device may keep the host's buffer for its own, which a GPU cannot.
    monkeypatch.setattr(jax, "device_put", lambda x, put=jax.device_put: jax.tree.map(jax.numpy.copy, put(x)))
    monkeypatch.setattr(slabs, "pinned_bytes", lambda size: np.empty(size, np.uint8))  # which tracemalloc can see
    monkeypatch.setattr(slabs, "SLAB_BYTES", 2**19)
    monkeypatch.setattr(slabs, "THREADS", 4)  # How many of them hold a slab at once is a matter of timing.
    layer = num_bytes({name: x for name, x in parameters(load_model(folder)).items() if name.startswith("layers.0.")})
    tracemalloc.start()
    try:
        load_model(folder)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert slabs.SLAB_BYTES < peak < layer / 2


def test_a_slab_reaches_the_device_before_any_work_on_it_is_queued(tmp_path, monkeypatch):
    """An operand that is sent with its operation would make a device that is computing wait behind other slabs."""

    def guarded(*arguments, put=slabs._Transfer._put):
        with jax.transfer_guard_host_to_device("disallow_explicit"):
            put(*arguments)

    folder, _ = quantize(write_m3(tmp_path / "m3", shared_intermediate_size=64), tmp_path, "nvfp4")
    want = parameters(load_model(folder, "bfloat16"))
    monkeypatch.setattr(slabs._Transfer, "_put", guarded)
    monkeypatch.setattr(slabs, "SLAB_BYTES", 2**14)
    jax.tree.map(np.testing.assert_array_equal, parameters(load_model(folder, "bfloat16")), want)


def test_pinned_bytes_outlive_other_arrays():
    first = slabs.pinned_bytes(2**20)[5:]
    first[:] = 7
    gc.collect()
    for _ in range(4):
        slabs.pinned_bytes(2**20)[:] = 9
    assert len(first) == 2**20 - 5 and (first == 7).all()


def test_a_terminal_gets_a_progress_bar(monkeypatch):
    class Terminal(io.StringIO):
        def isatty(self):
            return True

    monkeypatch.setattr("msa_jax.progress.DELAY_SECONDS", 0)
    monkeypatch.setattr(sys, "stderr", terminal := Terminal())
    megabytes = num_bytes(parameters(load_model("tiny-m3"))) / 1e6
    assert "Loading" in terminal.getvalue() and f"/{megabytes:.2f}M" in terminal.getvalue()
