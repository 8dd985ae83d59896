"""Downloading from S3, or from an S3-compatible server."""

import errno
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, BinaryIO, TypeVar

from aiohttp import ClientError
from botocore.exceptions import (
    BotoCoreError,
    NoCredentialsError,
    ParamValidationError,
    PartialCredentialsError,
    ProfileNotFound,
)
from botocore.exceptions import ConnectionError as BotoConnectionError
from s3fs.core import S3_RETRYABLE_ERRORS

from kfp_finetune.core.locations import S3Location
from kfp_finetune.core.logs import is_disk_full
from kfp_finetune.errors import SourceError, TransferError
from kfp_finetune.settings import StorageSettings
from kfp_finetune.storage.transfer.remote import Remote, SourceChangedError
from kfp_finetune.storage.transfer.retries import OutageError, with_retries
from kfp_finetune.storage.transfer.s3_client import S3Client

T = TypeVar("T")

BLOCK_BYTES = 32 << 20
FIRST_CONTACT_SECONDS = 60.0
"""How long to wait for a server that has never answered this process. Its address may be wrong."""
_NETWORK_ERRORS = (BotoConnectionError, ClientError, ConnectionError, *S3_RETRYABLE_ERRORS)
_OUTAGE_STATUSES = (408, 429, 500, 502, 503, 504)
_CREDENTIALS_ADVICE = (
    "AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY (on a cluster: keys of the Secret that "
    "s3_secret names)"
)

_endpoints_that_answered: set[str | None] = set()


class S3Objects(Remote):
    """One object, or all objects under a prefix, pinned to their current ETags."""

    def __init__(self, location: S3Location, settings: StorageSettings) -> None:
        self._location = location
        signed = S3Client(settings)

        def list_objects() -> dict[str, dict[str, Any]]:
            self._client = signed
            try:
                return self._list()
            except NoCredentialsError:
                self._client = S3Client(settings, anonymous=True)  # The bucket may be public.
                with translated_errors(location, anonymous=True):
                    return self._list()

        self._objects = request(signed, location, list_objects)
        self.names = sorted(self._objects)

    def key(self, names: list[str]) -> dict[str, Any]:
        versions = {
            name: [self._objects[name]["ETag"], self._objects[name]["size"]] for name in names
        }
        return {"uri": str(self._location), "files": versions}

    def append(self, name: str, file: BinaryIO) -> None:
        if not (listed := self._objects.get(name)):
            raise SourceChangedError.of(f"{self._location}/{name}")
        changed = SourceChangedError.of(f"s3://{listed['name']}")
        with translated_errors(self._location):
            try:
                with self._client.open(listed["name"], cache_type="none") as source:
                    # s3fs reads each block with If-Match, so a later change ends this attempt too.
                    if source.details.get("ETag") != listed["ETag"]:
                        raise changed
                    source.seek(file.tell())
                    shutil.copyfileobj(source, file, BLOCK_BYTES)
            except FileNotFoundError:
                raise changed from None

    def _list(self) -> dict[str, dict[str, Any]]:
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
            bucket, prefix = self._location.bucket, f"{self._location.key}/".lstrip("/")
            self._client.call_s3("list_objects_v2", Bucket=bucket, Prefix=prefix, MaxKeys=1)
            raise FileNotFoundError(path)
        return found


def request(
    client: S3Client, location: S3Location, action: Callable[[], T], *, writing: bool = False
) -> T:
    """Call a function that uses ``client``, with retries, and translate its errors into ours."""

    def once() -> T:
        with translated_errors(location, writing=writing):
            return action()

    is_known = client.endpoint_url in _endpoints_that_answered
    result = with_retries(once, patience=None if is_known else FIRST_CONTACT_SECONDS)
    _endpoints_that_answered.add(client.endpoint_url)
    return result


def error_code(error: BaseException) -> str | None:
    """Return the S3 error code behind an error that s3fs has translated."""
    return _response(error).get("Error", {}).get("Code")  # type: ignore[no-any-return]


def _response(error: BaseException) -> dict[str, Any]:
    return getattr(error.__cause__ or error.__context__, "response", None) or {}


@contextmanager
def translated_errors(
    location: S3Location, *, writing: bool = False, anonymous: bool = False
) -> Iterator[None]:
    """Translate the client's errors into ours, unchained because they can quote a key id."""
    try:
        yield
    except FileNotFoundError as error:
        if writing and error_code(error) != "NoSuchBucket":
            raise TransferError(
                f"A file vanished while it was being copied to or from {location} ({error}). "
                "Another run may have deleted it; run again."
            ) from None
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
            "or give such a role to the pod's ServiceAccount (a job's is service_account). "
            "Also check s3_endpoint and s3_region."
        ) from None
    except (ValueError, ProfileNotFound, ParamValidationError) as error:
        raise SourceError(
            f"Cannot ask for {location} ({error}). Check s3_endpoint and s3_region, "
            "and the AWS_* variables that stand in for them."
        ) from None
    except (BotoCoreError, OSError, *_NETWORK_ERRORS) as error:
        number = getattr(error, "errno", None)
        if is_disk_full(error):
            raise
        if number == errno.EINVAL:
            raise SourceError(
                f"The server refused the request for {location} ({error}). "
                "Check s3_endpoint and s3_region."
            ) from None
        status = _response(error).get("ResponseMetadata", {}).get("HTTPStatusCode")
        is_outage = isinstance(error, _NETWORK_ERRORS) or status in _OUTAGE_STATUSES
        raise (OutageError if is_outage else TransferError)(
            f"Cannot {'reach' if writing else 'read'} {location} ({str(error) or 'timed out'}). "
            f"Check the network and s3_endpoint, and run again; the "
            f"{'run' if writing else 'download'} continues where it stopped."
        ) from None
