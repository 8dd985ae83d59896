import math
from pathlib import Path
from types import SimpleNamespace

import pytest

from kfp_finetune.core import hashing


@pytest.mark.parametrize(
    ("written", "age", "reads"),
    [(100.25, 0.02, 2), (100.25, 0.5, 1), (100, 0.5, 2), (100, 2.5, 1)],
    ids=["just-written", "settled", "whole-seconds", "whole-seconds-settled"],
)
def test_a_file_is_read_once_if_any_further_write_would_move_its_timestamp(
    tmp_path, monkeypatch, written, age, reads
):
    class Stamped(type(tmp_path)):
        def stat(self, **options):
            real = Path(self).stat(**options)
            fields = {name: getattr(real, name) for name in dir(real) if name.startswith("st_")}
            return SimpleNamespace(**fields | {"st_ctime": written, "st_ctime_ns": written * 1e9})

    (tmp_path / "weights").write_bytes(bytes(1 << 20))
    read, real = [], hashing.sha256_of
    monkeypatch.setattr(hashing, "sha256_of", lambda path: read.append(path) or real(path))
    monkeypatch.setattr(hashing, "time", SimpleNamespace(time=lambda: written + age))
    hasher = hashing.FileHasher(tmp_path / "hashes")

    first, second = (hasher.hashes(Stamped(tmp_path), ["weights"]) for _ in range(2))

    assert (first, len(read)) == (second, reads)


@pytest.mark.parametrize("left", [bytes(64), b"\xff" * 64], ids=["zeros", "no-text"])
def test_what_a_crash_left_in_the_cache_is_not_taken_for_a_hash(tmp_path, monkeypatch, left):
    (tmp_path / "weights").write_bytes(bytes(1 << 20))
    monkeypatch.setattr(hashing, "time", SimpleNamespace(time=lambda: math.inf))
    hasher = hashing.FileHasher(tmp_path / "hashes")
    expected = hasher.hashes(tmp_path, ["weights"])
    (cached,) = (tmp_path / "hashes").iterdir()
    cached.write_bytes(left)

    assert hasher.hashes(tmp_path, ["weights"]) == expected
