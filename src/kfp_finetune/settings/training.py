"""The settings of a training and of its evaluation."""

import shlex
from collections.abc import Mapping
from typing import Literal, Self

from pydantic import Field, field_validator, model_validator

from kfp_finetune.core.locations import OWN_VERSION, parse_model_location
from kfp_finetune.errors import SettingsError, suggestion
from kfp_finetune.settings.base import SettingsGroup
from kfp_finetune.settings.metrics import (
    PREFERENCE_ACCURACY,
    REWARD,
    TEACHER_KL,
    check_metric,
    metric_name,
)
from kfp_finetune.settings.objectives import (
    PREFERENCES,
    USED_BY,
    GraderSettings,
    LossSettings,
    ObjectiveSettings,
    TeacherSettings,
)

LINEAR_LAYERS = ("q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj")
_OTHER_LAYERS = (
    "c_attn", "c_fc", "dense", "fc1", "fc2", "key", "query", "query_key_value", "value",
)  # fmt: skip
_Backend = Literal["auto", "torchtune", "transformers", "nemo", "torchtune_recipe", "script"]
OUTSIDE_TRAINERS = ("nemo", "torchtune_recipe", "script")
"""The values of ``backend`` under which another program than our loop does the training."""
MIN_NEW_TOKENS, GRPO_NEW_TOKENS = 32, 256
"""The least that ``max_new_tokens=auto`` comes to, in general and under ``grpo``."""


class MethodSettings(SettingsGroup):
    """Method"""

    method: Literal["lora", "qlora", "dora", "qdora", "full"] = Field(
        default="lora",
        description="Train a small LoRA or DoRA adapter, the same over 4-bit weights (q), or "
        "every weight.",
    )
    init_adapter: str = Field(
        default="",
        description="A PEFT adapter to continue from, at any model location. It keeps its shape; "
        "under method=full it is merged in first. published: that of the name's current version, "
        "if there is one.",
    )
    lora_rank: int = Field(default=16, ge=1, le=4096, description="Rank of the adapter.")
    lora_alpha: float | None = Field(
        default=None,
        gt=0,
        description="The adapter is scaled by lora_alpha / lora_rank. auto: twice the rank.",
    )
    lora_dropout: float = Field(
        default=0.0, ge=0, lt=1, description="Dropout on the adapter's input."
    )
    lora_targets: str = Field(
        default="all",
        description="Linear layers to adapt: all, or names such as q_proj,v_proj. "
        "A mixture's experts are adapted only if named, as in all,experts.",
    )
    router_aux_loss_coef: float | None = Field(
        default=None,
        ge=0,
        description="Weight of a mixture's load-balancing loss. "
        "auto: that of the model's config if it sets output_router_logits, and otherwise 0.",
    )
    export: Literal["both", "merged", "adapter"] = Field(
        default="both", description="Write the merged model, the adapter, or all the method has."
    )

    @field_validator("lora_targets", mode="before")
    @classmethod
    def _read_targets(cls, value: object) -> object:
        if isinstance(value, list | tuple):
            value = ",".join(map(str, value))
        if not isinstance(value, str):
            return value
        names = set(value.replace(",", " ").split())
        if names in ({"all"}, {"all-linear"}):
            return "all"
        # Only the model knows its layers, but a near miss of a usual one can be told at once.
        others = sorted(names - set(LINEAR_LAYERS))
        unusual = (name for name in others if "_proj" not in name and name not in _OTHER_LAYERS)
        advice = next(filter(None, (suggestion(name, LINEAR_LAYERS) for name in unusual)), "")
        if advice or not names or ("all" in names and names != {"all", "experts"}):
            raise SettingsError(
                f"lora_targets is {value!r}, but it must be all, or names of linear layers such as "
                f"{', '.join(LINEAR_LAYERS)}.{advice}"
            )
        return ",".join([*(name for name in LINEAR_LAYERS if name in names), *others])

    @model_validator(mode="after")
    def _check_method(self) -> Self:
        if self.init_adapter:
            parse_model_location(self.init_adapter, "init_adapter")
        if self.init_adapter == OWN_VERSION and (self.method == "full" or self.export == "merged"):
            cause = "method=full trains" if self.method == "full" else "export=merged publishes"
            raise SettingsError(
                f"init_adapter is {OWN_VERSION}, but {cause} no adapter for the next run to "
                "continue. Remove one of the two."
            )
        if self.method == "full":
            for name in MethodSettings.model_fields:
                if name.startswith("lora_") and not self.is_default(name):
                    raise SettingsError(
                        f"{name} is set, but method=full trains no adapter. "
                        f"Remove {name}, or use method=lora."
                    )
            if self.export == "adapter":
                raise SettingsError(
                    "export is adapter, but method=full trains no adapter. "
                    "Use export=merged, or method=lora."
                )
        return self

    @property
    def chosen_layers(self) -> tuple[str, ...]:
        """The layer names in ``lora_targets``. It is empty for ``all``."""
        return () if self.lora_targets == "all" else tuple(self.lora_targets.split(","))


