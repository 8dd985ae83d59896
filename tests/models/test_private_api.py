"""No private name of torch or Transformers can stop a training by being renamed."""

import ast
import sys
from types import SimpleNamespace

import pytest
import torch
from support import reference
from support.families import FAMILIES, branching_rows
from support.networks import assert_same_gradients, pair
from support.processes import ROOT
from support.training import curve, run
from transformers import AutoConfig, PreTrainedModel

from kfp_finetune.errors import StoppedError
from kfp_finetune.models import matmul, private_api

SOURCE = ROOT / "src/kfp_finetune"
OPERATORS = [("mkldnn", "_linear_pointwise"), ("aten", "silu_backward"), ("aten", "gelu_backward")]


def is_private(name):
    return name.startswith("_") and not name.startswith("__")


def foreign_private_names(path):
    """Yield the private names in a file that it does not define itself, and any `torch.ops`."""
    text = path.read_text()
    for node in ast.walk(ast.parse(text)):
        names = []
        if isinstance(node, ast.Attribute):
            names = [node.attr]
        elif isinstance(node, ast.keyword):
            names = [node.arg or ""]
        elif isinstance(node, ast.ImportFrom):
            names = node.module.split(".")
        elif isinstance(node, ast.alias):
            names = node.name.split(".")
        elif isinstance(node, ast.Call) and ast.unparse(node.func) in ("getattr", "hasattr"):
            names = [ast.unparse(node.args[1]).strip("'")]
        is_custom = isinstance(node, ast.Attribute) and ast.unparse(node.value) == "self"
        for name in filter(is_private, names):
            if not is_custom and f"\n    {name}: " not in text:
                yield name
    if "torch.ops" in text:
        yield "torch.ops"


def test_only_one_module_uses_private_names():
    paths = [path for part in ("engine", "models") for path in (SOURCE / part).rglob("*.py")]

    found = {path.name: names for path in paths if (names := set(foreign_private_names(path)))}

    assert found.pop("private_api.py") >= {"_softmax_backward_data", "_is_stateful", "torch.ops"}
    assert found == {}


def test_the_private_names_still_exist():
    """If one has gone, training falls back silently. Find its new name in the upstream source."""
    assert hasattr(torch, "_softmax_backward_data")
    for namespace, name in OPERATORS:
        if namespace != "mkldnn" or torch.backends.mkldnn.is_available():
            assert hasattr(getattr(torch.ops, namespace), name)
    assert hasattr(AutoConfig.for_model("llama"), "_attn_implementation")
    assert hasattr(PreTrainedModel, "_keys_to_ignore_on_load_unexpected")


def hide_operator(monkeypatch, namespace, name):
    real = getattr(torch.ops, namespace)

    class Without:
        def __getattr__(self, wanted):
            if wanted == name:
                raise AttributeError(wanted)
            return getattr(real, wanted)

    monkeypatch.setattr(torch.ops, namespace, Without())


@pytest.fixture
def hidden(monkeypatch):
    """Remove torch's private names, apart from oneDNN's, which keeps the others in use."""
    monkeypatch.setattr(matmul, "prefers_onednn", lambda: True)
    monkeypatch.delattr(torch, "_softmax_backward_data")
    monkeypatch.delattr(torch, "_foreach_mul_")
    monkeypatch.setitem(sys.modules, "torch.distributed.checkpoint._fsspec_filesystem", None)
    hide_operator(monkeypatch, "aten", "silu_backward")
    hide_operator(monkeypatch, "aten", "gelu_backward")


@pytest.mark.parametrize("name", ["Llama 3", "Gemma 2"])
def test_the_public_fallbacks_give_the_same_gradients(tmp_path, request, name):
    replica, plain, theirs = pair(FAMILIES[name].make(tmp_path), "full")
    reference.loss(plain, branching_rows()).backward()
    request.getfixturevalue("hidden")

    replica.backward(branching_rows())

    assert_same_gradients(replica.weights, theirs)


def test_a_run_trains_and_resumes_without_the_private_names_of_torch(
    model, data, other_store, interrupt, monkeypatch, request
):
    settings = {"max_steps": 4, "eval_steps": 2, "max_grad_norm": 0.1}
    expected = run(model, data, other_store, **settings)
    request.getfixturevalue("hidden")
    hide_operator(monkeypatch, "mkldnn", "_linear_pointwise")
    interrupt(3)
    with pytest.raises(StoppedError):
        run(model, data, **settings)

    resumed = run(model, data, **settings)

    assert resumed.record.resumed_from_step == 3
    assert curve(resumed, "loss") == pytest.approx(curve(expected, "loss"), rel=1e-4)


class PublicView:
    """Shows only the public attributes of a model, as if Transformers had renamed the others."""

    def __init__(self, model):
        self.wrapped = model
        self.config = SimpleNamespace(get_text_config=SimpleNamespace)

    def __getattr__(self, name):
        if is_private(name):
            raise AttributeError(name)
        return getattr(self.wrapped, name)


@pytest.mark.parametrize("name", ["Qwen3", "Mamba"])
def test_a_model_takes_the_right_path_without_the_private_names_of_transformers(
    tmp_path, monkeypatch, name
):
    for function in (
        private_api.attention_implementation,
        private_api.set_attention_implementation,
        private_api.is_stateful,
        private_api.ignored_checkpoint_keys,
    ):
        monkeypatch.setattr(
            private_api,
            function.__name__,
            lambda model, *others, real=function: real(PublicView(model), *others),
        )
    replica, plain, theirs = pair(FAMILIES[name].make(tmp_path), "full")
    rows = branching_rows()[2:]
    reference.loss(plain, rows).backward()

    replica.backward(rows)

    assert bool(replica.network.padded_reason) == FAMILIES[name].is_padded
    assert_same_gradients(replica.weights, theirs)
