"""The number of steps, and the rows of each."""

from kfp_finetune.planning.resolve import resolve
from kfp_finetune.planning.schedule import Schedule
from kfp_finetune.settings import TrainingSettings


def test_every_epoch_has_every_row_once_in_a_new_order():
    schedule = Schedule(rows=10, batch_size=4, steps=6, eval_steps=4, peak_learning_rate=1, seed=0)

    first, second = (
        [i for s in steps for i in schedule.row_indices(s)] for steps in ((1, 2, 3), (4, 5, 6))
    )

    assert sorted(first) == sorted(second) == list(range(10))
    assert first != second
    assert [step for step in range(1, 7) if schedule.evaluates_after(step)] == [4, 6]
    assert all(0 < schedule.learning_rate(step) <= 1 for step in range(1, 7))


def test_max_steps_decides_over_epochs(data):
    report = data.report.model_copy(update={"train_rows": 100, "eval_rows": 10})

    by_epochs = resolve(TrainingSettings(epochs=2), report)
    by_steps = resolve(TrainingSettings(epochs=2, max_steps=1000), report)

    assert (by_epochs.max_steps, by_epochs.eval_steps) == (26, 2)
    assert (by_steps.max_steps, by_steps.eval_steps) == (1000, 50)
