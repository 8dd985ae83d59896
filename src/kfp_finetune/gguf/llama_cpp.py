"""Running llama.cpp's programs: ``llama-quantize``, and ``llama-server`` on a private socket."""

import os
import re
import shutil
import subprocess
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import httpx2

from kfp_finetune.core.machine import cores
from kfp_finetune.errors import FinetuneError

QUANTIZE, SERVER = "llama-quantize", "llama-server"
_PATIENCE_SECONDS = 1800
"""The longest that loading a model or answering one request may take."""


class LlamaCppError(FinetuneError):
    """A program of llama.cpp has failed."""

    def __init__(self, what: str, output: str) -> None:
        lines = output.strip().splitlines()
        causes = [line for line in lines if re.search("error|fail", line, re.IGNORECASE)] or lines
        super().__init__(
            f"{what}: {' '.join(causes[:2])[:400]}. Check that llama.cpp is recent and has the "
            "memory for the model, and run again. The training is kept."
        )


def quantize(source: Path, target: Path, kind: str) -> None:
    """Quantise an f16 file."""
    command = [QUANTIZE, str(source), str(target), kind, str(cores())]
    done = subprocess.run(command, capture_output=True, text=True, errors="replace")
    if done.returncode:
        raise LlamaCppError(f"{QUANTIZE} ended with status {done.returncode}", done.stderr)


def server_version() -> str:
    """Return the build of ``llama-server``, or "" if that is not installed."""
    if not shutil.which(SERVER):
        return ""
    printed = subprocess.run([SERVER, "--version"], capture_output=True, text=True).stderr
    return found[1] if (found := re.search(r"version: (\S+)", printed)) else "unknown"


class LlamaServer:
    """The requests by which a file is verified."""

    def __init__(self, client: httpx2.Client) -> None:
        self._client = client

    def prompt_ids(self, question: str | dict[str, Any]) -> list[int] | None:
        """Return the tokens of a plain text or a chat request, or None if that is refused."""
        if not isinstance(question, str):
            rendered = self._client.post("/apply-template", json=question)
            if not rendered.is_success:
                return None
            question = str(rendered.json()["prompt"])
        return list(self._post("/tokenize", content=question, add_special=True)["tokens"])

    def generate(self, prompt: Sequence[int], max_new_tokens: int) -> list[int] | None:
        """Return the greedy continuation with its stop token, unless that is no valid text."""
        return self._complete(prompt, max_new_tokens).get("tokens")

    def loss(self, prompt: Sequence[int], answer: Sequence[int]) -> float | None:
        """Return the summed loss of an answer that ends with a stop token, if it can be had.

        The server gives probabilities only for what it generates, so a grammar makes it generate
        the answer. It leaves out those of tokens that end within a character.
        """
        *body, stop = answer
        grammar = "root ::= " + (" ".join(f"<[{token}]>" for token in body) or '""')
        forced = {"grammar": grammar, "logit_bias": [[stop, 1000]], "n_probs": 1}
        steps = self._complete(prompt, len(answer), **forced).get("completion_probabilities", [])
        if [step["id"] for step in steps] != list(answer):
            return None
        return -float(sum(step["logprob"] for step in steps))

    def _complete(self, prompt: Sequence[int], length: int, **options: Any) -> dict[str, Any]:
        options |= {"temperature": 0, "return_tokens": True, "n_predict": length}
        return self._post("/completion", prompt=list(prompt), **options)

    def _post(self, path: str, **body: Any) -> dict[str, Any]:
        response = self._client.post(path, json=body)
        if response.is_success:
            return dict(response.json())
        # The server withholds broken UTF-8, and its older builds know no grammar of tokens.
        if "Failed to parse" in response.text:
            return {}
        # Its message is left out, since it may quote a row.
        raise LlamaCppError(f"{SERVER} refuses {path}", f"HTTP {response.status_code}")


@contextmanager
def llama_server(file: Path, context: int) -> Iterator[LlamaServer]:
    """Serve a file during a ``with`` block."""
    environment = {k: v for k, v in os.environ.items() if not k.startswith("LLAMA_")}
    with tempfile.TemporaryDirectory() as folder, Path(folder, "log").open("w+") as output:
        socket = f"{folder}/llama.sock"
        options = {"model": file, "host": socket, "ctx-size": context, "threads": cores()}
        options |= {"parallel": 1, "cache-ram": 0}
        command = [SERVER, "--jinja", "--offline"]
        command += [word for name, value in options.items() for word in (f"--{name}", str(value))]
        transport = httpx2.HTTPTransport(uds=socket)
        with (
            subprocess.Popen(command, stdout=output, stderr=output, env=environment) as process,
            httpx2.Client(
                base_url="http://llama", transport=transport, timeout=_PATIENCE_SECONDS
            ) as client,
        ):
            try:
                if not _becomes_ready(process, client):
                    printed = Path(output.name).read_text(errors="replace")
                    raise LlamaCppError(f"{SERVER} cannot load the GGUF file", printed)
                yield LlamaServer(client)
            except httpx2.TransportError as error:
                raise LlamaCppError(f"{SERVER} stopped answering", type(error).__name__) from None
            finally:
                process.kill()


def _becomes_ready(process: "subprocess.Popen[bytes]", client: httpx2.Client) -> bool:
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while process.poll() is None and time.monotonic() < deadline:
        with suppress(httpx2.TransportError):
            if client.get("/health").is_success:
                return True
        time.sleep(0.1)
    return False
