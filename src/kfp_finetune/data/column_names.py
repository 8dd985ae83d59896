"""The usual names of columns, as :func:`usual_form` spells them."""

import functools
import re
from collections.abc import Iterable

PAIRS = (("prompt", "completion"), ("question", "answer"), ("input", "output"))
"""These belong together, whatever other columns there are."""
QUESTIONS = ("prompt", "question", "query", "problem", "request", "user", "human")
PROMPTS = ("instruction", "instructions", *QUESTIONS, "input", "inputs")
ANSWERS = (
    "completion", "response", "answer", "output", "outputs", "reply", "solution", "target",
    "targets", "assistant", "bot", "gpt",
)  # fmt: skip
ASSISTANTS = ("assistant", "gpt", "model", "bot", "ai")
"""The roles of a turn that answers."""
CHOSEN = ("chosen", "chosen_response", "chosen_answer", "response_chosen", "preferred_output")
REJECTED = (
    "rejected", "rejected_response", "rejected_answer", "response_rejected", "non_preferred_output",
)  # fmt: skip
CONVERSATIONS = ("messages", "conversations")
OTHER_CONVERSATIONS = ("contents", "conversation")
"""These are also common names for text, so they count only where nothing else is recognised."""

CONTEXT = ("context", "passage")
"""These join the prompt."""
DOCUMENTS = ("paragraph", "document", "article", "story", "knowledge")
"""These may be what the prompt is about, but also the answer, or just a file's name."""
_CHOICES = r"(answer_)?(choice|option)(s|_?[a-e0-9])"
MAYBE_CONTEXT = re.compile(
    r"(\w+_)?(context|passage|document|schema)s?(_text|_?\d)?|(supporting_)?facts"
    r"|paragraphs|background|evidence|table|premise|task_(description|instructions?)"
    rf"|(article|input|source)_text|{_CHOICES}"
)
"""These often carry the task too, but there is no usual way to write them into a prompt."""

SYSTEM = (
    "system", "system_prompt", "system_message", "system_instruction", "system_instructions",
    "system_msg", "sys_prompt",
)  # fmt: skip
HISTORY = ("history", "chat_history", "conversation_history")
TOOLS = ("tools", "functions")
TURN_REASONING = ("reasoning_content", "thinking")
REASONING = (
    "reasoning", *TURN_REASONING, "reasoning_trace", "thought", "thoughts", "chain_of_thought",
    "cot", "complex_cot",
)  # fmt: skip
FEEDBACK = (
    "label", "rating", "kto_tag", "kto_label", "feedback", "user_feedback", "vote", "thumb",
    "thumbs", "thumb_up", "thumbs_up", "thumbs_down", "liked", "desirable", "is_desirable",
    "is_good", "is_helpful", "was_helpful",
)  # fmt: skip
MEDIA = re.compile(
    r"(?:input_)?(?:image|img|picture|photo|screenshot|audio|wav|video)s?(?:_?\d+)?"
    r"(?P<link>_(?:url|uri|path|file|name|file_?name|file_?path|base64|b64|byte|data)s?)?"
)

FILE_NAME = "file_name"
"""An image or audio folder of ``datasets`` names each row's file in this column."""

_INVISIBLE = "\ufeff\u200b"
_WORD_BREAK = re.compile(r"[ -]|(?<=[A-Za-z][a-z])(?=[A-Z][A-Za-z])")


def normalised(column: str) -> str:
    """Return a column's name without letter case and surrounding spaces."""
    return column.strip().strip(_INVISIBLE).lower()


@functools.lru_cache(1024)
def usual_form(column: str) -> str:
    """Write ``System prompt``, ``system-prompt`` and ``systemPrompt`` as ``system_prompt``."""
    return _WORD_BREAK.sub("_", column.strip().strip(_INVISIBLE)).lower()


def is_short_by_nature(name: str) -> bool:
    """Whether even a word or a number in such a column may carry the task, as a choice does."""
    return name in PROMPTS or bool(re.fullmatch(rf"[a-c]|{_CHOICES}", name))


def usual_answer(columns: Iterable[str]) -> str:
    """Name a column of answers, since the usual prompts are recognised only beside one."""
    return "output" if "instruction" in map(normalised, columns) else "response"
