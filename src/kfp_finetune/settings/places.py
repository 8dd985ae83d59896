"""The settings that say where the model, the store and the output are, and their Secrets."""

from typing import Self

from pydantic import Field, field_validator, model_validator

from kfp_finetune.core.locations import HubLocation, parse_location, parse_model_location
from kfp_finetune.errors import SettingsError
from kfp_finetune.settings.base import SettingsGroup, check_url
from kfp_finetune.settings.jobs import (
    kubernetes_name,
)


class ModelSettings(SettingsGroup):
    """Model"""

    model: str = Field(
        description="The model to fine-tune: hf://org/name[@revision], s3://bucket/prefix, "
        "pvc://claim/path, published:NAME[@vN] or a folder."
    )

    @model_validator(mode="after")
    def _check_model(self) -> Self:
        location = parse_model_location(self.model, "model")
        if isinstance(location, HubLocation) and location.path:
            raise SettingsError(
                f"model is {self.model}, but a Hub model is a whole repository: "
                "use hf://org/name or hf://org/name@revision."
            )
        return self


class OutputSettings(SettingsGroup):
    """Output"""

    output: str = Field(
        default="",
        description="The folder, pvc://claim/path or s3://bucket/prefix that receives the model "
        "and the report. "
        "Empty: a folder in the store, called as the run's name is.",
    )

    @model_validator(mode="after")
    def _check_output(self) -> Self:
        if self.output and isinstance(parse_location(self.output, "output"), HubLocation):
            raise SettingsError(
                f"output is {self.output}, but it must be a folder, pvc:// or s3://. "
                "Upload the model from there when the run has ended."
            )
        return self


class StorageSettings(SettingsGroup):
    """Storage"""

    pvc_name: str = Field(
        default="kfp-finetune", description="The PersistentVolumeClaim that holds the store."
    )
    s3_endpoint: str = Field(
        default="",
        description="URL of an S3-compatible server such as MinIO. "
        "Empty: AWS_ENDPOINT_URL, or else AWS.",
    )
    s3_region: str = Field(
        default="", description="Region of the bucket. Empty: AWS_REGION or AWS_DEFAULT_REGION."
    )

    _check_claim = field_validator("pvc_name")(kubernetes_name)

    @field_validator("s3_endpoint")
    @classmethod
    def _check_endpoint(cls, value: str) -> str:
        check_url("s3_endpoint", value, "AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY")
        return value


class SecretSettings(SettingsGroup):
    """Secrets on a cluster"""

    hf_secret: str = Field(
        default="kfp-finetune-hf",
        description="Name of the Secret with the key HF_TOKEN. It need not exist.",
    )
    s3_secret: str = Field(
        default="kfp-finetune-s3",
        description="Name of the Secret with the keys AWS_ACCESS_KEY_ID and "
        "AWS_SECRET_ACCESS_KEY. It need not exist.",
    )
    publish_secret: str = Field(
        default="kfp-finetune-publish",
        description="Name of the Secret with the keys OCI_USERNAME and OCI_PASSWORD, or "
        "MODEL_REGISTRY_TOKEN. It need not exist.",
    )

    _check_secrets = field_validator("hf_secret", "s3_secret", "publish_secret")(kubernetes_name)
