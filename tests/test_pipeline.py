import json
import re
import runpy
import shutil

import pytest
import yaml
from kfp import dsl, local
from kfp.components import load_component_from_file
from support import reference
from support.processes import ROOT

from kfp_finetune import components
from kfp_finetune.cli import main
from kfp_finetune.errors import SettingsError
from kfp_finetune.pipelines import finetune
from kfp_finetune.records import Training

COMMITTED = ROOT / "pipelines/finetune.yaml"
STEPS = [
    name for name in components.__all__ if hasattr(getattr(components, name), "component_spec")
]


def documents(path):
    pipeline, platforms = yaml.safe_load_all(path.read_text())
    del pipeline["sdkVersion"]
    return pipeline, platforms["platforms"]["kubernetes"]["deploymentSpec"]["executors"]


def passed_down(name):
    """How a step inside a group refers to a parameter, which every group round it must declare."""
    components, channel = documents(COMMITTED)[0]["components"], f"pipelinechannel--{name}"
    for group in [
        "comp-exit-handler-1",
        *filter(re.compile(".*(loop|condition)").match, components),
    ]:
        if name == "pvc_name" or "exit" in group:
            assert channel in components[group]["inputDefinitions"]["parameters"]
    return {"componentInputParameter": channel}


@pytest.fixture
def runner(tmp_path):
    local.init(runner=local.SubprocessRunner(use_venv=False), pipeline_root=str(tmp_path / "kfp"))


def test_the_committed_yaml_is_current_and_loads_without_the_package(tmp_path):
    paths = runpy.run_path(ROOT / "scripts/compile_yaml.py")["compile_all"](tmp_path)

    def content(path):
        return re.sub("sdkVersion: .*", "", path.read_text())

    assert sorted(paths) == sorted(p.relative_to(ROOT) for p in ROOT.glob("[cp][oi]*s/*.yaml"))
    for path in paths:
        assert content(ROOT / path) == content(tmp_path / path), "run `make generate`"
        assert load_component_from_file(str(ROOT / path)).name == path.stem.replace("_", "-")
    assert len(paths) == len(STEPS) + 3
    assert sorted(load_component_from_file(str(COMMITTED)).required_inputs) == ["dataset", "model"]


def test_every_step_mounts_the_claim_skips_kfps_cache_and_installs_nothing():
    pipeline, pods = documents(COMMITTED)

    graphs = [c["dag"]["tasks"] for c in pipeline["components"].values() if "dag" in c]
    steps = {
        component["executorLabel"]: task
        for task in (task for graph in graphs for task in graph.values())
        if "dag" not in (component := pipeline["components"][task["componentRef"]["name"]])
    }
    assert pods.keys() == steps.keys()
    for pod in pods.values():
        (mount,) = pod["pvcMount"]
        assert mount["mountPath"] == "/mnt/kfp-finetune"
        assert mount["pvcNameParameter"] == passed_down("pvc_name")
    for task in [*steps.values(), pipeline["root"]["dag"]["tasks"]["clean-up"]]:
        assert not task["cachingOptions"].get("enableCache")
    assert "pip install" not in COMMITTED.read_text()


def test_an_exit_handler_cleans_up_under_the_id_that_labels_the_jobs():
    pipeline, _ = documents(COMMITTED)
    steps = pipeline["components"]["comp-exit-handler-1"]["dag"]["tasks"]
    clean_up = pipeline["root"]["dag"]["tasks"]["clean-up"]

    assert clean_up["triggerPolicy"] == {"strategy": "ALL_UPSTREAM_TASKS_COMPLETED"}
    assert steps["train"]["retryPolicy"]["maxRetryCount"] == 3
    for task in (clean_up, steps["train"], steps["evaluate"]):
        run_id = task["inputs"]["parameters"]["run_id"]
        assert run_id == {"runtimeValue": {"constant": dsl.PIPELINE_JOB_ID_PLACEHOLDER}}


def test_only_steps_that_reach_outside_get_the_secrets_and_both_are_optional():
    secrets = {
        name: pod["secretAsEnv"]
        for name, pod in documents(COMMITTED)[1].items()
        if "secretAsEnv" in pod
    }

    (for_the_output,) = secrets.pop("exec-deliver")
    assert for_the_output["secretNameParameter"] == passed_down("s3_secret")
    assert secrets["exec-train"].pop()["secretNameParameter"] == passed_down("mlflow_secret")
    reaching = ("check-settings", "download-dataset", "download-model", "gate", "publish", "train")
    assert sorted(secrets) == [f"exec-{name}" for name in reaching]
    for hub, s3 in secrets.values():
        assert hub["optional"] is s3["optional"] is True
        assert hub["secretNameParameter"] == passed_down("hf_secret")
        assert hub["keyToEnv"] == [{"envVar": "HF_TOKEN", "secretKey": "HF_TOKEN"}]
        assert "AWS_SECRET_ACCESS_KEY" in [key["envVar"] for key in s3["keyToEnv"]]


