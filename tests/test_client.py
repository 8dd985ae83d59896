"""The client, `submit` and `schedule`, through KFP's real client."""

import threading

import pytest
from support.kfp_server import KfpServer
from support.processes import flags, free_port, wait_until

from kfp_finetune import Client
from kfp_finetune.cli import main
from kfp_finetune.client.cron import kfp_cron
from kfp_finetune.client.server import ClusterRun
from kfp_finetune.errors import ClusterError, JobError, SettingsError

INPUTS = {"model": "hf://org/m", "dataset": "s3://bucket/train"}
TOKEN = "token-of-the-team"


@pytest.fixture
def server(monkeypatch, request):
    monkeypatch.setattr(ClusterRun, "poll_seconds", 0.01)
    with KfpServer(getattr(request, "param", None)) as running:
        yield running
        running.shutdown()


@pytest.fixture(scope="module")
def local_run(model, dataset, tmp_path_factory):
    """A real run, whose log stands for that of a cluster's."""
    out = tmp_path_factory.mktemp("local")
    with pytest.MonkeyPatch.context() as patched:
        patched.setenv("KFP_FINETUNE_STORE", str(out / "store"))
        run = Client.local().train(
            model=model, dataset=dataset, output=out / "o", max_steps=2, learning_rate=1e-2
        )
    with pytest.raises(TimeoutError):
        run.wait(timeout=0)
    return run.wait(600), out / "o"


def test_the_local_client_gives_the_result_or_the_cause(local_run, model, tmp_path):
    run, out = local_run

    assert run.result == type(run.result).read(out)
    assert (run.state, run.result.status, run.result.published_version) == (
        "succeeded",
        "succeeded",
        1,
    )
    with pytest.raises(JobError, match="There is no dataset") as failure:
        Client.local().train(model=model, dataset=tmp_path / "none.csv").wait(600)
    assert failure.value.exit_status == 2
    with pytest.raises(SettingsError, match="crontab: 0 2 "):
        Client.local().schedule(**INPUTS, cron="0 2 * * *")


def test_a_local_run_that_its_client_lets_go_of_ends_in_order(model, tmp_path, capfd):
    run = Client.local().train(model=model, dataset=tmp_path / "none.csv")
    process, scratch = run._process, run._log_file.parent

    del run

    assert not scratch.exists()
    assert process.wait(600) == 2
    said = capfd.readouterr().err
    assert "There is no dataset" in said
    assert "FileNotFoundError" not in said


@pytest.mark.parametrize(
    "server", [None, {"team": TOKEN}], indirect=True, ids=["one-user", "several"]
)
def test_a_run_gets_its_settings_and_gives_its_result(server, local_run):
    client = Client(server.url, "team", token=TOKEN, pipeline_image="example.org/ft:1")

    run = client.train(
        **INPUTS, method="qlora", num_nodes=2, gpus_per_node=4, system_prompt="{{x}}"
    )

    (sent,) = server.all("runs")
    expected = INPUTS | {"method": "qlora", "num_nodes": 2, "gpus_per_node": "4"}
    assert sent.runtime_config.parameters == expected | {
        "system_prompt": "kfp-finetune-escaped:%7B{x}}"
    }
    assert "example.org/ft:1" in str(server.spec_of(sent))
    assert TOKEN not in str(server.objects)
    assert [each.namespace for each in server.all("experiments")] == [
        "team" if server.users else ""
    ]
    assert run.state == "running"
    server.end(sent, "SUCCEEDED", "deliver", (local_run[1] / ".run.log").read_text())
    assert run.wait().result == local_run[0].result


def test_a_pipeline_is_uploaded_once_and_again_only_when_it_differs(server):
    for image in ("a:1", "a:1", "a:2"):
        Client(server.url, pipeline_image=image).train(**INPUTS)

    used = [run.pipeline_version_reference.pipeline_version_id for run in server.all("runs")]
    assert (len(server.all("pipelines")), used[0] == used[1], used[1] == used[2]) == (
        1,
        True,
        False,
    )


