"""Benchmarks on local tasks, against lm-eval with its own Transformers model."""

import importlib.metadata
import shutil

import datasets
import pytest
import yaml
from support import nights, reference, tiny
from support.training import run

from kfp_finetune.data.tokenizer import load_tokenizer
from kfp_finetune.errors import MetricError, SettingsError
from kfp_finetune.evaluation import benchmarks
from kfp_finetune.evaluation.benchmarks import run_benchmarks
from kfp_finetune.metrics.benchmark import Benchmark, check_benchmarks
from kfp_finetune.records import Result
from kfp_finetune.runs.comparison import evaluate_model
from kfp_finetune.runs.start import start_run
from kfp_finetune.settings import EvaluationSettings, LaunchSettings, MetricSettings, Settings
from kfp_finetune.storage import download_model

COLOURS = list(tiny.COLOURS.values())
ROWS = [row | {"label": COLOURS.index(row["completion"])} for row in tiny.colour_rows(112)[100:]]
CODE = "def wrong(doc, results):\n    return {'misses': float(results[0] != doc['completion'])}\n"


def mean(metric, higher_is_better=True):
    return {"metric": metric, "aggregation": "mean", "higher_is_better": higher_is_better}


def regex(name, pattern):
    steps = [{"function": "regex", "regex_pattern": pattern}, {"function": "take_first"}]
    return {"name": name, "filter": steps}


GENERATING = {
    "output_type": "generate_until",
    "generation_kwargs": {"until": ["\n", "ue"], "max_gen_toks": 6},
}
CHOOSING = {
    "output_type": "multiple_choice",
    "doc_to_choice": COLOURS,
    "doc_to_target": "label",
    "metric_list": [mean("acc"), mean("acc_norm")],
}
TASKS = {
    "say": GENERATING | {
        "metric_list": [mean("exact_match"), {"metric": "chrf"}],
        "filter_list": [regex("whole", "(.+)"), regex("word", "(gre|bla)")],
    },
    "miss": GENERATING | {"process_results": "CODE", "metric_list": [mean("misses", False)]},
    "pick": CHOOSING,
    "shots": CHOOSING | {"num_fewshot": 2, "fewshot_split": "test", "description": "Be brief."},
    "likely": {
        "output_type": "loglikelihood",
        "gen_prefix": "{{completion}}",
        "doc_to_target": "<|im_end|>",
        "metric_list": [{"metric": "perplexity"}, mean("acc")],
    },
    "text": {"output_type": "loglikelihood_rolling", "metric_list": [{"metric": "bits_per_byte"}]},
}  # fmt: skip
GROUP = {"group": "both", "task": ["pick", "shots"], "aggregate_metric_list": [{"metric": "acc"}]}


def write_task(folder, name, **changes):
    folder.mkdir(exist_ok=True)
    tiny.write_jsonl(folder / "rows.jsonl", ROWS)
    (folder / "code.py").write_text(CODE)
    config = {
        "task": name,
        "dataset_path": "json",
        "dataset_kwargs": {
            "data_files": {"test": "rows.jsonl"},
            "cache_dir": str(folder / ".cache"),
        },
        "test_split": "test",
        "doc_to_text": "{{prompt}}",
        "doc_to_target": "{{completion}}",
        "target_delimiter": "",
    }
    text = yaml.safe_dump(config | TASKS.get(name, {}) | changes)
    (folder / f"{name}.yaml").write_text(text.replace("CODE", "!function code.wrong"))
    return str(folder / f"{name}.yaml")


@pytest.fixture(scope="module")
def tasks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tasks")
    for name in TASKS:
        write_task(folder, name)
    (folder / "both.yaml").write_text(yaml.safe_dump(GROUP))
    return folder


@pytest.fixture(scope="module")
def trained(model, data, session_store):
    return run(model, data, session_store, max_steps=80, learning_rate=2e-2, patience=0)


@pytest.fixture
def jobs(monkeypatch):
    """The benchmarks that each job was given."""
    given, real = [], benchmarks.run_task

    def run_task(task, *others):
        given.append(task.benchmarks)
        real(task, *others)

    monkeypatch.setattr(benchmarks, "run_task", run_task)
    return given


def compare(model, tuned, *specs, compute=None, **options):
    settings = MetricSettings(benchmarks=list(map(str, specs)))
    return run_benchmarks(model, tuned, settings, compute, **options)


def figures(comparison, side):
    return {each.metric: getattr(each, side) for each in comparison.changes}


def by_lm_eval(model, tasks):
    from lm_eval import simple_evaluate
    from lm_eval.models.huggingface import HFLM
    from lm_eval.tasks import TaskManager

    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tasks)
        patch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
        patch.setattr("lm_eval.evaluator.add_env_info", lambda results: None)  # It takes seconds.
        results = simple_evaluate(
            model=HFLM(reference.load(model), tokenizer=load_tokenizer(model)),
            tasks=["both", "say", "miss", "likely", "text"],
            task_manager=TaskManager(include_path=tasks, include_defaults=False),
            apply_chat_template=True,
            bootstrap_iters=0,
        )["results"]
    return {
        f"{task}/{key}".replace(",none", "").replace(",whole", "").replace(",", "/"): value
        for task, own in results.items()
        for key, value in own.items()
        if "," in key and "stderr" not in key
    }


