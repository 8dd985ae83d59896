"""Recognising labels, JSON and tool calls in the references, and breaking the scores down."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from kfp_finetune.metrics.structured import canonical, json_fields, read_json
from kfp_finetune.records import Answer, Breakdown, ClassScore, Confusion, ToolScore
from kfp_finetune.settings.metrics import PREFERENCE_ACCURACY, TEACHER_KL

NO_LABEL = "(no label)"
MAX_LABELS = 1000
_MAX_LABEL_CHARACTERS = 80
_MAX_LABEL_WORDS = 6
_MOST = 0.9
"""This share of the references must have a form, for the task to have it."""
_LISTED = 50
"""A breakdown lists at most this many confusions, invented labels and fields."""


@dataclass(frozen=True, kw_only=True)
class Task:
    """What kind of answers the references are."""

    has_answers: bool = True
    """Whether some turns that have a reference were answered."""
    own_metrics: tuple[str, ...] = ()
    """Those that the objective's scores of the turns allow."""
    has_json: bool = False
    has_calls: bool = False
    labels: frozenset[str] = frozenset()
    """The classes in the references and the training rows, if the answers are labels."""
    label_field: str = ""
    """The JSON field that holds the label. Empty if the whole answer is the label."""

    @classmethod
    def recognise(cls, answers: Sequence[Answer], trained: Mapping[str, int]) -> "Task":
        """Look at the references. ``trained`` counts the training rows' answers, if they repeat."""
        measured = {
            PREFERENCE_ACCURACY: any(each.margin is not None for each in answers),
            TEACHER_KL: any(each.teacher_kl is not None for each in answers),
        }
        task = cls._of_references(answers, trained)
        return replace(task, own_metrics=tuple(filter(measured.get, measured)))

    @classmethod
    def _of_references(cls, answers: Sequence[Answer], trained: Mapping[str, int]) -> "Task":
        if not (answered := comparable_answers(answers)):
            return cls(has_answers=False)
        has_calls = any(each.reference_calls for each in answered)
        texts = Counter(each.reference for each in answered if not each.reference_calls)
        has_json = _share(texts, {text for text in texts if read_json(text) is not None}) >= _MOST
        candidates: dict[str, Counter[str]] = defaultdict(Counter)
        pool = texts + Counter(trained)
        for text, count in pool.items():
            for field, value in (json_fields(text) if has_json else {"": text}).items():
                if isinstance(value, str | bool):
                    candidates[field][_as_label(value)] += count
        fields = [name for name, found in candidates.items() if _are_labels(found, pool.total())]
        if has_calls or not (texts and fields):
            return cls(has_json=has_json, has_calls=has_calls)
        field = max(fields, key=lambda name: len(candidates[name]))
        return cls(has_json=has_json, labels=frozenset(candidates[field]), label_field=field)

    @property
    def metrics(self) -> list[str]:
        """The built-in metrics that fit."""
        fitting = [
            *(("accuracy", "macro_f1") if self.labels else ()),
            *(("json_valid", "json_fields") if self.has_json else ()),
            *(("tool_call", "tool_name") if self.has_calls else ()),
        ]
        of_answers = ["exact_match", *(fitting or ["chrf"])] if self.has_answers else []
        return [*self.own_metrics, *of_answers]

    def label(self, text: str) -> str:
        """Return the label that a reference or an answer gives."""
        if not self.label_field:
            return text
        fields = json_fields(text)
        return _as_label(fields[self.label_field]) if self.label_field in fields else NO_LABEL

    def breakdown(self, answers: Sequence[Answer]) -> Breakdown:
        """Score a model's answers by class, by field and by tool."""
        answered = comparable_answers(answers)
        pairs = [(self.label(each.reference), self.label(each.answer or "")) for each in answered]
        wrong = Counter(pair for pair in pairs if pair[0] != pair[1] and self.labels)
        invented = Counter(
            said for _, said in wrong.elements() if said not in self.labels and said != NO_LABEL
        )
        return Breakdown(
            label_field=self.label_field,
            classes=class_scores(pairs) if self.labels else [],
            confusions=[
                Confusion(reference=reference, answer=said, rows=rows)
                for (reference, said), rows in wrong.most_common(_LISTED)
            ],
            invented_labels=dict(invented.most_common(_LISTED)),
            invented_rows=invented.total(),
            fields=_field_accuracies(answered) if self.has_json else {},
            tools=_tool_scores(answered),
            unwanted_calls=sum(bool(each.calls and not each.reference_calls) for each in answered),
        )


