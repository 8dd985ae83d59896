"""Helpers that run kubectl as the cluster's administrator, in a test's own namespace."""

import json
import os
import subprocess
import uuid
from pathlib import Path

from support.processes import ROOT, wait_until

SCRIPTS = ROOT / "tests/cluster/scripts"
_CACHES = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache"))
_BIN = Path(os.environ.get("CLUSTER_CACHE", _CACHES / "kfp-finetune/cluster")) / "bin"
ACCOUNT = "pipeline-runner"


class Namespace:
    """A new namespace in which KFP's ServiceAccount has only the rights that manifests/ grants."""

    def __init__(self, kubeconfig, manifests="manifests"):
        self.kubeconfig, self.name = kubeconfig, f"test-{uuid.uuid4().hex[:8]}"
        self.kubectl("create", "namespace", self.name)
        self.kubectl("create", "serviceaccount", ACCOUNT)
        self.kubectl("apply", "--validate=strict", "-k", ROOT / manifests)
        wait_until(lambda: self.get("serviceaccount", "default"))

    @classmethod
    def existing(cls, kubeconfig, name):
        space = cls.__new__(cls)
        space.kubeconfig, space.name = kubeconfig, name
        return space

    def kubectl(self, *arguments, stdin=None, check=True):
        command = ["kubectl", f"--kubeconfig={self.kubeconfig}", f"--namespace={self.name}"]
        environment = os.environ | {"PATH": f"{os.environ['PATH']}{os.pathsep}{_BIN}"}
        done = subprocess.run(
            [*command, *map(str, arguments)], input=stdin, capture_output=True, env=environment
        )
        assert not (check and done.returncode), done.stderr.decode()
        return done.stdout.decode(errors="replace")

    def create(self, kind, name, api_version="v1", labels=None, **body):
        metadata = {"name": name, "labels": labels or {}}
        manifest = {"apiVersion": api_version, "kind": kind, "metadata": metadata, **body}
        self.kubectl("create", "--filename=-", stdin=json.dumps(manifest).encode())

    def get(self, kind, name):
        return json.loads(self.kubectl("get", kind, name, "--ignore-not-found", "-ojson") or "null")

    def all(self, kind, *options):
        return json.loads(self.kubectl("get", kind, *options, "-ojson"))["items"]

    def set_status(self, kind, name, status):
        patch = json.dumps({"status": status})
        self.kubectl("patch", kind, name, "--subresource=status", "--type=merge", "--patch", patch)

    def install_crd(self, path):
        """Install a CRD, replacing any other version of it."""
        self.kubectl("delete", "--ignore-not-found", "--filename", path)
        self.kubectl("create", "--filename", path)
        established = "-ojsonpath={.status.conditions[?(@.type=='Established')].status}"
        wait_until(lambda: self.kubectl("get", "-f", path, established, check=False) == "True")


def script(name, *arguments):
    done = subprocess.run([SCRIPTS / name, *map(str, arguments)], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-4000:]
    return done.stdout.strip()
