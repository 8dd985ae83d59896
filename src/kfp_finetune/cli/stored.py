"""The commands that work on a store."""

import argparse
import textwrap
from datetime import UTC, datetime
from typing import TYPE_CHECKING

from kfp_finetune.cli.flags import given_settings
from kfp_finetune.core.logs import duration, log
from kfp_finetune.errors import SettingsError, suggestion
from kfp_finetune.settings import StorageSettings

if TYPE_CHECKING:
    from kfp_finetune.storage import Store

_SILENT_SECONDS = 900
"""A step that runs updates its run's record far more often."""


def runs(arguments: argparse.Namespace) -> None:
    """List the runs, of one name or of all, with how each ended, its time and its GPU-hours."""
    from kfp_finetune.outcomes.record import outcomes

    store = _store(arguments)
    everything = outcomes(store)
    found = [each for each in everything if arguments.line in (None, each.name)]
    if arguments.line and not found:
        advice = suggestion(arguments.line, {each.name for each in everything})
        raise SettingsError(f"{store} has no record of a run of {arguments.line}.{advice}")
    for each in found:
        if arguments.json:
            print(each.model_dump_json())
            continue
        number = each.result and each.result.published_version
        note = each.message
        if each.status == "failed" and each.step:
            note = f"{each.step}: {note}"
        if each.status == "running":
            silence = (datetime.now(UTC) - each.started).total_seconds() - each.seconds
            note = each.step + (
                f", silent for {duration(silence)}" if silence > _SILENT_SECONDS else ""
            )
        print(
            f"{each.started:%Y-%m-%d %H:%M}Z  {each.name}  {each.status:<10}  "
            f"{f'v{number}' if number else '-':<4}  {duration(each.seconds):>7}  "
            f"{each.gpu_hours:7.2f} GPU-h  {each.run_id}  {textwrap.shorten(note, 160)}"
        )


def download(arguments: argparse.Namespace) -> None:
    """Download a model into a store, as into the model cache that teams share."""
    from kfp_finetune.storage import download_model

    store = _store(arguments, may_be_new=True)
    print(store.address(download_model(arguments.uri, store).path))


def versions(arguments: argparse.Namespace) -> None:
    """List the published versions, of one name or of all. A star marks the current one."""
    from kfp_finetune.storage.versions import VersionHistory, published_names

    store = _store(arguments)
    if arguments.line:
        VersionHistory(arguments.line, store).require_current()
    for line in (
        VersionHistory(name, store)
        for name in ([arguments.line] if arguments.line else published_names(store))
    ):
        current = line.current()
        for version in line.versions():
            print(
                f"{'*' if version == current else ' '} {line.name}  v{version.number}  "
                f"{version.created}  loss {version.tuned.loss:.4f}  {line.place}/v{version.number}"
            )


def rollback(arguments: argparse.Namespace) -> None:
    """Make another version the current one."""
    from kfp_finetune.storage.versions import VersionHistory

    version = VersionHistory(arguments.line, _store(arguments)).roll_back(arguments.version)
    print(f"{arguments.line} v{version.number} is current.")
    log.info("A copy elsewhere follows at the next run. To move a service now, call Client.serve.")


def version_number(text: str) -> int:
    """``v3`` or ``3``."""
    return int(text.removeprefix("v"))


def prune(arguments: argparse.Namespace) -> None:
    """Delete what nothing has used lately from the store. Published versions stay."""
    if not arguments.days >= 0:
        raise SettingsError(f"--days is {arguments.days}, but it must be 0 or more.")
    from kfp_finetune.publishing.retention import prune

    for name in prune(_store(arguments), arguments.days, dry_run=arguments.dry_run):
        print(name)


def _store(arguments: argparse.Namespace, *, may_be_new: bool = False) -> "Store":
    from kfp_finetune.storage.opening import open_store

    settings = StorageSettings.from_values(given_settings(arguments))
    store = open_store(settings, arguments.store or "")
    if store.is_folder and not may_be_new and not store.root.is_dir():
        raise SettingsError(f"There is no store at {store}. Name it with --store.")
    return store
