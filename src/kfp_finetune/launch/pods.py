"""The pod template that every kind of job is made of."""

import math
import re
from dataclasses import dataclass, field
from typing import Any

from kubernetes.utils import parse_quantity

from kfp_finetune.credentials import S3_KEYS
from kfp_finetune.launch.api import Object
from kfp_finetune.launch.job import Job

CONTAINER = "node"
RUN_LABEL = "kfp-finetune/run"
JOB_LABEL = "kfp-finetune/job"


@dataclass(frozen=True, kw_only=True)
class Inherited:
    """What a job takes over from the pod of its step, so that both can read each other's files."""

    image: str = ""
    pull_secrets: list[str] = field(default_factory=list)
    identity: dict[str, int] = field(default_factory=dict)
    s3_secrets: list[Object] = field(default_factory=list)
    """The step's references to the keys of a Secret, for a job whose store is a bucket."""
    node: str = ""
    """Set if the volume can be on one node only."""

    @classmethod
    def from_pod(cls, pod: Object, *, same_node: bool) -> "Inherited":
        """Read a KFP step's pod, where the step's own container is called main."""
        spec = pod["spec"]
        main = next((c for c in spec["containers"] if c["name"] == "main"), spec["containers"][0])
        security = spec.get("securityContext", {}) | main.get("securityContext", {})
        return cls(
            image=main["image"],
            pull_secrets=[secret["name"] for secret in spec.get("imagePullSecrets", [])],
            identity={
                k: security[k] for k in ("runAsUser", "runAsGroup", "fsGroup") if k in security
            },
            s3_secrets=[
                e for e in main.get("env", []) if e["name"] in S3_KEYS and "valueFrom" in e
            ],
            node=spec.get("nodeName", "") if same_node else "",
        )


def run_label(run_id: str) -> str:
    """A run's id as a label value."""
    return re.sub(r"[^A-Za-z0-9]+", "-", run_id)[:63].strip("-") or "none"


def job_metadata(job: Job) -> Object:
    """The metadata of the job's own object."""
    labels = job.settings.labels | {JOB_LABEL: job.name, RUN_LABEL: run_label(job.run_id)}
    if job.settings.queue:
        labels["kueue.x-k8s.io/queue-name"] = job.settings.queue
    return {"name": job.name, "labels": labels, "annotations": dict(job.settings.annotations)}


def variables(values: dict[str, str]) -> list[Object]:
    """A container's ``env``."""
    return [{"name": name, "value": _literal(value)} for name, value in values.items()]


def pod_template(job: Job, inherited: Inherited) -> Object:
    """One node's pod, with the user's patch applied and nothing empty in it."""
    settings = job.settings
    limits = {"memory": settings.memory, settings.gpu_resource: str(settings.gpus_per_node or "")}
    limits |= settings.extra_resources
    cores = (
        {"KFP_FINETUNE_CORES": str(math.ceil(parse_quantity(settings.cpu)))} if settings.cpu else {}
    )
    secrets = [
        {"name": key, "valueFrom": {"secretKeyRef": {"name": name, "key": key, "optional": True}}}
        for key, name in job.secret_env.items()
    ]
    fs_group = {} if settings.fs_group is None else {"fsGroup": settings.fs_group}
    pull_secrets = settings.image_pull_secrets or inherited.pull_secrets
    disk = {"persistentVolumeClaim": {"claimName": job.claim}} if job.claim else {"emptyDir": {}}
    if not job.claim:
        secrets += [each for each in inherited.s3_secrets if each["name"] not in job.environment]
    container = _filled(
        name=CONTAINER,
        image=settings.image or inherited.image,
        command=[_literal(word) for word in job.supervised_command],
        env=variables(job.environment | cores) + secrets,
        resources=_filled(requests=_filled(cpu=settings.cpu, **limits), limits=_filled(**limits)),
        volumeMounts=[
            {"name": "store", "mountPath": str(job.store_root)},
            {"name": "shm", "mountPath": "/dev/shm"},
        ],
    )
    spec = _filled(
        restartPolicy="Never",
        terminationGracePeriodSeconds=settings.stop_seconds + 10,
        containers=[container],
        volumes=[
            {"name": "store", **disk},
            {"name": "shm", "emptyDir": {"medium": "Memory", "sizeLimit": settings.shm_size}},
        ],
        affinity=_on_node(inherited.node) if inherited.node else {},
        nodeSelector=settings.node_selector,
        tolerations=settings.tolerations,
        serviceAccountName=settings.service_account,
        imagePullSecrets=[{"name": name} for name in pull_secrets],
        priorityClassName=settings.priority_class,
        securityContext=inherited.identity | fs_group,
    )
    # An Istio sidecar would break the rendezvous, and keep the pod alive after its command.
    labels = {"sidecar.istio.io/inject": "false", **settings.labels, JOB_LABEL: job.name}
    metadata = _filled(labels=labels, annotations=settings.annotations)
    return dict(merge({"metadata": metadata, "spec": spec}, settings.pod_patch))


def with_container(template: Object, **changes: Any) -> Object:
    """A copy of a template with changes merged into our container."""
    container, *others = template["spec"]["containers"]
    spec = template["spec"] | {"containers": [merge(container, changes), *others]}
    return template | {"spec": spec}


def merge(base: Any, patch: Any) -> Any:
    """Objects merge by key and lists of named objects by name; null removes a key."""
    if isinstance(base, dict) and isinstance(patch, dict):
        merged = base | {key: merge(base.get(key), value) for key, value in patch.items()}
        return {key: value for key, value in merged.items() if value is not None}
    lists = isinstance(base, list) and isinstance(patch, list)
    if lists and all(isinstance(item, dict) and "name" in item for item in base + patch):
        by_name = ({item["name"]: item for item in items} for items in (base, patch))
        return list(merge(*by_name).values())
    return patch


def _on_node(name: str) -> Object:
    term = {"matchFields": [{"key": "metadata.name", "operator": "In", "values": [name]}]}
    required = {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": [term]}}
    return {"nodeAffinity": required}


def _filled(**fields: Any) -> Object:
    return {name: value for name, value in fields.items() if value}


def _literal(text: str) -> str:
    """Kubernetes expands ``$(NAME)`` and halves ``$$`` in commands and variables."""
    return text.replace("$", "$$")
