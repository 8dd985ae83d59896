"""The chat template of a GGUF file, and the Modelfile that gives Ollama the same prompts.

Both have the training's system prompt and template variables built in, so a request needs neither.
"""

import re
from collections.abc import Iterable, Mapping
from typing import Any

from kfp_finetune.data.chat_template import ReasoningTags
from kfp_finetune.gguf.chat_format import ChatFormat

PLAIN_JINJA = "{% for message in messages %}{{ message.content }}{% endfor %}"
PLAIN_GO = "{{ .Prompt }}"
UNDEFINED = object()
"""As a variable's value, this makes it undefined."""

# Ollama's templates can neither trim nor subtract. len (slice . 1) is the index of the last byte.
_TRIM = """{{- define "trim" }}
{{- if and . (le (index . 0) 32) }}{{ template "trim" slice . 1 }}
{{- else if and . (le (index . (len (slice . 1))) 32) }}
{{- template "trim" slice . 0 (len (slice . 1)) }}
{{- else }}{{ . }}{{ end }}
{{- end }}"""
_JINJA_ESCAPES = {"\\": "\\\\", '"': '\\"', "\n": "\\n", "\r": "\\r"}
"""llama.cpp's Jinja knows no escapes by number."""


def jinja_template(source: str, variables: Mapping[str, Any], system_prompt: str, lead: str) -> str:
    """Put a template's variables, and a system prompt for requests that have none, in front."""
    start = [f"{{%- set {name} = {_jinja(value)} %}}" for name, value in variables.items()]
    if system_prompt:
        first = _jinja([{"role": "system", "content": system_prompt}])
        start.append(
            '{%- if messages[0]["role"] != "system" %}'
            f"{{%- set messages = {first} + messages %}}{{%- endif %}}"
        )
    if lead:
        start.append(f"{{{{- {_jinja(lead)} }}}}")
    # Jinja drops a line break after a block, but the source's own first character must stay.
    return "".join(start) + '{{- "" }}' * bool(start and source[:1].isspace()) + source


def go_template(form: ChatFormat, system_prompt: str, reasoning: ReasoningTags | None) -> str:
    """Write a format in Go's template language. With ``reasoning``, Ollama sets that apart."""

    def content(role: str, value: str) -> str:
        return _action(f'template "trim" {value}' if role in form.trimmed else value)

    def either(condition: str, then: str, otherwise: str = "") -> str:
        branches = then + (_action("else") + otherwise if otherwise else "")
        return _action(f"if {condition}") + branches + _action("end")

    def system(after: str) -> str:
        return _text(form.before_system) + content("system", "$system") + _text(after)

    def opening(plain: str, after_system: str) -> str:
        if form.is_system_last:
            return _text(plain)
        return either("$system", system(after_system), _text(plain))

    default = f"or .System {_go(system_prompt)}" if system_prompt else ".System"
    greeting = form.before_greeting
    lines = [
        _TRIM if form.trimmed else "",
        _action(f"$system := {default}"),
        _action("$started := false"),
        _action("range $index, $message := .Messages"),
        _action("$last := eq (len (slice $.Messages $index)) 1"),
        _action('if eq .Role "user"'),
        either("$started", _text(form.before_question), opening(form.opening, form.after_system)),
        _action("$started = true"),
        either("and $last $system", system(form.after_system)) if form.is_system_last else "",
        content("user", ".Content"),
        either("$last", _text(form.ending), _text(form.before_answer)),
        _action('else if eq .Role "assistant"'),
        either("not $started", opening(*greeting) + _action("$started = true")) if greeting else "",
        either("$started", content("assistant", ".Content")),
    ]
    if reasoning:  # Ollama takes the tags from round .Thinking, whether or not that is written.
        tagged = reasoning.opening.strip() + _action(".Thinking") + reasoning.closing.strip()
        lines.append(either("false", tagged))
    return "\n".join(filter(None, [*lines, _action("end"), _action("end")]))


def modelfile(file_name: str, template: str, stops: Iterable[str], context: int) -> str:
    """Write a Modelfile that decodes greedily, as evaluation does. Ollama's defaults do not."""
    lines = [
        f"FROM ./{file_name}",
        f'TEMPLATE """{template}"""',
        *(f'PARAMETER stop "{stop}"' for stop in stops),
        "PARAMETER temperature 0",
        "PARAMETER repeat_penalty 1",
        f"PARAMETER num_ctx {context}",
    ]
    return "\n".join(lines) + "\n"


def _jinja(value: Any) -> str:
    if value is UNDEFINED:
        return "an_undefined_variable"
    if isinstance(value, dict):
        items = (f"{_jinja(str(key))}: {_jinja(item)}" for key, item in value.items())
        return f"{{ {', '.join(items)} }}"
    if isinstance(value, list):
        return f"[{', '.join(map(_jinja, value))}]"
    if value is None or isinstance(value, int | float):
        return str(value).lower()
    return '"' + str(value).translate(str.maketrans(_JINJA_ESCAPES)) + '"'


def _go(text: str) -> str:
    """Write a string in ASCII and without quotes inside, since a Modelfile's parser drops some."""

    def escaped(found: re.Match[str]) -> str:
        code = ord(found[0])
        return "\\n" if found[0] == "\n" else f"\\x{code:02x}" if code < 128 else f"\\U{code:08x}"

    return '"' + re.sub(r'[^ -~]|["\\]', escaped, text) + '"'


def _action(code: str) -> str:
    return "{{- " + code + " }}"


def _text(text: str) -> str:
    return _action(_go(text)) if text else ""
