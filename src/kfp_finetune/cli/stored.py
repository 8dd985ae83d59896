"""The commands that work on a store."""

import argparse
import json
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
"""A running step updates its record far more often, so a run this silent has probably died."""


def runs(arguments: argparse.Namespace) -> None:
    """List the runs, of one name or of all, with how each ended, its time and its GPU-hours."""
    from kfp_finetune.outcomes.record import outcomes

    store = _store(arguments)
    everything = outcomes(store)
    found = [each for each in everything if arguments.name in (None, each.name)]
    if arguments.name and not found:
        advice = suggestion(arguments.name, {each.name for each in everything})
        raise SettingsError(f"{store} has no record of a run of {arguments.name}.{advice}")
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
            note = each.step
            if silence > _SILENT_SECONDS:
                note += f", silent for {duration(silence)}"
        print(
            f"{each.started:%Y-%m-%d %H:%M}Z  {each.name}  {each.status:<10}  "
            f"{f'v{number}' if number else '-':<4}  {duration(each.seconds):>7}  "
            f"{each.gpu_hours:7.2f} GPU-h  {each.run_id}  {textwrap.shorten(note, 160)}"
        )


def download(arguments: argparse.Namespace) -> None:
    """Download a model into a store, for example to fill the model cache that teams share."""
    from kfp_finetune.storage import download_model

    store = _store(arguments, may_be_new=True)
    print(store.address(download_model(arguments.uri, store).path))


def versions(arguments: argparse.Namespace) -> None:
    """List the published versions, of one name or of all. A star marks the current one."""
    from kfp_finetune.storage.versions import VersionHistory, published_names

    store = _store(arguments)
    if arguments.name:
        VersionHistory(arguments.name, store).require_current()
    for name in [arguments.name] if arguments.name else published_names(store):
        history = VersionHistory(name, store)
        current = history.current()
        for version in history.versions():
            is_current, location = version == current, f"{history.place}/v{version.number}"
            if arguments.json:
                shown = version.model_dump(mode="json", exclude={"identity", "data_settings"})
                print(json.dumps(shown | {"current": is_current, "location": location}))
                continue
            figures = (
                version.tuned.model_dump(include={"loss"}, exclude_none=True)
                | version.tuned.metrics
            )
            columns = [
                f"{'*' if is_current else ' '} {history.name}",
                f"v{version.number}",
                version.created,
                *(f"{name} {value:.4f}" for name, value in figures.items()),
                f"({version.data_changes})" if version.data_changes else "",
                location,
            ]
            print("  ".join(filter(None, columns)))


def rollback(arguments: argparse.Namespace) -> None:
    """Make another version the current one, in the store, its output folders and its registry."""
    from kfp_finetune.publishing.model_registry import update_registries
    from kfp_finetune.runs.deliver import restore_outputs
    from kfp_finetune.storage.versions import VersionHistory

    history = VersionHistory(arguments.name, _store(arguments))
    print(f"{arguments.name} v{history.roll_back(arguments.version).number} is current.")
    for output in restore_outputs(history):
        print(f"{output} now holds it.")
    for url in update_registries(history):
        print(f"The Model Registry at {url} shows it as current.")
    log.info(
        "The next run also rolls back the copy in publish_to. To roll back a service now, "
        "call Client.serve."
    )


def version_number(text: str) -> int:
    """Parse ``v3`` or ``3``."""
    return int(text.removeprefix("v"))


def prune(arguments: argparse.Namespace) -> None:
    """Delete the store's entries that have not been used lately. Published versions stay."""
    if not arguments.days >= 0:
        raise SettingsError(f"--days is {arguments.days}, but it must be 0 or more.")
    from kfp_finetune.publishing.retention import prune

    for name in prune(_store(arguments), arguments.days, dry_run=arguments.dry_run):
        print(name)


def _store(arguments: argparse.Namespace, *, may_be_new: bool = False) -> "Store":
    from kfp_finetune.storage import open_store

    settings = StorageSettings.from_values(given_settings(arguments))
    store = open_store(settings, arguments.store or "")
    if store.is_folder and not may_be_new and not store.root.is_dir():
        raise SettingsError(f"There is no store at {store}. Name it with --store.")
    return store
