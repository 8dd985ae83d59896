"""A real API server with the real CRDs. The test plays Katib's controller."""

import json
import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from kubeflow_katib_api.models import V1beta1Experiment
from support.processes import free_port, wait_until
from support.training import plain_loss

from kfp_finetune.launch.api import EXPERIMENTS
from kfp_finetune.launch.cluster import delete_run_jobs
from kfp_finetune.launch.kinds import Unusable
from kfp_finetune.search import katib, tune
from kfp_finetune.settings import LaunchSettings, SearchSettings, TrainingSettings

KATIBS_PATTERN = r"([\w|-]+)\s*=\s*([+-]?\d*(\.\d+)?([Ee][+-]?\d+)?)"
SPACE = {"learning_rate": "log(1e-4,1e30)", "lora_targets": ["q_proj,v_proj", "all"]}


class Submitted(Exception):
    pass


@pytest.fixture
def step(cluster, model, data, monkeypatch):
    """Have `tune` take itself for a step on a cluster with some CRDs."""

    def arrange(*crds):
        space, api = cluster(*crds)
        monkeypatch.setenv("KFP_POD_NAME", "step")
        monkeypatch.setattr("kfp_finetune.storage.sources.source.in_step_pod", lambda: False)
        monkeypatch.setattr(katib, "Api", lambda: api)
        monkeypatch.setattr(katib.Experiment, "poll_seconds", 0.2)

        def search(launch=None, **given):
            chosen = SearchSettings(**{"search": SPACE, "search_engine": "katib"} | given)
            where = LaunchSettings(image="example.org/image:1", **launch or {})
            settings = TrainingSettings(max_steps=4, eval_steps=2)
            return tune(model, data.folder, chosen, settings, launch=where, run_id="run-1")

        return space, api, search

    return arrange


def render(experiment, name, **assigned):
    """Make a trial's manifest as Katib does, by pasting text into JSON."""
    template = experiment["spec"]["trialTemplate"]
    text = json.dumps(template["trialSpec"])
    for each in template["trialParameters"]:
        value = name if each["reference"] == "${trialSpec.Name}" else assigned[each["reference"]]
        assert f"${{trialParameters.{each['name']}}}" in text
        text = text.replace(f"${{trialParameters.{each['name']}}}", value)
    assert "${trialParameters" not in text
    trial = json.loads(text)
    assert not trial["metadata"].keys() & {"name", "namespace"}
    trial["metadata"]["name"] = name
    return trial


@pytest.mark.parametrize(
    ("installed", "kind", "algorithm"),
    [
        ([], "Job", "tpe"),
        (["pytorchjob"], "PyTorchJob", "bayesian"),
        (["runtime", "2.3.0"], "TrainJob", "random"),
    ],
)
def test_the_experiment_and_its_trials_are_valid_and_the_exit_handler_deletes_it(
    step, monkeypatch, installed, kind, algorithm
):
    space, api, search = step("katib", *installed)

    def only_submit(self):
        api.create(EXPERIMENTS, self.manifest)  # The answer is lost, so the request is repeated.
        self.submit()
        for service in space.all("services"):  # Or the step ended before it had created these.
            space.kubectl("delete", "service", service["metadata"]["name"])
        assert self.attach()
        raise Submitted

    monkeypatch.setattr(katib.Experiment, "run", only_submit)
    with pytest.raises(Submitted):
        search(
            {"num_nodes": 2, "gpus_per_node": 4},
            algorithm=algorithm,
            max_trials=12,
            parallel_trials=2,
        )

    (experiment,) = space.all("experiments")
    spec, name = experiment["spec"], experiment["metadata"]["name"]
    assert V1beta1Experiment.from_dict({"spec": spec}).to_dict()["spec"] == spec
    assert (spec["maxTrialCount"], spec["parallelTrialCount"]) == (12, 2)
    assert spec["earlyStopping"]["algorithmName"] == "medianstop"
    assert len(name) <= 39
    trial = render(experiment, f"{name}-abcd1234", learning_rate="0.001", lora_targets="1")
    assert trial["kind"] == kind
    assert f'"name": "{spec["trialTemplate"]["primaryContainerName"]}"' in json.dumps(trial)
    space.kubectl("create", "--validate=strict", "--filename=-", stdin=json.dumps(trial).encode())
    if kind == "Job":
        pod, (service,) = trial["spec"]["template"], space.all("services")
        assert f"{name}-abcd1234-0.{pod['spec']['subdomain']}" in json.dumps(pod)
        assert service["metadata"]["name"] == pod["spec"]["subdomain"]
        assert service["spec"]["selector"].items() <= pod["metadata"]["labels"].items()
    assert delete_run_jobs("run-1", api) == [name, f"{name}-abcd1234"]


