"""The checks before a job is submitted, and the choice of its kind. Each error names its fix."""

import os
from dataclasses import dataclass

from kfp_finetune.core.locations import POD_NAME
from kfp_finetune.core.machine import torch_is_cpu_only
from kfp_finetune.launch.admission import check_admission
from kfp_finetune.launch.api import (
    CLAIMS,
    EVENTS,
    NETWORK_POLICIES,
    PODS,
    Api,
    Object,
    Refused,
    Resource,
)
from kfp_finetune.launch.inherited import Inherited
from kfp_finetune.launch.job import Job
from kfp_finetune.launch.kinds import KINDS, Kind, Unusable
from kfp_finetune.launch.pods import job_metadata, pod_template
from kfp_finetune.launch.status import is_suspended

Rights = dict[Resource, tuple[str, ...]]

_COMMON_RIGHTS: Rights = {
    PODS: ("get", "list"),
    Resource("v1", "pods/log"): ("get",),
    EVENTS: ("list",),
    CLAIMS: ("get",),
}


@dataclass(frozen=True)
class Plan:
    """The manifest of a job, which this cluster has accepted in a dry run."""

    kind: Kind
    manifest: Object
    notes: list[str]
    """Why other kinds were passed over, and what else the user should know."""


def plan_job(job: Job, api: Api, assumed: Inherited | None = None) -> Plan:
    """Check the RBAC rights, the claim and the settings, and choose the kind of job.

    ``assumed`` is what the job inherits if this process is not a step on the cluster.

    Raises:
        Unusable: with the cause and the fix.
    """
    require_rights(api, _COMMON_RIGHTS)
    one_node_only = bool(job.claim) and _check_claim(job, api)
    step = api.get(PODS, name) if (name := os.environ.get(POD_NAME)) else None
    inherited = assumed or Inherited()
    if step:
        inherited = Inherited.from_pod(step, same_node=one_node_only)
    _check_image(job, inherited)
    template = pod_template(job, inherited)

    notes = []
    if one_node_only:
        notes.append(f"The claim {job.claim} is ReadWriteOnce, so the job runs on its step's node.")
        if job.settings.gpus_per_node or job.settings.node_selector:
            notes.append("That node may not be one that the job can use: prefer ReadWriteMany.")
    if not api.may("create", NETWORK_POLICIES):
        notes.append(
            "The steps' ServiceAccount may not create networkpolicies, so any pod can connect to "
            f"the job's ranks. Run kubectl apply -k manifests -n {api.namespace}."
        )
    *preferred, last = _candidates(job)
    for kind in preferred:
        try:
            if api.serves(kind.resource):
                return Plan(kind, _manifest(kind, job, template, api, notes), notes)
        except Unusable as reason:
            notes.append(f"Not a {kind.name}: {reason}")
    if not api.serves(last.resource):
        raise Unusable(
            f"This cluster has no {last.name}. Install {last.provider}, or use job_kind=job "
            "with launcher=torchrun."
        )
    return Plan(last, _manifest(last, job, template, api, notes), notes)


def _candidates(job: Job) -> list[Kind]:
    if not job.claim and (job.needs_mpi or job.settings.job_kind == "mpijob"):
        raise Unusable(
            "An MPIJob's workers need a shared volume, and the store is a bucket. "
            "Use launcher=torchrun, or a store on a ReadWriteMany claim."
        )
    if job.settings.job_kind != "auto":
        return [KINDS[job.settings.job_kind]]
    if job.needs_mpi:
        return [KINDS["mpijob"]]
    # Kueue ignores PyTorchJobs unless it is set up for them, and the job would jump the queue.
    names = ("trainjob", "job") if job.settings.queue else ("trainjob", "pytorchjob", "job")
    return [KINDS[name] for name in names]


def _manifest(kind: Kind, job: Job, template: Object, api: Api, notes: list[str]) -> Object:
    require_rights(api, {kind.resource: ("create", "get", "list", "delete")} | kind.extra_rights)
    manifest = {
        "apiVersion": kind.resource.api_version,
        "kind": kind.name,
        "metadata": job_metadata(job),
        "spec": kind.spec(job, template, api),
    }
    try:
        admitted = api.create(kind.resource, manifest, dry_run=True)
        if job.settings.queue and not is_suspended(admitted):
            notes.append(
                f"queue is set, but Kueue does not hold {kind.name}s here: it will not wait."
            )
    except Refused as refusal:
        if refusal.status != 409:  # It passed validation, and exists already.
            other = "" if kind is KINDS["job"] else ", or use job_kind=job, which takes any pod"
            raise Unusable(
                f"The cluster refuses this {kind.name}: {refusal.reason}. "
                f"Correct the setting behind that field{other}."
            ) from None
    notes += check_admission(kind.pod_templates(job, template, api), api)
    return manifest


def require_rights(api: Api, rights: Rights) -> None:
    """Raise if the account lacks any of these rights."""
    missing = [
        f"{verb} {resource.plural}"
        for resource, verbs in rights.items()
        for verb in verbs
        if not api.may(verb, resource)
    ]
    if missing:
        raise Unusable(
            f"The steps' ServiceAccount may not {', '.join(missing)} in {api.namespace}. Run "
            f"kubectl apply -k manifests -n {api.namespace}, and see that its RoleBinding names "
            "the account that KFP runs steps as."
        )


def _check_claim(job: Job, api: Api) -> bool:
    """Check that the job can write to the claim. Return whether only one node can mount it."""
    claim = api.get(CLAIMS, job.claim)
    if claim is None:
        raise Unusable(
            f"There is no PersistentVolumeClaim {job.claim} in {api.namespace}. Run kubectl apply "
            f"-k manifests -n {api.namespace}, or set pvc_name."
        )
    modes = claim["spec"]["accessModes"]
    if "ReadWriteMany" in modes:
        return False
    if "ReadWriteOnce" not in modes:
        raise Unusable(
            f"The claim {job.claim} is {', '.join(modes)}, so a step and its job cannot both "
            "write to it. Set pvc_name to a ReadWriteMany claim."
        )
    if job.settings.num_nodes > 1:
        raise Unusable(
            f"num_nodes is {job.settings.num_nodes}, but the claim {job.claim} is ReadWriteOnce, "
            "which one node can mount. Set pvc_name to a ReadWriteMany claim, use one node, "
            "or compile the pipeline with --store s3://bucket/prefix."
        )
    return True


def _check_image(job: Job, inherited: Inherited) -> None:
    if job.settings.image:
        return
    if not inherited.image:
        raise Unusable("image is empty, and there is no step's pod to take it from. Set image.")
    if job.runs_worker and job.settings.gpus_per_node and torch_is_cpu_only():
        raise Unusable(
            f"gpus_per_node is {job.settings.gpus_per_node}, but {inherited.image} has no CUDA. "
            "Set image to one built from images/cuda.Dockerfile."
        )
