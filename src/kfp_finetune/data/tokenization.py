"""Rendered rows to token ids, and which of them are learned."""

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
    """Gives the ids that ``apply_chat_template`` gives."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self.end_of_turn_ids: set[int] = set()
        self._eos, self._bos = tokenizer.eos_token_id, tokenizer.bos_token_id
        self._backend = backend = tokenizer.backend_tokenizer
        # A tokenizer file may have been saved with either switched on.
        backend.no_truncation()
        backend.no_padding()
        self._words = WordCache(backend) if splits_into_words(backend) else None
        # A template writes its own special tokens; plain text gets the tokenizer's.
        probe = backend.encode("a")
        own = [i for i, sequence in enumerate(probe.sequence_ids) if sequence is not None]
        self._round_text = (probe.ids[: own[0]], probe.ids[own[-1] + 1 :]) if own else ([], [])

    def encode(self, rows: Sequence[Rendered]) -> list[TokenRow]:
        """Tokenise a batch."""
        if not (self._words and rows):
            return self._whole(rows)
        encoded = []
        for row, found in zip(rows, self._words.encode([row.text for row in rows]), strict=True):
            if found is None:
                encoded += self._whole([row])
            elif row.answers is None:
                before, after = self._round_text
                encoded.append(self._plain([*before, *found[0].tolist(), *after]))
            else:
                encoded.append(self._chat(found[0], _by_bytes(found[1], row.text, row.answers)))
        return encoded

    def _whole(self, rows: Sequence[Rendered]) -> list[TokenRow]:
        encoded: dict[int, TokenRow] = {}
        for plain in (False, True):
            chosen = [i for i, row in enumerate(rows) if (row.answers is None) == plain]
            batch = self._backend.encode_batch(
                [rows[i].text for i in chosen], add_special_tokens=plain
            )
            for i, encoding in zip(chosen, batch, strict=True):
                if (answers := rows[i].answers) is None:
                    encoded[i] = self._plain(encoding.ids)
                else:
                    ids = np.array(encoding.ids, np.int32)
                    encoded[i] = self._chat(ids, _by_characters(encoding, answers))
        return [encoded[i] for i in range(len(rows))]

    def _plain(self, ids: list[int]) -> TokenRow:
        if ids[:2] == [self._bos] * 2:  # The text came with its own.
            ids = ids[1:]
        if ids[-1:] != [self._eos]:
            ids = [*ids, self._eos]
        return TokenRow(np.array(ids, np.int32), np.arange(len(ids)) > 0)

    def _chat(self, ids: Ids, answers: Iterable[Span]) -> TokenRow:
        learned = np.zeros(len(ids), bool)
        for first, stop in answers:
            learned[first:stop] = True
            self.end_of_turn_ids.add(int(ids[stop - 1]))
        learned[0] = False  # Nothing comes before it to predict it.
        return TokenRow(ids, learned, (first, stop) if first else None)


def _by_characters(encoding: Any, spans: list[Span]) -> Iterator[Span]:
    """The tokens that overlap each span of characters."""
    places = range(len(encoding))
    for start, end in spans:
        yield (
            bisect_right(places, start, key=lambda i: encoding.token_to_chars(i)[1]),
            bisect_left(places, end, key=lambda i: encoding.token_to_chars(i)[0]),
        )


def _by_bytes(ends: Indices, text: str, spans: list[Span]) -> Iterator[Span]:
    """The same, from the byte at which each token ends."""
    characters = size = 0
    for start, end in spans:
        first = size + len(text[characters:start].encode())
        characters, size = end, first + len(text[start:end].encode())
        yield int(ends.searchsorted(first, "right")), int(ends.searchsorted(size)) + 1
