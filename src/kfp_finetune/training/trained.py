"""A finished training in the store."""

from pathlib import Path

from kfp_finetune.records import Training


class TrainedModel:
    """The folder that ``train`` wrote."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.record = Training.read(folder)
        self.model = folder / "model" if (folder / "model").is_dir() else None
        self.adapter = folder / "adapter" if (folder / "adapter").is_dir() else None

    @property
    def tuned(self) -> Path | None:
        """The merged model, or else the adapter. None if no checkpoint beat the base model."""
        return self.model or self.adapter
