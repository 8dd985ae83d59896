"""A real API server with KServe's real CRD. The tests play its controller and the kubelet."""

import json
import shutil

import pytest
from support.processes import ROOT

from kfp_finetune.core.hashing import list_files
from kfp_finetune.errors import ClusterError, SettingsError
from kfp_finetune.publishing import serving
from kfp_finetune.settings import ServeSettings
from kfp_finetune.storage.manifests import Manifest
from kfp_finetune.storage.versions import VersionHistory

URL = "http://bot.example"
READY = {"conditions": [{"type": "Ready", "status": "True"}]}
NO_GPU = {"type": "PodScheduled", "status": "False", "message": "1 Insufficient nvidia.com/gpu."}


def uri(version):
    return f"pvc://kfp-finetune/published/colours/v{version}/model"


class Service:
    """The InferenceService `bot`, of a name that has the versions 1 and 2."""

    def __init__(self, space, api):
        self.space, self.api, self.line = space, api, VersionHistory("colours")

    def serve(self, version, **given):
        """With the default time, the cluster is asked once."""
        self.line.switch(version)
        settings = ServeSettings(**{"serve_as": "bot", "serve_minutes": 1e-9} | given)
        return serving.serve("colours", settings, api=self.api)

    def get(self):
        return self.space.get("inferenceservice", "bot")

    def patch_predictor(self, **fields):
        patch = json.dumps({"spec": {"predictor": fields}})
        self.space.kubectl("patch", "inferenceservice/bot", "--type=merge", "--patch", patch)

    def report(self, **status):
        """As in Standard mode, whose generation is the Deployment's and runs ahead with scaling."""
        usual = READY | {"url": URL, "observedGeneration": 40}
        self.space.set_status("inferenceservice", "bot", usual | status)

    def report_revisions(self, *, created, ready, traffic=None):
        routes = [{"revisionName": r, "percent": p} for r, p in (traffic or {ready: 100}).items()]
        predictor = {"latestCreatedRevision": created, "latestReadyRevision": ready}
        self.report(components={"predictor": predictor | {"traffic": routes}})

    def add_pod(self, name, version, status=READY, labels=None):
        own = {"serving.kserve.io/inferenceservice": "bot", "component": "predictor"}
        source = {"internal.serving.kserve.io/storage-initializer-sourceuri": uri(version)}
        pod = {
            "apiVersion": "v1",
            "kind": "Pod",
            "metadata": {"name": name, "labels": own | (labels or {}), "annotations": source},
            "spec": {
                "schedulerName": "the-test",
                "containers": [{"name": "kserve-container", "image": "server"}],
            },
        }
        self.space.kubectl("create", "--filename=-", stdin=json.dumps(pod).encode())
        self.space.set_status("pod", name, status)


@pytest.fixture
def bot(cluster, store, monkeypatch):
    """It has been pointed at v1, and has neither a status nor a pod yet."""
    monkeypatch.setattr(serving, "POLL_SECONDS", 0.01)
    shutil.copytree(ROOT / "tests/formats/1/nightly/published", store.root / "published", True)
    shutil.rmtree(store.root / "published/colours/pins")
    service = Service(*cluster("kserve"))
    for version in service.line.versions():
        folder = service.line.folder(version.number)
        files = {name: (folder / name).read_bytes() for name in list_files(folder)}
        del files[Manifest.file_name]
        files[version.file_name] = version.model_copy(update={"has_model": True}).as_bytes()
        config = {"max_position_embeddings": {1: 131072, 2: 4096}[version.number]}
        store.assemble(folder, {}, files | {"model/config.json": json.dumps(config).encode()})
    service.serve(1, serve_minutes=0)
    return service


def test_a_service_whose_creation_is_not_answered_is_taken_as_ours(bot, monkeypatch):
    bot.space.kubectl("delete", "inferenceservice/bot")
    create = bot.api.create

    def twice(resource, body, **options):
        create(resource, body, **options)  # The answer is lost, so the request is repeated.
        return create(resource, body, **options)

    monkeypatch.setattr(bot.api, "create", twice)

    bot.serve(2, serve_minutes=0)

    assert bot.get()["spec"]["predictor"]["model"]["storageUri"] == uri(2)


def test_an_update_succeeds_only_once_a_pod_of_the_new_version_is_ready(bot):
    bot.patch_predictor(minReplicas=3)
    bot.report()
    bot.add_pod("old", 1)
    bot.add_pod("another-services", 2, labels={"serving.kserve.io/inferenceservice": "other"})
    bot.add_pod("transformer", 2, labels={"component": "transformer"})
    bot.add_pod("new", 2, {"conditions": [NO_GPU]})

    with pytest.raises(ClusterError, match=r"v2: the pod new cannot be scheduled: 1 Insufficient"):
        bot.serve(2)
    assert bot.line.pinned() == {1, 2}

    bot.space.set_status("pod", "new", READY)
    assert (bot.serve(2), bot.line.pinned()) == (URL, {1, 2})

    bot.space.kubectl("delete", "pod/old")
    before = bot.get()
    assert (bot.serve(2), bot.line.pinned()) == (URL, {2})
    assert bot.get() == before
    predictor = before["spec"]["predictor"]
    assert (predictor["model"]["storageUri"], predictor["minReplicas"]) == (uri(2), 3)


