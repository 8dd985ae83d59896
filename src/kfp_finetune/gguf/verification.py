"""Comparing a GGUF file in llama-server with its model, on some of an evaluation's rows."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from kfp_finetune.core.hashing import digest
from kfp_finetune.data import PreparedData
from kfp_finetune.data.chat_template import as_message
from kfp_finetune.data.conversations import Conversation, Turn
from kfp_finetune.data.files import BadRow
from kfp_finetune.data.held_out_format import ROWS_FILE, StoredRow, read_rows
from kfp_finetune.data.prompting import Prompter
from kfp_finetune.data.tokenizer import check_tokenizer, load_tokenizer
from kfp_finetune.evaluation.judge import read_answers
from kfp_finetune.gguf.llama_cpp import llama_server
from kfp_finetune.metrics.metric import Metric
from kfp_finetune.metrics.scoring import Scorer, scores_of
from kfp_finetune.metrics.task import Task
from kfp_finetune.metrics.transcriber import Transcriber
from kfp_finetune.records import Answer, Evaluation, GgufCheck
from kfp_finetune.settings import DataSettings
from kfp_finetune.settings.metrics import WITHOUT_ANSWERS
from kfp_finetune.storage import Store

MAX_ROWS = 64
MAX_ANSWER_TOKENS = 4096
"""A step has only its CPUs, on which a large model generates a few tokens a second."""


@dataclass(frozen=True)
class _Case:
    """The first turn of a held-out row, and what the model made of it."""

    row: StoredRow
    prompt: list[int]
    reference: list[int]
    """Empty for plain text, and for an answer that was cut short."""
    by_model: Answer


def verify(
    file: Path,
    model: Path,
    settings: DataSettings,
    data: PreparedData,
    evaluation: Path,
    context: int,
    store: Store,
) -> GgufCheck:
    """Give llama-server the rows that an evaluation gave the model, and compare the results."""
    answers = read_answers(evaluation)
    new_tokens = Evaluation.read(evaluation).settings["max_new_tokens"]
    tokens = check_tokenizer(model, data.report)
    transcriber = Transcriber(model, data.report, tokens)
    prompter = Prompter(load_tokenizer(model, settings.chat_template), tokens.stops, settings)
    cases = list(_cases(data, answers.tuned))
    same_prompts, pairs = 0, []
    with llama_server(file, min(context, data.report.longest_row + new_tokens)) as server:
        for case in cases:
            request, question = _question(case.row, settings.system_prompt)
            expected = None  # The server must refuse what the template does.
            with suppress(BadRow):
                expected = prompter.prompt(question).ids.tolist()
            same_prompts += server.prompt_ids(request) == expected
            by_model = by_file = case.by_model
            if by_model.answer is not None:
                generated = server.generate(case.prompt, new_tokens)
                prompt = transcriber.text(case.prompt)
                by_file = transcriber.with_answer(by_file, prompt, generated or tokens.stops[:1])
            is_whole = 0 < len(case.reference) == by_model.tokens
            loss = server.loss(case.prompt, case.reference) if is_whole else None
            left_out = {"tokens": 0, "loss": 0.0} if loss is None else {}
            by_file = by_file.model_copy(update=left_out or {"loss": loss})
            pairs.append((by_model.model_copy(update=left_out), by_file))
    task = Task.recognise(answers.tuned, answers.trained)
    names = (name for name in task.metrics if name not in WITHOUT_ANSWERS)
    scorers = {name: Scorer(Metric(name, store), task) for name in names}
    answered = [(old, new) for old, new in pairs if old.answer is not None]
    return GgufCheck(
        rows=len(cases),
        same_prompts=same_prompts,
        answered=len(answered),
        same_answers=sum(old.answer == new.answer for old, new in answered),
        model=scores_of([old for old, _ in pairs], scorers)[0],
        file=scores_of([new for _, new in pairs], scorers)[0],
    )


def _cases(data: PreparedData, answers: list[Answer]) -> Iterator[_Case]:
    """Choose rows within the limits: first those that were answered, in a fixed order."""
    first = {each.row: each for each in answers if each.turn == 0}
    rows = [row for row in read_rows(data.folder / ROWS_FILE) if row.row_id in first]
    rows.sort(key=lambda row: (first[row.row_id].answer is None, digest(row.row_id)))
    spent = 0
    for row in rows[:MAX_ROWS]:
        sequence, spans = next(iter(row.answers.items()))
        start, end = spans[0] if spans else (0, 0)
        ids = data.eval[sequence].ids.tolist()
        yield _Case(row, ids[:start], ids[start:end], first[row.row_id])
        if (spent := spent + end - start) > MAX_ANSWER_TOKENS:
            return


def _question(
    row: StoredRow, system_prompt: str
) -> tuple[str, str] | tuple[dict[str, Any], Conversation]:
    """Return a row's question as a user sends it, and as the model must get it."""
    if isinstance(content := row.parsed(), str):
        return content, content
    roles = [turn.role for turn in content.turns]
    asked = roles.index("user") if "user" in roles else 0  # An assistant's greeting is context.
    turns = content.turns[
        : roles.index("assistant", asked) if "assistant" in roles[asked:] else None
    ]
    request: dict[str, Any] = {"messages": [as_message(t, text_arguments=True) for t in turns]}
    request |= {"tools": content.tools} if content.tools else {}
    if system_prompt and not any(turn.role == "system" for turn in turns[:1]):
        turns = [Turn("system", system_prompt), *turns]
    return request, replace(content, turns=turns)
