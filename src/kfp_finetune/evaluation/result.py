"""Reading what a run's steps stored, and putting it together with the verdict as a ``Result``."""

from dataclasses import dataclass, replace
from pathlib import Path

from kfp_finetune.core.version import __version__
from kfp_finetune.errors import SourceError
from kfp_finetune.evaluation.judge import Judge, read_answers, with_own_grader
from kfp_finetune.evaluation.step import open_tuned
from kfp_finetune.evaluation.verdict import Measurements, Verdict, decide
from kfp_finetune.records import (
    Assessment,
    Evaluation,
    Gate,
    Gguf,
    ListedSettings,
    Record,
    Result,
    Search,
)
from kfp_finetune.settings import MetricSettings, VerdictSettings
from kfp_finetune.settings.metrics import ANSWER_LOSS, metric_name
from kfp_finetune.settings.objectives import PREFERENCES
from kfp_finetune.storage import Store
from kfp_finetune.storage.output import METRICS_FILE, PREDICTIONS_FILE
from kfp_finetune.storage.versions import VersionHistory
from kfp_finetune.training import TrainedModel
from kfp_finetune.training.tracking import read_records


class ReportInputs(Record):
    """The locations and settings that a report was made from, so that it can be made again."""

    file_name = "subject.json"

    training: str
    evaluation: str
    gate: str
    search: str
    verdict: VerdictSettings
    run_settings: ListedSettings
    gguf: str = ""
    version: int | None = None
    """The number under which the model was published."""


