"""A lock in a bucket: an object that its holder keeps changing.

Whoever sees it stand still for :data:`EXPIRY_SECONDS` takes it over, with a conditional write. Only
changes count, never times, so no clocks need agree.
"""

import contextlib
import threading
import time
import uuid
from collections.abc import Callable, Iterator

from kfp_finetune.core.logs import log
from kfp_finetune.core.processes import in_background
from kfp_finetune.errors import FinetuneError, StoreError
from kfp_finetune.storage.bucket import Bucket

EXPIRY_SECONDS = 30.0


class Lease:
    """``owner`` names a disk whose own lock the caller holds: a lease in that name is dead."""

    def __init__(self, bucket: Bucket, name: str, owner: str) -> None:
        self._bucket, self._name, self._owner = bucket, name, owner.encode()

    @contextlib.contextmanager
    def held(self, on_loss: Callable[[], None]) -> Iterator[None]:
        """Wait for the lease, and keep it."""
        self._acquire()

        def keep(done: threading.Event) -> None:
            while not done.wait(EXPIRY_SECONDS / 10):
                try:
                    self.renew()
                except StoreError as error:
                    log.error("%s", error)
                    return on_loss()
                except FinetuneError:
                    continue

        try:
            with in_background(keep):
                yield
        finally:
            with contextlib.suppress(FinetuneError):
                self.renew()
                self._bucket.delete([self._name])

    def renew(self) -> None:
        """Make sure that the lease is ours, and will be for a while."""
        while True:
            content, version = self._bucket.read_version(self._name)
            if not (content or b"").startswith(self._owner):
                raise StoreError(
                    f"Another run took over {self._bucket / self._name} while this one could not "
                    "reach the bucket. Run again to use its result."
                )
            if self._take(version):
                return

    def _acquire(self) -> None:
        seen, since = None, time.monotonic()
        while True:
            content, version = self._bucket.read_version(self._name)
            is_free = content is None or content.startswith(self._owner)
            if not is_free and seen is None:
                log.info("Waiting for another run that holds %s", self._bucket / self._name)
            if content != seen:
                seen, since = content, time.monotonic()
            if (is_free or time.monotonic() - since > EXPIRY_SECONDS) and self._take(version):
                return
            time.sleep(EXPIRY_SECONDS / 30)

    def _take(self, version: str) -> bool:
        content = b"%s %s" % (self._owner, uuid.uuid4().hex.encode())
        return self._bucket.write_if(self._name, content, version)
