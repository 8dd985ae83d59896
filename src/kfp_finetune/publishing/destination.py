"""What every kind of ``publish_to`` has in common: it belongs to one name in one store."""

from abc import ABC, abstractmethod
from collections.abc import Iterable

from kfp_finetune.core.hashing import digest
from kfp_finetune.core.locations import Location, OciLocation
from kfp_finetune.errors import SourceError
from kfp_finetune.publishing.card import CARD_FILE, subject_of
from kfp_finetune.records import Record
from kfp_finetune.settings import PublishSettings
from kfp_finetune.storage.versions import Version, VersionHistory


class Copy(Record):
    """Whose models a destination holds, and which files we have written there."""

    file_name = ".kfp-finetune-copy.json"
    remedy = "Delete it, and run again."

    name: str
    history: str
    """A random id, which tells the name's versions from those of that name in another store."""
    files: list[str]


def other_model_advice(theirs: str, ours: str, setting: str) -> str:
    """Say why the model of another name or store is not replaced, and the ways out."""
    whose, way_out = f"the name {theirs}, and this one is {ours}", f"Set name to {theirs}"
    if theirs == ours:
        whose, way_out = f"the name {theirs} in another store", "Use that store"
    return (
        f"holds a model of {whose}, so it would be replaced without a comparison. {way_out}, "
        f"choose another {setting}, or set compare_published=false for one run to replace it."
    )


class Destination(ABC):
    """A place that receives copies. With ``replace``, it may hold another name's or store's."""

    def __init__(
        self,
        location: Location | OciLocation,
        history: VersionHistory,
        settings: PublishSettings,
        replace: bool,
    ) -> None:
        self.location = location
        self.history = history
        self.settings = settings
        self.replace = replace
        self._note = f"copies/{digest(str(location))[:24]}"

    @abstractmethod
    def uri_of(self, version: Version) -> str:
        """Return the storage URI by which KServe would load the copy of a version."""

    @abstractmethod
    def check(self) -> None:
        """Refuse a destination that the next version could not be copied to."""

    @abstractmethod
    def write(self, version: Version) -> None:
        """Check the destination again, and make a version its current one."""

    @property
    def last_tag(self) -> str:
        """The version that this store last copied here, such as ``v3``, or else ""."""
        return (self.history.place.read(self._note) or b"").decode()

    def note_copied(self, tag: str) -> None:
        """Record in the store that a version has arrived."""
        self.history.place.write(self._note, tag.encode())

    def _record(self, files: Iterable[str]) -> Copy:
        history = self.history.identifier(create=True)
        return Copy(name=self.history.name, history=history, files=sorted(files))

    def _record_from_card(self, card: bytes | None, files: Iterable[str]) -> Copy | None:
        """Make the record that release 0.1.0 did not write, if the current card is one of ours."""
        if not (subject := subject_of(card or b"")):
            return None
        name, tag = subject
        is_ours = tag == self.last_tag or card == self.history.place.read(f"{tag}/{CARD_FILE}")
        return Copy(
            name=name, history=self.history.identifier() if is_ours else "?", files=sorted(files)
        )

    def _require_ours(self, found: Copy | None) -> None:
        name = self.history.name
        if (
            found
            and not self.replace
            and (found.name, found.history) != (name, self.history.identifier())
        ):
            advice = other_model_advice(found.name, name, "publish_to")
            raise SourceError(f"{self.location} {advice}")

    def _refuse_files(self, others: Iterable[str]) -> None:
        if names := sorted(others):
            raise SourceError(
                f"{self.location} holds files that kfp-finetune did not write "
                f"({', '.join(names[:3])}). Move them, or choose another publish_to."
            )
