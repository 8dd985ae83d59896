"""The grader of docs/guides/learn-from-a-grader.md."""

import re


def one_short_sentence(prompt: str, answer: str, reference: str | None, row: dict) -> float:
    """Return 1 for a single sentence of 5 to 20 words, and otherwise 0."""
    is_one_sentence = re.fullmatch(r"[^.!?\n]+[.!?]", answer)
    return float(bool(is_one_sentence) and 5 <= len(answer.split()) <= 20)
