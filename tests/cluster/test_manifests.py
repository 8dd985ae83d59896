"""A real API server with the real CRDs, as KFP's ServiceAccount. The test plays the operators."""

import contextlib
import dataclasses
import json
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime
from pathlib import Path
from urllib.parse import urlsplit

import pytest
import yaml
from support.kube import ACCOUNT
from support.processes import flags, free_port, wait_until

from kfp_finetune.cli import main
from kfp_finetune.errors import ClusterError, JobError, StoppedError
from kfp_finetune.launch import meter, run_job
from kfp_finetune.launch.api import Api, Resource
from kfp_finetune.launch.checks import plan_job
from kfp_finetune.launch.cluster import ClusterBackend, delete_run_jobs
from kfp_finetune.launch.control import Control
from kfp_finetune.launch.inherited import Inherited
from kfp_finetune.launch.kinds import KINDS, Unusable
from kfp_finetune.launch.launchers import worker_job
from kfp_finetune.launch.pods import pod_template
from kfp_finetune.settings import LaunchSettings

EVERYWHERE = {
    "num_nodes": 3,
    "gpus_per_node": 8,
    "cpu": "1500m",
    "memory": "64Gi",
    "shm_size": "3Gi",
    "extra_resources": "vpc.amazonaws.com/efa=4",
    "node_selector": "pool=h100",
    "tolerations": '[{"key": "dedicated", "operator": "Exists"}]',
    "service_account": "trainer-account",
    "labels": "team=search",
    "annotations": "owner=nightly",
    "env": "NCCL_DEBUG=INFO",
    "queue": "big-queue",
    "pod_patch": {
        "spec": {
            "containers": [
                {"name": "node", "volumeMounts": [{"name": "scratch", "mountPath": "/scratch"}]}
            ],
            "volumes": [{"name": "scratch", "emptyDir": {}}],
        }
    },
}
SINCE_2_1 = EVERYWHERE | {"image_pull_secrets": "registry-key"}
SINCE_2_2 = SINCE_2_1 | {"fs_group": 4242}
EVERYTHING = SINCE_2_2 | {"priority_class": "overnight"}
TRACES = {
    "gpus_per_node": '"nvidia.com/gpu": "8"',
    "extra_resources": '"vpc.amazonaws.com/efa": "4"',
    "node_selector": '"pool": "h100"',
    "tolerations": '"key": "dedicated"',
    "labels": '"team": "search"',
    "annotations": '"owner": "nightly"',
    "env": '"name": "NCCL_DEBUG", "value": "INFO"',
    "pod_patch": '"mountPath": "/scratch"',
    "fs_group": '"fsGroup": 4242',
}


@pytest.fixture
def job(store):
    def make(name="ft-train-0123456789ab", run_id="run-1", **settings):
        chosen = LaunchSettings(**{"image": "example.org/image:1"} | settings)
        return dataclasses.replace(
            worker_job(name, chosen, store.root, "kfp-finetune"), run_id=run_id
        )

    return make


@pytest.mark.parametrize(
    ("installed", "kind", "field", "settings"),
    [
        ([], "job", "completionMode", EVERYTHING),
        (["pytorchjob"], "pytorchjob", "pytorchReplicaSpecs", EVERYTHING),
        (["pytorchjob"], "pytorchjob", "pytorchReplicaSpecs", {"num_nodes": 1}),
        (["mpijob"], "mpijob", "mpiReplicaSpecs", EVERYTHING | {"launcher": "mpirun"}),
        (["runtime", "2.0.1"], "trainjob", "podSpecOverrides", EVERYWHERE),
        (["runtime", "2.1.0"], "trainjob", "podTemplateOverrides", SINCE_2_1),
        (["runtime", "2.2.1"], "trainjob", "runtimePatches", SINCE_2_2),
        (["runtime", "2.3.0"], "trainjob", "runtimePatches", SINCE_2_2),
    ],
    ids=[
        "job",
        "pytorchjob",
        "pytorchjob-alone",
        "mpijob",
        "trainer-2.0",
        "trainer-2.1",
        "trainer-2.2",
        "trainer-2.3",
    ],
)
def test_strict_validation_accepts_every_kind_under_the_shipped_rbac(
    cluster, job, installed, kind, field, settings
):
    space, api = cluster(*installed)

    ClusterBackend(job(job_kind=kind, **settings), api).submit()

    (stored,) = space.all(kind)
    text = json.dumps(stored)
    assert field in stored["spec"]
    assert '"claimName": "kfp-finetune"' in text
    assert '"mountPath": "/dev/shm"' in text
    for name in settings.keys() - {"num_nodes", "launcher"}:
        assert TRACES.get(name, f'"{settings[name]}"') in text, name
    assert not api.may("list", Resource("v1", "secrets"))
    (policy,) = space.all("networkpolicies")
    own_pods = {"matchLabels": {KINDS[kind].name_label: stored["metadata"]["name"]}}
    assert policy["spec"] == {
        "podSelector": own_pods,
        "policyTypes": ["Ingress"],
        "ingress": [{"from": [{"podSelector": own_pods}]}],
    }
    assert [owner["uid"] for owner in policy["metadata"]["ownerReferences"]] == [
        stored["metadata"]["uid"]
    ]
    assert delete_run_jobs("another run", api) == []
    assert delete_run_jobs("run-1", api) == [stored["metadata"]["name"]]
    # The garbage collector takes up to 30 seconds to notice a new CRD.
    wait_until(lambda: space.all(f"{kind},pods,services") == [], pause=1)


