"""The few requests of the OCI distribution protocol that pushing an image takes.

oras has them too, but it reads each layer into memory, and sleeps for minutes on a wrong password.
"""

import base64
import json
import os
import re
from collections.abc import Callable, Iterator
from typing import Any
from urllib.request import parse_http_list, parse_keqv_list

import httpx2

from kfp_finetune.core.locations import OciLocation
from kfp_finetune.errors import SourceError, TransferError
from kfp_finetune.storage.transfer.retries import with_retries

INDEX = "application/vnd.oci.image.index.v1+json"
MANIFEST = "application/vnd.oci.image.manifest.v1+json"
_DOCKER = "application/vnd.docker.distribution.manifest"
_ANY_MANIFEST = f"{INDEX}, {MANIFEST}, {_DOCKER}.v2+json, {_DOCKER}.list.v2+json"
_SECONDS = 600
"""A registry may take minutes to move a large layer into its storage."""

Content = Callable[[], Iterator[bytes]]


class OciClient:
    """One repository. As in Docker, only a registry on this machine is spoken to without TLS."""

    def __init__(self, location: OciLocation) -> None:
        self._location = location
        host = location.registry
        is_local = bool(re.fullmatch(r"(localhost|127(\.\d+){3})(:\d+)?", host))
        host = "registry-1.docker.io" if host == "docker.io" else host
        self._root = httpx2.URL(f"http{'s' * (not is_local)}://{host}/v2/{location.repository}/")
        self._client = httpx2.Client(timeout=_SECONDS, trust_env=not is_local)
        self._authorization: dict[str, str] = {}

    def manifest(self, tag: str) -> dict[str, Any] | None:
        """Return what a tag names, if it exists."""
        response = self._request(
            "GET", f"manifests/{tag}", {"Accept": _ANY_MANIFEST}, may_lack=True
        )
        return None if response.status_code == 404 else dict(response.json())

    def require_push(self) -> None:
        """Raise unless the credentials may push, which an upload that is given up shows."""
        place = self._request("POST", "blobs/uploads/").headers["Location"]
        self._send("DELETE", self._root.join(place), {}, None)

    def push_blob(self, digest: str, size: int, content: Content) -> None:
        """Upload a layer or a config, unless the repository has it."""

        def upload() -> None:
            place = self._root.join(self._once("POST", "blobs/uploads/").headers["Location"])
            headers = {"Content-Type": "application/octet-stream", "Content-Length": str(size)}
            self._once("PUT", place.copy_merge_params({"digest": digest}), headers, content)

        if self._request("HEAD", f"blobs/{digest}", may_lack=True).status_code == 404:
            with_retries(upload)

    def push_manifest(self, reference: str, manifest: bytes) -> None:
        """Store a manifest or an index under its digest or a tag."""
        headers = {"Content-Type": json.loads(manifest)["mediaType"]}
        headers["Content-Length"] = str(len(manifest))
        self._request("PUT", f"manifests/{reference}", headers, lambda: iter([manifest]))

    def _request(self, *request: Any, may_lack: bool = False) -> httpx2.Response:
        return with_retries(lambda: self._once(*request, may_lack=may_lack))

    def _once(
        self,
        method: str,
        path: str | httpx2.URL,
        headers: dict[str, str] | None = None,
        content: Content | None = None,
        *,
        may_lack: bool = False,
    ) -> httpx2.Response:
        request = (method, self._root.join(path), headers or {}, content)
        response = self._send(*request)
        if response.status_code == 401:  # There is no token yet, or it has expired.
            self._log_in(response.headers.get("WWW-Authenticate", ""))
            response = self._send(*request)
        status = response.status_code
        is_elsewhere = method == "HEAD" and response.is_redirect  # A blob may lie in a bucket.
        if response.is_success or is_elsewhere or (status == 404 and may_lack):
            return response
        if status in (401, 403):
            raise self._refusal(status)
        codes = ", ".join(re.findall(r'"code": ?"(\w+)"', response.text))
        kind = TransferError if status >= 500 or status in (408, 429) else SourceError
        raise kind(f"The registry answered HTTP {status} {codes} for {self._location}.")

    def _send(
        self, method: str, url: httpx2.URL, headers: dict[str, str], content: Content | None
    ) -> httpx2.Response:
        # An upload may go to another host, such as a bucket's, which must not get the credentials.
        own = self._authorization if url.netloc == self._root.netloc else {}
        try:
            body = content() if content else None
            return self._client.request(method, url, headers=headers | own, content=body)
        except httpx2.HTTPError as error:
            raise TransferError(
                f"Cannot reach the registry of {self._location} ({type(error).__name__}). It must "
                "speak HTTPS, with a certificate that is trusted here; see ca_bundle."
            ) from None

    def _log_in(self, challenge: str) -> None:
        scheme, _, rest = challenge.partition(" ")
        basic = self._credentials()
        if scheme.lower() != "bearer":
            self._authorization = basic
            return
        asked = parse_keqv_list(parse_http_list(rest))
        query = {"service": asked.get("service", "")}
        query["scope"] = f"repository:{self._location.repository}:pull,push"
        self._authorization = {}
        response = self._send("GET", httpx2.URL(asked["realm"], params=query), basic, None)
        if response.status_code >= 500:
            raise TransferError(f"The token service of {self._location} is failing.")
        if not response.is_success:
            raise self._refusal(response.status_code)
        token = response.json().get("token") or response.json().get("access_token")
        self._authorization = {"Authorization": f"Bearer {token}"}

    def _credentials(self) -> dict[str, str]:
        """Take them from the environment, or else from ``docker login`` and its helpers."""
        user, password = (os.environ.get(f"OCI_{n}", "").strip() for n in ("USERNAME", "PASSWORD"))
        if password:
            pair = base64.b64encode(f"{user}:{password}".encode()).decode()
            return {"Authorization": f"Basic {pair}"}
        from oras.auth.basic import BasicAuth
        from oras.container import Container

        host, saved = self._location.registry, BasicAuth()
        named = "https://index.docker.io/v1/" if host == "docker.io" else host
        saved.load_configs(Container(self._location.repository, registry=named))
        return dict(saved.get_auth_header()) if getattr(saved, "_basic_auth", None) else {}

    def _refusal(self, status: int) -> SourceError:
        return SourceError(
            f"The registry refuses to write {self._location} (HTTP {status}). Set OCI_USERNAME and "
            "OCI_PASSWORD to an account that may push to it, or run docker login."
        )
