"""A job that cannot start says why. Admission and the Job controller are the real ones."""

import dataclasses
import json
import re
import time

import pytest
from support.kube import ACCOUNT
from support.processes import ROOT, flags, wait_until

from kfp_finetune.cli import main
from kfp_finetune.errors import JobError
from kfp_finetune.launch import run_job
from kfp_finetune.launch.checks import plan_job
from kfp_finetune.launch.cluster import ClusterBackend
from kfp_finetune.launch.kinds import Unusable
from kfp_finetune.launch.launchers import worker_job
from kfp_finetune.settings import LaunchSettings

NAME = "ft-train"
LOCKS_MEMORY = {
    "spec": {
        "containers": [{"name": "node", "securityContext": {"capabilities": {"add": ["IPC_LOCK"]}}}]
    }
}


@pytest.fixture
def job(store):
    def make(**settings):
        chosen = LaunchSettings(image="example.org/image:1", **settings)
        return worker_job(NAME, chosen, store.root, "kfp-finetune")

    return make


def label(space, **levels):
    labels = [f"pod-security.kubernetes.io/{mode}={level}" for mode, level in levels.items()]
    space.kubectl("label", "namespace", space.name, *labels)


def allow_pods(space):
    """Let the steps' ServiceAccount create pods, as KFP's own Role does."""
    space.kubectl("create", "role", "kfp", "--verb=create", "--resource=pods")
    account = f"--serviceaccount={space.name}:{ACCOUNT}"
    space.kubectl("create", "rolebinding", "kfp", "--role=kfp", account)
    question = [
        "auth",
        "can-i",
        "create",
        "pods",
        f"--as=system:serviceaccount:{space.name}:{ACCOUNT}",
    ]
    wait_until(lambda: space.kubectl(*question, check=False).strip() == "yes")


def set_quota(space, hard):
    space.create("ResourceQuota", "team", spec={"hard": hard})
    wait_until(lambda: space.get("resourcequota", "team").get("status", {}).get("used"))


def warn(space, about, reason, message):
    name = f"{about['name']}.{time.time_ns():x}"
    about = about | {"namespace": space.name}
    space.create(
        "Event", name, involvedObject=about, type="Warning", reason=reason, message=message
    )


def reference(item):
    return {"kind": item["kind"]} | {key: item["metadata"][key] for key in ("name", "uid")}


@pytest.mark.parametrize(
    ("installed", "kind"),
    [([], "job"), (["runtime", "2.3.0"], "trainjob")],
    ids=["job", "trainjob"],
)
def test_pod_security_refuses_at_the_first_step_only_what_it_enforces(
    cluster, job, installed, kind
):
    space, api = cluster(*installed)
    label(space, enforce="baseline", warn="restricted")
    allow_pods(space)

    assert plan_job(job(job_kind=kind), api).notes == []
    with pytest.raises(Unusable, match=r'violates PodSecurity "baseline.*IPC_LOCK.*pod_patch'):
        plan_job(job(job_kind=kind, pod_patch=LOCKS_MEMORY), api)
    assert space.all("pods") == []


def test_without_the_right_to_make_pods_there_is_a_warning_and_then_a_prompt_failure(
    cluster, job, messages
):
    space, api = cluster()
    label(space, enforce="baseline")
    ours = job(pod_patch=LOCKS_MEMORY, start_minutes=1)

    backend = ClusterBackend(ours, api)
    assert re.search(r'would violate PodSecurity "baseline.*"IPC_LOCK"', messages[0])
    with pytest.raises(JobError, match=r"^The namespace refuses.*IPC_LOCK") as failure:
        run_job(ours, backend)

    assert failure.value.exit_status == 2
    assert space.all("jobs") == []


