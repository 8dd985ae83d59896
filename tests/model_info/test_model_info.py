"""Reading a model's and an adapter's files without loading them."""

import json

import pytest
import torch
from safetensors.torch import save_file
from transformers import AutoConfig

from kfp_finetune.errors import ModelError
from kfp_finetune.model_info.adapters import read_adapter
from kfp_finetune.model_info.architecture import read_architecture


@pytest.mark.parametrize("family", ["llama", "qwen2", "mistral", "gemma2", "phi3"])
def test_a_key_that_is_left_out_has_transformers_default(tmp_path, family):
    sizes = {"vocab_size": 8, "hidden_size": 64, "intermediate_size": 8, "num_hidden_layers": 30}
    sparse = sizes | {"model_type": family, "num_attention_heads": 32}
    (tmp_path / "config.json").write_text(json.dumps(sparse))

    found = read_architecture(tmp_path)

    AutoConfig.from_pretrained(tmp_path).save_pretrained(tmp_path)
    assert found == read_architecture(tmp_path)


@pytest.mark.parametrize("length", [0, 5, 40, -3], ids=["empty", "size", "header", "tensors"])
def test_an_adapter_that_is_cut_off_anywhere_is_refused(tmp_path, length):
    config = {"peft_type": "LORA", "r": 2, "lora_alpha": 4}
    (tmp_path / "adapter_config.json").write_text(json.dumps(config))
    path = tmp_path / "adapter_model.safetensors"
    save_file({"base_model.model.q.lora_A.weight": torch.ones(2, 8, dtype=torch.bfloat16)}, path)
    assert read_adapter(tmp_path).layers == ("q",)

    path.write_bytes(path.read_bytes()[:length])

    with pytest.raises(ModelError, match="damaged or cut off"):
        read_adapter(tmp_path)