class ScheduleSettings(SettingsGroup):
    """Schedule"""

    learning_rate: float | None = Field(
        default=None,
        gt=0,
        description="Peak learning rate. auto: 2e-4 for an adapter and 2e-5 for full, "
        "or less where the objective needs that.",
    )
    epochs: int = Field(default=3, ge=1, description="Passes over the training rows.")
    max_steps: int | None = Field(
        default=None,
        ge=1,
        description="Optimiser steps, over as many epochs as they take. auto: epochs decides.",
    )
    max_steps_per_epoch: int | None = Field(
        default=None,
        ge=1,
        description="Where epochs decides, count an epoch as at most this many optimiser steps. "
        "auto: as many as its rows need.",
    )
    batch_size: int | None = Field(
        default=None,
        ge=1,
        description="Rows per optimiser step, over all processes. "
        "auto or -1: 8, or one for each GPU if there are more.",
    )
    seed: int = Field(
        default=0, ge=0, lt=2**32, description="Seed of the row order and the adapter's start."
    )

    @field_validator("batch_size", mode="before")
    @classmethod
    def _read_auto(cls, value: object) -> object:
        return None if value in (-1, "-1") else value

    def rows_per_step(self, gpus: int = 0) -> int:
        """Return ``batch_size``, with ``auto`` worked out for a job with that many GPUs."""
        return self.batch_size or max(8, gpus)


class OptimizerSettings(SettingsGroup):
    """Optimiser"""

    optimizer: Literal["adamw", "sgd"] = Field(default="adamw", description="The update rule.")
    lr_schedule: Literal["cosine", "linear", "constant"] = Field(
        default="cosine", description="How the learning rate falls after its warm-up."
    )
    warmup_steps: int | None = Field(
        default=None, ge=0, description="Steps in which the rate rises. auto: 5 percent of all."
    )
    max_grad_norm: float = Field(
        default=1.0, ge=0, description="Gradients are clipped to this norm. 0: never."
    )
    weight_decay: float = Field(
        default=0.0, ge=0, description="Decay of the trained matrices; not of norms and biases."
    )
    adam_beta1: float = Field(default=0.9, ge=0, lt=1, description="Memory of AdamW's mean.")
    adam_beta2: float = Field(default=0.999, ge=0, lt=1, description="Memory of its variance.")
    adam_epsilon: float = Field(default=1e-8, gt=0, description="Added to its denominator.")
    momentum: float = Field(default=0.0, ge=0, lt=1, description="Momentum of SGD.")

    @model_validator(mode="after")
    def _check_optimizer(self) -> Self:
        for name in ("adam_beta1", "adam_beta2", "adam_epsilon", "momentum"):
            if not self.is_default(name) and (name == "momentum") != (self.optimizer == "sgd"):
                raise SettingsError(f"{name} is set, but {self.optimizer} has none. Remove it.")
        return self

    @property
    def moments(self) -> int:
        """The number of state values that the optimiser keeps for each parameter."""
        return 2 if self.optimizer == "adamw" else int(self.momentum > 0)


