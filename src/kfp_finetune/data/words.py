"""Tokenising each distinct word once, for byte-level BPE tokenizers.

Such a tokenizer first splits text by a regular expression, and never merges across a split. Text
is cut only between two ASCII characters where every expression in :data:`_KNOWN_SPLITS` splits
whatever surrounds them, so the pieces' tokens, laid end to end, are those of the whole. A token
stands for a fixed number of bytes, which gives its place in the text.
"""

import json
import string
import unicodedata
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from kfp_finetune.data.trie import Ids, Indices

_REMEMBERED_WORDS = 1 << 17
_REMEMBERED_BYTES = 64
_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?"
_SPACES = r"+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
_KNOWN_SPLITS = {
    _CONTRACTION + r"\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]" + _SPACES,  # Llama 3
    _CONTRACTION + r"\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]" + _SPACES,  # Qwen2
    _CONTRACTION + r"[\p{L}\p{M}]+|\p{N}| ?[^\s\p{L}\p{M}\p{N}]" + _SPACES,  # Qwen3.5
}
"""Beside GPT-2's, which the byte-level step has built in."""


def splits_into_words(backend: Any) -> bool:
    """Whether a ``tokenizers.Tokenizer`` is of the kind that :class:`WordCache` is exact for."""

    def described(part: Any) -> dict[str, Any]:
        return dict(json.loads(part.__getstate__())) if part else {"type": None}

    splitter, model = described(backend.pre_tokenizer), backend.model
    *splits, last = splitter.get("pretokenizers") or [splitter]
    return (
        type(model).__name__ == "BPE"
        and not (model.dropout or model.continuing_subword_prefix or model.end_of_word_suffix)
        and described(backend.normalizer)["type"] in (None, "NFC")
        and last["type"] == "ByteLevel"
        and not last["add_prefix_space"]
        and len(splits) == (0 if last["use_regex"] else 1)
        and all(
            split.get("pattern", {}).get("Regex") in _KNOWN_SPLITS
            and (split["behavior"], split["invert"]) == ("Isolated", False)
            for split in splits
        )
        and not any(
            token.lstrip or token.rstrip or token.single_word
            for token in backend.get_added_tokens_decoder().values()
        )
    )


class WordCache:
    """Tokenises texts as a tokenizer does that :func:`splits_into_words`."""

    def __init__(self, backend: Any) -> None:
        self._backend = backend
        self._known: dict[str, bytes] = {}
        vocabulary = backend.get_vocab(with_added_tokens=False)
        added = {
            id_: token.content.encode() for id_, token in backend.get_added_tokens_decoder().items()
        }
        # A byte-level vocabulary spells each byte with one character.
        sizes = {id_: len(token) for token, id_ in vocabulary.items()}
        sizes |= {id_: len(token) for id_, token in added.items()}
        self._sizes = np.zeros(max(sizes) + 1, np.int64)
        self._sizes[list(sizes)] = list(sizes.values())
        self._cuts = _cuts_outside(list(added.values()))

    def encode(self, texts: Sequence[str]) -> list[tuple[Ids, Indices] | None]:
        """Each text's ids and the byte at which each token ends; None if they do not spell it."""
        _, bounds, data = pa.array(texts, pa.large_string()).buffers()
        starts = np.frombuffer(bounds, np.int64, len(texts) + 1)
        text = np.frombuffer(data, np.uint8, int(starts[-1]))
        is_cut = np.empty(len(text) + 1, bool)
        is_cut[1:-1] = self._cuts.take(text[:-1].astype(np.uint16) << 8 | text[1:])
        is_cut[starts] = True
        cuts = np.flatnonzero(is_cut)
        words = pa.LargeStringArray.from_buffers(len(cuts) - 1, pa.py_buffer(cuts), data)
        coded = words.dictionary_encode()
        found = pa.array(self._look_up(coded.dictionary.to_pylist()), pa.large_binary())
        _, bounds, data = found.take(coded.indices).buffers()
        firsts = np.frombuffer(bounds, np.int64, len(cuts))[cuts.searchsorted(starts)] // 4
        ids = np.frombuffer(data, np.int32, int(firsts[-1]))
        sizes = self._sizes[ids]

        rows: list[tuple[Ids, Indices] | None] = []
        for row, first, stop, size in zip(texts, firsts, firsts[1:], np.diff(starts), strict=False):
            ends = sizes[first:stop].cumsum()
            # A tokenizer may normalise text, or drop a byte that it has no token for.
            is_whole = stop > first and ends[-1] == size and unicodedata.is_normalized("NFC", row)
            rows.append((ids[first:stop], ends) if is_whole else None)
        return rows

    def _look_up(self, words: list[str]) -> list[bytes]:
        if len(self._known) > _REMEMBERED_WORDS:
            self._known.clear()
        missing = [word for word in words if word not in self._known]
        encoded = self._backend.encode_batch_fast(missing, add_special_tokens=False)
        for word, encoding in zip(missing, encoded, strict=True):
            self._known[word] = np.array(encoding.ids, np.int32).tobytes()
        found = [self._known[word] for word in words]
        for word in missing:
            if len(word) > _REMEMBERED_BYTES:
                del self._known[word]
        return found


def _cuts_outside(added_tokens: list[bytes]) -> NDArray[np.bool_]:
    """For each pair of bytes, as one 16-bit number, whether text may be cut between them."""
    letters, digits, marks = string.ascii_letters, string.digits, string.punctuation
    cuts = np.zeros((256, 256), bool)
    for before, after in (
        (marks, " "),
        (digits, f"{letters}{marks} \n"),
        (letters, f"{digits}{marks} \n"),
    ):
        cuts[np.ix_(list(before.encode()), list(after.encode()))] = True
    for token in added_tokens:
        cuts[list(token[:-1]), list(token[1:])] = False
    return cuts.ravel()
