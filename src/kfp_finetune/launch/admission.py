"""Checking that a namespace admits a job's pods, which a dry run of the job does not show."""

from kfp_finetune.launch.api import JOBS, PODS, Api, Object, Refused
from kfp_finetune.launch.kinds import Unusable

# These refusals are permanent. A quota that is merely full is not among them.
_ADVICE = {
    "violates PodSecurity": "Change the pod's securityContext in pod_patch, or use a namespace "
    "with a lower Pod Security level. job_kind=job adds no container of an operator's.",
    "failed quota": "Set cpu and memory; a limit on CPUs goes in pod_patch.",
    "usage per Container": "Set cpu and memory within the namespace's LimitRange.",
    "usage per Pod": "Set cpu and memory within the namespace's LimitRange.",
}


def permanent_refusal(message: str) -> str | None:
    """Return the cause and the fix, if the message means that a pod will never be admitted."""
    for words, advice in _ADVICE.items():
        if words in message:
            cause = message.partition("is forbidden: ")[2] or message
            return f"The namespace refuses the job's pods: {cause.rstrip('.')}. {advice}"
    return None


def check_admission(templates: list[Object], api: Api) -> list[str]:
    """Create each pod in a dry run, and return warnings for the user.

    Our Role grants no right to create pods, but KFP's own usually does. Without that right, the
    only evidence is Pod Security's warning about a Job, which does not say whether the level is
    enforced.

    Raises:
        Unusable: if a pod would be refused.
    """
    may_try_pods = api.may("create", PODS)
    warnings = []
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
                warnings += [each for each in api.warnings(JOBS, job) if "PodSecurity" in each]
        except Refused as refusal:
            # Other refusals may apply only to pods without an owner, such as this probe.
            if explanation := permanent_refusal(refusal.reason):
                raise Unusable(explanation) from None
    return [
        f"The job's pods {warning}. If the namespace enforces that level, they will not start."
        for warning in warnings[:1]
    ]
