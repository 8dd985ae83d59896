"""Reporting a training's progress: ``metrics.jsonl`` for programs, and log lines for people."""

import json
import math
import os
import time
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from statistics import fmean

from kfp_finetune.core.logs import duration, gigabytes, log
from kfp_finetune.engine.devices import peak_memory
from kfp_finetune.engine.meter import Meter
from kfp_finetune.planning.schedule import Schedule
from kfp_finetune.records import Speed
from kfp_finetune.settings.metrics import PREFERENCE_ACCURACY, REWARD
from kfp_finetune.storage.places import Place

SECONDS_BETWEEN_LINES = 10
_LOGGED = ("loss", PREFERENCE_ACCURACY, REWARD)


class Progress:
    """Appends every step and evaluation to some files as it happens.

    The first file is the training's own, and the others are live copies. If the first is on a disk
    that does not outlast the job, it is uploaded to ``backup`` with every checkpoint.
    """

    def __init__(
        self,
        schedule: Schedule,
        meter: Meter,
        files: Sequence[Path],
        backup: Place | None = None,
        start: str = "base model",
    ) -> None:
        """``start`` is what the log calls the weights before the first step."""
        self._start = start
        self._schedule = schedule
        self._meter = meter
        self._files = files
        self._backup = backup
        self._unreported: list[dict[str, float]] = []
        self._last_line = -float("inf")
        self._steps = 0
        self._timed: Counter[str] = Counter()
        self._step_seconds = self._eval_seconds = 0.0
        self.bytes_written = 0

    def start(self, kept_bytes: int) -> None:
        """Cut the files back to their length at a checkpoint, since later steps are done again."""
        kept = b""
        if self._backup:
            self._files[0].write_bytes(self._backup.read(self._files[0].name) or b"")
        if kept_bytes and self._files and self._files[0].exists():
            kept = self._files[0].read_bytes()[:kept_bytes]
        kept = kept[: kept.rfind(b"\n") + 1]
        self.bytes_written = len(kept)
        for path in self._files[1:]:
            path.write_bytes(kept)
        for path in self._files[:1]:
            path.touch()
            os.truncate(path, len(kept))

    def persist(self) -> int:
        """Back up the metrics for a checkpoint, and return their length in bytes."""
        if self._backup:
            self._backup.write(self._files[0].name, self._files[0].read_bytes())
        return self.bytes_written

    def step(
        self,
        step: int,
        *,
        loss: float,
        grad_norm: float,
        metrics: Mapping[str, float],
        tokens: int,
        computed: tuple[float, float],
        seconds: float,
    ) -> None:
        """Record an optimiser step.

        ``metrics`` are the objective's figures beside its loss. ``tokens`` counts every row in
        full, and ``computed`` is ``Replica.step_size``.
        """
        schedule = self._schedule
        record = {
            "step": step,
            "loss": loss,
            **metrics,
            "learning_rate": schedule.learning_rate(step),
            "grad_norm": grad_norm,
            "epoch": schedule.epoch(step),
            "tokens": tokens,
            "seconds": seconds,
        }
        self._append(record)
        record["at_peak"] = self._meter.seconds_at_peak(*computed)
        self._unreported.append(record)
        if self._steps == 1:  # The first step allocates and compiles.
            self._timed.clear()
        self._timed.update(record)
        self._steps += 1
        self._step_seconds += seconds
        if time.monotonic() - self._last_line >= SECONDS_BETWEEN_LINES or step == schedule.steps:
            self._report(step)

    def speed(self) -> Speed | None:
        """Sum up the steps that this process has done, with the peak memory of this rank."""
        if not self._timed:
            return None
        return Speed(
            tokens_per_second=self._timed["tokens"] / self._timed["seconds"],
            share_of_peak=self._timed["at_peak"] / self._timed["seconds"],
            peak_bytes=peak_memory(self._meter.device),
        )

    def evaluation(
        self, step: int, figures: Mapping[str, float], *, is_best: bool, seconds: float
    ) -> None:
        """Record an evaluation: its loss, and any other figures."""
        named = {f"eval_{name}": value for name, value in figures.items()}
        self._append({"step": step, **named, "seconds": seconds})
        self._eval_seconds = seconds
        note = f"  ({self._start})" if step == 0 else "  (best so far)" if is_best else ""
        shown = "  ".join(f"{name} {value:.4f}" for name, value in figures.items())
        log.info("%s  held-out %s%s", self._label(step), shown, note)

    def _report(self, step: int) -> None:
        """Log one line that sums up the steps since the previous line."""
        records = self._unreported
        tokens, at_peak, seconds = (
            sum(record[name] for record in records) for name in ("tokens", "at_peak", "seconds")
        )
        shown = {name: [each[name] for each in records if name in each] for name in _LOGGED}
        schedule = self._schedule
        all_evaluations = math.ceil(schedule.steps / schedule.eval_steps)
        evaluations_left = all_evaluations - (step - 1) // schedule.eval_steps
        left = (schedule.steps - step) * self._step_seconds / self._steps
        log.info(
            "%s  %s  %s tokens/s  %s of peak  %s  %s left",
            self._label(step),
            "  ".join(f"{name} {fmean(values):.4f}" for name, values in shown.items() if values),
            f"{tokens / seconds:,.0f}",
            f"{at_peak / seconds:.0%}",
            gigabytes(peak_memory(self._meter.device)),
            duration(left + evaluations_left * self._eval_seconds),
        )
        self._unreported = []
        self._last_line = time.monotonic()

    def _label(self, step: int) -> str:
        return f"step {step:>{len(str(self._schedule.steps))}}/{self._schedule.steps}"

    def _append(self, record: dict[str, float]) -> None:
        line = json.dumps(record).encode() + b"\n"
        self.bytes_written += len(line)
        for path in self._files:
            with path.open("ab") as file:
                file.write(line)
