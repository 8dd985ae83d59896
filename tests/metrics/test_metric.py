"""Loading, identifying and calling a user's metric."""

import pytest

from kfp_finetune.core.hashing import sha256_of
from kfp_finetune.metrics.metric import Metric

SOURCE = "def f(prompts, answers, references): return 1\ndef g(*columns): return 2\n"


@pytest.fixture
def file(tmp_path):
    (tmp_path / "m.py").write_text(SOURCE)
    return tmp_path / "m.py"


def test_a_fingerprint_differs_by_function_direction_and_content(file, store):
    specs = [f"{file}:f", f"{file}:g", f"min:{file}:f"]
    fingerprints = {Metric(spec, store).fingerprint() for spec in specs}
    assert {Metric(spec, store).source_hash() for spec in specs} == {sha256_of(file)}

    file.write_text(SOURCE.replace("1", "3"))
    fingerprints.add(Metric(specs[0], store).fingerprint())

    assert len(fingerprints) == 4


def test_a_fingerprint_ignores_the_files_path_and_a_spelled_out_max(file, store):
    copy = file.with_name("copy.py")
    copy.write_text(SOURCE)

    assert Metric(f"{file}:f", store).fingerprint() == Metric(f"max:{copy}:f", store).fingerprint()


def test_a_built_in_metric_is_identified_by_its_name(store):
    metric = Metric("exact_match", store)

    assert metric.fingerprint() == metric.source_hash() == "exact_match"
