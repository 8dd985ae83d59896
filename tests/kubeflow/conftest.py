import json
import os
from pathlib import Path

import kfp_server_api
import pytest
from support.kfp_server import RECORDINGS
from support.kubeflow import Kubeflow, Team
from support.processes import ROOT

from kfp_finetune.client.cluster_run import ClusterRun


def pytest_collection_modifyitems(items):
    for item in items:
        if item.path.parent == Path(__file__).parent:
            item.add_marker(pytest.mark.kubeflow)


@pytest.fixture(scope="session")
def kubeflow():
    if not (found := Kubeflow.from_environment()):
        pytest.skip("no Kubeflow is named; make test-kubeflow says how")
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
    """What the server has answered in this test: the kind of host, the route, status and body."""
    heard, real = [], kfp_server_api.rest.RESTClientObject.request
    kinds = dict(zip(kubeflow.hosts, ("ui", "api"), strict=False))

    def note(method, url, status, body):
        host = next(host for host in kinds if url.startswith(host))
        text = body.decode() if isinstance(body, bytes) else body
        heard.append((kinds[host], f"{method} {url.removeprefix(host)}", status, text))

    def request(self, method, url, *arguments, **options):
        try:
            response = real(self, method, url, *arguments, **options)
        except kfp_server_api.ApiException as error:
            note(method, url, error.status, error.body)
            raise
        note(method, url, response.status, response.data)
        return response

    monkeypatch.setattr(kfp_server_api.rest.RESTClientObject, "request", request)
    return heard


def record(name, content):
    """Under KFP_FINETUNE_TEST_RECORD=1, keep answers for the stand-in of the quick tests."""
    if os.environ.get("KFP_FINETUNE_TEST_RECORD"):
        (RECORDINGS / f"{name}.json").write_text(json.dumps(content, indent=1) + "\n")


@pytest.fixture
def creations(answers):
    """The answers to requests that create something, by the end of their path and their status."""

    def found():
        posts = (each for each in answers if each[1].startswith("POST") and ":" not in each[1])
        return {
            f"{r.rpartition('/')[2]} {status}": json.loads(text) for _, r, status, text in posts
        }

    yield found
    # A refusal's details are a Go stack, with the paths of the machine that built the server.
    kept = {
        key: {k: v for k, v in body.items() if k != "error_details"}
        for key, body in found().items()
    }
    record("creations", kept)


@pytest.fixture
def outcome_of(kubeflow, answers):
    """Read an ended run's outcome through every host, which must agree."""

    def read(run, recording):
        answers.clear()
        clients = [kubeflow.client(host) for host in range(len(kubeflow.hosts))]
        first, *others = [ClusterRun(c._server, run.id, run.settings).outcome for c in clients]
        assert all(other == first for other in others)
        content = {"ui": {}, "api": {}}
        for kind, route, status, text in answers:
            if route.endswith(f"/runs/{run.id}"):
                content["run"] = json.loads(text)
            else:
                content[kind][route] = [status, text]
        record(recording, content)
        return first

    return read