@dataclass(frozen=True, kw_only=True)
class Findings:
    """The records that some ``ReportInputs`` point at."""

    inputs: ReportInputs
    trained: TrainedModel
    evaluation: Evaluation
    gate: Gate | None
    assessment: Assessment
    predictions: bytes
    """The content of ``predictions.jsonl``."""
    search: Search | None
    gguf: Path | None
    """The entry that ``export_gguf`` wrote."""
    folders: list[Path]
    """The store entries that were read."""
    store: Store

    @classmethod
    def load(cls, inputs: ReportInputs, store: Store) -> "Findings":
        """Read the records from the store."""
        training = store.folder(inputs.training, "training")
        evaluation = store.folder(inputs.evaluation, "evaluation")
        gate = store.folder(inputs.gate, "gate") if inputs.gate else None
        search = store.folder(inputs.search, "search") if inputs.search else None
        gguf = store.folder(inputs.gguf, "gguf") if inputs.gguf else None
        trained = TrainedModel(training)
        if gate and (gate / Assessment.file_name).is_file():
            assessment, predictions = Assessment.read(gate), (gate / PREDICTIONS_FILE).read_bytes()
        else:
            skips = not trained.record.chose_on_all_rows
            settings = with_own_grader(MetricSettings(), trained.record)
            judge = Judge(read_answers(evaluation), settings, store, skips_selection=skips)
            assessment, predictions = judge.assess(), judge.predictions()
        return cls(
            inputs=inputs,
            trained=trained,
            evaluation=Evaluation.read(evaluation),
            gate=Gate.read(gate) if gate else None,
            assessment=assessment,
            predictions=predictions,
            search=Search.read(search) if search else None,
            gguf=gguf,
            folders=[folder for folder in (training, evaluation, gate, search, gguf) if folder],
            store=store,
        )

    def require_one_training(self) -> None:
        """Refuse an evaluation, a gate or a GGUF file that was made for another training."""
        trained, subjects = self.trained, self.evaluation.subjects
        exports = [
            open_tuned(path, self.store).origin.fingerprint
            for path in (trained.model, trained.adapter)
            if path
        ]
        has_same_model = subjects.tuned in exports if subjects.tuned else not exports
        if (
            subjects.base != trained.record.model.fingerprint
            or subjects.data != trained.record.data.fingerprint()
            or not has_same_model
        ):
            raise SourceError(
                "The evaluation is not of this training. Give evaluate the model and data that "
                "train had, and train's tuned_model."
            )
        if self.gguf and Gguf.read(self.gguf).model not in exports:
            raise SourceError(
                "The GGUF file is not of this training. Give export_gguf train's tuned_model."
            )
        if self.gate and self.gate.training != trained.folder.name:
            raise SourceError(
                "The gate is not of this training. Give both steps the same training."
            )

    def published_as(self, version: int) -> "Findings":
        """Return the same findings for a model that has become a version."""
        return replace(self, inputs=self.inputs.model_copy(update={"version": version}))

    def verdict(self) -> Verdict:
        """Pass the figures to :func:`decide`."""
        training = self.trained.record
        parent = training.init_adapter
        score, metric = training.base_score, training.settings.get("stop_metric", "loss")
        measured = Measurements(
            assessment=self.assessment,
            best_step=training.best_step,
            initial_loss=training.base_loss or self.evaluation.base.loss or 0.0,
            rewards=training.rewards,
            answer_losses=self._answer_losses(),
            initial_score=None if score is None else (metric_name(metric), score),
            init_adapter=parent.uri if parent else training.settings.get("init_adapter", ""),
            location=self.store.address(self.trained.tuned) if self.trained.tuned else "",
            leaked_rows=training.data.shared_rows,
            is_split_by_answer=training.data.is_split_by_answer,
            dropped_rows=training.data.bad_rows + training.data.too_long_rows,
            cut_rows=training.data.cut_rows,
            gate=self.gate,
            gguf=Gguf.read(self.gguf).check if self.gguf else None,
        )
        return decide(measured, self.inputs.verdict)

    def _answer_losses(self) -> tuple[float, float] | None:
        """Only the training has scored the adapter that it began with."""
        training = self.trained.record
        if not (training.init_adapter and training.data.objective in PREFERENCES):
            return None
        name, best = f"eval_{ANSWER_LOSS}", training.best_step
        lines = read_records((self.trained.folder / METRICS_FILE).read_bytes())
        losses = {line["step"]: line[name] for line in lines if name in line}
        return (losses[0], losses[best]) if losses.keys() >= {0, best} else None

    def result(self) -> Result:
        """Return the content of ``result.json``."""
        training, evaluation, gate = self.trained.record, self.evaluation, self.gate
        data, verdict = training.data, self.verdict()
        version = published = None
        if gate and verdict.status in ("kept", "unchanged") and (gate.is_release or gate.same_as):
            version = gate.current or gate.same_as
        if gate and (version := self.inputs.version or version):
            published = f"{VersionHistory(gate.name, self.store).place}/v{version}"
        comparisons = [each for each in (gate.comparisons if gate else []) if each.changes]
        incumbents = [each for each in comparisons if each.rows in ("held-out", "own")]
        others = [each for each in comparisons if each not in incumbents]
        origins = {
            "model": training.model,
            "dataset": data.dataset,
            "eval_dataset": data.eval_dataset,
        }
        losses = [{"base": evaluation.base.loss, "tuned": evaluation.tuned.loss}, *evaluation.mix]
        return Result(
            status=verdict.status,
            verdict=" ".join(verdict.reasons),
            stop_reason=training.stop_reason,
            steps=training.steps,
            best_step=training.best_step,
            resumed_from_step=training.resumed_from_step,
            train_rows=data.train_rows,
            eval_rows=evaluation.rows,
            generated_rows=len(evaluation.samples),
            base=(gate or self.assessment).base,
            tuned=(gate or self.assessment).tuned,
            name=gate.name if gate else "",
            published_version=version,
            published=published,
            previous=gate.previous if gate else None,
            guard=gate.guard if gate else None,
            trials=self.search.trials if self.search else [],
            dropped=data.dropped,
            cut_rows=data.cut_rows,
            mix=[
                share.model_copy(update={"loss": loss})
                for share, loss in zip(data.mix, losses, strict=False)
            ],
            inputs={name: origin for name, origin in origins.items() if origin},
            settings={
                **self.inputs.run_settings,
                **data.settings,
                **evaluation.settings,
                **training.settings,
                "min_improvement": self.inputs.verdict.min_improvement,
                **({**gate.settings, "name": gate.name} if gate else {}),
            },
            version=__version__,
            checks=verdict.checks,
            comparisons=[*incumbents, self.assessment.comparison, *others],
            breakdown=self.assessment.breakdown,
            metric_errors=self.assessment.metric_errors,
            data_changes=gate.data_changes if gate else None,
            gguf=Gguf.read(self.gguf) if self.gguf else None,
        )
