"""The pipelines. Their compiled YAML lies beside them, ready to upload."""

from kfp_finetune.pipelines._pipeline import compile_pipeline
from kfp_finetune.pipelines.finetune import finetune, finetune_on

__all__ = ["compile_pipeline", "finetune", "finetune_on"]
