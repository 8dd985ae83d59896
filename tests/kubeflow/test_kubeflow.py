"""The pipelines on an installed Kubeflow, with its own operators. The longest tests come first."""

import os
import re
import uuid
from datetime import UTC, datetime, timedelta

import pytest
from kfp import dsl
from support import own_pipeline
from support.kfp_server import look_too_early
from support.kubeflow import TOKEN
from support.model_registry import registered
from support.processes import flags, wait_until
from support.tiny import colour_rows, write_jsonl
from support.volume import MOUNT

from kfp_finetune import components
from kfp_finetune.cli import main
from kfp_finetune.client.cluster_run import ClusterRun
from kfp_finetune.errors import JobError, TerminatedError
from kfp_finetune.launch.kinds import KINDS
from kfp_finetune.pipelines import FOR_A_SITE, Site, compile_pipeline, evaluate_on
from kfp_finetune.settings import Settings

AWKWARD = '$$ $(HF_TOKEN) $(KFP_POD_NAME) {{workflow.name}} [[RunUUID]] "é" \\ python3'
IN_THE_STEP = {"job_kind": "local"}


def logs_of(kubeflow, run_id):
    names = (pod["metadata"]["name"] for pod in kubeflow.pods(run_id))
    return "".join(
        kubeflow.space.kubectl("logs", name, "-c", "main", check=False) for name in names
    )


def test_a_run_gives_its_result_and_a_rejected_one_its_rejection(
    kubeflow, team, outcome_of, capsys
):
    settings = team.settings | {"notify": team.webhook(), "system_prompt": AWKWARD}
    settings |= {"job_kind": "job", "num_nodes": 2}
    where = flags(
        host=kubeflow.hosts[0], namespace=kubeflow.space.name, pipeline_image=kubeflow.image
    )

    status = main(["submit", "--follow", *where, *flags(**settings)])

    printed = capsys.readouterr()
    assert status == 0, printed.err
    run = ClusterRun(kubeflow.client()._server, printed.out.split()[0], Settings(**settings))
    result = outcome_of(run, "succeeded").result
    assert result.model_dump(mode="json") == team.volume.json(f"outputs/{team.name}/result.json")
    assert f"{result.tuned.loss:.4f}" in printed.out
    assert (result.status, result.published_version) == ("succeeded", 1)
    assert result.settings["system_prompt"] == AWKWARD
    assert len(kubeflow.pods(run.id)) <= 18
    assert kubeflow.jobs(run.id) == []
    assert "on 2 ranks" in (log := logs_of(kubeflow, run.id))
    assert TOKEN not in log

    rejected = kubeflow.client(-1).train(**settings, min_improvement=0.999).wait(1500)

    assert (rejected.state, rejected.result.status) == ("rejected", "rejected")
    assert outcome_of(rejected, "rejected").exit_status == 3
    for told in (team.outcomes(), team.posted()):
        assert [(each["run_id"], each["status"]) for each in told] == [
            (run.id, "succeeded"),
            (rejected.id, "rejected"),
        ]


def test_a_schedule_fires_twice_and_scheduling_again_ends_no_run(kubeflow, team):
    client, settings = kubeflow.client(), team.settings | IN_THE_STEP
    first = client.schedule(**settings, cron="*/10 * * * * *")
    try:
        wait_until(lambda: len(team.volume.shell("ls runs").split()) == 2, 1500, pause=3)
    finally:
        second = client.schedule(**settings, cron="0 0 1 1 *")
    try:
        statuses = [kubeflow.kfp.get_recurring_run(each).status for each in (first, second)]
        assert statuses == ["DISABLED", "ENABLED"]
        assert kubeflow.ended(team.outcomes()[1]["run_id"]) == "SUCCEEDED"
        assert [each["status"] for each in team.outcomes()] == ["succeeded", "unchanged"]
    finally:
        for each in (first, second):
            kubeflow.kfp.delete_recurring_run(each)


