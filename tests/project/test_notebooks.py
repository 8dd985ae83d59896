import os
import re
import shutil
import sys

import nbformat
import pytest
from nbclient import NotebookClient
from support import tiny
from support.kfp_server import KfpServer
from support.processes import ROOT

NOTEBOOKS = sorted((ROOT / "notebooks").glob("*.ipynb"))
SHOWN = {
    "1": "Scores on all",
    "2": "Held-out loss: base",
    "3": "Recurring run",
    "4": r"(?s)Held-out loss fell.*a rank has +40 GB.*running",
    "5": r"(?s)preference_accuracy.*teacher_kl.*reward",
}


def test_the_notebooks_are_stored_without_output():
    cells = [cell for path in NOTEBOOKS for cell in nbformat.read(path, 4).cells]

    assert len(NOTEBOOKS) == len(SHOWN)
    assert not any(cell.get("outputs") for cell in cells)


@pytest.mark.slow
@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_a_notebook_runs(path, hub, model, tmp_path, monkeypatch):
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    (tmp_path / "notebooks").mkdir()
    hub.publish("HuggingFaceTB/SmolLM2-135M-Instruct", model)  # A tiny one, under its name.
    teacher = tiny.make_model(tmp_path / "teacher", hidden_size=64)
    hub.publish("HuggingFaceTB/SmolLM2-360M-Instruct", teacher)
    notebook = nbformat.read(path, 4)
    monkeypatch.setenv("PATH", os.path.dirname(sys.executable), prepend=os.pathsep)

    with KfpServer() as server:
        monkeypatch.setenv("KF_PIPELINES_ENDPOINT", server.url)
        NotebookClient(notebook, timeout=600).execute(cwd=tmp_path / "notebooks")
        server.shutdown()

    assert re.search(SHOWN[path.name[0]], str([cell.get("outputs") for cell in notebook.cells]))
