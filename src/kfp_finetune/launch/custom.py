"""Running a user's own image and command, with the same supervision as our jobs."""

from collections.abc import Sequence
from pathlib import Path

from kfp_finetune.core.credentials import HF_SECRETS, S3_KEYS
from kfp_finetune.core.hashing import digest
from kfp_finetune.errors import SettingsError
from kfp_finetune.launch.follow import run_job
from kfp_finetune.launch.job import Job, runs_locally
from kfp_finetune.settings import JobSettings, SecretSettings
from kfp_finetune.storage import Store, open_store
from kfp_finetune.storage.locks import holding
from kfp_finetune.storage.output import named_output


def launch_job(
    command: Sequence[str],
    settings: JobSettings | None = None,
    *,
    model: str | Path = "",
    data: str | Path = "",
    output: str | Path = "",
    secrets: SecretSettings | None = None,
    run_id: str = "",
    store: Store | None = None,
) -> Path:
    """Run a command on every node (in an MPIJob: on the launcher), and return its output folder.

    The command finds ``KFP_FINETUNE_MODEL``, ``KFP_FINETUNE_DATA`` and ``KFP_FINETUNE_OUTPUT`` in
    its environment, beside the ``PET_*`` variables that torchrun reads. After a lost pod it is
    started again with the same output folder, where it can keep its checkpoints.

    Args:
        command: The program and its arguments. No shell reads them.
        settings: The image, the nodes and their resources.
        model: A folder in the store, or ``pvc://claim/path``.
        data: The same for the data.
        output: The same for the output, for a later run to continue in. Empty: a new folder.
        secrets: The Secrets whose tokens the command gets.
        run_id: The label by which ``clean_up`` finds the job.
        store: The store; by default that of this machine or pod.
    """
    if isinstance(command, str) or not command or not all(isinstance(w, str) for w in command):
        raise SettingsError('command must be a list of strings, such as ["torchrun", "train.py"].')
    store = store or open_store()
    secrets = secrets or SecretSettings()
    settings = settings or JobSettings()
    inputs = {
        f"KFP_FINETUNE_{name.upper()}": str(store.folder(str(location), name)) if location else ""
        for name, location in (("model", model), ("data", data))
    }
    identity = [run_id, list(command), inputs, str(output), settings.values_of(JobSettings)]
    name = f"ft-custom-{digest(identity)[:12]}"
    if not store.is_folder and not runs_locally(settings):
        raise SettingsError(
            f"The store is {store}, but a command of your own reads and writes a shared volume. "
            "Call use_store on this task and on those that make its inputs."
        )
    store.require_writable()
    folder = named_output(str(output), store) if output else store.root / "outputs" / name
    if not isinstance(folder, Path):
        raise SettingsError(
            f"output is {folder}, but a command needs a folder or pvc://claim/path."
        )
    folder.mkdir(parents=True, exist_ok=True)
    job = Job(
        name=name,
        run_id=run_id,
        folder=store.root / "jobs" / name,
        store_root=store.root,
        claim=store.settings.pvc_name,
        command=list(command),
        settings=settings,
        env=inputs | {"KFP_FINETUNE_OUTPUT": str(folder)},
        secret_env=dict.fromkeys(HF_SECRETS, secrets.hf_secret)
        | dict.fromkeys(S3_KEYS, secrets.s3_secret),
    )
    with holding(folder / ".job.lock", folder):
        run_job(job)
    return folder
