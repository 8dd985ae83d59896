"""Publishing versions, also from several runs at once, and rolling them back."""

import json
import random
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import tiny
from support.nights import finish, night, numbers, up_to_the_report
from support.processes import flags, run_command
from support.training import plain_loss

from kfp_finetune.cli import main
from kfp_finetune.storage.versions import VersionHistory


@pytest.mark.slow
def test_four_nights_against_minio(bucket, model, store, tmp_path):
    rows, out = tiny.colour_rows(160), tmp_path / "out"
    labels = [row["completion"] for row in rows]
    random.Random(0).shuffle(labels)
    scrambled = [row | {"completion": label} for row, label in zip(rows, labels, strict=True)]
    given = {"method": "full", "learning_rate": 5e-3, "epochs": 6, "eval_fraction": 0.2}
    given |= {"patience": 0, "generate_samples": 2, "publish_to": f"s3://{bucket.name}/copy"}

    def play(rows):
        uri = bucket.put("rows.jsonl", "".join(json.dumps(row) + "\n" for row in rows).encode())
        done = run_command("run", *flags(model=model, dataset=uri, output=out, **given))
        result = json.loads((out / "result.json").read_text())
        return done, (done.returncode, result["status"], result["published_version"]), result

    first, same, more = play(rows[:80]), play(rows[:80]), play(rows)
    weights = (out / "model/model.safetensors").read_bytes()
    spoiled = play(scrambled)

    assert [each[1] for each in (first, same, more, spoiled)] == [
        (0, "succeeded", 1),
        (0, "unchanged", 1),
        (0, "succeeded", 2),
        (3, "rejected", None),
    ]
    assert "Training" not in same[0].stderr
    assert "Scoring" not in same[0].stderr
    assert more[2]["tuned"]["loss"] <= more[2]["previous"]["loss"]
    # On its own spoiled rows the spoiled model is the better one.
    assert spoiled[2]["tuned"]["loss"] < spoiled[2]["previous"]["loss"]
    assert "the new data contradicts the old" in (out / "report.html").read_text()
    current = store.root / "published" / first[2]["name"] / "current"
    assert current.resolve().name == "v2"
    for place in (current, out):
        assert (place / "model/model.safetensors").read_bytes() == weights
    assert bucket.files.cat(f"{bucket.name}/copy/current") == b"v2"
    assert bucket.files.cat(f"{bucket.name}/copy/v2/model/model.safetensors") == weights
    assert not any("held-out" in name for name in bucket.files.find(f"{bucket.name}/copy"))


def test_a_version_is_linked_not_copied_and_has_its_card(hub, model, dataset, data, store):
    commit = hub.publish("org/m", model)

    result = night(
        "hf://org/m", dataset, prompt_template="```\n# {prompt}", response_column="completion"
    )

    version = store.root / "published/colours/v1"
    (stored,) = store.root.glob("trainings/*/model/model.safetensors")
    assert (version / "model/model.safetensors").samefile(stored)
    assert result.published == str(version)
    card = (version / "README.md").read_text()
    facts = json.loads(card.split("```json\n")[1].removesuffix("```\n"))
    assert facts["inputs"]["model"]["revision"] == commit
    assert facts["inputs"]["dataset"]["fingerprint"] == result.inputs["dataset"].fingerprint
    assert facts["settings"]["learning_rate"] == 1e-2
    assert f"| loss | {result.base.loss:.4f} | {result.tuned.loss:.4f} |" in card
    assert "chat_template_kwargs" not in card


def test_the_card_says_what_a_server_must_pass_and_the_result_counts_lost_rows(tmp_path, store):
    template = "{{ 'Briefly.' if is_terse }}" + tiny.CHATML
    model = tiny.make_model(tmp_path / "model", tokenizer=tiny.make_tokenizer(template))
    long = [{"prompt": "q", "completion": "x" * 99}, {"prompt": "x" * 99, "completion": "a"}]
    dataset = tiny.write_jsonl(tmp_path / "rows.jsonl", [*tiny.colour_rows(20), *long])

    result = night(model, dataset, template_args="is_terse=true", max_length=60)

    card = (store.root / "published/colours/v1/README.md").read_text()
    request = card.split("## Running it")[1].split("```")[1].removeprefix("json")
    assert json.loads(request) == {"chat_template_kwargs": {"is_terse": True}}
    assert (result.cut_rows, sum(result.dropped.values())) == (1, 1)
    assert "1 bad or too long rows were left out" in result.verdict


@pytest.mark.parametrize(
    ("order", "statuses"), [(1, ["succeeded", "succeeded"]), (-1, ["succeeded", "rejected"])]
)
def test_of_two_runs_at_once_the_better_ends_as_current(
    model, dataset, data, store, order, statuses
):
    both = [up_to_the_report(model, dataset, max_steps=steps) for steps in (2, 8)]

    results = [finish(*each) for each in both[::order]]

    assert [result.status for result in results] == statuses
    best = both[1][1].record.best_loss
    assert plain_loss(data, store.root / "published/colours/current/model") == pytest.approx(
        best, rel=1e-4
    )


def test_the_same_model_published_twice_at_once_is_one_version(model, dataset):
    ready = up_to_the_report(model, dataset)

    with ThreadPoolExecutor() as pool:
        statuses = sorted(each.status for each in pool.map(lambda _: finish(*ready), range(3)))

    assert (statuses, numbers()) == (["succeeded", "unchanged", "unchanged"], ([1], 1))


def test_a_step_that_dies_before_the_switch_is_finished_by_the_next(model, dataset, monkeypatch):
    night(model, dataset, max_steps=2)
    with monkeypatch.context() as patched:
        patched.setattr(VersionHistory, "switch", lambda *_: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            night(model, dataset)
    assert numbers() == ([1, 2], 1)

    night(model, dataset)

    assert numbers() == ([1, 2], 2)


@pytest.mark.integration
def test_a_roll_back_holds_until_there_is_a_new_model(model, dataset, capsys):
    for steps in (2, 6):
        night(model, dataset, max_steps=steps)

    assert main(["rollback", "colours"]) == 0

    again = night(model, dataset)
    assert (again.status, numbers()) == ("unchanged", ([1, 2], 1))
    assert "v1 stays current" in again.verdict
    capsys.readouterr()
    assert main(["versions"]) == 0
    assert [line[:13] for line in capsys.readouterr().out.splitlines()] == [
        "* colours  v1",
        "  colours  v2",
    ]
    assert [
        main(["rollback", *words]) for words in (["colours"], ["colors"], ["colours", "v2"])
    ] == [2, 2, 0]