@pytest.mark.integration
def test_every_kind_of_task_has_lm_evals_own_figures(model, trained, tasks, session_store):
    found = compare(model, trained.model, tasks, store=session_store)

    assert (found.rows, found.error) == ("benchmarks", "")
    assert figures(found, "before") == pytest.approx(by_lm_eval(model, tasks), rel=1e-4)
    assert figures(found, "after") == pytest.approx(by_lm_eval(trained.model, tasks), rel=1e-4)
    changes = {each.metric: each for each in found.changes}
    for name in ("say/exact_match", "miss/misses", "pick/acc", "likely/acc"):
        assert (changes[name].outcome, changes[name].prompts) == ("better", 12), name
    assert changes["miss/misses"].high < 0 < changes["say/exact_match"].low
    assert changes["both/acc"].prompts == 24
    assert changes["both/acc"].low is not None
    for name in ("say/chrf", "likely/perplexity", "text/bits_per_byte"):
        assert (changes[name].outcome, changes[name].low) == ("cannot tell", None), name


@pytest.mark.integration
@pytest.mark.parametrize("parallelism", ["ddp", "fsdp"])
def test_an_adapter_on_two_ranks_scores_as_its_merged_model_on_one(
    model, trained, tasks, session_store, forked_ranks, parallelism
):
    compute, launch = EvaluationSettings(parallelism=parallelism), LaunchSettings(procs_per_node=2)

    two = compare(model, trained.adapter, tasks, compute=compute, launch=launch)

    one = compare(model, trained.model, tasks, store=session_store)
    assert len(forked_ranks) == 2
    for side in ("before", "after"):
        assert figures(two, side) == pytest.approx(figures(one, side), rel=1e-3)


def test_only_what_has_changed_is_run_and_nothing_goes_online(model, tmp_path, jobs):
    pick, miss = (write_task(tmp_path / name, name) for name in ("pick", "miss"))
    first = compare(model, None, pick)

    assert compare(model, None, pick) == first
    compare(model, None, pick, miss)
    tiny.write_jsonl(tmp_path / "pick/rows.jsonl", ROWS[:5])
    assert compare(model, None, pick, miss).changes[0].prompts == 5
    # Python takes a file of the same size, written in the same second, for the one it has compiled.
    (tmp_path / "miss/code.py").write_text(CODE.replace("!=", " == "))
    assert figures(compare(model, None, pick, miss), "after")["miss/misses"] == 0

    assert jobs == [[pick], [miss], [pick], [miss]]


@pytest.mark.integration
def test_a_downloaded_base_needs_the_hub_no_more(model, hub, tmp_path):
    hub.publish("org/base", model)
    base = download_model("hf://org/base").path
    hub.failures = 1000

    assert compare(base, model, write_task(tmp_path / "tasks", "likely")).changes
    assert hub.failures == 1000


@pytest.mark.integration
def test_both_models_get_the_template_variables_of_the_export(tmp_path, bucket):
    template = "{{ greeting }}" + tiny.CHATML
    base = tiny.make_model(tmp_path / "base", tokenizer=tiny.make_tokenizer(template))
    export = shutil.copytree(base, tmp_path / "export")
    (export / "serving.json").write_text('{"chat_template_kwargs": {"greeting": "Hello"}}')
    fixed = tiny.make_model(
        tmp_path / "fixed", tokenizer=tiny.make_tokenizer(f"Hello{tiny.CHATML}")
    )
    likely = write_task(tmp_path / "tasks", "likely")

    bucket.files.put(str(export), f"{bucket.name}/export", recursive=True)

    found = compare(base, f"s3://{bucket.name}/export", likely)

    expected = figures(compare(fixed, None, likely), "after")
    assert figures(found, "before") == figures(found, "after") == expected
    assert expected != figures(compare(base, None, likely), "after")


@pytest.mark.integration
def test_a_stored_score_on_other_documents_is_made_again(model, trained, tmp_path, monkeypatch):
    monkeypatch.setattr(Benchmark, "fingerprint", lambda self: "as for a dataset on the Hub")
    pick = write_task(tmp_path, "pick")
    compare(model, None, pick)
    tiny.write_jsonl(tmp_path / "rows.jsonl", ROWS[:5])

    found = compare(model, trained.model, pick)

    assert (found.error, found.changes[0].prompts) == ("", 5)


