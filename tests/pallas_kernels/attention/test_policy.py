import json

import jax
import numpy as np
import pytest

import pallas_kernels as pk
from pallas_kernels import tuning
from pallas_kernels.attention import policy, sweep
from pallas_kernels.options import Options
from tests.helpers.paged import make_batch

GEOMETRIES = {"64/4", "32/2", "16/1", "8/1"}
DEVICE = jax.devices()[0].device_kind

pytestmark = pytest.mark.usefixtures("fresh_settings")


def splits(tokens, max_q_len=1, heads=64, top_k=16, fp8=False):
    return policy.splits((tokens, heads, 128), heads // 16, max_q_len, top_k, Options.of("mosaic"), fp8=fp8).number


def test_the_choice_follows_query_head_rows_and_not_the_batch():
    assert splits(32, max_q_len=1) == splits(32, max_q_len=8) != splits(1)
    assert splits(256, max_q_len=256) == 0 != splits(256, max_q_len=256, heads=16)
    assert splits(1024, max_q_len=256, heads=16) == 0 != splits(1024, max_q_len=32)


def test_an_fp8_cache_changes_kernel_later_unless_told_otherwise():
    assert splits(512, 512) == splits(1024, 1024, fp8=True) == 0 != splits(512, 512, fp8=True)
    pk.set_prefill_threshold(0)
    assert splits(40, 40, fp8=True) == 0


@pytest.mark.parametrize("top_k", [1, 5, 16, 31])
def test_no_split_is_empty(top_k):
    for tokens in range(1, 80):
        count = splits(tokens, top_k=top_k, heads=48)
        assert (count - 1) * -(-top_k // count) < top_k


def test_the_environment_is_read_once_and_the_setting_wins(monkeypatch):
    monkeypatch.setenv("MSA_PREFILL_THRESHOLD", "64")
    assert splits(40, 40) == 0
    monkeypatch.setenv("MSA_PREFILL_THRESHOLD", "1000000")
    assert splits(40, 40) == 0
    pk.set_prefill_threshold(10**6)
    assert splits(8192, 8192) == 1


def test_bad_thresholds_are_named(monkeypatch):
    monkeypatch.setenv("MSA_PREFILL_THRESHOLD", "many")
    with pytest.raises(ValueError, match="MSA_PREFILL_THRESHOLD is 'many'"):
        splits(1)
    with pytest.raises(ValueError, match="rows is -1"):
        pk.set_prefill_threshold(-1)


def test_a_fitted_table_is_saved_and_used():
    def triton(point):
        return 7 if point.rows > 4096 else 20

    def times(point):  # 4 splits win up to 256 rows; at the held-out length of 3, 2 splits always do
        return {2: 8 if point.q_len == 3 else 10, 4: 9 if point.rows <= 256 else 12, sweep.TRITON: triton(point)}

    measured = {point: times(point) for points in sweep.shapes().values() for point in points}
    ladders = sweep.fit(measured)
    assert ladders == dict.fromkeys(GEOMETRIES, ((0, 4), (257, 2)))
    assert set(sweep.losses(measured, ladders).values()) == {1, 9 / 8, 10 / 7}

    tuning.table_path().parent.mkdir()
    tuning.table_path().write_text(json.dumps({"format_version": 1, "devices": {"other": {"16/1": [[0, 3]]}}}))
    sweep.save(ladders, measured)
    assert sweep.read_times(tuning.table_path().with_name("sweep.json")) == measured
    assert [splits(4), splits(5), splits(16, heads=16), splits(17, heads=16)] == [4, 2, 4, 2]
    assert tuning.measured()["other"] == {"16/1": ((0, 3),)}
    assert "default" in policy.splits((4, 48, 128), 3, 1, 16, Options.of("mosaic"), fp8=False).reason


def test_the_shipped_table_is_the_fit_of_the_times_beside_it():
    ladders = tuning.measured()["NVIDIA H100 80GB HBM3"]
    assert set(ladders) == GEOMETRIES
    assert ladders == sweep.fit(sweep.read_times(tuning.SHIPPED_TABLE.with_name("sweep.json")))


def test_a_table_of_one_rung_fixes_the_splits_but_not_the_kernel():
    tuning.table_path().parent.mkdir()
    tuning.table_path().write_text(json.dumps({"format_version": 1, "devices": {DEVICE: {"64/4": [[0, 3]]}}}))
    assert [splits(1), splits(64), splits(2048, max_q_len=32), splits(2048, max_q_len=33)] == [3, 3, 3, 0]
    pk.set_prefill_threshold(0)
    assert [splits(32, max_q_len=32), splits(33, max_q_len=33)] == [3, 0]


@pytest.mark.parametrize("wrong", [1.02, np.nan])
def test_the_sweep_refuses_a_candidate_with_one_wrong_row(wrong):
    point, out = sweep.Point(8, 1, 50, 1, 8192), np.random.default_rng(0).normal(size=(50, 8, 128))
    sweep.check_agreement(point, {1: out, 2: out * 1.003})
    with pytest.raises(RuntimeError, match="with 1 and with 4 splits differ"):
        sweep.check_agreement(point, {1: out, 2: out, 4: out * np.where(np.arange(50) == 7, wrong, 1)[:, None, None]})


@pytest.mark.parametrize(
    "text", ["", "{}", '{"format_version": 2}', '{"format_version": 1, "devices": {"x": {"16/1": [[0, 0]]}}}']
)
def test_a_damaged_table_is_named(text):
    tuning.table_path().parent.mkdir()
    tuning.table_path().write_text(text)
    with pytest.raises(ValueError, match=r"dispatch\.json is no dispatch table"):
        splits(1)


def test_choices_are_explained():
    batch = make_batch([1], [200])
    arguments = batch.q, batch.cache, np.zeros((1, 1, 16), np.int32), batch.spans
    with pk.explain() as choices:
        for backend in ("mosaic", "reference"):
            jax.eval_shape(lambda backend=backend: pk.sparse_attention(*arguments, backend=backend))
    assert str(choices[0]).startswith("sparse_attention: mosaic (asked for by name; decode kernel with ")
    assert str(choices[1]) == "sparse_attention: reference (asked for by name)"
    with pytest.raises(ValueError, match="backend is 'cuda'; it must be one of auto"):
        pk.sparse_attention(*arguments, backend="cuda")


@pytest.mark.gpu
def test_the_sweep_times_every_candidate():
    shape = sweep.Shape(heads=32, groups=2, tokens=8)
    points = sweep.shapes()[shape]
    times = dict(sweep.time_shape(sweep.compile_shape(shape), points))
    assert [list(times[point]) for point in points] == [sweep.candidates(shape)] * len(points)
    assert sweep.fit(times)["32/2"][0][1] in sweep.candidates(shape)
