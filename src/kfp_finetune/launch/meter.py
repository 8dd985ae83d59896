"""The GPU time of all the work that this process has started."""

import contextlib
import threading
import time
from collections.abc import Iterator

from kfp_finetune.core import machine
from kfp_finetune.settings.jobs import ScaleSettings

_lock = threading.Lock()
_seconds, _gpus, _since = 0.0, 0, time.monotonic()


def gpu_seconds() -> float:
    """The total so far, which grows while a job runs. Any thread may ask."""
    with _lock:
        return _seconds + _gpus * (time.monotonic() - _since)


class Gauge:
    """The GPUs that one job holds. They count towards the total until it is set to 0."""

    def __init__(self) -> None:
        self._held = 0

    def set(self, gpus: int) -> None:
        """Say how many GPUs the job holds from now on."""
        global _seconds, _gpus, _since
        with _lock:
            now = time.monotonic()
            _seconds, _since = _seconds + _gpus * (now - _since), now
            _gpus, self._held = _gpus + gpus - self._held, gpus


def local_gpus(settings: ScaleSettings) -> int:
    """The GPUs that work on this machine takes. Under auto, each process takes one if it can."""
    if settings.gpus_per_node is not None:
        return settings.gpus_per_node
    return min(settings.processes, machine.gpus())


@contextlib.contextmanager
def using_local_gpus(settings: ScaleSettings) -> Iterator[None]:
    """Count the GPUs of work that this process does itself, without a job."""
    gauge = Gauge()
    gauge.set(local_gpus(settings))
    try:
        yield
    finally:
        gauge.set(0)
