"""Writing a GGUF file."""

from pathlib import Path

import gguf
import numpy as np

from kfp_finetune.gguf.description import Description
from kfp_finetune.gguf.llama_cpp import quantize
from kfp_finetune.gguf.weights import gguf_tensors
from kfp_finetune.settings.publishing import NATIVE_GGUF_TYPES
from kfp_finetune.storage import Store


def write_gguf(path: Path, model: Path, description: Description, kind: str, store: Store) -> None:
    """Write the model in a folder, with its matrices in the type that ``kind`` names."""
    if kind not in NATIVE_GGUF_TYPES:
        write_gguf(whole := path.with_name("unquantised.gguf"), model, description, "f16", store)
        quantize(whole, path, kind)
        whole.unlink()
        return
    architecture = description.architecture
    matrix_type = gguf.GGMLQuantizationType[kind.upper()]
    tensors = list(gguf_tensors(model, architecture, matrix_type, store))
    writer = gguf.GGUFWriter(path, architecture.name)
    writer.add_file_type(gguf.LlamaFileType[f"MOSTLY_{kind.upper()}"])
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    for key, value in description.metadata.items():
        is_count = type(value) is int
        value_type = gguf.GGUFValueType.UINT32 if is_count else gguf.GGUFValueType.get_type(value)
        writer.add_key_value(key, value, value_type)
    for name, values in architecture.tensors.items():
        writer.add_tensor_info(name, values.shape, values.dtype, values.nbytes)
    for each in tensors:
        writer.add_tensor_info(each.name, each.shape, np.dtype("f4"), each.nbytes, each.type)
    try:
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        for tensor in (*architecture.tensors.values(), *tensors):
            writer.write_tensor_data(tensor)  # type: ignore[arg-type]
    finally:
        writer.close()