@pytest.mark.parametrize(
    ("installed", "settings", "chosen"),
    [
        ([], {}, "Job"),
        (["pytorchjob", "runtime", "2.1.0"], {}, "TrainJob"),
        (["pytorchjob", "runtime", "2.1.0"], {"fs_group": 1}, "PyTorchJob"),
        (["pytorchjob", "2.3.0"], {}, "PyTorchJob"),
        (["pytorchjob"], {"queue": "q"}, "Job"),
        (["pytorchjob", "mpijob"], {"launcher": "deepspeed", "num_nodes": 2}, "MPIJob"),
    ],
)
def test_auto_takes_the_first_kind_that_can_honour_the_settings(
    cluster, job, installed, settings, chosen
):
    _, api = cluster(*installed)

    assert plan_job(job(**settings), api).kind.name == chosen


@pytest.mark.parametrize("version", ["2.0.1", "2.1.0", "2.2.1", "2.3.0"])
def test_every_trainer_takes_the_defaults_and_gives_a_token_only_with_a_service_account(
    cluster, job, version
):
    _, api = cluster("runtime", version)

    def pod(**settings):
        plan = plan_job(job(**settings), api)
        assert (plan.kind.name, plan.notes) == ("TrainJob", [])
        template = pod_template(job(**settings), Inherited())
        return plan.kind.pod_templates(job(**settings), template, api)[0]["spec"], plan.manifest

    default, manifest = pod()

    security = default["containers"][0]["securityContext"]
    assert default["automountServiceAccountToken"] is security["allowPrivilegeEscalation"] is False
    assert ("ALL" if version >= "2.2" else "NET_RAW") in security["capabilities"]["drop"]
    assert "serviceAccountToken" not in json.dumps(manifest)
    assert "serviceAccountToken" in json.dumps(pod(service_account="reader")[1])


def test_clean_up_deletes_only_the_jobs_of_its_own_run(cluster, job):
    space, api = cluster()
    ids = ["", "none", "run 1", "run-1", "run_1", "x" * 70 + "a", "x" * 70 + "b", "夜", "朝"]
    for number, run_id in enumerate(ids):
        ClusterBackend(job(f"ft-{number}", run_id), api).submit()

    deleted = [delete_run_jobs(run_id, api) for run_id in ids]

    assert deleted == [[], *([f"ft-{number}"] for number in range(1, len(ids)))]
    (left,) = space.all("jobs")
    assert "kfp-finetune/run" not in left["metadata"]["labels"]


def test_the_role_reads_workflows_and_can_neither_make_pods_nor_remove_a_policy(cluster):
    _, api = cluster()

    assert api.may("get", Resource("argoproj.io/v1alpha1", "workflows"))
    assert not api.may("create", Resource("v1", "pods"))
    assert not api.may("delete", Resource("networking.k8s.io/v1", "networkpolicies"))


def run_pods(space, count):
    """Play the kubelet."""
    for pod in wait_until(lambda: len(pods := space.all("pods")) == count and pods):
        space.set_status("pod", pod["metadata"]["name"], {"phase": "Running"})


def test_gpu_time_counts_running_pods_and_not_pending_ones(cluster, job):
    space, api = cluster()
    ours, cancel = job(num_nodes=2, gpus_per_node=4, stop_seconds=1), threading.Event()
    backend, before = ClusterBackend(ours, api), meter.gpu_seconds()

    with ThreadPoolExecutor() as pool:
        following = pool.submit(run_job, ours, backend, cancel=cancel)
        try:
            wait_until(lambda: len(space.all("pods")) == 2)
            time.sleep(1)
            while_pending = meter.gpu_seconds()
            run_pods(space, 2)
            wait_until(lambda: backend.gpus_in_use == 8, 30)
            time.sleep(1)
            start, first = time.monotonic(), meter.gpu_seconds()
            time.sleep(1)
            rate = (meter.gpu_seconds() - first) / (time.monotonic() - start)
        finally:
            cancel.set()

    assert isinstance(following.exception(), StoppedError)
    assert (while_pending, rate) == (before, pytest.approx(8, rel=0.2))
    assert meter.gpu_seconds() == meter.gpu_seconds()