def test_tune_and_serve_start_their_own_pipelines(server):
    client = Client(server.url)
    search = {"learning_rate": "log(1e-5,1e-3)", "lora_rank": [8, 16]}
    run = client.tune(
        **INPUTS,
        search=search,
        algorithm="cmaes",
        max_trials=12,
        parallel_trials=2,
        name="Desk.bot",
    )
    server.end(server.all("runs")[0], "SUCCEEDED", "deliver", "")

    client.serve(run, serve_gpus=2).cancel()

    tuning, serving = server.all("runs")
    assert server.spec_of(tuning)["pipelineInfo"]["name"] == "tune-and-finetune"
    assert tuning.runtime_config.parameters["max_trials"] == 12
    assert serving.runtime_config.parameters == {
        "name": "Desk.bot",
        "serve_as": "desk-bot",
        "serve_gpus": 2,
    }
    assert serving.state == "CANCELED"


def test_schedule_keeps_one_recurring_run_for_a_name(server, capsys):
    for name, cron in (("a", "0 2 * * *"), ("b", "@daily"), ("a", "30 3 * * 7")):
        assert main(["schedule", *flags(host=server.url, name=name, cron=cron, **INPUTS)]) == 0

    kept = {each.display_name: each for each in server.all("recurringruns")}
    assert {name: each.trigger.cron_schedule.cron for name, each in kept.items()} == {
        "a": "0 30 3 * * 0",
        "b": "0 0 0 * * *",
    }
    assert len(server.all("recurringruns")) == 2
    assert (kept["a"].no_catchup, int(kept["a"].max_concurrency), kept["a"].mode) == (
        True,
        1,
        "ENABLE",
    )
    assert capsys.readouterr().out.splitlines()[-1] == kept["a"].recurring_run_id


def test_submit_follows_a_run_to_its_failed_steps_own_message(server, capsys):
    def fail():
        (run,) = wait_until(lambda: server.all("runs"))
        log = "noise\n[kfp-finetune error] The dataset is empty.\n[kfp-finetune exit] 2\n"
        server.end(run, "FAILED", "prepare-dataset", log)

    threading.Thread(target=fail, daemon=True).start()

    assert main(["submit", "--follow", *flags(host=server.url, **INPUTS)]) == 2
    assert capsys.readouterr().err.endswith("failed. The dataset is empty.\n")


@pytest.mark.parametrize("server", [{"team": TOKEN}], indirect=True)
def test_what_cannot_work_is_refused_with_its_fix(server, monkeypatch):
    monkeypatch.setenv("KFP_TOKEN", f"{TOKEN}\n")

    with pytest.raises(SettingsError, match="Set namespace"):
        Client(server.url)
    with pytest.raises(SettingsError, match="put a token that may use it in KFP_TOKEN"):
        Client(server.url, "other-team").train(**INPUTS)
    with pytest.raises(SettingsError, match="the cluster cannot see"):
        Client(server.url, "team").train(model="hf://org/m", dataset="rows.csv")
    with pytest.raises(ClusterError, match="Cannot reach KFP"):
        Client(f"http://127.0.0.1:{free_port()}")
    assert server.all("runs") == []


@pytest.mark.parametrize(
    ("unix", "kfp"),
    [
        ("0 2 * * *", "0 0 2 * * *"),
        ("*/15 1-3 1 JAN */2", "0 */15 1-3 1 jan */2"),
        ("0 2 * * 5-7", "0 0 2 * * 0,5,6"),
        ("0 2 * * fri-sun", "0 0 2 * * 0,5,6"),
        ("30 0 2 * * mon", "30 0 2 * * 1"),
    ],
)
def test_a_cron_line_means_what_it_does_in_unix(unix, kfp):
    assert kfp_cron(unix) == kfp


@pytest.mark.parametrize("cron", ["nightly", "0 24 * * *", "0 2 0 * *", "*/0 * * * *", "0 2 * * 8"])
def test_a_wrong_cron_line_is_refused(cron):
    with pytest.raises(SettingsError, match="cron"):
        kfp_cron(cron)
