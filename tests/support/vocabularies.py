"""Small tokenizers that are built as those of the GGUF families are, with their real templates."""

import json
import re

from tokenizers import (
    AddedToken,
    Regex,
    Tokenizer,
    decoders,
    models,
    normalizers,
    pre_tokenizers,
    processors,
    trainers,
)
from transformers import PreTrainedTokenizerFast

from support.processes import ROOT
from support.public_templates import FOLDER, ORDINARY, SPECIAL, stops_of

_CONTRACTIONS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD, _UPPER = r"[^\r\n\p{L}\p{N}]?", r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]"
_LOWER, _SPACES = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]", r"\s*[\r\n]+|\s+(?!\S)|\s+"


def _plain(digits):
    return rf"{_CONTRACTIONS}|{_LEAD}\p{{L}}+|{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|{_SPACES}"


def _cased(ending, digits):
    words = f"{_LEAD}{_UPPER}*{_LOWER}+{ending}|{_LEAD}{_UPPER}+{_LOWER}*{ending}"
    return rf"{words}|{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}"


SPLITS = {
    "gpt2": None,
    "llama3": _plain(r"\p{N}{1,3}"),
    "phi4": _plain(r"\p{N}{1,3}"),
    "qwen": _plain(r"\p{N}"),
    "tekken": _cased("", r"\p{N}"),
    "o200k": _cased(f"{_CONTRACTIONS}?", r"\p{N}{1,3}"),
}
_TEXT = [
    *(ROOT / "examples" / "bike_shop.csv").read_text(encoding="utf-8").splitlines(),
    *["It's 12345 o'clock!\n\n  PayPal  \n"] * 30,
]


def _byte_level(split):
    backend = Tokenizer(models.BPE(ignore_merges=split in ("llama3", "tekken")))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    if SPLITS[split]:
        words = pre_tokenizers.Split(Regex(SPLITS[split]), "isolated")
        as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        backend.pre_tokenizer = pre_tokenizers.Sequence([words, as_bytes])
    backend.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=560, initial_alphabet=alphabet, show_progress=False)
    backend.train_from_iterator(_TEXT, trainer)
    return backend


def _sentencepiece(prefix):
    """As in a converted SentencePiece, every way to join two tokens into a third is a merge."""
    learner = Tokenizer(models.BPE())
    learner.pre_tokenizer = pre_tokenizers.Metaspace()
    learner.train_from_iterator(_TEXT, trainers.BpeTrainer(vocab_size=300, show_progress=False))
    learned = [text for text in json.loads(learner.to_str())["model"]["vocab"] if "\n" not in text]
    learned += ["\n", "\n\n"] * (prefix == "never")  # Gemma's, which are added tokens too.
    pieces = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *learned]
    splits = ((text[:cut], text[cut:]) for text in learned for cut in range(1, len(text)))
    merges = [pair for pair in splits if set(pair) <= set(learned)]
    vocabulary = {text: number for number, text in enumerate(pieces)}
    backend = Tokenizer(models.BPE(vocabulary, merges, unk_token="<unk>", byte_fallback=True))
    spaces = normalizers.Replace(" ", "\u2581")
    if prefix == "first":
        backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    else:
        steps = [normalizers.Prepend("\u2581"), spaces] if prefix == "always" else [spaces]
        backend.normalizer = normalizers.Sequence(steps)
    steps = [decoders.Replace("\u2581", " "), decoders.ByteFallback(), decoders.Fuse()]
    backend.decoder = decoders.Sequence(steps)
    backend.add_special_tokens(["<unk>", "<s>", "</s>"])
    backend.add_tokens([AddedToken(text, normalized=False) for text in learned if "\n" in text])
    return backend


def tokenizer_of(kind, template_name, *, bos=True, strips=False, lstrip=False):
    """`kind` is one of `SPLITS`, or when a SentencePiece adds a space: first, always or never."""
    backend = _byte_level(kind) if kind in SPLITS else _sentencepiece(kind)
    template = (FOLDER / f"{template_name}.jinja").read_text(encoding="utf-8")
    stops = stops_of(template_name)
    for text in sorted({"<s>", *stops, *re.findall(SPECIAL, template)}):
        rstrip = strips and text not in ("<s>", "<|endoftext|>")
        backend.add_special_tokens(
            [AddedToken(text, normalized=False, rstrip=rstrip, lstrip=lstrip)]
        )
    ordinary = sorted(set(re.findall(ORDINARY, template)))
    backend.add_tokens([AddedToken(text, normalized=False) for text in ordinary])
    if bos:
        start = [("<s>", backend.token_to_id("<s>"))]
        backend.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=start)
    return PreTrainedTokenizerFast(
        tokenizer_object=backend,
        bos_token="<s>" if bos else None,
        eos_token=stops[0],
        unk_token=None if kind in SPLITS else "<unk>",
        chat_template=template,
    )
