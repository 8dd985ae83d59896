"""Turning rendered rows into token ids and loss masks."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from kfp_finetune.data.shards import TokenRow
from kfp_finetune.data.templating import Rendered, Span
from kfp_finetune.data.tokenizer import Tokenizer
from kfp_finetune.data.trie import Ids, Indices
from kfp_finetune.data.words import WordCache, splits_into_words


class Encoder:
    """Tokenises rendered rows, with the same ids as ``apply_chat_template`` gives."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self.end_of_turn_ids: set[int] = set()
        self._eos, self._bos = tokenizer.eos_token_id, tokenizer.bos_token_id
        self._backend = backend = tokenizer.backend_tokenizer
        # A tokenizer file may have been saved with truncation or padding switched on.
        backend.no_truncation()
        backend.no_padding()
        self._word_cache = WordCache(backend) if splits_into_words(backend) else None
        # A template writes its own special tokens, but plain text needs those that the tokenizer
        # adds. Find the ids that it puts before and after a text.
        probe = backend.encode("a")
        own = [i for i, sequence in enumerate(probe.sequence_ids) if sequence is not None]
        self._added_ids = (probe.ids[: own[0]], probe.ids[own[-1] + 1 :]) if own else ([], [])

    def encode(self, rows: Sequence[Rendered]) -> list[TokenRow]:
        """Tokenise a batch."""
        if not (self._word_cache and rows):
            return self._encode_uncached(rows)
        encoded = []
        for row, found in zip(
            rows, self._word_cache.encode([row.text for row in rows]), strict=True
        ):
            if found is None:
                encoded += self._encode_uncached([row])
                continue
            ids, ends = found
            if row.answers is None:
                before, after = self._added_ids
                encoded.append(self._plain_row([*before, *ids.tolist(), *after]))
            else:
                encoded.append(
                    self._chat_row(ids, _token_spans_from_bytes(ends, row.text, row.answers))
                )
        return encoded

    def _encode_uncached(self, rows: Sequence[Rendered]) -> list[TokenRow]:
        """Tokenise each text with the tokenizer itself, without the word cache."""
        encoded: dict[int, TokenRow] = {}
        for plain in (False, True):
            chosen = [i for i, row in enumerate(rows) if (row.answers is None) == plain]
            batch = self._backend.encode_batch(
                [rows[i].text for i in chosen], add_special_tokens=plain
            )
            for i, encoding in zip(chosen, batch, strict=True):
                if (answers := rows[i].answers) is None:
                    encoded[i] = self._plain_row(encoding.ids)
                else:
                    ids = np.array(encoding.ids, np.int32)
                    encoded[i] = self._chat_row(ids, _token_spans(encoding, answers))
        return [encoded[i] for i in range(len(rows))]

    def _plain_row(self, ids: list[int]) -> TokenRow:
        if ids[:2] == [self._bos] * 2:  # The text already began with a BOS token.
            ids = ids[1:]
        if ids[-1:] != [self._eos]:
            ids = [*ids, self._eos]
        return TokenRow(np.array(ids, np.int32), np.arange(len(ids)) > 0)

    def _chat_row(self, ids: Ids, answers: Iterable[Span]) -> TokenRow:
        learned = np.zeros(len(ids), bool)
        for first, stop in answers:
            learned[first:stop] = True
            self.end_of_turn_ids.add(int(ids[stop - 1]))
        learned[0] = False  # Nothing comes before it to predict it.
        return TokenRow(ids, learned, (first, stop) if first else None)


def _token_spans(encoding: Any, spans: list[Span]) -> Iterator[Span]:
    """Convert character ranges to the ranges of the tokens that overlap them."""
    positions = range(len(encoding))
    for start, end in spans:
        yield (
            bisect_right(positions, start, key=lambda i: encoding.token_to_chars(i)[1]),
            bisect_left(positions, end, key=lambda i: encoding.token_to_chars(i)[0]),
        )


def _token_spans_from_bytes(ends: Indices, text: str, spans: list[Span]) -> Iterator[Span]:
    """Convert character ranges to token ranges, given the byte offset where each token ends."""
    characters = size = 0
    for start, end in spans:
        first = size + len(text[characters:start].encode())
        size = first + len(text[start:end].encode())
        characters = end
        yield int(ends.searchsorted(first, "right")), int(ends.searchsorted(size)) + 1
