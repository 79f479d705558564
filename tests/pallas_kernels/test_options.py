"""Given `Options`, a program depends on nothing else."""

import json
import os
import sys
from unittest import mock

import jax
import jax.numpy as jnp
import pytest

import pallas_kernels as pk
from pallas_kernels import tuning
from pallas_kernels.norm import add_and_norm
from pallas_kernels.options import H100, Device, Options
from pallas_kernels.router import choose_experts
from tests.helpers.paged import BF16, FP8

pytestmark = pytest.mark.usefixtures("fresh_settings")


def attend(backend, tokens):
    cache, lens = pk.init_cache(32, backend=backend), jnp.full(1, tokens)
    spans = pk.Spans(jnp.arange(32)[None], lens, lens, tokens)
    q, blocks = jnp.zeros((tokens, 64, 128), BF16), jnp.zeros((tokens, 4, 16), jnp.int32)
    return pk.sparse_attention(q, cache, blocks, spans, backend=backend)


def kernel_for(backend, tokens):
    with pk.explain() as decisions:
        jax.eval_shape(lambda: attend(backend, tokens))
    return decisions[0].reason.split("; ")[1].split(",")[0]


def test_options_keep_their_settings_when_the_threshold_the_environment_and_the_table_change(fresh_settings):
    before = Options.for_device(H100)
    tuning.table_path().parent.mkdir()
    tuning.table_path().write_text(json.dumps({"format_version": 1, "devices": {H100.kind: {"64/4": [[0, 3]]}}}))
    with mock.patch.dict(os.environ, MSA_PREFILL_THRESHOLD="0"):
        fresh_settings()
        from_the_environment = Options.for_device(H100)
    pk.set_prefill_threshold(10**6)
    from_the_setting = Options.for_device(H100)

    assert kernel_for(before, 40) == "decode kernel with 2 splits"
    assert kernel_for(from_the_environment, 40) == "prefill kernels"
    assert kernel_for(from_the_setting, 40) == "decode kernel with 3 splits"
    assert len({repr(before), repr(from_the_environment), repr(from_the_setting)}) == 3


@pytest.mark.parametrize("backend", ["auto", "reference"])
def test_given_options_no_operation_looks_at_the_device_or_the_settings(backend, monkeypatch):
    options = Options.for_device(H100, backend)

    def every_operation():
        cache, lens = pk.init_cache(31, backend=options), jnp.ones(3, jnp.int32)
        spans = pk.Spans(jnp.zeros((3, 17), jnp.int32), lens, lens, 1)
        heads, x, live = jnp.zeros((3, 12, 128), BF16), jnp.zeros((3, 128), BF16), lens > 0
        cache = pk.append(cache, heads[:, :4], heads[:, :4], x, spans, backend=options)
        q, index_q, cache = pk.rotate_and_append(cache, heads, heads[:, :5], spans, rope=x, backend=options)
        pk.block_scores(index_q, cache, spans, backend=options)
        pk.sparse_attention(q, cache, pk.select_blocks(index_q, cache, spans, backend=options), spans, backend=options)
        pk.dense_attention(q, cache, spans, backend=options)
        add_and_norm(x, x, x[0], offset=1.0, eps=1e-6, backend=options)
        routing = choose_experts(x, jnp.zeros((64, 128)), jnp.zeros(64), live, k=2, scale=1.0, backend=options)
        gate_up, down = jnp.zeros((64, 128, 128), BF16), jnp.zeros((64, 128, 64), BF16)
        pk.expert_mlp(x, *routing, gate_up, down, live, shared=(gate_up[0, :20], down[0, :, :10]), backend=options)
        pk.linear(x, gate_up[0], backend=options)
        return cache

    def forbid(owner, name):
        real = getattr(owner, name)

        def guarded(*arguments):
            assert not sys._getframe(1).f_globals["__name__"].startswith("pallas_kernels"), f"{name} was read"
            return real(*arguments)

        monkeypatch.setattr(owner, name, guarded)

    for owner, name in [
        (jax, "devices"),
        (jax, "default_backend"),
        (tuning, "measured"),
        (tuning, "prefill_threshold"),
    ]:
        forbid(owner, name)
    with pk.explain() as decisions:
        cache = jax.eval_shape(every_operation)
    monkeypatch.undo()
    assert [d.backend for d in decisions].count("mosaic") == (9 if backend == "auto" else 0)
    assert jax.tree.leaves(cache)[2].dtype == FP8  # A CPU's cache would hold bytes.


def test_options_can_be_written_down():
    options = Options.for_device(H100)
    assert dict(options.ladders).keys() == {"64/4", "32/2", "16/1", "8/1"}
    read_back = eval(repr(options), {"Options": Options, "Device": Device})
    assert read_back == options and hash(read_back) == hash(options)
    assert Options.of(options) is options


def test_a_damaged_table_does_not_stop_a_device_that_has_no_use_for_it():
    tuning.table_path().parent.mkdir()
    tuning.table_path().write_text("{")
    assert Options.for_device(Device("cpu", "cpu")).ladders == ()
    with pytest.raises(ValueError, match="is no dispatch table"):
        Options.for_device(H100)
