"""The settings of what follows a training: the gate, publishing, serving and tracking."""

import re
import shlex
from typing import Literal, Self

from pydantic import Field, field_validator, model_validator

from kfp_finetune.core.locations import parse_destination
from kfp_finetune.errors import SettingsError, suggestion
from kfp_finetune.settings.base import AUTO, SettingsGroup, check_url
from kfp_finetune.settings.jobs import (
    check_quantity,
    kubernetes_name,
)
from kfp_finetune.settings.metrics import (
    BUILT_IN,
    METRIC_FORMS,
    REWARD,
    Floor,
    check_metric,
    metric_name,
    read_floors,
)
from kfp_finetune.settings.objectives import GraderSettings

NATIVE_GGUF_TYPES = ("f16", "bf16", "q8_0")
"""The gguf package writes these by itself."""


class NameSettings(SettingsGroup):
    """Name"""

    name: str = Field(
        default="",
        description="The name that the model is published under, and whose current version it is "
        "compared with. Empty: one made of the model, the dataset, and any subset, split, sheet "
        "and columns that are named.",
    )

    @field_validator("name")
    @classmethod
    def _check_name(cls, value: str) -> str:
        if value and not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9._-]{0,99}", value):
            raise ValueError("it must be up to 100 letters, digits, dots, dashes and underscores")
        return value


class ReportedSettings(SettingsGroup):
    """Metrics"""

    extra_metrics: list[str] = Field(
        default=[],
        description="Metrics to report for the run and its trials, beside those that fit the "
        f"references: {METRIC_FORMS}.",
    )
    benchmarks: list[str] = Field(
        default=[],
        description="lm-eval tasks to run on both models: names, or task YAML files or folders. "
        "Each figure is reported as TASK/METRIC. It needs the extra benchmarks.",
    )
    confidence: float = Field(
        default=0.95,
        description="How sure it must be that a model is better or worse: 0.5 to 0.999. "
        "0: compare the bare figures.",
    )

    @field_validator("extra_metrics")
    @classmethod
    def _check_extra_metrics(cls, value: list[str]) -> list[str]:
        return list(map(check_metric, value))

    @field_validator("confidence")
    @classmethod
    def _check_confidence(cls, value: float) -> float:
        if value and not 0.5 <= value <= 0.999:
            raise ValueError("it must be from 0.5 to 0.999, or 0")
        return value


class MetricSettings(ReportedSettings, GraderSettings):
    """The settings that say what is measured."""

    def deciding_metric(self, own: str) -> str:
        """Name the metric by which models are compared. ``own`` is that of the objective."""
        return own

    @property
    def named_metrics(self) -> dict[str, str]:
        """The metrics that the settings ask for: what to compute, by the name in the results."""
        return self._by_name(self.extra_metrics)

    def _by_name(self, specs: list[str]) -> dict[str, str]:
        named = {metric_name(spec): self.function_of(spec) for spec in specs}
        return named | ({REWARD: self.grader} if self.grader else {})


class GateRuleSettings(SettingsGroup):
    """The gate"""

    compare_published: bool = Field(
        default=True,
        description="Replace a model only by one that is shown to be better: true or false.",
    )
    gate_metric: str = Field(
        default=AUTO,
        description="What that comparison is by: a metric as in extra_metrics, or reward. "
        "auto: loss, or the objective's own, which is preference_accuracy, teacher_kl or reward.",
    )
    require: str = Field(
        default="",
        description="Floors that the model must meet on the held-out rows, such as "
        "macro_f1>=0.9,json_valid>=1,f1[fraud]>=0.8,loss<0.5, or on benchmarks, such as "
        "arc_easy/acc>=0.5.",
    )
    guard_dataset: str = Field(
        default="", description="Rows of other skills, which the model must not forget."
    )
    max_forgetting: float = Field(
        default=0.05,
        ge=0,
        description="Relative rise in loss on guard_dataset, over the base's, that is tolerated.",
    )

    @field_validator("gate_metric")
    @classmethod
    def _check_gate_metric(cls, value: str) -> str:
        return value if value == AUTO else check_metric(value)

    @field_validator("require")
    @classmethod
    def _check_require(cls, value: str) -> str:
        read_floors(value)
        return value