def test_a_search_with_plain_jobs_as_trials_and_its_data_in_shards(kubeflow, team):
    engine = "katib" if kubeflow.serves("experiments.kubeflow.org") else "optuna"
    settings = team.settings | {"job_kind": "job", "search_engine": engine, "shard_count": 2}

    run = kubeflow.client().tune(**settings, search={"lora_rank": [2, 8]}, max_trials=2)

    trials = run.wait(1500).result.trials
    assert sorted((t.label, t.status) for t in trials) == [
        ("lora_rank=2", "completed"),
        ("lora_rank=8", "completed"),
    ]
    assert run.result.tuned.loss == pytest.approx(min(t.loss for t in trials), rel=1e-4)
    assert team.volume.json("searches/*/search.json")["engine"] == engine
    assert len(re.findall(r"Tokenising shard \d of 2", logs_of(kubeflow, run.id))) == 2
    assert kubeflow.jobs(run.id) == []


def test_a_job_that_cannot_start_says_why_and_the_retry_button_works_once_it_can(
    kubeflow, team, outcome_of
):
    settings = team.settings | {
        "job_kind": "job",
        "service_account": team.name,
        "notify": team.webhook(),
    }
    run = kubeflow.client().train(**settings, start_minutes=1, step_labels={"team": "search"})

    with pytest.raises(JobError, match=f'serviceaccount "{team.name}" not found'):
        run.wait(1500)

    assert outcome_of(run, "failed-in-train").step == "train"
    steps = [pod for pod in kubeflow.pods(run.id) if "-impl-" in pod["metadata"]["name"]]
    assert {pod["metadata"]["labels"]["team"] for pod in steps} == {"search"}
    kubeflow.space.kubectl("create", "serviceaccount", team.name)
    kubeflow.kfp._run_api.run_service_retry_run(run.id)
    wait_until(lambda: team.outcomes()[0]["status"] == "running", 600, pause=3)
    assert kubeflow.ended(run.id) == "SUCCEEDED"
    assert outcome_of(run, "retried").status == "succeeded"
    assert [each["status"] for each in team.posted()] == ["failed", "succeeded"]


@pytest.mark.parametrize("kind", ["trainjob", "pytorchjob", "mpijob"])
def test_each_installed_operator_runs_a_job_of_two_pods(kubeflow, team, kind):
    name, launch = KINDS[kind].name, {"launcher": "mpirun"} if kind == "mpijob" else {}
    resource = KINDS[kind].resource
    if f'"{resource.plural}"' not in kubeflow.space.kubectl(
        "get", "--raw", resource.root, check=False
    ):
        pytest.skip(f"this cluster has no {name}")

    run = kubeflow.client().train(**team.settings, job_kind=kind, num_nodes=2, **launch)

    assert run.wait(1500).result.status == "succeeded"
    assert team.volume.json("trainings/*/training.json")["ranks"] == 2
    assert f"Started the {name} ft-train-" in logs_of(kubeflow, run.id)
    assert kubeflow.jobs(run.id) == []


def test_a_lost_step_comes_back_to_its_job_and_terminating_leaves_no_job(
    kubeflow, team, outcome_of
):
    endless = {"job_kind": "job", "max_steps": 10**6, "eval_steps": 10**6}
    run = kubeflow.client().train(**team.settings | endless, orphan_minutes=1)
    try:
        wait_until(
            lambda: team.volume.shell("grep '\"loss\"' outputs/*/metrics.jsonl"), 900, pause=3
        )
        (job,) = kubeflow.jobs(run.id)
        (step,) = (pod for pod in kubeflow.pods(run.id) if pod["status"]["phase"] == "Running")
        kubeflow.space.kubectl("delete", "pod", "--now", step["metadata"]["name"])
        said = "under way already|Started the Job"
        wait_until(lambda: re.search(said, logs_of(kubeflow, run.id)), 600, pause=10)
        (again,) = (pod for pod in kubeflow.pods(run.id) if pod["status"]["phase"] == "Running")
    finally:
        run.cancel()

    with pytest.raises(TerminatedError):
        run.wait(900)

    # Argo ends a retry at its deadline, which by KFP's default is an hour after the first start.
    env = {e["name"]: e.get("value") for c in again["spec"]["containers"] for e in c["env"]}
    assert datetime.fromisoformat(env["ARGO_DEADLINE"]) > datetime.now(UTC) + timedelta(days=29)
    assert run.state == "terminated"
    selectors = [f"--selector=kfp-finetune/job={job['metadata']['name']}"]
    if kubeflow.has_ended_exit_handler(run.id):  # Then the job stops by itself, at the latest.
        selectors.append("--field-selector=status.phase=Running")
    else:
        assert outcome_of(run, "terminated").step == "train"
        assert [each["status"] for each in team.outcomes()] == ["terminated"]
        assert kubeflow.jobs(run.id) == []
    wait_until(lambda: kubeflow.space.all("pods", *selectors) == [], 180, pause=2)