def test_a_version_is_unpinned_when_its_pod_goes_during_the_wait(bot, monkeypatch):
    bot.report()
    bot.add_pod("old", 1)
    events = iter([lambda: bot.space.kubectl("delete", "pod/old"), lambda: bot.add_pod("new", 2)])
    read = serving.Rollout.read

    def read_then_go_on(*arguments):
        rollout = read(*arguments)
        if rollout.uri == uri(2):
            next(events, lambda: None)()
        return rollout

    monkeypatch.setattr(serving.Rollout, "read", read_then_go_on)

    assert (bot.serve(2, serve_minutes=1), bot.line.pinned()) == (URL, {2})


def test_a_time_out_says_why_the_new_pod_is_not_ready(bot):
    def container(name="kserve-container", **states):
        fixed = {"image": "server", "imageID": "", "ready": False, "restartCount": 1}
        return [{"name": name, **fixed, **states}]

    def assert_cause(words):
        with pytest.raises(ClusterError, match=words):
            bot.serve(1)

    refused = {"type": "Ready", "status": "False", "message": "exceeded quota: gpus"}
    bot.report(conditions=[refused])
    assert_cause("no pod yet. KServe says: exceeded quota: gpus")
    bot.add_pod("new", 1, {"phase": "Pending"})
    assert_cause("the pod new is still starting")
    pod = {"kind": "Pod", "namespace": bot.space.name}
    pod["uid"] = bot.space.get("pod", "new")["metadata"]["uid"]
    event = {"type": "Warning", "reason": "FailedMount", "message": "no such claim"}
    bot.space.create("Event", "mount", involvedObject=pod, **event)
    assert_cause("FailedMount: no such claim")
    killed = {"terminated": {"reason": "OOMKilled", "exitCode": 137}}
    for states, words in [
        ({"state": {"waiting": {"reason": "ErrImagePull", "message": "denied"}}}, "Pull: denied"),
        ({"lastState": killed}, "OOMKilled. Raise serve_memory"),
        (
            {"lastState": {"terminated": {"exitCode": 1}}},
            "status 1; see kubectl logs new -c",
        ),
    ]:
        bot.space.set_status("pod", "new", {"containerStatuses": container(**states)})
        assert_cause(words)


def test_under_knative_the_route_must_have_moved_and_a_canary_keeps_the_old_version(bot):
    bot.report_revisions(created="r2", ready="r1")
    bot.add_pod("new", 2, labels={"serving.knative.dev/revision": "r2"})
    with pytest.raises(ClusterError, match="gets no requests"):
        bot.serve(2)

    bot.report_revisions(created="r2", ready="r2", traffic={"r1": 90, "r2": 10})
    assert (bot.serve(2), bot.line.pinned()) == (URL, {1, 2})

    bot.report_revisions(created="r2", ready="r2")
    assert (bot.serve(2), bot.line.pinned()) == (URL, {2})


def test_a_service_that_is_scaled_to_zero_needs_no_pod_but_a_new_ready_revision(bot, messages):
    bot.report_revisions(created="r1", ready="r1")
    with pytest.raises(ClusterError, match="no pod yet"):
        bot.serve(1)
    bot.patch_predictor(minReplicas=0)
    assert bot.serve(1) == URL
    assert "scaled to zero" in messages[-1]

    for created in ("r1", "r1", "r2"):  # The second call is a retry, which changes no URI.
        bot.report_revisions(created=created, ready="r1")
        with pytest.raises(ClusterError, match="no pod yet"):
            bot.serve(2)
        assert bot.line.pinned() == {1, 2}

    bot.report_revisions(created="r2", ready="r2")
    assert (bot.serve(2), bot.line.pinned()) == (URL, {2})


def test_serve_cpu_is_both_request_and_limit_and_stays_when_it_is_left_out(bot):
    def resources():
        return bot.get()["spec"]["predictor"]["model"]["resources"]

    assert "cpu" not in resources()["limits"]

    bot.serve(1, serve_minutes=0, serve_cpu="8")
    bot.serve(1, serve_minutes=0, serve_gpus=0)

    expected = {"cpu": "8", "memory": "24Gi"}
    assert resources() == {"requests": expected, "limits": expected}
    for wrong in ("8Gi", "0", "many"):
        with pytest.raises(SettingsError, match="8 or 500m"):
            ServeSettings(serve_cpu=wrong)


def test_the_context_fits_each_version_unless_someone_has_chosen_one(bot):
    def after(version, **given):
        bot.serve(version, serve_minutes=0, **given)
        return bot.get()["spec"]["predictor"]["model"]["args"]

    assert after(1) == ["--max_model_len=8192"]
    assert after(2) == ["--max_model_len=4096"]
    named = ["--model_name", "a $$(HOME) b"]
    assert after(2, serve_args="--model_name 'a $(HOME) b'") == [*named, "--max_model_len=4096"]
    assert after(1) == [*named, "--max_model_len=8192"]
    assert after(1, serve_args="--max_model_len=8192") == ["--max_model_len=8192"]
    assert after(2) == ["--max_model_len=8192"]


def test_a_service_that_answers_with_its_whole_context_keeps_it(bot):
    bot.space.kubectl("annotate", "inferenceservice/bot", "kfp-finetune/added-arguments-")
    bot.patch_predictor(model={"args": None})
    bot.report()
    bot.add_pod("old", 1)

    bot.serve(2, serve_minutes=0)
    bot.serve(2, serve_minutes=0)

    assert "args" not in bot.get()["spec"]["predictor"]["model"]


def test_a_service_of_someone_elses_is_left_alone(bot):
    api_version = "serving.kserve.io/v1beta1"
    bot.space.create("InferenceService", "theirs", api_version, spec={"predictor": {}})

    with pytest.raises(SettingsError, match="not made by kfp-finetune"):
        bot.serve(1, serve_as="theirs")
