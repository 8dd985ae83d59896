"""KFP's part on a cluster: the compiled YAML's own container commands, each in a pod.

No KFP server can be installed here, so this resolves a task's inputs and mounts as its driver does.
"""

import graphlib
import io
import json
import re
import tarfile
import tempfile
import uuid
from pathlib import Path

import yaml
from kfp import dsl

from kfp_finetune.pipelines import compile_pipeline
from kfp_finetune.settings import parameters
from support.kube import ACCOUNT
from support.processes import wait_until

MOUNT = "/mnt/kfp-finetune"


class Volume:
    """Binds the shipped claim to a folder on the node, and reaches its files through a pod."""

    def __init__(self, space, image):
        self.space, self.image = space, image
        claim = wait_until(lambda: space.get("pvc", "kfp-finetune"))["spec"]
        space.create(
            "PersistentVolume",
            space.name,
            spec={
                "capacity": claim["resources"]["requests"],
                "accessModes": claim["accessModes"],
                "storageClassName": claim.get("storageClassName", ""),
                "claimRef": {"namespace": space.name, "name": "kfp-finetune"},
                "hostPath": {"path": f"/var/lib/{space.name}", "type": "DirectoryOrCreate"},
            },
        )
        container = {
            "name": "files",
            "image": image,
            "command": ["sh", "-c", f"chown 1000:1000 {MOUNT}; exec sleep 86400"],
            "securityContext": {"runAsUser": 0},
            "volumeMounts": [{"name": "store", "mountPath": MOUNT}],
        }
        volumes = [{"name": "store", "persistentVolumeClaim": {"claimName": "kfp-finetune"}}]
        spec = {"containers": [container], "volumes": volumes, "terminationGracePeriodSeconds": 1}
        space.create("Pod", "files", spec=spec)
        space.kubectl("wait", "--for=condition=Ready", "--timeout=180s", "pod/files")

    def shell(self, script, stdin=None):
        command = ["sh", "-c", f"cd {MOUNT}; {script}"]
        return self.space.kubectl(
            "exec", "-i", "files", "--", *command, stdin=stdin or b"", check=False
        )

    def put(self, name, path):
        archive = io.BytesIO()
        with tarfile.open(fileobj=archive, mode="w") as tar:
            tar.add(path, name)
        self.shell(f"tar x && chown -R 1000:1000 {name}", archive.getvalue())
        return f"pvc://kfp-finetune/{name}"

    def json(self, path):
        return json.loads(self.shell(f"cat {path}"))