STEP = """
import sys
from pathlib import Path
from kfp_finetune.launch import run_job
from kfp_finetune.launch.api import Api
from kfp_finetune.launch.cluster import ClusterBackend
from kfp_finetune.launch.launchers import worker_job
from kfp_finetune.settings import LaunchSettings

job = worker_job("ft-train", LaunchSettings(image="image"), Path(sys.argv[1]), "kfp-finetune")
run_job(job, ClusterBackend(job, Api(sys.argv[2], account="pipeline-runner")))
"""


def test_a_step_whose_parent_dies_at_sigterm_deletes_its_job_before_the_container_ends(
    cluster, store
):
    space, _ = cluster()
    control = Control(store.root / "jobs/ft-train")
    # As KFP's launcher does, the shell runs the step as its child and has no signal handler.
    command = ["sh", "-c", '"$@"; exit', "launcher", sys.executable, "-c", STEP]
    parent = subprocess.Popen([*command, store.root, space.name], start_new_session=True)
    try:
        run_pods(space, 1)
        control.announce_watching()

        os.killpg(parent.pid, signal.SIGTERM)
        assert parent.wait(5) == -signal.SIGTERM
        time.sleep(2)  # Argo allows about one second; this allows for a busy machine.
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(parent.pid, signal.SIGKILL)

    assert space.all("jobs") == []
    assert control.stop_reason() == "ended by its step"


def test_a_setting_that_a_dialect_lacks_is_refused_not_dropped(cluster, job):
    _, api = cluster("runtime", "2.0.1")

    with pytest.raises(Unusable, match=r"unknown field.*imagePullSecrets.*job_kind=job"):
        plan_job(job(job_kind="trainjob", image_pull_secrets="key"), api)


@pytest.mark.parametrize(
    ("kind", "installed", "done"),
    [
        ("trainjob", ["runtime", "2.3.0"], "Complete"),
        ("pytorchjob", ["pytorchjob"], "Succeeded"),
        ("mpijob", ["mpijob"], "Succeeded"),
    ],
)
def test_an_operators_job_waits_in_its_queue_and_is_deleted_on_either_ending(
    cluster, job, messages, kind, installed, done
):
    space, api = cluster(*installed)
    ours = job(job_kind=kind, launcher="mpirun", max_restarts=0)
    suspend = {"suspend": True} if kind == "trainjob" else {"runPolicy": {"suspend": True}}

    def play(ending):
        messages.clear()
        following = pool.submit(run_job, ours, ClusterBackend(ours, api))
        wait_until(lambda: space.get(kind, ours.name))
        space.kubectl("patch", kind, ours.name, "--type=merge", "-p", json.dumps({"spec": suspend}))
        wait_until(lambda: any("until its queue admits it" in line for line in messages))
        when = {
            "lastTransitionTime": "2026-01-01T00:00:00Z",
            "reason": "Said",
            "message": "so said",
        }
        space.set_status(
            kind,
            ours.name,
            {
                "conditions": [{"type": ending, "status": "True", **when}],
                **({} if kind == "trainjob" else {"replicaStatuses": {}}),
            },
        )
        return following

    with ThreadPoolExecutor() as pool:
        play(done).result(60)
        assert space.all(kind) == []
        with pytest.raises(JobError, match="so said"):
            play("Failed").result(60)
        assert space.all(kind) == []


def test_a_job_that_cannot_make_pods_says_why_and_is_given_up(cluster, job):
    space, api = cluster()
    ours = job(service_account="nobody", start_minutes=0.05)

    with pytest.raises(JobError, match=r'start_minutes.*serviceaccount "nobody" not found'):
        run_job(ours, ClusterBackend(ours, api))

    assert space.all("jobs") == []


