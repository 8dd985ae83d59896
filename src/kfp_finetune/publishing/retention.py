"""Deleting entries of the store, and never one that is in use.

Each entry has a note of when it was last used and of the entries that it was made from. Whatever
is kept also keeps those.
"""

import time
from collections.abc import Iterable, Mapping
from pathlib import Path

from kfp_finetune.core.logs import log
from kfp_finetune.records import Record
from kfp_finetune.storage.manifests import Manifest
from kfp_finetune.storage.store import Store
from kfp_finetune.storage.usage import TRIALS, USED, Use, entry_names
from kfp_finetune.storage.versions import VersionHistory, published_names

DAY = 86400
KEPT_RUNS = 2
"""Of each name, beside its current version's: so a night with the same data trains nothing."""
FORGOTTEN_DAYS = 14
"""After which work that was never finished, or another pipeline's use, no longer counts."""
GRACE_SECONDS = 3600
"""An entry that was used so lately may be waiting for a run's next step."""


class Runs(Record):
    """By training, oldest first: when a name's runs ended, and the reports that they ended in."""

    file_name = "runs.json"

    runs: dict[str, tuple[float, list[str]]] = {}  # noqa: RUF012


def forget_old_runs(
    line: VersionHistory, training: str, reports: list[Path], *, delete: bool = True
) -> None:
    """Note a run, and delete what only this name's earlier runs have used."""
    store = line.store
    runs = dict((line.place.load(Runs) or Runs()).runs)
    roots = {*runs.pop(training, (0, []))[1], *filter(None, map(store.entry_name, reports))}
    runs[training] = (time.time(), sorted(roots))
    line.place.save(Runs(runs=runs))
    if not delete:
        return
    uses, unfinished = all_uses(store), store.unfinished()
    long_ago = time.time() - FORGOTTEN_DAYS * DAY
    ended = {name: long_ago for name in unfinished & uses.keys() if uses[name].time < long_ago}
    ended |= dict.fromkeys(_with_inputs(ended, uses), long_ago)
    for when, names in list(runs.values())[:-KEPT_RUNS]:
        ended |= dict.fromkeys(_with_inputs(names, uses), when)
    used_by_others = [n for n, use in uses.items() if use.time > max(long_ago, ended.get(n, 0))]
    gone = _delete(store, uses, ended, used_by_others)
    left = {name: run for name, run in runs.items() if set(run[1]) & uses.keys() - set(gone)}
    line.place.save(Runs(runs=left))


def prune(store: Store, days: float, *, dry_run: bool = False) -> list[str]:
    """Delete the entries that nothing has used for so many days, and give their names.

    Published versions stay, with what the last runs of each name have used.
    """
    uses, since = all_uses(store), time.time() - max(days * DAY, GRACE_SECONDS)
    return _delete(store, uses, uses, [n for n, use in uses.items() if use.time > since], dry_run)


def all_uses(store: Store) -> dict[str, Use]:
    """Of every entry, finished or not. One that has no note counts as used now."""
    listing = store.listing()
    names = sorted(entry_names(listing) | entry_names(listing, ".partial"))
    return {name: _last_use(store, name) or store.note_use(store.root / name) for name in names}


def discard(store: Store, name: str, last: Use) -> bool:
    """Delete an entry and any work on it, unless it has been asked for since ``last``."""
    entry = store.root / name
    if store.is_busy(entry):
        return False
    with store.locked(entry):
        # Whoever asks from here on waits for the lock; whoever asked before has left a note.
        place = store.place(entry)
        manifest = place.read(Manifest.file_name)
        (place / Manifest.file_name).remove()
        if _last_use(store, name) != last:
            if manifest:
                place.write(Manifest.file_name, manifest)
            return False
        trials = store.root / TRIALS / entry.name
        for path in (entry, entry.with_suffix(".partial"), trials, store.root / USED / name):
            store.remove(path)
    return True


def _last_use(store: Store, name: str) -> Use | None:
    try:
        return store.place(store.root / USED / name).load(Use)
    except (ValueError, KeyError):
        return None


def _delete(
    store: Store,
    uses: Mapping[str, Use],
    candidates: Iterable[str],
    kept: list[str],
    dry_run: bool = False,
) -> list[str]:
    kept = kept + [name for name in store.unfinished() if store.is_busy(store.root / name)]
    for line in (VersionHistory(name, store) for name in published_names(store)):
        runs, current = (line.place.load(Runs) or Runs()).runs, line.current()
        for training in (*list(runs)[-KEPT_RUNS:], current.training if current else ""):
            kept += runs.get(training, (0, []))[1]
    doomed = sorted((set(candidates) & uses.keys()) - _with_inputs(kept, uses))
    gone = [name for name in doomed if dry_run or discard(store, name, uses[name])]
    if gone and not dry_run:
        log.info("Deleted %d entries that are no longer used from the store.", len(gone))
    return gone


def _with_inputs(names: Iterable[str], uses: Mapping[str, Use]) -> set[str]:
    found, waiting = set[str](), list(names)
    while waiting:
        if (name := waiting.pop()) not in found:
            found.add(name)
            waiting += uses[name].needs if name in uses else []
    return found
