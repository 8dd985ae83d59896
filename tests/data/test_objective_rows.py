"""Reading pairs, labelled answers and bare prompts."""

import csv
import json

import pytest
from support import objectives, tiny
from support.rows import exchange, turn

from kfp_finetune.data import PreparedData, prepare_dataset
from kfp_finetune.data.held_out import held_out_rows, render_again, selection_sequences
from kfp_finetune.data.tokenizer import load_tokenizer
from kfp_finetune.errors import DataError, SettingsError
from kfp_finetune.settings import DataSettings

ASKED, GOOD, BAD = turn("user", "Hi?"), turn("assistant", "Hello."), turn("assistant", "Go away.")
TEXTS = {"chosen": "Hello.", "rejected": "Go away."}
PAIR = {"messages": [ASKED], "chosen": [GOOD], "rejected": [BAD]}
WHOLE = {"chosen": [ASKED, GOOD], "rejected": [ASKED, BAD]}
LAYOUTS = {
    "TRL, strings": {"prompt": "Hi?", **TEXTS},
    "TRL, turns": {"prompt": [ASKED], "chosen": [GOOD], "rejected": [BAD]},
    "TRL, implicit turns": WHOLE,
    "TRL, implicit strings": {"chosen": "Hi? Hello.", "rejected": "Hi? Go away."},
    "implicit, with an id": {"pair_id": "a1", "chosen": "Hi? Hello.", "rejected": "Hi? Go away."},
    "UltraFeedback": {"prompt": "Hi?", **WHOLE, "score_chosen": 9, "score_rejected": 2},
    "OpenAI": {
        "input": {"messages": [ASKED], "tools": [], "parallel_tool_calls": True},
        "preferred_output": [GOOD],
        "non_preferred_output": [BAD],
    },
    "ShareGPT": {
        "conversations": [{"from": "human", "value": "Hi?"}],
        "chosen": {"from": "gpt", "value": "Hello."},
        "rejected": {"from": "gpt", "value": "Go away."},
    },
    "Axolotl": {"messages": [ASKED], "chosen": GOOD, "rejected": BAD},
    "Orca": {"system": "", "question": "Hi?", **TEXTS},
    "Alpaca": {"instruction": "Hi?", "input": "", **TEXTS},
    "Argilla": {"instruction": "Hi?", "chosen_response": "Hello.", "rejected_response": "Go away."},
    "HH": {name: f"\n\nHuman: Hi?\n\nAssistant: {text}" for name, text in TEXTS.items()},
    "as data show prints it": PAIR,
}


@pytest.fixture
def shown(show, tmp_path):
    def read(rows, *flags):
        return show(tiny.write_jsonl(tmp_path / "rows.jsonl", rows), *flags)

    return read


@pytest.mark.parametrize("flags", [(), ("--training-objective", "simpo")])
@pytest.mark.parametrize("row", LAYOUTS.values(), ids=LAYOUTS)
def test_every_layout_of_pairs_is_read_without_flags(shown, row, flags):
    assert shown([row], *flags)[:2] == (0, [PAIR])


@pytest.mark.parametrize("row", LAYOUTS.values(), ids=LAYOUTS)
def test_a_pair_in_csv_is_the_same_pair(show, tmp_path, row):
    with (tmp_path / "rows.csv").open("w", newline="") as file:
        cells = [cell if isinstance(cell, str) else json.dumps(cell) for cell in row.values()]
        csv.writer(file).writerows([row, cells, cells])

    assert show(tmp_path / "rows.csv")[:2] == (0, [PAIR, PAIR])


def test_earlier_turns_are_context_and_a_shared_opening_stays_in_both_answers(shown):
    start = "\n\nHuman: Hi?\n\nAssistant: Hello.\n\nHuman: Why?\n\nAssistant: Well, "

    _, (pair,), _ = shown([{"chosen": f"{start}yes.", "rejected": f"{start}no."}])

    assert pair == {
        "messages": [ASKED, GOOD | {"weight": 0}, turn("user", "Why?")],
        "chosen": [turn("assistant", "Well, yes.")],
        "rejected": [turn("assistant", "Well, no.")],
    }


def test_the_system_prompt_the_history_and_the_tools_belong_to_the_prompt(shown):
    tools = [{"type": "function", "function": {"name": "f", "parameters": {}}}]
    row = {"system": "Be kind.", "question": "Hi?", "history": [["a", "b"]], "tools": tools}

    _, (pair,), _ = shown([row | TEXTS])

    earlier = [turn("system", "Be kind."), turn("user", "a"), turn("assistant", "b", weight=0)]
    assert pair == PAIR | {"messages": [*earlier, ASKED], "tools": tools}


