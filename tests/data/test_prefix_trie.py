"""The worked example in the docstring of data/trie.py."""

import numpy as np

from kfp_finetune.data.trie import build_trie, group_rows, share_rows

ROWS = [np.array(list(row), np.int32) for row in (b"SAx", b"SBz", b"SAy")]


def test_a_shared_prefix_is_stored_once():
    trie = build_trie(ROWS)

    assert bytes(trie.tokens.tolist()) == b"SAxyBz"
    assert trie.positions.tolist() == [0, 1, 2, 2, 1, 2]
    assert trie.ends.tolist() == [6, 4, 3, 4, 6, 6]
    assert [path.tolist() for path in trie.paths] == [[0, 1, 2], [0, 4, 5], [0, 1, 3]]
    assert trie.cuts == [0, 3, 4, 6]


def test_rows_with_the_longest_shared_prefix_stay_together():
    assert group_rows(ROWS, budget=4) == [[0, 2], [1]]
    assert share_rows(ROWS, parts=2) == [[0, 2], [1]]
    assert share_rows(ROWS, parts=4) == [[0], [2], [1], []]
