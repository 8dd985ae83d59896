"""Running one tool of ``trainers.py`` in a process of its own, a step at a time."""

import contextlib
import itertools
import json
import os
import statistics
import subprocess
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
from trainers import ROWS

from kfp_finetune.core.threads import SHORT_SPIN

ENVIRONMENT = {name: value for name, value in os.environ.items() if SHORT_SPIN.get(name) != value}
"""This copy is taken early, because our library sets variables that the peers must not inherit."""


@contextlib.contextmanager
def started(
    python: list, job: dict, rows: list, folder: Path, script: str = "trainers.py"
) -> Iterator[Callable[..., dict]]:
    """Start a job's ``tool`` on some rows, and yield a function that runs its next step."""
    labelled = [
        {"tokens": row.ids.tolist(), "labels": np.where(row.learned, row.ids, -100).tolist()}
        for row in rows
    ]
    (path := folder / f"{job['tool']}.json").write_text(json.dumps(job | {"rows": labelled}))
    command = [*python, Path(__file__).with_name(script), path]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with subprocess.Popen(command, text=True, env=ENVIRONMENT, **pipes) as process:

        def step(line: str = "") -> dict:
            print(line, file=process.stdin, flush=True)
            said = []
            for line in process.stdout:
                if line.startswith("step {"):
                    return json.loads(line[5:])
                said.append(line)
            raise RuntimeError(f"{job['tool']} {job['setting']} failed: {''.join(said[-5:])}")

        try:
            yield step
        finally:
            process.terminate()


def seconds(steps: list[dict]) -> float:
    return sum(step["seconds"] for step in steps)


def report(
    rounds: dict[str, list], settings: dict[str, dict], compared: tuple = ("loss", "norm")
) -> None:
    """Print each tool's three rounds of steps against ours."""
    for tool, turns in rounds.items():
        ratios = sorted(seconds(a) / seconds(b) for a, b in zip(turns, rounds["ours"], strict=True))
        pairs = list(zip(*map(itertools.chain.from_iterable, (turns, rounds["ours"])), strict=True))
        apart = [f"{k} within {max(abs(a[k] / b[k] - 1) for a, b in pairs):.0e}" for k in compared]
        rate = len(turns[0]) * ROWS / statistics.median(map(seconds, turns))
        print(
            f"  {tool:9} {rate:6.2f} rows/s  "
            f"ours is {ratios[1]:.2f}x ({ratios[0]:.2f} to {ratios[2]:.2f})  "
            f"peak {turns[-1][-1]['peak'] / 1e9:.2f} GB  {', '.join(apart)}  {settings[tool]}",
            flush=True,
        )
