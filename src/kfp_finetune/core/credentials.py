"""The environment variables that hold credentials, and the redaction of their values."""

import json
import os
import re
from collections.abc import Iterator, Mapping
from typing import Any

HF_SECRETS = ("HF_TOKEN",)
S3_SECRETS = ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN")
MLFLOW_SECRETS = ("MLFLOW_TRACKING_TOKEN", "MLFLOW_TRACKING_PASSWORD")
PUBLISH_SECRETS = ("OCI_PASSWORD", "MODEL_REGISTRY_TOKEN")
KFP_TOKEN = "KFP_TOKEN"
S3_KEYS = (*S3_SECRETS, "AWS_ENDPOINT_URL", "AWS_REGION")
"""The keys that are read from the Secret that ``s3_secret`` names."""

_HIDDEN = "<hidden>"
_MIN_LENGTH = 8
"""A shorter value would blank out ordinary words, and so give itself away."""
_PROMPT_SETTINGS = re.compile(r".*(prompt|template|template_args)|mix")
"""These are the user's text, which is listed as it is."""
_run_patterns: list[tuple[re.Pattern[str], str]] = []
"""What :func:`hide_variables` was last given, each with its replacement."""


def redact(text: str) -> str:
    """Hide the credentials of this process, the variables of its run, and those inside URLs."""
    for name in (*HF_SECRETS, *S3_SECRETS, *MLFLOW_SECRETS, *PUBLISH_SECRETS, KFP_TOKEN):
        secret = os.environ.get(name, "").strip()
        if len(secret) >= _MIN_LENGTH:
            text = text.replace(secret, f"<{name}>")
    for pattern, replacement in _run_patterns:
        text = pattern.sub(replacement, text)
    return _without_url_credentials(text)


def _without_url_credentials(text: str) -> str:
    text = re.sub(r"(?<=://)[^/\s@]*:[^/\s]+@", "<credentials>@", text)
    text = re.sub(r"(https?://)[^/\s@:'\"<]+@", r"\1<credentials>@", text)  # A token as the user.
    names = "signature|credential|token|password|secret|api_?key"
    return re.sub(rf"(?i)((?:{names})=)[^&\s'\"\\]+", rf"\1{_HIDDEN}", text)


def hide_variables(settings: Mapping[str, Any]) -> None:
    """Have :func:`redact` hide the values of the environment variables that some settings hold.

    Any of them may be a secret. A short one is hidden only where it follows its name.
    """
    _run_patterns.clear()
    for name, value in sorted(_variables(settings), key=lambda pair: -len(pair[1])):
        spelled = "".join(map(_spellings, value))
        if len(value) >= _MIN_LENGTH:
            _run_patterns.append((re.compile(spelled), f"<{name}>".replace("\\", "")))
        elif value:
            lead = rf"""(\b{re.escape(name)}[\\"' ]*(?:[:=]|,[\\"' ]*value[\\"' ]*:)[\\"' ]*)"""
            _run_patterns.append((re.compile(lead + spelled), rf"\1{_HIDDEN}"))


def without_secrets(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Return settings as they may be listed: without the values of variables, or credentials."""
    return {
        name: value if _PROMPT_SETTINGS.fullmatch(name) else _listed(name, value)
        for name, value in settings.items()
    }


def _listed(name: str, value: Any) -> Any:
    is_env = name in ("env", "step_env")
    if isinstance(value, dict):
        return {key: _HIDDEN if is_env else _listed(key, each) for key, each in value.items()}
    if isinstance(value, list):  # In pod_patch, env is a list of names with values.
        return [
            each | {"value": _HIDDEN} if is_env and _has_value(each) else _listed(name, each)
            for each in value
        ]
    if isinstance(value, str) and value:
        return _HIDDEN if is_env else _without_url_credentials(value)
    return value


def _variables(value: Any, name: str = "") -> Iterator[tuple[str, str]]:
    """Yield the name and value of each variable in ``env``, also inside ``pod_patch``."""
    if name in ("env", "step_env") and isinstance(value, dict):
        yield from ((key, str(each)) for key, each in value.items())
    elif name == "env" and isinstance(value, list):
        yield from ((str(v.get("name")), str(v["value"])) for v in value if _has_value(v))
    elif isinstance(value, Mapping):
        for key, each in value.items():
            yield from _variables(each, key)
    elif isinstance(value, list):
        for each in value:
            yield from _variables(each)


def _has_value(item: object) -> bool:
    return isinstance(item, dict) and "value" in item


def _spellings(character: str) -> str:
    """Return a pattern for a character in KFP's parameters, which are JSON in JSON or quoted."""
    in_json = re.escape(json.dumps(character)[1:-1]).replace(r"\\", r"\\+")
    code = ord(character)
    forms = dict.fromkeys([rf"\\+u{code:04x}", f"%{code:02X}", in_json, re.escape(character)])
    return r"\\+" if character == "\\" else f"(?:{'|'.join(forms)})"
