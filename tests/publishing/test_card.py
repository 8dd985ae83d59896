"""The model card's instructions."""

import json
import re

import pytest
from support.nights import night

from kfp_finetune.cli.commands import build_parser
from kfp_finetune.storage.versions import VersionHistory


@pytest.mark.parametrize("export", ["both", "adapter"])
def test_the_cards_python_gives_the_answer_that_was_measured(
    model, dataset, monkeypatch, capsys, export
):
    night(model, dataset, export=export, max_steps=60, generate_samples=4, lora_rank=24)
    monkeypatch.chdir(folder := VersionHistory("colours").folder(1))
    card = (folder / "README.md").read_text()
    rows = map(json.loads, (folder / "predictions.jsonl").read_text().splitlines())
    row = next(each for each in rows if each["answer"] and "[...]" not in each["answer"])
    code = re.search(r"(?s)```python\n(.*?)```", card)[1]
    capsys.readouterr()

    exec(code.replace("Your question", row["prompt"]).replace("BASE_MODEL", str(model)), {})

    assert capsys.readouterr().out.strip() == row["answer"]
    if export == "adapter":
        assert "--max-lora-rank 32 --lora-modules colours=./adapter" in card
    else:
        command = re.search("kfp-finetune (export .*)", card)[1]
        assert build_parser().parse_args(command.split()).model == "./model"
