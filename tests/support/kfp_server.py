"""A KFP API server on the loopback interface, which takes and gives kfp_server_api's models."""

import email
import json
import re
import threading
import uuid
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from types import SimpleNamespace
from urllib.parse import parse_qsl, urlsplit

import kfp_server_api as api
import yaml

_CODEC = api.ApiClient()
_KINDS = {
    "experiments": ("V2beta1Experiment", "experiment_id"),
    "pipelines": ("V2beta1Pipeline", "pipeline_id"),
    "pipeline_versions": ("V2beta1PipelineVersion", "pipeline_version_id"),
    "runs": ("V2beta1Run", "run_id"),
    "recurringruns": ("V2beta1RecurringRun", "recurring_run_id"),
}


class Refusal(Exception):
    pass


class KfpServer(ThreadingHTTPServer):
    """With `users`, a token for each namespace, it is a multi-user one."""

    def __init__(self, users=None):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url, self.users = f"http://127.0.0.1:{self.server_port}", users
        self.objects, self.logs = {kind: {} for kind in _KINDS}, {}
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def all(self, kind):
        return list(self.objects[kind].values())

    def add(self, kind, **fields):
        model, id_field = _KINDS[kind]
        item = _CODEC.deserialize(SimpleNamespace(data=json.dumps(fields)), model)
        assert _CODEC.sanitize_for_serialization(item).keys() == fields.keys()
        if reference := getattr(item, "pipeline_version_reference", None):
            takes = self.spec_of(item)["root"]["inputDefinitions"]["parameters"]
            assert reference.pipeline_id in self.objects["pipelines"]
            if item.runtime_config.parameters.keys() - takes.keys():
                raise Refusal(400)
        setattr(item, id_field, uuid.uuid4().hex)
        self.objects[kind][getattr(item, id_field)] = item
        return item

    def spec_of(self, run):
        return self.objects["pipeline_versions"][
            run.pipeline_version_reference.pipeline_version_id
        ].pipeline_spec

    def end(self, run, state, step, log):
        """As the server records an Argo workflow: a step's pod is a child of its task."""
        self.logs["flow-system-container-impl-123"] = log
        child = api.PipelineTaskDetailChildTask(pod_name="flow-123")
        task = api.V2beta1PipelineTaskDetail(display_name=step, state=state, child_tasks=[child])
        run.run_details, run.state = api.V2beta1RunDetails(task_details=[task]), state


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *arguments):
        pass

    def do_GET(self):
        url = urlsplit(self.path)
        body = self.rfile.read(int(self.headers["Content-Length"] or 0))
        try:
            status, answer = 200, self.answer(url.path, dict(parse_qsl(url.query)), body)
        except Refusal as refusal:
            status, answer = refusal.args[0], {}
        text = (
            answer
            if isinstance(answer, str)
            else json.dumps(_CODEC.sanitize_for_serialization(answer))
        )
        self.send_response(status)
        self.send_header("Content-Length", len(text.encode()))
        self.end_headers()
        self.wfile.write(text.encode())

    do_POST = do_DELETE = do_GET

    def answer(self, path, query, body):
        server, path = self.server, path.removeprefix("/apis/v2beta1/")
        if path == "healthz":
            return api.V2beta1GetHealthzResponse(multi_user=bool(server.users))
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
            # Several users reach the server through the UI's, which has another route to logs.
            of_api = re.fullmatch(r"/apis/v1alpha1/runs/\w+/nodes/(.+)/log", path)
            pod = query.get("podname") if server.users else of_api and of_api[1]
            if pod not in server.logs:
                raise Refusal(404)
            return server.logs[pod]
        if path.startswith("pipelines/upload"):
            return self.upload(query, body, namespace)
        kind, _, rest = path.partition("/")
        if rest.endswith("/versions"):
            kind, query["pipeline_id"], rest = "pipeline_versions", rest.partition("/")[0], ""
        if rest.endswith(":terminate"):
            server.objects[kind][rest.partition(":")[0]].state = "CANCELED"
            return {}
        if rest:
            return (
                server.objects[kind].pop(rest) and {}
                if self.command == "DELETE"
                else server.objects[kind][rest]
            )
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
        if any(each.display_name == name for each in server.all("pipeline_versions")):
            raise Refusal(409)
        pipeline = server.objects["pipelines"].get(query.get("pipelineid"))
        new = pipeline or server.add("pipelines", display_name=name, namespace=namespace or "")
        version = server.add(
            "pipeline_versions", display_name=name, pipeline_id=new.pipeline_id, pipeline_spec=spec
        )
        return version if pipeline else new


RECORDINGS = Path(__file__).with_name("recordings")
