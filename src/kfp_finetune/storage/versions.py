"""A name's versions: the immutable folders ``published/<name>/v<N>/``, and ``current``."""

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

PUBLISHED = "published"
HELD_OUT = "held-out"
_CURRENT = "current"
_PENDING = "pending"


class Version(Record):
    """What a version was made from."""

    file_name = "version.json"

    number: int
    created: str
    training: str
    """The name of the training's store entry, which identifies its model, data and settings."""
    has_model: bool
    base: Origin
    dataset: Origin
    data_settings: dict[str, Any]
    tuned: Scores


def published_names(store: Store) -> list[str]:
    """Return every name that a run has used."""
    return sorted(store.place(store.root / PUBLISHED).top_names())


class VersionHistory:
    """The versions of one name. Hold :meth:`locked` while changing them."""

    def __init__(self, name: str, store: Store | None = None) -> None:
        if not name:
            raise SettingsError("name is empty. Give the name that the model is published under.")
        self.name = NameSettings(name=name).name
        self.store = store or open_store()
        self.root = self.store.root / PUBLISHED / name
        self.place = self.store.place(self.root)

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Keep every other process, on any machine, from changing this name's versions."""
        with self.store.locked(self.root / "line"):
            yield

    def versions(self) -> list[Version]:
        """Return the complete versions, oldest first."""
        whole = (re.fullmatch(rf"v(\d+)/{Manifest.file_name}", n) for n in self.place.names())
        found = (self._version(number) for number in sorted(int(m[1]) for m in whole if m))
        return [version for version in found if version]

    def current(self) -> Version | None:
        """Return the version that ``current`` names. That is a symbolic link, or else a file."""
        link = self.root / _CURRENT
        target = (
            os.readlink(link) if link.is_symlink() else (self.place.read(_CURRENT) or b"").decode()
        )
        return self._version(int(target.strip()[1:])) if target else None

    def folder(self, number: int) -> Path:
        """Return the path of a version."""
        return self.root / f"v{number}"

    def open(self, number: int) -> Path:
        """Return a version's folder, after checking it against its manifest."""
        if not self.store.is_intact(folder := self.folder(number)):
            raise StoreError(f"{self.store.address(folder)} was changed after it was published.")
        return folder

    def begin_switch(self, number: int) -> None:
        """Record that a new version is to become current, in case the step dies before that."""
        self.place.write(_PENDING, b"%d" % number)

    def finish_switch(self, number: int) -> None:
        """Complete an interrupted switch, unless another version has become current since."""
        if self.place.read(_PENDING) == b"%d" % number:
            self.switch(number)

    def switch(self, number: int) -> None:
        """Make a version the current one, atomically."""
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
        """Return the current version, which must exist."""
        if not (current := self.current()):
            advice = (
                suggestion(self.name, published_names(self.store)) or " See kfp-finetune versions."
            )
            raise SettingsError(f"Nothing is published as {self.name} in {self.store}.{advice}")
        return current

    def pin(self, user: str, *numbers: int) -> None:
        """Set the versions that ``user``, such as a service, protects from deletion."""
        self.place.write(f"pins/{user}", " ".join(map(str, numbers)).encode())

    def pinned(self, user: str = "") -> set[int]:
        """Return the versions that ``user`` has pinned, or by default that anyone has."""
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
