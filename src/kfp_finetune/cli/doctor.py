"""``kfp-finetune doctor``: a run's checks of the cluster, without a run."""

from kfp_finetune.launch.api import CLAIMS, Api
from kfp_finetune.launch.checks import plan_job
from kfp_finetune.launch.launchers import worker_job
from kfp_finetune.locations import STORE_MOUNT, in_step_pod
from kfp_finetune.settings import LaunchSettings, StorageSettings


def examine(
    settings: LaunchSettings,
    storage: StorageSettings,
    namespace: str,
    account: str,
    store: str = "",
) -> str:
    """Say what a run would launch, or raise what would stop it."""
    api = Api(namespace, account="" if in_step_pod() else account, patience=0)
    if settings.job_kind == "local":
        return "job_kind is local, so no job would be started, and nothing is checked."
    # Only a step knows its own image, and no check here depends on it.
    settings = settings.model_copy(update={"image": settings.image or "kfp-finetune"})
    claim = "" if store else storage.pvc_name
    plan = plan_job(worker_job("ft-doctor", settings, STORE_MOUNT, claim), api)
    lines = [*plan.notes]
    if store:
        lines.append(f"Only a step has the Secret, so a run's first step checks {store}.")
    elif (phase := (api.get(CLAIMS, claim) or {}).get("status", {}).get("phase")) != "Bound":
        lines.append(
            f"The claim {storage.pvc_name} is {phase}. Unless its storage class waits for the "
            "first pod, no step will start: see kubectl describe pvc."
        )
    who = f"{account} in {api.namespace}" if account else f"You, in {api.namespace},"
    lines.append(f"{who} can run this as a {plan.kind.name}.")
    return "\n".join(lines)