@pytest.mark.integration
def test_a_failing_benchmark_costs_no_model_unless_it_is_required(model, dataset, tmp_path, jobs):
    pick = write_task(tmp_path, "pick")
    broken = write_task(tmp_path, "miss", doc_to_text="{{no_such_column}}")

    result = nights.night(model, dataset, benchmarks=[broken, pick], require="pick/acc>=0")

    assert result.status == "succeeded"
    assert "no_such_column" in result.metric_errors["benchmarks"]
    (found,) = (each for each in result.comparisons if each.rows == "benchmarks")
    assert figures(found, "before").items() <= result.base.metrics.items()
    assert figures(found, "after").items() <= result.tuned.metrics.items()
    assert list(figures(found, "after")) == ["pick/acc", "pick/acc_norm"]
    with pytest.raises(MetricError, match=r"require has miss/misses.*no_such_column"):
        nights.night(model, dataset, benchmarks=[broken, pick], require="miss/misses<1")
    assert jobs == [[broken, pick], [pick], [broken]]


@pytest.mark.integration
def test_a_floor_rejects_and_an_unchanged_night_runs_nothing(model, dataset, tmp_path, jobs):
    pick = write_task(tmp_path, "pick")

    results = [
        nights.night(model, dataset, benchmarks=pick, require=floor)
        for floor in ("pick/acc>1", "pick/acc>=0", "pick/acc>=0")
    ]

    assert [each.status for each in results] == ["rejected", "succeeded", "unchanged"]
    assert "require demands pick/acc>1" in results[0].verdict
    assert len(jobs) == 2


@pytest.mark.integration
def test_evaluate_has_them_for_one_model_or_two(model, dataset, trained, tasks, jobs):
    given = {"benchmarks": str(tasks / "pick.yaml"), "generate_samples": 0}

    two = Result.read(evaluate_model(trained.adapter, dataset, against=model, **given))
    one = Result.read(evaluate_model(model, dataset, require="pick/acc>0.9", **given))

    assert two.tuned.metrics["pick/acc"] > two.base.metrics["pick/acc"]
    assert two.comparisons[-1].changes[0].outcome == "better"
    assert (one.status, one.comparisons) == ("rejected", [])
    assert one.tuned.metrics["pick/acc"] == two.base.metrics["pick/acc"]
    assert len(jobs) == 2


def test_another_machine_finds_the_scores_in_a_bucket(
    model, trained, tasks, bucket, monkeypatch, tmp_path, jobs
):
    monkeypatch.setenv("KFP_FINETUNE_STORE", f"s3://{bucket.name}/store")
    found = []

    for machine in "ab":
        monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / machine))
        found.append(compare(model, trained.adapter, tasks / "both.yaml"))

    assert found[0] == found[1]
    assert (found[0].changes[0].metric, len(jobs)) == ("both/acc", 2)


def test_a_job_that_fails_is_only_reported(model, tmp_path):
    too_small = EvaluationSettings(device_memory=1e-6)

    found = compare(model, None, write_task(tmp_path, "pick"), compute=too_small)

    assert not found.changes
    assert "pick.yaml failed" in found.error


@pytest.mark.parametrize(
    ("changes", "given", "message"),
    [
        ({}, {"benchmarks": "absent.yaml"}, "absent.yaml cannot be read"),
        ({}, {"require": "pik/acc>0"}, "pik is no task of benchmarks. Did you mean pick"),
        ({}, {"require": "pick/f1>0"}, "pick has only acc, acc_norm"),
        ({}, {"require": "pick/acc>0", "benchmarks": []}, "Name its task in benchmarks"),
        ({"task": None}, {}, "names a task or a group"),
        ({"unsafe_code": True}, {}, "runs the code that a model writes"),
        ({"generation_kwargs": {"do_sample": True}}, {}, "samples its answers"),
        ({"dataset_kwargs": {"data_files": "gone.jsonl"}}, {}, "gone.jsonl, which is not there"),
    ],
)
def test_what_cannot_run_is_refused_at_the_start(model, dataset, tmp_path, changes, given, message):
    given = {"benchmarks": write_task(tmp_path / "tasks", "pick", **changes)} | given

    with pytest.raises(SettingsError, match=message):
        start_run(Settings(model=model, dataset=dataset, output=tmp_path / "out", **given))


def test_a_missing_extra_is_named(store, monkeypatch):
    def version(name):
        raise importlib.metadata.PackageNotFoundError(name)

    monkeypatch.setattr(importlib.metadata, "version", version)

    check_benchmarks([], [], store)
    with pytest.raises(SettingsError, match=r"\[benchmarks\].*EXTRAS=benchmarks"):
        check_benchmarks(["arc_easy"], [], store)


@pytest.mark.slow
def test_lm_evals_own_tasks_groups_and_tags_are_known_without_their_data(store):
    floors = ["gsm8k/exact_match/flexible-extract", "mmlu/acc", "mmlu_anatomy/acc", "arc_easy/acc"]

    check_benchmarks(["gsm8k", "mmlu", "ai2_arc"], floors, store)
    with pytest.raises(SettingsError, match=r"no such task\. Did you mean hellaswag"):
        check_benchmarks(["helaswag"], [], store)
