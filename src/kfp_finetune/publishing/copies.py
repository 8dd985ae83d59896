"""Copying a version to the destination that ``publish_to`` names.

To add a kind of destination, subclass ``Destination`` and return it from ``_destination``.
"""

from kfp_finetune.core.locations import HubLocation, OciLocation, parse_destination
from kfp_finetune.core.logs import log
from kfp_finetune.errors import SourceError, TransferError
from kfp_finetune.publishing.destination import Destination
from kfp_finetune.settings import PublishSettings
from kfp_finetune.storage.versions import Version, VersionHistory


def check_copy(
    history: VersionHistory, settings: PublishSettings, *, replace: bool = False
) -> None:
    """Refuse, before anything is trained, a ``publish_to`` that :func:`copy_version` would."""
    try:
        _destination(history, settings, replace).check()
    except TransferError as error:
        log.warning("publish_to will be checked when the model is copied. %s", error)


def copy_version(
    history: VersionHistory, version: Version, settings: PublishSettings, *, replace: bool = False
) -> str:
    """Make a version the current one at ``publish_to``, unless it is, and return the copy's URI.

    Only with ``replace`` may it take the place of another name's or another store's model, which
    the gate has not compared it with. Files that we did not write are never replaced.
    """
    destination, tag = _destination(history, settings, replace), f"v{version.number}"
    if destination.last_tag == tag and not (replace and _is_taken(history, settings)):
        return destination.uri_of(version)
    try:
        destination.write(version)
    except (SourceError, TransferError) as error:
        advice = "The version is published in the store; the same run again copies it."
        raise type(error)(f"{error} {advice}") from None
    destination.note_copied(tag)
    log.info("Copied %s %s to %s.", history.name, tag, destination.location)
    return destination.uri_of(version)


def _is_taken(history: VersionHistory, settings: PublishSettings) -> bool:
    """Return whether someone else has written to the destination since our last copy."""
    try:
        check_copy(history, settings)
    except SourceError:
        return True
    return False


def _destination(history: VersionHistory, settings: PublishSettings, replace: bool) -> Destination:
    location = parse_destination(settings.publish_to)
    # The clients are slow to import.
    if isinstance(location, OciLocation):
        from kfp_finetune.publishing.oci_image import OciDestination

        return OciDestination(location, history, settings, replace)
    if isinstance(location, HubLocation):
        from kfp_finetune.publishing.hub_repository import HubDestination

        return HubDestination(location, history, settings, replace)
    from kfp_finetune.publishing.bucket_prefix import BucketDestination

    return BucketDestination(location, history, settings, replace)
