"""What is known of the model that an output folder holds."""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from kfp_finetune.errors import DamagedRecordError, OutputError, StoreError
from kfp_finetune.records import Result
from kfp_finetune.storage.output import PREVIOUS_RESULT, Output, open_output
from kfp_finetune.storage.places import Place
from kfp_finetune.storage.store import Store
from kfp_finetune.storage.versions import EXPORTS, ModelIdentity, Version, VersionHistory

DELIVERED = ".delivered"
"""Has all of a version but its weights, so that the model can be judged without its store."""


@dataclass(frozen=True, kw_only=True)
class DeliveredModel:
    """The model in ``model/`` or ``adapter/`` of an output folder."""

    identity: ModelIdentity
    has_model: bool
    version: Version | None
    """What it was made from. An output of release 0.1.0 has this only if its store has."""
    result: Result | None = None
    """Where ``version`` is unknown, the result that describes the model, if one is left."""

    @classmethod
    def find(cls, output: Output, store: Store) -> "DeliveredModel | None":
        """Return the model that an output folder holds, if any."""
        place = open_output(output, store)
        names = [name for name in place.names() if name.startswith(EXPORTS)]
        if not any(name.endswith(".safetensors") for name in names):
            return None
        has_model = any(name.startswith("model/") for name in names)
        try:
            version = (place / DELIVERED).load(Version)
        except DamagedRecordError:
            raise OutputError(
                f"{place}/{DELIVERED}/{Version.file_name} is damaged, so the model there cannot "
                "be guarded. Restore the file, or delete it to have only the weights compared."
            ) from None
        result = None if version else _result_of_model(place)
        if result and result.published_version:
            with suppress(StoreError):  # The store may be another one, or have deleted it.
                stored = VersionHistory(result.name, store).version(result.published_version)
                version = stored if stored.tuned == result.tuned else None
        if version and version.identity:
            return cls(identity=version.identity, has_model=has_model, version=version)
        if isinstance(output, Path):
            hashes = store.hasher.hashes(output, names)
        else:
            hashes = {name: place.sha256(name) for name in names}
        return cls(
            identity=ModelIdentity.of(hashes), has_model=has_model, version=None, result=result
        )

    def number_in(self, history: VersionHistory) -> int | None:
        """Return which version of a name the model is, even if that has been deleted since."""
        versions = history.versions()
        same = [
            v.number for v in versions if v.identity and self.identity.has_weights_of(v.identity)
        ]
        own = self.version.number if self.version and self.version.name == history.name else 0
        kept = [version.number for version in versions]
        was_deleted = own and own not in kept and own < max(kept, default=0)
        return own if own in same or was_deleted else max(same, default=None)


def _result_of_model(place: Place) -> Result | None:
    for name in (Result.file_name, PREVIOUS_RESULT):
        with suppress(StoreError):
            result = Result.parse(place.read(name) or b"", name)
            if result.status in ("succeeded", "unchanged"):
                return result
    return None
