"""The settings of the data: where it is, how its files are read, and what its columns mean."""

import codecs
import json
import re
from typing import Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from kfp_finetune.core.locations import HubLocation, parse_location
from kfp_finetune.errors import SettingsError
from kfp_finetune.settings.base import SettingsGroup

PLACEHOLDER = re.compile(r"""({{|}}|{[^{}"':\n]+})""")
"""Matches a doubled brace or a ``{column}`` in a template. It does not match JSON objects."""
ALPACA_TEMPLATE = "alpaca"
"""As ``prompt_template``, this word stands for Alpaca's prompt, which has two forms."""
_EXTRA_ROLES = {
    "system",
    "context",
    "history",
    "tools",
    "reasoning",
    "feedback",
    "media",
    "rejected",
}
# A step gets all its parameters in one command-line argument, which Linux caps at 128 KiB.
_MAX_SYSTEM_PROMPT_BYTES = 60_000


class DatasetSettings(SettingsGroup):
    """Dataset"""

    dataset: str = Field(
        description="The rows to learn from, as CSV, JSON, Parquet, xlsx or text: s3://bucket/key, "
        "hf://org/name[@revision], pvc://claim/path, a file, a folder or a glob."
    )
    eval_dataset: str = Field(
        default="",
        description="Separate rows to evaluate on. Empty: hold out part of the dataset.",
    )
    dataset_subset: str = Field(
        default="", description="The subset (configuration) of an hf:// dataset that has several."
    )
    dataset_split: str = Field(
        default="train", description="The split of an hf:// dataset to learn from."
    )
    eval_subset: str = Field(
        default="", description="The subset to evaluate on, where it is not dataset_subset."
    )
    eval_split: str = Field(
        default="",
        description="The split to evaluate on, of an hf:// eval_dataset or else of the dataset.",
    )

    @model_validator(mode="after")
    def _check_dataset(self) -> Self:
        learned = evaluated = parse_location(self.dataset, "dataset")
        if self.eval_dataset:
            evaluated = parse_location(self.eval_dataset, "eval_dataset")
        for name, location in (
            ("dataset_subset", learned),
            ("eval_subset", evaluated),
            ("dataset_split", learned),
            ("eval_split", evaluated),
        ):
            is_repository = isinstance(location, HubLocation) and not location.path
            if not self.is_default(name) and not is_repository:
                raise SettingsError(
                    f"{name} applies only to a whole hf:// dataset. Remove it, and point "
                    "dataset and eval_dataset at the files that you want."
                )
        if not self.dataset_split:
            raise SettingsError("dataset_split is empty; name a split, such as train.")
        return self

    @property
    def has_eval_set(self) -> bool:
        """Whether a separate evaluation set is given, so that no rows need to be held out."""
        return bool(self.eval_dataset or self.eval_subset or self.eval_split)


class FileSettings(SettingsGroup):
    """Files, where the content leaves doubt"""

    encoding: str = Field(
        default="", description="The encoding of text files, such as cp1250. Empty: detect it."
    )
    header: bool | None = Field(
        default=None,
        description="Whether a table has a header: true or false. Without one, its columns are "
        "1, 2 and so on.",
    )
    sheet: str = Field(default="", description="The sheet of an xlsx file that has several.")
    text_unit: Literal["auto", "paragraph", "line", "file"] = Field(
        default="auto",
        description="What makes a row of a plain text file. auto: paragraphs if it has any, and "
        "they are not very long.",
    )

    @field_validator("encoding")
    @classmethod
    def _check_encoding(cls, value: str) -> str:
        try:
            "a".encode(value or "utf-8")
        except LookupError:
            raise ValueError("it must be a Python codec's name, such as cp1250") from None
        return value and codecs.lookup(value).name


