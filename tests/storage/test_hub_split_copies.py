"""A Hub dataset without a card, whose one folder may repeat a split of its top."""

import pytest

from kfp_finetune.errors import SourceError
from kfp_finetune.storage.sources.hub_splits import split_files


def test_two_copies_of_a_split_are_never_merged():
    names = ["train.jsonl", "raw/train.jsonl"]

    with pytest.raises(SourceError, match="dataset_subset to one of: default, raw"):
        split_files("u", names, {}, "", "train")
    assert split_files("u", names, {}, "default", "train") == names[:1]
    assert split_files("u", names, {}, "raw", "train") == names[1:]


def test_a_folder_may_hold_the_split_that_the_top_lacks():
    names = ["test.jsonl", "data/train.jsonl"]

    assert split_files("u", names, {}, "", "train") == names[1:]
