"""Delivering a run's output to a prefix in a bucket."""

from collections.abc import Mapping
from pathlib import Path

from kfp_finetune.core.locations import S3Location
from kfp_finetune.records import Result
from kfp_finetune.storage.bucket import Bucket
from kfp_finetune.storage.store import Store


def replace_objects(
    location: S3Location, contents: Mapping[str, Path | None], store: Store
) -> None:
    """Do what ``replace_contents`` does, in a bucket.

    A bucket cannot swap a folder atomically. So local files are first uploaded to a staging prefix,
    and ``result.json`` is absent while the server copies the files into place.
    """
    output = Bucket(location, store.settings)
    sources: dict[str, Path | Bucket] = {}
    for name, path in contents.items():
        if path is None:
            continue
        for inner in store.names(path) if path.is_dir() else [""]:
            file = store.copy_source(path / inner) if store.entry_name(path) else path / inner
            sources[Path(name, inner).as_posix()] = file
    staging = output / ".incoming"
    local = {name: source for name, source in sources.items() if isinstance(source, Path)}
    staging.receive(local)
    sources |= {name: staging / name for name in local}

    replaced = {Path(name).parts[0] for name in contents}
    last = {name: sources.pop(name) for name in [Result.file_name] if name in sources}
    output.delete(last)
    output.receive(sources)
    output.delete(n for n in output.names() if Path(n).parts[0] in replaced and n not in sources)
    output.receive(last)
    staging.remove()
