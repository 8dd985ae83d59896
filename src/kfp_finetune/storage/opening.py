"""Opening the right kind of store."""

from pathlib import Path

from kfp_finetune.core.locations import S3Location, parse_location
from kfp_finetune.errors import SourceError
from kfp_finetune.settings import StorageSettings
from kfp_finetune.storage.folder_store import FolderStore
from kfp_finetune.storage.roots import named_bucket
from kfp_finetune.storage.store import Store


def open_store(
    settings: StorageSettings | None = None, location: str = "", mirror: Path | None = None
) -> Store:
    """Open a store.

    Args:
        settings: The store's claim, and how S3 is reached.
        location: A folder or an ``s3://`` prefix. By default it is the store of this machine or
            pod, which ``KFP_FINETUNE_STORE`` may name.
        mirror: For a bucket, the folder that holds this machine's copies of its entries.
    """
    found = parse_location(location, "store") if location else named_bucket()
    if found is None or isinstance(found, Path):
        return FolderStore(settings, found)
    if not isinstance(found, S3Location):
        raise SourceError(f"The store is {found}, but it must be a folder or s3://bucket/prefix.")
    from kfp_finetune.storage.bucket_store import BucketStore  # s3fs is slow to import.

    return BucketStore(settings, mirror, found)
