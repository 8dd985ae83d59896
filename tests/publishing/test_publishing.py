"""The gate, versions, their copies, and what the store forgets."""

import itertools
import json
import random
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import tiny
from support.nights import finish, night, up_to_the_report
from support.processes import flags, run_command
from support.training import plain_loss, run

from kfp_finetune.cli import main
from kfp_finetune.errors import SettingsError, SourceError, StoppedError
from kfp_finetune.publishing import retention
from kfp_finetune.storage import open_store
from kfp_finetune.storage.versions import VersionHistory
from kfp_finetune.training import step


def numbers(line="colours"):
    return [version.number for version in VersionHistory(line).versions()], VersionHistory(
        line
    ).current().number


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


@pytest.mark.parametrize("export", ["both", "adapter"])
def test_a_worse_model_is_rejected_each_time_without_training_again(
    model, dataset, data, monkeypatch, export
):
    better = night(model, dataset, export=export)
    worse = night(model, dataset, max_steps=2)
    monkeypatch.setattr(step, "run_task", lambda *_: pytest.fail("it was trained again"))

    again = night(model, dataset, max_steps=2)

    assert (worse.status, again.status, numbers()) == ("rejected", "rejected", ([1], 1))
    assert "worse than the published v1" in again.verdict
    assert again.previous.loss == pytest.approx(better.tuned.loss, rel=1e-4)
    assert night(model, dataset, max_steps=2, compare_published=False).published_version == 2


def test_rejected_nights_cost_no_version_and_not_the_current_ones_training(
    model, dataset, monkeypatch
):
    for steps in (4, 8):
        night(model, dataset, max_steps=steps)
    for steps in (1, 2, 3):
        assert night(model, dataset, max_steps=steps, keep_versions=1).status == "rejected"
    monkeypatch.setattr(step, "run_task", lambda *_: pytest.fail("it was trained again"))

    assert (night(model, dataset, max_steps=8).status, numbers()) == ("unchanged", ([1, 2], 2))


def test_wrong_labels_are_rejected_also_when_the_file_is_read_otherwise(model, dataset, tmp_path):
    rows = [
        a | {"completion": b["completion"]} for a, b in itertools.pairwise(tiny.colour_rows(65))
    ]
    given = {"method": "full", "max_steps": 60, "patience": 0}
    night(model, dataset, **given)

    wrong = night(model, tiny.write_jsonl(tmp_path / "a.jsonl", rows), on_bad_row="skip", **given)

    assert (wrong.status, numbers()) == ("rejected", ([1], 1))
    assert "contradicts" in wrong.verdict


def test_a_version_is_linked_not_copied_and_has_its_card(hub, model, dataset, data, store):
    commit = hub.publish("org/m", model)

    result = night("hf://org/m", dataset, system_prompt="```\n# not a heading")

    version = store.root / "published/colours/v1"
    (stored,) = store.root.glob("trainings/*/model/model.safetensors")
    assert (version / "model/model.safetensors").samefile(stored)
    assert result.published == str(version)
    card = (version / "README.md").read_text()
    facts = json.loads(card.split("````json\n")[1].removesuffix("````\n"))
    assert facts["inputs"]["model"]["revision"] == commit
    assert facts["inputs"]["dataset"]["fingerprint"] == result.inputs["dataset"].fingerprint
    assert facts["settings"]["learning_rate"] == 1e-2
    assert f"| loss | {result.base.loss:.4f} | {result.tuned.loss:.4f} |" in card


def test_forgetting_beyond_the_tolerance_is_rejected(model, dataset, tmp_path):
    skills = [{"text": f"{i} plus {i} is {2 * i}"} for i in range(9)]
    given = {"guard_dataset": tiny.write_jsonl(tmp_path / "guard.jsonl", skills), "method": "full"}

    strict, lenient = (
        night(model, dataset, max_steps=30, max_forgetting=x, **given) for x in (0, 9)
    )

    assert (strict.status, lenient.status) == ("rejected", "succeeded")
    assert f"rose from {strict.guard['base']:.4f} to {strict.guard['tuned']:.4f}" in strict.verdict
    with pytest.raises(SourceError, match="There is no dataset"):
        night(model, dataset, guard_dataset=tmp_path / "none.jsonl")


