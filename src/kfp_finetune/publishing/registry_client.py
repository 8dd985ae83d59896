"""Kubeflow Model Registry's REST API, in whichever version a server has.

Its Python client knows one version, and its extras conflict with our Hub client.
"""

import os
from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import Any

import httpx2

from kfp_finetune.errors import SourceError, TransferError
from kfp_finetune.storage.transfer.retries import with_retries

Item = dict[str, Any]

_VERSIONS = ("v1", "v1alpha3")
_SECONDS = 60


def properties(values: Mapping[str, str | float]) -> Item:
    """Write text and numbers as ``customProperties``. Empty text is left out: it means a label."""
    return {
        name: {"metadataType": "MetadataStringValue", "string_value": value}
        if isinstance(value, str)
        else {"metadataType": "MetadataDoubleValue", "double_value": value}
        for name, value in values.items()
        if value != ""
    }


def text_property(item: Item, name: str) -> str:
    """Read one of an item's ``customProperties``, or else ""."""
    return str((item.get("customProperties") or {}).get(name, {}).get("string_value", ""))


class RegistryClient:
    """One server. A write is sent once, since it may be carried out though its answer is lost."""

    def __init__(self, url: str) -> None:
        self.url = url.rstrip("/")
        token = os.environ.get("MODEL_REGISTRY_TOKEN", "").strip()
        headers = {"Authorization": f"Bearer {token}"} if token else {}
        self._client = httpx2.Client(headers=headers, timeout=_SECONDS)

    def find(self, path: str, **query: str) -> Item | None:
        """Return the one item that a query names, if it exists."""
        return self._request("GET", f"{self._root}/{path}", may_lack=True, params=query)

    def items(self, path: str) -> Iterator[Item]:
        """Yield the items of a list, from all its pages."""
        query = {"pageSize": "100"}
        while (page := self.find(path, **query)) and page.get("items"):
            yield from page["items"]
            if not page.get("nextPageToken"):
                return
            query["nextPageToken"] = page["nextPageToken"]

    def create(self, path: str, item: Item) -> Item:
        """Add an item, and return it with its id."""
        return self._request("POST", f"{self._root}/{path}", json=item) or {}

    def update(self, path: str, item: Item, **changes: Any) -> None:
        """Change some fields of an item in a list, unless it has those values."""
        if any(item.get(name) != value for name, value in changes.items()):
            self._request("PATCH", f"{self._root}/{path}/{item['id']}", json=changes)

    @cached_property
    def _root(self) -> str:
        for root in (f"{self.url}/api/model_registry/{version}" for version in _VERSIONS):
            listed = f"{root}/registered_models?pageSize=1"
            if with_retries(lambda: self._request("GET", listed, may_lack=True)):  # noqa: B023
                return root
        raise self._no_registry()

    def _request(
        self, method: str, url: str, *, may_lack: bool = False, **given: Any
    ) -> Item | None:
        try:
            response = self._client.request(method, url, **given)
        except httpx2.HTTPError as error:
            cause = type(error).__name__
            raise TransferError(f"Cannot reach the Model Registry {self.url} ({cause}).") from None
        if (status := response.status_code) == 404 and may_lack:
            return None
        if status in (401, 403) or response.is_redirect:  # A gateway redirects to its login page.
            raise SourceError(
                f"The Model Registry {self.url} refuses the request (HTTP {status}). Set "
                "MODEL_REGISTRY_TOKEN to a token that may write to it."
            )
        if not response.is_success:
            # After a conflict, the next attempt finds the item.
            kind = TransferError if status >= 500 or status in (409, 429) else SourceError
            said = " ".join(response.text.split())[:200]
            raise kind(f"The Model Registry {self.url} answered HTTP {status}: {said}")
        try:
            return dict(response.json())
        except (ValueError, TypeError):
            raise self._no_registry() from None

    def _no_registry(self) -> SourceError:
        return SourceError(
            f"registry is {self.url}, where no Model Registry answers. Give the address of its "
            "REST service, without a path, such as http://model-registry-service.kubeflow:8080."
        )
