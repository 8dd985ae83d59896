import os
import shutil
from pathlib import Path

import pytest
from support.kube import Namespace, script
from support.processes import ROOT, program
from support.steps import Volume

IMAGE = "localhost/kfp-finetune:test"


def pytest_collection_modifyitems(items):
    for item in items:
        if item.path.parent == Path(__file__).parent:
            item.add_marker(pytest.mark.cluster)


@pytest.fixture(scope="module")
def api_server(tmp_path_factory):
    """A control plane of its own, because these tests swap its CRDs. Pods stay Pending."""
    program("micromamba")
    folder = tmp_path_factory.mktemp("api")
    yield script("up.sh", folder)
    script("down.sh", folder)


@pytest.fixture(scope="session")
def node(tmp_path_factory):
    """The kubeconfig of a cluster that runs pods, and our image's name there."""
    if kubeconfig := os.environ.get("KFP_FINETUNE_TEST_KUBECONFIG"):
        yield kubeconfig, os.environ.get("KFP_FINETUNE_TEST_IMAGE", IMAGE)
        return
    if os.geteuid() or not Path("/sys/fs/cgroup/memory").is_dir() or not shutil.which("micromamba"):
        reason = "a node needs root, cgroup v1 and micromamba; or set KFP_FINETUNE_TEST_KUBECONFIG"
        (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)
    options = ["-f", ROOT / "images/Dockerfile", "--build-arg", "TORCH_INDEX_URL="]
    script("images.sh", "build", IMAGE, ROOT, *options)
    folder = tmp_path_factory.mktemp("node")
    kubeconfig = script("node.sh", folder)
    try:
        script("images.sh", "load", folder, IMAGE)
        yield kubeconfig, IMAGE
    finally:
        script("down.sh", folder)


@pytest.fixture
def volume(node):
    """A new namespace on the node, with the shipped claim bound."""
    kubeconfig, image = node
    space = Namespace(kubeconfig)
    yield Volume(space, image)
    space.kubectl("delete", "--wait=false", f"namespace/{space.name}", f"pv/{space.name}")
