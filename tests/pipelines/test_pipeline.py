import inspect
import json
import re
import runpy
import shutil
from pathlib import Path

import pytest
import yaml
from kfp import dsl, local
from kfp.components import load_component_from_file
from support import reference
from support.processes import ROOT

from kfp_finetune import components, pipelines
from kfp_finetune.cli import main
from kfp_finetune.errors import SettingsError
from kfp_finetune.pipelines import finetune
from kfp_finetune.records import Outcome, Result, Training

COMMITTED = ROOT / "pipelines/finetune.yaml"
STEPS = [
    name for name in components.__all__ if hasattr(getattr(components, name), "component_spec")
]
SITE = """
image: example.org/cuda:1
gpus_per_node: 4
queue: research
node_selector: {pool: h100}
pvc_name: team-store
step_env: {HF_ENDPOINT: "https://mirror.example.org"}
step_labels: {team: search}
step_tolerations: [{key: team, operator: Exists}]
step_node_selector: {pool: small}
step_memory: 4Gi
ca_bundle: company-ca
model_cache: shared-models
notify: team-hook
"""


def documents(path):
    pipeline, platforms = yaml.safe_load_all(path.read_text())
    del pipeline["sdkVersion"]
    return pipeline, platforms["platforms"]["kubernetes"]["deploymentSpec"]["executors"]


def compiled(tmp_path, *flags):
    assert main(["compile", *flags, f"--output={tmp_path}/compiled.yaml"]) == 0
    return documents(tmp_path / "compiled.yaml")


def constant(value):
    return {"runtimeValue": {"constant": value}}


def tasks_of(pipeline):
    """Every task at any depth, by its name."""
    graphs = (c["dag"] for c in (pipeline["root"], *pipeline["components"].values()) if "dag" in c)
    return {name: task for graph in graphs for name, task in graph["tasks"].items()}


def form_of(pipeline):
    return pipeline["root"]["inputDefinitions"]["parameters"]


@pytest.fixture
def runner(tmp_path):
    local.init(runner=local.SubprocessRunner(use_venv=False), pipeline_root=str(tmp_path / "kfp"))


@pytest.mark.integration
def test_the_committed_yaml_is_current_and_loads_without_the_package(tmp_path):
    paths = runpy.run_path(ROOT / "scripts/compile_yaml.py")["compile_all"](tmp_path)

    def content(path):
        return re.sub("sdkVersion: .*", "", path.read_text())

    assert sorted(paths) == sorted(p.relative_to(ROOT) for p in ROOT.glob("[cp][oi]*s/*.yaml"))
    for path in paths:
        assert content(ROOT / path) == content(tmp_path / path), "run `make generate`"
        assert load_component_from_file(str(ROOT / path)).name == path.stem.replace("_", "-")
    assert len(paths) == len(STEPS) + 8
    assert sorted(load_component_from_file(str(COMMITTED)).required_inputs) == ["dataset", "model"]


def test_the_signatures_are_checked_in_and_current():
    script = runpy.run_path(ROOT / "scripts/write_signatures.py")

    assert script["TARGET"].read_text() == script["source"](), "run `make generate`"
    assert inspect.getsourcefile(components.train.python_func).endswith("signatures.py")


def test_the_form_has_a_dozen_boxes_and_one_for_the_rest():
    form = form_of(documents(COMMITTED)[0])
    searching = form_of(documents(COMMITTED.with_name("tune_and_finetune.yaml"))[0])

    assert set(form) == {
        *("model", "dataset", "prompt_column", "response_column", "name", "output", "method"),
        *("learning_rate", "epochs", "num_nodes", "gpus_per_node", "image", "settings"),
    }
    assert form["settings"]["parameterType"] == "STRUCT"
    assert searching.keys() - form.keys() == {"search", "objective", "max_trials"}


@pytest.mark.parametrize("name", ["finetune", "tune_and_finetune"])
def test_the_spec_is_small_and_a_run_is_a_straight_line_of_few_pods(name):
    path = COMMITTED.with_name(f"{name}.yaml")
    pipeline, pods = documents(path)
    tasks = tasks_of(pipeline)
    line = ["check", "download", "prepare", "train", "evaluate", "publish", "deliver"]

    assert path.stat().st_size < 60_000
    # The root and each group cost a driver's pod, and each step a driver's and its own.
    assert 1 + len(tasks) + len(pods) <= 18
    assert [tasks[name].get("dependentTasks", []) for name in line] == [
        [],
        *([n] for n in line[:-1]),
    ]
    assert tasks.keys() == {*line, "fine-tune", "clean-up"}
    assert all(re.fullmatch(r"[A-Z][a-z -]+", task["taskInfo"]["name"]) for task in tasks.values())
    assert all(len(tasks[name]["inputs"]["parameters"]) <= 2 for name in line[1:])


