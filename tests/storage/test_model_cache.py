"""A model cache that a platform team fills and that other teams' stores only read."""

import shutil
import socket
import time
from types import SimpleNamespace

import pytest
from huggingface_hub import constants
from support.nights import night

from kfp_finetune.core import hashing
from kfp_finetune.core.locations import MODEL_CACHE_VARIABLE
from kfp_finetune.errors import SourceError, TransferError
from kfp_finetune.publishing import retention
from kfp_finetune.storage import FolderStore, download_model, open_store
from kfp_finetune.storage.versions import VersionHistory

URI = "hf://org/m"
SMALL = {"config.json": b"{}", "tokenizer.json": b"{}", "model.safetensors": b"weights"}
NEWER = SMALL | {"model.safetensors": b"newer"}


class Cache:
    """No file mode stops root, so every file and folder is compared with how it was left."""

    def __init__(self, root):
        self.root = root
        self.seal()

    def fill(self, uri):
        self.assert_untouched()
        source = download_model(uri, FolderStore(root=self.root))
        self.seal()
        return source

    def damage(self, source):
        (source.path / "model.safetensors").write_bytes(b"damaged")
        self.seal()

    def seal(self):
        self._sealed = self._state()

    def assert_untouched(self):
        assert self._state() == self._sealed

    def _state(self):
        return {path: path.stat().st_ctime_ns for path in (self.root, *self.root.rglob("*"))}


@pytest.fixture
def cache(tmp_path, monkeypatch):
    """On the claim `models`."""
    (root := tmp_path / "claims/models").mkdir(parents=True)
    monkeypatch.setattr("kfp_finetune.storage.store.OTHER_CLAIMS", root.parent)
    monkeypatch.setenv(MODEL_CACHE_VARIABLE, str(root))
    yield (found := Cache(root))
    found.assert_untouched()


@pytest.fixture
def uncached(other_store, monkeypatch):
    """What a team without the cache gets."""

    def download(uri):
        with monkeypatch.context() as patch:
            patch.delenv(MODEL_CACHE_VARIABLE)
            return download_model(uri, other_store)

    return download


def test_a_hub_model_is_used_in_place_at_its_pinned_or_resolved_commit(hub, cache, store, uncached):
    commit = hub.publish("org/m", SMALL)
    filled, own = cache.fill(URI), uncached(URI)
    hub.downloads.clear()

    found = download_model(URI)

    assert (found.path, found.origin) == (filled.path, own.origin)
    assert download_model(URI, weights=False).path == filled.path
    hub.failures = 1000
    assert download_model(f"{URI}@{commit}") == found
    assert (hub.failures, hub.downloads, store.listing()) == (1000, [], [])


def test_a_branch_that_has_left_the_cache_behind_is_followed_also_through_an_outage(
    hub, cache, store
):
    hub.publish("org/m", SMALL)
    cache.fill(URI)
    hub.publish("org/m", NEWER)

    own = download_model(URI)

    assert (own.path.parent, own.files.keys()) == (store.root / "models", NEWER.keys())
    hub.failures = 1000
    assert download_model(URI) == own
    hub.failures = 0
    hub.publish("org/m", SMALL | {"model.safetensors": b"newest"})
    refilled, hub.failures = cache.fill(URI), 1000
    assert download_model(URI) == refilled


def test_a_hub_that_never_answers_is_asked_once_and_briefly(hub, cache, monkeypatch, messages):
    hub.publish("org/m", SMALL)
    filled, hub.failures = cache.fill(URI), 1000
    assert (download_model(URI), hub.failures) == (filled, 999)
    monkeypatch.setattr("kfp_finetune.storage.transfer.hub.BRIEF_SECONDS", 0.2)

    with socket.create_server(("127.0.0.1", 0)) as silent:
        monkeypatch.setattr(constants, "ENDPOINT", f"http://127.0.0.1:{silent.getsockname()[1]}")
        started = time.monotonic()
        assert download_model(URI) == filled

    assert time.monotonic() - started < 30
    assert "The Hub cannot be reached" in messages[-1]


@pytest.mark.parametrize("by_path", [False, True])
def test_a_damaged_model_is_downloaded_with_a_warning(hub, cache, store, messages, by_path):
    hub.publish("org/m", SMALL)
    cache.damage(filled := cache.fill(URI))
    if by_path:  # As a later step is handed it, whose run must stay at the same commit.
        hub.publish("org/m", NEWER)
    hub.failures = 3

    found = download_model(filled.path if by_path else URI)

    assert (found.path.parent, found.origin) == (store.root / "models", filled.origin)
    assert sum("in the model cache is damaged" in line for line in messages) == 1


