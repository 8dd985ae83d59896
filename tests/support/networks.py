"""Our networks, outside a job."""

from kfp_finetune.settings.groups import ComputeSettings
from kfp_finetune.training.compute import Compute
from kfp_finetune.training.ranks import Ranks


def load_replica(folder, **options):
    return Compute(ComputeSettings(), Ranks(), longest_row=0).load(folder, **options)
