"""Remembering which commit a branch or tag on the Hub points to, for use during an outage."""

from pathlib import Path

from kfp_finetune.core.hashing import digest
from kfp_finetune.core.locations import HubLocation
from kfp_finetune.storage.places import Folder
from kfp_finetune.storage.store import Store


class RevisionNotes:
    """The commits that a store and its model cache have recorded for one revision."""

    def __init__(self, location: HubLocation, store: Store, cache_root: Path | None) -> None:
        self._name = digest(str(location))[:24]
        self._notes = store.place(store.root / "revisions")
        try:
            noted = Folder(cache_root / "revisions").read(self._name) if cache_root else None
        except OSError:
            noted = None
        self.cached = (noted or b"").decode(errors="replace")
        """The commit that the cache recorded last; empty if there is none."""

    def commits(self) -> list[str]:
        """Return the recorded commits, the more recent first."""
        own = (self._notes.read(self._name) or b"").decode()
        # The store's note is the newer one if the cache has not changed since it was written.
        # Preferring a stale cache would retrain on an older model for as long as the outage lasts.
        is_own_later = self._notes.read(f"{self._name}.cache") == self.cached.encode()
        ordered = [own, self.cached] if is_own_later else [self.cached, own]
        return list(dict.fromkeys(filter(None, ordered)))

    def note(self, commit: str) -> None:
        """Record the commit that the Hub has just given, and the cache's commit at this time."""
        self._notes.write(self._name, commit.encode())
        if self.cached:
            self._notes.write(f"{self._name}.cache", self.cached.encode())
