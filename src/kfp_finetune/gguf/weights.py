"""A checkpoint's tensors under llama.cpp's names, converted a few rows at a time."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO

import gguf
import numpy as np

from kfp_finetune.errors import ModelError
from kfp_finetune.gguf.architecture import GgufArchitecture, NoGguf
from kfp_finetune.model_info.tensors import StoredMatrix, stored_tensors
from kfp_finetune.storage import Store

Type = gguf.GGMLQuantizationType

_CHUNK_VALUES = 1 << 22
_NOT_EXPORTED = re.compile(r".*(vision_tower\.|multi_modal_projector\.|rotary_emb\.inv_freq).*")


@dataclass(frozen=True)
class GgufTensor:
    """Stands in for the array that ``GGUFWriter`` writes, so that none is ever whole in memory."""

    name: str
    source: StoredMatrix
    type: Type
    architecture: GgufArchitecture

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the values, whatever their type."""
        return self.source.shape[:1] if self.source.shape[1] == 1 else self.source.shape

    @property
    def nbytes(self) -> int:
        """The size in the file."""
        block_values, block_bytes = gguf.GGML_QUANT_SIZES[self.type]
        return self.source.shape[0] * self.source.shape[1] // block_values * block_bytes

    def tofile(self, file: IO[bytes]) -> None:
        """Write the values."""
        (rows, columns), head = self.source.shape, self.architecture.head_dim
        family = self.architecture.name
        step = head * max(1, _CHUNK_VALUES // (head * columns))
        for start in range(0, rows, step):
            values = self.source.rows(start, start + step)
            if family == "llama" and re.search(r"attn_[qk]\.", self.name):
                # Transformers rotates the two halves of a head, and llama.cpp's Llama neighbours.
                halves = values.reshape(-1, 2, head // 2, columns)
                values = halves.swapaxes(1, 2).reshape(-1, columns)
            if family.startswith("gemma") and self.name.endswith("norm.weight"):
                values = values + 1  # Gemma stores a norm's scale less 1.
            limit = np.finfo(np.float16 if self.type == Type.F16 else np.float32).max
            if not (np.abs(values) <= limit).all():
                raise ModelError(
                    f"{self.name} has values that are NaN or too large for {self.type.name}. "
                    "Check the model, or set gguf=bf16."
                )
            file.write(gguf.quantize(values, self.type).tobytes())


def gguf_tensors(
    model: Path, architecture: GgufArchitecture, matrix_type: Type, store: Store
) -> Iterator[GgufTensor]:
    """Yield the language model's tensors. Vectors stay in fp32."""
    known = {name: each for each, name in gguf.MODEL_ARCH_NAMES.items()}
    names = gguf.get_tensor_name_map(known[architecture.name], architecture.layers)
    stored = {
        key.replace("model.language_model.", "model.").removeprefix("language_model."): source
        for key, source in sorted(stored_tensors(model, store).items())
        if not _NOT_EXPORTED.fullmatch(key)
    }
    if architecture.is_tied and (head := stored.pop("lm_head.weight", None)):
        embedding = stored.get("model.embed_tokens.weight")
        if not embedding or not np.array_equal(head.rows(0, 256), embedding.rows(0, 256)):
            raise NoGguf(
                "its config ties the head to the embeddings, but its files have another head",
                "Set tie_word_embeddings to false in its config.json.",
            )
    for key, source in stored.items():
        name = names.get_name(key, try_suffixes=(".weight", ".bias"))
        if not name or not source:
            raise NoGguf(f"its tensor {key} is quantised, or has no place in llama.cpp")
        fits = source.shape[1] % gguf.GGML_QUANT_SIZES[matrix_type][0] == 0
        own_type = Type.F32 if source.shape[1] == 1 else matrix_type if fits else Type.F16
        yield GgufTensor(name, source, own_type, architecture)
