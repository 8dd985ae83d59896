"""The Secrets, volumes and variables that a task's pod is given."""

import pytest
from kfp import dsl

from kfp_finetune import components as ft
from kfp_finetune.core.locations import MODEL_CACHE_VARIABLE
from kfp_finetune.pipelines import Site
from kfp_finetune.pipelines.definitions import steps_of_a_command


def mounted_secrets(*calls):
    """The role and the Secret of each mount, after some calls on one task."""
    found = []

    @dsl.pipeline
    def own():
        task = ft.download_model(model="hf://org/m")
        for function, arguments in calls:
            function(task, **arguments)
        found.extend(task.platform_config["kubernetes"]["secretAsVolume"])

    return sorted((mount["mountPath"].rpartition("/")[2], mount["secretName"]) for mount in found)


@pytest.mark.parametrize("first", [{}, {"hf_secret": "old"}])
def test_a_later_secret_replaces_an_earlier_one(first):
    mounted = mounted_secrets((ft.use_secrets, first), (ft.use_secrets, {"hf_secret": "new"}))

    assert mounted == [("hf", "new"), ("s3", "kfp-finetune-s3")]


def test_a_default_secret_does_not_replace_a_chosen_one():
    bucket = (ft.use_bucket, {"store": "s3://b/store", "s3_secret": "mine"})

    assert mounted_secrets(bucket, (ft.use_secrets, {})) == [
        ("hf", "kfp-finetune-hf"),
        ("s3", "mine"),
    ]


def test_on_this_machine_a_sites_model_cache_leaves_the_users_variable_alone():
    pipeline = steps_of_a_command(Site(defaults={"model_cache": "shared-models"}), "run-1")

    assert MODEL_CACHE_VARIABLE not in str(pipeline.pipeline_spec)
