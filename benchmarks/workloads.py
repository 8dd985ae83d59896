"""The rows that the benchmarks train on, and how a process measures itself."""

import csv
import json
import os
import random
import re
from pathlib import Path

MODEL = "hf://HuggingFaceTB/SmolLM2-135M-Instruct"
DATA = Path(os.environ.get("KFP_FINETUNE_SHARED", "../shared"), "data")
NAMES = ("short", "math", "document", "prompted")


def conversations(name: str) -> list[list[str]]:
    """Return rows as alternating user and assistant texts, after a possibly empty system prompt."""
    with (DATA / "banking77/train.csv").open(newline="") as file:
        intents = list(csv.DictReader(file))
    problems = list(map(json.loads, (DATA / "gsm8k/train.jsonl").read_bytes().splitlines()))
    draw = random.Random(0)
    if name == "math":
        return [["", row["question"], row["answer"]] for row in draw.sample(problems, 400)]
    if name == "document":  # Two turns of questions about one of two sheets of problems.
        rows = []
        for sheet in draw.choices([problems[:7], problems[7:14]], k=400):
            text = "\n".join(f"{n + 1}. {row['question']}" for n, row in enumerate(sheet))
            turns = [
                (f"What is the answer to problem {n + 1}?", sheet[n]["answer"].split("#### ")[1])
                for n in draw.sample(range(len(sheet)), 2)
            ]
            rows.append([text, *turns[0], *turns[1]])
        return rows
    system = long_system_prompt() if name == "prompted" else ""
    return [[system, row["text"], row["category"]] for row in draw.sample(intents, 400)]


def long_system_prompt() -> str:
    labels = sorted(json.loads((DATA / "banking77/categories.json").read_bytes()))
    return f"Answer with one of these categories: {', '.join(labels)}"


def letters(answer: str, **_: object) -> float:
    """A grader under which hardly any group has equal rewards, so that none is skipped."""
    return sum(map(str.isalpha, answer)) / max(1, len(answer))


def prepare(name: str, model: object, folder: Path):
    """Prepare a workload's rows, in a store under a folder."""
    from kfp_finetune.data import prepare_dataset
    from kfp_finetune.storage import FolderStore

    with (folder / f"{name}.jsonl").open("w") as file:
        for texts in conversations(name):
            roles = ["system", *["user", "assistant"] * len(texts)]
            turns = [{"role": r, "content": t} for r, t in zip(roles, texts, strict=False) if t]
            print(json.dumps({"messages": turns}), file=file)
    return prepare_dataset(file.name, str(model), store=FolderStore(root=folder / "store"))


def reset_peak() -> None:
    """Reset the process's peak of resident memory."""
    Path("/proc/self/clear_refs").write_text("5")


def peak_bytes() -> int:
    """Return the process's peak of resident memory."""
    return 1024 * int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1])
