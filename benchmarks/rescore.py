"""Scores a run's held-out rows again with plain Transformers, for docs/results.md.

It takes an output folder of SmolLM2-135M-Instruct whose rows are single exchanges, and uses no code
of kfp-finetune. A model's folder may replace the output's own, to score it on the same rows.
"""

import argparse
import json
import runpy
from pathlib import Path
from statistics import fmean

import torch
from sklearn.metrics import roc_auc_score
from transformers import AutoModelForCausalLM, AutoTokenizer
from workloads import MODEL

BASE = MODEL.removeprefix("hf://")
TOKENIZER = AutoTokenizer.from_pretrained(BASE, padding_side="left")


def load(name: object):
    return AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)


def prompt_of(row: dict) -> str:
    turns = [{"role": "user", "content": row["prompt"]}]
    return TOKENIZER.apply_chat_template(turns, add_generation_prompt=True, tokenize=False)


def log_probs(model, row: dict, side: str) -> tuple[torch.Tensor, float]:
    """Return those of the whole vocabulary at an answer's tokens, and the sum of the answer's."""
    prompt, answer = map(TOKENIZER.encode, (prompt_of(row), row[side] + TOKENIZER.eos_token))
    inputs = torch.tensor([prompt + answer[:-1]])
    whole = model(inputs, logits_to_keep=len(answer)).logits[0].log_softmax(-1)
    return whole, whole[range(len(answer)), answer].sum().item()


def preferences(base, tuned, rows: list[dict]) -> None:
    sides = ("reference", "rejected")
    before, after = (
        [[log_probs(model, row, side)[1] for side in sides if row.get(side)] for row in rows]
        for model in (base, tuned)
    )
    gains = (torch.tensor(after) - torch.tensor(before)).tolist()
    for name, scores in {"base": before, "tuned": after, "tuned less base": gains}.items():
        if "is_good" in rows[0]:
            figure = roc_auc_score([row["is_good"] for row in rows], [own for (own,) in scores])
        else:
            figure = fmean(chosen > rejected for chosen, rejected in scores)
        print(f"Ranked by the log-probability of {name}: {figure:.3f}")


def divergence(model, teacher, rows: list[dict]) -> float:
    q, p = (torch.cat([log_probs(m, r, "reference")[0] for r in rows]) for m in (model, teacher))
    return torch.nn.functional.kl_div(q, p, reduction="batchmean", log_target=True).item()


def reward(model, rows: list[dict], settings: dict, **decoding: object) -> float:
    path, _, name = settings["grader"].rpartition(":")
    grader = runpy.run_path(path)[name]
    inputs = TOKENIZER(list(map(prompt_of, rows)), padding=True, return_tensors="pt")
    torch.manual_seed(0)
    generated = model.generate(**inputs, max_new_tokens=settings["max_new_tokens"], **decoding)
    rewards = []
    for row, ids in zip(rows, generated[:, inputs.input_ids.shape[1] :], strict=True):
        answer = TOKENIZER.decode(ids, skip_special_tokens=True).strip()
        answer += "" if TOKENIZER.eos_token_id in ids else " [...]"
        rewards.append(grader(prompt=row["prompt"], answer=answer, reference=None, row={}))
    return fmean(rewards)


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", type=Path)
    parser.add_argument("--model", type=Path)
    arguments = parser.parse_args()
    output = arguments.output
    settings = json.loads((output / "result.json").read_bytes())["settings"]
    rows = list(map(json.loads, (output / "predictions.jsonl").read_bytes().splitlines()))
    models = {"base": load(BASE), "tuned": load(arguments.model or output / "model")}
    print(f"{len(rows)} held-out rows")
    if settings["training_objective"] == "distill":
        teacher = load(settings["teacher"].removeprefix("hf://"))
        for name, model in models.items():
            print(f"KL from the teacher to {name}: {divergence(model, teacher, rows):.4f}")
    elif settings["training_objective"] == "grpo":
        for name, model in models.items():
            greedy = reward(model, rows, settings, do_sample=False)
            sampled = reward(model, rows, settings, do_sample=True, temperature=1.0, top_k=0)
            print(f"Reward of {name}: {greedy:.3f} greedy, {sampled:.3f} sampled")
    else:
        preferences(*models.values(), rows)


if __name__ == "__main__":
    main()
