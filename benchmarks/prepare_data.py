"""Measure how data preparation scales, and compare its speed with TRL's and torchtune's.

Every measurement is a process of its own, on all cores, from a JSON Lines file to token ids and
labels. Imports and loading a model are not timed. Run it with `make bench-data`.
"""

import argparse
import contextlib
import itertools
import json
import os
import random
import re
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import psutil

MODEL = "hf://HuggingFaceTB/SmolLM2-135M-Instruct"
CORES = len(os.sched_getaffinity(0))


def ours(rows: Path, model: Path, scratch: Path) -> Callable[[], object]:
    from kfp_finetune.data import prepare_dataset
    from kfp_finetune.data.tokenizer import load_tokenizer
    from kfp_finetune.storage import FolderStore

    load_tokenizer(model)  # For its imports.
    return lambda: prepare_dataset(rows, model, store=FolderStore(root=scratch))


def trl(rows: Path, model: Path, scratch: Path) -> Callable[[], object]:
    from datasets import load_dataset
    from transformers import AutoModelForCausalLM, AutoTokenizer
    from trl import SFTConfig, SFTTrainer

    options = {
        "model": AutoModelForCausalLM.from_pretrained(model),
        "processing_class": AutoTokenizer.from_pretrained(model),
        "args": SFTConfig(str(scratch), dataset_num_proc=CORES, use_cpu=True, bf16=False),
    }

    def prepare() -> object:
        dataset = load_dataset("json", data_files=str(rows), split="train", cache_dir=str(scratch))
        return SFTTrainer(train_dataset=dataset, **options)

    return prepare


def torchtune(rows: Path, model: Path, scratch: Path) -> Callable[[], object]:
    """torchtune has no SmolLM2 tokenizer. Qwen2.5's is the same kind, and reads the same files."""
    from torch.utils.data import DataLoader
    from torchtune.datasets import instruct_dataset
    from torchtune.models.qwen2_5._tokenizer import QWEN2_5_SPECIAL_TOKENS, Qwen2_5Tokenizer

    files = (str(model / "vocab.json"), str(model / "merges.txt"))
    tokenizer = Qwen2_5Tokenizer(*files, special_tokens=QWEN2_5_SPECIAL_TOKENS)

    def prepare() -> object:
        dataset = instruct_dataset(
            tokenizer,
            source="json",
            data_files=str(rows),
            column_map={"input": "question", "output": "answer"},
            cache_dir=str(scratch),
        )
        # torchtune tokenises lazily, so fetch each row once and discard it.
        return sum(DataLoader(dataset, batch_size=512, num_workers=CORES, collate_fn=len))

    return prepare


TOOLS = {"ours": ours, "trl": trl, "torchtune": torchtune}


def write_rows(source: Path, count: int, path: Path, *, as_turns: bool) -> Path:
    """Write ``count`` GSM8K rows. Repeats get new numbers, so that new words keep appearing."""
    draw = random.Random(0)

    def renumbered(text: str) -> str:
        return re.sub(r"\d+", lambda old: str(draw.randrange(10 ** len(old[0]))), text)

    originals = [json.loads(line) for line in source.read_bytes().splitlines()]
    with path.open("w") as file:
        for number, row in zip(range(count), itertools.cycle(originals)):
            question, answer = row["question"], row["answer"]
            if number >= len(originals):
                question, answer = renumbered(question), renumbered(answer)
            turns = {
                "prompt": [{"role": "user", "content": question}],
                "completion": [{"role": "assistant", "content": answer}],
            }
            print(
                json.dumps(turns if as_turns else {"question": question, "answer": answer}),
                file=file,
            )
    return path


class Measurement(NamedTuple):
    """One run. The CPU time and the peak memory include all child processes."""

    seconds: float
    cpu_seconds: float
    megabytes: float


def measure(tool: str, rows: Path, model: Path) -> Measurement:
    """Run one tool in a new process."""
    command = [sys.executable, __file__, "--one", tool, str(rows), str(model)]
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr)
    return Measurement(*map(float, done.stdout.splitlines()[-1].split()))


def measure_in_this_process(tool: str, rows: str, model: str) -> None:
    sizes = [0]

    def watch() -> None:
        while True:
            with contextlib.suppress(psutil.Error):
                family = [psutil.Process(), *psutil.Process().children()]
                sizes.append(sum(each.memory_full_info().pss for each in family))
            time.sleep(0.5)

    with tempfile.TemporaryDirectory() as scratch:
        prepare = TOOLS[tool](Path(rows), Path(model), Path(scratch))
        threading.Thread(target=watch, daemon=True).start()
        before = os.times()
        prepare()
        after = os.times()
    cpu_seconds = sum(after[:4]) - sum(before[:4])  # User and system, own and children's.
    print(after.elapsed - before.elapsed, cpu_seconds, max(sizes) / 2**20)


def main() -> None:
    shared = Path(os.environ.get("KFP_FINETUNE_SHARED", "../shared"))
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gsm8k", type=Path, default=shared / "data/gsm8k/train.jsonl")
    parser.add_argument("--rows", type=int, default=50_000, help="For the comparison; 0 skips it.")
    parser.add_argument("--growth", type=int, default=100_000, help="And ten times it; 0 skips it.")
    parser.add_argument("--one", nargs=3, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.one:
        return measure_in_this_process(*arguments.one)

    from kfp_finetune.storage import download_model

    model = download_model(MODEL).path
    with tempfile.TemporaryDirectory() as folder:

        def rows(count: int, *, as_turns: bool = False) -> Path:
            return write_rows(arguments.gsm8k, count, Path(folder, "rows.jsonl"), as_turns=as_turns)

        runs: dict[str, list[Measurement]] = {tool: [] for tool in TOOLS if arguments.rows}
        for tool in [*runs] * 3:
            runs[tool].append(measure(tool, rows(arguments.rows, as_turns=tool == "trl"), model))
        wall = {tool: statistics.median(run.seconds for run in runs[tool]) for tool in runs}
        cpu = {tool: statistics.median(run.cpu_seconds for run in runs[tool]) for tool in runs}
        for tool in runs:
            print(
                f"{tool:10} {arguments.rows / wall[tool]:7,.0f} rows/s, "
                f"{wall[tool] / wall['ours']:.2f}x our time; "
                f"{cpu[tool]:6.1f} CPU seconds, {cpu[tool] / cpu['ours']:.2f}x ours",
                flush=True,
            )
        for count in (arguments.growth, 10 * arguments.growth) if arguments.growth else ():
            seconds, _, megabytes = measure("ours", rows(count), model)
            print(f"{count:9,} rows {seconds:7.1f} s {megabytes:6.0f} MB", flush=True)


if __name__ == "__main__":
    main()
