"""A checkpoint's weights, under the names of the network that is built from it."""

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

_EMBEDDINGS = "model.embed_tokens.weight"
_HEAD = "lm_head.weight"


class BaseWeights(Mapping[str, Tensor]):
    """Maps a network's weight names to the tensors of its checkpoint, read one at a time.

    A linear layer's weight is returned as ``[outputs, inputs]``, however the checkpoint stores it.

    Attributes:
        shapes: The shape of each weight as it is stored. Tied weights appear once.
        transposed: The weights that are stored as ``[inputs, outputs]``.
        buffers: The names that are buffers and not parameters.
        is_converted: Whether Transformers must convert the checkpoint while it loads it, as it does
            to stack the experts of a mixture. The whole model is then loaded at the first read.
    """

    def __init__(self, folder: Path, network: Network) -> None:
        """Check a checkpoint against its network, which must not have an adapter yet."""
        self.folder = folder
        self.transposed = {
            f"{network.hf_name(path)}.weight"
            for path, module in network.named_modules()
            if network.is_transposed(module)
        }
        self.buffers = {network.hf_name(path) for path, _ in network.named_buffers()}
        self._loader = network.transformers_loader
        self._whole_model: Any = None
        self._files = open_checkpoint(folder)
        self._tensors: Mapping[str, Tensor] = self._files

        # A tied weight has several names. It goes by the first, and may be stored under any.
        first_names: dict[Tensor, str] = {}
        self._aliases: dict[str, list[str]] = {}
        for path, tensor in network.state_dict(keep_vars=True).items():
            name = network.hf_name(path)
            self._aliases.setdefault(first_names.setdefault(tensor, name), []).append(name)
        self.shapes = {name: tensor.shape for tensor, name in first_names.items()}
        if not self._loader and _HEAD not in self.shapes:
            self._aliases[_EMBEDDINGS].append(_HEAD)

        self._keys = self._find_keys()
        missing = self.shapes.keys() - self._keys.keys()
        self.is_converted = bool(self._loader and missing)
        if not self.is_converted:
            self._require_match(missing, self._unused_keys())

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
        """Return the model as Transformers loads it, in main memory."""
        assert self._loader
        if self._whole_model is None:
            self._whole_model, report = self._loader.from_pretrained()
            self._tensors = self._whole_model.state_dict()
            self._keys = {name: name for name in self}
            self._require_match(set(report["missing_keys"]), set(report["unexpected_keys"]))
        return self._whole_model

    def release(self) -> None:
        """Free the memory of :meth:`whole_model`."""
        self._whole_model = None
        self._tensors = self._files

    def _find_keys(self) -> dict[str, str]:
        """Return the checkpoint's key for each weight that it has, and check the shapes."""
        # A checkpoint that was saved without its head, as GPT-2's was, lacks the prefix.
        prefix = f"{self._loader.base_model_prefix}." if self._loader else ""
        keys: dict[str, str] = {}
        for name, aliases in self._aliases.items():
            spellings = dict.fromkeys(n for a in aliases for n in (a, a.removeprefix(prefix)))
            stored = [key for key in spellings if key in self._files]
            if not stored:
                continue
            key, *duplicates = stored
            if not all(torch.equal(self._files[key], self._files[other]) for other in duplicates):
                raise ModelError(
                    f"{self.folder} has an output head that differs from its embeddings, but "
                    "config.json ties them. Set tie_word_embeddings to false there."
                )
            if self._files.shapes[key] != self.shapes[name]:
                raise ModelError(
                    f"{name} in {self.folder} has the shape {list(self._files.shapes[key])}, "
                    f"but config.json calls for {list(self.shapes[name])}. Save the model again "
                    "with save_pretrained."
                )
            keys[name] = key
        return keys

    def _unused_keys(self) -> set[str]:
        aliases = {alias for names in self._aliases.values() for alias in names}
        return self._files.keys() - aliases - set(self._keys.values())

    def _require_match(self, missing: set[str], unused: set[str]) -> None:
        """Refuse a checkpoint that lacks weights, or has some that the network should have."""
        if self._loader:
            for pattern in self._loader.ignored_keys:
                unused = {key for key in unused if not re.search(pattern, key)}
            # Old checkpoints store masks, and new ones extra heads, which are harmless. A key that
            # differs from a used one only in its numbers means that the config has too few layers.
            used = {re.sub(r"\d+", "0", key) for key in self._keys.values()}
            harmless = {key for key in unused if re.sub(r"\d+", "0", key) not in used}
            if harmless:
                log.info("The model does not use %s; the export will lack it.", min(harmless))
            unused -= harmless
        if missing or unused:
            what = (
                f"lacks the weight {min(missing)}" if missing else f"has the weight {min(unused)}"
            )
            raise ModelError(
                f"{self.folder} {what}, so it is not the causal language model that its "
                "config.json describes. Save it from AutoModelForCausalLM with save_pretrained."
            )
