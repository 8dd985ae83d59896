"""What goes wrong only on a GPU, as far as it shows without one."""

import weakref

import pytest
import torch
from support.families import FAMILIES, branching_rows
from support.networks import load_replica
from support.training import run, scores
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from kfp_finetune.engine import devices, loaded_model
from kfp_finetune.engine.attention import sdpa
from kfp_finetune.engine.oom import is_out_of_memory
from kfp_finetune.errors import SettingsError
from kfp_finetune.models.loading import allocate
from kfp_finetune.models.network import AllWeights, LoraSpec

META, GPU = torch.device("meta"), torch.device("cuda", 0)
CUDA_13 = ["sm_75", "sm_80", "sm_86", "sm_90", "sm_100", "sm_120", "compute_120"]


class OneDevice(TorchDispatchMode):
    """Refuses what CUDA refuses: an operation on tensors of two devices, scalars apart."""

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        found = {x.device for x in tree_leaves((args, kwargs)) if torch.is_tensor(x) and x.ndim}
        assert len(found) <= 1, f"{op} got tensors on {found}"
        return op(*args, **kwargs or {})


def step_on_meta(replica):
    """The meta device has no values, so this also fails if the host waits for one in a pass."""
    replica.network.device = META
    allocate(replica.network, META)
    with OneDevice():
        return replica._forward_backward(branching_rows(), 1, 1, None)[0]


@pytest.mark.parametrize("name", ["Llama 3", "Gemma 2", "Qwen3"])
@pytest.mark.parametrize(
    "train",
    [AllWeights(), LoraSpec(rank=4, alpha=8, dora=True, nf4=True, tokens=(3,))],
    ids=["full", "qdora"],
)
def test_a_step_keeps_to_its_device_and_reads_nothing_back(tmp_path, name, train):
    replica = load_replica(FAMILIES[name].make(tmp_path), train=train, micro_batch_tokens=100)

    assert step_on_meta(replica).device == META
    assert all(weight.grad is not None for weight in replica.network.trainable_weights().values())


def test_a_tensor_that_is_left_on_the_cpu_is_caught(model, monkeypatch):
    monkeypatch.setattr(sdpa, "to_device", lambda array, device: torch.from_numpy(array))

    with pytest.raises(AssertionError, match="got tensors on"):
        step_on_meta(load_replica(model, train=AllWeights()))


@pytest.mark.parametrize("name", ["Llama 3", "Qwen3", "Mixtral"])
def test_evaluation_frees_the_base_model_before_it_loads_the_tuned_one(
    tmp_path, data, monkeypatch, name
):
    folder, weights, alive = FAMILIES[name].make(tmp_path), weakref.WeakSet(), []

    def note(network, device):
        alive.append(len(weights))
        allocate(network, device)
        weights.update(weight.untyped_storage() for weight in network.parameters())

    monkeypatch.setattr(loaded_model, "allocate", note)

    scores(folder, folder, data, max_new_tokens=2)

    assert alive == [0, 0]


@pytest.fixture
def gpu(monkeypatch):
    def pretend(capability):
        answers = {
            "device_count": 1,
            "init": None,
            "set_device": None,
            "get_device_capability": capability,
            "get_device_name": "Tesla V100",
            "get_arch_list": CUDA_13,
        }
        for name, answer in answers.items():
            monkeypatch.setattr(torch.cuda, name, lambda *_, answer=answer: answer)

    monkeypatch.setenv("PYTORCH_CUDA_ALLOC_CONF", "")
    return pretend


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine on which CUDA cannot start")
def test_a_gpu_that_is_counted_but_has_no_usable_driver_is_a_final_error(model, data, monkeypatch):
    monkeypatch.setenv("PYTORCH_CUDA_ALLOC_CONF", "")
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)

    for attempt in (lambda: run(model, data), lambda: devices.open_device(1, 0, 1)):
        with pytest.raises(SettingsError, match=r"cannot start CUDA .* 580 .* TORCH_INDEX_URL"):
            attempt()


def test_a_gpu_for_which_torch_has_no_kernels_is_named(gpu):
    gpu((7, 0))

    with pytest.raises(SettingsError, match=r"no kernels for the Tesla V100 \(sm_70\)"):
        devices.open_device(None, 0, 1)


@pytest.mark.parametrize(
    ("capability", "dtype"), [((7, 5), "fp16"), ((8, 9), "bf16"), ((13, 0), "bf16")]
)
def test_auto_takes_the_precision_of_a_gpus_matrix_units(gpu, capability, dtype):
    gpu(capability)

    assert devices.automatic_dtype(devices.open_device(None, 0, 1)) == dtype


@pytest.mark.parametrize(
    ("capability", "dtype", "key_heads"),
    [((7, 5), torch.float16, 4), ((9, 0), torch.float32, 4), ((9, 0), torch.bfloat16, 2)],
)
def test_keys_are_repeated_wherever_flashattention_cannot_run(
    gpu, monkeypatch, capability, dtype, key_heads
):
    gpu(capability)
    monkeypatch.setattr(torch.Tensor, "is_cuda", True)
    monkeypatch.setattr(sdpa, "has_flash_attention", sdpa.has_flash_attention.__wrapped__)
    given = []
    monkeypatch.setattr(
        sdpa.F, "scaled_dot_product_attention", lambda q, k, *_, **__: given.append(k) or q
    )
    q, k = (torch.zeros(9, heads, 8, dtype=dtype) for heads in (4, 2))

    sdpa._attend(q, k, k, sdpa._Block(9, 9, None), sdpa.AttentionSpec(scale=1))

    assert given[0].shape[1] == key_heads


def test_memory_that_another_program_holds_is_not_planned_with(monkeypatch):
    monkeypatch.setattr(devices, "total_memory", lambda *_: 80e9)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (40e9, 80e9))
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda _: 8e9)

    assert devices.usable_memory(GPU, 1) == pytest.approx(49.2e9)


@pytest.mark.parametrize(
    ("message", "expected"),
    [
        ("CUDA error: out of memory", True),
        ("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`", True),
        ("ncclUnhandledCudaError: Last error: Failed to CUDA calloc async 608 bytes", True),
        ("CUDA error: an illegal memory access was encountered", False),
    ],
)
def test_every_librarys_failed_allocation_is_recognised(message, expected):
    assert is_out_of_memory(RuntimeError(message)) == expected
