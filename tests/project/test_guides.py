"""Each guide's commands, as they are written, do what the guide says."""

import csv
import json
import os
import re
import runpy
import shlex
import shutil
import sys
from pathlib import Path

import pytest
import yaml
from kfp import local
from support import tiny
from support.guides import Guide, execute, pretrain
from support.llama import ollama
from support.processes import ROOT, read_jsonl
from support.rows import turn
from transformers import AutoTokenizer

from kfp_finetune.cli.commands import build_parser
from kfp_finetune.cli.flags import given_settings
from kfp_finetune.data.tokenizer import DEFAULT_TEMPLATE
from kfp_finetune.outcomes.record import outcomes
from kfp_finetune.records import Result, Training
from kfp_finetune.settings import Settings
from kfp_finetune.settings.other_tools import OTHER_NAMES

pytestmark = pytest.mark.slow

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
DESKS = {"advice", "billing", "rentals", "repairs", "returns", "shipping"}
RECORDS = {"result.json", "report.html", "predictions.jsonl"}
WEIGHTS = Path("nightly/model/model.safetensors")


@pytest.fixture(autouse=True)
def clone(tmp_path, monkeypatch):
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="module")
def desk_model(tmp_path_factory):
    files = ("bike_shop.csv", "bike_shop_later.csv")
    tickets = [row for name in files for row in read_csv(ROOT / "examples" / name)]
    turns = {"user": "message", "assistant": "desk"}
    rows = [
        {"messages": [{"role": role, "content": row[column]} for role, column in turns.items()]}
        for row in tickets
    ]
    return pretrain(tmp_path_factory.mktemp("desks"), rows, tiny.CHATML, steps=250)


@pytest.fixture(scope="module")
def reply_model(tmp_path_factory):
    rows = [
        {"messages": [turn("user", row["prompt"]), turn("assistant", row[side])]}
        for row in read_csv(ROOT / "examples/bike_shop_pairs.csv")
        for side in ("chosen", "rejected")
    ]
    endings = ("", "", ";", ";", ";")
    return pretrain(tmp_path_factory.mktemp("replies"), rows, tiny.CHATML, 250, endings)


def read_csv(path):
    with Path(path).open(newline="", encoding="utf-8-sig") as file:
        return list(csv.DictReader(file))


def names(folder):
    return {path.name for path in Path(folder).iterdir()}


def passed(result):
    return {check.name for check in result.checks if check.outcome == "passed"}


def test_classify_tickets(hub, desk_model):
    hub.publish(SMOLLM, desk_model)
    guide = Guide("classify-tickets.md")

    assert [guide.follow("data show")] == guide.blocks("json")

    summary = guide.follow("run")
    result, page = Result.read(Path("desks")), Path("desks/report.html").read_text()
    assert "Succeeded" in summary
    assert names("desks") >= RECORDS | {"model", "adapter"}
    assert passed(result) >= {"macro_f1>=0.7", "f1[billing]>=0.5"}
    assert {each.label for each in result.breakdown.classes} == DESKS
    assert all(f">{heading}</h2>" in page for heading in ("Checks", "Training"))
    assert len(read_jsonl(Path("desks/predictions.jsonl"))) == result.eval_rows

    (evaluate,) = guide.remaining[0]
    assert "It meets accuracy>=0.7." in guide.follow("evaluate")
    later = Result.read(Path("desks-later"))
    assert names("desks-later") >= RECORDS
    assert (later.eval_rows, passed(later)) == (24, {"accuracy>=0.7"})
    assert execute(f"{evaluate} --require 'loss<0.000000001'")[0] == 3

    guide.follow("predict")
    labelled = [(row["id"], row["answer"]) for row in read_csv("labelled.csv")]
    assert labelled == [("1", "shipping"), ("2", "billing")]

    assert guide.follow("chat") == "rentals\n"
    assert guide.remaining == []


