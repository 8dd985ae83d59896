import pytest

from kfp_finetune.search import katib
from kfp_finetune.settings import SearchSettings


@pytest.mark.parametrize("algorithm", ["tpe", "cmaes", "bayesian"])
def test_the_ends_of_what_katib_is_given_are_the_ends_of_the_space(algorithm):
    space = {"learning_rate": "log(1e-5,1e-3)", "lora_dropout": "uniform(0,0.2)"}
    chosen = SearchSettings(search=space | {"system_prompt": ["a b", "$(c)"]}, algorithm=algorithm)
    given = [katib.parameter(name, each, algorithm) for name, each in chosen.space.items()]

    ends = [
        katib.values_of(
            {
                p["name"]: p["feasibleSpace"].get(end) or p["feasibleSpace"]["list"][at]
                for p in given
            },
            chosen,
        )
        for end, at in (("min", 0), ("max", -1))
    ]

    assert [list(each.values()) for each in ends] == [
        ["1e-05", "0", "a b"],
        ["0.001", "0.2", "$(c)"],
    ]
