"""From a training's settings to the objective that its loop follows."""

from kfp_finetune.data import PreparedData
from kfp_finetune.engine.objective import Objective, Supervised
from kfp_finetune.metrics.metric import Metric
from kfp_finetune.metrics.transcriber import Transcriber
from kfp_finetune.objectives.distillation import Distillation
from kfp_finetune.objectives.grpo import Grpo
from kfp_finetune.objectives.preference import Preference, PreferenceLoss
from kfp_finetune.planning.schedule import Schedule
from kfp_finetune.settings.objectives import PREFERENCES
from kfp_finetune.storage import Store
from kfp_finetune.tasks.specs import TrainTask


def objective_for(
    task: TrainTask, data: PreparedData, schedule: Schedule, store: Store
) -> Objective:
    """Build the objective that some data was prepared for, under resolved settings."""
    settings, report = task.settings, data.report
    if report.objective in PREFERENCES:
        assert settings.beta
        loss = PreferenceLoss(
            name=report.objective,
            beta=settings.beta,
            sft_weight=settings.sft_weight,
            good_share=report.good_rows / report.train_rows,
        )
        return Preference(data, schedule, loss, task.scores)
    if report.objective == "distill":
        assert task.scores
        return Distillation(data, schedule, task.scores, settings.sft_weight)
    if report.objective == "grpo":
        grader = Metric(settings.grader, store)
        grader.require_grader()
        transcriber = Transcriber(task.base.path, report, task.tokens)
        return Grpo(data, schedule, settings, grader, transcriber, task.answering.max_new_tokens)
    return Supervised(data, schedule)
