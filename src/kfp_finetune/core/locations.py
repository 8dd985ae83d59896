"""Where a model, a dataset or an output is: ``hf://``, ``s3://``, ``pvc://`` or a path."""

import os
import re
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import unquote

from kfp_finetune.errors import SettingsError, SourceError

STORE_VARIABLE = "KFP_FINETUNE_STORE"
POD_NAME, POD_UID = "KFP_POD_NAME", "KFP_POD_UID"
"""The variables in which KFP tells a step which pod it is."""
STORE_MOUNT = Path("/mnt/kfp-finetune")
"""Where every step's pod mounts the PersistentVolumeClaim that holds the store."""
OTHER_CLAIMS = Path("/mnt/pvc")
"""Any other claim is expected under this path, in a folder with the claim's name."""
MODEL_CACHE_VARIABLE = "KFP_FINETUNE_MODEL_CACHE"
"""This variable names the folder of a read-only store whose models are used without copying."""
SECRETS_MOUNT = Path("/etc/kfp-finetune/secrets")
"""A step's pod mounts each Secret here as files, in a subfolder for its role, such as hf."""
CA_BUNDLE = Path("/etc/kfp-finetune/ca/ca-bundle.crt")
"""Where a pod mounts the site's own certificate authorities, if there are any."""
CA_VARIABLES = ("SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "AWS_CA_BUNDLE")

PUBLISHED_SCHEME = "published:"
OWN_VERSION = "published"
"""As ``init_adapter``, this word stands for the current version of the run's own name."""

_PUBLISHED = re.compile(
    rf"{PUBLISHED_SCHEME}(?P<name>[A-Za-z0-9][\w.-]{{0,99}})(?:@v?(?P<number>[1-9]\d{{0,8}}))?",
    re.ASCII,
)
_FORMS = "hf://org/name[@revision], s3://bucket/key, pvc://claim/path or a path"
_COPY_SCHEME = re.compile(r"\s*(hf|s3a?)://", re.IGNORECASE)
_OCI = re.compile(
    r"(?P<registry>localhost(:\d+)?|[\w-]+(\.[\w-]+)+(:\d+)?|[\w-]+:\d+)"
    r"/(?P<repository>[a-z0-9]+((\.|__?|-+|/)[a-z0-9]+)*)",
    re.ASCII,
)
_HUB = re.compile(
    r"(?:datasets/)?(?P<repo>\w[\w.-]*(?:/\w[\w.-]*)?)(?:@(?P<revision>refs/\w+/\w+|[^/\s]+))?"
    r"(?:/(?P<path>[^@]*))?",
    re.ASCII,
)


@dataclass(frozen=True)
class HubLocation:
    """A Hugging Face repository, or a file or folder in one."""

    repo: str
    revision: str = "main"
    path: str = ""

    def __str__(self) -> str:
        revision = "" if self.revision == "main" else f"@{self.revision}"
        return f"hf://{self.repo}{revision}/{self.path}".rstrip("/")


@dataclass(frozen=True)
class S3Location:
    """An object, or every object under a prefix."""

    bucket: str
    key: str

    def __str__(self) -> str:
        return f"s3://{self.bucket}/{self.key}".rstrip("/")


@dataclass(frozen=True)
class VolumeLocation:
    """A path on a PersistentVolumeClaim."""

    claim: str
    path: str

    def __str__(self) -> str:
        return f"pvc://{self.claim}/{self.path}".rstrip("/")


@dataclass(frozen=True)
class PublishedLocation:
    """A version of a name in the store. Without a number, it is the current one."""

    name: str
    number: int | None = None

    def __str__(self) -> str:
        return f"{PUBLISHED_SCHEME}{self.name}" + (f"@v{self.number}" if self.number else "")


@dataclass(frozen=True)
class OciLocation:
    """A repository of images in an OCI registry."""

    registry: str
    repository: str

    def __str__(self) -> str:
        return f"oci://{self.registry}/{self.repository}"


Location = HubLocation | S3Location | VolumeLocation | Path


def in_step_pod() -> bool:
    """Whether this is a KFP step on a cluster, whose own disk no other step can see."""
    return POD_NAME in os.environ


def parse_model_location(text: str, setting: str) -> Location | PublishedLocation:
    """Parse the location of a model or an adapter, which may also be a published version."""
    if not text.strip().startswith(PUBLISHED_SCHEME):
        return parse_location(text, setting)
    if not (found := _PUBLISHED.fullmatch(text.strip())):
        raise SourceError(f"{setting} must look like published:NAME or published:NAME@v3.")
    return PublishedLocation(found["name"], int(found["number"]) if found["number"] else None)


def parse_destination(text: str) -> HubLocation | S3Location | OciLocation:
    """Parse the setting ``publish_to``."""
    if text.strip().lower().startswith("oci://"):
        if not (found := _OCI.fullmatch(text.strip()[len("oci://") :].rstrip("/"))):
            raise SourceError(
                "publish_to must look like oci://registry/repository, in lower case and without a "
                "tag: each version gets its own. Credentials go in OCI_USERNAME and OCI_PASSWORD."
            )
        return OciLocation(found["registry"], found["repository"])
    place = parse_location(text, "publish_to") if _COPY_SCHEME.match(text) else None
    if isinstance(place, S3Location) or (
        isinstance(place, HubLocation) and place == HubLocation(place.repo)
    ):
        return place
    raise SettingsError(
        "publish_to must be s3://bucket/prefix, hf://org/name or oci://registry/repository."
    )


def parse_location(text: str, setting: str) -> Location:
    """Parse a location without accessing it. Error messages call it ``setting``."""
    if not text.strip():
        raise SourceError(f"{setting} is empty; give {_FORMS}.")
    if text.strip().startswith(PUBLISHED_SCHEME):
        raise SourceError(
            f"{setting} starts with {PUBLISHED_SCHEME}, which names only a model or an adapter; "
            f"give {_FORMS}."
        )
    match = re.fullmatch(r"\s*(\w[\w+.-]*)://(.*?)/*\s*", text, re.DOTALL)
    if not match:
        return Path(os.path.abspath(os.path.expanduser(text)))
    scheme, rest = match[1].lower(), match[2]
    host, _, path = rest.partition("/")

    # These errors do not repeat the text: a URL may carry a password or a signature.
    if scheme == "file" and not host:
        return Path(unquote(rest))
    if scheme == "hf":
        if hub := _HUB.fullmatch(rest):
            return HubLocation(hub["repo"], unquote(hub["revision"] or "main"), hub["path"] or "")
        raise SourceError(f"{setting} must look like hf://org/name or hf://org/name@revision.")
    if scheme in ("s3", "s3a"):
        if re.fullmatch(r"[\w.-]+", host):
            return S3Location(host, path)
        raise SourceError(
            f"{setting} must look like s3://bucket/key. The server goes in s3_endpoint, and "
            "credentials in AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY."
        )
    if scheme == "pvc":
        if re.fullmatch(r"[a-z0-9][a-z0-9.-]*", host) and ".." not in path.split("/"):
            return VolumeLocation(host, path.lstrip("/"))
        raise SourceError(f"{setting} must look like pvc://claim/path, without '..'.")
    raise SourceError(f"{setting} starts with {scheme}://, which is not supported; give {_FORMS}.")