class Run:
    """One run of a pipeline."""

    def __init__(self, volume, pipeline, **arguments):
        self.volume, self.space, self.id, self.outputs = volume, volume.space, str(uuid.uuid4()), {}
        with tempfile.TemporaryDirectory() as folder:
            compile_pipeline(pipeline, Path(folder, "p.yaml"), volume.image)
            self._spec, platforms = yaml.safe_load_all(Path(folder, "p.yaml").read_text())
        self._pods = platforms["platforms"]["kubernetes"]["deploymentSpec"]["executors"]
        self._values = _defaults(self._spec["root"])
        self._values |= {name: parameters.encode(name, value) for name, value in arguments.items()}
        self._tasks = dict(steps := self._spec["root"]["dag"]["tasks"])
        if "exit-handler-1" in steps:
            self._tasks |= (steps := self._component(steps["exit-handler-1"])["dag"]["tasks"])
        self.order = _in_order(steps)

    def until(self, last):
        """Run the steps that come before one."""
        for name in self.order[: self.order.index(last)]:
            if name not in self.outputs:
                self.step(name)
        return self

    def step(self, name):
        if "dag" in self._component(self._tasks[name]):
            outer = self.outputs | {name: {}}  # A task inside may have the name of one outside.
            log = "".join(map(self.succeeded, self._start_all(self._tasks[name], name)))
            self.outputs = outer
            return log
        return self.succeeded(self.start(name))

    def _component(self, task):
        return self._spec["components"][task["componentRef"]["name"]]

    def _start_all(self, task, name):
        """The pods of a group's last tasks: of a pipeline, a condition or each turn of a loop."""
        if "dag" not in (component := self._component(task)):
            return [self.start(name, task)]
        outer, pods = self._values, []
        given = {key: self._value(source) for key, source in task["inputs"]["parameters"].items()}
        if condition := task.get("triggerPolicy", {}).get("condition"):
            left, limit = re.fullmatch(r"int\(.*'(.*)'\]\) > (\d+)", condition).groups()
            if given[left] <= int(limit):
                return []
        loop = task.get("parameterIterator")
        for item in given[loop["items"]["inputParameter"]] if loop else [None]:
            scope = _defaults(component) | given | ({loop["itemInput"]: item} if loop else {})
            self._values = {k.removeprefix("pipelinechannel--"): v for k, v in scope.items()}
            *earlier, last = _in_order(inner := component["dag"]["tasks"])
            for each in earlier:
                self.succeeded(self.start(each, inner[each]))
            pods += self._start_all(inner[last], last)
        self._values = outer
        return pods

    def start(self, name, task=None):
        component = self._component(task := task or self._tasks[name])
        label, pod = component["executorLabel"], f"{name}-{uuid.uuid4().hex[:6]}"
        given = task["inputs"]["parameters"]
        outputs = component["outputDefinitions"]
        executor_input = {
            "inputs": {
                "parameterValues": _defaults(component)
                | {k: self._value(v) for k, v in given.items()}
            },
            "outputs": {
                "outputFile": "/tmp/outputs.json",
                "parameters": {key: {"outputFile": f"/tmp/{key}"} for key in outputs["parameters"]},
                "artifacts": {
                    key: {
                        "artifacts": [
                            {"name": key, "uri": f"/tmp/{key}", "type": item["artifactType"]}
                        ]
                    }
                    for key, item in outputs.get("artifacts", {}).items()
                },
            },
        }
        compiled = self._spec["deploymentSpec"]["executors"][label]["container"]
        words = [
            json.dumps(executor_input) if word == "{{$}}" else word
            for word in compiled["command"] + compiled["args"]
        ]
        # KFP's launcher stands round the command in the same way, and collects its outputs.
        launcher = ["sh", "-c", '"$@" && cp /tmp/outputs.json /dev/termination-log', "launcher"]
        extras = self._pods.get(label, {})
        mounts = extras.get("pvcMount", [])
        scratch = extras.get("emptyDirMounts", [])
        env = [{"name": "KFP_POD_NAME", "value": pod}, *compiled.get("env", [])] + [
            {
                "name": key["envVar"],
                "valueFrom": {
                    "secretKeyRef": {
                        "name": self._value(secret["secretNameParameter"]),
                        "key": key["secretKey"],
                        "optional": secret["optional"],
                    }
                },
            }
            for secret in extras.get("secretAsEnv", [])
            for key in secret["keyToEnv"]
        ]
        container = {
            "name": "main",
            "image": compiled["image"],
            "command": [word.replace("$", "$$") for word in launcher + words],
            "env": env,
            "securityContext": {"capabilities": {"drop": ["ALL"]}, "runAsNonRoot": True},
            "volumeMounts": [
                {"name": "store", "mountPath": mount["mountPath"]} for mount in mounts + scratch
            ],
        }
        volumes = [
            {
                "name": "store",
                "persistentVolumeClaim": {"claimName": self._value(mount["pvcNameParameter"])},
            }
            for mount in mounts
        ] + [{"name": "store", "emptyDir": {}} for _ in scratch]
        spec = {"containers": [container], "volumes": volumes, "restartPolicy": "Never"}
        self.space.create("Pod", pod, spec=spec | {"serviceAccountName": ACCOUNT})
        return pod

    def log(self, pod):
        return self.space.kubectl("logs", pod, check=False)

    def ended(self, pod):
        """The exit status and the step's own lines."""
        state = wait_until(lambda: self._terminated(pod), 600, pause=0.5)
        if state["exitCode"] == 0:
            self.outputs[pod.rpartition("-")[0]] = json.loads(state["message"])["parameterValues"]
        return state["exitCode"], self.log(pod).rpartition("\n}\n")[2]

    def succeeded(self, pod):
        status, log = self.ended(pod)
        assert status == 0, log
        return log

    def kill(self, pod, signal):
        """Signal the step's processes, as Argo does. SIGKILL leaves them no last word."""
        self.space.kubectl("exec", pod, "--", "sh", "-c", f"kill -{signal} -1", check=False)

    def _terminated(self, pod):
        containers = self.space.get("pod", pod)["status"].get("containerStatuses", [])
        return containers and containers[0]["state"].get("terminated")

    def _value(self, source):
        if output := source.get("taskOutputParameter"):
            return self.outputs[output["producerTask"]][output["outputParameterKey"]]
        if name := source.get("componentInputParameter"):
            return self._values[name.removeprefix("pipelinechannel--")]
        constant = source["runtimeValue"]["constant"]
        return self.id if constant == dsl.PIPELINE_JOB_ID_PLACEHOLDER else constant


def _in_order(tasks):
    needs = {name: task.get("dependentTasks", []) for name, task in tasks.items()}
    return list(graphlib.TopologicalSorter(needs).static_order())


def _defaults(component):
    inputs = component.get("inputDefinitions", {}).get("parameters", {})
    return {name: item["defaultValue"] for name, item in inputs.items() if "defaultValue" in item}
