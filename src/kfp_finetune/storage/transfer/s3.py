"""Downloading from S3, or from an S3-compatible server."""

import errno
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, BinaryIO

import s3fs
from aiohttp import ClientError
from botocore.exceptions import (
    BotoCoreError,
    NoCredentialsError,
    ParamValidationError,
    PartialCredentialsError,
    ProfileNotFound,
)

from kfp_finetune.core.locations import S3Location
from kfp_finetune.errors import SourceError, TransferError
from kfp_finetune.settings import StorageSettings
from kfp_finetune.storage.transfer.remote import Remote

BLOCK_BYTES = 32 << 20
_CREDENTIALS_ADVICE = (
    "AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY (on a cluster: keys of the Secret that "
    "s3_secret names)"
)


class S3Objects(Remote):
    """One object, or all objects under a prefix, pinned to their current ETags."""

    def __init__(self, location: S3Location, settings: StorageSettings) -> None:
        self._location = location
        self._options = client_options(settings)
        with translated_errors(location):
            try:
                self._objects = self._list()
            except NoCredentialsError:
                self._options["anon"] = True  # The bucket may be public.
                with translated_errors(location, anonymous=True):
                    self._objects = self._list()
        self.names = sorted(self._objects)

    def key(self, names: list[str]) -> dict[str, Any]:
        versions = {
            name: [self._objects[name]["ETag"], self._objects[name]["size"]] for name in names
        }
        return {"uri": str(self._location), "files": versions}

    def append(self, name: str, file: BinaryIO) -> None:
        listed = self._objects[name]
        with (
            translated_errors(self._location),
            self._client.open(listed["name"], cache_type="none") as source,
        ):
            # s3fs reads each block with If-Match, so a later change of the object fails too.
            if source.details["ETag"] != listed["ETag"]:
                raise OSError(errno.EBUSY, "the object was replaced during the download")
            source.seek(file.tell())
            shutil.copyfileobj(source, file, BLOCK_BYTES)

    def _list(self) -> dict[str, dict[str, Any]]:
        self._client = s3fs.S3FileSystem(**self._options)
        path = f"{self._location.bucket}/{self._location.key}".rstrip("/")
        if self._location.key:
            try:
                info = self._client.info(path)
                if info["type"] == "file" and info["size"]:
                    return {path.rpartition("/")[2]: info}
            except (FileNotFoundError, PermissionError):
                pass  # It may be a prefix, and a policy may allow only listing that.
        found = {
            name.removeprefix(f"{path}/") if name != path else path.rpartition("/")[2]: info
            for name, info in self._client.find(path, detail=True).items()
            if info["type"] == "file" and not name.endswith("/")
        }
        if not found:
            # If the server refuses the listing, report that rather than an empty prefix.
            self._client.call_s3("list_objects_v2", Bucket=self._location.bucket, MaxKeys=1)
            raise FileNotFoundError(path)
        return found


def client_options(settings: StorageSettings) -> dict[str, Any]:
    """Return the arguments for an ``s3fs.S3FileSystem`` that caches nothing."""
    return {
        "endpoint_url": settings.s3_endpoint or None,
        # botocore reads AWS_DEFAULT_REGION by itself, but not AWS_REGION.
        "client_kwargs": {"region_name": settings.s3_region or os.getenv("AWS_REGION") or None},
        "use_listings_cache": False,
        "skip_instance_cache": True,
    }


@contextmanager
def translated_errors(
    location: S3Location, *, writing: bool = False, anonymous: bool = False
) -> Iterator[None]:
    """Translate the client's errors into ours, unchained because they can quote a key id."""
    try:
        yield
    except FileNotFoundError:
        what = f"There is no bucket for {location}. Create it, or check"
        if not writing:
            what = f"Nothing is stored at {location}. Check the bucket and the key, and"
        raise SourceError(f"{what} s3_endpoint if the bucket is not on AWS.") from None
    except (PermissionError, PartialCredentialsError, NoCredentialsError) as error:
        has_none = anonymous or isinstance(error, NoCredentialsError)
        raise SourceError(
            f"{'No credentials were found' if has_none else 'Access is denied'} for {location}. "
            f"Set {_CREDENTIALS_ADVICE} to a key that may "
            f"{'list, read, write and delete there' if writing else 'list and read it'}, "
            "and check s3_endpoint and s3_region."
        ) from None
    except (ValueError, ProfileNotFound, ParamValidationError) as error:
        raise SourceError(
            f"Cannot ask for {location} ({error}). Check s3_endpoint and s3_region, "
            "and the AWS_* variables that stand in for them."
        ) from None
    except (BotoCoreError, ClientError, OSError) as error:
        number = getattr(error, "errno", None)
        if number in (errno.ENOSPC, errno.EDQUOT):
            raise
        if number == errno.EINVAL:
            raise SourceError(
                f"The server refused the request for {location} ({error}). "
                "Check s3_endpoint and s3_region."
            ) from None
        raise TransferError(
            f"Cannot {'reach' if writing else 'read'} {location} ({error}). Check the network and "
            f"s3_endpoint, and run again; the {'run' if writing else 'download'} continues where "
            "it stopped."
        ) from None
