"""A version's model card."""

import json
import re
from typing import Any

import yaml

from kfp_finetune.publishing.usage import code_block, how_to_run
from kfp_finetune.records import Result, Scores
from kfp_finetune.settings import DataSettings, TrainingSettings
from kfp_finetune.settings.base import choices
from kfp_finetune.settings.training import OUTSIDE_TRAINERS

CARD_FILE = "README.md"
_WORD = re.compile(r"[^\s/\\:@=\x80-\U0010ffff]{0,20}")
"""Such as ``high`` or ``False``: no location, and no sentence of a script without spaces."""


def model_card(
    result: Result, *, has_model: bool, has_gguf: bool = False, is_at_top: bool = False
) -> str:
    """Return Markdown with the Hub's front matter, and no row, prompt or cluster setting.

    The only location in it is that of a base model on the Hub. ``is_at_top`` says that the model's
    files lie beside the card, and not in ``model/`` or ``adapter/``.
    """
    base = result.inputs["model"]
    front = {
        "library_name": "transformers" if has_model else "peft",
        "pipeline_tag": "text-generation",
    }
    if base.uri.startswith("hf://"):
        front["base_model"] = base.uri.removeprefix("hf://")
    before, after = _flat_scores(result.base), _flat_scores(result.tuned)
    rows = "".join(f"| {name} | {before.get(name, '')} | {after[name]} |\n" for name in after)
    inputs = {name: {"fingerprint": each.fingerprint} for name, each in result.inputs.items()}
    if "base_model" in front:
        inputs["model"] = base.model_dump(exclude_none=True)
    facts = {"inputs": inputs, "settings": _public_settings(result)}
    serving = ""
    if result.settings.get("system_prompt"):
        serving = "The model was trained with a system prompt, which each request must have.\n\n"
    variables = result.settings.get("template_args") or {}
    arguments = public_variables(variables)
    if private := ", ".join(sorted(variables.keys() - arguments.keys())):
        serving += f"It needs template variables whose text is not shown here: {private}.\n\n"
    if arguments:
        request = _json_block({"chat_template_kwargs": arguments})
        serving += (
            "The model learned its prompts with these template variables. Pass them to "
            f"`apply_chat_template`, or add this to a server's requests:\n\n{request}\n"
        )
    folder = "." if is_at_top else "./model" if has_model else "./adapter"
    commands = how_to_run(result, folder, arguments, has_model=has_model, has_gguf=has_gguf)
    serving = f"## Running it\n\n{serving}{commands}"
    rows_held_out = f"{result.eval_rows:,} held-out rows"
    origin = (
        f"This is step {result.best_step} of {result.steps}, the best on {rows_held_out}, which "
        "these figures are from."
    )
    if (backend := result.settings.get("backend")) in OUTSIDE_TRAINERS:
        origin = f"It was trained by backend={backend}. These figures are from {rows_held_out}."
    return (
        f"---\n{yaml.safe_dump(front)}---\n\n# {result.name} v{result.published_version}\n\n"
        f"Fine-tuned by kfp-finetune {result.version} on {result.train_rows:,} rows. "
        f"{origin}\n\n| | Base | Tuned |\n| --- | --- | --- |\n{rows}\n"
        f"{serving}## Inputs and settings\n\n{_json_block(facts)}"
    )


def subject_of(card: bytes) -> tuple[str, str] | None:
    """Return the name and the version, such as ``v3``, if a README is a card of ours."""
    found = re.search(rb"\n# ([\w.-]+) (v\d+)\n\nFine-tuned by kfp-finetune ", card)
    return (found[1].decode(), found[2].decode()) if found else None


def public_variables(variables: dict[str, Any]) -> dict[str, Any]:
    """Leave out the template variables that are more than a word, since they may be private."""
    return {
        name: value
        for name, value in variables.items()
        if not isinstance(value, list | dict) and _WORD.fullmatch(str(value))
    }


def _public_settings(result: Result) -> dict[str, object]:
    """Return the numbers, switches and choices. Free text may hold a prompt or a location."""
    fields = DataSettings.model_fields | TrainingSettings.model_fields
    return {
        name: value
        for name, value in sorted(result.settings.items())
        if name in fields
        and (isinstance(value, int | float) or choices(fields[name]) or name == "lora_targets")
    }


def _json_block(value: object) -> str:
    return code_block("json", json.dumps(value, indent=2))


def _flat_scores(scores: Scores) -> dict[str, str]:
    return {name: f"{value:.4f}" for name, value in scores.figures().items()}
