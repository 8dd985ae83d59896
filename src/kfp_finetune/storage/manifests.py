"""The records that commit an entry of the store."""

from typing import Any

from kfp_finetune.records import Record


class Manifest(Record):
    """What an entry was made from, and the SHA-256 of each of its files."""

    file_name = ".manifest.json"

    key: dict[str, Any]
    files: dict[str, str]


class Uploads(Record):
    """The SHA-256 of the files that a job's nodes have put into an entry. The job's last word."""

    file_name = "uploads.json"

    files: dict[str, str]
