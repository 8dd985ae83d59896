"""The result is the same however the work is divided among processes and machines."""

import pytest
from support import tiny
from support.processes import read_jsonl

from kfp_finetune.data import blocks, prepare_dataset, prepare_shard
from kfp_finetune.errors import DataError, SettingsError
from kfp_finetune.settings import DataSettings
from kfp_finetune.storage.manifests import Manifest


@pytest.fixture
def mixed(tmp_path, monkeypatch):
    """Many blocks over two files, with every kind of row that the report counts."""
    monkeypatch.setattr(blocks, "BLOCK_RECORDS", 7)
    rows = tiny.colour_rows(150) + tiny.colour_rows(5)
    rows[20] = rows[99] = {"prompt": "no answer"}
    rows[41] = {"text": "sky " * 90}
    rows[42] = {"prompt": "x" * 90, "completion": "too long"}
    rows[77] = {"prompt": "cut", "completion": "x" * 90}
    tiny.write_jsonl(tmp_path / "rows/a.jsonl", rows[:80])
    tiny.write_jsonl(tmp_path / "rows/b.jsonl", rows[80:])
    return tmp_path / "rows"


@pytest.mark.parametrize(("count", "separate"), [(3, False), (30, True)])
def test_shards_join_into_the_very_files_that_one_process_writes(
    mixed, model, dataset, store, other_store, monkeypatch, messages, count, separate
):
    given = (mixed, model, DataSettings(on_bad_row="skip", max_length=50))
    options = {"eval_dataset": dataset if separate else "", "shard_count": count}
    for index in reversed(range(1, count)):
        prepare_shard(*given, **options, shard_index=index)
    messages.clear()

    joined = prepare_dataset(*given, **options)

    assert [line for line in messages if "shard" in line] == [f"Tokenising shard 1 of {count}."]
    monkeypatch.setattr(blocks, "cores", lambda: 1)
    alone = prepare_dataset(*given, **options | {"shard_count": 1}, store=other_store)
    assert Manifest.read(joined.folder) == Manifest.read(alone.folder)
    assert [each["row"] for each in read_jsonl(joined.folder / "rejects.jsonl")] == [
        "a.jsonl, line 21",
        "a.jsonl, line 43",
        "b.jsonl, line 20",
    ]
    prepare_shard(*given, **options, shard_index=1)
    assert store.keys("parts") == []


def test_the_first_bad_row_is_the_one_named_whichever_process_meets_it(mixed, model):
    with pytest.raises(DataError, match=r"a.jsonl, line 21: .* on_bad_row=skip"):
        prepare_dataset(mixed, model)
    with pytest.raises(DataError, match=r"a.jsonl, line 21"):
        prepare_shard(mixed, model, shard_index=0, shard_count=2)
    with pytest.raises(SettingsError, match="counts from 0"):
        prepare_shard(mixed, model, shard_index=2, shard_count=2)
