"""DPO and GRPO beside TRL, on the same matrix library. Run it with `make bench-objectives`.

TRL gets its reference scores in advance, as we do, and the fastest of some settings. Both then take
turns on the same steps for three rounds, and the median ratio counts.
"""

import argparse
import contextlib
import dataclasses
import json
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

import driving
import workloads
from trainers import ROWS

from kfp_finetune.data import prepare_dataset
from kfp_finetune.engine.loaded_model import load_model
from kfp_finetune.engine.ranks import join
from kfp_finetune.models import matmul
from kfp_finetune.planning.schedule import Schedule
from kfp_finetune.settings import DataSettings
from kfp_finetune.settings.training import ComputeSettings
from kfp_finetune.storage import FolderStore, download_model

DATASET = workloads.DATA / "politeness/instruction-data-with-preference.json"
MICRO_BATCHES = {"dpo": (2, 4, 8), "dpo-prompted": (1, 2), "grpo": (8, 16)}
"""TRL's sweep tries these numbers of rows, and then compiles the fastest."""
TIMED_STEPS = {"dpo": 2, "dpo-prompted": 1, "grpo": 1}


class Workload:
    """The steps that both tools take, the first of which only warm them up."""

    def __init__(self, name: str, folder: Path, warm_up: int) -> None:
        self.name, self.folder, self.warm_up = name, folder, warm_up
        self.objective, _, is_prompted = name.partition("-")
        model = download_model(workloads.MODEL).path
        system = workloads.long_system_prompt() if is_prompted else ""
        settings = DataSettings(training_objective=self.objective, system_prompt=system)
        data = prepare_dataset(DATASET, model, settings, store=FolderStore(root=folder / "store"))
        steps = warm_up + 3 * TIMED_STEPS[name]
        schedule = Schedule(
            rows=len(data.train),
            batch_size=ROWS,
            steps=steps,
            eval_steps=steps,
            peak_learning_rate=0,
            seed=0,
        )
        rows = [data.train[i] for step in range(steps) for i in schedule.row_indices(step + 1)]
        self.rows = [side for row in rows for side in (row, row.rejected) if side]
        self.job = {"model": str(model), "gpu": False, "data": str(data.folder)}
        self.job["schedule"] = dataclasses.asdict(schedule)
        if self.objective == "dpo":
            with join(None, 0, 5) as ranks:
                replica = load_model(model, ComputeSettings(), ranks).replica
                self.job["reference"] = replica.log_probs(self.rows).tolist()

    @contextlib.contextmanager
    def started(self, tool: str, setting: dict) -> Iterator[Callable[[], dict]]:
        job = self.job | {"tool": f"{tool[:3]}_{self.objective}", "setting": setting}
        line = "onednn" if tool == "trl" and matmul.prefers_onednn() else ""
        script = "objective_trainers.py"
        with driving.started([sys.executable], job, self.rows, self.folder, script) as step:
            yield lambda: step(line)

    def sweep(self) -> dict:
        """Return TRL's fastest setting, by the time of one step."""

        def seconds(setting: dict, steps: int = 1) -> float:
            with self.started("trl", setting) as step:
                taken = [step()["seconds"] for _ in range(steps)][-1]
            print(f"sweep {self.name:12} step {steps}: {taken:6.2f} s  {setting}", flush=True)
            return taken

        plain = min(({"micro_batch": size} for size in MICRO_BATCHES[self.name]), key=seconds)
        return min(plain, plain | {"compile": True}, key=lambda s: seconds(s, self.warm_up + 1))

    def compare(self, of_trl: dict) -> None:
        settings = {"ours": {}, "trl": of_trl}
        rounds = {tool: [] for tool in settings}
        with contextlib.ExitStack() as stack:
            steps = {t: stack.enter_context(self.started(t, settings[t])) for t in settings}
            for tool in [*settings] * self.warm_up:
                steps[tool]()
            for tool in [*settings] * 3:
                rounds[tool].append([steps[tool]() for _ in range(TIMED_STEPS[self.name])])
        length = sum(len(row.ids) for row in self.rows) / len(self.rows)
        print(f"{self.name}: {length:.0f} tokens a row")
        # Under GRPO each tool draws other answers.
        driving.report(rounds, settings, ("loss", "norm") if self.objective == "dpo" else ())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="+", default=TIMED_STEPS, choices=TIMED_STEPS)
    parser.add_argument("--trl", type=json.loads, help="TRL's setting, in place of the sweep.")
    parser.add_argument("--warm-up", type=int, default=2, help="A compiler needs two steps.")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        for name in arguments.workloads:
            workload = Workload(name, Path(folder), arguments.warm_up)
            workload.compare(arguments.trl or workload.sweep())


if __name__ == "__main__":
    main()
