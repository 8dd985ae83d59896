import os
import shutil
from pathlib import Path

import pytest
from support.kube import ACCOUNT, Namespace, script
from support.processes import program
from support.volume import Volume

from kfp_finetune.launch.api import Api
from kfp_finetune.launch.cluster import ClusterBackend

IMAGE = "localhost/kfp-finetune:test"
CRDS = {
    "pytorchjob": "training-operator-v1.9.4/kubeflow.org_pytorchjobs.yaml",
    "mpijob": "mpi-operator-v0.8.0/kubeflow.org_mpijobs.yaml",
    "katib": "katib-v0.19.0/experiment.yaml",
    "kserve": "kserve-v0.20.0/serving.kserve.io_inferenceservices.yaml",
    "runtime": "trainer-v2.3.0/trainer.kubeflow.org_trainingruntimes.yaml",
} | {
    v: f"trainer-v{v}/trainer.kubeflow.org_trainjobs.yaml"
    for v in ("2.0.1", "2.1.0", "2.2.1", "2.3.0")
}


def pytest_collection_modifyitems(items):
    for item in items:
        if item.path.parent == Path(__file__).parent:
            item.add_marker(pytest.mark.cluster)


@pytest.fixture(scope="session")
def api_server(tmp_path_factory):
    """Start a control plane without a node, whose CRDs the tests may swap. Pods stay Pending."""
    program("micromamba")
    folder = tmp_path_factory.mktemp("api")
    yield script("up.sh", folder)
    script("down.sh", folder)


@pytest.fixture(scope="session")
def node(tmp_path_factory):
    """Give the kubeconfig of a cluster that runs pods, and our image's name there."""
    if kubeconfig := os.environ.get("KFP_FINETUNE_TEST_KUBECONFIG"):
        yield kubeconfig, os.environ.get("KFP_FINETUNE_TEST_IMAGE", IMAGE)
        return
    if os.geteuid() or not Path("/sys/fs/cgroup/memory").is_dir() or not shutil.which("micromamba"):
        reason = "a node needs root, cgroup v1 and micromamba; or set KFP_FINETUNE_TEST_KUBECONFIG"
        (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)
    script("images.sh", "project")
    folder = tmp_path_factory.mktemp("node")
    kubeconfig = script("node.sh", folder)
    try:
        script("images.sh", "load", folder, IMAGE)
        yield kubeconfig, IMAGE
    finally:
        script("down.sh", folder)


@pytest.fixture
def volume(node):
    """Make a namespace on the node, and bind the claim that manifests/ creates in it."""
    kubeconfig, image = node
    space = Namespace(kubeconfig)
    yield (made := Volume(space, image))
    space.kubectl("delete", "--wait=false", f"namespace/{space.name}", f"pv/{made.name}")


@pytest.fixture(scope="session")
def crds(shared, api_server):
    """Leave exactly the named CRDs installed. Those that an earlier test installed are kept."""
    admin, installed = Namespace(api_server), set()

    def only(*names):
        for name in installed - set(names):
            admin.kubectl("delete", "--filename", shared / "kubeflow/crds" / CRDS[name])
            installed.remove(name)
        for name in set(names) - installed:
            admin.install_crd(shared / "kubeflow/crds" / CRDS[name])
            installed.add(name)

    return only


@pytest.fixture
def cluster(api_server, crds, monkeypatch):
    """Make a namespace on a cluster with some CRDs, and an API client with a step's rights."""
    monkeypatch.setenv("KUBECONFIG", api_server)
    monkeypatch.setattr(ClusterBackend, "poll_seconds", 0.1)

    def make(*names):
        crds(*names)
        space = Namespace(api_server, "manifests/trainer" if "runtime" in names else "manifests")
        return space, Api(space.name, account=ACCOUNT)

    return make
