"""`Client.local()`, which runs the pipeline in processes on this machine."""

from pathlib import Path

import pytest
from support.processes import wait_until

from kfp_finetune import Client
from kfp_finetune.errors import (
    JobError,
    SettingsError,
    TerminatedError,
)
from kfp_finetune.records import Outcome

pytestmark = pytest.mark.integration

INPUTS = {"model": "hf://org/m", "dataset": "s3://bucket/train"}


@pytest.fixture(scope="module")
def local_run(model, dataset, tmp_path_factory):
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
    assert run.outcome == Outcome.read(out.with_name("store") / "runs" / run.id)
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
    process, scratch = run._process, Path(run._scratch.name)

    del run

    assert not scratch.exists()
    assert process.wait(600) == 2
    said = capfd.readouterr().err
    assert "There is no dataset" in said
    assert "FileNotFoundError" not in said


def test_a_local_run_that_is_cancelled_is_terminated_and_recorded_so(
    model, dataset, store, tmp_path
):
    run = Client.local().train(model=model, dataset=dataset, output=tmp_path, max_steps=10**6)
    wait_until((tmp_path / "outcome.json").exists)

    run.cancel()

    with pytest.raises(TerminatedError):
        run.wait()
    assert run.state == Outcome.read(store.root / "runs" / run.id).status == "terminated"
