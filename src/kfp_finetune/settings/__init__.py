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

__all__ = [
    "GROUPS",
    "DataSettings",
    "DatasetSettings",
    "EvaluationSettings",
    "JobSettings",
    "LaunchSettings",
    "ModelSettings",
    "OutputSettings",
    "SecretSettings",
    "Settings",
    "SettingsGroup",
    "ShardSettings",
    "StorageSettings",
    "TrainingSettings",
    "VerdictSettings",
    "read_config",
]
