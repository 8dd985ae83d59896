"""The settings that describe an installation. KFP needs them before a run's first pod."""

import re
from typing import Any, Literal, Self

from pydantic import Field, ValidationInfo, field_validator, model_validator

from kfp_finetune.errors import SettingsError
from kfp_finetune.settings.base import SettingsGroup
from kfp_finetune.settings.jobs import PAIRS, PodSettings, check_quantity
from kfp_finetune.settings.places import SecretSettings, StorageSettings
from kfp_finetune.settings.publishing import TrackingSettings

_VOLUME_NAME = re.compile(r"[a-z0-9]([-a-z0-9]{0,61}[a-z0-9])?")
"""KFP names a pod's volume after the claim, Secret or ConfigMap, so those can have no dots."""
_VARIABLE = re.compile(r"[A-Za-z_]\w*", re.ASCII)
_LABEL = r"[A-Za-z0-9]([-A-Za-z0-9_.]{0,61}[A-Za-z0-9])?"
_TOLERATION_KEYS = {"key", "operator", "value", "effect", "tolerationSeconds"}


class StepSettings(SettingsGroup):
    """The steps' pods, fixed when the pipeline is compiled"""

    step_env: dict[str, str] = Field(
        default={},
        description=f"Environment variables, such as HF_ENDPOINT or HTTPS_PROXY. {PAIRS}",
    )
    step_labels: dict[str, str] = Field(default={}, description=f"The pods' labels. {PAIRS}")
    step_node_selector: dict[str, str] = Field(
        default={}, description=f"Labels that a node must have. {PAIRS}"
    )
    step_tolerations: list[dict[str, Any]] = Field(
        default=[], description="Kubernetes tolerations, as a JSON or YAML list."
    )
    step_memory: str = Field(default="1Gi", description="Memory that each pod requests.")
    step_retry_policy: Literal["auto", "Always", "OnFailure", "OnError"] = Field(
        default="auto",
        description="Which endings of a step's pod Argo retries. auto: as the server is set up. "
        "KFP 2.17 and earlier refuse a pipeline with any other value.",
    )
    ca_bundle: str = Field(
        default="",
        description="A ConfigMap whose key ca-bundle.crt holds all the certificates that steps "
        "and jobs are to trust.",
    )
    model_cache: str = Field(
        default="",
        description="A claim with models that several teams share. They are read in place.",
    )

    _check_memory = field_validator("step_memory")(check_quantity)

    @field_validator("ca_bundle", "model_cache")
    @classmethod
    def _check_volume(cls, value: str, info: ValidationInfo) -> str:
        return value and volume_name(value, str(info.field_name))

    @model_validator(mode="after")
    def _check_steps(self) -> Self:
        for name, value in self.step_env.items():
            try:
                PodSettings(env={name: value})
                is_secret = bool(re.search(r"://[^/\s]*@", value))
            except SettingsError:
                is_secret = True
            if is_secret or not _VARIABLE.fullmatch(name):
                raise SettingsError(
                    f"step_env cannot hold {name}: it is no variable's name, is set by us, or has "
                    "a credential. A proxy with a password goes into the Secret that hf_secret "
                    "names, as the key HTTPS_PROXY."
                )
            if re.search(r"\$[$(]|\{\{", value):
                raise SettingsError(
                    f"step_env has $$, $( or {{{{ in {name}, which Kubernetes or KFP would "
                    "replace. Set that variable in the image."
                )
        # Kubernetes would refuse the first pod, and no step would be there to say why.
        for key, value in (*self.step_labels.items(), *self.step_node_selector.items()):
            if not re.fullmatch(rf"([a-z0-9.-]+/)?{_LABEL}=({_LABEL})?", f"{key}={value}"):
                raise SettingsError(
                    f"{key}={value} is no Kubernetes label. Use up to 63 letters, digits, dots, "
                    "dashes and underscores on each side."
                )
        for toleration in self.step_tolerations:
            wrong = toleration.keys() - _TOLERATION_KEYS
            if wrong or toleration.get("operator", "Equal") not in ("Equal", "Exists"):
                raise SettingsError(
                    f"step_tolerations has a wrong {min(wrong, default='operator')}. A toleration "
                    f"has {', '.join(sorted(_TOLERATION_KEYS))}. "
                    "Its operator is Equal or Exists."
                )
        return self


class NotifySettings(SettingsGroup):
    """Notification"""

    notify: str = Field(
        default="",
        description="Post each run's outcome to a webhook. This names what holds its URL: on a "
        "cluster a Secret with the key url, elsewhere an environment variable.",
    )

    @field_validator("notify")
    @classmethod
    def _check_notify(cls, value: str) -> str:
        # The value is not repeated, because a webhook's URL is its password.
        if value and not (_VOLUME_NAME.fullmatch(value) or _VARIABLE.fullmatch(value)):
            raise SettingsError(
                "notify must be the name of a Secret (without dots) or of an environment variable "
                "that holds the webhook's URL, and never the URL itself."
            )
        return value

    @property
    def notify_names_a_secret(self) -> bool:
        """Whether ``notify`` could be a Secret's name, and not only a variable's."""
        return bool(_VOLUME_NAME.fullmatch(self.notify))


class SiteSettings(NotifySettings, StepSettings, SecretSettings, StorageSettings, TrackingSettings):
    """Every group with a setting that shapes a step's pod."""


ONLY_CONSTANTS = (*StepSettings.model_fields, "notify")
"""KFP takes these only as constants."""
COMPILED_IN = (
    "pvc_name",
    "hf_secret",
    "s3_secret",
    "mlflow_secret",
    "publish_secret",
    *ONLY_CONSTANTS,
)
"""The settings that shape the steps' pods, and so cannot come from the field ``settings``."""


def volume_name(name: str, setting: str) -> str:
    """Refuse a name that KFP could not give to a volume."""
    if not _VOLUME_NAME.fullmatch(name):
        raise SettingsError(
            f"{setting} must have up to 63 lower-case letters, digits and dashes, and no dot, "
            "because KFP names a volume after it. Create the object under such a name."
        )
    return name
