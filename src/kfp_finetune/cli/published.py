"""``kfp-finetune versions``, ``rollback`` and ``prune``."""

import argparse
from typing import TYPE_CHECKING

from kfp_finetune.cli.flags import given_settings
from kfp_finetune.errors import SettingsError
from kfp_finetune.logs import log
from kfp_finetune.settings import StorageSettings

if TYPE_CHECKING:
    from kfp_finetune.storage import Store


def versions(arguments: argparse.Namespace) -> None:
    """List the published versions, of one name or of all. A star marks the current one."""
    from kfp_finetune.publishing.versions import Line, line_names

    store = _store(arguments)
    if arguments.line:
        Line(arguments.line, store).require_current()
    for line in (
        Line(name, store) for name in ([arguments.line] if arguments.line else line_names(store))
    ):
        current = line.current()
        for version in line.versions():
            print(
                f"{'*' if version == current else ' '} {line.name}  v{version.number}  "
                f"{version.created}  loss {version.tuned.loss:.4f}  {line.place}/v{version.number}"
            )


def rollback(arguments: argparse.Namespace) -> None:
    """Make another version the current one."""
    from kfp_finetune.publishing.versions import Line

    version = Line(arguments.line, _store(arguments)).roll_back(arguments.version)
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


def _store(arguments: argparse.Namespace) -> "Store":
    from kfp_finetune.storage.store import Store, open_store

    settings = StorageSettings.picked_from(given_settings(arguments))
    store = open_store(arguments.store, settings) if arguments.store else Store(settings)
    if store.is_folder and not store.root.is_dir():
        raise SettingsError(f"There is no store at {store}. Name it with --store.")
    return store
