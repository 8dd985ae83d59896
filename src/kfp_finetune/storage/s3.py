"""Objects in S3, or in a server that speaks its protocol."""

import errno
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, BinaryIO

import s3fs
from botocore.exceptions import (
    BotoCoreError,
    NoCredentialsError,
    ParamValidationError,
    PartialCredentialsError,
    ProfileNotFound,
)

from kfp_finetune.errors import SourceError, TransferError
from kfp_finetune.locations import S3Location
from kfp_finetune.settings import StorageSettings
from kfp_finetune.storage.remote import Remote

_BLOCK_BYTES = 32 << 20
_CREDENTIALS_ADVICE = (
    "AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY (on a cluster: keys of the Secret that "
    "s3_secret names)"
)


class S3Objects(Remote):
    """An object, or the objects under a prefix, as they are now."""

    def __init__(self, location: S3Location, settings: StorageSettings) -> None:
        self._location = location
        self._options: dict[str, Any] = {
            "endpoint_url": settings.s3_endpoint or None,
            # botocore reads AWS_DEFAULT_REGION by itself, but not AWS_REGION.
            "client_kwargs": {"region_name": settings.s3_region or os.getenv("AWS_REGION") or None},
            "use_listings_cache": False,
            "skip_instance_cache": True,
        }
        with self._explained():
            try:
                self._objects = self._list()
            except NoCredentialsError:
                self._options["anon"] = True  # The bucket may be public.
                self._objects = self._list()
        self.names = sorted(self._objects)

    def key(self, names: list[str]) -> dict[str, Any]:
        versions = {
            name: [self._objects[name]["ETag"], self._objects[name]["size"]] for name in names
        }
        return {"uri": str(self._location), "files": versions}

    def append(self, name: str, file: BinaryIO) -> None:
        listed = self._objects[name]
        with self._explained(), self._client.open(listed["name"], cache_type="none") as source:
            # s3fs asks for each block on condition that the ETag is still the one it opened.
            if source.details["ETag"] != listed["ETag"]:
                raise OSError(errno.EBUSY, "the object was replaced during the download")
            source.seek(file.tell())
            shutil.copyfileobj(source, file, _BLOCK_BYTES)

    def _list(self) -> dict[str, dict[str, Any]]:
        self._client = s3fs.S3FileSystem(**self._options)
        path = f"{self._location.bucket}/{self._location.key}".rstrip("/")
        if self._location.key:
            try:
                info = self._client.info(path)
                if info["type"] == "file" and info["size"]:
                    return {path.rpartition("/")[2]: info}
            except (FileNotFoundError, PermissionError):
                pass  # Listing says which it is, and a policy may allow the prefix alone.
        found = {
            name.removeprefix(f"{path}/") if name != path else path.rpartition("/")[2]: info
            for name, info in self._client.find(path, detail=True).items()
            if info["type"] == "file" and not name.endswith("/")
        }
        if not found:
            self._client.call_s3("list_objects_v2", Bucket=self._location.bucket, MaxKeys=1)
            raise FileNotFoundError(path)
        return found

    @contextmanager
    def _explained(self) -> Iterator[None]:
        """Turn the client's errors into ours. Theirs can quote a key id, so none is chained."""
        try:
            yield
        except FileNotFoundError:
            raise SourceError(
                f"Nothing is stored at {self._location}. Check the bucket and the key, and "
                "s3_endpoint if the bucket is not on AWS."
            ) from None
        except (PermissionError, PartialCredentialsError):
            problem = (
                "No credentials were found" if self._options.get("anon") else "Access is denied"
            )
            raise SourceError(
                f"{problem} for {self._location}. Set {_CREDENTIALS_ADVICE} to a key that may "
                "list and read it, and check s3_endpoint and s3_region."
            ) from None
        except (ValueError, ProfileNotFound, ParamValidationError) as error:
            raise SourceError(
                f"Cannot ask for {self._location} ({error}). Check s3_endpoint and s3_region, "
                "and the AWS_* variables that stand in for them."
            ) from None
        except (BotoCoreError, OSError) as error:
            number = getattr(error, "errno", None)
            if number in (errno.ENOSPC, errno.EDQUOT):
                raise
            if number == errno.EINVAL:
                raise SourceError(
                    f"The server refused the request for {self._location} ({error}). "
                    "Check s3_endpoint and s3_region."
                ) from None
            raise TransferError(
                f"Cannot read {self._location} ({error}). Check the network and s3_endpoint, "
                "and run again; the download continues where it stopped."
            ) from None
