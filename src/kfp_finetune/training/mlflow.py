"""A client of MLflow, for the run of one training."""

import base64
import contextlib
import json
import os
import time
import urllib.error
import urllib.parse
import urllib.request
from collections.abc import Iterable, Mapping
from typing import Any

REQUEST_SECONDS = 5.0
_REASON_BYTES = 4096
_MLFLOW_BATCH = 900
"""MLflow takes at most 1,000 metrics in one request."""


class _RefusedError(Exception):
    """MLflow, or a proxy before it, has answered with an error status."""

    def __init__(self, answer: urllib.error.HTTPError) -> None:
        self.status = answer.code
        with answer:
            reason = answer.read(_REASON_BYTES).decode(errors="replace")
        with contextlib.suppress(ValueError, KeyError, TypeError):
            reason = str(json.loads(reason)["message"])
        reason = " ".join(reason.split())[:300] or answer.reason
        if "Invalid Host header" in reason:
            host = urllib.parse.urlsplit(answer.url).netloc
            reason += f". Add {host} to the server's --allowed-hosts"
        super().__init__(f"HTTP {self.status}: {reason}")


class MLflow:
    """Calls the REST API, since MLflow's client retries for minutes and needs many packages."""

    def __init__(
        self, uri: str, experiment: str, key: str, parameters: Mapping[str, object]
    ) -> None:
        self._uri = uri.rstrip("/")
        self._experiment = experiment
        self._key = key
        self._unsent_parameters = {name: str(value)[:500] for name, value in parameters.items()}
        self._run = ""

    def __str__(self) -> str:
        return f"MLflow at {self._uri}"

    def send(self, scalars: Iterable[tuple[str, float, int]]) -> None:
        """Send metrics, each a name, a value and a step."""
        self._run = self._run or self._find_or_create_run()
        now = int(time.time() * 1000)
        metrics = [
            {"key": name, "value": value, "step": step, "timestamp": now}
            for name, value, step in scalars
        ]
        for start in range(0, len(metrics), _MLFLOW_BATCH):
            batch = metrics[start : start + _MLFLOW_BATCH]
            self._call("runs/log-batch", run_id=self._run, metrics=batch)

    def send_parameters(self) -> None:
        """Send the parameters that the run lacks. Call :meth:`send` first, which finds the run."""
        params = [{"key": name, "value": value} for name, value in self._unsent_parameters.items()]
        if params:
            self._call("runs/log-batch", run_id=self._run, params=params)
            self._unsent_parameters.clear()

    def close(self, outcome: str) -> None:
        """End the run with one of MLflow's statuses."""
        self._call(
            "runs/update", run_id=self._run, status=outcome, end_time=int(time.time() * 1000)
        )

    def _find_or_create_run(self) -> str:
        try:
            query = urllib.parse.urlencode({"experiment_name": self._experiment})
            named = self._call(f"experiments/get-by-name?{query}")
            experiment = named["experiment"]["experiment_id"]
        except _RefusedError as error:
            if error.status != 404:
                raise
            experiment = self._call("experiments/create", name=self._experiment)["experiment_id"]
        ours = f"tags.kfp_finetune_training = '{self._key}'"
        if found := self._call("runs/search", experiment_ids=[experiment], filter=ours).get("runs"):
            # MLflow refuses a whole batch that would change one parameter.
            for present in found[0].get("data", {}).get("params", []):
                self._unsent_parameters.pop(present["key"], None)
            return str(found[0]["info"]["run_id"])
        run = self._call(
            "runs/create",
            experiment_id=experiment,
            start_time=int(time.time() * 1000),
            tags=[{"key": "kfp_finetune_training", "value": self._key}],
        )["run"]["info"]["run_id"]
        return str(run)

    def _call(self, path: str, **body: object) -> Any:
        data = json.dumps(body).encode() if body else None
        request = urllib.request.Request(f"{self._uri}/api/2.0/mlflow/{path}", data)
        request.add_header("Content-Type", "application/json")
        token, user, password = (
            os.environ.get(f"MLFLOW_TRACKING_{name}", "").strip()
            for name in ("TOKEN", "USERNAME", "PASSWORD")
        )
        basic = base64.b64encode(f"{user}:{password}".encode()).decode()
        if token or user:
            request.add_unredirected_header(
                "Authorization", f"Bearer {token}" if token else f"Basic {basic}"
            )
        try:
            with urllib.request.urlopen(request, timeout=REQUEST_SECONDS) as answer:
                return json.load(answer)
        except urllib.error.HTTPError as error:
            raise _RefusedError(error) from None
