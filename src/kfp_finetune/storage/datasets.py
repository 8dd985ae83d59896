"""Getting a dataset's files, as they are."""

from pathlib import Path

from kfp_finetune.errors import SourceError
from kfp_finetune.locations import HubLocation, parse_location
from kfp_finetune.settings import DatasetSettings
from kfp_finetune.storage.hashing import list_files
from kfp_finetune.storage.sources import Source, describe, open_files, store_files, usable_in_place
from kfp_finetune.storage.store import Store


def download_dataset(
    settings: DatasetSettings, store: Store | None = None
) -> tuple[Source, Source | None]:
    """Make the training set, and the evaluation set if one is named, available to every step."""
    store = store or Store()
    subset = settings.dataset_subset
    dataset = fetch_dataset(settings.dataset, store, subset=subset, split=settings.dataset_split)
    if not settings.has_eval_set:
        return dataset, None
    return dataset, fetch_dataset(
        settings.eval_dataset or settings.dataset,
        store,
        subset=subset,
        split=settings.eval_split or None,
    )


def fetch_dataset(
    dataset: str | Path, store: Store, *, subset: str = "", split: str | None = "train"
) -> Source:
    """Make one set of files available. ``split=None`` means a Hub dataset's evaluation split."""
    location = parse_location(str(dataset), "dataset")
    if isinstance(location, HubLocation):
        path = _from_hub(location, store, subset, split)
    else:
        remote = open_files(location, store, "dataset")
        in_place = usable_in_place(location, store)
        if in_place and in_place.is_file():
            return describe(in_place, remote.names, store)
        names = _data_files(remote.names, str(location))
        if in_place:
            return describe(in_place, names, store)
        path = store_files(remote, names, store, "datasets")
    return describe(path, _data_files(list_files(path), str(location)), store)


def _from_hub(location: HubLocation, store: Store, subset: str, split: str | None) -> Path:
    # Slow to import, and often not needed.
    from kfp_finetune.storage.hub import HubRepository
    from kfp_finetune.storage.hub_splits import split_files

    repository = HubRepository(location, "dataset")
    if location.path:
        named = [name for name in repository.names if f"{name}/".startswith(f"{location.path}/")]
        names = _data_files(named, str(location))
    else:
        visible = _data_files(repository.names, str(location))
        names = split_files(str(location), visible, repository.card, subset, split)
    return store_files(repository, names, store, "datasets")


def _data_files(names: list[str], uri: str) -> list[str]:
    """Leave out what writers of data put beside it: markers, checksums, notes and leftovers."""
    kept = [
        name
        for name in names
        if not any(part.startswith(("_", ".")) for part in name.split("/"))
        and not Path(name).name.upper().startswith(("README", "LICENSE"))
    ]
    if not kept:
        raise SourceError(
            f"{uri} has no data files (names that start with _ or . do not count). "
            "Check the path, and that whatever writes the data has finished."
        )
    return kept
