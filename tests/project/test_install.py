"""The package as a stranger gets it: a new environment, far from the checkout."""

import json
import re
import subprocess
import sys
from importlib import metadata
from importlib.util import cache_from_source
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from support.processes import ROOT, flags

pytestmark = pytest.mark.slow


def call(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def share_torch(python):
    """Link this environment's torch, and what it requires, into another: with CUDA it is 6 GB."""
    site = Path(call(python, "-c", "import site; print(site.getsitepackages()[0], end='')"))
    there = {each.name.lower() for each in metadata.distributions(path=[str(site)])}
    waiting, seen = [Requirement("torch")], set()
    while waiting:
        wanted = waiting.pop()
        package = metadata.distribution(wanted.name)
        for needed in map(Requirement, package.requires or []):
            extras = ({"extra": extra} for extra in wanted.extras or [""])
            if str(needed) not in seen and (
                not needed.marker or any(map(needed.marker.evaluate, extras))
            ):
                seen.add(str(needed))
                waiting.append(needed)
        if package.name.lower() not in there:
            there.add(package.name.lower())
            files = {str(file) for file in package.files if ".." not in file.parts}
            files |= {cache_from_source(file) for file in files if file.endswith(".py")}
            for file in files:
                if package.locate_file(file).exists() and not (site / file).exists():
                    (site / file).parent.mkdir(parents=True, exist_ok=True)
                    (site / file).symlink_to(package.locate_file(file))


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """The working tree as a commit, so that changes count before they are committed."""
    folder = tmp_path_factory.mktemp("repository")
    git = [
        "git",
        f"--git-dir={folder}",
        f"--work-tree={ROOT}",
        "-c",
        "user.name=t",
        "-c",
        "user.email=t@t",
    ]
    call("git", "init", "--bare", folder)
    call(*git, "add", "--all", cwd=ROOT)
    call(*git, "commit", "--no-gpg-sign", "--message=Snapshot", cwd=ROOT)
    return folder


def test_a_wheel_and_a_git_url_run_the_job_outside_the_checkout(
    repository, model, dataset, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    call("git", "clone", repository, "source")
    call(sys.executable, "-m", "build", "source", "--outdir=dist")
    (wheel,) = tmp_path.glob("dist/*.whl")
    # KFP pastes the interpreter's path into a shell command, so give it a space.
    call(sys.executable, "-m", "venv", "new env")
    python, command = tmp_path / "new env/bin/python", tmp_path / "new env/bin/kfp-finetune"
    pip = [python, "-m", "pip"]
    # Compiling every module takes pip minutes. Python compiles the few that a run imports.
    install = [*pip, "install", "--no-compile"]
    monkeypatch.delenv("PYTHONDONTWRITEBYTECODE", raising=False)

    def run(name):
        monkeypatch.setenv("KFP_FINETUNE_STORE", f"{name}-store")
        settings = flags(model=model, dataset=dataset, max_steps=4, output=name)
        return subprocess.run([command, "run", *settings], capture_output=True, text=True)

    def assert_runs(name):
        done = run(name)
        assert done.returncode == 0, done.stderr
        result = json.loads((tmp_path / name / "result.json").read_text())
        assert result["tuned"]["loss"] < result["base"]["loss"]

    call(*install, wheel)
    call(command, "compile")
    shipped = "import importlib.resources as r; print(r.files('kfp_finetune.pipelines'), end='')"
    assert (tmp_path / call(python, "-c", shipped) / "finetune.yaml").is_file()
    assert 'pip install ".[train]"' in run("base").stderr

    call(*install, f"{wheel}[data]")
    call(command, "data", "prepare", dataset, *flags(model=model, output="prepared"))
    assert "\ntorch" not in call(*pip, "list")

    share_torch(python)
    assert not re.search(r"Collecting (torch|nvidia)", call(*install, "torch==2.13.0"))
    call(*install, f"{wheel}[train]")
    assert_runs("from-wheel")

    call(*pip, "uninstall", "--yes", "kfp-finetune")
    call(*install, f"git+{repository.as_uri()}")
    assert_runs("from-git")