def test_a_quota_refuses_a_job_without_requests_but_a_full_one_only_makes_it_wait(cluster, job):
    space, api = cluster("mpijob")
    set_quota(space, {"requests.cpu": "1", "requests.memory": "1Gi", "limits.memory": "1Gi"})
    allow_pods(space)

    with pytest.raises(Unusable, match=r"must specify.*requests.cpu.*Set cpu and memory"):
        plan_job(job(), api)
    large = job(cpu="2", memory="1Gi", start_minutes=0.1)
    with pytest.raises(JobError, match=r"start_minutes.*exceeded quota"):
        run_job(large, ClusterBackend(large, api))

    mpi = job(launcher="mpirun", num_nodes=2, gpus_per_node=8, cpu="2", memory="1Gi")
    launcher = plan_job(mpi, api).manifest["spec"]["mpiReplicaSpecs"]["Launcher"]["template"]
    assert "nvidia.com" not in json.dumps(launcher)
    space.create("Pod", "launcher", spec=launcher["spec"])


def test_a_restricted_namespace_admits_a_default_job_and_the_store_pod(
    cluster, job, monkeypatch, capsys
):
    space, api = cluster()
    label(space, enforce="restricted")
    set_quota(space, dict.fromkeys(("requests.cpu", "limits.cpu"), "8"))
    space.kubectl("create", "--filename", ROOT / "manifests/store-pod.yaml")
    space.kubectl("delete", "resourcequota", "team")
    allow_pods(space)
    monkeypatch.setenv("KFP_POD_NAME", "kfp-finetune-store")  # Steps there are as confined.

    ClusterBackend(job(), api).submit()

    wait_until(lambda: space.all("pods", "--selector=kfp-finetune/job"), 60)
    with pytest.raises(Unusable, match="violates PodSecurity"):
        plan_job(dataclasses.replace(job(), runs_worker=False), api)  # Its image may run as root.
    monkeypatch.delenv("KFP_POD_NAME")
    assert main(["doctor", *flags(namespace=space.name)]) == 0, capsys.readouterr()


def test_the_job_that_hands_over_the_volume_passes_baseline_and_a_quota(cluster):
    space, _ = cluster()
    label(space, enforce="baseline")
    set_quota(space, {"requests.cpu": "1", "limits.cpu": "1", "limits.memory": "1Gi"})

    space.kubectl("create", "--filename", ROOT / "manifests/own-volume.yaml")

    assert wait_until(lambda: space.all("pods"), 60)


def test_a_trainjob_shows_the_warnings_of_its_children_but_not_of_an_earlier_attempt(cluster, job):
    space, api = cluster("runtime", "2.3.0")
    backend, child = ClusterBackend(job(), api), {"kind": "Job", "name": f"{NAME}-node-0"}
    warn(space, child, "FailedCreate", "pods is forbidden: violates PodSecurity")
    time.sleep(1.1)
    backend.submit()
    assert (backend.status().phase, backend.status().detail) == ("starting", "")

    warn(space, {"kind": "JobSet", "name": NAME}, "JobCreationFailed", "too many jobs")
    assert backend.status().detail == "JobCreationFailed: too many jobs"
    warn(space, child, "FailedCreate", "exceeded quota: team")
    assert backend.status().detail == "FailedCreate: exceeded quota: team"


def test_a_pods_warning_comes_before_its_jobs(cluster, job):
    space, api = cluster()
    backend = ClusterBackend(job(), api)
    backend.submit()
    (pod,), (created,) = wait_until(lambda: space.all("pods")), space.all("jobs")

    warn(space, reference(created), "FailedCreatePod", 'pods "ft-train-0" already exists')
    assert backend.status().detail == ""
    warn(space, reference(pod), "FailedMount", "the NFS server does not answer")
    warn(space, reference(created), "FailedCreate", "exceeded quota: team")

    assert backend.status().detail.endswith("FailedMount: the NFS server does not answer")


def test_without_the_right_to_isolate_a_job_it_runs_with_a_warning(cluster, job, messages):
    space, api = cluster()
    role = space.get("role", "kfp-finetune")
    role["rules"] = [rule for rule in role["rules"] if "networkpolicies" not in rule["resources"]]
    space.kubectl("replace", "--filename=-", stdin=json.dumps(role).encode())
    wait_until(lambda: plan_job(job(), api).notes, 30)

    ClusterBackend(job(), api).submit()

    assert "any pod can connect to the job's ranks" in messages[0]
    assert (len(space.all("jobs")), space.all("networkpolicies")) == (1, [])
