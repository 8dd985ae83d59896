"""Every setting, once. Flags, ``--config`` files and KFP parameters are derived from here."""

from kfp_finetune.settings.base import SettingsGroup
from kfp_finetune.settings.config import read_config
from kfp_finetune.settings.data import DatasetSettings, DataSettings
from kfp_finetune.settings.groups import (
    GROUPS,
    EvaluationSettings,
    ModelSettings,
    OutputSettings,
    SecretSettings,
    Settings,
    ShardSettings,
    StorageSettings,
    TrainingSettings,
    VerdictSettings,
)
from kfp_finetune.settings.jobs import JobSettings, LaunchSettings
from kfp_finetune.settings.publishing import (
    GateSettings,
    NameSettings,
    PublishSettings,
    ServeSettings,
    TrackingSettings,
)
from kfp_finetune.settings.search import SearchSettings

__all__ = [
    "GROUPS",
    "DataSettings",
    "DatasetSettings",
    "EvaluationSettings",
    "GateSettings",
    "JobSettings",
    "LaunchSettings",
    "ModelSettings",
    "NameSettings",
    "OutputSettings",
    "PublishSettings",
    "SearchSettings",
    "SecretSettings",
    "ServeSettings",
    "Settings",
    "SettingsGroup",
    "ShardSettings",
    "StorageSettings",
    "TrackingSettings",
    "TrainingSettings",
    "VerdictSettings",
    "read_config",
]