@pytest.mark.parametrize(
    ("row", "flags"),
    [
        ({"q": "Hi?", **TEXTS}, []),
        ({"q": "Hi?", "a": "Hello.", "rejected": "Go away."}, ["--response-column=a"]),
        (
            {"q": "Hi?", "a": "Hello.", "b": "Go away."},
            ["--response-column=a", "--extra-columns=rejected=b"],
        ),
    ],
)
def test_the_columns_of_a_pair_can_be_named(shown, row, flags):
    assert shown([row], "--training-objective=dpo", "--prompt-column=q", *flags)[:2] == (0, [PAIR])


def test_auto_imitates_whatever_has_an_answer_of_its_own_and_sft_the_chosen_one(shown):
    both = {"instruction": "Hi?", "output": "Hey.", **TEXTS}

    assert shown([both])[1] == [exchange("Hi?", "Hey.")]
    assert shown([both], "--training-objective=dpo")[1] == [PAIR]
    assert shown([WHOLE], "--training-objective=sft")[1] == [exchange("Hi?", "Hello.")]


def test_a_pair_of_equal_answers_is_left_out(shown):
    same = [{"prompt": "Hi?", "chosen": "a", "rejected": "a"}, WHOLE | {"rejected": [ASKED, GOOD]}]

    assert shown([*same, WHOLE])[:2] == (0, [PAIR])


@pytest.mark.parametrize(
    ("row", "objective", "cause"),
    [
        ({"prompt": "a", "completion": "b"}, "dpo", "no pair"),
        (WHOLE | {"rejected": [turn("user", "Other?"), BAD]}, "dpo", "different prompts"),
        ({"prompt": "Hi?", "chosen": "a", "rejected": ""}, "dpo", "(rejected) is empty"),
        ({"topic": "Hi?", **TEXTS}, "dpo", "--prompt-column"),
        (
            {"ticket": "Hi?", "chosen": "Dear Al, yes", "rejected": "Dear Al, no"},
            "auto",
            "dpo --pr",
        ),
        ({"prompt": "a", "completion": "b"}, "kto", "feedback=COLUMN"),
        ({"prompt": "a", "completion": "b", "label": "meh"}, "kto", "--good-label"),
        ({"colour": "a", "size": "b"}, "grpo", "--prompt-column"),
    ],
)
def test_a_row_that_does_not_suit_the_objective_is_refused(shown, row, objective, cause):
    status, _, error = shown([row], f"--training-objective={objective}")

    assert (status, cause in error) == (2, True), error


@pytest.mark.parametrize(
    ("column", "up", "down", "flags"),
    [
        ("label", True, False, []),
        ("label", 1, 0, []),
        ("kto_tag", "true", "false", []),
        ("thumbs_down", False, True, []),
        (
            "mark",
            "Fully right",
            "Generic",
            ["--extra-columns=feedback=mark", "--good-label=fully right"],
        ),
    ],
)
def test_kto_keeps_both_kinds_of_answer_with_their_label(shown, column, up, down, flags):
    votes = {"Hello.": up, "Go away.": down, "Unrated.": None}
    rows = [{"prompt": "Hi?", "completion": text, column: vote} for text, vote in votes.items()]

    assert shown(rows, "--training-objective=kto", *flags)[1] == [
        {"messages": [ASKED, GOOD], "label": True},
        {"messages": [ASKED, BAD], "label": False},
    ]
    assert [row["messages"][1] for row in shown(rows[:2], *flags)[1]] == [GOOD]


def test_grpo_takes_prompts_with_or_without_a_reference(shown):
    rows = [
        {"prompt": "Hi?"},
        {"question": "Hi?", "answer": "Hello."},
        {"question": "Hi?", "answer": ""},
        {"messages": [ASKED, GOOD, ASKED]},
    ]

    assert shown(rows, "--training-objective=grpo")[1] == [
        {"prompt": [ASKED]},
        exchange("Hi?", "Hello."),
        {"prompt": [ASKED]},
        {"prompt": [ASKED, GOOD | {"weight": 0}, ASKED]},
    ]


