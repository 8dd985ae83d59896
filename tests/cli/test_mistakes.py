"""What a new user gets wrong. Each mistake gets one message with its fix, and costs no file."""

import re

import pytest
from support.processes import flags, free_port, run_command

pytestmark = pytest.mark.slow

NOWHERE = f"http://127.0.0.1:{free_port()}"
MISTAKES = {
    "a mistyped model": ({"model": "hf://org/modle"}, "was not found.*Check"),
    "a model without hf://": ({"model": "org/model"}, "no model at.*write hf://"),
    "no token": ({"model": "hf://org/private"}, "HF_TOKEN"),
    "a missing file": ({"dataset": "row.csv"}, "There is no dataset.*row.csv"),
    "a wrong column": ({"prompt_column": "txt"}, r"Did you mean text\?"),
    "no bucket credentials": (
        {"dataset": "s3://bucket/rows.csv", "s3_endpoint": "MINIO"},
        "AWS_ACCESS_KEY_ID",
    ),
    "a mistyped flag": ({"learning_rte": 1e-4}, "Did you mean --learning-rate"),
    "a mistyped value": ({"method": "qlroa"}, "Did you mean qlora"),
    "a mistyped key in a config": ({"config": "run.yaml"}, "Did you mean epochs"),
    "an output folder with other files": ({"output": "thesis"}, "holds other files.*new or empty"),
    "a file as the output": ({"output": "rows.csv"}, "rows.csv.*folder"),
    "several nodes on a laptop": ({"num_nodes": 2}, "needs a cluster.*procs_per_node"),
}


@pytest.fixture
def refusal(tmp_path, monkeypatch):
    """Run a command among a user's files, and give its exit status and its one message."""
    files = {
        "rows.csv": "text,label\n" + "".join(f"item {n},kind {n % 3}\n" for n in range(40)),
        "run.yaml": "epoch: 3\n",
        "thesis/result.json": "mine",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.chdir(tmp_path)

    def run(*arguments):
        done = run_command(*arguments)
        assert {name: (tmp_path / name).read_text() for name in files} == files
        assert [path.name for path in tmp_path.glob("thesis/*")] == ["result.json"]
        assert "Traceback" not in done.stdout + done.stderr
        (message,) = re.findall(r"^error: (.*)", done.stderr, re.MULTILINE | re.DOTALL)
        assert message.count("\n") == 1
        return done.returncode, message

    return run


@pytest.mark.parametrize(("wrong", "words"), MISTAKES.values(), ids=MISTAKES)
def test_a_mistake_in_a_run(refusal, hub, minio, model, wrong, words):
    hub.publish("org/model", model)
    hub.publish("org/private", model, token="hf_of-someone-else")
    right = {"model": "hf://org/model", "dataset": "rows.csv", "output": "out"}
    right |= {"prompt_column": "text", "response_column": "label"}

    status, message = refusal("run", *(f.replace("MINIO", minio) for f in flags(**right | wrong)))

    assert status == 2
    assert re.search(words, message), message


def test_no_cluster(refusal, monkeypatch):
    monkeypatch.setenv("KUBECONFIG", "absent")
    monkeypatch.delenv("KUBERNETES_SERVICE_HOST", raising=False)
    settings = flags(host=NOWHERE, model="hf://org/model", dataset="s3://bucket/rows.csv")

    assert re.search("No cluster is configured.*KUBECONFIG", refusal("doctor")[1])
    assert re.search("Cannot reach KFP.*port-forward", refusal("submit", *settings)[1])


def test_a_missing_extra(refusal, model, tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text("import sys; sys.modules['torch'] = None")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))

    _, message = refusal("run", *flags(model=model, dataset="rows.csv", output="out"))

    assert 'pip install ".[train]"' in message