class StoppingSettings(SettingsGroup):
    """Stopping"""

    eval_steps: int | None = Field(
        default=None,
        ge=1,
        description="Optimiser steps between evaluations. auto: 4 to 20 evaluations in the run.",
    )
    stop_metric: str = Field(
        default="loss",
        description="What chooses the best checkpoint and counts as progress: loss, a metric as "
        "in extra_metrics, or reward. Most metrics generate answers at every evaluation.",
    )
    patience: int = Field(
        default=3,
        ge=0,
        description="Stop after this many evaluations without progress. 0: never stop early.",
    )
    min_delta: float = Field(
        default=0.0, ge=0, description="The gain in stop_metric that counts as progress."
    )
    checkpoint_steps: int | None = Field(
        default=None,
        ge=1,
        description="Optimiser steps between checkpoints; one also follows every evaluation. "
        "auto: every 10 minutes.",
    )

    @field_validator("stop_metric")
    @classmethod
    def _check_stop_metric(cls, value: str) -> str:
        if value == REWARD:  # A run's settings have put its grader in this place.
            raise ValueError("that is the score of a run's grader. Set grader, or name the metric")
        if value != "loss" and metric_name(value) == "loss":
            raise ValueError("a function cannot be called loss. Rename it")
        return check_metric(value)


class ComputeSettings(SettingsGroup):
    """Compute"""

    backend: _Backend = Field(
        default="auto",
        description="What builds the network. auto: torchtune if it can do so exactly. nemo, "
        "torchtune_recipe and script train in place of our loop; all else then runs as under auto.",
    )
    trust_remote_code: bool = Field(
        default=False, description="Run the Python code that comes with the model: true or false."
    )
    dtype: Literal["auto", "bf16", "fp16", "fp32"] = Field(
        default="auto",
        description="Precision of the computation and the export. "
        "auto: bf16 on a GPU that has it, fp16 on an older GPU, and fp32 on a CPU.",
    )
    micro_batch_tokens: int | None = Field(
        default=None,
        ge=1,
        description="Most tokens computed at once. Lower it to save memory; results stay the same. "
        "auto: as many as fit.",
    )
    device_memory: float | None = Field(
        default=None,
        gt=0,
        description="GB of memory for each process: its GPU's, or its share of the machine's. "
        "auto: as found, which on a cluster is only once the job has its GPUs.",
    )
    compile: bool = Field(
        default=True,
        description="On a GPU, use FlexAttention and torch.compile if they pass a check at the "
        "start: true or false.",
    )
    parallelism: Literal["auto", "ddp", "hsdp", "fsdp"] = Field(
        default="auto",
        description="ddp gives every process the whole model, hsdp every node, and fsdp shards it "
        "over all processes. auto: the first of these that fits.",
    )
    activation_checkpointing: bool | None = Field(
        default=None,
        description="Run each layer twice in place of keeping its activations: true or false. "
        "auto: if they would not fit.",
    )
    cpu_offload: bool | None = Field(
        default=None,
        description="Keep the weights and the optimiser in main memory, under fsdp: true or false. "
        "auto: if their shards would not fit the GPUs.",
    )

    @model_validator(mode="after")
    def _check_compute(self) -> Self:
        if self.cpu_offload and self.parallelism == "ddp":
            raise SettingsError("cpu_offload works only on shards. Remove parallelism=ddp.")
        return self


class TrainerSettings(SettingsGroup):
    """Outside trainers"""

    trainer_script: str = Field(
        default="",
        description="The Python file that trains under backend=script: a path, or "
        "pvc://claim/train.py.",
    )
    trainer_args: str = Field(
        default="",
        description="The script's arguments, or key=value overrides of NeMo's or torchtune's "
        "config, with spaces between.",
    )
    trainer_image: str = Field(
        default="",
        description="The image of the trainer's job. All other jobs keep image. Empty: image.",
    )
    trainer_python: str = Field(
        default="",
        description="The trainer's Python, such as that of another virtual environment. "
        "Empty: ours, or on a cluster the image's python3.",
    )

    @field_validator("trainer_args")
    @classmethod
    def _check_arguments(cls, value: str) -> str:
        try:
            return shlex.join(shlex.split(value))
        except ValueError:
            raise SettingsError("trainer_args has a quote that is never closed.") from None


