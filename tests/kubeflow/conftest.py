import json
import os
from pathlib import Path
from urllib.parse import urlsplit

import kfp_server_api
import pytest
from support.kfp_server import RECORDINGS
from support.kubeflow import NEEDS, Kubeflow, Team
from support.processes import ROOT

from kfp_finetune.client.cluster_run import ClusterRun


def pytest_collection_modifyitems(items):
    for item in items:
        if item.path.parent == Path(__file__).parent:
            item.add_marker(pytest.mark.kubeflow)


@pytest.fixture(scope="session")
def kubeflow():
    if not (found := Kubeflow.from_environment()):
        pytest.fail(NEEDS, pytrace=False)
    files = ["base/rbac.yaml", *["trainer/runtime.yaml"] * found.serves("trainingruntimes")]
    for name in files:
        found.space.kubectl(
            "apply", "--server-side", "--force-conflicts", "-f", ROOT / "manifests" / name
        )
    return found


@pytest.fixture
def team(kubeflow, model, dataset, monkeypatch):
    monkeypatch.setattr(ClusterRun, "poll_seconds", 3)
    yield (made := Team(kubeflow, model, dataset))
    made.remove()


@pytest.fixture
def answers(kubeflow, monkeypatch):
    """The server's last answer to each request of this test, by the kind of host."""
    heard, real = {"ui": {}, "api": {}}, kfp_server_api.rest.RESTClientObject.request
    kinds = dict(zip(kubeflow.hosts, heard, strict=False))

    def request(self, method, url, *arguments, **options):
        parts = urlsplit(url)
        route = f"{method} {parts.path}{f'?{parts.query}' if parts.query else ''}"
        of_host = heard[next(kind for host, kind in kinds.items() if url.startswith(host))]
        try:
            response = real(self, method, url, *arguments, **options)
        except kfp_server_api.ApiException as error:
            body = error.body if isinstance(error.body, str) else (error.body or b"").decode()
            of_host[route] = [error.status, body]
            raise
        body = response.data if isinstance(response.data, str) else response.data.decode()
        of_host[route] = [response.status, body]
        return response

    monkeypatch.setattr(kfp_server_api.rest.RESTClientObject, "request", request)
    return heard


@pytest.fixture
def outcome_of(kubeflow, answers):
    """Read an ended run's outcome through every host, which must agree.

    Under KFP_FINETUNE_TEST_RECORD=1, the answers are kept for the stand-in of the quick tests.
    """

    def read(run, recording):
        for heard in answers.values():
            heard.clear()
        clients = [kubeflow.client(host) for host in range(len(kubeflow.hosts))]
        first, *others = [ClusterRun(c._server, run.id, run.settings).outcome for c in clients]
        assert all(other == first for other in others)
        if os.environ.get("KFP_FINETUNE_TEST_RECORD"):
            route = f"GET /apis/v2beta1/runs/{run.id}"
            body = json.loads([heard.pop(route)[1] for heard in answers.values()][-1])
            content = json.dumps({"run": body, **answers}, indent=1)
            (RECORDINGS / f"{recording}.json").write_text(content + "\n")
        return first

    return read
