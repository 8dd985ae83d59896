"""A user's own script as the trainer."""

import hashlib
import json
from collections.abc import Iterator, Mapping
from pathlib import Path

from kfp_finetune.core.hashing import digest
from kfp_finetune.core.logs import log
from kfp_finetune.errors import SourceError
from kfp_finetune.settings import LaunchSettings, TrainingSettings
from kfp_finetune.settings.training import TrainerSettings
from kfp_finetune.storage import Store
from kfp_finetune.storage.output import METRICS_FILE
from kfp_finetune.trainers.logged import clean_metrics, read_objects
from kfp_finetune.trainers.trainer import IMPORTS_NEIGHBOURS, Checkpoint, Program, Request, Trainer
from kfp_finetune.trainers.weights import is_adapter

_SCRIPT, _SETTINGS = "trainer_script.py", "settings.json"


class Script(Trainer):
    """Runs a copy of the file, so that an edit during the run cannot falsify the key."""

    title = "the script"
    has_our_nf4 = False

    def __init__(self, settings: TrainingSettings, launch: LaunchSettings, store: Store) -> None:
        super().__init__(settings, launch, store)
        path = store.folder(settings.trainer_script, "trainer_script")
        try:
            self._source = path.read_bytes()
        except OSError as error:
            raise SourceError(
                f"Cannot read the trainer_script {path}: {error.strerror}. Give one Python file; "
                "on a cluster, write pvc://claim/train.py."
            ) from None

    def identity(self) -> dict[str, str]:
        """The variables count too, since a script may take its own options from them."""
        variables = {"env": digest(self.launch.env)} if self.launch.env else {}
        return {"trainer_script": hashlib.sha256(self._source).hexdigest(), **variables}

    def program(self, request: Request) -> Program:
        values = request.settings.values_of(TrainingSettings)
        told = {name: values[name] for name in values if name not in TrainerSettings.model_fields}
        told["untrained_tokens"] = request.untrained_tokens
        if request.untrained_tokens and request.settings.method != "full":
            log.warning(
                "The base model never trained the token ids %s, which the rows teach. An adapter "
                "learns them only if the script passes them to PEFT as trainable_token_indices.",
                request.untrained_tokens,
            )
        return Program(
            arguments=[str(request.folder / _SCRIPT), *self.arguments],
            files={_SCRIPT: self._source, _SETTINGS: json.dumps(told, indent=2).encode()},
            env={**IMPORTS_NEIGHBOURS, "KFP_FINETUNE_SETTINGS": str(request.folder / _SETTINGS)},
        )

    def metrics(self, output: Path) -> Iterator[Mapping[str, object]]:
        return read_objects(output / METRICS_FILE)

    def checkpoint(self, request: Request) -> Checkpoint:
        adapter, folder = request.output / "adapter", request.output / "model"
        records = clean_metrics(self.metrics(request.output))
        named = [int(record["best_step"]) for record in records if "best_step" in record]
        # The folder outlasts a failed start, whose adapter must not win over a later model.
        is_newer = _written(folder) > _written(request.folder, _SCRIPT) > _written(adapter)
        if is_adapter(adapter) and not is_newer:
            folder = adapter
        return Checkpoint(folder, named[-1] if named and named[-1] > 0 else None)


def _written(folder: Path, pattern: str = "*.safetensors") -> float:
    """Return when the last of some files was written. The script is copied at every start."""
    return max((path.stat().st_mtime for path in folder.glob(pattern)), default=0)
