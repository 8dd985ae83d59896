"""Getting a dataset's files, as they are."""

import re
from pathlib import Path

from kfp_finetune.errors import SourceError, suggestion
from kfp_finetune.hashing import list_files
from kfp_finetune.locations import HubLocation, parse_location
from kfp_finetune.logs import log
from kfp_finetune.settings import DatasetSettings
from kfp_finetune.storage.sources import Source, describe, open_files, store_files, usable_in_place
from kfp_finetune.storage.store import Store

_NOTES = re.compile(r"(readme|licen[cs]e)(\.(md|txt|rst))?", re.IGNORECASE)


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
        subset=settings.eval_subset
        or (subset if settings.eval_dataset in ("", settings.dataset) else ""),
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
        if not named:
            advice = suggestion(location.path, repository.names) or " Check the path."
            raise SourceError(f"{location} is not in that repository.{advice}")
        names = _data_files(named, str(location))
    else:
        visible = _data_files(repository.names, str(location))
        names = split_files(str(location), visible, repository.card, subset, split)
        more = f" and {len(names) - 5} more" if len(names) > 5 else ""
        log.info("Taking from %s: %s%s", location, ", ".join(names[:5]), more)
    return store_files(repository, names, store, "datasets")


def _data_files(names: list[str], uri: str) -> list[str]:
    """Leave out what writers of data put beside it: markers, checksums, notes and leftovers."""
    kept = [
        name
        for name in names
        if not any(part.startswith(("_", ".")) for part in name.split("/"))
        and not _NOTES.fullmatch(Path(name).name)
    ]
    if len(names) == 1 and uri.endswith(f"/{names[0]}"):  # A file that was asked for by name.
        return names
    if not kept:
        raise SourceError(
            f"{uri} has no data files (names that start with _ or . do not count). "
            "Check the path, and that whatever writes the data has finished."
        )
    return kept
