"""Parsing turns from the many forms that files give them."""

import dataclasses
import json
import re
from functools import lru_cache
from typing import Any

from kfp_finetune.core.logs import log
from kfp_finetune.data import column_names
from kfp_finetune.data.cells import is_empty, parse_cell, read_text
from kfp_finetune.data.column_names import usual_form
from kfp_finetune.data.conversations import Turn
from kfp_finetune.data.feedback import is_thumbs_down
from kfp_finetune.data.files.json_values import plain_json
from kfp_finetune.data.files.source import BadRow
from kfp_finetune.data.media import names_a_file, needs_media
from kfp_finetune.data.parts import Part, as_list, read_parts
from kfp_finetune.data.tools import Tools, defines_tools, has_padded_turns, read_call, without_nulls

_CALLERS = ("function_call", "tool_call", "tool_calls", "tool_use")
"""A turn with one of these roles has a call where the text would be."""
_RESULTS = (
    "tool_response", "tool_result", "tool_output", "function_response", "function_result",
    "function_call_output",
)  # fmt: skip
_ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys((*column_names.ASSISTANTS, *_CALLERS), "assistant"),
    **dict.fromkeys(("tool", "function", "observation", "ipython", *_RESULTS), "tool"),
}
_CONTENT_KEYS = ("content", "value", "parts", "output")
_CALL_KEYS = ("tool_calls", "function_call", "tool_call", "function_calls")
_WEIGHT_KEYS = (
    "weight", "train", "training", "trainable", "loss", "loss_weight", "loss_scale", "loss_mask",
    "step_loss_mask",
)  # fmt: skip
_MASK_KEYS = ("masked", "mask")
_FEEDBACK_KEYS = frozenset(column_names.FEEDBACK) - {"label"}
"""A turn's ``label`` is as often its class."""
_REASONING_KEYS = ("reasoning_content", "thinking", "reasoning", "thought")
_TURN_KEYS = {
    "role", "from", "type", "id", "name", "arguments", "tool_call_id", "call_id",
    *_CONTENT_KEYS, *_CALL_KEYS, *_WEIGHT_KEYS, *_MASK_KEYS, *_FEEDBACK_KEYS, *_REASONING_KEYS,
}  # fmt: skip
_MAYBE_MASK = re.compile(r"loss|mask|train|weight|learn|supervis|skip|ignor|exclud")
_NO, _YES = ("0", "0.0", "false"), ("1", "1.0", "true")


def is_turns(value: Any) -> bool:
    """Whether a cell holds a list of turns, and not just objects with a ``role`` or a ``from``."""
    return (
        isinstance(value, list)
        and all(isinstance(turn, dict) and ("role" in turn or "from" in turn) for turn in value)
        and any(map(_is_like_a_turn, value))
    )


def _is_like_a_turn(item: dict[str, Any]) -> bool:
    """``{"from": "USD", "to": "EUR", "value": 5}`` is not: it has other keys and no known role."""
    has_content = any(key in item for key in (*_CONTENT_KEYS, *_CALL_KEYS, "text"))
    is_known = usual_form(str(item.get("role") or item.get("from"))) in _ROLES
    return has_content and (is_known or item.keys() <= {*_TURN_KEYS, "text"})


def read_turns(value: Any, name: str, tools: Tools | None = None) -> list[Turn]:
    """Parse a list of turns, or a cell that holds one as text. Drop empty system turns.

    The schemas of ``tools`` tell the null arguments that were meant from those that are padding.
    """
    listed = parse_cell(value)
    if not isinstance(listed, list):
        raise BadRow(f"{name} is not a list of turns, each with a role and a content")
    turns: list[Turn] = []
    is_padded = None
    for number, given in enumerate(listed, 1):
        if isinstance(given, str) and given.startswith("{"):
            given = parse_cell(given)
        if not isinstance(given, dict):
            raise BadRow(f"{name} is not a list of turns, each with a role and a content")
        speaker = str(given.get("role") or given.get("from"))
        text = given.get("content") or given.get("value")
        is_plain = len(given) == 2 and speaker in _ROLES and speaker not in _CALLERS
        if is_plain and type(text) is str and text.strip():  # Most turns have nothing else.
            turns.append(Turn(_ROLES[speaker], read_text(text, f"turn {number}")))
            continue
        if is_padded is None:
            is_padded = has_padded_turns([listed])
        fields = {usual_form(str(key)): v for key, v in given.items() if v is not None}
        for turn in _exchange(fields) or [fields]:
            _add_turn(turns, turn, number, tools, is_padded)
    return turns


