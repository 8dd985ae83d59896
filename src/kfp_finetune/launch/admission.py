"""Whether a namespace admits a job's pods. A dry run of the job itself does not tell."""

from kfp_finetune.launch.api import JOBS, PODS, Api, Object, Refused
from kfp_finetune.launch.kinds import Unusable

# Refusals that no waiting ends. A full quota is not among them.
_ADVICE = {
    "violates PodSecurity": "Change the pod's securityContext in pod_patch, or use a namespace "
    "with a lower Pod Security level. job_kind=job adds no container of an operator's.",
    "failed quota": "Set cpu and memory; a limit on CPUs goes in pod_patch.",
    "usage per Container": "Set cpu and memory within the namespace's LimitRange.",
    "usage per Pod": "Set cpu and memory within the namespace's LimitRange.",
}


def lasting_refusal(message: str) -> str | None:
    """The cause and the fix, if the API server's message means that a pod is never admitted."""
    for words, advice in _ADVICE.items():
        if words in message:
            cause = message.partition("is forbidden: ")[2] or message
            return f"The namespace refuses the job's pods: {cause.rstrip('.')}. {advice}"
    return None


def check_admission(templates: list[Object], api: Api) -> list[str]:
    """Try each pod template in a dry run, and give the doubts that remain.

    Our Role grants no right to create pods, but KFP's own usually does. Without it, the only
    evidence is Pod Security's warning about a Job, which does not say whether it is enforced.

    Raises:
        Unusable: if a pod would be refused.
    """
    may_try_pods, doubts = api.may("create", PODS), []
    name = {"generateName": "ft-probe-"}
    for template in templates:
        spec = template["spec"] | {"restartPolicy": "Never"}
        try:
            if may_try_pods:
                metadata = template.get("metadata", {}) | name
                pod = {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec}
                api.create(PODS, pod, dry_run=True)
            else:
                job = {"apiVersion": JOBS.api_version, "kind": "Job", "metadata": name}
                job["spec"] = {"template": template | {"spec": spec}}
                doubts += [each for each in api.warnings(JOBS, job) if "PodSecurity" in each]
        except Refused as refusal:
            # Any other refusal may be meant for pods that no controller owns, as this one is.
            if explanation := lasting_refusal(refusal.reason):
                raise Unusable(explanation) from None
    return [
        f"The job's pods {doubt}. If the namespace enforces that level, they will not start."
        for doubt in doubts[:1]
    ]
