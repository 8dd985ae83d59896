"""Fixtures for all tests. Those that need torch or s3fs import it, since that takes seconds."""

import gc
import inspect
import ipaddress
import itertools
import json
import logging
import os
import signal
import socket
import uuid
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pytest
from huggingface_hub import constants
from hypothesis import settings
from support.hub import Hub
from support.minio import Minio
from support.processes import ROOT, program
from support.webhook import Webhook

from kfp_finetune.cli import main
from kfp_finetune.core import logs
from kfp_finetune.data import prepare_dataset
from kfp_finetune.settings import DataSettings
from kfp_finetune.storage import FolderStore, download_model, open_store
from kfp_finetune.storage.transfer import retries

# A full garbage collection walks every object of torch and Transformers, so make it rare.
gc.set_threshold(700, 10, 1000)

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

# No test may find the developer's own cloud credentials, or ask a metadata service for some.
for name in [name for name in os.environ if name.startswith("AWS_") and name != "AWS_CA_BUNDLE"]:
    del os.environ[name]
os.environ.update(
    AWS_EC2_METADATA_DISABLED="true",
    AWS_CONFIG_FILE=os.devnull,
    AWS_SHARED_CREDENTIALS_FILE=os.devnull,
)

SMOLLM = "hf://HuggingFaceTB/SmolLM2-135M-Instruct"
OTHER_TIERS = ("integration", "slow", "cluster", "kubeflow")


def pytest_collection():
    """Name a module for each frame of pytest's launcher that has no file.

    KFP calls `inspect.stack` for every task, which would otherwise search all of torch's and
    Transformers' modules for each such frame. That makes building a pipeline 20 times slower.
    """
    for frame in inspect.stack(0):
        inspect.modulesbyfile.setdefault(frame.filename, frame.frame.f_globals.get("__name__"))


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_protocol():
    """Before each test of the session, exempt all living objects from garbage collection.

    Every training and evaluation runs a full collection to free its model. That would otherwise
    walk all the objects of torch and Transformers, and take half a second each time.
    """
    gc.collect()
    gc.freeze()


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if {"smollm", "minio", "chromium", "llama_cpp", "oci_registry"} & set(item.fixturenames):
            item.add_marker(pytest.mark.integration)


def is_local(host):
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return host in (None, "", "localhost", socket.gethostname())
    return address.is_loopback or address.is_unspecified


@pytest.fixture(autouse=True)
def offline(request, monkeypatch):
    """Fail a test of the quick tier if its process looks up another machine or connects to one."""
    refused = []
    real_lookup, real_connect = socket.getaddrinfo, socket.socket.connect

    def check(host):
        if not is_local(host := host.decode() if isinstance(host, bytes) else host):
            refused.append(host)
            raise socket.gaierror(socket.EAI_NONAME, "Name or service not known")

    def lookup(host, *arguments, **options):
        check(host)
        return real_lookup(host, *arguments, **options)

    def connect(self, address):
        if self.family in (socket.AF_INET, socket.AF_INET6):
            check(address[0])
        return real_connect(self, address)

    if not any(map(request.node.get_closest_marker, OTHER_TIERS)):
        monkeypatch.setattr(socket, "getaddrinfo", lookup)
        monkeypatch.setattr(socket.socket, "connect", connect)
    yield
    # The code under test may have caught the error, so the test fails here.
    assert not refused, f"The test tried to reach {refused[0]}. Mark it as `integration`."


@pytest.fixture(scope="session")
def chromium():
    return program("chromium", "chromium-browser", "google-chrome")


@pytest.fixture
def llama_cpp(monkeypatch):
    """Put llama.cpp's programs on PATH."""
    folder = Path(program("llama-server")).resolve().parent
    monkeypatch.setenv("PATH", f"{os.environ['PATH']}{os.pathsep}{folder}")


@pytest.fixture(autouse=True)
def store(tmp_path_factory, monkeypatch):
    """Every test has a store of its own, and so have the processes that it starts."""
    monkeypatch.setenv("KFP_FINETUNE_STORE", str(tmp_path_factory.mktemp("store")))
    return open_store()


@pytest.fixture(autouse=True)
def plain_print(monkeypatch):
    """KFP's local runner indents `print` during a task, and parallel tasks can leave it so."""
    monkeypatch.setattr("builtins.print", print)


def collect_log(level):
    lines = []
    handler = logging.Handler(level)
    handler.emit = lambda record: lines.append(record.getMessage())
    logs.log.addHandler(handler)
    logs.log.setLevel(level)
    return lines


@pytest.fixture(autouse=True)
def messages():
    """Collect the lines that the library logs."""
    logs.log.handlers = []
    return collect_log(logging.INFO)


@pytest.fixture
def details(messages):
    """Collect the lines for debugging too."""
    return collect_log(logging.DEBUG)


@pytest.fixture(scope="session")
def shared():
    folder = Path(os.environ.get("KFP_FINETUNE_SHARED", ROOT.parent / "shared"))
    if not (folder / "data").is_dir():
        pytest.skip(f"no public datasets in {folder}; set KFP_FINETUNE_SHARED")
    return folder


@pytest.fixture(scope="session")
def session_store(tmp_path_factory):
    return FolderStore(root=tmp_path_factory.mktemp("session-store"))


@pytest.fixture(scope="session")
def smollm(session_store):
    return download_model(SMOLLM, session_store).path


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    from support import tiny

    return tiny.make_model(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="session")
