"""Loss, perplexity and exact match of two models, one in memory at a time."""

import math
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from kfp_finetune.data import PreparedData, TokenRows
from kfp_finetune.data.tokenizer import last_message, load_tokenizer
from kfp_finetune.data.trie import Ids
from kfp_finetune.errors import TrainingError
from kfp_finetune.evaluation.generation import generate
from kfp_finetune.logs import log
from kfp_finetune.processes import return_freed_memory
from kfp_finetune.records import Evaluation, Sample, Scores
from kfp_finetune.storage import Store
from kfp_finetune.tasks import CHECKPOINTS, EvaluateTask
from kfp_finetune.training.compute import Compute
from kfp_finetune.training.ranks import Ranks


@dataclass(frozen=True)
class _Outcome:
    scores: Scores
    answers: list[str]
    matches: list[bool]


def compare(task: EvaluateTask, folder: Path, ranks: Ranks, store: Store) -> None:
    """Score the base model, and the tuned model or the base with its adapter, into a folder."""
    settings, data = task.settings, PreparedData(task.data)
    tokenizer = load_tokenizer(task.base, data.report.chat_template)
    notes = store.place(folder / CHECKPOINTS)
    compute = Compute(settings, ranks, data.report.longest_row, notes)
    questions = _questions(data.eval, settings.generate_samples)
    prompts = [prompt for prompt, _ in questions]
    longest = max((len(reference) for _, reference in questions), default=0)
    limit = settings.max_new_tokens or max(32, math.ceil(1.25 * longest))
    stops = task.tokens.stops

    def text(ids: Ids | list[int]) -> str:
        return str(tokenizer.decode(list(map(int, ids)), clean_up_tokenization_spaces=False))

    references = [text(reference[:-1]).strip() for _, reference in questions]

    def score(name: str, model: Path, adapter: Path | None = None) -> _Outcome:
        log.info("Scoring the %s model: %d rows, %d answers.", name, len(data.eval), len(prompts))
        with compute.explaining_memory():
            replica = compute.load(model, adapter=adapter)
            loss = replica.mean_loss(data.eval)
            if not math.isfinite(loss):
                raise TrainingError(
                    f"The held-out loss of {adapter or model} is {loss}: its weights hold NaN "
                    "or overflow. Check the checkpoint, and any step that altered it."
                )
            generated = generate(replica, prompts, max_new_tokens=limit, stop_tokens=stops)
        ended = [ids[-1] in stops for ids in generated]
        answers = [
            text(ids[:-1]).strip() if done else f"{text(ids).strip()} [...]"
            for ids, done in zip(generated, ended, strict=True)
        ]
        matches = [d and a == r for d, a, r in zip(ended, answers, references, strict=True)]
        scores = Scores(
            loss=loss,
            perplexity=math.exp(min(loss, 700)),  # Still a finite float.
            exact_match=sum(matches) / len(matches) if matches else None,
        )
        return _Outcome(scores, answers, matches)

    before = after = score("base", task.base)
    if task.tuned or task.adapter:
        return_freed_memory()  # Hooks hold the first model in a cycle.
        after = score("tuned", task.tuned or task.base, task.adapter)
    evaluation = Evaluation(
        subjects=task.subjects,
        rows=len(data.eval),
        base=before.scores,
        tuned=after.scores,
        samples=[
            Sample(
                question=last_message(tokenizer, text(prompt)),
                prompt=text(prompt),
                reference=references[i],
                base=before.answers[i],
                tuned=after.answers[i],
                base_matches=before.matches[i],
                tuned_matches=after.matches[i],
            )
            for i, prompt in enumerate(prompts)
        ],
        settings=settings.model_dump() | compute.as_settings() | {"max_new_tokens": limit},
    )
    if ranks.leads:
        notes.remove()
        evaluation.write(folder)


def _questions(rows: TokenRows, count: int) -> list[tuple[Ids, Ids]]:
    """Prompts and last answers of rows drawn at random, because files are often sorted."""
    questions: list[tuple[Ids, Ids]] = []
    for index in np.random.default_rng(0).permutation(len(rows)):
        if len(questions) == count:
            break
        if (row := rows[int(index)]).answer:
            start, end = row.answer
            questions.append((row.ids[:start], row.ids[start:end]))
    return questions
