"""Finding out, before any training, whether a folder's file system can hold a store or an output.

Both need ``flock``, and both commit by renaming a folder. They do without modes and links.
"""

import os
import shutil
import uuid
from contextlib import suppress
from pathlib import Path

from kfp_finetune.core.logs import is_disk_full
from kfp_finetune.storage.locks import VolumeError, if_free

TRASH = ".trash-"
"""This begins the name of a folder that nothing needs, and that a killed process may leave."""

_MOUNTS = Path("/proc/self/mountinfo")
_LOCAL_LOCK_OPTIONS = {"nolock", "local_lock=all", "local_lock=flock", "nobrl", "localflock"}
"""With these mount options of NFS, SMB and Lustre, the kernel tells the server of no lock."""
_BUCKET_FILE_SYSTEMS = {"fuse", "fuse.gcsfuse", "fuse.s3fs", "fuse.rclone"}
"""Drivers that mount a bucket leave locks to the kernel too. Some give only ``fuse`` as a type."""


def probe_volume(folder: Path) -> None:
    """Try a lock and a folder's renaming in a writable folder.

    Raises:
        VolumeError: if its file system lacks either.
    """
    scratch = folder / f"{TRASH}{uuid.uuid4().hex[:8]}"
    try:
        (scratch / "old").mkdir(parents=True)
        # GCS FUSE renames an empty folder even where it refuses any other.
        (scratch / "old" / "file").touch()
        with if_free(scratch / "lock"):
            pass
        _rename(scratch / "old", scratch / "new", folder)
    except OSError as error:
        # A full disk says nothing about the file system, and pruning must work on one.
        if not is_disk_full(error):
            raise
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def local_lock_cause(folder: Path) -> str | None:
    """Return the mount option or type because of which other nodes may not see a folder's locks.

    No single process can try that out, since such a lock works on its own node.
    """
    with suppress(OSError):
        device = folder.stat().st_dev
        for line in _MOUNTS.read_text(errors="replace").splitlines():
            mount, _, file_system = line.partition(" - ")
            if mount.split()[2] == f"{os.major(device)}:{os.minor(device)}":
                kind, *_, options = file_system.split()
                causes = _LOCAL_LOCK_OPTIONS.intersection(options.split(","))
                return min(causes | (_BUCKET_FILE_SYSTEMS & {kind}), default=None)
    return None


def _rename(old: Path, new: Path, folder: Path) -> None:
    try:
        old.rename(new)
    except OSError as error:
        if is_disk_full(error):
            raise
        raise VolumeError(
            f"The file system of {folder} cannot rename a folder ({error.strerror}), which is how "
            "a result is put into place. Use a disk or NFS. If this is a mounted bucket, give it "
            "as s3://bucket/prefix."
        ) from None