def dataset(tmp_path_factory):
    from support import tiny

    return tiny.write_jsonl(tmp_path_factory.mktemp("data") / "colours.jsonl", tiny.colour_rows())


@pytest.fixture(scope="session")
def data(dataset, model, session_store):
    return prepare_dataset(dataset, model, DataSettings(eval_fraction=0.2), store=session_store)


@pytest.fixture(scope="session")
def overfitting(dataset, model, session_store, tmp_path_factory):
    """Prepare data with wrong held-out colours, so that the held-out loss falls, then rises."""
    from support import tiny

    wrong = [
        a | {"completion": b["completion"]} for a, b in itertools.pairwise(tiny.colour_rows(9))
    ]
    path = tiny.write_jsonl(tmp_path_factory.mktemp("data") / "wrong.jsonl", wrong)
    return prepare_dataset(dataset, model, eval_dataset=path, store=session_store)


@pytest.fixture
def hub(monkeypatch, tmp_path_factory):
    with Hub() as server:
        home = tmp_path_factory.mktemp("hf-home")
        monkeypatch.setenv("HF_ENDPOINT", server.url)
        monkeypatch.setenv("HF_HOME", str(home))
        monkeypatch.delenv("HF_TOKEN", raising=False)
        # The client read its environment when it was imported.
        template = server.url + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "ENDPOINT", server.url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "HF_TOKEN_PATH", str(home / "token"))
        monkeypatch.setattr(retries, "FIRST_PAUSE_SECONDS", 0.001)
        monkeypatch.setattr(retries, "OUTAGE_SECONDS", 0.2)
        yield server
        server.released.set()
        server.shutdown()


@pytest.fixture
def webhook(monkeypatch):
    """A webhook whose URL is in HOOK."""
    with Webhook() as server:
        monkeypatch.setenv("HOOK", f"{server.url}\n")
        monkeypatch.setattr("kfp_finetune.outcomes.notify.FIRST_PAUSE_SECONDS", 0.001)
        yield server
        server.shutdown()


@dataclass
class Bucket:
    endpoint: str
    name: str
    files: Any
    key_id = "minio-key-id-4417"
    secret = "minio-secret-90c2e1"
    region = "eu-north-7"

    def put(self, key, content):
        self.files.pipe(f"{self.name}/{key}", content)
        return f"s3://{self.name}/{key}"


@pytest.fixture(scope="session")
def minio_server(tmp_path_factory):
    server = Minio(tmp_path_factory.mktemp("minio"), Bucket.key_id, Bucket.secret, Bucket.region)
    try:
        server.start()
        yield server
    finally:
        server.stop()


@pytest.fixture(scope="session")
def minio(minio_server):
    return minio_server.url


@pytest.fixture
def bucket(minio, monkeypatch):
    """A new bucket in a real MinIO, with its credentials and region in the environment."""
    import s3fs

    monkeypatch.setenv("AWS_ACCESS_KEY_ID", Bucket.key_id)
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", Bucket.secret)
    monkeypatch.setenv("AWS_REGION", Bucket.region)
    monkeypatch.setenv("AWS_ENDPOINT_URL", minio)
    files = s3fs.S3FileSystem(
        endpoint_url=minio, client_kwargs={"region_name": Bucket.region}, skip_instance_cache=True
    )
    name = f"test-{uuid.uuid4().hex}"
    files.mkdir(name)
    return Bucket(minio, name, files)


@pytest.fixture(scope="module", params=["mkl", "onednn"])
def either_library(request):
    """Run a test once with each matrix library, whichever this processor would prefer."""
    import torch

    from kfp_finetune.models import matmul

    if request.param == "onednn" and not hasattr(torch.ops.mkldnn, "_linear_pointwise"):
        pytest.skip("this torch has no oneDNN")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(matmul, "prefers_onednn", lambda: request.param == "onednn")
        yield request.param


@pytest.fixture
def other_store(tmp_path_factory):
    """Give a second store, for the uninterrupted or single-process run to compare with."""
    return FolderStore(root=tmp_path_factory.mktemp("other-store"))


@pytest.fixture
def forked_ranks(monkeypatch):
    """Have local jobs fork their ranks, which saves the imports. Gives the back ends made."""
    from support.ranks import ForkedBackend

    made = []

    def make(job):
        made.append(ForkedBackend(job))
        return made[-1]

    monkeypatch.setattr("kfp_finetune.launch.follow.LocalBackend", make)
    return made


@pytest.fixture
def interrupt(monkeypatch):
    """Have the next in-process training get SIGTERM, or die, just after a step."""
    from kfp_finetune.engine.progress import Progress

    def arrange(at_step, how="SIGTERM"):
        real = Progress.step

        def step(self, number, **measured):
            real(self, number, **measured)
            if number == at_step:
                monkeypatch.setattr(Progress, "step", real)
                if how != "SIGTERM":
                    raise how
                os.kill(os.getpid(), signal.SIGTERM)

        monkeypatch.setattr(Progress, "step", step)

    return arrange


@pytest.fixture
def show(capsys):
    """Run `data show`, and return its exit status, its rows and its standard error."""

    def run(*arguments):
        status = main(["data", "show", *map(str, arguments)])
        printed = capsys.readouterr()
        return status, [json.loads(line) for line in printed.out.splitlines()], printed.err

    return run
