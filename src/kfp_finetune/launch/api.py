"""A small Kubernetes API client that works on plain JSON, and retries through an outage."""

import json
import os
import re
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import urllib3
from kubernetes import client, config

from kfp_finetune.core.logs import duration, log
from kfp_finetune.errors import ClusterError

Object = dict[str, Any]

_OWN_NAMESPACE = Path("/var/run/secrets/kubernetes.io/serviceaccount/namespace")
# A token that has just been rotated gives 401. The client reports a TLS failure as status 0.
_TRANSIENT = (0, 401, 408, 429, 500, 502, 503, 504)


@dataclass(frozen=True)
class Resource:
    """A namespaced kind of object."""

    api_version: str
    plural: str

    @property
    def group(self) -> str:
        """The API group, which is empty for the core API."""
        return self.api_version.rpartition("/")[0]

    @property
    def root(self) -> str:
        """The URL path of the API group and version."""
        return f"/apis/{self.api_version}" if self.group else f"/api/{self.api_version}"


PODS = Resource("v1", "pods")
SERVICES = Resource("v1", "services")
EVENTS = Resource("v1", "events")
CLAIMS = Resource("v1", "persistentvolumeclaims")
JOBS = Resource("batch/v1", "jobs")
NETWORK_POLICIES = Resource("networking.k8s.io/v1", "networkpolicies")
EXPERIMENTS = Resource("kubeflow.org/v1beta1", "experiments")


def owned_by(owner: Object) -> list[Object]:
    """Return the ``ownerReferences`` that have an object deleted together with ``owner``."""
    name = {key: owner["metadata"][key] for key in ("name", "uid")}
    return [{key: owner[key] for key in ("apiVersion", "kind")} | name]


class Refused(ClusterError):
    """The API server answered with an error status."""

    def __init__(self, status: int, reason: str) -> None:
        super().__init__(f"Kubernetes refused (HTTP {status}): {reason}")
        self.status, self.reason = status, reason


