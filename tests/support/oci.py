"""A real OCI registry on loopback, which demands a password or a token."""

import base64
import contextlib
import json
import subprocess
import threading
import time
from http.server import BaseHTTPRequestHandler, HTTPServer

import httpx2

from support.processes import descendants_killed, free_port, program, wait_until

USER, PASSWORD = "pusher", "oci-password-7c41"
_BCRYPT_OF_PASSWORD = "$2b$04$abcdefghijklmnopqrstuuU48ctAVAvQpb8wmTFJLwyJ5WoCcY4UC"


class _Tokens(BaseHTTPRequestHandler):
    """Signs a token for the scope that is asked for, as Docker Hub's and Harbor's services do."""

    def do_GET(self):
        pair = base64.b64encode(f"{USER}:{PASSWORD}".encode()).decode()
        if self.headers["Authorization"] != f"Basic {pair}":
            return self.send_error(401)
        _, name, actions = httpx2.URL(self.path).params.get("scope", "::").split(":")
        access = [{"type": "repository", "name": name, "actions": actions.split(",")}]
        claims = {"iss": "test", "aud": "test", "exp": int(time.time()) + 600, "access": access}
        folder = self.server.folder
        chain = ["".join((folder / "certificate").read_text().splitlines()[1:-1])]
        parts = (json.dumps(each).encode() for each in ({"alg": "RS256", "x5c": chain}, claims))
        signed = b".".join(base64.urlsafe_b64encode(part).rstrip(b"=") for part in parts)
        command = ["openssl", "dgst", "-sha256", "-sign", folder / "key"]
        signature = subprocess.run(command, input=signed, capture_output=True, check=True).stdout
        token = signed + b"." + base64.urlsafe_b64encode(signature).rstrip(b"=")
        self.send_response(200)
        self.end_headers()
        self.wfile.write(json.dumps({"token": token.decode()}).encode())

    def log_message(self, *arguments):
        pass


@contextlib.contextmanager
def _authentication(folder, kind):
    if kind == "password":
        (folder / "users").write_text(f"{USER}:{_BCRYPT_OF_PASSWORD}\n")
        yield {"htpasswd": {"realm": "test", "path": str(folder / "users")}}
        return
    files = ["-keyout", folder / "key", "-out", folder / "certificate"]
    command = ["openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", "-subj", "/CN=test"]
    subprocess.run([*command, *files], capture_output=True, check=True)
    with HTTPServer(("127.0.0.1", 0), _Tokens) as server:
        server.folder = folder
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        names = {"service": "test", "issuer": "test", "rootcertbundle": str(files[-1])}
        yield {"token": {"realm": f"http://127.0.0.1:{server.server_port}/token", **names}}
        server.shutdown()


@contextlib.contextmanager
def registry(folder, kind):
    """Give the registry's host and port."""
    address = f"127.0.0.1:{free_port()}"
    with _authentication(folder, kind) as auth:
        config = {
            "version": "0.1",
            "storage": {"filesystem": {"rootdirectory": str(folder / "images")}},
            "http": {"addr": address},
            "auth": auth,
        }
        (folder / "config.yml").write_text(json.dumps(config))
        command = [program("docker-registry"), "serve", folder / "config.yml"]
        quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}

        def is_up():
            with contextlib.suppress(httpx2.TransportError):
                return httpx2.get(f"http://{address}/v2/", trust_env=False)

        with descendants_killed(subprocess.Popen(command, **quiet)):
            wait_until(is_up, 60)
            yield address


def skopeo_copy(source, target, *options):
    ours = [
        option
        for side, name in (("src", source), ("dest", target))
        if name.startswith("docker://")
        for option in (f"--{side}-tls-verify=false", f"--{side}-creds={USER}:{PASSWORD}")
    ]
    command = [program("skopeo"), "--insecure-policy", "copy", *ours, *options, source, target]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