def test_compile_sets_the_image_of_every_step(tmp_path):
    assert main(["compile", "--image=example.org/ft:1", f"--output={tmp_path}/a.yaml"]) == 0

    images = re.findall(r"^ +image: (\S+)$", (tmp_path / "a.yaml").read_text(), re.MULTILINE)
    assert set(images) == {"example.org/ft:1"}


def test_compiled_for_a_bucket_no_step_mounts_a_claim(tmp_path):
    assert main(["compile", "--store=s3://b/store", f"--output={tmp_path}/a.yaml"]) == 0

    pipeline, pods = documents(tmp_path / "a.yaml")
    assert pods.keys() == documents(COMMITTED)[1].keys()
    for name, pod in pods.items():
        container = pipeline["deploymentSpec"]["executors"][name]["container"]
        assert container["env"] == [{"name": "KFP_FINETUNE_STORE", "value": "s3://b/store"}]
        assert "pvcMount" not in pod
        assert passed_down("s3_secret") in [
            each["secretNameParameter"] for each in pod["secretAsEnv"]
        ]


def test_compile_overwrites_no_file_but_its_own(tmp_path):
    (tmp_path / "mine.yaml").write_text("seed: 1\n")

    statuses = [main(["compile", f"--output={tmp_path}/{n}.yaml"]) for n in ("new", "new", "mine")]

    assert statuses == [0, 0, 2]
    assert (tmp_path / "mine.yaml").read_text() == "seed: 1\n"


@pytest.mark.parametrize("name", STEPS)
def test_a_component_describes_itself_and_every_input_and_output(name):
    spec = getattr(components, name).component_spec

    assert spec.description.endswith(".")
    assert [
        key for key, io in [*spec.inputs.items(), *spec.outputs.items()] if not io.description
    ] == []


def test_a_mistyped_input_gets_the_nearest_name():
    with pytest.raises(SettingsError, match="Did you mean max_steps"):
        components.train(model="m", data="d", max_step=3)


def test_a_wrong_form_value_fails_the_first_step(runner, hub, model, capsys):
    hub.publish("org/m", model)

    with pytest.raises(RuntimeError, match="FAILURE"):
        finetune(model="hf://org/m", dataset="hf://org/d", learning_rate="fast")

    assert "learning_rate is 'fast'" in capsys.readouterr().out
    assert hub.downloads == []


@dsl.component(base_image="python:3.11", install_kfp_package=False)
def halve_the_head(model: str, copy: str) -> str:
    import shutil

    from safetensors.numpy import load_file, save_file

    weights = load_file(f"{model}/model.safetensors")
    weights["lm_head.weight"] = weights["lm_head.weight"] / 2
    shutil.copytree(model, copy)
    save_file(weights, f"{copy}/model.safetensors", metadata={"format": "pt"})
    return copy


def test_components_work_in_a_users_own_pipeline_round_their_own_step(
    runner, model, dataset, data, store, tmp_path
):
    shutil.copytree(model, store.root / "mine")

    @dsl.pipeline
    def own(steps: int) -> dsl.Metrics:
        base = components.download_model(model="pvc://kfp-finetune/mine").outputs["model"]
        altered = components.use_store(halve_the_head(model=base, copy=str(tmp_path / "m"))).output
        prepared = components.prepare_dataset(dataset=dataset, model=altered, eval_fraction=0.2)
        shared = {"model": altered, "data": prepared.outputs["data"]}
        trained = components.train(**shared, max_steps=steps, learning_rate=1e-2, eval_steps=None)
        tuned = trained.outputs["tuned_model"]
        return components.evaluate(**shared, tuned_model=tuned, generate_samples=2).outputs[
            "metrics"
        ]

    metrics = own(steps=5).output.metadata

    (training,) = store.root.glob("trainings/*/training.json")
    expected = reference.loss(reference.load(tmp_path / "m"), data.eval).item()
    assert Training.read(training.parent).steps == 5
    assert metrics["tuned_loss"] < metrics["base_loss"] == pytest.approx(expected, rel=1e-5)
    assert set(metrics) == {
        f"{side}_{name}"
        for side in ("base", "tuned")
        for name in ("loss", "perplexity", "exact_match")
    }


def test_the_committed_yaml_runs_with_only_a_model_and_a_dataset(
    runner, model, dataset, store, tmp_path
):
    pipeline = load_component_from_file(str(COMMITTED))

    pipeline(model=str(model), dataset=str(dataset))

    (page,) = (tmp_path / "kfp").glob("*/report/html")
    (output,) = store.root.glob("outputs/*")
    result = json.loads((output / "result.json").read_text())
    assert (result["status"], result["published_version"]) == ("succeeded", 1)
    assert result["verdict"] in page.read_text()
    assert result["published"] in (output / "report.html").read_text()
