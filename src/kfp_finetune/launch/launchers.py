"""Starting the worker on every rank with torchrun, accelerate, mpirun or deepspeed.

This module runs on a node, and replaces its own process with the launcher. Every kind of job
describes the nodes in the ``PET_*`` variables, which only torchrun reads by itself. An MPIJob has a
host file instead.
"""

import os
import shlex
import shutil
import sys
from importlib.util import find_spec
from pathlib import Path

from kfp_finetune.core import logs
from kfp_finetune.core.machine import cores
from kfp_finetune.launch.control import Control, Failure
from kfp_finetune.launch.job import RENDEZVOUS_VARIABLE, Job
from kfp_finetune.settings import LaunchSettings

HOST_FILE = Path("/etc/mpi/hostfile")
WORKER = "kfp_finetune.worker"


def worker_job(
    name: str, settings: LaunchSettings, store_root: Path, claim: str, *, locally: bool = False
) -> Job:
    """Return the job that starts the worker on every rank."""
    folder = store_root / "jobs" / name
    python = sys.executable if locally else "python3"
    return Job(
        name=name,
        folder=folder,
        store_root=store_root,
        claim=claim,
        command=[python, "-m", "kfp_finetune.launch.launchers", settings.launcher, str(folder)],
        settings=settings,
        needs_mpi=settings.needs_mpi,
        runs_worker=True,
    )


def missing_launcher(launcher: str) -> str | None:
    """Return installation advice if a launcher is not installed here."""
    if launcher == "mpirun" and not shutil.which("mpirun"):
        return "launcher is mpirun, which is not installed. Install OpenMPI (openmpi-bin)."
    if launcher in ("accelerate", "deepspeed") and not find_spec(launcher):
        return (
            f'launcher is {launcher}, which is not installed. Run pip install ".[{launcher}]" in '
            f"a clone of kfp-finetune, or build the image with EXTRAS={launcher}."
        )
    return None


def command(launcher: str, folder: str, env: dict[str, str], hosts: list[str]) -> list[str]:
    """Return the launcher's command line, and add the variables that the ranks need to ``env``."""
    nodes, processes = int(env["PET_NNODES"]), int(env["PET_NPROC_PER_NODE"])
    address = env["MASTER_ADDR"] = hosts[0] if hosts else env["PET_MASTER_ADDR"]
    port = env["MASTER_PORT"] = env.get("PET_MASTER_PORT", "29500")
    python = [sys.executable, "-m"]
    if rendezvous := env.get(RENDEZVOUS_VARIABLE):
        # torchrun's agent, which accelerate runs too, keeps its own store in a file as well.
        env["PET_RDZV_BACKEND"], env["PET_RDZV_ENDPOINT"] = "c10d", f"{rendezvous}/agent"
        env["PET_RDZV_CONF"], env["PET_LOCAL_ADDR"] = "store_type=file", address
        env["TORCH_DISABLE_SHARE_RDZV_TCP_STORE"] = "1"
    if launcher == "torchrun":
        return [*python, "torch.distributed.run", "--module", WORKER, folder]
    if launcher == "accelerate":
        # --multi_gpu means "through torch.distributed", also on CPUs.
        several = ["--multi_gpu", "--same_network"] if nodes * processes > 1 else []
        return [
            *python, "accelerate.commands.launch", *several,
            f"--num_machines={nodes}", f"--num_processes={nodes * processes}",
            f"--machine_rank={env['PET_NODE_RANK']}",
            f"--main_process_ip={address}", f"--main_process_port={port}",
            f"--rdzv_backend={env.get('PET_RDZV_BACKEND', 'static')}",
            f"--rdzv_conf={env['PET_RDZV_CONF']}",
            "--mixed_precision=no", "--dynamo_backend=no", "--module", WORKER, folder,
        ]  # fmt: skip

    forwarded = ["MASTER_ADDR", "MASTER_PORT", "OMP_NUM_THREADS", "PATH", "LD_LIBRARY_PATH"]
    forwarded += env.get("KFP_FINETUNE_FORWARDED", "").split(",")
    mpi = ["--allow-run-as-root", "--oversubscribe", "--bind-to", "none"]
    mpi += [word for name in forwarded if name in env for word in ("-x", name)]
    if launcher == "mpirun":
        where = ["--hostfile", str(HOST_FILE)] if hosts else []
        return ["mpirun", *mpi, *where, "-np", str(nodes * processes), *python, WORKER, folder]
    where = [f"--num_accelerators={processes}", f"--hostfile={folder}/no-hostfile"]
    if hosts:
        where = [f"--hostfile={HOST_FILE}", "--launcher=openmpi", "--force_multi"]
        where += ["--no_ssh_check", f"--launcher_args={shlex.join(mpi)}"]
    return [
        *python, "deepspeed.launcher.runner", *where,
        f"--master_addr={address}", f"--master_port={port}",
        "--no_local_rank", "--module", WORKER, folder,
    ]  # fmt: skip


def main(launcher: str, folder: str) -> int:
    """Replace this process with the launcher."""
    if advice := missing_launcher(launcher):
        Control(Path(folder)).record_failure(Failure(message=advice, exit_status=2))
        return 2
    env = dict(os.environ)
    if launcher == "mpirun" and RENDEZVOUS_VARIABLE in env:
        # OpenMPI binds its daemon port to every address, and does not start without it.
        logs.configure(sys.stdout, logs.tag)
        logs.log.warning(
            "mpirun listens for its daemons on every network interface, though the ranks do not. "
            "On a network that you do not trust, use launcher=torchrun."
        )
    # Only an MPIJob's launcher pod has no rank of its own.
    hosts = [] if "PET_NODE_RANK" in env else HOST_FILE.read_text().split("\n")
    threads = int(env.get("KFP_FINETUNE_CORES") or cores())
    env.setdefault("OMP_NUM_THREADS", str(max(1, threads // int(env["PET_NPROC_PER_NODE"]))))
    arguments = command(launcher, folder, env, [line.split()[0] for line in hosts if line.strip()])
    os.execvpe(arguments[0], arguments, env)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