class Api:
    """One namespace of the cluster that this pod is in, or that the kubeconfig names."""

    def __init__(self, namespace: str = "", *, account: str = "", patience: float = 1800) -> None:
        """``account`` is a ServiceAccount to impersonate; ``patience`` is the seconds to retry."""
        self.patience = patience
        configuration = client.Configuration()
        try:
            if _OWN_NAMESPACE.exists():
                config.load_incluster_config(configuration)
                self.namespace = namespace or _OWN_NAMESPACE.read_text().strip()
            else:
                path = os.environ.get("KUBECONFIG")
                config.load_kube_config(path, client_configuration=configuration)
                context = config.list_kube_config_contexts(path)[1]["context"]
                self.namespace = namespace or context.get("namespace", "default")
        except config.ConfigException as error:
            raise ClusterError(
                f"No cluster is configured ({error}). Set KUBECONFIG, as for kubectl."
            ) from None
        configuration.retries = False
        self._client = client.ApiClient(configuration)
        if account:
            user = f"system:serviceaccount:{self.namespace}:{account}"
            self._client.set_default_header("Impersonate-User", user)

    def get(self, resource: Resource, name: str) -> Object | None:
        """Return an object, or None if it does not exist."""
        found = self._unless_missing("GET", f"{self._path(resource)}/{name}")
        return json.loads(found) if found else None

    def find(self, resource: Resource, **selectors: str) -> list[Object]:
        """List the objects that match a ``labelSelector`` or ``fieldSelector``."""
        return list(json.loads(self._call("GET", self._path(resource), selectors))["items"])

    def create(self, resource: Resource, body: Object, *, dry_run: bool = False) -> Object:
        """Create an object, with strict validation so that no unknown field is silently dropped."""
        query = {"fieldValidation": "Strict"} | ({"dryRun": "All"} if dry_run else {})
        return dict(json.loads(self._call("POST", self._path(resource), query, body)))

    def create_once(self, resource: Resource, body: Object) -> Object | None:
        """Create an object, or return the one of its name, which is None if that has just gone.

        A retried request finds its own object there if only the first answer was lost.
        """
        try:
            return self.create(resource, body)
        except Refused as refusal:
            if refusal.status != 409:
                raise
        return self.get(resource, body["metadata"]["name"])

    def warnings(self, resource: Resource, body: Object) -> list[str]:
        """Return the server's warnings from a dry run of creating an object."""
        response = self._request_with_retries("POST", self._path(resource), {"dryRun": "All"}, body)
        # Each header is: 299 - "text", with quotes inside it escaped.
        quoted = re.findall(r'"((?:[^"\\]|\\.)*)"', response.headers.get("Warning", ""))
        return [re.sub(r"\\(.)", r"\1", text) for text in quoted]

    def patch(self, resource: Resource, name: str, body: Object) -> Object:
        """Apply a JSON merge patch to an object."""
        path = f"{self._path(resource)}/{name}"
        return dict(json.loads(self._call("PATCH", path, {"fieldValidation": "Strict"}, body)))

    def delete(self, resource: Resource, name: str) -> None:
        """Delete an object and what it owns; by default a Job's pods would be left running."""
        query = {"propagationPolicy": "Background"}
        self._unless_missing("DELETE", f"{self._path(resource)}/{name}", query)

    def log(self, pod: str, **options: object) -> str | None:
        """Return a pod's log, or None if it has none yet or its node cannot be reached."""
        try:
            found = self._request("GET", f"{self._path(PODS)}/{pod}/log", options, None).data
        except (Refused, urllib3.exceptions.HTTPError):
            return None
        return bytes(found).decode(errors="replace")

    def serves(self, resource: Resource) -> bool:
        """Return whether the cluster has this resource, in this version."""
        listed = json.loads(self._unless_missing("GET", resource.root) or "{}")
        return any(each["name"] == resource.plural for each in listed.get("resources", []))

    def may(self, verb: str, resource: Resource) -> bool:
        """Return whether RBAC allows the caller a verb on a resource."""
        plural, _, part = resource.plural.partition("/")
        attributes = {"group": resource.group, "resource": plural, "subresource": part}
        review = {
            "spec": {
                "resourceAttributes": {"namespace": self.namespace, "verb": verb, **attributes}
            }
        }
        path = "/apis/authorization.k8s.io/v1/selfsubjectaccessreviews"
        return bool(json.loads(self._call("POST", path, {}, review))["status"]["allowed"])

    def _path(self, resource: Resource) -> str:
        return f"{resource.root}/namespaces/{self.namespace}/{resource.plural}"

    def _unless_missing(self, method: str, path: str, query: Object | None = None) -> bytes | None:
        try:
            return self._call(method, path, query or {})
        except Refused as refusal:
            if refusal.status == 404:
                return None
            raise

    def _call(self, method: str, path: str, query: Object, body: Object | None = None) -> bytes:
        return bytes(self._request_with_retries(method, path, query, body).data)

    def _request_with_retries(
        self, method: str, path: str, query: Object, body: Object | None
    ) -> Any:
        started = time.monotonic()
        pause = 0.0
        while True:
            try:
                return self._request(method, path, query, body)
            except (Refused, urllib3.exceptions.HTTPError) as error:
                if isinstance(error, Refused) and error.status not in _TRANSIENT:
                    raise
                if (waited := time.monotonic() - started) >= self.patience:
                    raise ClusterError(
                        f"The Kubernetes API has not answered for {duration(waited)} ({error})."
                    ) from None
            if not pause:
                log.warning("The Kubernetes API does not answer; trying again.")
            pause = min(10, max(0.5, pause * 2))
            time.sleep(pause)

    def _request(self, method: str, path: str, query: Object, body: Object | None) -> Any:
        content_type = "application/merge-patch+json" if method == "PATCH" else "application/json"
        try:
            # The underscored arguments come from the client's code generator, which is why
            # pyproject.toml bounds its version.
            response = self._client.call_api(
                path,
                method,
                query_params=list(query.items()),
                header_params={"Content-Type": content_type},
                body=body,
                auth_settings=["BearerToken"],
                _return_http_data_only=True,
                _preload_content=False,
                _request_timeout=(5, 30),
            )
        except client.ApiException as error:
            try:
                reason = json.loads(error.body)["message"]
            except (TypeError, ValueError, KeyError):
                reason = error.reason
            raise Refused(error.status, reason) from None
        response.read(cache_content=True)  # Read here, so that a broken body is retried too.
        return response
