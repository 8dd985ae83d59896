"""KFP's part on a cluster: the compiled YAML's own container commands, each in a pod.

CI has no KFP server, so this resolves a task's inputs and mounts as its driver does. The tests in
tests/kubeflow run the same pipelines on a real one.
"""

import graphlib
import json
import tempfile
import uuid
from pathlib import Path

import yaml
from kfp import dsl

from kfp_finetune.pipelines import compile_pipeline
from kfp_finetune.settings import Settings
from kfp_finetune.settings.form import filled_in
from support.kube import ACCOUNT

_VOLUMES = {
    "pvcMount": (
        "pvcNameParameter",
        lambda name, _: {"persistentVolumeClaim": {"claimName": name}},
    ),
    "configMapAsVolume": ("configMapNameParameter", lambda name, _: {"configMap": {"name": name}}),
    "secretAsVolume": (
        "secretNameParameter",
        lambda name, mount: {"secret": {"secretName": name, "optional": mount["optional"]}},
    ),
}


class Run:
    """One run of a pipeline."""

    def __init__(self, volume, pipeline, typed=None, **arguments):
        """`typed` holds parameters as they are typed into the form, which escapes nothing."""
        self.volume, self.space, self.id, self.outputs = volume, volume.space, str(uuid.uuid4()), {}
        with tempfile.TemporaryDirectory() as folder:
            compile_pipeline(pipeline, Path(folder, "p.yaml"), volume.image)
            self._spec, platforms = yaml.safe_load_all(Path(folder, "p.yaml").read_text())
        self._pods = platforms["platforms"]["kubernetes"]["deploymentSpec"]["executors"]
        self._values = _defaults(self._spec["root"])
        if arguments:
            self._values |= filled_in(Settings(**arguments), pipeline.component_spec.inputs)
        self._values |= typed or {}
        self._tasks = dict(steps := self._spec["root"]["dag"]["tasks"])
        for group in {"exit-handler-1", "fine-tune"} & steps.keys():
            self._tasks |= (steps := self._component(steps[group])["dag"]["tasks"])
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
        """The pods of a group's last tasks: of a pipeline, or of each turn of a loop."""
        if "dag" not in (component := self._component(task)):
            return [self.start(name, task)]
        outer, pods = self._values, []
        given = {key: self._value(source) for key, source in task["inputs"]["parameters"].items()}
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
        given = task.get("inputs", {}).get("parameters", {})
        outputs = {"parameters": {}} | component.get("outputDefinitions", {})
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
        volumes = [
            (mount["mountPath"], source(self._value(mount[name]), mount))
            for kind, (name, source) in _VOLUMES.items()
            for mount in extras.get(kind, [])
        ] + [(mount["mountPath"], {"emptyDir": {}}) for mount in extras.get("emptyDirMounts", [])]
        own = {"KFP_POD_NAME": "metadata.name", "KFP_POD_UID": "metadata.uid"}
        env = [{"name": n, "valueFrom": {"fieldRef": {"fieldPath": f}}} for n, f in own.items()]
        assert "secretAsEnv" not in extras
        container = {
            "name": "main",
            "image": compiled["image"],
            "command": launcher + words,
            "env": env + compiled.get("env", []),
            "securityContext": {"capabilities": {"drop": ["ALL"]}, "runAsNonRoot": True},
            "volumeMounts": [
                {"name": f"v{index}", "mountPath": path} for index, (path, _) in enumerate(volumes)
            ],
        }
        spec = {
            "containers": [container],
            "volumes": [{"name": f"v{index}", **each} for index, (_, each) in enumerate(volumes)],
            "restartPolicy": "Never",
            "serviceAccountName": ACCOUNT,
        }
        self.space.create("Pod", pod, labels={"pipeline/runid": self.id}, spec=spec)
        return pod

    def made(self, step):
        """The locations that one of our own pipelines has after a step."""
        return json.loads(self.outputs[step]["Output"])

    def log(self, pod):
        return self.space.kubectl("logs", pod, check=False)

    def ended(self, pod):
        """The exit status and the step's own lines."""
        ended = "--for=jsonpath={.status.containerStatuses[0].state.terminated.reason}"
        self.space.kubectl("wait", ended, "--timeout=600s", f"pod/{pod}")
        state = self.space.get("pod", pod)["status"]["containerStatuses"][0]["state"]["terminated"]
        if state["exitCode"] == 0:
            self.outputs[pod.rpartition("-")[0]] = json.loads(state["message"]).get(
                "parameterValues"
            )
        return state["exitCode"], self.log(pod).rpartition("\n}\n")[2]

    def succeeded(self, pod):
        status, log = self.ended(pod)
        assert status == 0, log
        return log

    def kill(self, pod, signal):
        """Signal the step's processes, as Argo does. SIGKILL leaves them no last word."""
        self.space.kubectl("exec", pod, "--", "sh", "-c", f"kill -{signal} -1", check=False)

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
