"""Every setting, once. Flags, ``--config`` files and KFP parameters are derived from here."""

from kfp_finetune.settings.base import SettingsGroup
from kfp_finetune.settings.config import read_config
from kfp_finetune.settings.groups import (
    GROUPS,
    DatasetSettings,
    DataSettings,
    EvaluationSettings,
    ModelSettings,
    OutputSettings,
    Settings,
    StorageSettings,
    TrainingSettings,
    VerdictSettings,
)

__all__ = [
    "GROUPS",
    "DataSettings",
    "DatasetSettings",
    "EvaluationSettings",
    "ModelSettings",
    "OutputSettings",
    "Settings",
    "SettingsGroup",
    "StorageSettings",
    "TrainingSettings",
    "VerdictSettings",
    "read_config",
]
