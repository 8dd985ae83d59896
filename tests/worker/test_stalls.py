"""Work that stalls in the step's own process ends with an error, and can be continued."""

import signal
import time

import pytest
from filelock import FileLock
from support.training import run, scores

from kfp_finetune.core.watchdog import stall_limit
from kfp_finetune.engine.optimizer import Optimizer
from kfp_finetune.engine.ranks import Ranks
from kfp_finetune.engine.replica import Replica
from kfp_finetune.errors import StalledError
from kfp_finetune.launch.control import Control


def stall(*arguments):
    """Wait for ever, and let the rest of the default 30 minutes pass at once."""
    for _ in range(600):  # A checkpoint that is still being written starts the time anew.
        assert 60 < signal.setitimer(signal.ITIMER_REAL, 0.01)[0] <= 30 * 60
        time.sleep(1)


def test_a_training_that_stalls_fails_and_the_next_run_continues_it(model, data, monkeypatch):
    real, left = Optimizer.step, []

    def step(*arguments):
        left.append(signal.setitimer(signal.ITIMER_REAL, 600)[0])
        return stall() if len(left) == 4 else real(*arguments)

    monkeypatch.setattr(Optimizer, "step", step)
    with pytest.raises(StalledError, match=r"no progress for 30m 00s \(stall_minutes\)"):
        run(model, data, max_steps=4, eval_steps=2)

    assert min(left) > 600, "each step must start the time anew"
    assert run(model, data, max_steps=4, eval_steps=2).record.resumed_from_step == 2


def test_an_evaluation_that_stalls_fails(model, data, monkeypatch):
    monkeypatch.setattr(Replica, "inference", stall)

    with pytest.raises(StalledError, match="in stall"):
        scores(model, model, data)


def test_waiting_for_another_job_is_no_progress(tmp_path):
    ranks, path = Ranks(control=Control(tmp_path)), tmp_path / "entry.writer"

    with (
        FileLock(path),
        pytest.raises(StalledError),
        stall_limit(0.005, "The job"),
        ranks.exclusive_lock(path),
    ):
        pass

    assert ranks.control.progress() is None