def test_call_tools(hub, tmp_path_factory):
    rows = read_jsonl(ROOT / "examples/bike_shop_tools.jsonl")
    hub.publish(SMOLLM, pretrain(tmp_path_factory.mktemp("m"), rows, DEFAULT_TEMPLATE, steps=500))
    guide = Guide("call-tools.md")
    messages, tools = json.loads(guide.blocks("json")[0]), rows[0]["tools"]

    shown = json.loads(guide.follow("data show"))
    assert (rows[0]["messages"], shown["tools"]) == (messages, tools)
    assert shown["messages"][1]["tool_calls"] == [messages[1]["tool_calls"][0]["function"]]
    prepare = f"kfp-finetune data prepare train.jsonl --model hf://{SMOLLM} --output refused"
    assert execute(prepare)[0] == 2

    guide.follow("run")
    result = Result.read(Path("assistant"))
    assert passed(result) >= {"tool_name>=0.8", "tool_call>=0.7"}
    assert {each.name for each in result.breakdown.tools} == {t["function"]["name"] for t in tools}
    assert {line["turn"] for line in read_jsonl(Path("assistant/predictions.jsonl"))} == {0, 1}
    assert "Right arguments" in Path("assistant/report.html").read_text()

    guide.follow("evaluate")
    assert passed(Result.read(Path("assistant-test"))) == {"tool_call>=0.7"}

    guide.follow("predict")
    assert [(row["answer"], row["tool_calls"]) for row in read_jsonl(Path("calls.jsonl"))] == [
        ("", [{"name": "check_stock", "arguments": {"item": "locks"}}]),
        ("", [{"name": "book_repair", "arguments": {"day": "Friday"}}]),
        ("What is your order number?", []),
    ]
    assert guide.remaining == []

    exec(*guide.blocks("python"), server := {})
    tokenizer, parse, reply = server["tokenizer"], server["parse"], server["reply"]
    text = tokenizer.apply_chat_template(messages, tools=tools, tokenize=False)
    signs = {"bos": tokenizer.bos_token, "eos": tokenizer.eos_token, "schemas": json.dumps(tools)}
    for sign, meaning in signs.items():
        text = text.replace(meaning, f"<{sign}>")
    assert [text.removesuffix("\n")] == guide.blocks("text")

    first = reply(messages[:1], tools)
    assert first == messages[1] | {"content": ""}
    last = reply([messages[0], first, messages[2]], tools)
    assert (last["content"][:8], last["tool_calls"]) == ("We have ", [])
    twice = first | {"content": "One moment.", "tool_calls": first["tool_calls"] * 2}
    written = tokenizer.apply_chat_template([twice], tokenize=False)
    assert parse(written.partition("\n")[2].partition(tokenizer.eos_token)[0]) == twice


def test_retrain_nightly(hub, desk_model, webhook, monkeypatch):
    hub.publish(SMOLLM, desk_model)
    monkeypatch.setenv("TEAM_WEBHOOK", webhook.url)
    guide, output = Guide("retrain-nightly.md"), Path("nightly")
    assert guide.blocks("yaml") == [Path("examples/nightly.yaml").read_text().partition("\n")[2]]

    guide.follow("run")
    monday, first_weights = Result.read(output), WEIGHTS.read_bytes()
    assert (monday.status, monday.published_version) == ("succeeded", 1)
    assert "accuracy>=0.5" in passed(monday)

    first, second = guide.follow("versions").splitlines()
    tuesday = Result.read(output)
    assert (tuesday.status, tuesday.published_version) == ("succeeded", 2)
    assert tuesday.settings["init_adapter"] == "published:bike-desks@v1"
    assert tuesday.comparisons[0].against == "the published v1"
    assert WEIGHTS.read_bytes() != first_weights
    assert first.startswith("  bike-desks  v1")
    assert second.startswith("* bike-desks  v2")
    assert "accuracy" in second
    assert "1 new file, 160 more rows since v1" in second

    guide.follow("evaluate")
    compared = Result.read(Path("v2-against-v1"))
    assert compared.tuned.loss < compared.base.loss
    assert compared.comparisons[0].changes[0].prompts == 24

    guide.follow("predict")
    assert {row["answer"] for row in read_jsonl(Path("labelled.jsonl"))} == DESKS

    assert "v1 is current" in guide.follow("rollback")
    assert WEIGHTS.read_bytes() == first_weights

    nights = guide.follow("runs").splitlines()
    assert [line.split()[3] for line in nights] == ["succeeded", "succeeded", "unchanged"]
    assert WEIGHTS.read_bytes() == first_weights
    in_use = Result.parse((output / "previous_result.json").read_bytes(), "")
    assert (Result.read(output).tuned, in_use.tuned) == (tuesday.tuned, monday.tuned)
    (posted,) = webhook.posted
    assert (posted["status"], posted["published_version"]) == ("unchanged", 1)

    ((schedule,),) = guide.remaining
    settings = Settings(**given_settings(build_parser().parse_args(shlex.split(schedule)[1:])))
    assert (settings.name, settings.init_adapter) == ("bike-desks", "published")
    assert settings.dataset.startswith("s3://")
    assert settings.notify_names_a_secret


def compiled_form(guide):
    guide.follow("compile")
    (path,) = Path().glob("*.yaml")
    assert guide.remaining == []
    return next(yaml.safe_load_all(path.read_text()))["root"]["inputDefinitions"]["parameters"]


def test_learn_from_preferences(hub, reply_model):
    hub.publish(SMOLLM, reply_model)
    guide = Guide("learn-from-preferences.md")

    assert [guide.follow("data show")] == guide.blocks("json")

    guide.follow("run")
    assert passed(Result.read(Path("kind"))) >= {
        "preference_accuracy>=0.75",
        "Still writes good answers",
    }

    guide.follow("run")
    assert Result.read(Path("rated")).tuned.metrics["preference_accuracy"] > 0.75
    assert {line["is_good"] for line in read_jsonl(Path("rated/predictions.jsonl"))} == {0, 1}

    form = compiled_form(guide)
    assert (form["training_objective"]["defaultValue"], "beta" in form) == ("dpo", True)


