"""A lease: a lock in a bucket that expires when its holder dies.

Two runs on different machines must not build the same entry at once. S3 has no locks, and nothing
would release one after its holder was killed. So the lock is an object,
``<owner> <id of this acquisition> <random token>``, which the holder must keep rewriting:

- Every write is conditional on the ETag that was just read (compare-and-swap), so only one of two
  competing writers succeeds.
- The holder writes a new token ten times per :data:`EXPIRY_SECONDS`, and deletes the object when it
  is done.
- A waiter polls the object, and takes it over when it is absent or has not changed for
  :data:`EXPIRY_SECONDS`. It counts its own polls, so the machines' clocks need not agree, and the
  time for which the bucket is down does not count against the holder.

A holder that is frozen or cut off for that long may lose the lease while it is still working. So
its process sends no write to any bucket unless the lease was renewed within half that time. The
next renewal finds the loss, fails those writes, and calls ``on_loss``, which stops the step.

Some releases of MinIO ignore ``If-Match`` when the object does not exist. A renewal that was held
up would then succeed after another run had taken the lease over and released it. So on such a
server a takeover leaves an empty object under ``.revoked/``, which a late renewal looks for.
"""

import contextlib
import hashlib
import math
import os
import signal
import threading
import time
import uuid
from collections.abc import Callable, Iterable, Iterator

from kfp_finetune.core.logs import log
from kfp_finetune.core.processes import in_background
from kfp_finetune.errors import FinetuneError, StoreError
from kfp_finetune.storage.bucket import Bucket
from kfp_finetune.storage.transfer.retries import giving_up_if_stopped
from kfp_finetune.storage.transfer.s3_client import write_guards

EXPIRY_SECONDS = 30.0
_POLLS = 30
"""A waiter reads a lease this many times in :data:`EXPIRY_SECONDS`."""


def _stop_step() -> None:
    """Writing on without the lease would mix two runs' files."""
    os.kill(os.getpid(), signal.SIGTERM)


class Lease:
    """The lease in the object ``name``.

    ``owner`` identifies this machine's disk. The caller holds the matching file lock on that disk,
    so an existing lease with the same owner was left by a dead process and is taken at once.
    """

    def __init__(self, bucket: Bucket, name: str, owner: str) -> None:
        self._bucket = bucket.for_leases()
        self._name = name
        self._owner = owner.encode()
        self._id = b""
        self._renewed = (-math.inf, -math.inf)
        self._is_lost = False

    @contextlib.contextmanager
    def held(self, on_loss: Callable[[], None] = _stop_step) -> Iterator[None]:
        """Wait for the lease, renew it in a background thread, and release it at the end.

        If the lease is lost, each later write to a bucket in the block raises ``StoreError``.
        """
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

        write_guards.append(self._is_certain)
        try:
            with in_background(keep_renewing), giving_up_if_stopped():
                yield
        finally:
            write_guards.remove(self._is_certain)
            with contextlib.suppress(FinetuneError):
                self.release()

    def renew(self) -> None:
        """Extend the lease, or raise ``StoreError`` if another run has taken it over."""
        if not self._is_lost and not self._rewrite():
            self._is_lost = True
        if self._is_lost:
            raise self._loss()

    def release(self) -> None:
        """Delete the lease, if it is this owner's."""
        if self._rewrite():
            self._bucket.delete([self._name])

    def _rewrite(self) -> bool:
        """Write a new token, and return False if the object is not this owner's."""
        while True:
            content, version = self._bucket.read_version(self._name)
            if not content or not content.startswith(self._owner):
                return False
            if sent := self._take(version):
                if not self._is_fresh() and self._bucket.read(_revocation(content)) is not None:
                    self._is_lost = True
                self._renewed = sent
                return True

    def _is_fresh(self) -> bool:
        # The monotonic clock stands still while a laptop sleeps, and the other can be set back.
        age = max(time.monotonic() - self._renewed[0], time.time() - self._renewed[1])
        return age < EXPIRY_SECONDS / 2

    def _is_certain(self) -> bool:
        """Return whether the lease is too fresh to have been taken over. Raise if it was."""
        is_fresh = self._is_fresh()
        if self._is_lost:
            raise self._loss()
        return is_fresh

    def _loss(self) -> StoreError:
        return StoreError(
            f"Another run took over {self._bucket / self._name} while this one was suspended or "
            "could not reach the bucket. Run again to continue."
        )

    def _acquire(self) -> None:
        self._id, self._is_lost = uuid.uuid4().hex.encode(), False
        last_content, unchanged = None, 0
        while True:
            content, version = self._bucket.read_version(self._name)
            is_free = content is None or content.startswith(self._owner)
            if not is_free and last_content is None:
                log.info("Waiting for another run that holds %s", self._bucket / self._name)
            unchanged = unchanged + 1 if content == last_content else 0
            last_content = content
            if (is_free or unchanged >= _POLLS) and (sent := self._take(version)):
                if content and not is_free:
                    _revoke(self._bucket, content)
                self._renewed = sent
                return
            time.sleep(EXPIRY_SECONDS / _POLLS)

    def _take(self, version: str) -> tuple[float, float] | None:
        """Write a new token. If that succeeds, return both clocks' times from just before it."""
        content = b" ".join((self._owner, self._id, uuid.uuid4().hex.encode()))
        sent = (time.monotonic(), time.time())
        return sent if self._bucket.write_if(self._name, content, version) else None


def remove_expired(bucket: Bucket, names: Iterable[str]) -> set[str]:
    """Delete those of some leases whose holders are dead, and return the names of the others.

    All are watched together, so that this waits for :data:`EXPIRY_SECONDS` at most once.
    """
    first = {name: bucket.read_version(name) for name in names}
    unchanged = {name for name, (content, _) in first.items() if content is not None}
    live = set()
    for _ in range(_POLLS):
        if unchanged:
            time.sleep(EXPIRY_SECONDS / _POLLS)
            live |= {name for name in unchanged if bucket.read(name) != first[name][0]}
            unchanged -= live
    for name in unchanged:
        # Taking a lease over first makes sure that it has not been renewed at the last moment.
        content, version = first[name]
        if bucket.write_if(name, b"expired %s" % uuid.uuid4().hex.encode(), version):
            _revoke(bucket, content or b"")
            bucket.delete([name])
        else:
            live.add(name)
    return live


def _revoke(bucket: Bucket, content: bytes) -> None:
    # No object has this ETag, so only a server that ignores the condition writes anything.
    bucket.write_if(_revocation(content), b"", f'"{"0" * 32}"')


def _revocation(content: bytes) -> str:
    return f".revoked/{hashlib.sha256(content.rpartition(b' ')[0]).hexdigest()[:24]}"
