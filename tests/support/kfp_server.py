"""A KFP server on the loopback interface, which replays what KFP 2.17.0 answered to tests/kubeflow.

It keeps what it is sent, and answers with the recorded object, changed to match. An ended run, its
logs and the health check are replayed as they were. Only the checks of several users' tokens follow
KFP's source alone: the recorded server had one user.
"""

import email
import itertools
import json
import threading
import uuid
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from types import SimpleNamespace
from urllib.parse import parse_qsl, urlsplit

import kfp_server_api as api
import yaml

RECORDINGS = Path(__file__).with_name("recordings")
_CODEC = api.ApiClient()
_KINDS = {
    "experiments": ("V2beta1Experiment", "experiment_id"),
    "pipelines": ("V2beta1Pipeline", "pipeline_id"),
    "pipeline_versions": ("V2beta1PipelineVersion", "pipeline_version_id"),
    "runs": ("V2beta1Run", "run_id"),
    "recurringruns": ("V2beta1RecurringRun", "recurring_run_id"),
}
_CREATED_BY = {"pipelines": "upload", "pipeline_versions": "upload_version"}


class Refusal(Exception):
    """With a status, and the answer's body."""


def recording(name):
    return json.loads((RECORDINGS / f"{name}.json").read_text())


def look_too_early(client, monkeypatch):
    """Have each look-up of a KFP client find nothing the first time, as when it loses a race."""

    def nothing_yet(*_, **__):
        raise ValueError("No experiment is found with name")

    empty = api.V2beta1ListPipelineVersionsResponse()
    firsts = {
        "get_pipeline_id": lambda *_, **__: None,
        "list_pipeline_versions": lambda *_, **__: empty,
        "get_experiment": nothing_yet,
    }
    for name, first in firsts.items():
        calls = itertools.chain([first], itertools.repeat(getattr(client, name)))
        monkeypatch.setattr(client, name, lambda *a, calls=calls, **k: next(calls)(*a, **k))


class KfpServer(ThreadingHTTPServer):
    """`host` is ui or api. With `users`, a token for each namespace, it has several users."""

    def __init__(self, users=None, host="ui"):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url, self.users, self.host = f"http://127.0.0.1:{self.server_port}", users, host
        self.objects, self.asked = {kind: {} for kind in _KINDS}, []
        self.replayed = recording("succeeded")[host]
        self.health = json.loads(self.replayed["GET /apis/v2beta1/healthz"][1])
        self.health["multi_user"] = bool(users)
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def all(self, kind):
        return list(self.objects[kind].values())

    def add(self, kind, **fields):
        (model, id_field), route = _KINDS[kind], _CREATED_BY.get(kind, kind)
        answers = recording("creations")
        named = [each.display_name for each in self.all(kind) if _same_place(each, fields)]
        if f"{route} 409" in answers and fields["display_name"] in named:
            raise Refusal(409, answers[f"{route} 409"])
        item = _model(answers[f"{route} 200"] | fields, model)
        assert _CODEC.sanitize_for_serialization(item).keys() >= fields.keys()
        if reference := getattr(item, "pipeline_version_reference", None):
            takes = self.spec_of(item)["root"]["inputDefinitions"]["parameters"]
            assert reference.pipeline_id in self.objects["pipelines"]
            assert item.runtime_config.parameters.keys() <= takes.keys()
        setattr(item, id_field, uuid.uuid4().hex)
        self.objects[kind][getattr(item, id_field)] = item
        return item

    def spec_of(self, run):
        return self.objects["pipeline_versions"][
            run.pipeline_version_reference.pipeline_version_id
        ].pipeline_spec

    def end(self, run, name):
        """Have a run end as a recorded one did."""
        text = (RECORDINGS / f"{name}.json").read_text()
        recorded = json.loads(text.replace(json.loads(text)["run"]["run_id"], run.run_id))
        ended, self.replayed = _model(recorded["run"], "V2beta1Run"), recorded[self.host]
        for field in ("created_at", "run_details", "state_history", "state"):
            setattr(run, field, getattr(ended, field))


def _model(fields, model):
    return _CODEC.deserialize(SimpleNamespace(data=json.dumps(fields)), model)


def _same_place(item, fields):
    return (getattr(item, "namespace", "") or "") == fields.get("namespace", "")


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *arguments):
        pass

    def do_GET(self):
        url = urlsplit(self.path)
        body = self.rfile.read(int(self.headers["Content-Length"] or 0))
        try:
            status, answer = 200, self.answer(url.path, dict(parse_qsl(url.query)), body)
        except Refusal as refusal:
            status, answer = (*refusal.args, {})[:2]
        text = (
            answer
            if isinstance(answer, str)
            else json.dumps(_CODEC.sanitize_for_serialization(answer))
        )
        self.send_response(status)
        self.send_header("Content-Length", len(text.encode()))
        self.end_headers()
        self.wfile.write(text.encode())

    do_POST = do_GET

    def answer(self, path, query, body):
        server, path = self.server, path.removeprefix("/apis/v2beta1/")
        if path == "healthz":
            if not server.health:  # As a gateway in front of the server refuses a token.
                raise Refusal(403)
            return server.health
        given = json.loads(body) if body[:1] == b"{" else {}
        namespace = query.get("namespace") or given.get("namespace")
        token = (self.headers["Authorization"] or "").removeprefix("Bearer ")
        if server.users and token not in (
            server.users.values() if not namespace else [server.users.get(namespace)]
        ):
            raise Refusal(403)
        if path == "experiments" and bool(namespace) != bool(server.users):
            raise Refusal(400)
        if path.endswith(("/log", "/logs")):
            server.asked.append(self.path)
            route = self.path.replace(f"={query.get('podnamespace')}", "=kubeflow")
            status, text = server.replayed[f"GET {route}"]
            if status != 200:
                raise Refusal(status, text)
            return text
        if path.startswith("pipelines/upload"):
            return self.upload(query, body, namespace)
        kind, _, rest = path.partition("/")
        if rest.endswith("/versions"):
            kind, query["pipeline_id"], rest = "pipeline_versions", rest.partition("/")[0], ""
        if rest.endswith(":terminate"):
            server.end(server.objects[kind][rest.partition(":")[0]], "terminated")
            return {}
        if rest.endswith(":disable"):
            server.objects[kind][rest.partition(":")[0]].status = "DISABLED"
            return {}
        if rest:
            return server.objects[kind][rest]
        if self.command == "POST":
            return server.add(kind, **given)
        (named,) = json.loads(query["filter"])["predicates"]
        wanted = {
            key: query[key]
            for key in ("namespace", "pipeline_id", "experiment_id")
            if query.get(key)
        }
        wanted["display_name"] = named["stringValue"]
        found = [x for x in server.all(kind) if all(getattr(x, k) == v for k, v in wanted.items())]
        return {kind.replace("runs", "Runs"): found} if found else {}

    def upload(self, query, body, namespace):
        form = email.message_from_bytes(
            f"Content-Type: {self.headers['Content-Type']}\n\n".encode() + body
        )
        spec = next(yaml.load_all(form.get_payload(0).get_payload(decode=True), yaml.CSafeLoader))
        server, name = self.server, query["name"]
        pipeline = server.objects["pipelines"].get(query.get("pipelineid"))
        new = pipeline or server.add("pipelines", display_name=name, namespace=namespace or "")
        version = server.add(
            "pipeline_versions", display_name=name, pipeline_id=new.pipeline_id, pipeline_spec=spec
        )
        return version if pipeline else new
