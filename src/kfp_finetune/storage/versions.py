"""A name's versions: the immutable folders ``published/<name>/v<N>/``, and ``current``."""

import contextlib
import os
import re
import shutil
import uuid
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, Self, TypeVar

from kfp_finetune.core.hashing import digest
from kfp_finetune.core.logs import log
from kfp_finetune.errors import DamagedRecordError, SettingsError, StoreError, suggestion
from kfp_finetune.records import DataChanges, DataFile, Origin, Record, Scores, Value
from kfp_finetune.settings import NameSettings
from kfp_finetune.storage.manifests import DAMAGED, Manifest
from kfp_finetune.storage.opening import open_store
from kfp_finetune.storage.store import Store

R = TypeVar("R", bound=Record)

PUBLISHED = "published"
HELD_OUT = "held-out"
EXPORTS = ("model/", "adapter/")
GGUF, MODELFILE = "gguf", "Modelfile"
REQUEST_NOTES = ("serving.json", "system_prompt.txt")
"""These files of an export do not count in its fingerprint when it is used as a base."""
_CURRENT = "current"
_PENDING = "pending"
_WITHDRAWN = "withdrawn"
_IDENTIFIER = "copies/id"


class ModelIdentity(Value):
    """Recognises a model by its content, wherever it lies and whatever its inputs were called."""

    weights: list[str]
    """Any one of these in common shows that two are exports of the same trained weights."""
    files: str

    @classmethod
    def of(cls, hashes: Mapping[str, str]) -> Self:
        """Identify the model in a training, a version or an output, by its files' hashes."""
        exports = {name: each for name, each in hashes.items() if name.startswith(EXPORTS)}
        tensors = [
            {n: each for n, each in exports.items() if re.fullmatch(rf"{top}.*\.safetensors", n)}
            for top in EXPORTS
        ]
        # The log holds its steps' timings, so only the exports of one training share it.
        weights = [*map(digest, filter(None, tensors)), hashes.get("metrics.jsonl")]
        return cls(weights=list(filter(None, weights)), files=digest(exports))

    def has_weights_of(self, other: "ModelIdentity") -> bool:
        """Return whether two models are exports of the same trained weights."""
        return not set(self.weights).isdisjoint(other.weights)


class Version(Record):
    """What a version was made from."""

    file_name = "version.json"

    number: int
    """0 for the model in an output folder that was never published."""
    created: str
    training: str
    """The name of the training's store entry, which identifies its model, data and settings."""
    has_model: bool
    base: Origin
    dataset: Origin
    data_settings: dict[str, Any]
    tuned: Scores
    name: str = ""
    identity: ModelIdentity | None = None
    parent: Origin | None = None
    """The adapter that the training continued."""
    files: list[DataFile] = []  # noqa: RUF012
    """The files of the data."""
    data_changes: DataChanges | None = None
    run_id: str = ""
    """The run that published it."""

    @property
    def export(self) -> str:
        """The folder that holds the merged model, or else the adapter."""
        return "model" if self.has_model else "adapter"


