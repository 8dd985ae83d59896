"""However the work is cut up or remembered, the tokens are the same."""

import itertools
import os
import signal
import subprocess
import sys

import psutil
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import tiny
from support.processes import alive, read_jsonl, wait_until
from tokenizers import AddedToken, Regex, Tokenizer, normalizers, pre_tokenizers, trainers
from tokenizers.models import BPE
from tokenizers.processors import TemplateProcessing
from transformers import PreTrainedTokenizerFast

from kfp_finetune.data import blocks, prepare_dataset, prepare_shard, words
from kfp_finetune.data.templating import Rendered
from kfp_finetune.data.tokenization import Encoder
from kfp_finetune.data.tokenizer import load_tokenizer
from kfp_finetune.errors import DataError, SettingsError
from kfp_finetune.settings import DataSettings
from kfp_finetune.storage.manifests import Manifest

BITS = [*"aZs17.'<|_ \n\r\t\x04\xa0é青🙂", "e\u0301", "'ll", "  ", "1234", "<|im_end|>", "<x1 y>"]
TEXT = st.lists(st.sampled_from(BITS), min_size=1, max_size=12).map("".join)


def eager_tokenizer(split):
    """It has merged nearly every pair that its expression lets it see."""
    backend = Tokenizer(BPE())
    backend.normalizer = normalizers.NFC()
    bytewise = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=not split)
    first = [pre_tokenizers.Split(Regex(split), "isolated")] if split else []
    backend.pre_tokenizer = pre_tokenizers.Sequence([*first, bytewise])
    options = {"initial_alphabet": bytewise.alphabet(), "special_tokens": tiny.SPECIAL}
    trainer = trainers.BpeTrainer(vocab_size=3000, show_progress=False, **options)
    backend.train_from_iterator(map("".join, itertools.product(BITS, repeat=3)), trainer)
    backend.add_tokens(["<x1 y>"])
    backend.post_processor = TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    return PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>", eos_token="</s>")


@pytest.fixture(scope="module", params=["real", "", *sorted(words._KNOWN_SPLITS)], ids=len)
def encoder(request):
    if request.param == "real":
        return Encoder(load_tokenizer(request.getfixturevalue("smollm")))
    return Encoder(eager_tokenizer(request.param))


def as_lists(rows):
    return [(row.ids.tolist(), row.learned.tolist(), row.answer) for row in rows]


@settings(max_examples=150)
@given(parts=st.lists(st.tuples(TEXT, TEXT, TEXT), min_size=1, max_size=6))
def test_remembered_words_give_the_tokenizers_own_ids_and_masks(encoder, parts):
    end = "<|im_end|>"
    rows = [Rendered(f"{a}{b}{end}{c}", [(len(a), len(a + b + end))]) for a, b, c in parts]
    rows += [Rendered("".join(each), None) for each in parts]

    assert encoder._words
    assert as_lists(encoder.encode(rows)) == as_lists(encoder._whole(rows))


@pytest.mark.parametrize(
    "change",
    [
        lambda b: setattr(b, "normalizer", normalizers.Strip()),
        lambda b: setattr(b, "pre_tokenizer", pre_tokenizers.Metaspace()),
        lambda b: setattr(b, "pre_tokenizer", pre_tokenizers.ByteLevel(add_prefix_space=True)),
        lambda b: setattr(b.pre_tokenizer, "use_regex", False),
        lambda b: b.add_tokens([AddedToken("<|end|>", rstrip=True)]),
    ],
)
def test_other_kinds_of_tokenizer_see_every_text_whole(change):
    backend = tiny.make_tokenizer().backend_tokenizer
    assert words.splits_into_words(backend)

    change(backend)

    assert not words.splits_into_words(backend)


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


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux forks")
@pytest.mark.parametrize("held_back", [False, True], ids=["running", "before-it-watches"])
def test_no_child_outlives_a_parent_that_is_killed(held_back):
    script = f"""if True:
        import os, time
        from kfp_finetune.core.processes import forked_map

        def wait_for_the_kill(parent=os.getpid()):
            while os.getppid() == parent:
                time.sleep(0.01)

        if {held_back}:
            os.register_at_fork(after_in_child=wait_for_the_kill)
        list(forked_map(time.sleep, [0, 600, 600], 2))
    """
    with subprocess.Popen([sys.executable, "-c", script]) as parent:
        children = wait_until(lambda: (c := psutil.Process(parent.pid).children())[1:] and c)
        os.kill(parent.pid, signal.SIGKILL)

    try:
        assert wait_until(lambda: not any(map(alive, children)), 20)
    finally:
        for child in filter(alive, children):
            child.kill()
