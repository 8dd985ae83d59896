"""Everything in a GGUF export but the weights. It can be made before a model is trained."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from kfp_finetune.data.chat_template import ChatTemplate
from kfp_finetune.data.tokenizer import Tokenizer, load_tokenizer, model_stop_ids
from kfp_finetune.gguf import templates
from kfp_finetune.gguf.architecture import GgufArchitecture, read_gguf_architecture
from kfp_finetune.gguf.chat_format import ChatFormat, read_chat_format, sample_prompts
from kfp_finetune.gguf.vocabulary import read_vocabulary
from kfp_finetune.settings import DataSettings

_SET_BY_LLAMA_SERVER = {"date_string": "today", "datetime": "now", "enable_thinking": True}
"""Transformers leaves these undefined, and Llama 3.1's template then writes a date of its own."""
_STOP_KEYS = ("eos_token_id", "eot_token_id", "eom_token_id")
"""llama.cpp reads only these three. It knows the usual other stop tokens by their texts."""


@dataclass(frozen=True, kw_only=True)
class Description:
    """The metadata of a file, and what its Modelfile needs."""

    architecture: GgufArchitecture
    metadata: dict[str, Any]
    go_template: str
    stops: list[str]


def describe_model(model: Path, settings: DataSettings, *, is_plain: bool) -> Description:
    """Describe a model that is prompted under some settings, or that continues plain text.

    Raises:
        NoGguf: if the file would not answer as the model does.
    """
    architecture = read_gguf_architecture(model)
    tokenizer = load_tokenizer(model, settings.chat_template)
    stops = list(dict.fromkeys([tokenizer.eos_token_id, *model_stop_ids(model)]))
    bos = tokenizer.bos_token or ""
    adds_bos = bool(bos) and tokenizer("a")["input_ids"][0] == tokenizer.bos_token_id
    if is_plain:
        vocabulary = read_vocabulary(tokenizer, architecture.vocab_size, ["Some text."])
        source = templates.jinja_template(templates.PLAIN_JINJA, {}, "", vocabulary.lead)
        sources, go = {"": source}, vocabulary.lead + templates.PLAIN_GO
    else:
        template = ChatTemplate(tokenizer, settings.template_args, stops)
        prompts, form = sample_prompts(template), read_chat_format(template)
        vocabulary = read_vocabulary(tokenizer, architecture.vocab_size, prompts)
        stops = _with_turn_endings(stops, tokenizer, template)
        # llama-server takes the BOS out of a prompt before it adds its own, and Ollama does not.
        adds_bos = adds_bos and all(prompt.startswith(bos) for prompt in prompts)
        form = form.starting_with(vocabulary.lead, without=bos * adds_bos)
        reasons = template.tags.opening.strip() in tokenizer.get_added_vocab()
        system_prompt = _as_tokenised(settings.system_prompt, tokenizer, form)
        go = templates.go_template(form, system_prompt, template.tags if reasons else None)
        variables = _variables(tokenizer, template, settings.template_args)
        sources = {
            suffix: templates.jinja_template(text, variables, system_prompt, vocabulary.lead)
            for suffix, text in _sources(tokenizer.chat_template).items()
        }

    tokens = vocabulary.metadata | dict(zip(_STOP_KEYS, stops, strict=False))
    tokens |= {"eos_token_ids": stops, "add_bos_token": adds_bos, "add_eos_token": False}
    tokens |= {"bos_token_id": tokenizer.bos_token_id} if bos else {}
    return Description(
        architecture=architecture,
        metadata={
            # llama.cpp derives a tokenizer's rules from the model's name.
            "general.name": "phi3" if vocabulary.strips_like_phi3 else "kfp-finetune",
            "general.sampling.temp": 0.0,
            **{f"{architecture.name}.{key}": value for key, value in architecture.metadata.items()},
            **{f"tokenizer.ggml.{key}": value for key, value in tokens.items()},
            **{f"tokenizer.chat_template{suffix}": text for suffix, text in sources.items()},
        },
        go_template=go,
        stops=tokenizer.convert_ids_to_tokens(stops),
    )


def _with_turn_endings(stops: list[int], tokenizer: Tokenizer, template: ChatTemplate) -> list[int]:
    """Add the tokens that end a turn, and put those that the template writes after the EOS."""
    added = tokenizer.get_added_vocab()
    every = {*stops, *(id_ for text, id_ in added.items() if template.stops.fullmatch(text))}
    source = str(tokenizer.chat_template)
    written = {id_ for text, id_ in added.items() if text in source}
    return sorted(every, key=lambda id_: (id_ != stops[0], id_ not in written, id_))


def _as_tokenised(system_prompt: str, tokenizer: Tokenizer, form: ChatFormat) -> str:
    """Drop the whitespace that a neighbouring special token swallows, as only Transformers does."""

    def ids(text: str) -> list[int]:
        return list(tokenizer.encode(form.before_system + text + form.after_system))

    spellings = (system_prompt.strip(), system_prompt.rstrip(), system_prompt.lstrip())
    return next((each for each in spellings if ids(each) == ids(system_prompt)), system_prompt)


def _variables(
    tokenizer: Tokenizer, template: ChatTemplate, arguments: dict[str, Any]
) -> dict[str, Any]:
    """Return what a template must set itself, to read the same variables as in Transformers."""
    # llama.cpp gives a template only the BOS and the EOS, and makes up a BOS if there is none.
    tokens = {"bos_token": ""} | tokenizer.special_tokens_map
    given = {"eos_token", *["bos_token"] * bool(tokenizer.bos_token)}
    read = sorted(tokens.keys() & template.variables - given)
    variables: dict[str, Any] = {name: tokens[name] for name in read}
    for name in sorted(_SET_BY_LLAMA_SERVER.keys() & template.variables - arguments.keys()):
        served = ChatTemplate(tokenizer, arguments | {name: _SET_BY_LLAMA_SERVER[name]}, [])
        if sample_prompts(served) != sample_prompts(template):
            variables[name] = templates.UNDEFINED
    return variables | arguments


def _sources(template: str | Mapping[str, str]) -> dict[str, str]:
    """Return the main template and any for tools, by the ending of their keys."""
    if isinstance(template, str):
        return {"": template}
    endings = {"default": "", "tool_use": ".tool_use"}
    return {ending: template[name] for name, ending in endings.items() if name in template}
