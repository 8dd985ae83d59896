"""Copying a version to an OCI registry, as a ModelCar image with the tags ``v<N>`` and ``latest``.

Such an image has the model in ``/models``, and a small program that links that folder into KServe's
container. Each file is a layer, which is streamed from the store and never written to a disk.
"""

import hashlib
import json
import tarfile
from collections.abc import Iterator
from functools import cached_property, partial
from importlib.resources import files as package_files
from importlib.util import find_spec
from pathlib import Path, PurePosixPath
from typing import Any

from kfp_finetune.core.locations import OciLocation
from kfp_finetune.errors import SettingsError
from kfp_finetune.publishing.destination import Copy, Destination
from kfp_finetune.publishing.oci_client import Content, OciClient
from kfp_finetune.publishing.shared_files import shared_files
from kfp_finetune.storage.versions import Version

_LATEST = "latest"
_RECORD = "kfp-finetune.copy"
"""The annotation that says whose model an image holds."""
_LAYER = "application/vnd.oci.image.layer.v1.tar"
_CHUNK_BYTES = 1 << 20


class OciDestination(Destination):
    """A repository. Other images may be in it, under other tags."""

    @cached_property
    def _client(self) -> OciClient:
        assert isinstance(self.location, OciLocation)
        if not all(map(find_spec, ("modelcar_base_image", "oras"))):
            raise SettingsError(
                "publish_to=oci:// needs an extra: pip install 'kfp-finetune[oci]'."
            )
        return OciClient(self.location)

    def uri_of(self, version: Version) -> str:
        return f"{self.location}:v{version.number}"

    def check(self) -> None:
        self._inspect(f"v{self.history.next_number()}")
        self._client.require_push()

    def write(self, version: Version) -> None:
        self._inspect(tag := f"v{version.number}")
        files = shared_files(self.history, version, is_at_top=True, with_gguf=False)
        self.history.store.ensure_local(self.history.folder(version.number) / version.export)
        layers = [
            self._push(partial(_layer, name, content), _LAYER)
            for name, content in sorted(files.items())
            if not name.startswith("adapter/")
        ]
        index = json.loads(_base_blob(json.loads(_base_file("index.json"))["manifests"][0]))
        index["manifests"] = [self._push_image(each, layers) for each in index["manifests"]]
        index["annotations"] = {
            _RECORD: self._record([]).model_dump_json(),
            "org.opencontainers.image.title": self.history.name,
            "org.opencontainers.image.version": tag,
            "org.opencontainers.image.created": version.created,
        }
        for name in (tag, _LATEST):
            self._client.push_manifest(name, json.dumps(index).encode())

    def _inspect(self, tag: str) -> None:
        for name in (_LATEST, tag):
            if (found := self._client.manifest(name)) is not None:
                record = (found.get("annotations") or {}).get(_RECORD, "")
                self._refuse_files([] if record else [f"the tag {name}"])
                self._require_ours(Copy.parse(record.encode(), f"{self.location}:{name}"))

    def _push_image(self, base: dict[str, Any], layers: list[dict[str, Any]]) -> dict[str, Any]:
        """Put layers on the base image of one platform, and return its entry for the index."""
        manifest = json.loads(_base_blob(base))
        for layer in manifest["layers"]:
            self._push_bytes(_base_blob(layer), layer["mediaType"])
        config = json.loads(_base_blob(manifest["config"]))
        config["rootfs"]["diff_ids"] += [layer["digest"] for layer in layers]
        config["history"] += [{"created_by": "kfp-finetune"}] * len(layers)
        config_type = manifest["config"]["mediaType"]
        manifest["config"] = self._push_bytes(json.dumps(config).encode(), config_type)
        manifest["layers"] += layers
        content = json.dumps(manifest).encode()
        described = _descriptor(iter([content]), base["mediaType"])
        self._client.push_manifest(described["digest"], content)
        return base | described

    def _push_bytes(self, content: bytes, media_type: str) -> dict[str, Any]:
        return self._push(lambda: iter([content]), media_type)

    def _push(self, content: Content, media_type: str) -> dict[str, Any]:
        described = _descriptor(content(), media_type)
        self._client.push_blob(described["digest"], described["size"], content)
        return described


def _descriptor(chunks: Iterator[bytes], media_type: str) -> dict[str, Any]:
    hashed, size = hashlib.sha256(), 0
    for chunk in chunks:
        hashed.update(chunk)
        size += len(chunk)
    return {"mediaType": media_type, "digest": f"sha256:{hashed.hexdigest()}", "size": size}


def _layer(name: str, content: Path | bytes) -> Iterator[bytes]:
    """Yield a tar archive of one file that any user may read, always with the same bytes."""
    path = PurePosixPath("models", name)
    for folder in reversed(path.parents[:-1]):
        entry = tarfile.TarInfo(str(folder))
        entry.type, entry.mode = tarfile.DIRTYPE, 0o755
        yield entry.tobuf(tarfile.GNU_FORMAT)
    entry = tarfile.TarInfo(str(path))
    entry.size = len(content) if isinstance(content, bytes) else content.stat().st_size
    yield entry.tobuf(tarfile.GNU_FORMAT)
    if isinstance(content, bytes):
        yield content
    else:
        with content.open("rb") as file:
            yield from iter(partial(file.read, _CHUNK_BYTES), b"")
    yield bytes(-entry.size % tarfile.BLOCKSIZE + 2 * tarfile.BLOCKSIZE)


def _base_file(name: str) -> bytes:
    return (package_files("modelcar_base_image") / "embedded_oci_layout" / name).read_bytes()


def _base_blob(descriptor: dict[str, Any]) -> bytes:
    return _base_file(f"blobs/{descriptor['digest'].replace(':', '/')}")
