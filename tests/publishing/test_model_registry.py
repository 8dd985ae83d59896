"""The setting `registry`."""

import shutil

import pytest
from support.keys import FIRST
from support.model_registry import ModelRegistry, registered
from support.nights import night, up_to_the_report

from kfp_finetune.cli import main
from kfp_finetune.errors import SettingsError, SourceError
from kfp_finetune.publishing.model_registry import check_registry, register
from kfp_finetune.publishing.publish import publish
from kfp_finetune.publishing.registry_client import RegistryClient, properties
from kfp_finetune.settings import PublishSettings
from kfp_finetune.storage.transfer import retries
from kfp_finetune.storage.versions import VersionHistory


@pytest.fixture(params=["v1", "v1alpha3"])
def server(request, monkeypatch):
    monkeypatch.setattr(retries, "FIRST_PAUSE_SECONDS", 0.001)
    with ModelRegistry(request.param) as registry:
        yield registry
        registry.shutdown()


def two_versions(store):
    published = FIRST / "nightly/published/colours"
    shutil.copytree(published, store.root / "published/colours", symlinks=True)
    return VersionHistory("colours", store)


def states(server):
    model, versions = registered(server.url, "colours")
    return model["current_version"], {name: each["state"] for name, each in versions.items()}


def test_a_version_is_registered_with_its_metrics_data_parent_and_run(model, dataset, server):
    given = {"registry": server.url, "init_adapter": "published", "compare_published": False}
    night(model, dataset, **given)
    settings, _, report = up_to_the_report(model, dataset, seed=1, **given)

    publish(report, settings, run_id="run-7")

    history = VersionHistory("colours")
    version, found = history.current(), registered(server.url, "colours")[1]["v2"]
    assert found["loss"] == version.tuned.loss < found["base_loss"]
    assert found["data_fingerprint"] == version.dataset.fingerprint
    assert (found["parent"], found["kfp_run_id"]) == ("published:colours@v1", "run-7")
    assert [each["uri"] for each in found["artifacts"]] == [f"file://{history.folder(2)}/model"]
    assert str(dataset) not in str(server.items)


@pytest.mark.parametrize("lost", [1, 2, 3, 4])
def test_a_write_whose_answer_is_lost_is_not_done_twice(store, server, lost):
    history, server.lose = two_versions(store), {lost}

    register(history, server.url, "oci://registry.example/colours:v2")
    register(history, server.url)

    assert server.writes == 4
    (artifact,) = registered(server.url, "colours")[1]["v2"]["artifacts"]
    assert artifact["uri"] == "oci://registry.example/colours:v2"
    assert states(server) == ("v2", {"v2": "LIVE"})


def test_a_roll_back_is_shown_at_once_and_keeps_what_people_have_added(store, server, capsys):
    history, client = two_versions(store), RegistryClient(server.url)
    client.create(
        "registered_models", {"name": "colours", "customProperties": properties({"a": 1.0})}
    )
    register(history, server.url)

    assert main(["rollback", "colours"]) == 0

    assert states(server) == ("v1", {"v1": "LIVE", "v2": "ARCHIVED"})
    assert server.url in capsys.readouterr().out
    assert main(["rollback", "colours", "v2"]) == 0
    assert states(server) == ("v2", {"v1": "LIVE", "v2": "LIVE"})
    assert registered(server.url, "colours")[0]["a"] == 1.0


def test_a_roll_back_without_the_token_succeeds_and_is_caught_up_on(
    store, server, monkeypatch, capsys
):
    history = two_versions(store)
    register(history, server.url)
    server.token = "token-of-the-team"

    assert main(["rollback", "colours"]) == 0

    assert "not rolled back until the next run" in capsys.readouterr().err
    with pytest.raises(SourceError, match=r"HTTP 403.*MODEL_REGISTRY_TOKEN"):
        check_registry(history, server.url)
    monkeypatch.setenv("MODEL_REGISTRY_TOKEN", f"{server.token}\n")
    files = {"version.json": history.version(2).model_copy(update={"number": 3}).as_bytes()}
    files["result.json"] = (history.folder(2) / "result.json").read_bytes()
    store.assemble(history.folder(3), {}, files)
    history.switch(3)
    register(history, server.url)
    server.token = None
    assert states(server) == ("v3", {"v2": "ARCHIVED", "v3": "LIVE"})


def test_versions_whose_files_are_deleted_are_archived(model, dataset, server):
    for steps in (4, 6, 8):
        given = {"keep_versions": 2, "compare_published": False, "max_steps": steps}
        night(model, dataset, registry=server.url, **given)

    assert states(server) == ("v3", {"v1": "ARCHIVED", "v2": "LIVE", "v3": "LIVE"})


def test_the_versions_of_another_store_are_refused_before_training(store, other_store, server):
    register(two_versions(store), server.url)

    with pytest.raises(SourceError, match="colours v2 of another store"):
        check_registry(VersionHistory("colours", other_store), server.url)
    with pytest.raises(SourceError, match="where no Model Registry answers"):
        check_registry(VersionHistory("colours"), f"{server.url}/ui")


def test_a_url_with_a_password_is_refused():
    with pytest.raises(SettingsError, match=r"no credentials in it.*MODEL_REGISTRY_TOKEN"):
        PublishSettings(registry="https://me:secret@registry.example")