def _exchange(fields: dict[str, Any]) -> list[dict[str, Any]] | None:
    """Return the turns of an item such as ``{"human": ..., "assistant": ...}``, if it is one."""
    if "role" in fields or "from" in fields:
        return None
    prompts = [fields[key] for key in column_names.PROMPTS if key in fields]
    answers = [fields[key] for key in column_names.ANSWERS if key in fields]
    if len(prompts) != 1 or len(answers) != 1:
        return None
    rest = fields.keys() - {"system", *column_names.PROMPTS, *column_names.ANSWERS}
    return [
        {"role": "system", "content": fields.get("system")},
        {"role": "user", "content": prompts[0]},
        {key: fields[key] for key in rest} | {"role": "assistant", "content": answers[0]},
    ]


def _add_turn(
    turns: list[Turn], turn: dict[str, Any], number: int, tools: Tools | None, is_padded: bool
) -> None:
    """Add what one turn of the file holds: tool results, if it has any, and the turn itself."""
    name = f"turn {number}"
    speaker = _speaker(turn, name)
    role = _ROLES[speaker]
    for key in sorted(turn.keys() - _TURN_KEYS):
        _require_harmless_field(key, turn[key], role, name)
    content = next((turn[key] for key in _CONTENT_KEYS if key in turn), None)
    calls = next((turn[key] for key in _CALL_KEYS if turn.get(key)), None)
    if speaker in _CALLERS and not calls:
        calls, content = content or turn, ""
    parsed = parse_cell(calls) if calls else []
    listed = list(parsed) if isinstance(parsed, list) else [parsed]

    parts: list[Part] = []
    if isinstance(content, str):
        text = read_text(content, name)
    else:
        parts = _content_parts(content, role, name)
        text = "".join(read_text(part.value, name) for part in parts if part.kind == "text")
        listed += [parse_cell(part.value) for part in parts if part.kind == "call"]
    if results := [part.value for part in parts if part.kind == "result"]:
        turns += [_tool_result(without_nulls(r) if is_padded else r, name) for r in results]
        if not text.strip() and not listed:
            return
    if listed and role != "assistant":
        raise BadRow(f"{name} calls a tool, but is not the assistant's")
    if not text.strip() and not listed and role != "tool":
        if role == "system":
            return
        raise BadRow(f"{name}, the {role}'s, has no content")
    thoughts = [part.value for part in parts if part.kind == "reasoning"]
    if role != "assistant":
        if thoughts:
            raise BadRow(f"{name} has reasoning, but is not the assistant's")
        turns.append(Turn(role, text, links=_links(turn) if role == "tool" else {}))
        return

    thoughts = thoughts or [next((turn[key] for key in _REASONING_KEYS if turn.get(key)), "")]
    reasoning = "".join(read_text(each, f"the reasoning of {name}") for each in thoughts)
    read = tuple(read_call(call, number, tools, is_padded=is_padded) for call in listed)
    links = {"ids": [call.get("call_id") or call.get("id") for call in listed]} if read else {}
    new = Turn(
        role, text, read, _is_learned(turn, name), links, reasoning if reasoning.strip() else ""
    )
    last = turns[-1] if turns else None
    if speaker in _CALLERS and last and (last.role, last.learned) == (role, new.learned):
        # The model writes its text and all its parallel calls in one turn, and stops only then.
        turns[-1] = dataclasses.replace(
            last,
            content=last.content + new.content,
            calls=last.calls + new.calls,
            links={"ids": last.links.get("ids", []) + links.get("ids", [])},
            reasoning=last.reasoning + new.reasoning,
        )
    else:
        turns.append(new)