def comparable_answers(answers: Sequence[Answer]) -> list[Answer]:
    """Keep the turns that have both an answer and a reference."""
    return [each for each in answers if each.answer is not None and each.has_reference]


def class_scores(pairs: Sequence[tuple[str, str]]) -> list[ClassScore]:
    """Score each class among the references of (reference, answer) pairs, the weakest first."""
    wanted = Counter(reference for reference, _ in pairs)
    said = Counter(answer for _, answer in pairs)
    right = Counter(reference for reference, answer in pairs if reference == answer)
    scores = [
        ClassScore(
            label=label,
            precision=right[label] / max(1, said[label]),
            recall=right[label] / rows,
            f1=2 * right[label] / (rows + said[label]),
            rows=rows,
        )
        for label, rows in sorted(wanted.items())
    ]
    return sorted(scores, key=lambda each: (each.f1, -each.rows))


def right_fields(answer: Answer) -> dict[str, bool]:
    """Return, for each field of a JSON reference, whether the answer has the same value."""
    given = json_fields(answer.answer or "")
    return {
        name: name in given and canonical(given[name]) == canonical(value)
        for name, value in json_fields(answer.reference).items()
    }


def has_right_tools(answer: Answer) -> bool:
    """Return whether an answer calls the reference's tools, in any order."""
    return sorted(c.name for c in answer.calls) == sorted(c.name for c in answer.reference_calls)


def has_right_calls(answer: Answer) -> bool:
    """Return whether it also gives each the reference's arguments."""
    return Counter(answer.calls) == Counter(answer.reference_calls)


def _field_accuracies(answers: Sequence[Answer]) -> dict[str, float]:
    right, seen = Counter[str](), Counter[str]()
    for fields in map(right_fields, answers):
        seen.update(fields.keys())
        right.update(name for name, is_right in fields.items() if is_right)
    accuracies = {name: right[name] / rows for name, rows in seen.most_common(_LISTED)}
    return dict(sorted(accuracies.items(), key=lambda item: item[1]))


def _tool_scores(answers: Sequence[Answer]) -> list[ToolScore]:
    wanted, named, right = Counter[str](), Counter[str](), Counter[str]()
    for each in answers:
        names = Counter(call.name for call in each.reference_calls)
        wanted += names
        named += names & Counter(call.name for call in each.calls)
        same = Counter(each.reference_calls) & Counter(each.calls)
        right.update(call.name for call in same.elements())
    scores = [
        ToolScore(name=name, calls=calls, right_tool=named[name], right_arguments=right[name])
        for name, calls in wanted.items()
    ]
    return sorted(scores, key=lambda each: (each.right_arguments / each.calls, each.name))


def _as_label(value: object) -> str:
    return value if isinstance(value, str) else canonical(value)


def _share(counts: Counter[str], chosen: set[str]) -> float:
    return sum(counts[text] for text in chosen) / max(1, counts.total())


def _are_labels(counts: Counter[str], rows: int) -> bool:
    """Labels are short, nearly every row has one, and on average each stands in two rows."""
    short = sum(
        count
        for text, count in counts.items()
        if len(text) <= _MAX_LABEL_CHARACTERS
        and len(text.split()) <= _MAX_LABEL_WORDS
        and "\n" not in text
    )
    return 2 <= len(counts) <= min(MAX_LABELS, rows / 2) and short >= _MOST * rows
