import os
import signal
import subprocess
import sys
import time
from multiprocessing.connection import Connection

import psutil
import pytest
from support.processes import alive, wait_until

from kfp_finetune.core import forking
from kfp_finetune.core.forking import forked_map
from kfp_finetune.errors import DataError, KilledError, StalledError


def test_forked_map_keeps_the_order_and_takes_a_function_that_cannot_be_pickled():
    results = list(forked_map(lambda item: (item, os.getpid()), range(20), 2))

    assert [item for item, _ in results] == list(range(20))
    assert results[0][1] == os.getpid()
    assert (results[1][1] != os.getpid()) == (sys.platform == "linux")


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux forks")
@pytest.mark.parametrize("held_back", [False, True], ids=["running", "before-it-watches"])
def test_no_child_outlives_a_parent_that_is_killed(held_back):
    script = f"""if True:
        import os, time
        from kfp_finetune.core.forking import forked_map

        def wait_for_the_kill(parent=os.getpid()):
            while os.getppid() == parent:
                time.sleep(0.01)

        if {held_back}:
            os.register_at_fork(after_in_child=wait_for_the_kill)
        list(forked_map(time.sleep, [0, 600, 600], 2))
    """
    with subprocess.Popen([sys.executable, "-c", script]) as parent:
        children = wait_until(lambda: (c := psutil.Process(parent.pid).children())[1:] and c)
        os.kill(parent.pid, signal.SIGKILL)

    try:
        assert wait_until(lambda: not any(map(alive, children)), 20)
    finally:
        for child in filter(alive, children):
            child.kill()


def test_an_error_in_a_child_is_raised_in_its_turn_and_no_child_is_left():
    def check(item):
        if item == 5:
            raise DataError("Row 5 is bad.")
        time.sleep(600 if item > 5 else 0)
        return item

    before, results = set(psutil.Process().children()), []
    with pytest.raises(DataError, match=r"^Row 5 is bad.$"):
        results.extend(forked_map(check, range(20), 2))

    assert results == [0, 1, 2, 3, 4]
    assert set(psutil.Process().children()) <= before


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux forks")
def test_a_child_that_is_killed_while_it_writes_its_result_is_an_error():
    def die_halfway(connection, content, *others):
        os.write(connection.fileno(), content[: len(content) // 2])
        os.kill(os.getpid(), signal.SIGKILL)

    def work(item):
        if item == 3:
            Connection._send = die_halfway
        return bytes(1000)

    with pytest.raises(KilledError, match="want of memory"):
        list(forked_map(work, range(20), 2))


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux forks")
def test_a_child_that_is_frozen_is_an_error(monkeypatch):
    monkeypatch.setattr(forking, "ITEM_SECONDS", 0.1)

    with pytest.raises(StalledError, match="gave no result"):
        list(forked_map(lambda item: item and os.kill(os.getpid(), signal.SIGSTOP), range(3), 2))
