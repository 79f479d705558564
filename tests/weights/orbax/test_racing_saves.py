"""Pairs of processes save into one folder at the same moment, and some are killed on the way."""

import multiprocessing
import random
import signal
import time
from pathlib import Path

import jax
import numpy as np
import pytest
from flax import nnx

from msa_jax.weights import load_model, save_model
from msa_jax.weights.parameters import parameters

SOURCE = Path(__file__).parents[2] / "stored" / "model"


def save_filled(value, folder, ready):
    """Every weight is `value`, so that a mixture of two saves would show."""
    model = load_model(SOURCE)
    nnx.update(model, jax.tree.map(lambda x: jax.device_put(np.full(x.shape, value, x.dtype)), nnx.state(model)))
    ready.wait()
    save_model(model, folder)


@pytest.mark.slow
def test_the_folder_always_holds_one_whole_model(tmp_path):
    context, rng = multiprocessing.get_context("forkserver"), random.Random(0)
    context.set_forkserver_preload(["msa_jax.weights", "orbax.checkpoint", "pytest"])

    def race(values, kills):
        """`kills` has the seconds after which each is killed, or None. Gives the statuses, and the seconds taken."""
        ready = context.Barrier(len(values) + 1)
        savers = [context.Process(target=save_filled, args=(value, tmp_path, ready)) for value in values]
        for saver in savers:
            saver.start()
        ready.wait(300)
        started = time.monotonic()
        for delay, index in sorted((delay, index) for index, delay in enumerate(kills) if delay is not None):
            time.sleep(max(started + delay - time.monotonic(), 0))
            savers[index].kill()
        for saver in savers:
            saver.join()
        return [saver.exitcode for saver in savers], time.monotonic() - started

    def stored():
        (value,) = np.unique(np.concatenate([np.ravel(x) for x in parameters(load_model(tmp_path)).values()]))
        return value

    _, seconds = race([0, 0], [None, None])
    before, num_killed = 0, 0
    for pair in range(50):
        values = [2 * pair + 1, 2 * pair + 2]
        statuses, _ = race(values, [rng.uniform(0, seconds) if rng.random() < 0.6 else None for _ in values])
        assert set(statuses) <= {0, -signal.SIGKILL}
        after = stored()
        assert after in values or (after == before and 0 not in statuses)
        before = after
        num_killed += statuses.count(-signal.SIGKILL)
    print(f"{num_killed} of 100 saves were killed")
    assert num_killed
    race([0], [None])
    assert len(list(tmp_path.iterdir())) == 2
