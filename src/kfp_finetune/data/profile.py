"""What prepared rows look like: their lengths, their common prefixes, and some of them in full."""

import itertools
from collections import Counter
from collections.abc import Sequence

import numpy as np

from kfp_finetune.data.shards import TokenRow
from kfp_finetune.data.tokenizer import Tokenizer
from kfp_finetune.data.trie import walk
from kfp_finetune.records import Piece

STEP_ROWS = 8
_SAMPLED_STEPS = 100
_EXAMPLES = 3
_PIECE_CHARACTERS = 600


def length_histogram(lengths: Counter[int]) -> dict[int, int]:
    """Rows by length, in buckets that double. A key is the longest length in its bucket."""
    buckets = Counter[int]()
    for length, count in lengths.items():
        buckets[(length - 1).bit_length()] += count
    return {1 << power: buckets[power] for power in range(min(buckets), max(buckets) + 1)}


def prefix_share(rows: Sequence[TokenRow]) -> float:
    """The share of tokens that steps of :data:`STEP_ROWS` random rows need not compute again."""
    generator, saved, total = np.random.default_rng(0), 0, 0
    for _ in range(_SAMPLED_STEPS):
        step = [
            rows[int(i)].ids for i in generator.choice(len(rows), min(STEP_ROWS, len(rows)), False)
        ]
        saved += sum(shared for _, shared in walk(step))
        total += sum(map(len, step))
    return saved / total


def examples(rows: Sequence[TokenRow], tokenizer: Tokenizer) -> list[list[Piece]]:
    """Some rows from across the data, each as alternating learned and unlearned text."""
    shown = []
    for index in sorted({len(rows) * part // _EXAMPLES for part in range(_EXAMPLES)}):
        row, pieces = rows[index], []
        for learned, places in itertools.groupby(range(len(row.ids)), row.learned.__getitem__):
            text = tokenizer.decode(
                row.ids[list(places)].tolist(), clean_up_tokenization_spaces=False
            )
            if len(text) > _PIECE_CHARACTERS:
                text = f"{text[: _PIECE_CHARACTERS // 2]} [...] {text[-_PIECE_CHARACTERS // 2 :]}"
            pieces.append(Piece(text=text, learned=bool(learned)))
        shown.append(pieces[:12])
    return shown