def test_both_answers_are_stored_after_the_prompt_that_inference_gives(model, tmp_path):
    data = objectives.prepared("auto", model, tmp_path)

    tokenizer, wanted = load_tokenizer(model), {r["prompt"]: r for r in objectives.pair_rows()}
    assert data.report.objective == "dpo"
    assert data.report.train_rows + data.report.eval_rows == len(wanted)
    for row in [*data.train, *data.eval]:
        question = tokenizer.decode(row.prompt).split("\n")[1].removesuffix("<|im_end|>")
        asked = [turn("user", question)]
        prompt = tokenizer.apply_chat_template(asked, add_generation_prompt=True)["input_ids"]
        for side, name in ((row, "chosen"), (row.rejected, "rejected")):
            assert side.prompt.tolist() == prompt
            assert tokenizer.decode(side.ids[side.learned]) == f"{wanted[question][name]}<|im_end|>"


def test_supervised_training_on_the_chosen_answers_holds_out_the_same_prompts(model, tmp_path):
    sides = (objectives.prepared(name, model, tmp_path) for name in ("sft", "dpo"))

    first, second = ([row.prompt_id for row in held_out_rows(data)] for data in sides)

    assert first == second
    assert len(first) > 5


@pytest.mark.parametrize("objective", ["dpo", "kto", "grpo"])
def test_held_out_rows_can_be_given_to_a_model_with_another_prompt(
    model, tmp_path, store, objective
):
    data = objectives.prepared(objective, model, tmp_path)
    direct = objectives.prepared(objective, model, tmp_path, system_prompt="Hi.")

    again = PreparedData(render_again(data.folder, model, DataSettings(system_prompt="Hi."), store))

    assert again.report.objective == objective
    assert (again.folder / "eval/00000.arrow").read_bytes() == (
        direct.folder / "eval/00000.arrow"
    ).read_bytes()


def test_data_that_an_objective_could_not_be_judged_on_is_refused(model, tmp_path):
    mixed = [*objectives.pair_rows(8), *tiny.colour_rows(8)]
    with pytest.raises(DataError, match=r"8 rows are pairs .* and 8 are not"):
        objectives.prepared("auto", model, tmp_path, rows=mixed)
    liked = [row | {"label": True} for row in tiny.colour_rows()]
    with pytest.raises(DataError, match="training rows have a thumbs-up, and kto needs both"):
        objectives.prepared("kto", model, tmp_path, rows=liked)
    with pytest.raises(SettingsError, match="cannot use train_on_input"):
        DataSettings(training_objective="dpo", train_on_input=True)


def test_distill_says_how_to_get_answers_for_bare_prompts(model, tmp_path):
    with pytest.raises(DataError, match="kfp-finetune predict --model TEACHER"):
        objectives.prepared("distill", model, tmp_path, rows=objectives.rows_for("grpo"))
    with pytest.raises(SettingsError, match="kfp-finetune predict --model TEACHER"):
        DataSettings(training_objective="distill", prompt_column="message")


def test_a_pair_after_several_turns_is_never_read_as_those_turns_alone(shown):
    turns = [ASKED, BAD, ASKED]
    row = {"messages": turns, "chosen_response": "Hello.", "rejected_response": "Go away."}
    whole = {"q": "Hi?", "chosen": [*turns, GOOD], "rejected": [*turns, BAD]}

    assert shown([row])[1] == [PAIR | {"messages": [ASKED, BAD | {"weight": 0}, ASKED]}]
    status, _, error = shown([whole], "--training-objective=dpo", "--prompt-column=q")
    assert (status, "earlier turns" in error) == (2, True)


def test_a_prompt_for_a_grader_is_dropped_and_never_cut(model, tmp_path):
    rows = [{"prompt": f"{i:02} " + "x" * (i % 2 * 20)} for i in range(40)]
    longest = objectives.prepared("grpo", model, tmp_path, rows=rows).report.longest_row

    report = objectives.prepared("grpo", model, tmp_path, rows=rows, max_length=longest - 3).report

    assert (report.cut_rows, report.too_long_rows) == (0, 20)


def test_held_out_labels_are_divided_only_if_each_part_has_both(model, tmp_path):
    def selection(bad):
        rows = [{"prompt": f"{i}?", "completion": "a", "label": i >= bad} for i in range(320)]
        held_out = tiny.write_jsonl(tmp_path / "held_out.jsonl", rows)
        path = tiny.write_jsonl(tmp_path / "rows.jsonl", objectives.labelled_rows())
        settings = DataSettings(training_objective="kto")
        return selection_sequences(prepare_dataset(path, model, settings, eval_dataset=held_out))

    assert selection(bad=1) is None
    assert 80 < len(selection(bad=100)) < 135
