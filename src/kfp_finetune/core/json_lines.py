"""Where Python's ``json`` needs a correction."""

import json
from collections.abc import Callable
from typing import Any, NoReturn

_LINE_BREAKS = {ord(each): f"\\u{ord(each):04x}" for each in "\x85\u2028\u2029"}
"""These are valid in a JSON string, but many readers would take them for line breaks."""


def json_line(value: object, default: Callable[[Any], object] | None = None) -> str:
    """Return JSON with readable text and no line break. ``default`` is that of ``json.dumps``."""
    return json.dumps(value, ensure_ascii=False, default=default).translate(_LINE_BREAKS)


def refuse_constant(name: str) -> NoReturn:
    """As a decoder's ``parse_constant``, refuse NaN and Infinity."""
    raise ValueError(f"{name} is not JSON")