def test_the_chain_continues_the_imitation_and_gates_once(reply_model, tmp_path, store):
    local.init(runner=local.SubprocessRunner(use_venv=False), pipeline_root=str(tmp_path / "kfp"))
    chain = runpy.run_path("examples/sft_then_dpo.py")["sft_then_dpo"]

    chain(model=str(reply_model), dataset=f"{tmp_path}/examples/bike_shop_pairs.csv", name="kind")

    (outcome,) = outcomes(store)
    settings = outcome.result.settings
    first = Training.read(Path(settings["init_adapter"]).parent)
    assert (first.data.objective, settings["training_objective"]) == ("sft", "dpo")
    assert first.data.eval_rows == outcome.result.eval_rows
    assert (outcome.result.published_version, len(store.keys("gates"))) == (1, 1)


def test_learn_from_a_teacher(hub, reply_model, tmp_path):
    tokenizer = AutoTokenizer.from_pretrained(reply_model)
    student = tiny.make_model(tmp_path / "small", tokenizer=tokenizer, vocab_size=len(tokenizer))
    hub.publish(SMOLLM, student)
    hub.publish(SMOLLM.replace("135M", "360M"), reply_model)
    guide = Guide("learn-from-a-teacher.md")

    guide.follow("predict")
    guide.follow("run")

    change = Result.read(Path("student")).comparisons[0].changes[0]
    assert (change.metric, change.outcome) == ("teacher_kl", "better")
    assert 'id="curve-loss"' in Path("student/report.html").read_text()
    assert "teacher" in compiled_form(guide)


def test_learn_from_a_grader(hub, reply_model):
    hub.publish(SMOLLM, reply_model)
    guide = Guide("learn-from-a-grader.md")

    guide.follow("run")

    result = Result.read(Path("brief"))
    assert result.base.metrics["reward"] < 0.5
    assert result.tuned.metrics["reward"] >= 0.9
    assert 'id="samples"' in Path("brief/report.html").read_text()
    assert {"grader", "max_new_tokens"} <= compiled_form(guide).keys()


def test_extract_json(hub, tmp_path_factory):
    rows = []
    for row in read_csv(ROOT / "examples/bike_shop_bookings.csv"):
        message = row.pop("message")
        answer = json.dumps(row | {"count": int(row["count"])})
        rows.append({"messages": [turn("user", message), turn("assistant", answer)]})
    hub.publish(SMOLLM, pretrain(tmp_path_factory.mktemp("json"), rows, tiny.CHATML, steps=400))
    guide = Guide("extract-json.md")

    assert [guide.follow("data show")] == guide.blocks("json")

    guide.follow("run")
    result = Result.read(Path("bookings"))
    assert passed(result) >= {"json_valid>=1", "json_fields>=0.9"}
    assert result.breakdown.fields.keys() == {"bike", "day", "count"}

    guide.follow("predict")
    (row,) = read_jsonl(Path("extracted.jsonl"))
    assert json.loads(row["answer"]) == {"bike": "tandem", "day": "Monday", "count": 2}
    assert guide.remaining == []


def test_run_in_ollama(hub, desk_model, llama_cpp, tmp_path):
    hub.publish(SMOLLM, desk_model)
    guide = Guide("run-in-ollama.md")

    summary = guide.follow("run")
    check = Result.read(Path("desks")).gguf.check
    assert "gguf check" in summary
    assert ">GGUF in q8_0</h2>" in Path("desks/report.html").read_text()
    assert check.same_prompts == check.rows > 0

    with ollama(tmp_path) as server:
        answers = [server.command(*shlex.split(line)[1:]) for line in guide.remaining.pop(0)]
    assert answers[-1].strip() == "rentals"

    assert "q4_k_m: the same prompt tokens in" in guide.follow("export")
    assert names("desks-small/gguf") == {"Modelfile", "model-q4_k_m.gguf"}
    assert guide.remaining == []


def test_your_own_pipeline(hub, desk_model, monkeypatch, store):
    hub.publish(SMOLLM, desk_model)
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    guide = Guide("your-own-pipeline.md")
    assert guide.blocks("python") == [
        Path("examples/own_pipeline.py").read_text().split("\n", 2)[2]
    ]

    ran, _ = (execute(line)[1] for (line,) in guide.remaining)

    assert f"The fine-tune ended as succeeded: {store}/published/cleaned-desks/v1" in ran
    assert "image: registry.example.com/" in Path("cleaned_finetune.yaml").read_text()


def test_coming_from_another_tool(hub, desk_model, capsys):
    hub.publish(SMOLLM, desk_model)
    guide = Guide("coming-from-another-tool.md")

    assert "tools" in json.loads(guide.follow("data show"))
    write, plan = guide.remaining.pop(0)
    capsys.readouterr()
    assert (execute(write)[0], execute(plan)[0]) == (0, 2)
    assert [capsys.readouterr().err] == guide.blocks("text")
    for ours, theirs in re.findall(r"^\| `(\w+)`.*? \|(.*)", guide.text, re.MULTILINE):
        assert {OTHER_NAMES[name] for name in re.findall(r"`(\w+)`", theirs)} == {ours}

    assert "Succeeded" in guide.follow("run")
    assert guide.remaining == []
