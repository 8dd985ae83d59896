"""A checkpoint's weights under the names of the network that is built from it."""

import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from kfp_finetune.core.logs import log
from kfp_finetune.errors import ModelError
from kfp_finetune.models.network import Network
from kfp_finetune.models.weights import open_checkpoint

_EMBEDDINGS, _HEAD = "model.embed_tokens.weight", "lm_head.weight"


class BaseWeights(Mapping[str, Tensor]):
    """Read one at a time, unless Transformers must convert them, as it does a mixture's experts.

    Linear layers' weights are given as ``[outputs, inputs]``, however the checkpoint has them.
    """

    def __init__(self, folder: Path, network: Network) -> None:
        """``network`` has no adapter yet."""
        self.folder, self._files = folder, open_checkpoint(folder)
        self.transposed = {
            f"{network.public_name(path)}.weight"
            for path, module in network.named_modules()
            if type(module).__name__ == "Conv1D"
        }
        self.buffers = {network.public_name(path) for path, _ in network.named_buffers()}
        self._model: Any = getattr(network, "model", None)
        self._trust = getattr(network, "trust_remote_code", False)
        self._loaded: Any = None
        self._tensors: Mapping[str, Tensor] = self._files
        first: dict[Tensor, str] = {}
        self._aliases: dict[str, list[str]] = {}
        for path, tensor in network.state_dict(keep_vars=True).items():
            name = network.public_name(path)
            self._aliases.setdefault(first.setdefault(tensor, name), []).append(name)
        self.shapes = {name: tensor.shape for tensor, name in first.items()}
        if self._model is None and _HEAD not in self.shapes:
            self._aliases[_EMBEDDINGS].append(_HEAD)
        self._keys = self._find_keys()
        self.is_converted = self._model is not None and self._keys.keys() != self.shapes.keys()
        if not self.is_converted:
            self._check(self.shapes.keys() - self._keys.keys(), self._unused())

    def __getitem__(self, name: str) -> Tensor:
        if self.is_converted:
            self.whole_model()
        tensor = self._tensors[self._keys[name]]
        return tensor.T if name in self.transposed else tensor

    def __contains__(self, name: object) -> bool:
        return name in self.shapes

    def __iter__(self) -> Iterator[str]:
        return iter(self.shapes)

    def __len__(self) -> int:
        return len(self.shapes)

    def whole_model(self) -> Any:
        """The model as Transformers loads it, in main memory."""
        from transformers import AutoModelForCausalLM

        from kfp_finetune.models.transformers_backend import explaining

        if self._loaded is None:
            with explaining(self.folder):
                loaded: Any = AutoModelForCausalLM.from_pretrained(
                    self.folder, trust_remote_code=self._trust, output_loading_info=True
                )
            self._loaded, found = loaded
            self._tensors, self._keys = loaded[0].state_dict(), {name: name for name in self}
            self._check(set(found["missing_keys"]), set(found["unexpected_keys"]))
        return self._loaded

    def release(self) -> None:
        """Give back the memory of :meth:`whole_model`."""
        self._loaded, self._tensors = None, self._files

    def _find_keys(self) -> dict[str, str]:
        # A checkpoint that was saved without its head, as GPT-2's was, lacks the prefix.
        prefix = f"{self._model.base_model_prefix}." if self._model else ""
        keys: dict[str, str] = {}
        for name, aliases in self._aliases.items():
            spellings = dict.fromkeys(n for a in aliases for n in (a, a.removeprefix(prefix)))
            stored = [key for key in spellings if key in self._files]
            for other in stored[1:]:
                if not torch.equal(self._files[stored[0]], self._files[other]):
                    raise ModelError(
                        f"{self.folder} has an output head that differs from its embeddings, but "
                        "config.json ties them. Set tie_word_embeddings to false there."
                    )
            if stored and self._files.shapes[stored[0]] != self.shapes[name]:
                raise ModelError(
                    f"{name} in {self.folder} has the shape {list(self._files.shapes[stored[0]])}, "
                    f"but config.json calls for {list(self.shapes[name])}. Save the model again "
                    "with save_pretrained."
                )
            keys |= {name: stored[0]} if stored else {}
        return keys

    def _unused(self) -> set[str]:
        aliases = {alias for names in self._aliases.values() for alias in names}
        return self._files.keys() - aliases - set(self._keys.values())

    def _check(self, missing: set[str], unused: set[str]) -> None:
        if self._model is not None:
            # Old checkpoints carry masks, and new ones extra heads; a further layer is a fault.
            ours = {re.sub(r"\d+", "0", key) for key in self._keys.values()}
            spare = {key for key in unused if re.sub(r"\d+", "0", key) not in ours}
            for pattern in self._model._keys_to_ignore_on_load_unexpected or ():
                unused = {key for key in unused if not re.search(pattern, key)}
            if unused & spare:
                log.info("The model does not use %s; the export will lack it.", min(unused & spare))
            unused -= spare
        if missing or unused:
            what = (
                f"lacks the weight {min(missing)}" if missing else f"has the weight {min(unused)}"
            )
            raise ModelError(
                f"{self.folder} {what}, so it is not the causal language model that its "
                "config.json describes. Save it from AutoModelForCausalLM with save_pretrained."
            )