def _require_harmless_field(key: str, value: Any, role: str, name: str) -> None:
    """Refuse a field that is not read, if the turn would mean something else without it."""
    if is_empty(value):
        return
    if column_names.MEDIA.fullmatch(key) or (key == "attachments" and names_a_file(value)):
        raise needs_media(name)
    if key in column_names.TOOLS and defines_tools(value):
        raise BadRow(f"{name} defines tools. Move them into a column named tools")
    if key in ("train_detail", "training_detail"):
        raise BadRow(f"{name} masks a part of its text, but only whole turns can be masked")
    if role == "assistant" and _MAYBE_MASK.search(key) and str(value).lower() in _NO + _YES:
        raise BadRow(
            f"{name} has a field that may mask it ({key[:40]}). Call it weight, with 0 for a turn "
            "that is only context, or remove it"
        )
    _warn_of_unused_field(key)


def _speaker(turn: dict[str, Any], name: str) -> str:
    unnamed = "user" if "parts" in turn else ""  # Gemini's default.
    speaker = str(turn.get("role") or turn.get("from") or turn.get("type") or unnamed)
    speaker = usual_form(speaker)
    if speaker not in _ROLES:
        raise BadRow(
            f"{name} has an unknown role ({speaker[:20]!r}; known are {', '.join(_ROLES)})"
        )
    return speaker


def _content_parts(content: Any, role: str, name: str) -> list[Part]:
    """Return any content as parts. A tool's result may be any JSON, which becomes text."""
    if role != "tool" and isinstance(content, list | dict):
        content = [{"text": item} if type(item) is str else item for item in as_list(content)]
    parts = read_parts(content)
    kinds = {part.kind for part in parts or ()}
    if "media" in kinds:
        raise needs_media(name)
    if role == "tool" and isinstance(content, dict | list) and not kinds & {"text", "result"}:
        return [Part("text", json.dumps(plain_json(content), ensure_ascii=False))]
    if parts is None:
        return [Part("text", content)]
    if role == "assistant" and not all(_is_learned(item, name) for item in content):
        raise BadRow(f"{name} masks a part of its text, but only whole turns can be masked")
    return parts


def _tool_result(result: dict[str, Any], name: str) -> Turn:
    """Make a tool's turn of a result that Anthropic's or Gemini's form puts into the user's."""
    content = next((result[key] for key in ("response", *_CONTENT_KEYS) if key in result), None)
    text = "".join(read_text(part.value, name) for part in _content_parts(content, "tool", name))
    return Turn("tool", text, links=_links(result))


def _links(result: dict[str, Any]) -> dict[str, Any]:
    keys = ("id",) if "response" in result else ("tool_call_id", "tool_use_id", "call_id")
    call_id = next((result[key] for key in keys if key in result), None)
    links = {"tool_call_id": call_id, "name": result.get("name")}
    return {key: str(value) for key, value in links.items() if value is not None}


def _is_learned(turn: dict[str, Any], name: str) -> bool:
    """Whether none of a turn's fields says that it is only context."""
    votes = (key for key in turn.keys() & _FEEDBACK_KEYS if str(turn[key]) != "0")  # 0: unrated.
    is_learned = not any(is_thumbs_down(key, turn[key]) for key in votes)
    for key, value in turn.items():
        if value is None or not (key in _WEIGHT_KEYS or key in _MASK_KEYS):
            continue
        word = str(value).lower()
        if word not in _NO + _YES:
            raise BadRow(f"{name} has a weight other than 0 or 1")
        if key == "mask" and word not in ("true", "false"):
            raise BadRow(f"{name} has a numeric mask, which could mean either. Call it weight")
        is_learned &= word in (_NO if key in _MASK_KEYS else _YES)
    return is_learned


@lru_cache(maxsize=256)  # Warn once for each name.
def _warn_of_unused_field(name: str) -> None:
    log.warning("Some turns have the field %s, which is not used.", name[:40])
