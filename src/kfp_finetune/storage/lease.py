"""A lease: a lock in a bucket that expires when its holder dies.

Two runs on different machines must not build the same entry at once. S3 has no locks, and nothing
would release one after its holder was killed. So the lock is an object, ``<owner> <random token>``,
which the holder must keep rewriting:

- Every write is conditional on the ETag that was just read (compare-and-swap), so only one of two
  competing writers succeeds.
- The holder writes a new token ten times per :data:`EXPIRY_SECONDS`, and deletes the object when it
  is done.
- A waiter polls the object, and takes it over when it is absent or has not changed for
  :data:`EXPIRY_SECONDS`. It measures that on its own clock, so the machines' clocks need not agree.

A holder that cannot reach the bucket for that long may lose the lease while it is still working.
Its next renewal finds another owner and calls ``on_loss``, which stops the step. The store also
renews the lease just before it commits an entry, so the loser commits nothing.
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
    """The lease in the object ``name``.

    ``owner`` identifies this machine's disk. The caller holds the matching file lock on that disk,
    so an existing lease with the same owner was left by a dead process and is taken at once.
    """

    def __init__(self, bucket: Bucket, name: str, owner: str) -> None:
        self._bucket = bucket
        self._name = name
        self._owner = owner.encode()

    @contextlib.contextmanager
    def held(self, on_loss: Callable[[], None]) -> Iterator[None]:
        """Wait for the lease, renew it in a background thread, and release it at the end."""
        self._acquire()

        def keep_renewing(done: threading.Event) -> None:
            while not done.wait(EXPIRY_SECONDS / 10):
                try:
                    self.renew()
                except StoreError as error:
                    log.error("%s", error)
                    return on_loss()
                except FinetuneError:  # The bucket is unreachable; the lease may still be ours.
                    continue

        try:
            with in_background(keep_renewing):
                yield
        finally:
            with contextlib.suppress(FinetuneError):
                self.renew()  # Raises, and so skips the deletion, if the lease is another run's.
                self._bucket.delete([self._name])

    def renew(self) -> None:
        """Extend the lease, or raise ``StoreError`` if another run has taken it over."""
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
        last_content = None
        unchanged_since = time.monotonic()
        while True:
            content, version = self._bucket.read_version(self._name)
            is_free = content is None or content.startswith(self._owner)
            if not is_free and last_content is None:
                log.info("Waiting for another run that holds %s", self._bucket / self._name)
            if content != last_content:
                last_content = content
                unchanged_since = time.monotonic()
            has_expired = time.monotonic() - unchanged_since > EXPIRY_SECONDS
            if (is_free or has_expired) and self._take(version):
                return
            time.sleep(EXPIRY_SECONDS / 30)

    def _take(self, version: str) -> bool:
        content = b"%s %s" % (self._owner, uuid.uuid4().hex.encode())
        return self._bucket.write_if(self._name, content, version)
