"""Translating a torchtune 0.6 config into our settings. Every key is used, logged or refused.

``_component_`` values are looked up in the tables here, and are never imported.
"""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from kfp_finetune.errors import SettingsError, suggestion
from kfp_finetune.settings.overrides import COMPONENT

_SAME_MEANING = {
    "output_dir": "output",
    "epochs": "epochs",
    "seed": "seed",
    "dtype": "dtype",
    "enable_activation_checkpointing": "activation_checkpointing",
    "fsdp_cpu_offload": "cpu_offload",
    "fsdp.cpu_offload": "cpu_offload",
    "tokenizer.max_seq_len": "max_length",
    "model.lora_rank": "lora_rank",
    "model.lora_alpha": "lora_alpha",
    "model.lora_dropout": "lora_dropout",
    "optimizer.lr": "learning_rate",
    "optimizer.weight_decay": "weight_decay",
    "optimizer.eps": "adam_epsilon",
    "optimizer.momentum": "momentum",
    "lr_scheduler.num_warmup_steps": "warmup_steps",
    "dataset.new_system_prompt": "system_prompt",
    "dataset.name": "dataset_subset",
}
_NOT_NEEDED = re.compile(
    r"(profiler|metric_logger|dataloader|tensor_parallel_plan)\..*|log_\w+|ac_(mode|option)"
    r"|tokenizer\.(_component_|path|merges_file|merges_path|vocab_path|special_tokens_path)"
    r"|checkpointer\.(checkpoint_files.*|output_dir|model_type|recipe_checkpoint)"
    r"|optimizer\.(fused|foreach|offload_gradients)|loss\.num_output_chunks|dataset\.conversation_style"
    r"|resume_from_checkpoint|enable_activation_offloading|optimizer_in_bwd|low_cpu_ram"
    r"|custom_sharded_layers|memory_efficient_fsdp_wrap|tensor_parallel_dim|compile"
)
"""These keys do not change the trained model, and we choose their values automatically."""
_HONOURED_ONLY_AS = {
    "shuffle": (True, "rows are always shuffled"),
    "dataset.packed": (False, "rows are never padded, but batch_size counts rows and not packs"),
    "dataset.train_on_input": (False, "only the answers are learned"),
    "dataset.add_eos": (True, "plain text always ends in the end-of-sequence token"),
    "model.apply_lora_to_output": (False, "the output head gets no adapter"),
    "tokenizer.prompt_template": (None, "the model's own chat template is used"),
    "checkpointer.adapter_checkpoint": (None, "give a PEFT adapter as init_adapter"),
}
_MODELS = re.compile(
    r"torchtune\.models\.(code_llama2|gemma2?|llama(2|3|3_[123])|mistral|phi[34]|qwen2(_5)?)"
    r"\.(_\w+\.)?(?P<method>q?lora_)?(?!\w*(classifier|reward))\w+"
)
_CHECKPOINTERS = {f"torchtune.training.FullModel{kind}Checkpointer" for kind in ("HF", "Meta")}
_LOSSES = {"torchtune.modules.loss.CEWithChunkedOutputLoss", "torch.nn.CrossEntropyLoss"}
_COSINE = re.compile(
    r"torchtune\.(training\.lr_schedulers|modules)\.get_cosine_schedule_with_warmup"
)
_OPTIMIZERS = {"torch.optim.AdamW": "adamw", "torch.optim.SGD": "sgd"}
_LIKE_ADAMW = re.compile(
    r"bitsandbytes\.optim\.(Paged)?AdamW(8bit|32bit)?|torchao\.[\w.]+\.(AdamW\w+|CPUOffloadOptimizer)"
)
_DATASETS: dict[str, dict[str, Any]] = {
    "alpaca_dataset": {"source": "tatsu-lab/alpaca", "train_on_input": True},
    "alpaca_cleaned_dataset": {"source": "yahma/alpaca-cleaned", "train_on_input": True},
    "slimorca_dataset": {"source": "Open-Orca/SlimOrca-Dedup"},
    "grammar_dataset": {"source": "liweili/c4_200m"},
    "samsum_dataset": {
        "source": "Samsung/samsum",
        "column_map.input": "dialogue",
        "column_map.output": "summary",
    },
    "instruct_dataset": {},
    "chat_dataset": {},
    "text_completion_dataset": {"column": "text"},
}
"""The defaults of each builder."""
_FILE_SOURCES = ("json", "csv", "parquet", "arrow", "text")
_ATTENTION = ["q_proj", "k_proj", "v_proj", "output_proj"]


