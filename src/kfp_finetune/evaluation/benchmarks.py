"""Comparing two models on lm-eval's tasks.

The store has an entry for each model and benchmark, so a night runs only its new model, and a new
benchmark leaves the others alone.
"""

import uuid
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from kfp_finetune.core.logs import log
from kfp_finetune.data.trained_with import TrainedWith
from kfp_finetune.dispatch.jobs import run_task
from kfp_finetune.errors import FinetuneError, MetricError, StoppedError
from kfp_finetune.evaluation.judge import BASE
from kfp_finetune.evaluation.step import open_tuned
from kfp_finetune.metrics.benchmark import Benchmark
from kfp_finetune.metrics.paired import compare_terms, ratio
from kfp_finetune.records import (
    BenchmarkRun,
    BenchmarkScores,
    Change,
    Comparison,
    Scores,
)
from kfp_finetune.settings import EvaluationSettings, LaunchSettings, MetricSettings
from kfp_finetune.settings.keys import evaluation_key
from kfp_finetune.settings.training import ComputeSettings
from kfp_finetune.storage import Source, Store, download_model, open_store
from kfp_finetune.storage.sources.models import ADAPTER_FILES, is_side_file
from kfp_finetune.storage.sources.source import require_unchanged
from kfp_finetune.storage.tuned import ModelFiles
from kfp_finetune.tasks.specs import BenchmarkTask

RECIPE = 1
"""Part of the store key: raise it when the same inputs would give other figures."""


def run_benchmarks(
    model: str | Path | ModelFiles,
    tuned: str | Path | ModelFiles | None,
    settings: MetricSettings,
    evaluation_settings: EvaluationSettings | None = None,
    *,
    launch: LaunchSettings | None = None,
    run_id: str = "",
    store: Store | None = None,
    entries: list[Path] | None = None,
) -> Comparison:
    """Compare two models on the tasks in ``settings.benchmarks``.

    Args:
        model: The model that is compared with: any model location, or what ``open_model`` gave.
        tuned: The same, or the folder of a LoRA adapter for ``model``. Without one, ``model``
            stands on both sides.
        settings: The benchmarks, and the confidence.
        evaluation_settings: How to run the models.
        launch: Where to run them, and on how many processes.
        run_id: The label by which ``clean_up`` finds the jobs.
        store: The store; by default that of this machine or pod.
        entries: A list to add the store's entries to, for the ``needs`` of the caller's own.

    Returns:
        A change for each ``TASK/METRIC``. A benchmark that fails is named in ``error``, leaves
        the others' changes there, and is tried again by the next call.
    """
    if not settings.benchmarks:
        return Comparison(against=BASE, rows="benchmarks")
    store = store or open_store()
    base = (
        model if isinstance(model, ModelFiles) else ModelFiles(download_model(model, store), None)
    )
    new = _open_tuned(tuned, base, store) if tuned else base
    # A run's base is prompted as its tuned model is. Reading its own notes would need the Hub.
    of_tuned = _template_args(new, store) if tuned else {}
    of_base = _template_args(base, store) if isinstance(model, ModelFiles) else {}
    runner = _Runner(
        base,
        of_base or of_tuned,
        of_tuned,
        evaluation_settings or EvaluationSettings(),
        launch or LaunchSettings(),
        run_id,
        store,
        [] if entries is None else entries,
    )
    specs = list(dict.fromkeys(settings.benchmarks))
    pairs = runner.score_both(new, specs)
    # A dataset on the Hub may have changed since one of the two was stored.
    if stale := [spec for spec, pair in pairs.items() if _have_other_documents(*pair)]:
        pairs |= runner.score_both(new, stale, anew=True)

    changes: dict[str, Change] = {}
    errors = []
    for spec, (before, after) in pairs.items():
        if error := before.error or after.error:
            errors.append(f"The benchmark {spec} failed ({error}).")
        elif _have_other_documents(before, after):
            errors.append(f"The benchmark {spec} gave the two models different documents.")
        else:
            changes |= {each.metric: each for each in _changes(before, after, settings.confidence)}
    for error in errors:
        log.warning("%s", error)
    return Comparison(
        against=BASE, rows="benchmarks", changes=list(changes.values()), error=" ".join(errors)
    )


def with_benchmarks(
    base: Scores, tuned: Scores, benchmarks: Comparison, required: Collection[str] = ()
) -> tuple[Scores, Scores]:
    """Add the benchmarks' figures to both models' metrics.

    Raises:
        MetricError: if a figure that is ``required`` is missing.
    """
    before = {each.metric: each.before for each in benchmarks.changes}
    after = {each.metric: each.after for each in benchmarks.changes}
    if missing := [name for name in required if name not in after]:
        cause = benchmarks.error or f"They gave {', '.join(after)}."
        raise MetricError(f"require has {missing[0]}, which the benchmarks did not give. {cause}")
    return (
        base.model_copy(update={"metrics": base.metrics | before}),
        tuned.model_copy(update={"metrics": tuned.metrics | after}),
    )


def benchmark_errors(benchmarks: Comparison) -> dict[str, str]:
    """Give the item of ``metric_errors`` for the benchmarks that have failed, if any."""
    return {"benchmarks": benchmarks.error} if benchmarks.error else {}


