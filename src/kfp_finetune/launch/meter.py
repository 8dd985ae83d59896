"""Metering the GPU time of all the work that this process has started."""

import contextlib
import threading
import time
from collections.abc import Iterator

from kfp_finetune.core import machine
from kfp_finetune.settings.jobs import ScaleSettings

_lock = threading.Lock()
_seconds = 0.0  # GPU-seconds used until _since.
_gpus = 0  # GPUs held from _since on.
_since = time.monotonic()


def gpu_seconds() -> float:
    """Return the GPU-seconds used so far, including those of running jobs. It is thread-safe."""
    with _lock:
        return _seconds + _gpus * (time.monotonic() - _since)


class Gauge:
    """The number of GPUs that one job holds. They are metered until it is set to 0."""

    def __init__(self) -> None:
        self._held = 0

    def set(self, gpus: int) -> None:
        """Say how many GPUs the job holds from now on."""
        global _seconds, _gpus, _since
        with _lock:
            now = time.monotonic()
            _seconds += _gpus * (now - _since)
            _since = now
            _gpus += gpus - self._held
            self._held = gpus


def local_gpus(settings: ScaleSettings) -> int:
    """Return how many GPUs local work takes. Under auto, each process takes one if it can."""
    if settings.gpus_per_node is not None:
        return settings.gpus_per_node
    return min(settings.processes, machine.gpus())


@contextlib.contextmanager
def using_local_gpus(settings: ScaleSettings) -> Iterator[None]:
    """Meter the GPUs of work that this process does itself, without a job."""
    gauge = Gauge()
    gauge.set(local_gpus(settings))
    try:
        yield
    finally:
        gauge.set(0)