def test_the_gate_can_go_by_the_users_own_metric(model, dataset, tmp_path):
    (tmp_path / "mine.py").write_text(
        "def length(prompts, answers, references):\n"
        "    assert all('colour' in prompt for prompt in prompts) and references[0].isalpha()\n"
        "    return sum(map(len, answers))\n"
    )
    given = {"method": "full", "max_steps": 40, "generate_samples": 3}

    longer, shorter = (
        night(model, dataset, gate_metric=f"{way}{tmp_path}/mine.py:length", **given)
        for way in ("", "min:")
    )

    assert (longer.status, shorter.status) == ("rejected", "succeeded")
    assert shorter.tuned.metrics["length"] < shorter.base.metrics["length"]
    with pytest.raises(SettingsError, match="Cannot load the metric"):
        night(model, dataset, gate_metric="no_such_module:f", **given)


def test_a_model_with_another_vocabulary_is_not_compared_by_guesswork(model, dataset, tmp_path):
    night(model, dataset)

    other = night(tiny.make_model(tmp_path, tokenizer=tiny.make_tokenizer(None)), dataset)

    assert (other.status, numbers()) == ("rejected", ([1], 1))
    assert "cannot be compared with the published v1" in other.verdict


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


def entries(store):
    return sorted(name.partition("/")[0] for name in retention.all_uses(store))


@pytest.mark.parametrize("in_bucket", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_nightly_runs_keep_the_store_at_one_size_and_spare_what_others_use(
    request, model, data, tmp_path, monkeypatch, in_bucket
):
    if in_bucket:
        monkeypatch.setenv("KFP_FINETUNE_STORE", f"s3://{request.getfixturevalue('bucket').name}/s")
        monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    store, sizes = open_store(), []
    mine = run(model, data, max_steps=1).folder
    for count in range(40, 45):
        dataset = tiny.write_jsonl(tmp_path / "rows.jsonl", tiny.colour_rows(count))
        night(model, dataset, max_steps=2, keep_versions=2, compare_published=False)
        VersionHistory("colours").pin("a-service", 1)
        sizes.append(entries(store))

    assert sizes[1] == sizes[2] == sizes[4]
    assert sizes[4].count("trainings") == 3
    assert numbers() == ([1, 4, 5], 5)
    assert store.is_intact(mine)
    assert plain_loss(data, VersionHistory("colours").open(1) / "model") < plain_loss(data, model)
    assert night(model, dataset, max_steps=1).previous


def test_prune_deletes_only_what_is_old_and_not_in_use(
    model, dataset, data, store, interrupt, monkeypatch
):
    night(model, dataset)
    published = set(retention.all_uses(store))
    old = store.entry_name(run(model, data, max_steps=1).folder)
    interrupt(2)
    with pytest.raises(StoppedError):
        run(model, data)
    (interrupted,) = store.unfinished()
    assert retention.prune(store, 0) == []
    later = time.time() + 40 * retention.DAY
    monkeypatch.setattr(time, "time", lambda: later)

    with store.locked(store.root / interrupted):
        assert retention.prune(store, 30, dry_run=True) == retention.prune(store, 30) == [old]
    assert retention.prune(store, 30) == [interrupted]

    assert set(retention.all_uses(store)) == published
    assert night(model, dataset).status == "unchanged"


def test_an_entry_that_is_asked_for_while_it_is_being_deleted_stays(store):
    entry = store.entry("models", {}, lambda folder: (folder / "a").touch())
    (last,) = retention.all_uses(store).values()
    store.find("models", {})

    assert not retention.discard(store, store.entry_name(entry), last)

    assert store.find("models", {}) == entry


def test_a_copy_on_the_hub_is_private_tagged_and_made_again_after_a_refusal(
    hub, model, dataset, monkeypatch
):
    monkeypatch.setenv("HF_TOKEN", "hf_may-only-read")
    with pytest.raises(SourceError, match="Set HF_TOKEN to a token that may"):
        night(model, dataset, publish_to="hf://org/tuned")
    monkeypatch.setenv("HF_TOKEN", "hf_may-write")

    night(model, dataset, publish_to="hf://org/tuned")
    night(model, dataset, publish_to="hf://org/tuned", method="full", compare_published=False)

    first, second = (hub.files("org/tuned", ref) for ref in ("v1", "main"))
    assert hub.repositories["org/tuned"].private
    assert {"README.md", "config.json", "adapter/adapter_model.safetensors"} <= first.keys()
    assert (
        second["model.safetensors"]
        == (VersionHistory("colours").folder(2) / "model/model.safetensors").read_bytes()
    )
    assert not any(
        name.endswith(("adapter_model.safetensors", ".arrow", ".html")) for name in second
    )