class RowSettings(SettingsGroup):
    """Rows and tokens"""

    prompt_column: str = Field(
        default="",
        description="The column with the user's message. Empty: recognise the usual names.",
    )
    response_column: str = Field(
        default="",
        description="The column with the answer to learn, or the chosen one. Goes with "
        "prompt_column.",
    )
    prompt_template: str = Field(
        default="",
        description="In place of prompt_column, text with columns in braces: {title}: {body}. "
        "alpaca: the instruction and the input under Alpaca's preamble.",
    )
    response_template: str = Field(
        default="", description="In place of response_column, text with columns in braces."
    )
    text_column: str = Field(
        default="", description="A column to learn whole as plain text, where there are others."
    )
    extra_columns: dict[str, str] = Field(
        default={},
        description="Columns in other roles, as system=persona,reasoning=notes. The roles are "
        "system, context, history, tools, reasoning, feedback, rejected and media. "
        "feedback= means none.",
    )
    good_label: str = Field(
        default="",
        description="The value of the feedback column that marks a good answer. Any other marks "
        "a bad one. Empty: recognise the usual words, such as true and false.",
    )
    system_prompt: str = Field(
        default="",
        description="A system message for every conversation, put before a row's own.",
    )
    row_system_prompt: Literal["keep", "drop"] = Field(
        default="keep",
        description="Keep a row's own system messages, or drop them, so that system_prompt "
        "replaces them.",
    )
    train_on_input: bool = Field(
        default=False, description="Learn every token of a conversation, and not only its answers."
    )
    chat_template: Literal["model", "default"] = Field(
        default="model",
        description="The model's own template, or ours, which can write tools and system messages.",
    )
    template_args: dict[str, Any] = Field(
        default={},
        description="Variables for the chat template, as JSON, YAML or enable_thinking=false. "
        "A server must pass the same ones.",
    )
    special_tokens: Literal["text", "control"] = Field(
        default="text",
        description="Whether a special token that a row spells out, such as <|im_end|>, stays "
        "text or becomes that token.",
    )
    on_bad_row: Literal["fail", "skip"] = Field(
        default="fail", description="Stop at an unusable row, or drop and count it."
    )
    max_length: int | None = Field(
        default=None,
        ge=2,
        description="Most tokens in a row. auto: the longest row, up to the model's context.",
    )
    eval_fraction: float = Field(
        default=0.05,
        ge=0,
        lt=1,
        description="Share of the rows held out when there is no separate evaluation set.",
    )

    @field_validator("extra_columns")
    @classmethod
    def _check_roles(cls, value: dict[str, str]) -> dict[str, str]:
        if unknown := sorted(value.keys() - _EXTRA_ROLES):
            raise ValueError(f"{unknown[0]} is not a role")
        return dict(sorted(value.items()))

    @field_validator("template_args")
    @classmethod
    def _keep_dates_as_text(cls, value: dict[str, Any]) -> dict[str, Any]:
        """YAML reads 2024-07-26 as a date, which no key or parameter can hold."""
        return dict(json.loads(json.dumps(value, default=str)))

    @model_validator(mode="after")
    def _check_rows(self) -> Self:
        prompt = self.prompt_column or self.prompt_template
        if self.text_column and any(self.extra_columns.values()):
            raise SettingsError(
                "Plain text has no place for extra_columns; remove it or text_column."
            )
        if prompt and self.text_column:
            raise SettingsError(
                "text_column is for rows without a prompt and a response; remove it or them."
            )
        for side in ("prompt", "response"):
            template = getattr(self, f"{side}_template")
            if template and getattr(self, f"{side}_column"):
                raise SettingsError(f"{side}_column and {side}_template are both set; remove one.")
            if side == "prompt" and template == ALPACA_TEMPLATE:
                continue
            if template and not placed_columns(template):
                raise SettingsError(
                    f"{side}_template names no column. Write one in braces, as {{text}}."
                )
        if self.prompt_column and self.prompt_column == self.response_column:
            raise SettingsError(
                f"prompt_column and response_column are both {self.prompt_column!r}; "
                "name two different columns."
            )
        if len(json.dumps(self.system_prompt)) > _MAX_SYSTEM_PROMPT_BYTES:
            raise SettingsError(
                "system_prompt is too long for a pipeline parameter; "
                "put it in a system column of the dataset instead."
            )
        return self

    @property
    def named_columns(self) -> list[str]:
        """The columns that the settings name."""
        templates = f"{self.prompt_template} {self.response_template}"
        placed = placed_columns(templates)
        return [
            *filter(None, (self.prompt_column, self.response_column, self.text_column, *placed))
        ]

    @property
    def names_columns(self) -> bool:
        """Whether the user says which columns to read."""
        return bool(self.named_columns)

    @property
    def numbers_columns(self) -> bool:
        """Whether all those columns are given by number instead of by name."""
        return self.names_columns and all(name.isdecimal() for name in self.named_columns)

    def require_held_out_rows(self) -> None:
        """Refuse ``eval_fraction=0``. Call this for a run that has no evaluation set."""
        if self.eval_fraction == 0:
            raise SettingsError(
                "eval_fraction is 0 and there is no eval_dataset, so nothing is left to choose "
                "the best checkpoint on. Set one of the two."
            )


class ShardSettings(SettingsGroup):
    """Preparing data on several machines"""

    shard_count: int = Field(
        default=1,
        ge=1,
        le=256,
        description="Steps that tokenise the data side by side. Each uses all of its cores.",
    )


def placed_columns(template: str) -> list[str]:
    """Return the columns that a template names in braces."""
    return [part[1:-1] for part in PLACEHOLDER.findall(template) if len(part) > 2]
