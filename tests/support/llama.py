"""A real llama-server and a real Ollama on loopback, with the defaults that a user gets."""

import contextlib
import os
import subprocess

import httpx2

from support.processes import descendants_killed, free_port, program, wait_until


@contextlib.contextmanager
def _served(command, port, health, **options):
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with (
        descendants_killed(subprocess.Popen(command, **quiet, **options)) as process,
        httpx2.Client(base_url=f"http://127.0.0.1:{port}", trust_env=False, timeout=600) as client,
    ):

        def is_up():
            assert process.poll() is None, f"{command} has ended"
            with contextlib.suppress(httpx2.TransportError):
                return client.get(health).is_success

        wait_until(is_up)
        yield client


def post(client, path, **body):
    response = client.post(path, json=body)
    assert response.is_success, response.text
    return response.json()


def llama_server(folder, *options):
    (file,) = folder.glob("*.gguf")
    port = free_port()
    command = [program("llama-server"), "-m", file, "--offline", "--threads", "1", *options]
    return _served([*command, "--host", "127.0.0.1", "--port", str(port)], port, "/health")


class Ollama:
    def __init__(self, client, environment):
        self._client, self._environment = client, environment

    def command(self, *arguments):
        options = {"env": self._environment, "stdin": subprocess.DEVNULL, "text": True}
        done = subprocess.run([program("ollama"), *arguments], capture_output=True, **options)
        assert done.returncode == 0, done.stderr
        return done.stdout

    def create(self, folder):
        self.command("create", "tuned", "-f", folder / "Modelfile")

    def chat(self, messages, tokens, **body):
        options = {"num_predict": tokens, "num_thread": 1}
        request = {"model": "tuned", "messages": messages, "stream": False, "options": options}
        return post(self._client, "/api/chat", **request | body)

    def prompt(self, messages):
        return self.chat(messages, 1, _debug_render_only=True)["_debug_info"]["rendered_template"]


@contextlib.contextmanager
def ollama(home):
    port = free_port()
    environment = os.environ | {
        "HOME": str(home),
        "OLLAMA_HOST": f"127.0.0.1:{port}",
        "OLLAMA_MODELS": str(home / "models"),
        "OLLAMA_NO_CLOUD": "1",
        "OLLAMA_MAX_LOADED_MODELS": "1",
    }
    with _served([program("ollama"), "serve"], port, "/api/version", env=environment) as client:
        yield Ollama(client, environment)