def test_every_step_mounts_the_claim_skips_kfps_cache_and_installs_nothing():
    pipeline, pods = documents(COMMITTED)

    assert pods.keys() == pipeline["deploymentSpec"]["executors"].keys()
    for pod in pods.values():
        (mount,) = pod["pvcMount"]
        assert mount["mountPath"] == "/mnt/kfp-finetune"
        assert mount["pvcNameParameter"] == constant("kfp-finetune")
    assert "enableCache" not in COMMITTED.read_text()
    assert "pip install" not in COMMITTED.read_text()


def test_an_exit_handler_cleans_up_under_the_id_that_labels_the_jobs():
    tasks = tasks_of(documents(COMMITTED)[0])

    assert tasks["clean-up"]["triggerPolicy"] == {"strategy": "ALL_UPSTREAM_TASKS_COMPLETED"}
    for name in ("check", "clean-up"):
        run_id = tasks[name]["inputs"]["parameters"]["run_id"]
        assert run_id == constant(dsl.PIPELINE_JOB_ID_PLACEHOLDER)


@pytest.mark.integration
def test_a_long_step_is_retried_however_late_and_by_a_policy_only_on_request(tmp_path):
    tasks = tasks_of(documents(COMMITTED)[0])
    always = tasks_of(compiled(tmp_path, "--step-retry-policy=Always")[0])

    for name in ("download", "prepare", "train", "evaluate", "publish"):
        policy = tasks[name]["retryPolicy"]
        assert (policy["maxRetryCount"], policy["backoffMaxDuration"]) == (3, f"{720 * 3600}s")
        assert "policy" not in policy
        assert "ALWAYS" in always[name]["retryPolicy"]["policy"].upper()


def test_secrets_are_optional_files_and_only_in_the_steps_that_reach_outside():
    pods = documents(COMMITTED)[1]

    mounted = {
        name.removeprefix("exec-"): sorted(
            s["secretName"][13:] for s in pod.get("secretAsVolume", [])
        )
        for name, pod in pods.items()
    }

    outside = ["hf", "s3"]
    assert mounted == {
        **dict.fromkeys(("download", "evaluate", "deliver", "clean-up"), outside),
        **{name: ["hf", "publish", "s3"] for name in ("check", "publish")},
        **{"train": ["hf", "mlflow", "s3"], "prepare": []},
    }
    assert all(s["optional"] for pod in pods.values() for s in pod.get("secretAsVolume", []))
    assert "secretAsEnv" not in COMMITTED.read_text()


@pytest.mark.integration
def test_a_sites_config_gives_the_defaults_and_shapes_every_steps_pod(tmp_path):
    (config := tmp_path / "site.yaml").write_text(SITE)

    pipeline, pods = compiled(tmp_path, f"--config={config}", "--fields=lora_rank,queue")

    form = form_of(pipeline)
    assert len(form) == 15
    defaults = {name: form[name]["defaultValue"] for name in ("gpus_per_node", "image", "queue")}
    assert defaults == {"gpus_per_node": "4", "image": "example.org/cuda:1", "queue": "research"}
    assert '"pool": "h100"' in str(tasks_of(pipeline)["check"]["inputs"]["parameters"]["defaults"])
    for name, pod in pods.items():
        container = pipeline["deploymentSpec"]["executors"][name]["container"]
        assert "HF_ENDPOINT=https://mirror.example.org" in container["command"]
        assert container["resources"]["resourceMemoryRequest"] == "4Gi"
        assert pod["podMetadata"]["labels"] == {"team": "search"}
        assert pod["tolerations"] == [{"key": "team", "operator": "Exists"}]
        assert pod["nodeSelector"] == {"labels": {"pool": "small"}}
        assert [each["configMapName"] for each in pod["configMapAsVolume"]] == ["company-ca"]
        claims = ["team-store"] if name == "exec-clean-up" else ["team-store", "shared-models"]
        assert [mount["constant"] for mount in pod["pvcMount"]] == claims
        hooks = [s for s in pod.get("secretAsVolume", []) if s["secretName"] == "team-hook"]
        assert len(hooks) == (name in ("exec-check", "exec-deliver", "exec-clean-up"))


@pytest.mark.integration
def test_every_setting_can_have_a_box_and_a_claims_name_then_reaches_every_pod(tmp_path):
    pipeline, pods = compiled(tmp_path, "--fields=all")

    assert {"pvc_name", "lora_rank", "serve_as", "settings"} <= form_of(pipeline).keys()
    assert "search" not in form_of(pipeline)
    assert {"exec-list-shards", "exec-prepare-shard"} <= pods.keys()
    graphs = [c for c in (pipeline["root"], *pipeline["components"].values()) if "dag" in c]
    for graph in graphs:
        for task in graph["dag"]["tasks"].values():
            label = pipeline["components"][task["componentRef"]["name"]].get("executorLabel")
            for mount in pods[label]["pvcMount"] if label else ():
                name = mount["pvcNameParameter"]["componentInputParameter"]
                assert name in graph["inputDefinitions"]["parameters"], label


