"""An installed Kubeflow, with a claim and Secrets of one test's own in it."""

import json
import os
import uuid
from dataclasses import dataclass

import kfp

from kfp_finetune import Client
from support.kube import Namespace
from support.processes import wait_until
from support.volume import Volume

NEEDS = """make test-kubeflow needs an installed Kubeflow Pipelines 2.15 or later. Set:
  KFP_FINETUNE_TEST_HOST        its address, as after kubectl port-forward: http://localhost:8080
  KFP_FINETUNE_TEST_KUBECONFIG  a kubeconfig that may create claims, Secrets and Roles there
  KFP_FINETUNE_TEST_IMAGE       this checkout's images/Dockerfile, where the cluster can pull it
and if they apply:
  KFP_FINETUNE_TEST_API_HOST    the API server's own address, if the first is the UI's
  KFP_FINETUNE_TEST_NAMESPACE   where runs go (default: kubeflow)
  KFP_TOKEN                     for a server with several users
A cluster of several nodes needs a default storage class with ReadWriteMany."""
TOKEN = "hf_must-never-be-seen"
JOB_KINDS = "jobs", "trainjobs", "pytorchjobs", "mpijobs", "experiments.kubeflow.org"


@dataclass
class Kubeflow:
    hosts: list[str]
    space: Namespace
    image: str

    @classmethod
    def from_environment(cls):
        def variable(name, default=None):
            return os.environ.get(f"KFP_FINETUNE_TEST_{name}", default)

        if not all(map(variable, ("HOST", "KUBECONFIG", "IMAGE"))):
            return None
        space = Namespace.existing(variable("KUBECONFIG"), variable("NAMESPACE", "kubeflow"))
        return cls(
            list(filter(None, map(variable, ("HOST", "API_HOST")))), space, variable("IMAGE")
        )

    def serves(self, plural):
        names = self.space.kubectl("api-resources", "--output=name", check=False).split()
        return any(f"{name}.".startswith(f"{plural}.") for name in names)

    def client(self, host=0):
        return Client(self.hosts[host], self.space.name, pipeline_image=self.image)

    @property
    def kfp(self):
        """Return KFP's own client, which sends what the UI would."""
        return kfp.Client(self.hosts[0], existing_token=os.environ.get("KFP_TOKEN"))

    def start(self, path, **parameters):
        """Run a compiled file, as someone who has uploaded it would, and give the run's id."""
        client = self.kfp
        namespace = self.space.name if client.get_kfp_healthz().multi_user else None
        options = {"experiment_name": "kfp-finetune", "namespace": namespace}
        return client.create_run_from_pipeline_package(str(path), parameters, **options).run_id

    def ended(self, run_id, seconds=1500):
        client = self.kfp

        def state():
            found = client.get_run(run_id).state
            return found in ("SUCCEEDED", "FAILED") and found

        return wait_until(state, seconds, pause=5)

    def pods(self, run_id):
        """List the pods that KFP has made for a run."""
        return self.space.all("pods", f"--selector=pipeline/runid={run_id}")

    def has_ended_exit_handler(self, run_id):
        """Whether Argo has applied Terminate to the exit handler too, as it may on KFP 2.17."""
        (workflow,) = self.space.all("workflows", f"--selector=pipeline/runid={run_id}")
        return any(
            ".onExit" in node["name"] and node.get("message") == "Step exceeded its deadline"
            for node in workflow["status"]["nodes"].values()
        )

    def jobs(self, run_id):
        kinds = ",".join(filter(self.serves, JOB_KINDS))
        return self.space.all(kinds, f"--selector=kfp-finetune/run={run_id}")


class Team:
    """What a platform engineer sets up, with a tiny model and its data on the volume."""

    def __init__(self, kubeflow, model, dataset):
        self.space, self.name = kubeflow.space, f"ft-test-{uuid.uuid4().hex[:8]}"
        claim = {"accessModes": ["ReadWriteMany"], "resources": {"requests": {"storage": "2Gi"}}}
        if len(self.space.all("nodes")) == 1:
            claim["storageClassName"] = ""
        self.space.create("PersistentVolumeClaim", self.name, spec=claim)
        self.space.create("Secret", f"{self.name}-hf", stringData={"HF_TOKEN": TOKEN})
        self.volume = Volume(self.space, kubeflow.image, self.name, pod=self.name)
        self.site = {"pvc_name": self.name, "hf_secret": f"{self.name}-hf"}
        self.inputs = {
            "model": self.volume.put("model", model),
            "dataset": self.volume.put("rows.jsonl", dataset),
            "name": self.name,
            "learning_rate": 1e-2,
        }
        self.quick = {"max_steps": 4, "eval_fraction": 0.2, "generate_samples": 0}
        self.settings = self.site | self.inputs | self.quick

    def outcomes(self):
        return list(map(json.loads, self.volume.shell("kfp-finetune runs --json").splitlines()))

    def webhook(self):
        """Start a webhook in the volume's pod, and return the name of the Secret with its URL."""
        server = """if True:
            from http.server import BaseHTTPRequestHandler, HTTPServer
            class Handler(BaseHTTPRequestHandler):
                def do_POST(self):
                    with open("posted", "ab") as file:
                        file.write(self.rfile.read(int(self.headers["Content-Length"])) + b"\\n")
                    self.send_response(204)
                    self.end_headers()
            HTTPServer(("", 8000), Handler).serve_forever()
        """
        start = "cat > hook.py; python3 hook.py >/dev/null 2>&1 </dev/null &"
        self.volume.shell(start, server.encode())
        address = self.space.get("pod", self.name)["status"]["podIP"]
        url = f"http://{address}:8000/{TOKEN}\n"
        self.space.create("Secret", f"{self.name}-hook", stringData={"url": url})
        return f"{self.name}-hook"

    def posted(self):
        return list(map(json.loads, self.volume.shell("cat posted").splitlines()))

    def remove(self):
        names = [f"{kind}/{self.name}" for kind in ("pod", "pvc", "serviceaccount", "configmap")]
        names += [f"secret/{self.name}-hf", f"secret/{self.name}-hook", f"pv/{self.volume.name}"]
        self.space.kubectl("delete", "--wait=false", "--ignore-not-found", *names)


if __name__ == "__main__" and not Kubeflow.from_environment():
    raise SystemExit(NEEDS)