def test_finetune_steps_nests_in_a_loop_over_learning_rates(kubeflow, team, tmp_path):
    loop = own_pipeline.over_learning_rates([0.01, 0.02], team.name, **team.quick, **IN_THE_STEP)
    compile_pipeline(loop, path := tmp_path / "loop.yaml", kubeflow.image)

    run_id = kubeflow.start(path, model=team.inputs["model"], dataset=team.inputs["dataset"])

    assert kubeflow.ended(run_id) == "SUCCEEDED"
    rates = {o["name"]: o["result"]["settings"]["learning_rate"] for o in team.outcomes()}
    assert rates == {"rate-0.01": 0.01, "rate-0.02": 0.02}


def test_artifacts_join_a_users_own_steps_to_ours(kubeflow, team, tmp_path):
    pipeline = own_pipeline.with_artifacts(team.name, **IN_THE_STEP)
    compile_pipeline(pipeline, path := tmp_path / "own.yaml", kubeflow.image)

    run_id = kubeflow.start(path, model=team.inputs["model"], dataset=f"{MOUNT}/rows.jsonl")

    assert kubeflow.ended(run_id) == "SUCCEEDED"
    data = team.volume.json("trainings/*/training.json")["data"]
    assert (data["rows_read"], data["dataset"]["uri"]) == (40, "artifact://dataset")


def test_text_typed_into_the_form_expands_into_no_secret(kubeflow, team, tmp_path):
    path = tmp_path / "finetune.yaml"
    assert main(["compile", *flags(image=kubeflow.image, output=path, **team.site)]) == 0
    columns = {"prompt_column": "$(HF_TOKEN)", "response_column": "completion"}

    run_id = kubeflow.start(path, **team.inputs | {"learning_rate": "1e-2"} | columns)

    assert kubeflow.ended(run_id) == "FAILED"
    (outcome,) = team.outcomes()
    assert "$(HF_TOKEN)" in outcome["message"]
    assert TOKEN not in logs_of(kubeflow, run_id)
    assert team.volume.shell(f"grep -rl {TOKEN} .") == ""


def test_an_existing_model_is_evaluated_against_another(kubeflow, team, tmp_path):
    path, inputs = tmp_path / "evaluate.yaml", team.inputs
    compile_pipeline(evaluate_on(Site(defaults=team.site)), path, kubeflow.image)
    given = {"model": inputs["model"], "against": inputs["model"], "dataset": inputs["dataset"]}

    run_id = kubeflow.start(path, **given, settings={"max_new_tokens": 2, **IN_THE_STEP})

    assert kubeflow.ended(run_id) == "SUCCEEDED"
    result = team.volume.json(f"outputs/evaluation-{run_id}/result.json")
    assert (result["eval_rows"], result["base"]) == (64, result["tuned"])
    assert result["comparisons"][0]["changes"][0]["outcome"] == "cannot tell"