@dataclass(frozen=True)
class _Runner:
    """Finds models' scores in the store, and has one job for each model compute the rest."""

    base: ModelFiles
    base_template_args: dict[str, Any]
    tuned_template_args: dict[str, Any]
    settings: EvaluationSettings
    launch: LaunchSettings
    run_id: str
    store: Store
    entries: list[Path]

    def score_both(
        self, tuned: ModelFiles, specs: list[str], *, anew: bool = False
    ) -> dict[str, tuple[BenchmarkScores, BenchmarkScores]]:
        """Score the tuned model first, and the base only on the benchmarks that did not fail."""
        after = self._score(tuned, specs, anew=anew)
        working = [spec for spec in specs if not after[spec].error]
        before = after if tuned == self.base else self._score(self.base, working, anew=anew)
        return {spec: (before.get(spec, after[spec]), after[spec]) for spec in specs}

    def _score(
        self, model: ModelFiles, specs: list[str], *, anew: bool
    ) -> dict[str, BenchmarkScores]:
        store, task = self.store, self._task(model)
        sources = [each for each in model if each]
        side_files = filter(is_side_file, store.names(task.tokenizer)) if task.adapter else ()
        subject = {
            "recipe": RECIPE,
            "model": [each.origin.fingerprint for each in sources],
            "tokenizer": store.hashes(task.tokenizer, side_files),
            "template_args": task.template_args,
            "dtype": evaluation_key(self.settings, self.launch)["dtype"],
        }
        found, missing = {}, {}
        for spec in specs:
            try:
                key = subject | {"benchmark": Benchmark(spec, store).fingerprint()}
            except FinetuneError as error:
                found[spec] = BenchmarkScores(error=str(error))
                continue
            if anew:
                store.remove(store.entry_path("benchmarks", key))
            if folder := store.find("benchmarks", key):
                found[spec] = BenchmarkScores.read(folder)
                self.entries.append(folder)
            else:
                missing[spec] = key
        if missing:
            results = self._run(
                task.model_copy(update={"benchmarks": [*missing]}), sources, missing
            )
            for (spec, key), scores in zip(missing.items(), results, strict=True):
                found[spec] = scores
                if not scores.error:
                    self.entries.append(store.entry("benchmarks", key, scores.write))
        return found

    def _task(self, model: ModelFiles) -> BenchmarkTask:
        adapter = model.adapter.path if model.adapter else None
        has_tokenizer = adapter and "tokenizer_config.json" in self.store.names(adapter)
        variables = self.base_template_args if model == self.base else self.tuned_template_args
        return BenchmarkTask(
            model=model.base.path,
            adapter=adapter,
            tokenizer=adapter if adapter and has_tokenizer else model.base.path,
            template_args=variables,
            benchmarks=[],
            settings=ComputeSettings.from_values(self.settings.model_dump()),
        )

    def _run(
        self, task: BenchmarkTask, sources: list[Source], keys: dict[str, dict[str, Any]]
    ) -> list[BenchmarkScores]:
        """Run the job in an entry of its own, which is not kept, since it may hold failures."""

        def build(folder: Path) -> None:
            run_task(task, folder, self.launch, self.store, self.run_id)
            require_unchanged(sources, self.store, discard=folder)

        key = {"job": list(keys.values()), "run": self.run_id or uuid.uuid4().hex}
        try:
            folder = self.store.entry("benchmarks", key, build, resume=True, needs=task.inputs)
            results = BenchmarkRun.read(folder).results
        except Exception as error:  # In process, this may be any error of torch's.
            if getattr(error, "exit_status", None) == StoppedError.exit_status:
                raise
            return [BenchmarkScores(error=f"{type(error).__name__}: {error}")] * len(keys)
        self.store.remove(folder)
        return results


def _open_tuned(tuned: str | Path | ModelFiles, base: ModelFiles, store: Store) -> ModelFiles:
    if isinstance(tuned, ModelFiles):
        return tuned
    source = open_tuned(tuned, store)
    is_adapter = ADAPTER_FILES[0] in source.files
    return ModelFiles(base.base, source) if is_adapter else ModelFiles(source, None)


def _template_args(model: ModelFiles, store: Store) -> dict[str, Any]:
    """Return the template's variables that an export was trained with."""
    notes = TrainedWith(model.adapter or model.base, store).notes
    return dict(notes.get("chat_template_kwargs", {}))


def _have_other_documents(before: BenchmarkScores, after: BenchmarkScores) -> bool:
    return not (before.error or after.error) and before.documents != after.documents


def _changes(
    before: BenchmarkScores, after: BenchmarkScores, confidence: float
) -> Iterator[Change]:
    """Pair the documents' scores. A figure that is not their mean has no interval."""

    def terms(values: list[float]) -> np.ndarray:
        return np.stack([values, np.ones(len(values))], 1)

    for name, new in after.figures.items():
        if not (old := before.figures.get(name)):
            continue
        change = Change(metric=name, before=old.value, after=new.value, prompts=new.rows)
        is_paired = new.scores and len(old.scores) == len(new.scores)
        if is_paired or not confidence:
            first, second = (
                terms(each.scores if is_paired else [each.value]) for each in (old, new)
            )
            change = compare_terms(name, first, second, ratio, sign=new.sign, confidence=confidence)
        yield change.model_copy(update={"prompts": new.rows})
