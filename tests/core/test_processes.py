import os
import signal
import subprocess
import sys

import psutil
import pytest
from support.processes import alive, wait_until

from kfp_finetune.core.processes import forked_map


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
        from kfp_finetune.core.processes import forked_map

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
