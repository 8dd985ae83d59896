"""The short help, and the suggestions for other tools' names."""

import re

import pytest

from kfp_finetune.cli import main
from kfp_finetune.cli.help import _USUAL
from kfp_finetune.errors import SettingsError
from kfp_finetune.settings import Settings
from kfp_finetune.settings.other_tools import NOT_NEEDED, OTHER_NAMES

FLAGS = {f"--{name.replace('_', '-')}" for name in Settings.model_fields}


def printed(capsys, *arguments):
    with pytest.raises(SystemExit):
        main(list(arguments))
    return capsys.readouterr().out


def test_the_help_of_run_fits_two_screens_and_help_all_has_the_rest(capsys):
    short = printed(capsys, "run", "--help").splitlines()

    assert len(short) <= 48
    assert max(map(len, short)) <= 80
    assert set(re.findall(r"--[\w-]+", printed(capsys, "tune", "--help-all"))) >= FLAGS
    assert {flag.split()[0] for section in _USUAL.values() for flag in section} <= FLAGS
    assert "--cron" in printed(capsys, "schedule", "--help")


def test_other_tools_names_lead_to_settings_and_are_none_themselves():
    assert set(OTHER_NAMES.values()) <= Settings.model_fields.keys()
    assert Settings.model_fields.keys().isdisjoint({*OTHER_NAMES, *NOT_NEEDED})


def test_a_flag_a_keyword_and_every_key_of_a_file_get_a_suggestion(capsys, tmp_path):
    config = tmp_path / "axolotl.yaml"
    config.write_text("base_model: org/name\nmicro_batch_size: 2\nsample_packing: true\n")

    assert main(["run", "--lr", "1e-4"]) == main(["run", "--config", str(config)]) == 2

    flag, *lines = capsys.readouterr().err.splitlines()
    assert flag.endswith("Did you mean --learning-rate?")
    assert [line.partition(".yaml, ")[2] for line in lines] == [
        "line 1: There is no setting base_model. Did you mean model?",
        "line 2: There is no setting micro_batch_size. Did you mean batch_size? It counts the rows "
        "of a step on all GPUs.",
        "line 3: There is no setting sample_packing. Leave it out: no row is padded.",
    ]
    with pytest.raises(SettingsError, match="Did you mean epochs"):
        Settings(model="m", dataset="d", n_epochs=2)
