"""The files of a version as they may leave the store: without rows, prompts or private paths."""

import json
from pathlib import Path
from typing import Any

from kfp_finetune.core.logs import log
from kfp_finetune.data.export import SERVING_FILE, SYSTEM_PROMPT_FILE, WITHHELD_VARIABLES
from kfp_finetune.publishing.card import CARD_FILE, model_card, public_variables
from kfp_finetune.records import Result
from kfp_finetune.storage.versions import GGUF, Version, VersionHistory

_EDITED = ("config.json", "tokenizer_config.json", "adapter_config.json", SERVING_FILE)
_PATH_KEYS = ("name_or_path", "_file")
"""Transformers and PEFT note under keys with these endings where something was loaded from."""


def shared_files(
    history: VersionHistory, version: Version, *, is_at_top: bool = False, with_gguf: bool = True
) -> dict[str, Path | bytes]:
    """Return the card and the exports, by their paths in a version.

    With ``is_at_top``, the files of the model, or else of the adapter, lose their folder. The
    adapter of a merged model keeps its own, since Transformers would otherwise load its base.
    """
    folder = history.open(version.number)
    result, names = Result.read(folder), history.store.names(folder)
    has_gguf = with_gguf and any(name.startswith(f"{GGUF}/") for name in names)
    variables = result.settings.get("template_args") or {}
    if has_gguf and (
        result.settings.get("system_prompt") or public_variables(variables) != variables
    ):
        log.info("The GGUF file is not copied, since the training's prompts are built into it.")
        has_gguf = False
    # The stored card is from the release that published the version, and may say too much.
    card = model_card(result, has_model=version.has_model, has_gguf=has_gguf, is_at_top=is_at_top)
    files: dict[str, Path | bytes] = {CARD_FILE: card.encode()}
    for name in names:
        top, _, inner = name.partition("/")
        if top in ("model", "adapter", *[GGUF] * has_gguf) and inner != SYSTEM_PROMPT_FILE:
            content = _edited(folder / name) if inner in _EDITED else folder / name
            files[name.removeprefix(f"{version.export}/" * is_at_top)] = content
    return files


def _edited(path: Path) -> Path | bytes:
    content: dict[str, Any] = json.loads(path.read_bytes())
    public = _without_paths(content)
    if path.name == SERVING_FILE and "chat_template_kwargs" in public:
        variables = public["chat_template_kwargs"]
        public["chat_template_kwargs"] = shown = public_variables(variables)
        if withheld := sorted(variables.keys() - shown.keys()):
            public[WITHHELD_VARIABLES] = withheld
    return path if public == content else json.dumps(public, indent=2).encode() + b"\n"


def _without_paths(section: dict[str, Any]) -> dict[str, Any]:
    public = dict(section)
    for key, value in section.items():
        if isinstance(value, dict):
            public[key] = _without_paths(value)
        elif key.endswith(_PATH_KEYS) and isinstance(value, str) and value.startswith("/"):
            public[key] = None if key.endswith("_file") else ""
    return public
