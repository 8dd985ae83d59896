"""Compare the memory estimate with the peaks of a real run: `make bench-memory`."""

import subprocess
import sys
import tempfile
from pathlib import Path

import workloads

from kfp_finetune.data import prepare_dataset
from kfp_finetune.evaluation import evaluate
from kfp_finetune.planning.resolve import resolve
from kfp_finetune.settings import EvaluationSettings, LaunchSettings, TrainingSettings
from kfp_finetune.storage import FolderStore, download_model
from kfp_finetune.training import step
from kfp_finetune.worker import train
from kfp_finetune.worker.sizing import size_run

LARGER, GPT2 = workloads.MODEL.replace("135M", "360M"), "hf://distilbert/distilgpt2"
CASES = [
    *((workloads.MODEL, {"method": method}) for method in ("lora", "qlora", "dora", "full")),
    (LARGER, {"activation_checkpointing": True}),
    (GPT2, {}),
]


def measure_case(number: int, folder: Path) -> None:
    uri, chosen = CASES[number]
    store = FolderStore(root=folder / "store")
    model = download_model(uri).path
    lines = (workloads.DATA / "gsm8k/train.jsonl").read_text().splitlines(True)
    for name, part in (("train", lines[:16]), ("eval", lines[-4:])):
        (folder / name).write_text("".join(part))
    data = prepare_dataset(folder / "train", model, eval_dataset=folder / "eval", store=store)
    settings = resolve(TrainingSettings(max_steps=2, eval_steps=2, **chosen), data.report)
    planned = size_run(model, data.report, settings, LaunchSettings(), locally=True)
    peaks = {}
    release = train.return_freed_memory

    def between_training_and_export() -> None:
        peaks["training"] = workloads.peak_bytes()
        release()
        workloads.reset_peak()

    train.return_freed_memory = between_training_and_export
    tuned = step.train(model, data.folder, settings, store=store).model
    peaks["export"] = workloads.peak_bytes()
    release()
    workloads.reset_peak()
    evaluate(model, tuned, data.folder, EvaluationSettings(max_new_tokens=2), store=store)
    peaks["evaluation"] = workloads.peak_bytes()
    cells = (
        f"{name} estimated {getattr(planned, name) / 1e9:.2f}, measured {peak / 1e9:.2f} GB "
        f"({getattr(planned, name) / peak - 1:+.0%})"
        for name, peak in peaks.items()
    )
    print(uri.rpartition("/")[2], chosen, *cells, sep=" | ")


if __name__ == "__main__":
    if sys.argv[1:]:
        with tempfile.TemporaryDirectory() as scratch:
            measure_case(int(sys.argv[1]), Path(scratch))
    else:  # Each case runs in a process of its own, so that the peaks are independent.
        for number in range(len(CASES)):
            subprocess.run([sys.executable, __file__, str(number)], check=True)