@pytest.mark.parametrize("name", ["preferences", "distill", "grpo"])
def test_the_pipeline_of_an_objective_trains_in_a_job(kubeflow, team, tmp_path, name):
    path, given = tmp_path / f"{name}.yaml", dict(team.inputs)
    compile_pipeline(FOR_A_SITE[name](Site(defaults=team.site)), path, kubeflow.image)
    if name == "preferences":
        pairs = (
            {"prompt": r["prompt"], "chosen": r["completion"], "rejected": "?"}
            for r in colour_rows()
        )
        given["dataset"] = team.volume.put("pairs", write_jsonl(tmp_path / "pairs", pairs))
    elif name == "distill":
        teacher = kubeflow.client().train(**team.settings | IN_THE_STEP).wait(1500).result
        given |= {"teacher": f"published:{teacher.name}"}
    else:
        given |= {"grader": "chrf", "max_new_tokens": "4"}
    settings = {"max_steps": 12, "eval_fraction": 0.2, "job_kind": "job"}

    run_id = kubeflow.start(
        path, **given | {"name": name, "learning_rate": "1e-2"}, settings=settings
    )

    assert kubeflow.ended(run_id) in ("SUCCEEDED", "FAILED")  # A rejection fails the run.
    result = team.volume.json(f"outputs/{name}/result.json")
    metric = {"preferences": "preference_accuracy", "distill": "teacher_kl", "grpo": "reward"}[name]
    assert result["comparisons"][0]["changes"][0]["metric"] == metric
    assert result["status"] == "succeeded" or name == "grpo"  # Four random tokens may earn nothing.
    assert "Started the Job ft-train-" in logs_of(kubeflow, run_id)
    assert kubeflow.jobs(run_id) == []


def test_a_run_exports_gguf_in_its_step(kubeflow, team):
    result = kubeflow.client().train(**team.settings | IN_THE_STEP, gguf="q8_0").wait(1500).result

    files = team.volume.shell(f"ls outputs/{team.name}/gguf published/{team.name}/v1/gguf").split()
    assert files.count(result.gguf.file) == files.count("Modelfile") == 2


def test_a_version_and_its_roll_back_are_in_the_model_registry(kubeflow, team):
    here, _, in_pods = os.environ.get("KFP_FINETUNE_TEST_REGISTRY", "").partition(" ")
    if not here:
        pytest.skip("set KFP_FINETUNE_TEST_REGISTRY to a Model Registry's URL, then that in pods")
    settings = team.settings | IN_THE_STEP | {"registry": in_pods or here}

    def run(**changes):
        return kubeflow.client().train(**settings | changes).wait(1500)

    first, _ = run(), run(seed=1, compare_published=False)
    team.volume.shell(f"kfp-finetune rollback {team.name} v1")
    assert run().result.status == "unchanged"

    model, versions = registered(here, team.name)
    (artifact,) = versions["v1"]["artifacts"]
    assert model["current_version"] == "v1"
    assert {tag: each["state"] for tag, each in versions.items()} == {
        "v1": "LIVE",
        "v2": "ARCHIVED",
    }
    assert versions["v1"]["loss"] == first.result.tuned.loss
    assert (artifact["modelSourceId"], artifact["uri"][:6]) == (first.id, "pvc://")


def test_a_store_that_cannot_be_written_still_gives_the_cause(kubeflow, team, outcome_of):
    team.volume.shell("chown 0:0 . && chmod 755 .")

    run = kubeflow.client().train(**team.settings)

    with pytest.raises(JobError, match="Cannot write to the store"):
        run.wait(900)
    assert outcome_of(run, "no-store").name == team.name


def test_a_submission_that_loses_a_race_takes_what_the_winner_has_made(
    kubeflow, creations, monkeypatch
):
    name, server = f"race-{uuid.uuid4().hex[:8]}", kubeflow.client()._server

    @dsl.pipeline(name=name)
    def pipeline():
        components.list_shards()

    won = server.upload(pipeline, kubeflow.image), server._experiment(name)
    look_too_early(server._client, monkeypatch)

    try:
        assert (server.upload(pipeline, kubeflow.image), server._experiment(name)) == won
        assert sum(key.endswith("409") for key in creations()) == 3
        run_id = server.start(won[0], name, name, {})
        server.terminate(run_id)
        recurring = server.schedule(won[0], name, name, {}, "0 0 0 1 1 *")
        kubeflow.kfp.delete_recurring_run(recurring)
        kubeflow.ended(run_id)
    finally:
        kubeflow.kfp.delete_experiment(won[1])
        for version in kubeflow.kfp.list_pipeline_versions(won[0]["pipeline_id"]).pipeline_versions:
            kubeflow.kfp.delete_pipeline_version(version.pipeline_id, version.pipeline_version_id)
        kubeflow.kfp.delete_pipeline(won[0]["pipeline_id"])
