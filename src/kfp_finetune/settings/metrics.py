"""The names of metrics, and the floors that ``require`` sets on them."""

import operator
import re
from dataclasses import dataclass

from kfp_finetune.errors import suggestion

ROW_METRICS = (
    "exact_match", "contains", "number", "accuracy", "json_valid", "json_fields", "tool_call",
    "tool_name", "chrf", "rouge_l",
)  # fmt: skip
"""The built-in metrics that score a single answer, and so can be a ``grader``."""
PREFERENCE_ACCURACY = "preference_accuracy"
TEACHER_KL = "teacher_kl"
WITHOUT_ANSWERS = ("loss", PREFERENCE_ACCURACY, TEACHER_KL)
"""These follow from the probabilities that a model gives to the rows, so nothing is generated."""
BUILT_IN = ("loss", *ROW_METRICS, "macro_f1", PREFERENCE_ACCURACY, TEACHER_KL)
ANSWER_LOSS = "answer_loss"
"""In the curves of a preference training, the cross-entropy of the good held-out answers."""
REWARD = "reward"
"""The name under which results list the ``grader``."""
METRIC_FORMS = f"{', '.join(BUILT_IN)}, or module:function (min:module:function if lower is better)"

_FUNCTION = r"([\w.]+|.+\.py):[^\W\d]\w*"
_FLOOR = re.compile(r"\s*([^\s<>=,[]+(?:\[.+?\])?)\s*([<>]=?)\s*(-?\d*\.?\d+(?:e-?\d+)?)\s*(?:,|$)")
_OPERATORS = {">=": operator.ge, ">": operator.gt, "<=": operator.le, "<": operator.lt}


def check_metric(value: str) -> str:
    """Refuse text that names no metric."""
    if value not in (*BUILT_IN, REWARD) and not re.fullmatch(f"(min:|max:)?{_FUNCTION}", value):
        raise ValueError(f"it must be {METRIC_FORMS}{_near(value)}")
    return value


def check_grader(value: str) -> str:
    """Refuse text that names no function of a single answer."""
    is_function = re.fullmatch(_FUNCTION, value) and not value.startswith("min:")
    if value and value not in ROW_METRICS and not is_function:
        raise ValueError(f"it must be {', '.join(ROW_METRICS)} or module:function{_near(value)}")
    return value


def metric_name(spec: str) -> str:
    """Return the name under which results list a metric."""
    return spec.rpartition(":")[2]


@dataclass(frozen=True)
class Floor:
    """One condition of ``require``, such as ``macro_f1>=0.9`` or ``f1[fraud]>=0.8``."""

    name: str
    relation: str
    limit: float

    def __str__(self) -> str:
        return f"{self.name}{self.relation}{self.limit:g}"

    @property
    def label(self) -> str | None:
        """The class, if the condition is on the F1 of one."""
        found = re.fullmatch(r"f1\[(.+)\]", self.name)
        return found[1] if found else None

    def holds(self, value: float) -> bool:
        """Return whether a figure meets the condition."""
        return bool(_OPERATORS[self.relation](value, self.limit))


def read_floors(text: str) -> list[Floor]:
    """Parse the setting ``require``."""
    if _FLOOR.sub("", text).strip():
        raise ValueError("it must be written like macro_f1>=0.9,json_valid>=1,loss<0.5")
    return [Floor(name, relation, float(limit)) for name, relation, limit in _FLOOR.findall(text)]


def _near(value: str) -> str:
    advice = suggestion(value, BUILT_IN).strip()
    return f" ({advice[0].lower()}{advice[1:]})" if advice else ""
