"""Comparing a tuned model with the published one, and with its base on other skills."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from kfp_finetune.core.hashing import digest
from kfp_finetune.data.prepare import prepare_held_out, settings_of
from kfp_finetune.errors import DataError, ModelError, SourceError, StoreError
from kfp_finetune.evaluation.step import evaluate
from kfp_finetune.metrics.metric import Metric, with_metrics
from kfp_finetune.records import Evaluation, Gate, Scores
from kfp_finetune.settings import DataSettings, EvaluationSettings, GateSettings, LaunchSettings
from kfp_finetune.storage import Store, download_model, open_store
from kfp_finetune.storage.versions import HELD_OUT, Version, VersionHistory
from kfp_finetune.training import TrainedModel

T = TypeVar("T")

_ROUNDING = 1e-5
_DRIFT_SHARE, _DRIFT_LOSS = 0.25, 0.05
"""A loss that rises by more than both has not just met other rows of the same task."""
_TASK = ("system_prompt", "prompt_template", "response_template")
"""A model that was taught under other values of these need not do well on the old rows."""
_OVERRIDE = "Use another name, or compare_published=false to replace it."


def gate(
    model: str | Path,
    data: str | Path,
    training: str | Path,
    evaluation: str | Path,
    name: str,
    settings: GateSettings | None = None,
    *,
    launch: LaunchSettings | None = None,
    run_id: str = "",
    store: Store | None = None,
) -> Path:
    """Make the comparisons that a verdict needs beyond that with the base model.

    Args:
        model: The base model.
        data: The folder that ``prepare_dataset`` wrote.
        training: The folder that ``train`` wrote.
        evaluation: The folder that ``evaluate`` wrote for it.
        name: The line of versions to compare with.
        settings: What to compare.
        launch: Where to run the models.
        run_id: The label by which ``clean_up`` finds the jobs.
        store: The store; by default that of this machine or pod.

    Returns:
        A folder that :meth:`Gate.read` opens, for ``write_report``.
    """
    store, chosen = store or open_store(), settings or GateSettings()
    trained = TrainedModel(store.folder(str(training), "training"))
    scored = store.folder(str(evaluation), "evaluation")
    inputs = {"model": model, "data": data, "training": training, "evaluation": evaluation}
    judge = _Judge(
        str(model), str(data), trained, Evaluation.read(scored), chosen, launch, run_id, store
    )
    record = judge.run(
        VersionHistory(name, store), {key: str(value) for key, value in inputs.items()}
    )
    needs = [trained.folder, scored, *judge.used]
    return store.entry("gates", {"content": digest(record.model_dump())}, record.write, needs=needs)


def read_guard(run: DataSettings, read: Callable[[DataSettings], T]) -> T:
    """Read a guard's rows by the usual names of columns, or else by the run's own."""
    try:
        return read(
            DataSettings(**run.model_dump(include={"chat_template", "max_length", "on_bad_row"}))
        )
    except DataError:
        if not run.names_columns:
            raise
    return read(run.model_copy(update={"system_prompt": ""}))


@dataclass
class _Judge:
    model: str
    data: str
    trained: TrainedModel
    evaluation: Evaluation
    settings: GateSettings
    launch: LaunchSettings | None
    run_id: str
    store: Store

    def __post_init__(self) -> None:
        self.used: list[Path] = []
        self._objections: list[str] = []
        self._reading = settings_of(self.store.folder(self.data, "data"))
        self._metric = Metric(self.settings.gate_metric, self.store)
        self._metrics = [
            self._metric,
            *(Metric(m, self.store) for m in self.settings.extra_metrics),
        ]

    def run(self, line: VersionHistory, inputs: dict[str, str]) -> Gate:
        base, tuned = (
            with_metrics(self.evaluation, side, self._metrics) for side in ("base", "tuned")
        )
        metric, current = self._metric, line.current()
        same = [v.number for v in line.versions() if v.training == self.trained.folder.name]
        previous = guard = None
        if self.trained.tuned:
            if metric.spec != "loss" and metric.sign * (metric.of(tuned) - metric.of(base)) >= 0:
                self._objections.append(
                    f"Its {metric.name} of {metric.of(tuned):.4g} does not beat the base model's "
                    f"{metric.of(base):.4g}."
                )
            guard = self._guard() if self.settings.guard_dataset else None
            if current and self.settings.compare_published and not same:
                previous = self._compare(line, current, tuned)
        return Gate(
            name=line.name,
            training=self.trained.folder.name,
            current=current.number if current else None,
            same_as=max(same, default=None),
            base=base,
            tuned=tuned,
            previous=previous,
            guard=guard,
            objections=self._objections,
            inputs=inputs,
            settings=self.settings.values_of(GateSettings),
        )

    def _compare(self, line: VersionHistory, current: Version, tuned: Scores) -> Scores | None:
        metric, label = self._metric, f"the published v{current.number}"
        try:
            folder = line.open(current.number)
            if current.has_model:
                found = self._evaluate(folder / "model", None, self.data)
            elif current.base.fingerprint == self.trained.record.model.fingerprint:
                found = self._evaluate(self.model, folder / "adapter", self.data)
            else:
                raise ModelError("It is an adapter for another base model.")
        except (ModelError, SourceError, StoreError) as error:
            self._objections.append(f"It cannot be compared with {label}. {error} {_OVERRIDE}")
            return None
        previous = with_metrics(found, "tuned", self._metrics)
        ours, theirs = metric.of(tuned), metric.of(previous)
        if metric.sign * (ours - theirs) > _ROUNDING * abs(theirs):
            self._objections.append(
                f"It is worse than {label}: its {metric.name} is {ours:.4g} against {theirs:.4g} "
                f"on the same rows. {_OVERRIDE}"
            )
        elif _has_drifted(previous.loss, current.tuned.loss) and (
            all(current.data_settings.get(name) == getattr(self._reading, name) for name in _TASK)
        ):
            # Spoiled labels spoil the held-out rows too, on which a spoiled model then wins.
            before = self._evaluate(*self._tuned(), folder / HELD_OUT, answers=False).tuned.loss
            if _has_drifted(before, current.tuned.loss):
                self._objections.append(
                    f"On the rows that {label} was judged by, its loss is {before:.4f} against "
                    f"{current.tuned.loss:.4f}: the new data contradicts the old. Check the "
                    "labels. If the change is meant, set compare_published=false for one run."
                )
        return previous

    def _guard(self) -> dict[str, float]:
        uri, base = self.settings.guard_dataset, download_model(self.model, self.store).path
        rows = read_guard(self._reading, lambda how: prepare_held_out(uri, base, how, self.store))
        found = self._evaluate(self.model, self.trained.tuned, rows, answers=False)
        before, after = found.base.loss, found.tuned.loss
        if after > before * (1 + self.settings.max_forgetting):
            self._objections.append(
                f"Its loss on guard_dataset rose from {before:.4f} to {after:.4f}, more than the "
                f"{self.settings.max_forgetting:.1%} that max_forgetting allows."
            )
        return {"base": before, "tuned": after}

    def _tuned(self) -> tuple[str | Path, Path | None]:
        trained = self.trained
        return (trained.model, None) if trained.model else (self.model, trained.adapter)

    def _evaluate(
        self, model: str | Path, tuned: Path | None, data: str | Path, *, answers: bool = True
    ) -> Evaluation:
        """With the precision and the questions of the run's own evaluation."""
        kept = ("dtype", "trust_remote_code", "device_memory", "generate_samples", "max_new_tokens")
        given = {name: value for name, value in self.evaluation.settings.items() if name in kept}
        if not answers or all(metric.spec == "loss" for metric in self._metrics):
            given["generate_samples"] = 0
        options = {"launch": self.launch, "run_id": self.run_id, "store": self.store}
        self.used.append(evaluate(model, tuned, data, EvaluationSettings(**given), **options))  # type: ignore[arg-type]
        return Evaluation.read(self.used[-1])


def _has_drifted(loss: float, earlier: float) -> bool:
    return loss - earlier > max(_DRIFT_SHARE * earlier, _DRIFT_LOSS)
