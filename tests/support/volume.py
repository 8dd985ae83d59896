"""The store of a test on a cluster."""

import io
import json
import tarfile

from support.processes import wait_until

MOUNT = "/mnt/kfp-finetune"


class Volume:
    """A claim whose files are reached through a pod. On one node, it is bound to a folder there."""

    def __init__(self, space, image, claim="kfp-finetune", pod="files"):
        self.space, self.image, self.claim, self.pod = space, image, claim, pod
        self.name = f"{space.name}-{claim}"
        wanted = wait_until(lambda: space.get("pvc", claim))["spec"]
        if len(space.all("nodes")) == 1:
            spec = {
                "capacity": wanted["resources"]["requests"],
                "accessModes": wanted["accessModes"],
                "storageClassName": wanted.get("storageClassName", ""),
                "claimRef": {"namespace": space.name, "name": claim},
                "hostPath": {"path": f"/var/lib/{self.name}", "type": "DirectoryOrCreate"},
            }
            space.create("PersistentVolume", self.name, spec=spec)
        container = {
            "name": "files",
            "image": image,
            "command": ["sh", "-c", f"chown 1000:1000 {MOUNT}; exec sleep 86400"],
            "securityContext": {"runAsUser": 0},
            "volumeMounts": [{"name": "store", "mountPath": MOUNT}],
        }
        volumes = [{"name": "store", "persistentVolumeClaim": {"claimName": claim}}]
        spec = {"containers": [container], "volumes": volumes, "terminationGracePeriodSeconds": 1}
        space.create("Pod", pod, spec=spec)
        space.kubectl("wait", "--for=condition=Ready", "--timeout=180s", f"pod/{pod}")

    def shell(self, script, stdin=None):
        command = ["sh", "-c", f"cd {MOUNT}; {script}"]
        return self.space.kubectl(
            "exec", "-i", self.pod, "--", *command, stdin=stdin or b"", check=False
        )

    def put(self, name, path):
        archive = io.BytesIO()
        with tarfile.open(fileobj=archive, mode="w") as tar:
            tar.add(path, name)
        self.shell(f"tar x && chown -R 1000:1000 {name}", archive.getvalue())
        return f"pvc://{self.claim}/{name}"

    def json(self, path):
        return json.loads(self.shell(f"cat {path}"))