class GateSettings(GateRuleSettings, MetricSettings):
    """The settings that ``gate`` takes."""

    @model_validator(mode="after")
    def _check_floors(self) -> Self:
        known = {*self.named_metrics, "perplexity"}
        for floor in self.floors:
            if floor.name in self.required_benchmarks:
                if not self.benchmarks:
                    raise SettingsError(f"require has {floor.name}. Name its task in benchmarks.")
            elif floor.name not in known and floor.label is None:
                advice = suggestion(floor.name, {*known, *BUILT_IN})
                raise SettingsError(
                    f"require has {floor.name}, which is no metric of this run."
                    f"{advice or ' Name its function in extra_metrics.'}"
                )
        return self

    @property
    def floors(self) -> list[Floor]:
        """The conditions in ``require``."""
        return read_floors(self.require)

    @property
    def required_benchmarks(self) -> list[str]:
        """The figures of ``benchmarks`` that have a floor, which are named ``TASK/METRIC``."""
        return [each.name for each in self.floors if "/" in each.name and each.label is None]

    def deciding_metric(self, own: str) -> str:
        return own if self.gate_metric == AUTO else metric_name(self.gate_metric)

    @property
    def named_metrics(self) -> dict[str, str]:
        required = ["macro_f1" if each.label is not None else each.name for each in self.floors]
        built_in = [name for name in required if name in (*BUILT_IN, REWARD)]
        # A user's own function wins over the built-in metric of its name.
        specs = [spec for spec in (self.gate_metric, *self.extra_metrics) if spec != AUTO]
        own = set(map(metric_name, specs))
        return self._by_name([*specs, *(name for name in built_in if name not in own)])


class GgufSettings(SettingsGroup):
    """GGUF"""

    gguf: Literal[
        "none", "f16", "bf16", "q8_0", "q6_k", "q5_k_m", "q5_k_s", "q4_k_m", "q4_k_s", "q3_k_m",
        "q2_k",
    ] = Field(
        default="none",
        description="Also export the model for llama.cpp and Ollama, in this type. It needs the "
        "extra gguf, and the types with a k need llama-quantize.",
    )  # fmt: skip

    @field_validator("gguf", mode="before")
    @classmethod
    def _read_gguf(cls, value: object) -> object:
        return value.lower() or "none" if isinstance(value, str) else value or "none"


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
        default="",
        description="Also copy each version to s3://bucket/prefix, hf://org/name or "
        "oci://registry/repository.",
    )
    publish_public: bool = Field(
        default=False,
        description="Make a new Hub repository public, and allow one that is: true or false.",
    )
    registry: str = Field(
        default="", description="The URL of a Kubeflow Model Registry, to register each version in."
    )

    @model_validator(mode="after")
    def _check_publishing(self) -> Self:
        if self.publish_to:
            parse_destination(self.publish_to)
        check_url("registry", self.registry, "MODEL_REGISTRY_TOKEN")
        for name in ("publish_to", "registry"):
            if getattr(self, name) and not self.publish:
                raise SettingsError(f"{name} is set, but publish is false. Remove one of them.")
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
    serve_args: str = Field(
        default="",
        description="Arguments for the model server, as in a shell: '--max_model_len=32768 "
        "--dtype=bfloat16'. Empty: what the service has, at first a context that fits the rows.",
    )
    serve_account: str = Field(
        default="", description="Its ServiceAccount, which for a bucket holds the credentials."
    )
    serve_minutes: float = Field(
        default=30.0, ge=0, description="Time to wait for it to be ready. 0: do not wait."
    )

    _check_serve_memory = field_validator("serve_memory")(check_quantity)

    @field_validator("serve_args", mode="before")
    @classmethod
    def _join_serve_args(cls, value: object) -> object:
        return shlex.join(map(str, value)) if isinstance(value, list) else value

    @model_validator(mode="after")
    def _check_serve_args(self) -> Self:
        try:
            words = shlex.split(self.serve_args)
        except ValueError as error:
            raise SettingsError(f"serve_args cannot be split into words: {error}.") from None
        if any(re.match(r"--(api|hf)[-_](key|token)", word) for word in words):
            raise SettingsError(
                "serve_args has a credential, which everyone who sees the run could read. Give it "
                "to the service as an environment variable from a Secret."
            )
        if "{{" in self.serve_args:
            raise SettingsError("serve_args has {{, which KServe would fill in. Remove it.")
        return self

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
        description="Relative gain in held-out loss, or in the objective's own metric, below "
        "which the run is rejected "
        "(0.05 is 5 percent). 0: the model must only not be worse than its base.",
    )
    share_rows: bool = Field(
        default=False,
        description="Quote rows, answers and the system prompt in the report that KFP's UI shows "
        "to all who can see the run: true or false. The report in the output always has them.",
    )