@pytest.mark.parametrize(
    ("flag", "words"),
    [
        ("--fields=lora_rnak", "Did you mean lora_rank"),
        ("--fields=step_labels", "must be a constant"),
        ("--pvc-name=my.claim", "no dot"),
        ("--hf-secret=kfp-finetune", "KFP cannot mount both"),
        ("--step-env=HF_TOKEN=sesame", "step_env cannot hold HF_TOKEN"),
        ("--step-env=HTTPS_PROXY=http://me:sesame@proxy", "as the key HTTPS_PROXY"),
        ("--step-env=A=$(HF_TOKEN)", "would replace"),
        ("--step-labels=team=a b", "is no Kubernetes label"),
        ("--step-tolerations=[{operator: exists}]", "Equal or Exists"),
        ("--notify=https://hooks.example.org/sesame", "never the URL itself"),
    ],
)
def test_compile_refuses_what_could_not_run(tmp_path, capsys, flag, words):
    assert main(["compile", flag, f"--output={tmp_path}/a.yaml"]) == 2

    said = capsys.readouterr().err
    assert words in said
    assert "sesame" not in said


@pytest.mark.integration
def test_compile_sets_the_image_of_every_step(tmp_path):
    assert main(["compile", "--image=example.org/ft:1", f"--output={tmp_path}/a.yaml"]) == 0

    images = re.findall(r"^ +image: (\S+)$", (tmp_path / "a.yaml").read_text(), re.MULTILINE)
    assert set(images) == {"example.org/ft:1"}


@pytest.mark.integration
def test_compiled_for_a_bucket_no_step_mounts_a_claim(tmp_path):
    assert main(["compile", "--store=s3://b/store", f"--output={tmp_path}/a.yaml"]) == 0

    pipeline, pods = documents(tmp_path / "a.yaml")
    assert pods.keys() == documents(COMMITTED)[1].keys()
    for name, pod in pods.items():
        container = pipeline["deploymentSpec"]["executors"][name]["container"]
        assert container["env"] == [{"name": "KFP_FINETUNE_STORE", "value": "s3://b/store"}]
        assert "pvcMount" not in pod
        assert [each["secretName"] for each in pod["secretAsVolume"]].count("kfp-finetune-s3") == 1


@pytest.mark.integration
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


@pytest.mark.integration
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


@pytest.mark.integration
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
        for name in ("loss", "perplexity", "exact_match", "accuracy", "macro_f1")
    }


@pytest.mark.integration
def test_the_pipeline_evaluate_keeps_its_report_when_a_floor_is_missed(
    runner, model, dataset, tmp_path, capsys
):
    given = {"model": str(model), "against": str(model), "dataset": str(dataset)}
    given |= {"output": str(tmp_path / "out"), "settings": {"max_new_tokens": 2}}

    with pytest.raises(RuntimeError, match="FAILURE"):
        pipelines.evaluate(**given, require="accuracy>=0.9")

    assert "require demands accuracy>=0.9" in capsys.readouterr().out
    result = Result.read(tmp_path / "out")
    assert (result.status, result.eval_rows, result.base) == ("rejected", 64, result.tuned)


@pytest.mark.integration
def test_the_component_evaluate_model_gives_its_figures_and_a_page_without_rows(
    runner, model, dataset
):
    task = components.evaluate_model(model=str(model), dataset=str(dataset), max_new_tokens=2)

    result = Result.read(Path(task.outputs["report"]))
    assert task.outputs["metrics"].metadata["model_loss"] == result.tuned.loss
    assert "what colour" not in Path(task.outputs["html"].path).read_text()
    assert "what colour" in Path(task.outputs["report"], "report.html").read_text()


@pytest.mark.integration
def test_the_committed_yaml_runs_with_only_a_model_and_a_dataset(
    runner, model, dataset, store, tmp_path
):
    pipeline = load_component_from_file(str(COMMITTED))

    pipeline(model=str(model), dataset=str(dataset))

    (page,) = (tmp_path / "kfp").glob("*/evaluate/report")
    (output,) = store.root.glob("outputs/*")
    result = json.loads((output / "result.json").read_text())
    assert (result["status"], result["published_version"]) == ("succeeded", 1)
    assert f"to {result['tuned']['loss']:.4f}" in page.read_text()
    assert result["published"] in (output / "report.html").read_text()
    assert Outcome.read(output).result.model_dump(mode="json") == result