@pytest.fixture
def experiment(step, monkeypatch):
    """Submit a search whose trials are Jobs, and give its namespace and its backend."""

    def only_submit(self):
        self.submit()
        raise Submitted(self)

    def submit(**launch):
        space, _, search = step("katib")
        monkeypatch.setattr(katib.Experiment, "run", only_submit)
        with pytest.raises(Submitted) as submitted:
            search(launch)
        return space, submitted.value.args[0]

    return submit


def test_a_trials_job_is_as_kubernetes_writes_it_back_which_katib_demands(experiment):
    volume = {"name": "scratch", "emptyDir": {"sizeLimit": "1.5G", "medium": ""}}
    mount = {"name": "scratch", "mountPath": "/scratch", "readOnly": False}
    container = {"name": "node", "args": [], "volumeMounts": [mount]}
    space, backend = experiment(
        shm_size="1024Mi",
        env={"NCCL_DEBUG": ""},
        node_selector={"gpu": ""},
        tolerations=[{"key": "a", "operator": "Exists", "value": None, "effect": ""}],
        pod_patch={"spec": {"hostIPC": False, "volumes": [volume], "containers": [container]}},
    )
    trial = render(backend.manifest, "trial", learning_rate="0.001", lora_targets="1")

    options = ["--dry-run=server", "--output=json", "--filename=-"]
    written = json.loads(space.kubectl("create", *options, stdin=json.dumps(trial).encode()))

    def lost(ours, theirs, path=""):
        if isinstance(ours, list) and isinstance(theirs, list):
            ours, theirs = dict(enumerate(ours)), dict(enumerate(theirs))
        if not (isinstance(ours, dict) and isinstance(theirs, dict)):
            return [] if ours == theirs else [path]
        return [p for k in ours for p in lost(ours[k], theirs.get(k, ...), f"{path}/{k}")]

    assert lost(trial, written) == []
    pod = written["spec"]["template"]["spec"]
    assert [each.get("emptyDir", {}).get("sizeLimit") for each in pod["volumes"]] == [
        None,
        "1Gi",
        "1500M",
    ]
    assert (pod["nodeSelector"], pod["automountServiceAccountToken"]) == ({"gpu": ""}, False)
    assert {"name": "NCCL_DEBUG"} in pod["containers"][0]["env"]


def test_only_a_trial_with_all_its_pods_runs_and_the_suggestion_pod_is_none(experiment):
    space, backend = experiment(num_nodes=2, gpus_per_node=4, queue="research")
    name = backend.job.name
    inherited = backend.manifest["metadata"]["labels"]
    of_a_trial = inherited | {"katib.kubeflow.org/trial": f"{name}-a"}

    def pod(name, labels):
        space.create("Pod", name, labels=labels, spec={"containers": [{"name": "c", "image": "i"}]})

    def now():
        return backend.status().phase, backend.gpus_in_use

    pod("suggestion", inherited)
    waiting = {"name": "c", "image": "tpe", "state": {"waiting": {"reason": "ErrImagePull"}}}
    space.set_status("pod", "suggestion", {"containerStatuses": [waiting]})
    assert now() == ("starting", 0)
    assert "the image tpe cannot be pulled" in backend.status().detail
    space.set_status("pod", "suggestion", {"phase": "Running"})
    space.set_status("experiments", name, {"runningTrialList": [f"{name}-a"]})
    assert now() == ("queued", 0)
    pod("first", of_a_trial)
    pod("second", of_a_trial)
    space.set_status("pod", "first", {"phase": "Running"})
    assert now() == ("starting", 4)
    space.set_status("pod", "second", {"phase": "Running"})
    assert now() == ("running", 8)

    (policy,) = space.all("networkpolicies")
    selector = policy["spec"]["podSelector"]
    assert policy["metadata"]["ownerReferences"][0]["kind"] == "Experiment"
    assert policy["spec"]["ingress"] == [{"from": [{"podSelector": selector}]}]
    terms = [f"{key}={value}" for key, value in selector["matchLabels"].items()]
    terms += [each["key"] for each in selector["matchExpressions"]]
    isolated = space.all("pods", f"--selector={','.join(terms)}")
    assert [each["metadata"]["name"] for each in isolated] == ["first", "second"]


