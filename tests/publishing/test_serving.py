"""Whose InferenceService may be changed. `tests/cluster/test_kserve.py` has a real API server."""

from unittest.mock import create_autospec

import pytest

from kfp_finetune.cli.commands import build_parser
from kfp_finetune.errors import SettingsError
from kfp_finetune.launch.api import Api
from kfp_finetune.publishing.serving import check_service, serve
from kfp_finetune.settings import ServeSettings
from kfp_finetune.storage.versions import VersionHistory

BOT = ServeSettings(serve_as="bot")


def cluster_that_serves(name, claim="kfp-finetune"):
    api = create_autospec(Api, instance=True)
    api.namespace = "team"
    api.get.return_value = {
        "metadata": {"name": "bot", "annotations": {"kfp-finetune/name": name}},
        "spec": {
            "predictor": {"model": {"storageUri": f"pvc://{claim}/published/{name}/v4/model"}}
        },
    }
    return api


@pytest.mark.parametrize(
    ("served", "words"),
    [(["desk-01"], "Set name to desk-01"), (["desk", "other-claim"], "desk in another store")],
)
def test_a_service_with_a_model_that_was_not_compared_is_refused(store, served, words):
    api, history = cluster_that_serves(*served), VersionHistory("desk", store)

    with pytest.raises(SettingsError, match=f"{words}.*another serve_as.*compare_published=false"):
        check_service(history, BOT, api)
    with pytest.raises(SettingsError, match=words):
        serve("desk", BOT, store, api)

    api.patch.assert_not_called()
    check_service(history, BOT, api, replace=True)
    check_service(history, BOT, cluster_that_serves("desk"))


def test_serve_args_may_follow_their_flag_and_hold_no_credential():
    parsed = build_parser().parse_args(["run", "--serve-args", "--dtype=bfloat16", "--seed", "1"])

    assert (parsed.serve_args, parsed.seed) == ("--dtype=bfloat16", "1")
    assert ServeSettings(serve_args=["--name", "a b"]).serve_args == "--name 'a b'"
    for text, words in [("--api-key sk-4417", "a credential"), ("'", "split"), ("{{.Name}}", "{{")]:
        with pytest.raises(SettingsError, match=words) as caught:
            ServeSettings(serve_args=text)
        assert "4417" not in str(caught.value)
