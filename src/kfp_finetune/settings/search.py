"""The settings of a hyperparameter search, and how its space is written."""

import json
import math
import re
from dataclasses import dataclass
from typing import Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from kfp_finetune.errors import SettingsError
from kfp_finetune.settings.base import SettingsGroup, read_structure
from kfp_finetune.settings.metrics import METRIC_FORMS, check_metric
from kfp_finetune.settings.objectives import SHAPE_THE_LOSS

MAX_GRID = 10**6
_FORMS = "log(low,high), uniform(low,high), int(low,high), or values with commas between"


@dataclass(frozen=True)
class Dimension:
    """The values that one setting may take: some choices, or a range with both its ends."""

    kind: Literal["choice", "log", "uniform", "int"]
    choices: tuple[str, ...] = ()
    low: float = 0
    high: float = 0

    @classmethod
    def parse(cls, name: str, text: str) -> "Dimension":
        """Parse a range or a list of choices. Choices that hold commas come as a JSON list."""
        try:
            if found := re.fullmatch(r"\s*(\w+)\(([^()]*)\)\s*", text):
                kind: Any = found[1]
                low, high = map(int if kind == "int" else float, found[2].split(","))
                is_range = kind in ("log", "uniform", "int") and math.isfinite(high - low)
                if is_range and low < high and (low > 0 or kind != "log"):
                    return cls(kind, low=low, high=high)
            else:
                is_list = text.lstrip().startswith("[")
                values = json.loads(text) if is_list else [x.strip() for x in text.split(",")]
                texts = (x if isinstance(x, str) else json.dumps(x) for x in values)
                if values and (is_list or all(values)):
                    return cls("choice", tuple(dict.fromkeys(texts)))
        except ValueError:
            pass
        raise SettingsError(
            f"search has {name}={text}, but it must be {_FORMS}. low is below high, and for log "
            "above 0."
        )

    @property
    def size(self) -> int:
        """How many values there are; 0 if they cannot be counted."""
        return int(self.high - self.low) + 1 if self.kind == "int" else len(self.choices)

    @property
    def points(self) -> tuple[str, ...]:
        """Every value, if they can be counted."""
        if self.kind == "int":
            return tuple(map(str, range(int(self.low), int(self.high) + 1)))
        return self.choices


class SearchSettings(SettingsGroup):
    """Search"""

    search: dict[str, str] = Field(
        default={},
        description=f"The settings to vary, as name=values with commas between, or as JSON. "
        f"Values are {_FORMS}.",
    )
    algorithm: Literal["random", "grid", "tpe", "cmaes", "bayesian"] = Field(
        default="tpe", description="How the next trial's values are chosen."
    )
    objective: str = Field(default="loss", description=f"What decides: {METRIC_FORMS}.")
    max_trials: int = Field(default=10, ge=1, le=1000, description="Trials in all.")
    parallel_trials: int = Field(
        default=1, ge=1, le=100, description="Trials at once, each with a job's full resources."
    )
    max_failed_trials: int = Field(
        default=3,
        ge=0,
        description="Trials that may fail, as by diverging, before the search does.",
    )
    stop_trials: bool = Field(
        default=True,
        description="Stop a trial whose held-out loss is behind the median: true or false.",
    )
    trial_steps: int | None = Field(
        default=None, ge=1, description="Optimiser steps of a trial. auto: those of a whole run."
    )
    retrain: bool = Field(
        default=True,
        description="After trials of trial_steps, train anew with the best settings, in full: "
        "true or false. false exports the short trial.",
    )
    search_engine: Literal["auto", "katib", "optuna"] = Field(
        default="auto", description="What runs the search. auto: Katib, where it can."
    )

    _check_objective = field_validator("objective")(check_metric)

    @model_validator(mode="before")
    @classmethod
    def _read_space(cls, values: dict[str, Any]) -> dict[str, Any]:
        try:
            space = read_structure(cls.model_fields["search"], values.get("search"))
        except ValueError:
            return values  # The field's own validator gives the error.
        if not isinstance(space, dict):
            return values
        texts = {k: json.dumps(v) if isinstance(v, list | tuple) else v for k, v in space.items()}
        return values | {"search": texts}

    @model_validator(mode="after")
    def _check_search(self) -> Self:
        for name, dimension in self.space.items():
            if self.algorithm == "grid" and not dimension.size:
                raise SettingsError(
                    f"algorithm=grid needs values to go through, and {name} is a range. "
                    "List its values with commas."
                )
            if self.trial_steps and name in ("epochs", "max_steps"):
                raise SettingsError(f"trial_steps decides a trial's length. Remove it, or {name}.")
        if self.algorithm == "grid" and self.size > MAX_GRID:
            raise SettingsError(f"The grid has {self.size:,} points. Use algorithm=random.")
        return self

    @property
    def size(self) -> int:
        """How many points the space has; 0 if they cannot be counted."""
        return math.prod(dimension.size for dimension in self.space.values())

    @property
    def shortened(self) -> dict[str, int]:
        """The settings that make a trial shorter than a whole run."""
        return {"max_steps": self.trial_steps} if self.trial_steps else {}

    @property
    def prunes(self) -> bool:
        """Whether a trial may be stopped by its loss, which must then mean the same in all."""
        return self.stop_trials and self.search.keys().isdisjoint(SHAPE_THE_LOSS)

    @property
    def trains_anew(self) -> bool:
        """Whether the winner is trained again. A trial of full length would only be repeated."""
        return self.retrain and bool(self.trial_steps)

    @property
    def random_trials(self) -> int:
        """The number of start-up trials, which are drawn at random before the algorithm is used."""
        return min(10, max(3, self.max_trials // 3))

    @property
    def space(self) -> dict[str, Dimension]:
        """The search space: the dimension of each setting that is varied."""
        return {name: Dimension.parse(name, text) for name, text in sorted(self.search.items())}
