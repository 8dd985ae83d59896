"""DDP against FSDP, and torchrun against mpirun, on two ranks: `make bench-ranks`.

The launchers are started as a job starts them. Bytes are those that cross the loopback interface,
so nothing else should be using it.
"""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
import workloads

STEPS = 4


def rank(folder: Path) -> None:
    from kfp_finetune.data import PreparedData
    from kfp_finetune.engine.loaded_model import load_model
    from kfp_finetune.engine.optimizer import Optimizer
    from kfp_finetune.engine.ranks import join
    from kfp_finetune.launch.control import Control
    from kfp_finetune.models.network import AllWeights, LoraSpec
    from kfp_finetune.settings.training import ComputeSettings, OptimizerSettings
    from kfp_finetune.worker.launched import adopt_mpi_variables

    adopt_mpi_variables()
    model, data, method, parallelism, launcher = (folder / "case").read_text().split("\n")
    rows = PreparedData(Path(data)).train
    taken = []
    with join(Control(folder), 0, 5) as ranks:
        train = AllWeights() if method == "full" else LoraSpec(rank=16, alpha=32)
        settings = ComputeSettings(parallelism=parallelism)
        replica = load_model(Path(model), settings, ranks, train=train).replica
        optimizer = Optimizer(replica.weights, OptimizerSettings())
        for step in range(STEPS):
            ranks.barrier()
            before = time.perf_counter(), psutil.net_io_counters(pernic=True)["lo"].bytes_sent
            loss = replica.backward(rows[8 * step : 8 * step + 8])
            replica.clip_gradients(1.0)
            optimizer.step(2e-5 if method == "full" else 2e-4)
            ranks.barrier()
            after = time.perf_counter(), psutil.net_io_counters(pernic=True)["lo"].bytes_sent
            taken.append([b - a for a, b in zip(before, after, strict=True)])
        peak = max(ranks.all_gather(workloads.peak_bytes()))
    seconds, sent = map(statistics.median, zip(*taken[1:], strict=True))
    if ranks.is_leader:
        print(method, parallelism, launcher, end=" ")
        print(f"{seconds:.2f} s a step, peak {peak / 1e9:.2f} GB,", end=" ")
        print(f"{sent / 2e6:.0f} MB sent a rank and step, loss {loss:.6f}", flush=True)


def main() -> None:
    from kfp_finetune.launch import launchers
    from kfp_finetune.storage import download_model

    model = download_model(workloads.MODEL).path
    launchers.WORKER = "ranks"
    env = os.environ | {
        "PET_NNODES": "1",
        "PET_NPROC_PER_NODE": "2",
        "PET_MASTER_ADDR": "127.0.0.1",
        "GLOO_SOCKET_IFNAME": "lo",
        "OMP_NUM_THREADS": str(max(1, len(os.sched_getaffinity(0)) // 2)),
    }
    with tempfile.TemporaryDirectory() as folder:
        data = workloads.prepare("short", model, Path(folder)).folder
        for method in ("lora", "full"):
            for parallelism in ("ddp", "fsdp"):
                for launcher in ("torchrun", "mpirun"):
                    case = (model, data, method, parallelism, launcher)
                    Path(folder, "case").write_text("\n".join(map(str, case)))
                    command = launchers.command(launcher, folder, env, [])
                    subprocess.run(command, env=env, cwd=Path(__file__).parent, check=True)


if __name__ == "__main__":
    if sys.argv[1:]:
        rank(Path(sys.argv[1]))
    else:
        main()
