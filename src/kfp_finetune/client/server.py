"""The requests that we make to a KFP server, through KFP's own client."""

import contextlib
import io
import json
import os
import re
import tempfile
import warnings
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import urlencode

import kfp
import kfp_server_api
import urllib3

from kfp_finetune.core.credentials import KFP_TOKEN
from kfp_finetune.core.hashing import sha256_of
from kfp_finetune.core.version import __version__
from kfp_finetune.errors import ClusterError, SettingsError
from kfp_finetune.pipelines import compile_pipeline

T = TypeVar("T")

OLDEST = (2, 15)
_IN_CLUSTER = "http://ml-pipeline.kubeflow.svc.cluster.local:8888"


class _Client(kfp.Client):  # type: ignore[misc]
    def get_kfp_healthz(self, sleep_duration: int = 0) -> Any:
        """Ask once. KFP's method tries five times, and reports a refused token as a timeout."""
        return self._healthz_api.healthz_service_get_healthz()


class Server:
    """One namespace of a KFP server."""

    def __init__(
        self, host: str | None, namespace: str | None, token: str | None, **options: Any
    ) -> None:
        self._host = host or os.environ.get("KF_PIPELINES_ENDPOINT")
        if not self._host and "KUBERNETES_SERVICE_HOST" not in os.environ:
            raise SettingsError(
                "host is not set. Give KFP's address, as http://localhost:8080 after kubectl "
                "port-forward -n kubeflow svc/ml-pipeline-ui 8080:80."
            )
        token = (token or os.environ.get(KFP_TOKEN, "")).strip() or None
        # With a token and no host, KFP's client would ask localhost.
        self._host = self._host or (_IN_CLUSTER if token else None)
        with self._translated_errors():
            self._client = _Client(self._host, existing_token=token, **options)
            health = json.loads(self._get_text("/apis/v2beta1/healthz"))
        self._is_ui = "apiServerReady" in health
        _require_supported_version(health.get("tag_name") or health.get("apiServerTagName") or "")
        self._namespace = None  # A single-user server refuses requests that name a namespace.
        if health.get("multi_user"):
            self._namespace = namespace or self._client.get_user_namespace()
            if not self._namespace:
                raise SettingsError("This KFP has several users. Set namespace to your profile.")
        self._pod_namespace = self._namespace or namespace or "kubeflow"

    def upload(self, pipeline: Any, image: str | None) -> dict[str, str]:
        """Upload a pipeline as a version named by its hash, unless the server already has it."""
        name = f"kfp-finetune-{pipeline.name}"
        client = self._client
        namespace = self._namespace
        with tempfile.TemporaryDirectory() as folder, self._translated_errors():
            compile_pipeline(pipeline, path := Path(folder, "pipeline.yaml"), image)
            version = f"{name}-{__version__}-{sha256_of(path)[:12]}"
            pipeline_id = _retry_on_conflict(
                lambda: (
                    client.get_pipeline_id(name, namespace=namespace)
                    or client.upload_pipeline(str(path), name, namespace=namespace).pipeline_id
                )
            )

            def get_or_upload() -> Any:
                found = client.list_pipeline_versions(pipeline_id, filter=_name_filter(version))
                if found.pipeline_versions:
                    return found.pipeline_versions[0]
                return client.upload_pipeline_version(str(path), version, pipeline_id=pipeline_id)

            chosen = _retry_on_conflict(get_or_upload)
        return {"pipeline_id": pipeline_id, "version_id": chosen.pipeline_version_id}

    def start(
        self,
        version: Mapping[str, str],
        experiment: str,
        name: str,
        parameters: Mapping[str, object],
    ) -> str:
        """Start a run, and return its id."""
        with self._translated_errors():
            where = self._experiment(experiment)
            run = self._client.run_pipeline(where, name, params=dict(parameters), **version)
        return str(run.run_id)

    def schedule(
        self,
        version: Mapping[str, str],
        experiment: str,
        name: str,
        parameters: Mapping[str, object],
        cron: str,
    ) -> str:
        """Create a recurring run that replaces any of the same name, as KFP cannot edit one.

        The old one is only disabled. Deleting it would delete its run in progress, with no exit
        task.
        """
        with self._translated_errors():
            where = self._experiment(experiment)
            earlier = self._recurring(where, name)
            created = self._client.create_recurring_run(
                where,
                name,
                cron_expression=cron,
                max_concurrency=1,
                no_catchup=True,
                params=dict(parameters),
                **version,
            )
            for each in earlier:  # This comes last, so that a refusal leaves the old one running.
                self._client.disable_recurring_run(each)
        return str(created.recurring_run_id)

    def get(self, run_id: str) -> Any:
        """Return the server's description of a run."""
        with self._translated_errors():
            return self._client.get_run(run_id)

    def terminate(self, run_id: str) -> None:
        """End a run. Its exit handler deletes its jobs."""
        with self._translated_errors():
            self._client.terminate_run(run_id)

    def log(self, run: Any, node: str, template: str) -> str:
        """Return the log of an Argo node, or "" if there is none. KFP's client has no such call."""
        workflow, _, suffix = node.rpartition("-")
        pod = f"{workflow}-{template}-{suffix}"
        # Once the pod is gone, the API server finds its archived log by node, and the UI by day.
        routes = [f"/apis/v1alpha1/runs/{run.run_id}/nodes/{name}/log" for name in (pod, node)]
        if self._is_ui:
            query = {"podname": pod, "runid": run.run_id, "createdat": f"{run.created_at:%Y-%m-%d}"}
            query["podnamespace"] = self._pod_namespace
            routes = [f"/k8s/pod/logs?{urlencode(query)}"]
        for route in routes:
            with self._translated_errors():
                try:
                    return self._get_text(route)
                except kfp_server_api.ApiException as error:
                    if error.status in (429, 502, 503, 504):  # Either host says 500 for no log.
                        raise
        return ""

    def _get_text(self, path: str) -> str:
        # Only this private member has the client's host, credentials and TLS settings, which is
        # why pyproject.toml bounds kfp's version.
        options = {"_return_http_data_only": True, "_preload_content": False}
        answer = self._client._run_api.api_client.call_api(
            path, "GET", auth_settings=["Bearer"], _request_timeout=60, **options
        )
        return str(answer.data.decode(errors="replace"))

    def _experiment(self, name: str) -> str:
        def get_or_create() -> str:
            return str(
                self._client.create_experiment(name, namespace=self._namespace).experiment_id
            )

        return _retry_on_conflict(get_or_create)

    def _recurring(self, experiment: str, name: str) -> list[str]:
        """Return the ids of the enabled recurring runs of a name, which are among its newest."""
        found = self._client.list_recurring_runs(
            page_size=100,
            sort_by="created_at desc",
            experiment_id=experiment,
            filter=_name_filter(name),
        )
        return [
            each.recurring_run_id for each in found.recurring_runs or [] if each.status == "ENABLED"
        ]

    @contextlib.contextmanager
    def _translated_errors(self) -> Iterator[None]:
        """Silence KFP's client, and translate its errors, which can quote the token, into ours."""
        server = f"KFP at {self._host or 'this cluster'}"
        try:
            with (
                contextlib.redirect_stdout(io.StringIO()),
                warnings.catch_warnings(action="ignore"),
            ):
                yield
        except kfp_server_api.ApiException as error:
            if error.status in (401, 403):
                raise SettingsError(
                    f"{server} refuses you (HTTP {error.status}). Check the namespace, and put a "
                    f"token that may use it in {KFP_TOKEN}."
                ) from None
            raise ClusterError(
                f"{server} answered HTTP {error.status}: {error.body!s:.500}"
            ) from None
        except (urllib3.exceptions.HTTPError, TimeoutError) as error:
            raise ClusterError(
                f"Cannot reach {server} ({type(error).__name__}). Check host; from outside the "
                "cluster, it may need kubectl port-forward -n kubeflow svc/ml-pipeline-ui 8080:80."
            ) from None


def _retry_on_conflict(get_or_create: Callable[[], T]) -> T:
    """Retry once, because another client may create the object between our get and create."""
    try:
        return get_or_create()
    except kfp_server_api.ApiException as error:
        if error.status != 409:
            raise
    return get_or_create()


def _require_supported_version(tag: str) -> None:
    found = re.match(r"v?(\d+)\.(\d+)\.", tag)
    if found and (int(found[1]), int(found[2])) < OLDEST:
        raise SettingsError(
            f"This server is KFP {tag}, which cannot run these pipelines: it refuses or drops "
            f"their optional Secrets. Upgrade it to {'.'.join(map(str, OLDEST))} or later."
        )


def _name_filter(name: str) -> str:
    return json.dumps(
        {"predicates": [{"operation": 1, "key": "display_name", "stringValue": name}]}
    )
