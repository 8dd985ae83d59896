"""Where the store is when no caller says."""

import os
from pathlib import Path

from kfp_finetune.core.locations import (
    STORE_MOUNT,
    STORE_VARIABLE,
    S3Location,
    in_step_pod,
    parse_location,
)
from kfp_finetune.errors import SourceError, StoreError


def cache_folder() -> Path:
    """Ours, in the user's cache."""
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "kfp-finetune")


def named_bucket() -> S3Location | None:
    """The prefix in ``KFP_FINETUNE_STORE``, if it holds one."""
    chosen = os.environ.get(STORE_VARIABLE)
    location = parse_location(chosen, STORE_VARIABLE) if chosen else None
    return location if isinstance(location, S3Location) else None


def default_root() -> Path:
    """``KFP_FINETUNE_STORE``, else the mounted claim, else a folder in the user's cache."""
    if chosen := os.environ.get(STORE_VARIABLE):
        root = parse_location(chosen, STORE_VARIABLE)
        if not isinstance(root, Path):
            raise SourceError(f"{STORE_VARIABLE} is {root}, but it must be a folder or s3://.")
        return root
    if STORE_MOUNT.is_dir():
        return STORE_MOUNT
    if in_step_pod():
        raise StoreError(
            f"No volume is mounted at {STORE_MOUNT}, so the next step could not see this one's "
            "work. Call kfp_finetune.components.use_store(task) on every task."
        )
    return cache_folder() / "store"
