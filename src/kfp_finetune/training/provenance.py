"""Recognising that a published version was already trained on a run's inputs.

A run that continues from the current version starts from other weights than that version did, so
its key is new every night. What counts is the rest of the key: if a version has it too, there is
nothing new to learn. A version keeps its keys and records, because its entries may be pruned.
"""

from collections.abc import Iterator
from pathlib import Path

from kfp_finetune.records import Record, Search, Training
from kfp_finetune.storage import Store
from kfp_finetune.storage.manifests import Manifest
from kfp_finetune.storage.sources.published import NamedVersion
from kfp_finetune.storage.versions import Version
from kfp_finetune.training.keys import Key


class Provenance(Record):
    """The store keys and the records of the training and the search that made a version."""

    file_name = "provenance.json"

    training_key: Key
    training: Training
    search_key: Key | None = None
    search: Search | None = None


def provenance_files(training: Path, search: Path | None) -> dict[str, bytes]:
    """Return the file for a new version. A training that is no entry of the store has none."""
    found = _read_entries(training, search)
    return {Provenance.file_name: found.as_bytes()} if found else {}


def versions_to_match(start: NamedVersion | None) -> list[Version]:
    """List the versions whose inputs a run that continues from ``start`` must not train on again.

    They are the current one and those that it was rolled back from. A run that names a version by
    its number has the same key every time, and trains on whatever it is given.
    """
    if not (start and start.follows_current):
        return []
    return [each for each in start.history.versions() if each.number >= start.record.number]


def provenances(start: NamedVersion | None, store: Store) -> Iterator[tuple[int, Provenance]]:
    """Yield the number and the provenance of each of :func:`versions_to_match`, if it is known."""
    for version in versions_to_match(start):
        assert start
        found = store.place(start.history.folder(version.number)).load(Provenance)
        # The versions of release 0.1.0 have only the name of their entry.
        entries = (store.root / kind / version.training for kind in ("exports", "trainings"))
        if not found and (entry := next(filter(store.is_intact, entries), None)):
            found = _read_entries(entry, None)
        if found:
            yield version.number, found


def _read_entries(training: Path, search: Path | None) -> Provenance | None:
    if not (training / Manifest.file_name).is_file():
        return None
    return Provenance(
        training_key=Manifest.read(training).key,
        training=Training.read(training).without_rows(),
        search_key=Manifest.read(search).key if search else None,
        search=Search.read(search) if search else None,
    )
