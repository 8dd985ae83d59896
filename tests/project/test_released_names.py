"""Everything that the released docs show is still there, and takes what it took."""

import inspect
import json
import pkgutil
import re
import subprocess
import sys

import pytest
from pydantic import BaseModel
from support.nights import night
from support.processes import ROOT, flags

from kfp_finetune import components, pipelines
from kfp_finetune.cli import main
from kfp_finetune.errors import StoppedError
from kfp_finetune.settings import Settings
from kfp_finetune.storage.versions import VersionHistory

DOCUMENTED = json.loads((ROOT / "tests/released/documented.json").read_text())
SIGNATURES = json.loads((ROOT / "tests/released/signatures.json").read_text())


@pytest.mark.parametrize("name", DOCUMENTED["python"])
def test_a_python_name_resolves(name):
    owner, _, member = name.rpartition(".")
    found = pkgutil.resolve_name(owner)

    if isinstance(found, type) and issubclass(found, BaseModel):
        assert member in {*found.model_fields, *dir(found)}
    elif isinstance(found, type):
        set_on_instances = found.__init__.__code__.co_names
        assert member in {*set_on_instances, *dir(found)}
    else:
        assert pkgutil.resolve_name(name)


@pytest.mark.parametrize(("name", "released"), SIGNATURES["python"].items())
def test_a_function_takes_its_released_arguments_and_needs_no_more(name, released):
    parameters = inspect.signature(pkgutil.resolve_name(name)).parameters.values()

    assert {*released["required"], *released["optional"]} <= {each.name for each in parameters}
    assert {
        each.name for each in parameters if each.default is each.empty and "*" not in str(each)
    } <= set(released["required"])


@pytest.mark.parametrize("name", DOCUMENTED["components"])
def test_a_component_keeps_its_inputs_and_outputs(name):
    spec, released = getattr(components, name).component_spec, SIGNATURES["components"][name]
    inputs = {f"{key}: {each.type}": each for key, each in spec.inputs.items()}
    outputs = {f"{key}: {each.type}" for key, each in (spec.outputs or {}).items()}

    assert {*released["required"], *released["optional"]} <= inputs.keys()
    assert {key for key, each in inputs.items() if not each.optional} <= set(released["required"])
    assert set(released["outputs"]) <= outputs
    assert len(released["outputs"]) != 1 or len(outputs) == 1, "task.output needs a single one"


@pytest.mark.parametrize("name", DOCUMENTED["pipelines"])
def test_a_pipeline_is_there_in_python_and_as_yaml(name):
    assert getattr(pipelines, name).pipeline_spec.root.dag.tasks
    assert (ROOT / "pipelines" / f"{name}.yaml").is_file()


@pytest.mark.parametrize("verb", DOCUMENTED["verbs"])
def test_a_command_keeps_its_flags(verb, capsys):
    def printed(flag):
        with pytest.raises(SystemExit):
            main([*verb.split(), flag])
        return set(re.findall(r"--[\w-]+", capsys.readouterr().out))

    shown = printed("--help")
    assert set(SIGNATURES["flags"][verb]) <= (
        printed("--help-all") if "--help-all" in shown else shown
    )


def test_every_released_setting_is_still_one():
    assert set(SIGNATURES["settings"]) <= Settings.model_fields.keys()


@pytest.mark.integration
def test_runs_leave_every_documented_file(model, dataset, store, interrupt):
    search = {"search": "learning_rate=0.01,0.02", "max_trials": 1, "generate_samples": 0}
    given = flags(model=model, dataset=dataset, name="colours", max_steps=4, **search)
    output = store.root / "outputs/colours"
    command = [sys.executable, "-m", "kfp_finetune", "tune", *given, f"--output={output}"]
    subprocess.run(command, check=True, capture_output=True)
    assert night(model, dataset, name="strict", min_improvement=0.99).status == "rejected"
    VersionHistory("colours").pin("a-service", 1)
    interrupt(2)
    with pytest.raises(StoppedError):
        night(model, dataset, seed=1)

    patterns = [re.sub(r"<\w+>|N(?=/)", "*", path) for path in DOCUMENTED["outputs"]]

    assert [pattern for pattern in patterns if not any(store.root.rglob(pattern))] == []