def published_names(store: Store) -> list[str]:
    """Return every name that a run has used."""
    names = store.place(store.root / PUBLISHED).top_names()
    return sorted(name for name in names if not name.startswith("."))  # Such as .DS_Store.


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
        """Return the complete versions, oldest first.

        Raises:
            StoreError: if the record of one is missing or damaged.
        """
        return [self.version(number) for number in self._numbers(Manifest.file_name)]

    def version(self, number: int) -> Version:
        """Return the record of a version that must exist."""
        manifest, version = self._record(number, Manifest), self._record(number, Version)
        identity = ModelIdentity.of(manifest.files)
        return version.model_copy(update={"name": self.name, "identity": identity})

    def current(self) -> Version | None:
        """Return the current version, or None if nothing has been published.

        Raises:
            StoreError: if there are versions, and it is not known which of them is current.
        """
        if number := self._current_number():
            return self.version(number)
        # The step that publishes a first version may have died before making it current.
        numbers = [each for each in self._numbers() if each != self._pending_number()]
        # Without the lock, a first version may also have become current just now.
        if numbers and not self._current_number():
            raise StoreError(
                f"{self.place} has versions, but its {_CURRENT} is missing or damaged, as after a "
                "copy that skips links. Say which version is current: "
                f"kfp-finetune rollback {self.name} v{numbers[-1]}"
            )
        return self.current() if numbers else None

    def check(self) -> None:
        """Raise if a record is missing or damaged, so that no training is spent before that."""
        self.versions()
        self.current()

    def next_number(self) -> int:
        """Return a number that no version has. Only a half-written one is written again."""
        last = max(self._numbers(), default=0)
        is_whole = last in self._numbers(Manifest.file_name)
        return last if last == self._pending_number() and not is_whole else last + 1

    def folder(self, number: int) -> Path:
        """Return the path of a version."""
        return self.root / f"v{number}"

    def open(self, number: int) -> Path:
        """Return a version's folder, after checking it against its manifest."""
        if not self.store.is_intact(folder := self.folder(number)):
            raise StoreError(
                f"{self.store.address(folder)} was changed after it was published. Restore it "
                "from a backup, or run its inputs again, which repairs it."
            )
        return folder

    def repair(self, number: int, sources: Iterable[Path]) -> bool:
        """Restore a version's damaged files from store entries, and say whether it is whole."""
        if self.store.is_intact(folder := self.folder(number)):
            return True
        place, files = self.store.place(folder), self._record(number, Manifest).files
        damaged = {name: hashed for name, hashed in files.items() if place.sha256(name) != hashed}
        if any(name.startswith(f"{GGUF}/") for name in damaged):
            entries = (self.store.entry_path("ggufs", key) for key in self.store.keys("ggufs"))
            sources = [*sources, *entries]
        available = {
            hashed: source / name
            for source in filter(self.store.is_intact, sources)
            for name, hashed in Manifest.read(source).files.items()
        }
        found = {name: available[hashed] for name, hashed in damaged.items() if hashed in available}
        self.store.link(folder, found)
        if found.keys() == damaged.keys():
            (place / DAMAGED).remove()
        if found:
            log.warning("Restored %d damaged files of %s v%d.", len(found), self.name, number)
        return self.store.is_intact(folder)

    def begin_switch(self, number: int) -> None:
        """Record that a new version is to become current, in case the step dies before that."""
        self.place.write(_PENDING, b"%d" % number)

    def finish_switch(self, number: int) -> None:
        """Complete an interrupted switch, unless another version has become current since."""
        if self._pending_number() == number:
            self.switch(number)

    def switch(self, number: int) -> None:
        """Make a version the current one, atomically."""
        self._point_at(number)
        (self.place / _PENDING).remove()

    def _point_at(self, number: int) -> None:
        if self.store.is_folder:
            if self._has_copy_as_current():
                if not self.store.is_intact(self.root / _CURRENT):
                    raise StoreError(
                        f"{self.root / _CURRENT} should be a link, but is a folder that differs "
                        "from the version that it was copied from. Move it away, and then run "
                        f"kfp-finetune rollback {self.name} v{number}"
                    )
                shutil.rmtree(self.root / _CURRENT)
            link = self.root / f".{_CURRENT}"
            link.unlink(missing_ok=True)
            with contextlib.suppress(OSError):  # Some shared volumes have no links.
                link.symlink_to(f"v{number}")
                link.replace(self.root / _CURRENT)
                return
        self.place.write(_CURRENT, b"v%d" % number)

    def roll_back(self, number: int | None = None) -> Version:
        """Make an earlier version current: by default the one before.

        With a number, this also mends a ``current`` that is missing or names a damaged version.
        """
        if not self._numbers():
            self.require_current()
        with self.locked():
            kept = self._numbers(Manifest.file_name)
            wanted = f"no v{number}"
            if number is None:
                now = self._current_number() or self.require_current().number
                number = max((each for each in kept if each < now), default=None)
                wanted = f"no version before v{now}"
            if number not in kept:
                raise SettingsError(
                    f"{self.name} has {wanted}; it has v{', v'.join(map(str, kept))}."
                )
            version = self.version(number)
            self.open(number)
            later = {each for each in kept if number < each <= (self._current_number() or 0)}
            withdrawn = sorted((self.withdrawn() | later) - {number})
            self.place.write(_WITHDRAWN, " ".join(map(str, withdrawn)).encode())
            self.switch(number)
        return version

    def withdrawn(self) -> set[int]:
        """Return the versions that a roll-back has gone back behind."""
        return set(map(int, (self.place.read(_WITHDRAWN) or b"").split()))

    def require_current(self) -> Version:
        """Return the current version, which must exist."""
        if not (current := self.current()):
            advice = (
                suggestion(self.name, published_names(self.store)) or " See kfp-finetune versions."
            )
            raise SettingsError(f"Nothing is published as {self.name} in {self.store}.{advice}")
        return current

    def identifier(self, *, create: bool = False) -> str:
        """Return the random id that tells these versions from the name's in another store."""
        if create and not self.place.read(_IDENTIFIER):
            self.place.write(_IDENTIFIER, uuid.uuid4().hex.encode())
        return (self.place.read(_IDENTIFIER) or b"").decode()

    @property
    def serving_uri(self) -> str:
        """The location of these versions as KServe reads it."""
        store = self.store
        root = f"pvc://{store.settings.pvc_name}" if store.is_folder else str(store)
        return f"{root}/{PUBLISHED}/{self.name}"

    def note_output(self, output: str) -> None:
        """Remember an output folder that has the current version, for a roll-back to find."""
        self.place.write(f"outputs/{digest(output)[:24]}", output.encode())

    def outputs(self) -> list[str]:
        """Return the output folders that versions have been delivered to."""
        notes = self.place / "outputs"
        return [(notes.read(name) or b"").decode() for name in notes.names()]

    def pin(self, user: str, *numbers: int) -> None:
        """Set the versions that ``user``, such as a service, protects from deletion."""
        self.place.write(f"pins/{user}", " ".join(map(str, numbers)).encode())

    def pinned(self, user: str = "") -> set[int]:
        """Return the versions that ``user`` has pinned, or by default that anyone has."""
        pins = self.place / "pins"
        names = [user] if user else pins.names()
        return {int(number) for name in names for number in (pins.read(name) or b"").split()}

    def trim(self, keep: int) -> None:
        """Delete all but the newest versions, the current and pinned ones, and others' bases."""
        current = self.current()
        in_use = self.pinned() | {current.number if current else 0}
        old = {version.number for version in self.versions()[:-keep]} - in_use
        for number in sorted(old and old - self._bases_among(old)):
            self.store.rescue(self.folder(number))
            self.store.remove(self.folder(number))

    def _bases_among(self, old: set[int]) -> set[int]:
        """Return those of some versions that a version which stays was trained from."""
        try:
            staying = [
                version
                for name in published_names(self.store)
                for version in VersionHistory(name, self.store).versions()
                if name != self.name or version.number not in old
            ]
            fingerprints = {number: self._model_fingerprint(number) for number in old}
        except StoreError as error:
            log.warning("No version is deleted, since it may be another's base. %s", error)
            return old
        named = rf"(/{PUBLISHED}/|^{PUBLISHED}:){re.escape(self.name)}[/@]"
        bases: set[int] = set()
        while staying:
            base = staying.pop().base
            for number in old - bases if re.search(named, f"{base.uri}/") else ():
                # A path through the link current has no number.
                is_named = re.search(rf"{named}v{number}/", f"{base.uri}/")
                if is_named or base.fingerprint == fingerprints[number]:
                    bases.add(number)
                    staying.append(self.version(number))
        return bases

    def _model_fingerprint(self, number: int) -> str:
        manifest = (self.place / f"v{number}").load(Manifest)
        files = manifest.files if manifest else {}
        inner = {n.removeprefix("model/"): h for n, h in files.items() if n.startswith("model/")}
        return digest({name: hashed for name, hashed in inner.items() if name not in REQUEST_NOTES})

    def _numbers(self, file: str = "") -> list[int]:
        """Return the numbers of the folders that have a file of this name, or by default any."""
        pattern = re.compile(rf"v(\d+)/{re.escape(file) or '.+'}")
        return sorted({int(m[1]) for m in map(pattern.fullmatch, self.place.names()) if m})

    def _has_copy_as_current(self) -> bool:
        """A copy of the store that follows links has a folder in place of the link."""
        return (self.root / _CURRENT).is_dir() and not (self.root / _CURRENT).is_symlink()

    def _current_number(self) -> int | None:
        """Read ``current``: a symbolic link, or a file where the store has no links."""
        link = self.root / _CURRENT
        if self._has_copy_as_current():
            with contextlib.suppress(StoreError):
                return getattr((self.place / _CURRENT).load(Version), "number", None)
            return None
        target = os.fsencode(os.readlink(link)) if link.is_symlink() else self.place.read(_CURRENT)
        found = re.fullmatch(rb"v(\d+)/?\s*", target or b"")
        return int(found[1]) if found else None

    def _pending_number(self) -> int | None:
        text = self.place.read(_PENDING) or b""
        return int(text) if text.isdigit() else None

    def _record(self, number: int, kind: type[R]) -> R:
        place, state = self.place / f"v{number}", "missing"
        try:
            if record := place.load(kind):
                return record
        except DamagedRecordError:
            state = "damaged"
        raise StoreError(
            f"{place}/{kind.file_name} is {state}, so the versions of {self.name} cannot be "
            f"trusted. Restore it from a backup. Or move v{number} out of the store, and if it was "
            f"current, choose another with: kfp-finetune rollback {self.name} v<N>"
        )
