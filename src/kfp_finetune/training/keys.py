"""The store key of a training, and finding a training of the same weights under another key.

A key names everything that the entry records: where the model and the data came from, and the
form of the export. Less than that shapes the weights. So before anything is trained, the store is
searched for an entry whose key differs only in what does not.
"""

from collections.abc import Iterator
from typing import Any, get_args

from kfp_finetune.core.hashing import digest
from kfp_finetune.settings import TrainingSettings

Key = dict[str, Any]

RECIPE = 1
"""Part of the store key: raise it when the same inputs would give other weights."""

_EXPORT_FORMS = get_args(TrainingSettings.model_fields["export"].annotation)


def with_each_export(key: Key) -> Iterator[Key]:
    """Yield a key, and then the keys that differ from it only in ``export``."""
    yield key
    for form in _EXPORT_FORMS:
        if form != key["settings"]["export"]:
            yield key | {"settings": key["settings"] | {"export": form}}


def token_shards(hashes: dict[str, str]) -> dict[str, str]:
    """Keep the files of prepared data that hold its tokens. The others only describe them."""
    return {name: hashed for name, hashed in hashes.items() if name.endswith(".arrow")}


def weights_identity(key: Key) -> str:
    """Digest the part of a training's key that shapes the weights."""
    # In a key, max_steps is resolved, so epochs has nothing more to say.
    settings = {n: value for n, value in key["settings"].items() if n not in ("export", "epochs")}
    return digest([key["recipe"], key["model"]["fingerprint"], token_shards(key["data"]), settings])
