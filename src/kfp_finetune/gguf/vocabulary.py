"""A Transformers tokenizer, as llama.cpp reads it from a GGUF file.

A file cannot describe how text is split into words: it names one of the ways that llama.cpp has
built in. The name is found by behaviour, as the first way that splits a sample as the model's own
tokenizer does.
"""

import itertools
import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import Any

from tokenizers import Regex, pre_tokenizers

from kfp_finetune.data.chat_template import any_of
from kfp_finetune.data.tokenizer import Tokenizer
from kfp_finetune.data.words import LLAMA3_SPLIT, QWEN2_SPLIT
from kfp_finetune.gguf.architecture import NoGguf

_GPT2_SPLIT = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_LEAD, _UPPER = r"[^\r\n\p{L}\p{N}]?", r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]"
_LOWER, _SUFFIX = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]", r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
_CASED = rf"{_LEAD}(?:{_UPPER}*{_LOWER}+|{_UPPER}+{_LOWER}*)"
_OTHERS = r"| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
_SPLITS = {
    "gpt-2": [_GPT2_SPLIT],
    "smollm": [r"\p{N}", _GPT2_SPLIT],
    "llama-bpe": [LLAMA3_SPLIT],
    "qwen2": [QWEN2_SPLIT],
    "tekken": [_CASED + r"|\p{N}" + _OTHERS],
    "gpt-4o": [_CASED + _SUFFIX + r"|\p{N}{1,3}" + _OTHERS],
}
"""The expressions that llama.cpp applies in turn, by the value of ``tokenizer.ggml.pre``."""
_SAMPLE = "It's CamelCase, I'LL pay $1234567.50 (a-b)!\n/x  \r\n\n\tcaf\xe9  7 \u4f60\u597d?  "
_SPACE = "\u2581"
_UNSTRIPPED = ("<unk>", "<s>", "<|endoftext|>")
"""In a model named phi3, llama.cpp drops the whitespace after every added token but these."""


class _Kind(IntEnum):
    NORMAL = 1
    UNKNOWN = 2
    CONTROL = 3
    USER_DEFINED = 4
    UNUSED = 5
    BYTE = 6


@dataclass(frozen=True, kw_only=True)
class Vocabulary:
    """What a GGUF file says about the tokenizer."""

    metadata: dict[str, Any]
    """Values by their keys, without ``tokenizer.ggml.`` in front."""
    lead: str = ""
    """A space, if a prompt must start with one to get the tokens that it has in Transformers."""
    strips_like_phi3: bool = False


def read_vocabulary(tokenizer: Tokenizer, size: int, prompts: Sequence[str]) -> Vocabulary:
    """Describe a tokenizer for a model with ``size`` embeddings.

    Args:
        tokenizer: The model's own.
        size: The rows of its embedding, which may be more or fewer than the tokenizer's ids.
        prompts: Some rendered prompts, which must get the same tokens in llama.cpp.

    Raises:
        NoGguf: if llama.cpp has no such tokenizer.
    """
    model = json.loads(tokenizer.backend_tokenizer.to_str())["model"]
    if model["type"] != "BPE":
        raise NoGguf(f"its tokenizer is {model['type']}, and not BPE")
    texts = {id_: text for text, id_ in tokenizer.get_vocab().items()}
    is_sentencepiece = bool(model.get("byte_fallback"))
    tokens = [texts.get(id_, f"[PAD{id_}]") for id_ in range(size)]
    kinds = [
        kind if id_ in texts else _Kind.UNUSED
        for id_, kind in enumerate(_kinds(tokenizer, tokens, is_sentencepiece))
    ]
    metadata: dict[str, Any] = {"tokens": tokens, "token_type": list(map(int, kinds))}
    if not is_sentencepiece:
        merges = [" ".join(pair) for pair in model["merges"]]
        split = _split_name(tokenizer, ignores_merges=bool(model.get("ignore_merges")))
        return Vocabulary(metadata=metadata | {"model": "gpt2", "pre": split, "merges": merges})

    # llama.cpp joins the pair whose token has the highest score, which must be the earliest merge.
    ranks = {"".join(pair): rank for rank, pair in reversed(list(enumerate(model["merges"])))}
    scores = [-float(ranks.get(token, len(model["merges"]))) for token in tokens]
    whole = [t for t, kind in zip(tokens, kinds, strict=True) if _Kind.NORMAL < kind < _Kind.UNUSED]
    encoded = tokenizer(list(prompts), add_special_tokens=False)["input_ids"]
    expected = list(map(tokenizer.convert_ids_to_tokens, encoded))
    may_strip = {*_UNSTRIPPED, "</s>"} <= set(whole)
    for strips, prefix, lead in itertools.product({False, may_strip}, (False, True), ("", " ")):
        pieces = (_pieces(tokenizer, lead + each, whole, prefix, strips) for each in prompts)
        if list(map(list, pieces)) == expected:
            metadata |= {"model": "llama", "scores": scores, "add_space_prefix": prefix}
            return Vocabulary(metadata=metadata, lead=lead, strips_like_phi3=strips)
    raise NoGguf("llama.cpp would put other spaces round its chat template's special tokens")


def _kinds(tokenizer: Tokenizer, tokens: list[str], is_sentencepiece: bool) -> Iterator[_Kind]:
    added = tokenizer.added_tokens_decoder
    unknown = tokenizer.unk_token_id if is_sentencepiece else None
    for id_, text in enumerate(tokens):
        if id_ == unknown:
            yield _Kind.UNKNOWN
        elif id_ in added and added[id_].special:
            yield _Kind.CONTROL
        # Gemma's runs of whitespace are added tokens, but merges make them too. As whole tokens,
        # those of spaces would decode wrongly, and Ollama would split those of line breaks.
        elif id_ in added and not (is_sentencepiece and (_SPACE in text or text.isspace())):
            yield _Kind.USER_DEFINED
        elif is_sentencepiece and re.fullmatch(r"<0x[0-9A-F]{2}>", text):
            yield _Kind.BYTE
        else:
            yield _Kind.NORMAL


def _split_name(tokenizer: Tokenizer, *, ignores_merges: bool) -> str:
    backend = tokenizer.backend_tokenizer
    text = backend.normalizer.normalize_str(_SAMPLE) if backend.normalizer else _SAMPLE
    own = backend.pre_tokenizer and backend.pre_tokenizer.pre_tokenize_str(text)
    for name, patterns in _SPLITS.items():
        splits = [pre_tokenizers.Split(Regex(each), "isolated") for each in patterns]
        as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        if pre_tokenizers.Sequence([*splits, as_bytes]).pre_tokenize_str(_SAMPLE) == own:
            # Under llama-bpe, a word that is in the vocabulary is one token whatever the merges.
            return "dbrx" if name == "llama-bpe" and not ignores_merges else name
    raise NoGguf("its tokenizer splits text into words in a way that llama.cpp is not known to")


def _pieces(
    tokenizer: Tokenizer, prompt: str, whole: list[str], adds_prefix: bool, strips: bool
) -> Iterator[str]:
    """Tokenise as llama.cpp's SentencePiece does: each text between whole tokens by itself."""
    parts = re.split(f"({any_of(whole).pattern})", prompt)
    for token, text in zip(["", *parts[1::2]], parts[::2], strict=True):
        if token:
            yield token
        if strips and token and token not in _UNSTRIPPED:
            text = text.lstrip()
        if text:
            spelled = (" " * adds_prefix + text).replace(" ", _SPACE)
            yield from (each.value for each in tokenizer.backend_tokenizer.model.tokenize(spelled))
