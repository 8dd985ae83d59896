"""A line of versions: ``published/<name>/v<N>/``, which never change, and ``current``."""

import contextlib
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from kfp_finetune.errors import SettingsError, StoreError, suggestion
from kfp_finetune.records import Origin, Record, Scores
from kfp_finetune.settings import NameSettings
from kfp_finetune.storage.manifests import Manifest
from kfp_finetune.storage.opening import open_store
from kfp_finetune.storage.store import Store

PUBLISHED, HELD_OUT = "published", "held-out"
_CURRENT, _PENDING = "current", "pending"


class Version(Record):
    """What a version was made from."""

    file_name = "version.json"

    number: int
    created: str
    training: str
    """The name of its entry in the store, which stands for the model, the data and the settings."""
    has_model: bool
    base: Origin
    dataset: Origin
    data_settings: dict[str, Any]
    tuned: Scores


def published_names(store: Store) -> list[str]:
    """Every name that a run has used."""
    return sorted(store.place(store.root / PUBLISHED).top_names())


class VersionHistory:
    """The versions of one name. Changes are made under :meth:`locked`."""

    def __init__(self, name: str, store: Store | None = None) -> None:
        if not name:
            raise SettingsError("name is empty. Give the name that the model is published under.")
        self.name, self.store = NameSettings(name=name).name, store or open_store()
        self.root = self.store.root / PUBLISHED / name
        self.place = self.store.place(self.root)

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Be the only one to change this line."""
        with self.store.locked(self.root / "line"):
            yield

    def versions(self) -> list[Version]:
        """Oldest first."""
        whole = (re.fullmatch(rf"v(\d+)/{Manifest.file_name}", n) for n in self.place.names())
        found = (self._version(number) for number in sorted(int(m[1]) for m in whole if m))
        return [version for version in found if version]

    def current(self) -> Version | None:
        """The version that ``current`` names."""
        link = self.root / _CURRENT
        target = (
            os.readlink(link) if link.is_symlink() else (self.place.read(_CURRENT) or b"").decode()
        )
        return self._version(int(target.strip()[1:])) if target else None

    def folder(self, number: int) -> Path:
        """Where a version is."""
        return self.root / f"v{number}"

    def open(self, number: int) -> Path:
        """A version's folder, checked against its manifest."""
        if not self.store.is_intact(folder := self.folder(number)):
            raise StoreError(f"{self.store.address(folder)} was changed after it was published.")
        return folder

    def begin_switch(self, number: int) -> None:
        """Before a version is added: note that it is to become current, in case the step dies."""
        self.place.write(_PENDING, b"%d" % number)

    def finish_switch(self, number: int) -> None:
        """Make a version current if that was begun, and no other has been made current since."""
        if self.place.read(_PENDING) == b"%d" % number:
            self.switch(number)

    def switch(self, number: int) -> None:
        """Make a version the current one, in one move."""
        self._point_at(number)
        (self.place / _PENDING).remove()

    def _point_at(self, number: int) -> None:
        if self.store.is_folder:
            link = self.root / f".{_CURRENT}"
            link.unlink(missing_ok=True)
            with contextlib.suppress(OSError):  # Some shared volumes have no links.
                link.symlink_to(f"v{number}")
                link.replace(self.root / _CURRENT)
                return
        self.place.write(_CURRENT, b"v%d" % number)

    def roll_back(self, number: int | None = None) -> Version:
        """Make an earlier version current: by default the one before."""
        current = self.require_current()
        with self.locked():
            kept = {version.number: version for version in self.versions()}
            current = self.current() or current
            if number is None:
                number = max((n for n in kept if n < current.number), default=None)
            if number not in kept:
                wanted = f"no v{number}" if number else f"no version before v{current.number}"
                raise SettingsError(
                    f"{self.name} has {wanted}; it has v{', v'.join(map(str, kept))}."
                )
            self.open(number)
            self.switch(number)
        return kept[number]

    def require_current(self) -> Version:
        """The current version, which must exist."""
        if not (current := self.current()):
            advice = (
                suggestion(self.name, published_names(self.store)) or " See kfp-finetune versions."
            )
            raise SettingsError(f"Nothing is published as {self.name} in {self.store}.{advice}")
        return current

    def pin(self, user: str, *numbers: int) -> None:
        """Keep versions for as long as something, such as a service, uses them."""
        self.place.write(f"pins/{user}", " ".join(map(str, numbers)).encode())

    def pinned(self, user: str = "") -> set[int]:
        """The versions that one user, or any, has pinned."""
        pins = self.place / "pins"
        names = [user] if user else pins.names()
        return {int(number) for name in names for number in (pins.read(name) or b"").split()}

    def trim(self, keep: int) -> None:
        """Delete all but the newest versions, the current one and the pinned ones."""
        current = self.current()
        in_use = self.pinned() | {current.number if current else 0}
        for version in self.versions()[:-keep]:
            if version.number not in in_use:
                self.store.remove(self.folder(version.number))

    def _version(self, number: int) -> Version | None:
        return (self.place / f"v{number}").load(Version)
