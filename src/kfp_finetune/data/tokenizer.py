"""Loading a model's tokenizer, and checking that prepared data was made with it."""

import os
from pathlib import Path
from typing import Any

from kfp_finetune.core.hashing import digest
from kfp_finetune.errors import ModelError
from kfp_finetune.model_info.config import (
    context_length,
    read_generation_config,
    read_model_config,
    text_config,
)
from kfp_finetune.records import DataReport, Value

Tokenizer = Any
"""A fast Transformers tokenizer. Its class is not imported, because that takes seconds."""

DEFAULT_TEMPLATE = (
    "{{ bos_token or '' }}"
    "{% if tools %}{{ '### Tools:\\n' + tools | tojson + '\\n\\n' }}{% endif %}"
    "{% for message in messages %}"
    "{{ '### ' + message.role | capitalize + ':\\n' + (message.content or '') }}"
    "{% for call in message.tool_calls or [] %}"
    "{{ ('\\n' if message.content or not loop.first else '') + call.function | tojson }}"
    "{% endfor %}"
    "{{ (eos_token if message.role == 'assistant' else '') + '\\n\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '### Assistant:\\n' }}{% endif %}"
)


def load_tokenizer(folder: Path, chat_template: str = "model") -> Tokenizer:
    """Load a model's tokenizer. One without a chat template gets :data:`DEFAULT_TEMPLATE`."""
    from transformers import AutoTokenizer

    advice = "Save the model's tokenizer into the same folder with tokenizer.save_pretrained."
    if not any(
        (folder / name).is_file() for name in ("tokenizer.json", "tokenizer.model", "vocab.json")
    ):
        raise ModelError(f"{folder} has no tokenizer. {advice}")
    try:
        tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    except Exception as error:  # The tokenizers library raises plain Exception.
        raise ModelError(f"Cannot load the tokenizer in {folder}: {error}. {advice}") from None
    if not tokenizer.is_fast or tokenizer.eos_token is None:
        raise ModelError(f"The tokenizer in {folder} needs tokenizer.json and an eos_token.")
    template = tokenizer.chat_template
    template = template.get("default") if isinstance(template, dict) else template
    tokenizer.chat_template = (
        template if template and chat_template == "model" else DEFAULT_TEMPLATE
    )
    return tokenizer


def tokenizer_fingerprint(tokenizer: Tokenizer) -> str:
    """Hash what decides a tokenizer's ids, so that the way its files were saved does not count."""
    vocabulary = tokenizer.get_vocab()
    # Tokenising a sample of the vocabulary reveals the merges and the normalisation.
    words = tokenizer.decode(sorted(vocabulary.values())[:: 1 + len(vocabulary) // 2000])
    return digest(
        [vocabulary, tokenizer(f"{words} Caf\xe9 2024")["input_ids"], tokenizer.chat_template]
    )


class TokenFacts(Value):
    """What a rank needs to know of a tokenizer, so that it need not load one."""

    stops: list[int]
    """The ids that stop generation: the model's EOS tokens and the data's end-of-turn tokens."""
    has_default_template: bool


def check_tokenizer(model: Path, report: DataReport) -> TokenFacts:
    """Check that prepared data fits a model's tokenizer, context length and embedding size."""
    tokenizer = load_tokenizer(model, report.chat_template)
    config = read_model_config(model)
    fix = "Give prepare_dataset this same model."
    if tokenizer_fingerprint(tokenizer) != report.tokenizer_fingerprint:
        raise ModelError(
            f"The data was made with another vocabulary or chat template than {model} has. {fix}"
        )
    if report.longest_row > (context_length(config) or report.longest_row):
        raise ModelError(f"The data has rows longer than the context of {model}. {fix}")
    if report.highest_token_id >= text_config(config).get(
        "vocab_size", report.highest_token_id + 1
    ):
        raise ModelError(
            f"The data has the token id {report.highest_token_id}, and {model} has no embedding "
            "for it. After adding tokens, call resize_token_embeddings and save the model again."
        )
    own = read_generation_config(model).get("eos_token_id")
    stops = [
        *(own if isinstance(own, list) else [own]),
        tokenizer.eos_token_id,
        *report.end_of_turn_ids,
    ]
    return TokenFacts(
        stops=[token for token in dict.fromkeys(stops) if token is not None],
        has_default_template=tokenizer.chat_template == DEFAULT_TEMPLATE,
    )


def last_message(tokenizer: Tokenizer, prompt: str) -> str:
    """Extract the last user message from a rendered prompt, or else return the whole prompt."""
    first, answer, second = (f"\U000f0a11{letter}" for letter in "abc")
    turns = zip(("user", "assistant", "user"), (first, answer, second), strict=True)
    messages = [{"role": role, "content": content} for role, content in turns]
    try:
        probe = tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
    except Exception:  # A template may demand anything of a conversation, and fail in any way.
        return prompt
    before_first, _, rest = probe.partition(first)
    before_second, _, closing = rest.partition(answer)[2].partition(second)
    # The header of a user's turn is the common suffix of the texts before the two user messages.
    opening = os.path.commonprefix([before_first[::-1], before_second[::-1]])[::-1]  # noqa: RUF071
    if opening and opening in prompt:
        prompt = prompt.rpartition(opening)[2]
    return prompt.rstrip().removesuffix(closing.rstrip())
