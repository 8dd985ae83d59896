"""The settings of the training objectives, and which objective uses which."""

from typing import Literal, Self

from pydantic import Field, field_validator, model_validator

from kfp_finetune.core.locations import parse_model_location
from kfp_finetune.errors import SettingsError
from kfp_finetune.settings.base import SettingsGroup
from kfp_finetune.settings.metrics import REWARD, check_grader

PAIRED = ("dpo", "ipo", "orpo", "simpo")
"""These objectives learn from a chosen and a rejected answer to one prompt."""
PREFERENCES = (*PAIRED, "kto")
WITH_REFERENCE = ("dpo", "ipo", "kto")
"""These measure an answer's log-probability from that under the model which they start from."""

USED_BY = {
    "beta": PREFERENCES,
    "sft_weight": (*PREFERENCES, "distill"),
    "teacher": ("distill",),
    "teacher_top_k": ("distill",),
    "group_size": ("grpo",),
    "temperature": ("grpo",),
}
"""The objectives under which each setting has an effect."""
WRITE_ANSWERS = (
    "If there are only prompts, have the teacher answer them first, with kfp-finetune predict "
    "--model TEACHER --dataset PROMPTS --output answers.jsonl"
)
SHAPE_THE_LOSS = ("beta", "sft_weight", "temperature")
"""Held-out losses under different values of these settings do not compare."""


class ObjectiveSettings(SettingsGroup):
    """Objective"""

    training_objective: Literal[
        "auto", "sft", "dpo", "ipo", "orpo", "simpo", "kto", "distill", "grpo"
    ] = Field(
        default="auto",
        description="What to learn from: answers (sft), pairs of a chosen and a rejected answer "
        "(dpo, ipo, orpo, simpo), thumbs up and down (kto), a teacher (distill) or a grader "
        "(grpo). auto: dpo for rows that have only a pair, and otherwise sft.",
    )


class LossSettings(SettingsGroup):
    """Preferences and rewards"""

    beta: float | None = Field(
        default=None,
        gt=0,
        description="A higher value keeps the model closer to where it started; under orpo, it is "
        "the weight of the preference. auto: 2 for simpo, and otherwise 0.1.",
    )
    sft_weight: float = Field(
        default=0.0,
        ge=0,
        description="Weight of the supervised loss on the chosen answers, which is added to that "
        "of a preference objective or of distill.",
    )
    group_size: int = Field(
        default=8, ge=2, le=1024, description="Answers that grpo samples for each prompt."
    )
    temperature: float = Field(
        default=1.0, ge=0.05, le=5, description="Temperature at which grpo samples them."
    )


class TeacherSettings(SettingsGroup):
    """Distillation"""

    teacher: str = Field(
        default="",
        description="The model that distill learns from, at any model location. It needs the "
        "same tokenizer as model.",
    )
    teacher_top_k: int = Field(
        default=64,
        ge=1,
        description="How many of the teacher's likeliest tokens are stored for each learned "
        "token. All others count as one.",
    )

    @model_validator(mode="after")
    def _check_teacher(self) -> Self:
        if self.teacher:
            parse_model_location(self.teacher, "teacher")
        return self


class GraderSettings(SettingsGroup):
    """Grader"""

    grader: str = Field(
        default="",
        description="Scores each answer, and is reported as reward, which grpo maximises: a "
        "built-in metric of one answer, or module:function, called with prompt, answer, reference "
        "and row.",
    )
    grader_seconds: float = Field(
        default=60.0,
        gt=0,
        description="Under grpo, the time after which a call of the grader counts as failed.",
    )

    _check_grader = field_validator("grader")(check_grader)

    def function_of(self, metric: str) -> str:
        """Return what computes a metric: for ``reward`` the grader, and otherwise the metric."""
        if metric == REWARD and not self.grader:
            raise SettingsError(f"{REWARD} is the score that grader gives. Set grader.")
        return self.grader if metric == REWARD else metric
