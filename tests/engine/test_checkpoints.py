"""Checkpoints in a folder and in a bucket, also those that the first release wrote."""

import shutil

import pytest
import torch
import torch.distributed.checkpoint as dcp
from support.processes import ROOT

from kfp_finetune.core.locations import S3Location
from kfp_finetune.engine.checkpoints import Checkpoints
from kfp_finetune.engine.ranks import Ranks
from kfp_finetune.settings import StorageSettings
from kfp_finetune.storage.bucket import Bucket
from kfp_finetune.storage.places import Folder

RELEASED = ROOT / "tests/formats/1/unfinished/checkpoints"


@pytest.fixture(params=["folder", pytest.param("bucket", marks=pytest.mark.integration)])
def place(request, tmp_path):
    """A place that holds the first release's checkpoint of step 4."""
    if request.param == "folder":
        return Folder(shutil.copytree(RELEASED, tmp_path / "checkpoints"))
    bucket = request.getfixturevalue("bucket")
    for path in RELEASED.glob("step-4/*"):
        bucket.put(f"checkpoints/step-4/{path.name}", path.read_bytes())
    return Bucket(S3Location(bucket.name, "checkpoints"), StorageSettings())


def test_a_released_checkpoint_loads_and_the_next_one_is_written_beside_it(place):
    checkpoints = Checkpoints(place, Ranks())
    state = checkpoints.latest()
    loaded = {f"weight/{name}": weight for name, weight in checkpoints.weights(4).items()}
    expected = {name: torch.empty_like(weight) for name, weight in loaded.items()}
    dcp.load(expected, checkpoint_id=RELEASED / "step-4", no_dist=True)
    assert loaded
    torch.testing.assert_close(loaded, expected, atol=0, rtol=0)

    changed = {name: weight + 1 for name, weight in loaded.items()}
    checkpoints.save(state.model_copy(update={"step": 5}), changed)
    checkpoints.finish()

    restarted = Checkpoints(place, Ranks())
    assert restarted.latest().files.keys() == state.files.keys()
    restarted.load(5, loaded)
    torch.testing.assert_close(loaded, changed, atol=0, rtol=0)
