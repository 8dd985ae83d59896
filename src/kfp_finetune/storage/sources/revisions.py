"""The commit that a branch or a tag on the Hub last meant, for when the Hub cannot be asked."""

from kfp_finetune.core.hashing import digest
from kfp_finetune.core.locations import HubLocation
from kfp_finetune.storage.store import Store


class RevisionNotes:
    """What a store, and the model cache that it reads, have noted about one revision."""

    def __init__(self, location: HubLocation, store: Store, cache: Store | None) -> None:
        self._name = digest(str(location))[:24]
        self._notes = store.place(store.root / "revisions")
        try:
            noted = cache.place(cache.root / "revisions").read(self._name) if cache else None
        except OSError:
            noted = None
        self.cached = (noted or b"").decode(errors="replace")
        """The commit that the cache last noted; empty if there is none."""

    def commits(self) -> list[str]:
        """The noted commits, the later note first."""
        own = (self._notes.read(self._name) or b"").decode()
        # A cache that has not moved since the store's own note may lag behind the Hub, and going
        # back to its commit for the length of an outage would retrain on an older model.
        is_own_later = self._notes.read(f"{self._name}.cache") == self.cached.encode()
        ordered = [own, self.cached] if is_own_later else [self.cached, own]
        return list(dict.fromkeys(filter(None, ordered)))

    def note(self, commit: str) -> None:
        """Record in the store what the Hub has just answered."""
        self._notes.write(self._name, commit.encode())
        if self.cached:
            self._notes.write(f"{self._name}.cache", self.cached.encode())
