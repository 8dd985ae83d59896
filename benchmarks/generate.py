"""Greedy answers to `prompted` beside Transformers' batched generate: `make bench-generate`."""

import statistics
import tempfile
import time
from pathlib import Path

import torch
import workloads
from transformers import AutoModelForCausalLM

from kfp_finetune.engine.generation import generate
from kfp_finetune.engine.loaded_model import load_model
from kfp_finetune.engine.ranks import Ranks
from kfp_finetune.settings.training import ComputeSettings
from kfp_finetune.storage import download_model

PROMPTS, NEW_TOKENS = 32, 32  # The defaults of a run.


def main() -> None:
    folder = download_model(workloads.MODEL).path
    with tempfile.TemporaryDirectory() as scratch:
        data = workloads.prepare("prompted", folder, Path(scratch))
        prompts = [row.ids[: row.answer[0]].copy() for row in data.train[:PROMPTS]]
    replica = load_model(
        folder, ComputeSettings(), Ranks(), longest_row=data.report.longest_row
    ).replica
    plain = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    (stop,), length = data.report.end_of_turn_ids, max(map(len, prompts))

    def theirs() -> list[list[int]]:
        ids = torch.tensor([[-1] * (length - len(row)) + row.tolist() for row in prompts])
        options = {"max_new_tokens": NEW_TOKENS, "eos_token_id": stop, "do_sample": False}
        rows = plain.generate(ids.clamp_min(0), attention_mask=ids >= 0, **options)[:, length:]
        return [row[: row.index(stop) + 1] if stop in row else row for row in rows.tolist()]

    def ours() -> list[list[int]]:
        return generate(replica, prompts, max_new_tokens=NEW_TOKENS, stop_tokens=[stop])

    seconds, answers = {ours: [], theirs: []}, {}
    for tool in [ours, theirs] * 3:
        started = time.perf_counter()
        answers[tool] = tool()
        seconds[tool].append(time.perf_counter() - started)
    fast, slow = map(statistics.median, seconds.values())
    same = sum(a == b for a, b in zip(*answers.values(), strict=True))
    print(f"ours {fast:.1f} s, Transformers {slow:.1f} s: {slow / fast:.1f}x; {same} answers alike")


if __name__ == "__main__":
    main()
