"""Data preparation: its growth with the data, and its speed beside TRL's and torchtune's.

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
    """It has no tokenizer for SmolLM2. Qwen2.5's is the same kind, and reads the same files."""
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
        # It tokenises as rows are asked for, so ask for each once, and keep nothing.
        return sum(DataLoader(dataset, batch_size=512, num_workers=CORES, collate_fn=len))

    return prepare


TOOLS = {"ours": ours, "trl": trl, "torchtune": torchtune}


def write_rows(source: Path, count: int, path: Path, *, as_turns: bool) -> Path:
    """GSM8K again and again. A repeat gets other numbers, so that new words keep coming."""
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


def measure(tool: str, rows: Path, model: Path) -> tuple[float, float]:
    """Seconds, and peak megabytes of the process and its children together."""
    command = [sys.executable, __file__, "--one", tool, str(rows), str(model)]
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr)
    seconds, megabytes = map(float, done.stdout.splitlines()[-1].split())
    return seconds, megabytes


def one(tool: str, rows: str, model: str) -> None:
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
        started = time.perf_counter()
        prepare()
        seconds = time.perf_counter() - started
    print(seconds, max(sizes) / 2**20)


def main() -> None:
    shared = Path(os.environ.get("KFP_FINETUNE_SHARED", "../shared"))
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gsm8k", type=Path, default=shared / "data/gsm8k/train.jsonl")
    parser.add_argument("--rows", type=int, default=50_000, help="For the comparison; 0 skips it.")
    parser.add_argument("--growth", type=int, default=100_000, help="And ten times it; 0 skips it.")
    parser.add_argument("--one", nargs=3, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.one:
        return one(*arguments.one)

    from kfp_finetune.storage import download_model

    model = download_model(MODEL).path
    with tempfile.TemporaryDirectory() as folder:

        def rows(count: int, *, as_turns: bool = False) -> Path:
            return write_rows(arguments.gsm8k, count, Path(folder, "rows.jsonl"), as_turns=as_turns)

        speeds: dict[str, list[float]] = {tool: [] for tool in TOOLS if arguments.rows}
        for tool in [*speeds] * 3:
            path = rows(arguments.rows, as_turns=tool == "trl")
            speeds[tool].append(arguments.rows / measure(tool, path, model)[0])
        for tool, found in speeds.items():
            ratio = statistics.median(speeds["ours"]) / statistics.median(found)
            print(
                f"{tool:10} {statistics.median(found):7,.0f} rows/s; ours is {ratio:.2f}x",
                flush=True,
            )
        for count in (arguments.growth, 10 * arguments.growth) if arguments.growth else ():
            seconds, megabytes = measure("ours", rows(count), model)
            print(f"{count:9,} rows {seconds:7.1f} s {megabytes:6.0f} MB", flush=True)


if __name__ == "__main__":
    main()
