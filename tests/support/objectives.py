"""Small datasets for each objective, which the tiny model can learn from."""

from kfp_finetune.data import prepare_dataset
from kfp_finetune.settings import DataSettings
from support import tiny

GRADER = """
def letters(answer, **others):
    return sum(map(str.isalpha, answer)) / max(1, len(answer))
"""


def pair_rows(count=48):
    return [
        {"prompt": row["prompt"], "chosen": row["completion"], "rejected": "no" + "!" * (i % 5)}
        for i, row in enumerate(tiny.colour_rows(count))
    ]


def labelled_rows(count=48):
    return [
        {"prompt": row["prompt"], "completion": row["chosen" if i % 5 < 3 else "rejected"]}
        | {"label": i % 5 < 3}
        for i, row in enumerate(pair_rows(count))
    ]


def rows_for(objective, count=48):
    if objective == "grpo":
        return [{"prompt": row["prompt"]} for row in tiny.colour_rows(count)]
    return {"kto": labelled_rows, "distill": tiny.colour_rows}.get(objective, pair_rows)(count)


def prepared(objective, model, folder, store=None, rows=None, **settings):
    path = tiny.write_jsonl(folder / f"{objective}.jsonl", rows or rows_for(objective))
    chosen = DataSettings(**{"training_objective": objective, "eval_fraction": 0.25} | settings)
    return prepare_dataset(path, model, chosen, store=store)


def make_teacher(folder):
    """Wider than the student, and with embeddings that are padded to another size."""
    return tiny.make_model(folder, hidden_size=48, vocab_size=tiny.VOCABULARY + 8)


def needs(objective, folder):
    """The settings without which an objective cannot run."""
    if objective == "distill":
        teacher = folder / "teacher"
        return {"teacher": str(teacher if teacher.exists() else make_teacher(teacher))}
    if objective == "grpo":
        (folder / "grader.py").write_text(GRADER)
        return {"grader": f"{folder}/grader.py:letters", "group_size": 4, "max_new_tokens": 6}
    return {}
