"""Checking the weights that an outside trainer has left, without torch and in little memory."""

import json
import math
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from safetensors import SafetensorError, safe_open

from kfp_finetune.errors import ModelError, TrainingError
from kfp_finetune.model_info.adapters import PEFT_PREFIX
from kfp_finetune.model_info.config import read_model_config
from kfp_finetune.storage.sources.models import ADAPTER_FILES, WEIGHT_INDEX, WEIGHTS, weight_files

_EXPONENTS = {
    "F64": ("<u8", 0x7FF0 << 48),
    "F32": ("<u4", 0x7F80 << 16),
    "BF16": ("<u2", 0x7F80),
    "F16": ("<u2", 0x7C00),
}
"""For each type of float, the integer of its size and its exponent's bits. NaN and the infinities
have all of those set. NumPy has no bf16, so its own test would not do."""
_OUTER_AXES = {"A.weight": 1, "B.weight": 0}
"""The axis of each of LoRA's matrices that has a size of the adapted layer."""
_CHUNK_BYTES = 32 << 20


@dataclass(frozen=True)
class _Tensor:
    name: str
    dtype: str
    shape: list[int]
    path: Path
    offset: int

    def is_finite(self) -> bool:
        integer, exponent = _EXPONENTS[self.dtype]
        size = math.prod(self.shape) * np.dtype(integer).itemsize
        with self.path.open("rb") as file:
            file.seek(self.offset)
            for start in range(0, size, _CHUNK_BYTES):
                bits = np.frombuffer(file.read(min(_CHUNK_BYTES, size - start)), integer)
                if np.any(bits & exponent == exponent):
                    return False
        return True


def is_adapter(folder: Path) -> bool:
    """Return whether a folder holds a PEFT adapter, and not a whole model."""
    return all((folder / name).is_file() for name in ADAPTER_FILES)


def require_usable(folder: Path, base: Path, trainer: str) -> None:
    """Refuse weights that are missing, damaged, not finite, or not of the base model's shapes."""
    has_weights = any((folder / name).is_file() for name in (WEIGHTS, WEIGHT_INDEX))
    if not (is_adapter(folder) or (has_weights and (folder / "config.json").is_file())):
        raise TrainingError(
            f"The job of {trainer} ended without an error, but left no model: {folder} has neither "
            f"config.json and {WEIGHTS} nor a PEFT adapter. Save one there with save_pretrained."
        )
    shapes = {tensor.name: tensor.shape for tensor in _tensors(base, weight_files(base))}
    files = [ADAPTER_FILES[1]] if is_adapter(folder) else weight_files(folder)
    for tensor in _tensors(folder, files):
        if tensor.shape != shapes.get(tensor.name, tensor.shape):
            raise ModelError(
                f"{tensor.name} in {folder} has the shape {tensor.shape}, and "
                f"{shapes[tensor.name]} in the base model. Have {trainer} save whole, unquantised "
                "weights, and resize the embeddings in the base model if they must grow."
            )
        layer, _, side = tensor.name.removeprefix(PEFT_PREFIX).partition(".lora_")
        of_base = shapes.get(f"{layer}.weight")  # Either way round, since GPT-2's is transposed.
        if of_base and side in _OUTER_AXES and tensor.shape[_OUTER_AXES[side]] not in of_base:
            raise ModelError(
                f"{tensor.name} in {folder} has the shape {tensor.shape}, which does not fit "
                f"the base model's {of_base}. Have {trainer} adapt the model that it is given."
            )
        if tensor.name == "lm_head.weight" and _has_untied(folder, base, shapes):
            raise ModelError(
                f"The model in {folder} has an output head of its own, and the base model's is "
                "tied to its embeddings. Untie it in the base model, and train from that."
            )
        if tensor.dtype in _EXPONENTS and not tensor.is_finite():
            raise TrainingError(
                f"The training diverged: {tensor.name} in {folder} holds NaN or infinity. "
                "Lower learning_rate."
            )


def _has_untied(folder: Path, base: Path, base_names: Collection[str]) -> bool:
    """A config that does not say whether it is tied has its family's default."""
    now, before = (read_model_config(each).get("tie_word_embeddings") for each in (folder, base))
    had_head = any(name.endswith("lm_head.weight") for name in base_names)
    return now is False and (before is True or not had_head)


def _tensors(folder: Path, files: list[str]) -> Iterator[_Tensor]:
    for path in (folder / name for name in files):
        try:
            safe_open(path, "numpy")  # It checks the header against the file's size.
        except (SafetensorError, OSError):
            raise ModelError(f"{path} is missing, damaged or cut off. Save it again.") from None
        with path.open("rb") as file:
            header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
            start = file.tell()
        header.pop("__metadata__", None)
        for name, each in header.items():
            yield _Tensor(name, each["dtype"], each["shape"], path, start + each["data_offsets"][0])