class GenerationSettings(SettingsGroup):
    """Answers"""

    generate_samples: int | None = Field(
        default=None,
        ge=0,
        description="Held-out rows of which both models answer every assistant turn. 0: none. "
        "auto or -1: all, as far as generate_tokens allows.",
    )
    generate_tokens: int = Field(
        default=100_000,
        ge=1,
        description="The budget of generate_samples=auto, in tokens of the references. "
        "A turn counts as at least 32.",
    )
    max_new_tokens: int | None = Field(
        default=None,
        ge=1,
        description="Most tokens in a generated answer. "
        "auto: a quarter more than the longest reference, and at least 32, or 256 for grpo.",
    )

    @field_validator("generate_samples", mode="before")
    @classmethod
    def _read_all(cls, value: object) -> object:
        return None if value in (-1, "-1") else value


class TrainingSettings(
    GraderSettings,
    TeacherSettings,
    LossSettings,
    TrainerSettings,
    ComputeSettings,
    StoppingSettings,
    OptimizerSettings,
    ScheduleSettings,
    MethodSettings,
    ObjectiveSettings,
):
    """The settings that ``train`` takes."""

    @property
    def metrics(self) -> list[str]:
        """Every metric that the settings name."""
        return [self.stop_metric]

    def require_fit(self, *objectives: str) -> None:
        """Refuse settings that fit none of some objectives. Data decides what ``auto`` is."""
        objective = f"training_objective={objectives[0]}"
        users = USED_BY | {PREFERENCE_ACCURACY: PREFERENCES, TEACHER_KL: ("distill",)}
        for name in [*(each for each in USED_BY if not self.is_default(each)), *self.metrics]:
            if name in users and not set(objectives).intersection(users[name]):
                raise SettingsError(
                    f"{name} is given, but {objective} does not use it. "
                    f"Remove it, or set training_objective to {' or '.join(users[name])}."
                )
        if "sft" in objectives:
            return
        for name in (
            n for n, user in (("teacher", "distill"), ("grader", "grpo")) if user in objectives
        ):
            if not getattr(self, name):
                raise SettingsError(f"{objective} learns from a {name}. Set {name}.")
        if self.backend in OUTSIDE_TRAINERS:
            raise SettingsError(
                f"backend={self.backend} only imitates answers. {objective} needs backend=auto."
            )
        if self.lora_dropout and objectives[0] in PREFERENCES:
            raise SettingsError(
                f"{objective} compares the probabilities of answers, which dropout would disturb. "
                "Remove lora_dropout."
            )

    @model_validator(mode="after")
    def _check_trainer(self) -> Self:
        if self.backend == "script" and not self.trainer_script:
            raise SettingsError("backend is script, but trainer_script is empty. Name the file.")
        for name in TrainerSettings.model_fields:
            users = ("script",) if name == "trainer_script" else OUTSIDE_TRAINERS
            if self.backend not in users and not self.is_default(name):
                raise SettingsError(
                    f"{name} is set, but backend={self.backend} does not use it. "
                    f"Remove {name}, or set backend to {' or '.join(users)}."
                )
        return self


class EvaluationSettings(TeacherSettings, ComputeSettings, GenerationSettings):
    """The settings that ``evaluate`` takes."""


def with_values(fixed: Mapping[str, object], values: Mapping[str, object]) -> TrainingSettings:
    """Put a trial's values into the fixed settings, and drop those that then have no effect."""
    merged = {**fixed, **values}
    unused = unused_prefixes(merged)
    return TrainingSettings.from_values(
        {name: value for name, value in merged.items() if not name.startswith(unused)}
    )


def unused_prefixes(values: Mapping[str, object]) -> tuple[str, ...]:
    """Give the prefixes of the settings that the chosen method and optimiser do not use."""
    of_optimizer = "adam_" if values.get("optimizer") == "sgd" else "momentum"
    return (of_optimizer, "lora_") if values.get("method") == "full" else (of_optimizer,)
