"""Rendered rows to token ids, and which of them are learned."""

from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from typing import Any

import numpy as np

from kfp_finetune.data.shards import TokenRow
from kfp_finetune.data.templating import Rendered, Span
from kfp_finetune.data.tokenizer import Tokenizer


class Encoder:
    """Gives the ids that ``apply_chat_template`` gives."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self.end_of_turn_ids: set[int] = set()
        self._eos, self._bos = tokenizer.eos_token_id, tokenizer.bos_token_id
        self._backend = tokenizer.backend_tokenizer
        # A tokenizer file may have been saved with either switched on.
        self._backend.no_truncation()
        self._backend.no_padding()

    def encode(self, rows: Sequence[Rendered]) -> list[TokenRow]:
        """Tokenise a batch on all cores. Other threads run meanwhile."""
        encoded: dict[int, TokenRow] = {}
        for plain in (False, True):
            chosen = [i for i, row in enumerate(rows) if (row.answers is None) == plain]
            # A template writes its own special tokens; plain text gets the tokenizer's.
            batch = self._backend.encode_batch(
                [rows[i].text for i in chosen], add_special_tokens=plain
            )
            for i, encoding in zip(chosen, batch, strict=True):
                answers = rows[i].answers
                encoded[i] = (
                    self._plain(encoding.ids) if answers is None else self._chat(encoding, answers)
                )
        return [encoded[i] for i in range(len(rows))]

    def _plain(self, ids: list[int]) -> TokenRow:
        if ids[:2] == [self._bos] * 2:  # The text came with its own.
            ids = ids[1:]
        if ids[-1:] != [self._eos]:
            ids = [*ids, self._eos]
        return TokenRow(np.array(ids, np.int32), np.arange(len(ids)) > 0)

    def _chat(self, encoding: Any, answers: list[Span]) -> TokenRow:
        ids = np.array(encoding.ids, np.int32)
        learned = np.zeros(len(ids), bool)
        places = range(len(ids))
        for start, end in answers:
            first = bisect_right(places, start, key=lambda i: encoding.token_to_chars(i)[1])
            stop = bisect_left(places, end, key=lambda i: encoding.token_to_chars(i)[0])
            learned[first:stop] = True
            self.end_of_turn_ids.add(int(ids[stop - 1]))
        learned[0] = False  # Nothing comes before it to predict it.
        return TokenRow(ids, learned, (first, stop) if first else None)
