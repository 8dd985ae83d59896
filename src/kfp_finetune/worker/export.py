"""Writing a finished training's weights as a merged model and as an adapter."""

import shutil
from pathlib import Path

from kfp_finetune.data.export import export_tokenizer
from kfp_finetune.engine.ranks import Ranks
from kfp_finetune.models import export
from kfp_finetune.tasks.specs import TrainTask


def write_export(task: TrainTask, merged: export.MergedModel, folder: Path, ranks: Ranks) -> None:
    """The ranks share the merged model's files out; the first writes all that is small."""
    model, adapter = folder / "model", folder / "adapter"
    wanted = {
        model: task.settings.export != "adapter",
        adapter: merged.lora and task.settings.export != "merged",
    }
    mine = list(filter(wanted.get, wanted)) if ranks.is_leader else []
    for path in mine:
        shutil.rmtree(path, ignore_errors=True)  # What an interrupted export left.
        path.mkdir()
    ranks.barrier()
    if wanted[model]:
        model.mkdir(exist_ok=True)  # This node may have a disk of its own.
        for name in list(merged.shards)[ranks.rank :: ranks.size]:
            with ranks.heartbeat():
                merged.write_shard(model, name)
    if model in mine:
        merged.write_description(model)
    if merged.lora and adapter in mine:
        export.export_adapter(adapter, task.base, merged.base, merged.trained, merged.lora)
    for path in mine:
        export_tokenizer(path, task.base, task.tokens)
    ranks.barrier()
