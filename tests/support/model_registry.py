"""A stand-in for Kubeflow Model Registry, whose server is not packaged.

It is no recording. Its routes, statuses and rules follow the source of the server's release 0.3.8,
and each body must be valid under the models of the makers' own client, without unknown fields.
`tests/kubeflow/test_kubeflow.py` asks a real server, where there is one.
"""

import json
import re
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import httpx2
import mr_openapi as api

_BODIES = {
    ("POST", "registered_models"): api.RegisteredModelCreate,
    ("POST", "model_versions"): api.ModelVersionCreate,
    ("POST", "artifacts"): api.ModelArtifact,
    ("PATCH", "registered_models"): api.RegisteredModelUpdate,
    ("PATCH", "model_versions"): api.ModelVersionUpdate,
}
_PAGE = 2


class ModelRegistry(HTTPServer):
    """It carries out the writes whose numbers are in `lose`, but answers them with a 503."""

    def __init__(self, version):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.root = f"/api/model_registry/{version}/"
        self.items, self.writes, self.lose, self.token = [], 0, set(), None
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def listed(self, kind, parent=None):
        return [item for of, under, item in self.items if (of, under) == (kind, parent)]

    def answer(self, method, path, query, body):
        if path == "registered_model":
            found = [x for x in self.listed("registered_models") if x["name"] == query["name"]]
            return (200, found[0]) if found else (404, {"message": "no registered models found"})
        kind, id_, inner = re.fullmatch(r"(\w+)(?:/(\d+))?(?:/(\w+))?", path).groups()
        kind = {"versions": "model_versions", None: kind}.get(inner, inner)
        if method == "GET":
            items, start = self.listed(kind, id_), int(query.get("nextPageToken", 0))
            more = str(start + _PAGE) if start + _PAGE < len(items) else ""
            return 200, {"items": items[start : start + _PAGE], "nextPageToken": more}
        understood = _BODIES[method, kind].from_dict(body).to_dict()
        if any(understood.get(name) != value for name, value in body.items()):
            return 400, {"message": "json: unknown field"}
        if method == "PATCH":
            item = self.items[int(id_) - 1][2]
            item.update(body)
            return 200, item
        parent = id_ or body.get("registeredModelId")
        if any(each["name"] == body["name"] for each in self.listed(kind, parent)):
            return 409, {"message": f"{body['name']} already exists"}
        item = {"id": str(len(self.items) + 1), "state": "LIVE", "customProperties": {}} | body
        self.items.append((kind, parent, item))
        return 201, item


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        server, url = self.server, httpx2.URL(self.path)
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"] or 0)) or "{}")
        if server.token and self.headers["Authorization"] != f"Bearer {server.token}":
            return self.send_error(403)
        if not url.path.startswith(server.root):
            return self.send_error(404)
        path = url.path.removeprefix(server.root)
        status, answer = server.answer(self.command, path, url.params, body)
        server.writes += self.command != "GET"
        self.send_response(
            503 if self.command != "GET" and server.writes in server.lose else status
        )
        self.end_headers()
        self.wfile.write(json.dumps(answer).encode())

    do_POST = do_PATCH = do_GET

    def log_message(self, *arguments):
        pass


def registered(url, name):
    """Read a model's current version, and each version's state, properties and artifacts."""
    with httpx2.Client(base_url=f"{url}/api/model_registry/", trust_env=False) as client:
        root = "v1" if client.get("v1/registered_models").is_success else "v1alpha3"

        def items(path, token=""):
            page = client.get(f"{root}/{path}", params={"nextPageToken": token} if token else {})
            more = page.json().get("nextPageToken")
            return page.json()["items"] + (items(path, more) if more else [])

        def values(item):
            pairs = item["customProperties"].items()
            return {key: each.get("string_value", each.get("double_value")) for key, each in pairs}

        model = client.get(f"{root}/registered_model", params={"name": name}).json()
        versions = {
            each["name"]: values(each)
            | {"state": each["state"], "artifacts": items(f"model_versions/{each['id']}/artifacts")}
            for each in items(f"registered_models/{model['id']}/versions")
        }
        return values(model), versions
