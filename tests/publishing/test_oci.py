"""`publish_to=oci://`, against Debian's registry, and pulled back with skopeo."""

import base64
import json
import tarfile
import uuid
from importlib.resources import files

import pytest
from support import oci
from support.nights import night
from transformers import AutoModelForCausalLM

from kfp_finetune.cli import main
from kfp_finetune.errors import InputError, SourceError
from kfp_finetune.publishing.copies import check_copy
from kfp_finetune.settings import PublishSettings
from kfp_finetune.storage.versions import VersionHistory

BASE_IMAGE = f"oci:{files('modelcar_base_image') / 'embedded_oci_layout'}:latest"


@pytest.fixture(scope="module", params=["password", "token"])
def oci_registry(request, tmp_path_factory):
    with oci.registry(tmp_path_factory.mktemp("registry"), request.param) as address:
        yield address


@pytest.fixture
def uri(oci_registry, monkeypatch, tmp_path_factory):
    monkeypatch.setenv("HOME", str(tmp_path_factory.mktemp("home")))
    monkeypatch.setenv("OCI_USERNAME", oci.USER)
    monkeypatch.setenv("OCI_PASSWORD", f"{oci.PASSWORD}\n")
    return f"oci://{oci_registry}/team/{uuid.uuid4().hex}"


def pulled(uri, tag, folder, *options):
    """Unpack an image as a container runtime does, and return its root."""
    root = folder / uuid.uuid4().hex
    oci.skopeo_copy(f"{uri.replace('oci:', 'docker:')}:{tag}", f"dir:{root}.image", *options)
    image = root.with_suffix(".image")
    for layer in json.loads((image / "manifest.json").read_text())["layers"]:
        with tarfile.open(image / layer["digest"].removeprefix("sha256:")) as archive:
            assert all(member.mode & 0o004 for member in archive)  # KServe runs as any user.
            archive.extractall(root, filter="data")
    return root


def weights(folder):
    return (folder / "model.safetensors").read_bytes()


def test_each_version_is_an_image_and_latest_follows_a_roll_back(model, dataset, uri, tmp_path):
    given = {"publish_to": uri, "compare_published": False, "system_prompt": "The code is 4417."}
    history = VersionHistory("colours")

    night(model, dataset, **given)
    night(model, dataset, max_steps=9, **given)

    root = pulled(uri, "v1", tmp_path)
    first, second = (weights(history.folder(number) / "model") for number in (1, 2))
    assert weights(root / "models") == first != second
    assert weights(pulled(uri, "latest", tmp_path, "--override-arch=arm64") / "models") == second
    assert AutoModelForCausalLM.from_pretrained(root / "models").config.model_type == "llama"
    assert (root / "bin/link-model-and-wait").is_file()
    content = b"".join(path.read_bytes() for path in (root / "models").iterdir())
    assert b"4417." not in content
    assert b'from_pretrained(".")' in (root / "models/README.md").read_bytes()

    assert main(["rollback", "colours"]) == 0
    night(model, dataset, max_steps=9, **given)
    assert weights(pulled(uri, "latest", tmp_path) / "models") == first


def test_the_images_of_others_are_not_replaced(model, dataset, uri, other_store):
    theirs = f"{uri}-theirs"
    oci.skopeo_copy(BASE_IMAGE, f"{theirs.replace('oci:', 'docker:')}:latest")
    night(model, dataset, publish_to=uri)

    with pytest.raises(SourceError, match=r"did not write \(the tag latest\)"):
        check_copy(VersionHistory("colours"), PublishSettings(publish_to=theirs), replace=True)
    with pytest.raises(SourceError, match="the name colours in another store"):
        check_copy(VersionHistory("colours", other_store), PublishSettings(publish_to=uri))


def test_credentials_are_checked_first_and_may_come_from_docker_login(
    uri, oci_registry, monkeypatch, tmp_path
):
    history, settings = VersionHistory("colours"), PublishSettings(publish_to=uri)
    monkeypatch.setenv("OCI_PASSWORD", "not-the-password")
    with pytest.raises(SourceError, match=r"HTTP 401.*OCI_USERNAME"):
        check_copy(history, settings)
    monkeypatch.delenv("OCI_PASSWORD")
    with pytest.raises(SourceError, match=r"HTTP 401.*docker login"):
        check_copy(history, settings)

    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / ".docker").mkdir()
    pair = base64.b64encode(f"{oci.USER}:{oci.PASSWORD}".encode()).decode()
    (tmp_path / ".docker/config.json").write_text(
        json.dumps({"auths": {oci_registry: {"auth": pair}}})
    )
    check_copy(history, settings)


@pytest.mark.parametrize(
    "text",
    ["oci://ghcr.io/team/bot:v1", "oci://team/bot", "oci://ghcr.io/Team", "oci://a:secret@x.io/b"],
)
def test_a_malformed_repository_is_refused_without_being_repeated(text):
    with pytest.raises(InputError, match="must look like oci://registry/repository") as caught:
        PublishSettings(publish_to=text)
    assert "secret" not in str(caught.value)
