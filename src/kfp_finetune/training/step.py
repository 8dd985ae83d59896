"""Deciding what to train, and whether the store has it already."""

import contextlib
import json
import shutil
from pathlib import Path
from typing import Any

from kfp_finetune.core.logs import log
from kfp_finetune.data import PreparedData
from kfp_finetune.data.tokenizer import check_tokenizer
from kfp_finetune.dispatch.in_process import estimate_run
from kfp_finetune.dispatch.jobs import run_task
from kfp_finetune.launch import runs_locally
from kfp_finetune.model_info.backend import choose_backend
from kfp_finetune.planning.resolve import resolve
from kfp_finetune.settings import LaunchSettings, TrackingSettings, TrainingSettings
from kfp_finetune.settings.keys import training_key
from kfp_finetune.storage import Store, download_model, open_store
from kfp_finetune.storage.output import EVENTS, METRICS_FILE, claim, named_output
from kfp_finetune.storage.sources.models import download_adapter
from kfp_finetune.storage.sources.source import require_unchanged
from kfp_finetune.tasks.specs import CHECKPOINTS, TrainTask
from kfp_finetune.training.tracking import follow
from kfp_finetune.training.trained import TrainedModel

RECIPE = 1
"""Part of the store key: raise it when the same inputs would give other weights."""

_KEY_FILE = "key.json"


class Start:
    """The model that a training starts from, and the adapter that it continues, if any."""

    def __init__(self, model: str | Path, settings: TrainingSettings, store: Store) -> None:
        self.base = download_model(model, store)
        choose_backend(
            self.base.path, settings.backend, trust_remote_code=settings.trust_remote_code
        )
        name = settings.init_adapter
        self.earlier = download_adapter(name, store) if name else None
        self.adapter = self.earlier.path if self.earlier else None

    def task(self, data: PreparedData, settings: TrainingSettings) -> TrainTask:
        """A training on some data, which must have this model's tokens."""
        return TrainTask(
            base=self.base,
            adapter=self.adapter,
            tokens=check_tokenizer(self.base.path, data.report),
            data=data.folder,
            settings=settings,
            live_metrics=[],
        )


def train(
    model: str | Path,
    data: str | Path,
    settings: TrainingSettings | None = None,
    *,
    output: str | Path = "",
    launch: LaunchSettings | None = None,
    tracking: TrackingSettings | None = None,
    run_id: str = "",
    store: Store | None = None,
    start_from: Path | None = None,
) -> TrainedModel:
    """Fine-tune a model and export its best checkpoint into the store.

    A training of the same model, data and settings that was interrupted is continued.

    Args:
        model: Any model location.
        data: The folder that ``prepare_dataset`` wrote.
        settings: How to train.
        output: A run's output folder, to append ``metrics.jsonl`` to while training.
        launch: Where to train, and on how many processes.
        tracking: Where the metrics go, beside ``output``.
        run_id: The label by which ``clean_up`` finds the job.
        store: The store; by default that of this machine or pod.
        start_from: The folder of a trial with these very settings, whose checkpoints to take.
    """
    store = store or open_store()
    where = launch or LaunchSettings()
    named = named_output(str(output), store) if output else None
    live = [named / METRICS_FILE] if isinstance(named, Path) else []
    for path in live:
        claim(path.parent, store=store)
    prepared = PreparedData(store.folder(str(data), "data"))
    given = settings or TrainingSettings()
    start = Start(model, given, store)
    base, earlier, adapter = start.base, start.earlier, start.adapter
    resolved = resolve(given, prepared.report, adapter)

    def build(folder: Path) -> None:
        # A job's pods have the store, and no other volume.
        reachable = [p for p in live if runs_locally(where) or p.is_relative_to(store.root)]
        task = start.task(prepared, resolved).model_copy(
            update={"is_of_trial": bool(start_from), "live_metrics": reachable}
        )
        sizing = estimate_run(
            base.path,
            prepared.report,
            resolved,
            where,
            locally=runs_locally(where),
            adapter=adapter,
        )
        if not runs_locally(where):
            log.info("%s", sizing)
        note = key | {"dataset": prepared.report.dataset.uri, "output": str(named or "")}
        if store.is_folder:
            if not (folder / CHECKPOINTS).exists():
                sizing.require_space(folder)
            _mention_unfinished(folder, note, store)
        if start_from:
            names = store.place(start_from).names()
            kept = (name for name in names if name.startswith((CHECKPOINTS, METRICS_FILE)))
            store.link(folder, {name: start_from / name for name in kept})
        with follow(
            lambda: store.place(folder).read(METRICS_FILE),
            tracking or TrackingSettings(),
            events=live[0].with_name(EVENTS) if live else None,
            key=folder.stem,
            parameters={
                "model": base.origin.uri,
                "dataset": prepared.report.dataset.uri,
                **resolved.values_of(TrainingSettings),
            },
        ):
            run_task(task, folder, where, store, run_id)
        require_unchanged([base, earlier], store, discard=folder)
        shutil.rmtree(folder / CHECKPOINTS, ignore_errors=True)
        (folder / _KEY_FILE).unlink(missing_ok=True)

    key = {
        "recipe": RECIPE,
        "model": base.origin.model_dump(),
        "data": store.hasher.hashes(prepared.folder),
        "settings": training_key(resolved, where)
        | ({"init_adapter": earlier.origin.fingerprint} if earlier else {}),
    }
    needs = [base.path, prepared.folder, adapter]
    trained = TrainedModel(store.entry("trainings", key, build, resume=True, needs=needs))
    for path in live:
        shutil.copyfile(trained.folder / METRICS_FILE, path)
    return trained


def _mention_unfinished(folder: Path, note: dict[str, Any], store: Store) -> None:
    """Say why an interrupted training is not continued, where its user may expect that it is."""
    is_new = not (folder / CHECKPOINTS).exists()
    for other, theirs in _interrupted(folder, note, store) if is_new else ():
        ours, others = note["settings"], theirs["settings"]
        changed = [name for name in ours | others if ours.get(name) != others.get(name)]
        what = ", ".join(changed) if theirs["data"] == note["data"] else "data"
        if what:
            log.info("Not continuing %s, which has other %s.", other, what)
    (folder / _KEY_FILE).write_text(json.dumps(note))


def _interrupted(
    folder: Path, note: dict[str, Any], store: Store
) -> list[tuple[Path, dict[str, Any]]]:
    """The other trainings of this model, dataset and output that stopped with a checkpoint."""
    found = []
    for path in folder.parent.glob(f"*/{_KEY_FILE}"):
        with contextlib.suppress(OSError, ValueError):
            other, theirs = path.parent, json.loads(path.read_bytes())
            is_related = all(theirs.get(n) == note[n] for n in ("model", "dataset", "output"))
            if is_related and (other / CHECKPOINTS).exists() and not store.is_busy(other):
                found.append((other, theirs))
    return found
