"""Training speed beside TRL and torchtune, each at its best setting. Run it with `make bench`.

All three are loaded, each in a process of its own, and take turns on the same steps for three
rounds. The median ratio counts. The peers' settings are the winners of an earlier ``--sweep``.
Where we multiply with oneDNN, three more rounds force it on the peers too.
"""

import argparse
import contextlib
import itertools
import json
import statistics
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

import driving
import numpy as np
import torch
import workloads
from driving import report, seconds
from trainers import RANK, ROWS

from kfp_finetune.data.trie import build_trie
from kfp_finetune.engine.meter import matrix_peak
from kfp_finetune.engine.passes import input_ids
from kfp_finetune.models import matmul
from kfp_finetune.storage import download_model

WARM_UP_STEPS = 3
"""A compiler must see varying sizes first. All tools warm up alike, to keep their losses equal."""
TIMED_STEPS = {"short": 3, "math": 1, "document": 1, "prompted": 1}
WINNERS = Path(__file__).with_name("peer_settings.json")


class Bench:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.model = download_model(workloads.MODEL).path
        self.rows = {}
        for name in workloads.NAMES:
            rows = list(workloads.prepare(name, self.model, folder).train)
            self.rows[name] = [rows[i] for i in np.random.default_rng(0).permutation(len(rows))]
        self.warm_up = self.rows["short"][-WARM_UP_STEPS * ROWS :]

    @contextlib.contextmanager
    def started(self, tool: str, setting: dict, rows: list) -> Iterator[Callable[..., dict]]:
        """Start and warm up a tool's process, and yield a function that runs its next step."""
        skipped, size = WARM_UP_STEPS, setting.get("rows", ROWS)
        job = {"tool": tool, "setting": setting, "model": str(self.model), "gpu": False}
        rows = (self.warm_up * size)[: skipped * size] + rows
        with driving.started([sys.executable], job, rows, self.folder) as step:
            for _ in range(skipped):
                step()
            yield step

    def sweep(self, tool: str, names: list[str]) -> dict[str, dict]:
        """Return the fastest setting for each workload, by the time of one step.

        Micro-batches grow until one is more than 10% slower than the best.
        """
        seconds: dict[str, dict[str, float]] = {name: {} for name in names}

        def best(name: str) -> dict:
            return json.loads(min(seconds[name], key=seconds[name].get))

        def is_near(setting: dict, name: str) -> bool:
            return seconds[name].get(json.dumps(setting), 1e9) < 1.1 * min(seconds[name].values())

        def attempt(setting: dict, names: list[str], times: int = 1) -> None:
            rows = [row for name in names for row in self.rows[name][:ROWS] * times]
            try:
                with self.started(tool, setting, rows) as step:
                    for name in names:
                        taken = [step()["seconds"] for _ in range(times)][-1]
                        seconds[name][json.dumps(setting)] = taken
                        print(f"sweep {tool:9} {name:9} {taken:6.2f} s  {setting}", flush=True)
            except RuntimeError as error:
                print(error, flush=True)

        for packed, sizes in ((False, (1, 2, 4, 8)), (True, (2, 4, 8))):
            hopeful = names
            for size in sizes:
                if hopeful:
                    setting = {"micro_batch": size, "packed": packed}
                    attempt(setting, hopeful)
                    hopeful = [name for name in hopeful if is_near(setting, name)]
        # Compiling changes the ranking but takes minutes, so only the fastest few are compiled.
        finalists = {name: sorted(seconds[name], key=seconds[name].get)[:3] for name in names}
        for text in dict.fromkeys(itertools.chain(*finalists.values())):
            attempt(
                json.loads(text) | {"compile": True}, [n for n in names if text in finalists[n]], 2
            )
        return {name: best(name) for name in names}

    def compare(self, name: str, settings: dict[str, dict], peak_flops: float) -> None:
        count = TIMED_STEPS[name]
        size = 3 * count * ROWS
        rows = (self.rows[name] * 2)[: 2 * size]
        with contextlib.ExitStack() as stack:
            steps = {t: stack.enter_context(self.started(t, settings[t], rows)) for t in settings}

            def take_turns(to_peers: str) -> dict[str, list]:
                rounds = {tool: [] for tool in settings}
                for tool in [*settings] * 3:
                    line = "" if tool == "ours" else to_peers
                    rounds[tool].append([steps[tool](line) for _ in range(count)])
                return rounds

            length = statistics.mean(len(row.ids) for row in rows[:size])
            print(f"\n{name}: {length:.0f} tokens a row")
            report(rounds := take_turns(""), settings)
            share = self.flops(rows[:size]) / sum(map(seconds, rounds["ours"])) / peak_flops
            print(f"  ours does its matrix products at {share:.0%} of the peak", flush=True)
            if matmul.prefers_onednn():
                print("With oneDNN forced on the peers:")
                report(take_turns("onednn"), settings)

    def flops(self, rows: list) -> float:
        """Count the FLOPs of the linear layers, adapters and head, for the tokens of the tries."""
        config = json.loads((self.model / "config.json").read_bytes())
        width, inner = config["hidden_size"], config["intermediate_size"]
        keys = width * config["num_key_value_heads"] // config["num_attention_heads"]
        shapes = [(width, width)] * 2 + [(width, keys)] * 2 + [(width, inner)] * 3
        layer = sum(4 * a * b + 6 * RANK * (a + b) for a, b in shapes)
        steps = (rows[start : start + ROWS] for start in range(0, len(rows), ROWS))
        tokens = sum(len(build_trie(list(map(input_ids, step))).tokens) for step in steps)
        learned = sum(int(row.learned.sum()) for row in rows)
        return (
            tokens * layer * config["num_hidden_layers"]
            + learned * 4 * width * config["vocab_size"]
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="+", default=workloads.NAMES, choices=workloads.NAMES)
    parser.add_argument("--tokens", type=int, default=512, help="Our micro_batch_tokens.")
    parser.add_argument("--sweep", action="store_true", help="Find the peers' settings anew.")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        bench = Bench(Path(folder))
        peak = matrix_peak(torch.device("cpu"), torch.float32, repeats=60)
        print(f"Matrix peak: {peak / 1e9:.0f} GFLOP/s", flush=True)
        ours = {"tokens": arguments.tokens}
        best = json.loads(WINNERS.read_bytes())
        for tool in best if arguments.sweep else ():
            # `document` reuses the setting of `prompted`, whose rows are about as long.
            best[tool] = bench.sweep(tool, ["short", "math", "prompted"])
            best[tool]["document"] = best[tool]["prompted"]
            WINNERS.write_text(json.dumps(best, indent=2) + "\n")
        for name in arguments.workloads:
            bench.compare(name, {"ours": ours} | {tool: best[tool][name] for tool in best}, peak)
        rows, taken = bench.rows["short"][: 30 * ROWS], []
        for size in (3 * ROWS, len(rows)):
            with bench.started("ours", ours | {"rows": size}, rows) as step:
                taken.append(seconds([step() for _ in range(len(rows) // size)]))
        print(f"\nA step of ten times the rows takes {10 * taken[1] / taken[0]:.1f} times as long.")


if __name__ == "__main__":
    main()