def test_log_lines_come_once_each_from_a_node_in_any_time_zone(cluster, job, monkeypatch):
    space, api = cluster()
    backend, log = ClusterBackend(job(), api), []
    backend.submit()
    wait_until(lambda: space.all("pods") and backend.status())

    def read(pod, sinceTime, **options):
        since = datetime.fromisoformat(sinceTime)
        return "".join(f"{t} {text}\n" for t, text in log if datetime.fromisoformat(t) >= since)

    monkeypatch.setattr(api, "log", read)
    log += [
        ("2026-01-01T08:00:00.100000000+08:00", "a"),
        ("2026-01-01T08:00:00.200000000+08:00", "b"),
    ]
    first = backend.new_lines()
    log += [(log[-1][0], "c"), ("2026-01-01T08:00:05.000000000+08:00", "d")]

    assert [first, backend.new_lines(), backend.new_lines()] == [["a", "b"], ["c", "d"], []]


class Relay:
    """A loopback port in front of the API server that can be cut."""

    def __init__(self, target):
        self.port, self.is_cut, self._open = free_port(), False, []
        self._listener = socket.create_server(("127.0.0.1", self.port))
        threading.Thread(target=self._accept, args=(target,), daemon=True).start()

    def cut(self):
        self.is_cut = True
        for connection in self._open:
            self._hang_up(connection)

    def _accept(self, target):
        while True:
            near = self._listener.accept()[0]
            if self.is_cut:
                near.close()
                continue
            far = socket.create_connection(("127.0.0.1", target))
            self._open += [near, far]
            for pair in ((near, far), (far, near)):
                threading.Thread(target=self._pump, args=pair, daemon=True).start()

    def _pump(self, source, sink):
        with contextlib.suppress(OSError):
            while data := source.recv(1 << 16):
                sink.sendall(data)
        self._hang_up(sink)

    def _hang_up(self, connection):
        with contextlib.suppress(OSError):
            connection.shutdown(socket.SHUT_RDWR)


def test_following_rides_out_an_api_outage_with_the_same_job(
    cluster, job, api_server, tmp_path, monkeypatch, messages
):
    space, _ = cluster("pytorchjob")
    config = yaml.safe_load(Path(api_server).read_text())
    server = config["clusters"][0]["cluster"]
    relay = Relay(urlsplit(server["server"]).port)
    server["server"] = f"https://127.0.0.1:{relay.port}"
    (tmp_path / "kubeconfig").write_text(yaml.safe_dump(config))
    monkeypatch.setenv("KUBECONFIG", str(tmp_path / "kubeconfig"))
    ours = job(max_restarts=0)

    with ThreadPoolExecutor() as pool:
        following = pool.submit(
            run_job, ours, ClusterBackend(ours, Api(space.name, account=ACCOUNT))
        )
        wait_until(lambda: any(line.startswith("Started") for line in messages))
        relay.cut()
        wait_until(lambda: any("does not answer" in line for line in messages))
        with pytest.raises(ClusterError, match="has not answered"):
            plan_job(ours, Api(space.name, patience=1))
        space.set_status(
            "pytorchjob", ours.name, {"conditions": [{"type": "Succeeded", "status": "True"}]}
        )
        relay.is_cut = False
        following.result(60)

    assert sum(line.startswith("Started") for line in messages) == 1
    assert space.all("pytorchjobs") == []


@pytest.mark.parametrize(
    ("settings", "status", "words"),
    [
        ({"num_nodes": 2}, 0, "can run this as a Job"),
        ({"gpus_per_node": 1}, 0, "as a Job, if the steps' image has CUDA."),
        ({"gpus_per_node": 1, "image": "cuda"}, 0, "can run this as a Job."),
        ({"account": "default"}, 2, "may not get pods, list pods"),
        ({"pvc_name": "absent"}, 2, "no PersistentVolumeClaim absent"),
        ({"model_cache": "absent"}, 2, "has no such claim"),
        ({"pvc_name": "single"}, 0, "runs on its step's node"),
        ({"pvc_name": "single", "num_nodes": 2}, 2, "Set pvc_name to a ReadWriteMany claim"),
        ({"pvc_name": "frozen"}, 2, "cannot both write"),
        ({"job_kind": "trainjob"}, 2, "Install Kubeflow Trainer"),
        ({"labels": "team=two words"}, 2, "metadata.labels"),
        ({"pod_patch": '{"spec": {"hostNetwrk": true}}'}, 2, "unknown field"),
    ],
)
def test_doctor_names_the_fault_and_the_fix(cluster, capsys, settings, status, words):
    space, _ = cluster()
    for name, mode in (("single", "ReadWriteOnce"), ("frozen", "ReadOnlyMany")):
        size = {"requests": {"storage": "1Gi"}}
        space.create("PersistentVolumeClaim", name, spec={"accessModes": [mode], "resources": size})

    assert main(["doctor", *flags(namespace=space.name, **settings)]) == status
    assert words in "".join(capsys.readouterr())
    assert space.all("jobs") == []
