import csv
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from support.processes import ROOT
from support.tiny import write_jsonl

from kfp_finetune.cli import main

CASES = sorted(path.parent for path in (ROOT / "tests/inputs").glob("*/case.json"))
UNSUPPORTED = {
    "cp1252-csv",
    "data-wrapper",
    "title-row-above-header",
    "tool-arguments-string-or-object",
    "tool-calls-without-content",
}


@pytest.fixture
def show(capsys):
    def run(*arguments):
        status = main(["data", "show", *map(str, arguments)])
        printed = capsys.readouterr()
        return status, [json.loads(line) for line in printed.out.splitlines()], printed.err

    return run


def exchange(prompt, answer):
    turns = [{"role": "user", "content": prompt}, {"role": "assistant", "content": answer}]
    return {"messages": turns}


@pytest.mark.parametrize("folder", CASES, ids=lambda folder: folder.name)
def test_an_input_case_is_read_rightly_or_refused_and_never_misread(folder, show):
    case = json.loads((folder / "case.json").read_bytes())

    status, rows, errors = show(next(folder.glob("input*")), *case["args"])

    if folder.name in UNSUPPORTED:
        assert (status, rows) == (2, [])
    elif "expect" in case:
        assert (status, rows) == (0, case["expect"])
    else:
        assert status == 2
        assert [word for word in case["error"] if word not in errors.lower()] == []


def write_csv(path, rows):
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([rows[0], *(row.values() for row in rows)])


WRITERS = {
    "csv": write_csv,
    "jsonl": write_jsonl,
    "json": lambda path, rows: path.write_text(json.dumps(rows, indent=1)),
    "parquet": lambda path, rows: pq.write_table(pa.Table.from_pylist(rows), path),
}
PIECES = ["a", "007", "NA", ",", ";", "\t", '"', "\n", " ", "é", "\u2028", "{", "]", "\\"]
CELL = st.lists(st.sampled_from(PIECES)).map("".join).filter(str.strip)


@pytest.mark.parametrize("format_", WRITERS)
@settings(max_examples=30, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(pairs=st.lists(st.tuples(CELL, CELL), min_size=1, max_size=4))
def test_rows_read_back_as_they_were_written(format_, pairs, tmp_path, show):
    WRITERS[format_](tmp_path / "rows", [{"prompt": p, "completion": c} for p, c in pairs])

    assert show(tmp_path / "rows")[:2] == (0, [exchange(*pair) for pair in pairs])


@pytest.mark.parametrize(
    ("text", "arguments", "words"),
    [
        ('prompt,completion\na,"b\nc,d\n', [], "line 2: the quotes do not pair up"),
        ("prompt,completion\na,b\nc, with comma,d\n", [], "line 3: the row has 3 cells"),
        ("prompt,completion,prompt\na,b,c\n", [], "two columns named 'prompt'"),
        ("text,label\na,b\n", [], "--prompt-column"),
        ("text,label\na,b\n", ["--prompt-column=txt", "--response-column=label"], "mean text?"),
        ("prompt,completion\n", [], "no rows"),
        ("prompt,completion\na,\n", ["--on-bad-row=skip"], "No row of"),
        ('{"prompt": "a", "completion": {"b": 1}}\n', [], "not text"),
        ('{"prompt": "a", "completion": "\\ud83d"}\n', [], "not valid Unicode"),
        ('[{"prompt": "a", "completion": "b"},\n{"prompt"', [], "line 2: the JSON is broken"),
        ('{"prompt": "a", "completion": NaN}\n', [], "is empty"),
        ('{\n "data": []\n}', [], "spans lines"),
        ('prompt\tcompletion\n"open\tA\nb\tB\n5"\tC\n', [], "line 2: a quote opens here"),
        ("text,b\na,b\n", ["--prompt-column=text", "--response-column=Text"], "both mean text"),
        ('{"messages": [{"role": "user", "text": "a"}]}', [], "the user's, has no content"),
        ('{"messages": [{"role": "assistant", "content": "a"}]}', [], "only assistant turns"),
        ('{"messages": [{"role": "assistant", "content": "a", "train": false}]}', [], "sets train"),
        ("PAR1" + "\1" * 20 + "\x08\0\0\0PAR1", [], "damaged or cut off"),
        ("PAR1 cut off", [], "damaged or cut off"),
        ("text\nplain\n", ["--system-prompt=Hi"], "no place for system_prompt"),
    ],
)
def test_a_bad_file_is_refused_with_its_cause(tmp_path, show, text, arguments, words):
    (tmp_path / "rows").write_text(text)

    status, _, errors = show(tmp_path / "rows", *arguments)

    assert status == 2
    assert words in errors


def test_parquet_floats_keep_their_digits_and_a_gap_is_no_answer(tmp_path, show):
    answers = pa.array([0.1, float("nan")], pa.float32())
    pq.write_table(pa.table({"prompt": ["a", "b"], "completion": answers}), tmp_path / "rows")

    assert show(tmp_path / "rows", "--on-bad-row=skip")[1] == [exchange("a", "0.1")]


def test_only_true_notes_are_left_out_of_a_folder(tmp_path, show):
    for name in ("README.md", "LICENSE", "licenses_qa.csv", "readme.csv", "_named.csv"):
        (tmp_path / name).write_text(f"prompt,completion\na,{name}\n")

    assert show(tmp_path)[1] == [exchange("a", "licenses_qa.csv"), exchange("a", "readme.csv")]
    assert show(tmp_path / "_named.csv")[1] == [exchange("a", "_named.csv")]


def test_system_prompt_goes_before_a_rows_own(tmp_path, show):
    rows = [{"prompt": "q", "completion": "a", "system": own} for own in ("", "Own.")]

    _, shown, _ = show(write_jsonl(tmp_path / "rows", rows), "--system-prompt=Always.")

    assert [row["messages"][0]["content"] for row in shown] == ["Always.", "Always.\n\nOwn."]


@pytest.mark.parametrize(
    ("name", "arguments", "count"),
    [
        ("banking77/train.csv", ["--prompt-column=text", "--response-column=category"], 10003),
        ("gsm8k/train.jsonl", [], 7473),
        ("fastchat/dummy_conversation.json", [], 500),
        ("llama-factory/identity.json", [], 91),
        ("tinker-cookbook/conversations.jsonl", [], 128),
    ],
)
def test_public_datasets_are_read_whole(shared, show, name, arguments, count):
    status, rows, _ = show(shared / "data" / name, *arguments)

    assert (status, len(rows)) == (0, count)
