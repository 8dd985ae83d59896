"""What we ask of a KFP server, through KFP's own client."""

import contextlib
import io
import json
import os
import re
import tempfile
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any
from urllib.parse import urlencode

import kfp
import kfp_server_api
import urllib3

from kfp_finetune import __version__, components
from kfp_finetune.client.runs import Run, State
from kfp_finetune.credentials import KFP_TOKEN
from kfp_finetune.errors import ClusterError, SettingsError
from kfp_finetune.hashing import sha256_of
from kfp_finetune.logs import log
from kfp_finetune.pipelines import compile_pipeline
from kfp_finetune.settings import Settings

_STATES: dict[str, State] = {
    "SUCCEEDED": "succeeded",
    "FAILED": "failed",
    "CANCELED": "failed",
    "SKIPPED": "failed",
}


class Server:
    """One namespace of one server."""

    def __init__(
        self, host: str | None, namespace: str | None, token: str | None, **options: Any
    ) -> None:
        self._host, self._namespace = host or os.environ.get("KF_PIPELINES_ENDPOINT"), namespace
        if not self._host and "KUBERNETES_SERVICE_HOST" not in os.environ:
            raise SettingsError(
                "host is not set. Give KFP's address, as http://localhost:8080 after kubectl "
                "port-forward -n kubeflow svc/ml-pipeline-ui 8080:80."
            )
        token = (token or os.environ.get(KFP_TOKEN, "")).strip() or None
        with self._explained():
            self._client = kfp.Client(self._host, existing_token=token, **options)
            if not self._client.get_kfp_healthz(0).multi_user:
                self._namespace = None  # Such a server refuses to be given one.
            else:
                self._namespace = namespace or self._client.get_user_namespace()
                if not self._namespace:
                    raise SettingsError(
                        "This KFP has several users. Set namespace to your profile."
                    )

    def upload(self, pipeline: Any, image: str | None) -> dict[str, str]:
        """Make sure that the server has this very pipeline, as a version named by its content."""
        name, client = f"kfp-finetune-{pipeline.name}", self._client
        with tempfile.TemporaryDirectory() as folder, self._explained():
            compile_pipeline(pipeline, path := Path(folder, "pipeline.yaml"), image)
            version = f"{name}-{__version__}-{sha256_of(path)[:12]}"
            pipeline_id = client.get_pipeline_id(name, namespace=self._namespace)
            if not pipeline_id:
                created = client.upload_pipeline(str(path), name, namespace=self._namespace)
                pipeline_id = created.pipeline_id
            found = client.list_pipeline_versions(pipeline_id, filter=_named(version))
            chosen = (found.pipeline_versions or [None])[0] or client.upload_pipeline_version(
                str(path), version, pipeline_id=pipeline_id
            )
        return {"pipeline_id": pipeline_id, "version_id": chosen.pipeline_version_id}

    def start(
        self,
        version: Mapping[str, str],
        experiment: str,
        name: str,
        parameters: Mapping[str, object],
    ) -> str:
        """Start a run, and give its id."""
        with self._explained():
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
        """Put a recurring run in the place of any of the same name. KFP cannot change one."""
        with self._explained():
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
            for each in earlier:  # Only now, so that a refusal leaves the old one running.
                self._client.delete_recurring_run(each)
        return str(created.recurring_run_id)

    def get(self, run_id: str) -> Any:
        """A run as the server has it."""
        with self._explained():
            return self._client.get_run(run_id)

    def terminate(self, run_id: str) -> None:
        """End a run. Its exit handler deletes its jobs."""
        with self._explained():
            self._client.terminate_run(run_id)

    def log(self, run_id: str, node: str) -> str:
        """A step's log, by a route that KFP's client lacks. Empty if it is not to be had."""
        # Argo names a pod after its template as well as its node.
        for name in (node, re.sub(r"-(?=\d+$)", "-system-container-impl-", node)):
            pod = {"podname": name, "runid": run_id, "podnamespace": self._namespace or "kubeflow"}
            # The host may be the API server or the UI's, and each has a route of its own.
            routes = (
                f"/apis/v1alpha1/runs/{run_id}/nodes/{name}/log",
                f"/k8s/pod/logs?{urlencode(pod)}",
            )
            for text in map(self._text, routes):
                if "[kfp-finetune " in text:
                    return text
        return ""

    def _text(self, path: str) -> str:
        options = {"_return_http_data_only": True, "_preload_content": False}
        try:
            answer = self._client._run_api.api_client.call_api(
                path, "GET", auth_settings=["Bearer"], **options
            )
        except kfp_server_api.ApiException:
            return ""
        return str(answer.data.decode(errors="replace"))

    def _experiment(self, name: str) -> str:
        return str(self._client.create_experiment(name, namespace=self._namespace).experiment_id)

    def _recurring(self, experiment: str, name: str) -> list[str]:
        found = self._client.list_recurring_runs(
            page_size=100, experiment_id=experiment, filter=_named(name)
        )
        return [each.recurring_run_id for each in found.recurring_runs or []]

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        """Without the client's own prints, and with errors that quote no header."""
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


def _named(name: str) -> str:
    return json.dumps(
        {"predicates": [{"operation": 1, "key": "display_name", "stringValue": name}]}
    )


class ClusterRun(Run):
    """A run on a KFP server. Its result is read from the log of its step ``deliver``."""

    poll_seconds = 10.0
    outage_seconds = 1800.0

    def __init__(self, server: Server, id: str, settings: Settings | None) -> None:
        super().__init__(id, settings)
        self._server, self._steps, self._unanswered = server, dict[str, str](), 0.0

    @property
    def state(self) -> State:
        try:
            run, self._unanswered = self._server.get(self.id), 0.0
        except ClusterError:
            self._unanswered += self.poll_seconds
            if not self._steps or self._unanswered > self.outage_seconds:
                raise
            return "running"
        for task in _tasks(run):
            is_step = task.display_name.replace("-", "_") in components.__all__
            if is_step and task.state and self._steps.get(task.display_name) != task.state:
                self._steps[task.display_name] = task.state
                log.info("%s: %s", task.display_name, task.state.lower())
        return _STATES.get(run.state, "running")

    def cancel(self) -> None:
        self._server.terminate(self.id)

    def _log(self) -> str:
        tasks = _tasks(self._server.get(self.id))
        telling = (t for t in tasks if t.display_name == "deliver" or t.state == "FAILED")
        nodes = dict.fromkeys(
            child.pod_name for task in telling for child in task.child_tasks or []
        )
        texts = dict.fromkeys(self._server.log(self.id, node) for node in nodes if node)
        return "\n".join(texts)


def _tasks(run: Any) -> list[Any]:
    return list((run.run_details and run.run_details.task_details) or [])