def test_a_damaged_model_that_cannot_be_downloaded_is_never_used(hub, cache):
    hub.publish("org/m", SMALL)
    cache.damage(filled := cache.fill(URI))
    hub.failures = 1000

    with pytest.raises(TransferError):
        download_model(URI)
    (filled.path / ".manifest.json").write_text("{")
    cache.seal()
    with pytest.raises(SourceError, match="names no source"):
        download_model(filled.path)


def test_a_missing_cache_is_warned_of_and_not_made(hub, store, tmp_path, monkeypatch, messages):
    hub.publish("org/m", SMALL)
    monkeypatch.setenv(MODEL_CACHE_VARIABLE, str(tmp_path / "unmounted"))

    assert download_model(URI).path.parent == store.root / "models"
    assert "is missing" in messages[0]
    assert not (tmp_path / "unmounted").exists()


def test_an_s3_model_is_used_in_place_until_its_objects_change(bucket, cache, store, uncached):
    for name, content in SMALL.items():
        bucket.put(f"m/{name}", content)
    filled = cache.fill(uri := f"s3://{bucket.name}/m")

    found = download_model(uri)

    assert (found.path, found.origin) == (filled.path, uncached(uri).origin)
    assert (download_model(uri, weights=False).path, store.listing()) == (filled.path, [])
    bucket.put("m/model.safetensors", b"newer")
    assert (download_model(uri).path / "model.safetensors").read_bytes() == b"newer"


@pytest.mark.parametrize("claim", ["pvc://models", "{}"])
def test_a_step_uses_a_folder_on_the_caches_claim_in_place_under_its_usual_origin(
    model, cache, store, uncached, monkeypatch, claim
):
    folder = shutil.copytree(model, cache.root / "by-hand")
    cache.seal()
    monkeypatch.setenv("KFP_POD_NAME", "step")
    uri = f"{claim.format(cache.root)}/by-hand"

    found = download_model(uri)

    assert (found.path, found.origin, store.listing()) == (folder, uncached(uri).origin, [])
    assert download_model(found.path) == found


def test_with_the_store_in_a_bucket_only_the_first_pod_reads_the_weights(
    hub, bucket, cache, tmp_path, monkeypatch
):
    hub.publish("org/m", SMALL | {"model.safetensors": bytes(1 << 20)})
    filled, read, real = cache.fill(URI), [], hashing.sha256_of
    monkeypatch.setattr(hashing, "_SETTLE_SECONDS", -1)
    monkeypatch.setattr(hashing, "sha256_of", lambda path: read.append(path.name) or real(path))
    monkeypatch.setenv("KFP_FINETUNE_STORE", f"s3://{bucket.name}/team")
    monkeypatch.setenv("KFP_POD_NAME", "step")

    def new_pod(name):
        monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / name))
        return open_store()

    first, second = new_pod("first"), new_pod("second")
    handed_on = first.address(download_model(URI, first).path)
    found = download_model(handed_on, second)

    second.ensure_local(found.path)
    assert (found, second.hashes(found.path, found.files)) == (filled, filled.files)
    assert (read.count("model.safetensors"), second.listing()) == (1, [])
    cache.damage(filled)
    assert download_model(handed_on, third := new_pod("third")).path.is_relative_to(third.root)


@pytest.mark.integration
@pytest.mark.parametrize("in_bucket", [False, True])
def test_a_night_from_the_cache_has_the_same_training_key_and_pruning_spares_the_cache(
    hub, cache, model, dataset, other_store, tmp_path, monkeypatch, request, in_bucket
):
    hub.publish("org/m", model)
    with monkeypatch.context() as patch:
        patch.delenv(MODEL_CACHE_VARIABLE)
        patch.setenv("KFP_FINETUNE_STORE", str(other_store))
        night(URI, dataset, max_steps=2)
    cache.fill(URI)
    if in_bucket:
        name = request.getfixturevalue("bucket").name
        monkeypatch.setenv("KFP_FINETUNE_STORE", f"s3://{name}/team")
        monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "mirror"))

    assert night(URI, dataset, max_steps=2).status == "succeeded"

    assert (
        VersionHistory("colours").current().training
        == VersionHistory("colours", other_store).current().training
    )
    assert open_store().keys("models") + open_store().keys("tokenizers") == []
    monkeypatch.setattr(retention, "time", SimpleNamespace(time=lambda: 4e9))
    assert retention.prune(open_store(), days=0) == []
