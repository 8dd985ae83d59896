"""A pipeline's form: its fields, the field `settings`, and a site's defaults."""

import json
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from kfp_finetune.errors import SettingsError
from kfp_finetune.settings import Settings, parameters
from kfp_finetune.settings.form import FORM_FIELDS, Form, compiled_in, filled_in, site_defaults

INPUTS = {"model": "hf://org/m", "dataset": "hf://org/d"}
EDITED = re.compile(r"\$\$|\$\(|\{\{|\[\[[A-Z]|python3|/kfp-workspace")
PIECES = ["$", "(", "{", "[", "RunUUID", "python3", "/kfp-workspace", "%24", "\\", '"', "é"]


def read(site=None, settings=None, **changed):
    """As the first step gets it: every field has a value."""
    fields = {name: parameters.default_of(name, site) for name in FORM_FIELDS} | INPUTS | changed
    return Form.filled(json.dumps(site or {}), fields, settings or {}).settings()


def test_a_changed_field_and_settings_win_over_a_sites_defaults():
    site = {"method": "qlora", "epochs": 5, "num_nodes": 2, "lora_rank": 64, "queue": "big"}

    chosen = read(site, {"epochs": 7, "lora_rank": 4}, method="lora")

    found = (chosen.method, chosen.epochs, chosen.num_nodes, chosen.lora_rank, chosen.queue)
    assert found == ("lora", 7, 2, 4, "big")


def test_a_name_in_both_its_field_and_settings_is_refused_unless_they_agree():
    assert read(None, {"learning_rate": 0.001}, learning_rate="1e-3").learning_rate == 0.001
    with pytest.raises(SettingsError, match="learning_rate has one value in its own field"):
        read(None, {"learning_rate": 0.01}, learning_rate="1e-3")


def test_settings_takes_values_as_a_config_file_has_them_though_kfp_makes_floats_of_them():
    typed = {"max_steps": 300.0, "cpu": 8.0, "env": {"OMP": 1.0}, "eval_steps": None}

    chosen = read(None, typed | {"lora_targets": ["q_proj", "v_proj"], "publish": False})

    assert (chosen.max_steps, chosen.cpu, chosen.env) == (300, "8", {"OMP": "1"})
    assert (chosen.eval_steps, chosen.lora_targets, chosen.publish) == (
        None,
        "q_proj,v_proj",
        False,
    )


def test_settings_refuses_an_unknown_name_and_what_must_be_compiled_in():
    assert read({"pvc_name": "team"}, {"pvc_name": "team"}).pvc_name == "team"
    with pytest.raises(SettingsError, match="Did you mean lora_rank"):
        read(None, {"lora_rnak": 4})
    with pytest.raises(SettingsError, match="kfp-finetune compile --pvc-name"):
        read(None, {"pvc_name": "team"})


@pytest.mark.parametrize(
    "wrong",
    [{"learning_rate": [1e-4, 1e-3]}, {"system_prompt": ["a"]}, {"system_prompt": {"a": 1}}],
)
def test_a_list_or_a_mapping_where_one_value_belongs_is_refused(wrong):
    with pytest.raises(SettingsError, match=f"{min(wrong)} is "):
        read(None, wrong)


def test_a_sites_defaults_that_a_run_has_no_use_for_do_not_stand_in_its_way():
    site = site_defaults({"lora_rank": "32", "max_trials": "20"})

    assert read(site, method="full").is_default("lora_rank")
    assert read(site).is_default("max_trials")
    assert read(site, {"search": "seed=0,1"}).max_trials == 20


@given(st.lists(st.sampled_from(PIECES), min_size=1, max_size=8).map("".join))
def test_any_text_reaches_the_step_as_it_was_and_holds_nothing_that_kfp_edits(text):
    sent = Settings(**INPUTS, system_prompt=text, image=text, env={"A": text}, pvc_name="team")

    arguments = filled_in(sent, [*FORM_FIELDS, "settings"])
    as_json = parameters.protected_json(sent.model_dump())

    assert not EDITED.search(json.dumps(arguments) + as_json)
    assert read(compiled_in(sent), **arguments) == sent == Settings(**json.loads(as_json))