@pytest.fixture
def trial_pod(experiment):
    """Start the command of a trial's pod, in a search whose step is there."""
    _, backend = experiment(num_nodes=2)
    control, started = katib.Control(backend.job.folder), []
    control.place.save(backend._plan)
    trial = render(backend.manifest, "trial-a", learning_rate="0.001", lora_targets="1")
    (container,) = trial["spec"]["template"]["spec"]["containers"]
    env = os.environ | {each["name"]: each.get("value", "") for each in container["env"]}
    env |= {"PET_MASTER_ADDR": "127.0.0.1", "PET_MASTER_PORT": str(free_port())}

    def start(rank):
        own = {"PET_NODE_RANK": str(rank), "KATIB_TRIAL_NAME": "trial-a"}
        command = [sys.executable, *container["command"][1:]]
        started.append(subprocess.Popen(command, env=env | own))
        return started[-1]

    with control.beating(1):
        yield backend, start
    for process in started:
        process.terminate()
        process.wait(60)


def test_when_katib_stops_a_trial_its_other_pods_do_not_fail_the_job(trial_pod):
    backend, start = trial_pod
    primary, other = start(0), start(1)
    wait_until(lambda: (backend.job.folder / "trial-a/watching").exists(), 300)

    primary.terminate()

    assert (primary.wait(180), other.wait(180)) == (143, 0)


def test_a_trial_that_is_done_already_stays_until_katibs_collector_has_seen_it(trial_pod):
    backend, start = trial_pod
    values = {"learning_rate": "0.001", "lora_targets": "all"}
    done = backend._trials.begin(backend._plan.trial_folder(values), values)
    backend._trials.update(done, status="completed", metrics={"loss": 1.0})
    primary = start(0)
    assert start(1).wait(120) == 0

    with pytest.raises(subprocess.TimeoutExpired):
        primary.wait(8)
    arguments = ["collector", "-t", "trial-a", "-s-db", "katib-db-manager"]
    with subprocess.Popen(["sh", "-c", "read line", *arguments], stdin=subprocess.PIPE):
        assert primary.wait(60) == 0


def run_trial(trial):
    """Run a trial's command as Katib's metrics collector does: unquoted, in a shell."""
    (container,) = trial["spec"]["template"]["spec"]["containers"]
    env = {each["name"]: each.get("value", "0") for each in container["env"]}
    env |= {"PET_MASTER_ADDR": "127.0.0.1", "PET_MASTER_PORT": str(free_port())}
    env["PATH"] = f"{os.path.dirname(sys.executable)}:{os.environ['PATH']}"
    command = ["sh", "-c", f"{' '.join(container['command'])} 2>&1 && echo completed"]
    done = subprocess.run(
        command, env=os.environ | env, capture_output=True, text=True, timeout=600
    )
    lines = [line for line in done.stdout.splitlines() if "eval_loss" in line]
    found = [
        float(m[1])
        for line in lines
        for m in re.findall(KATIBS_PATTERN, line)
        if m[0] == "eval_loss"
    ]
    return done.returncode, found


def test_rendered_trials_run_for_real_and_the_best_is_exported(step, data, monkeypatch):
    space, _, search = step("katib")
    # The export is a job too, and this cluster runs no pods.
    monkeypatch.setattr("kfp_finetune.dispatch.jobs.runs_locally", lambda settings: bool(ended))
    ended = []

    def play_katib():
        (experiment,) = wait_until(lambda: space.all("experiments"))
        name = experiment["metadata"]["name"]
        try:
            return [
                run_trial(render(experiment, f"{name}-{n}", learning_rate=rate, lora_targets="0"))
                for n, rate in enumerate(["1e30", "0.010000001", "0.01"])
            ]
        finally:
            ended.append(True)
            space.set_status(
                "experiments", name, {"conditions": [{"type": "Succeeded", "status": "True"}]}
            )

    with ThreadPoolExecutor() as pool:
        played = pool.submit(play_katib)
        tuned = search()

    diverged, trained, repeated = played.result()
    assert (diverged[0], trained[0], repeated) == (1, 0, (0, trained[1][-1:]))
    assert [trial.status for trial in tuned.record.trials] == ["failed", "completed"]
    assert (tuned.record.engine, tuned.trained.record.settings["lora_targets"]) == (
        "katib",
        "q_proj,v_proj",
    )
    assert plain_loss(data, tuned.trained.model) == pytest.approx(min(trained[1]), rel=1e-4)
    assert space.all("experiments") == []


def test_without_katib_auto_takes_optuna_and_katib_is_refused(step, monkeypatch, messages):
    _, _, search = step()

    def stop(*_):
        raise Submitted

    monkeypatch.setattr("kfp_finetune.search.local.search_with_optuna", stop)

    with pytest.raises(Unusable, match="has no Katib"):
        search()
    with pytest.raises(Submitted):
        search(search_engine="auto")
    assert "Searching with Optuna. This cluster has no Katib." in messages
