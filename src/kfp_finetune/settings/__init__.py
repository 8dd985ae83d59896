"""Every setting, once. Flags, ``--config`` files and KFP parameters are derived from here."""

from kfp_finetune.settings.base import SettingsGroup
from kfp_finetune.settings.config import read_config
from kfp_finetune.settings.data import DatasetSettings, ShardSettings
from kfp_finetune.settings.groups import GROUPS, Settings
from kfp_finetune.settings.jobs import JobSettings, LaunchSettings
from kfp_finetune.settings.places import (
    ModelSettings,
    OutputSettings,
    SecretSettings,
    StorageSettings,
)
from kfp_finetune.settings.preparation import DataSettings
from kfp_finetune.settings.publishing import (
    GateSettings,
    GgufSettings,
    MetricSettings,
    NameSettings,
    PublishSettings,
    ServeSettings,
    TrackingSettings,
    VerdictSettings,
)
from kfp_finetune.settings.search import SearchSettings
from kfp_finetune.settings.site import NotifySettings, StepSettings
from kfp_finetune.settings.training import EvaluationSettings, TrainingSettings

__all__ = [
    "GROUPS",
    "DataSettings",
    "DatasetSettings",
    "EvaluationSettings",
    "GateSettings",
    "GgufSettings",
    "JobSettings",
    "LaunchSettings",
    "MetricSettings",
    "ModelSettings",
    "NameSettings",
    "NotifySettings",
    "OutputSettings",
    "PublishSettings",
    "SearchSettings",
    "SecretSettings",
    "ServeSettings",
    "Settings",
    "SettingsGroup",
    "ShardSettings",
    "StepSettings",
    "StorageSettings",
    "TrackingSettings",
    "TrainingSettings",
    "VerdictSettings",
    "read_config",
]
