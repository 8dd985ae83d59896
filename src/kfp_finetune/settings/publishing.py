"""The settings of what follows a training: the gate, publishing, serving and tracking."""

import re
from typing import Self

from pydantic import Field, field_validator, model_validator

from kfp_finetune.core.locations import HubLocation, S3Location, parse_location
from kfp_finetune.errors import SettingsError
from kfp_finetune.settings.base import SettingsGroup, check_url
from kfp_finetune.settings.jobs import (
    check_quantity,
    kubernetes_name,
)

METRIC_FORMS = "loss, exact_match, or module:function (min:module:function if lower is better)"
_METRIC = re.compile(r"loss|exact_match|(min:|max:)?([\w.]+|.+\.py):[^\W\d]\w*")


def check_metric(value: str) -> str:
    """Refuse text that names no metric."""
    if not _METRIC.fullmatch(value):
        raise ValueError(f"it must be {METRIC_FORMS}")
    return value


class NameSettings(SettingsGroup):
    """Name"""

    name: str = Field(
        default="",
        description="The name that the model is published under, and whose current version it is "
        "compared with. Empty: one made of the model and the dataset.",
    )

    @field_validator("name")
    @classmethod
    def _check_name(cls, value: str) -> str:
        if value and not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9._-]{0,99}", value):
            raise ValueError("it must be up to 100 letters, digits, dots, dashes and underscores")
        return value


class GateSettings(SettingsGroup):
    """The gate"""

    compare_published: bool = Field(
        default=True,
        description="Reject a model that is worse than the published one: true or false.",
    )
    gate_metric: str = Field(
        default="loss",
        description=f"What that comparison is by: {METRIC_FORMS}. It must also beat the base.",
    )
    extra_metrics: list[str] = Field(
        default=[], description="More metrics of those forms, to report for the run and its trials."
    )
    guard_dataset: str = Field(
        default="", description="Rows of other skills, which the model must not forget."
    )
    max_forgetting: float = Field(
        default=0.05,
        ge=0,
        description="Relative rise in loss on guard_dataset, over the base's, that is tolerated.",
    )

    _check_gate_metric = field_validator("gate_metric")(check_metric)

    @field_validator("extra_metrics")
    @classmethod
    def _check_extra_metrics(cls, value: list[str]) -> list[str]:
        return list(map(check_metric, value))


class PublishSettings(SettingsGroup):
    """Publishing"""

    publish: bool = Field(
        default=True, description="Make an accepted model the current version: true or false."
    )
    keep_versions: int = Field(
        default=5,
        ge=0,
        description="Newest versions to keep, beside the current and the served ones. "
        "0: delete nothing from the store.",
    )
    publish_to: str = Field(
        default="", description="Also copy each version to s3://bucket/prefix or hf://org/name."
    )
    publish_public: bool = Field(
        default=False, description="Make a new Hub repository public: true or false."
    )

    @model_validator(mode="after")
    def _check_publishing(self) -> Self:
        if self.publish_to:
            place = parse_location(self.publish_to, "publish_to")
            is_repository = isinstance(place, HubLocation) and place == HubLocation(place.repo)
            if not is_repository and not isinstance(place, S3Location):
                raise SettingsError("publish_to must be s3://bucket/prefix or hf://org/name.")
            if not self.publish:
                raise SettingsError("publish_to is set, but publish is false. Remove one of them.")
        return self


class ServeSettings(SettingsGroup):
    """Serving"""

    serve_as: str = Field(
        default="", description="A KServe InferenceService to point at the current version."
    )
    serve_gpus: int = Field(default=1, ge=0, description="GPUs of each replica (nvidia.com/gpu).")
    serve_cpu: str = Field(
        default="",
        description="CPUs of each replica, as its request and its limit, such as 8 or 500m. "
        "Empty: what the service has, at first its runtime's, which is 1 in KServe's own.",
    )
    serve_memory: str = Field(default="24Gi", description="Memory of each replica.")
    serve_account: str = Field(
        default="", description="Its ServiceAccount, which for a bucket holds the credentials."
    )
    serve_minutes: float = Field(
        default=30.0, ge=0, description="Time to wait for it to be ready. 0: do not wait."
    )

    _check_memory = field_validator("serve_memory")(check_quantity)

    @field_validator("serve_cpu")
    @classmethod
    def _check_cpu(cls, value: str) -> str:
        is_count = re.fullmatch(r"[0-9]+(m|\.[0-9]+)?", value) and float(value.rstrip("m")) > 0
        if value and not is_count:
            raise ValueError("it must be above 0, and written like 8 or 500m")
        return value

    @field_validator("serve_as")
    @classmethod
    def _check_service(cls, value: str) -> str:
        if value and not re.fullmatch(r"[a-z]([-a-z0-9]{0,38}[a-z0-9])?", value):
            raise ValueError("it must be up to 40 lower-case letters, digits and dashes")
        return value


class TrackingSettings(SettingsGroup):
    """Tracking"""

    mlflow_uri: str = Field(
        default="", description="An MLflow server for the metrics. Empty: MLFLOW_TRACKING_URI."
    )
    mlflow_experiment: str = Field(
        default="kfp-finetune", min_length=1, description="The experiment there."
    )
    mlflow_secret: str = Field(
        default="kfp-finetune-mlflow",
        description="On a cluster, the Secret with MLFLOW_TRACKING_TOKEN, or with "
        "MLFLOW_TRACKING_USERNAME and MLFLOW_TRACKING_PASSWORD. It need not exist.",
    )

    _check_secret_name = field_validator("mlflow_secret")(kubernetes_name)

    @model_validator(mode="after")
    def _check_tracking(self) -> Self:
        check_url("mlflow_uri", self.mlflow_uri, "MLFLOW_TRACKING_TOKEN")
        return self


class VerdictSettings(SettingsGroup):
    """Verdict"""

    min_improvement: float = Field(
        default=0.0,
        ge=0,
        lt=1,
        description="Relative drop in held-out loss below which the run is rejected "
        "(0.05 is 5 percent). 0: any drop will do.",
    )