@dataclass
class Translation:
    """The settings that a config translates into, and the keys that were not followed."""

    settings: dict[str, Any] = field(default_factory=dict)
    not_needed: list[str] = field(default_factory=list)
    differences: dict[str, str] = field(default_factory=dict)
    """For each key that is not honoured, how our training will differ from torchtune's."""


def translate(
    config: Mapping[str, Any], *, ranks: int = 1, rows: int = 8, method: str = "lora"
) -> Translation:
    """Translate a flat config, or some of its keys.

    Args:
        config: Values by dotted keys.
        ranks: The number of processes, since torchtune's ``batch_size`` is per process.
        rows: The rows of a step, if the config gives none.
        method: The method, if the config names no model builder.
    """
    return _Translator(dict(config)).run(ranks, rows, method)


class _Translator:
    def __init__(self, config: dict[str, Any]) -> None:
        self._left = config  # Each key is popped as it is translated, so the rest are unknown.
        self._result = Translation()
        self._is_complete_config = (
            f"model.{COMPONENT}" in config and "checkpointer.checkpoint_dir" in config
        )

    def run(self, ranks: int, rows: int, method: str) -> Translation:
        left, result = self._left, self._result
        self._component("loss", _LOSSES, "only supervised fine-tuning is done")
        self._model(method)
        self._dataset()
        self._optimizer()
        self._steps(ranks, rows)
        if (device := left.pop("device", None)) == "cpu":
            result.settings["gpus_per_node"] = 0
        elif device:
            result.differences["device"] = "a GPU is used where one is found; see gpus_per_node"
        if left.pop("save_adapter_weights_only", False):
            result.settings["export"] = "adapter"
        for key, name in _SAME_MEANING.items():
            if (value := left.pop(key, None)) is not None:
                result.settings[name] = value
        for key, (honoured, instead) in _HONOURED_ONLY_AS.items():
            if left.pop(key, honoured) not in (honoured, None):
                result.differences[key] = instead
        result.not_needed = [key for key in left if _NOT_NEEDED.fullmatch(key)]
        if unknown := [key for key in left if key not in result.not_needed]:
            raise SettingsError(
                f"The torchtune keys {', '.join(unknown)} cannot be honoured."
                f"{suggestion(unknown[0], [*_SAME_MEANING, *_HONOURED_ONLY_AS])} Remove them, as "
                f"with ~{unknown[0]}, or use the component run_torchtune_recipe."
            )
        return result

    def _component(self, part: str, known: Any, limit: str) -> Any:
        name = self._left.pop(f"{part}.{COMPONENT}", None)
        is_known = known.fullmatch(str(name)) if isinstance(known, re.Pattern) else name in known
        if name is not None and not is_known:
            raise SettingsError(f"{part}.{COMPONENT} is {name}, which cannot be honoured: {limit}.")
        return name

    def _model(self, method: str) -> None:
        left, settings = self._left, self._result.settings
        builder = self._component("model", _MODELS, "it must build one of torchtune's text models")
        found = _MODELS.fullmatch(builder or "")
        method = (found["method"] or "full_")[:-1] if found else method
        quantized, dora = (left.pop(f"model.{key}", None) for key in ("quantize_base", "use_dora"))
        is_changed = quantized is not None or dora is not None
        if method == "full" and (quantized or dora):
            raise SettingsError("model.quantize_base and model.use_dora need an adapter method.")
        if method != "full":
            quantized = method.startswith("q") if quantized is None else quantized
            dora = method.endswith("dora") if dora is None else dora
            method = ("q" if quantized else "") + ("dora" if dora else "lora")
        if found or is_changed:
            settings["method"] = method
        attention, mlp = (
            left.pop(f"model.{k}", None) for k in ("lora_attn_modules", "apply_lora_to_mlp")
        )
        if attention is not None or mlp is not None:
            names = _ATTENTION if attention is None else attention
            names = [names] if isinstance(names, str) else names
            settings["lora_targets"] = [
                *(str(name).replace("output_proj", "o_proj") for name in names),
                *(["gate_proj", "up_proj", "down_proj"] if mlp else []),
            ]
        kind = self._component(
            "checkpointer", _CHECKPOINTERS, "models are read as Transformers saves them"
        )
        if folder := left.pop("checkpointer.checkpoint_dir", None):
            settings["model"] = str(folder)
            if "Meta" in (kind or ""):
                settings["model"] = str(folder).rstrip("/").removesuffix("/original")
                self._result.differences[f"checkpointer.{COMPONENT}"] = (
                    f"Meta's format is not read, so the model is taken from {settings['model']}"
                )

    def _dataset(self) -> None:
        left, settings = self._left, self._result.settings
        builders = {f"torchtune.datasets.{name}": own for name, own in _DATASETS.items()}
        builder = self._component(
            "dataset", builders, "remove dataset with ~dataset, and give --dataset"
        )
        for key, value in builders.get(builder, {}).items():
            left.setdefault(f"dataset.{key}", value)
        if "alpaca" in (builder or ""):
            self._result.differences[f"dataset.{COMPONENT}"] = (
                "rows get the model's chat template, without Alpaca's preamble"
            )
        source, files = (left.pop(f"dataset.{key}", None) for key in ("source", "data_files"))
        files = files[0] if isinstance(files, list) and len(files) == 1 else files
        if isinstance(files, list):
            raise SettingsError("dataset.data_files lists several files. Give a folder or a glob.")
        if source is None or source in _FILE_SOURCES:
            location = files
        else:
            is_repository = re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", source) and not os.path.exists(
                source
            )
            location = f"hf://{source}" if is_repository else source
            location = f"{location}/{files}" if files else location
        if location:
            settings["dataset"] = location
        if (split := left.pop("dataset.split", "train")) != "train":
            if not re.fullmatch(r"[\w.-]+", str(split)):
                raise SettingsError(
                    f"dataset.split is {split}, which cannot be honoured: name a whole split. "
                    "eval_fraction holds rows out."
                )
            settings["dataset_split"] = split
        if (turns := left.pop("dataset.conversation_column", None)) not in (
            None,
            "messages",
            "conversations",
        ):
            raise SettingsError(
                f"dataset.conversation_column is {turns}, which cannot be honoured: turns are read "
                "from messages or conversations. Rename the column."
            )
        if column := left.pop("dataset.column", None):
            settings["text_column"] = column
        if "alpaca" not in (builder or ""):
            sides = {
                side: left.pop(f"dataset.column_map.{side}", side) for side in ("input", "output")
            }
            if any(side != column for side, column in sides.items()):
                settings |= {"prompt_column": sides["input"], "response_column": sides["output"]}

    def _optimizer(self) -> None:
        left, settings, key = self._left, self._result.settings, f"optimizer.{COMPONENT}"
        if _LIKE_ADAMW.fullmatch(str(left.get(key))):
            self._result.differences[key] = "torch's AdamW is used, with its state in fp32"
            left[key] = "torch.optim.AdamW"
        if name := self._component("optimizer", _OPTIMIZERS, "use torch.optim.AdamW or SGD"):
            settings["optimizer"] = _OPTIMIZERS[name]
            settings["weight_decay"] = 0.01 if settings["optimizer"] == "adamw" else 0.0
        if betas := left.pop("optimizer.betas", None):
            if not isinstance(betas, list) or len(betas) != 2:
                raise SettingsError("optimizer.betas must be two numbers, as [0.9,0.95].")
            settings["adam_beta1"], settings["adam_beta2"] = betas
        switched_off = left.pop("lr_scheduler", True) is None
        if self._component("lr_scheduler", _COSINE, "set lr_schedule in its place"):
            settings["lr_schedule"] = "cosine"
        elif self._is_complete_config or switched_off:
            settings |= {"lr_schedule": "constant", "warmup_steps": 0}
        if "clip_grad_norm" in left or self._is_complete_config:
            limit = left.pop("clip_grad_norm", None)
            settings["max_grad_norm"] = 0 if limit in (None, "inf", float("inf")) else limit

    def _steps(self, ranks: int, rows: int) -> None:
        settings = self._result.settings
        epochs = self._left.get("epochs")
        batch, accumulated, steps = map(
            self._count, ("batch_size", "gradient_accumulation_steps", "max_steps_per_epoch")
        )
        if batch or accumulated:
            settings["batch_size"] = (batch * ranks if batch else rows) * (accumulated or 1)
        if steps:
            settings["max_steps"] = steps * (epochs if isinstance(epochs, int) else 1)
            self._result.differences["max_steps_per_epoch"] = (
                f"{settings['max_steps']} steps are taken, however many epochs they need"
            )

    def _count(self, key: str) -> int | None:
        value = self._left.pop(key, None)
        if value is not None and (type(value) is not int or value < 1):
            raise SettingsError(f"{key} is {value!r}, but it must be a whole number above 0.")
        return value
