"""A cache that tokenises each distinct word once, for byte-level BPE tokenizers.

Such a tokenizer first splits the text with a regular expression (its pre-tokenizer), and never
merges across a split. We cut text into "words" only between two ASCII characters where all the
expressions in :data:`_KNOWN_SPLITS` split, whatever the context. The words' tokens, concatenated,
are therefore the tokens of the whole text. Each token stands for a fixed number of bytes, so a
cumulative sum gives the offsets.

The price is this second path beside the tokenizer's own. Without it, preparing data takes over
twice the CPU time; see docs/performance.md.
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

_MAX_CACHED_WORDS = 1 << 17
_MAX_CACHED_WORD_LENGTH = 64
_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?"
_SPACES = r"+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
LLAMA3_SPLIT = _CONTRACTION + r"\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]" + _SPACES
QWEN2_SPLIT = _CONTRACTION + r"\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]" + _SPACES
_KNOWN_SPLITS = {
    LLAMA3_SPLIT,
    QWEN2_SPLIT,
    _CONTRACTION + r"[\p{L}\p{M}]+|\p{N}| ?[^\s\p{L}\p{M}\p{N}]" + _SPACES,  # Qwen3.5
}
"""The supported expressions. So is GPT-2's, which the ByteLevel pre-tokenizer has built in."""


def splits_into_words(backend: Any) -> bool:
    """Whether :class:`WordCache` gives exactly the ids of this ``tokenizers.Tokenizer``."""
    config = json.loads(backend.to_str())  # The content of tokenizer.json.
    model = config["model"]
    pre_tokenizer = config["pre_tokenizer"] or {"type": None}
    *splits, last = pre_tokenizer.get("pretokenizers") or [pre_tokenizer]
    return (
        model["type"] == "BPE"
        and not any(map(model.get, ("dropout", "continuing_subword_prefix", "end_of_word_suffix")))
        and config["normalizer"] in (None, {"type": "NFC"})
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
    """Tokenises texts word by word, for a tokenizer that passes :func:`splits_into_words`."""

    def __init__(self, backend: Any) -> None:
        self._backend = backend
        self._cache: dict[str, bytes] = {}
        vocabulary = backend.get_vocab(with_added_tokens=False)
        added = {
            id_: token.content.encode() for id_, token in backend.get_added_tokens_decoder().items()
        }
        # A byte-level vocabulary spells each byte with one character.
        sizes = {id_: len(token) for token, id_ in vocabulary.items()}
        sizes |= {id_: len(token) for id_, token in added.items()}
        self._token_bytes = np.zeros(max(sizes) + 1, np.int64)
        self._token_bytes[list(sizes)] = list(sizes.values())
        self._may_cut = _safe_cuts(list(added.values()))

    def encode(self, texts: Sequence[str]) -> list[tuple[Ids, Indices] | None]:
        """Return each text's token ids [tokens], and the byte offset at which each token ends.

        A text gets None if its tokens do not add up to its bytes. The tokenizer itself must then
        encode it. The work is done on Arrow buffers, so Python sees only the distinct words.
        """
        # Cut the UTF-8 bytes of all the texts into words.
        _, offsets, data = pa.array(texts, pa.large_string()).buffers()
        text_starts = np.frombuffer(offsets, np.int64, len(texts) + 1)
        utf8 = np.frombuffer(data, np.uint8, int(text_starts[-1]))
        is_cut = np.empty(len(utf8) + 1, bool)
        is_cut[1:-1] = self._may_cut.take(utf8[:-1].astype(np.uint16) << 8 | utf8[1:])
        is_cut[text_starts] = True
        cuts = np.flatnonzero(is_cut)
        words = pa.LargeStringArray.from_buffers(len(cuts) - 1, pa.py_buffer(cuts), data)

        # Tokenise the distinct words, and concatenate the ids of all the words in order.
        coded = words.dictionary_encode()
        distinct_ids = pa.array(self._look_up(coded.dictionary.to_pylist()), pa.large_binary())
        _, offsets, data = distinct_ids.take(coded.indices).buffers()
        word_starts = np.frombuffer(offsets, np.int64, len(cuts)) // 4  # An id has 4 bytes.
        first_tokens = word_starts[cuts.searchsorted(text_starts)]
        ids = np.frombuffer(data, np.int32, int(first_tokens[-1]))
        sizes = self._token_bytes[ids]

        rows: list[tuple[Ids, Indices] | None] = []
        for row, first, stop, size in zip(
            texts, first_tokens[:-1], first_tokens[1:], np.diff(text_starts), strict=True
        ):
            ends = sizes[first:stop].cumsum()
            # A tokenizer may normalise text, or drop a byte that it has no token for.
            is_whole = stop > first and ends[-1] == size and unicodedata.is_normalized("NFC", row)
            rows.append((ids[first:stop], ends) if is_whole else None)
        return rows

    def _look_up(self, words: list[str]) -> list[bytes]:
        """Return each word's ids as packed int32, and tokenise the words that are not cached."""
        if len(self._cache) > _MAX_CACHED_WORDS:
            self._cache.clear()
        missing = [word for word in words if word not in self._cache]
        encoded = self._backend.encode_batch_fast(missing, add_special_tokens=False)
        for word, encoding in zip(missing, encoded, strict=True):
            self._cache[word] = np.array(encoding.ids, np.int32).tobytes()
        found = [self._cache[word] for word in words]
        for word in missing:
            if len(word) > _MAX_CACHED_WORD_LENGTH:
                del self._cache[word]
        return found


def _safe_cuts(added_tokens: list[bytes]) -> NDArray[np.bool_]:
    """Return a table [256 * 256] of whether text may be cut between two bytes.

    No pair of bytes that occurs inside an added token, such as ``<|im_end|>``, may be cut.
    """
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
