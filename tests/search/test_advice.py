import pytest

from kfp_finetune.search.advice import edge_of
from kfp_finetune.settings.search import Dimension


@pytest.mark.parametrize(
    ("space", "value", "edge"),
    [
        ("log(1e-5,1e-3)", "1.2e-5", "lower"),
        ("log(1e-5,1e-3)", "5e-5", ""),
        ("log(1e-5,1e-3)", "7e-4", "upper"),
        ("int(4,64)", "4", "lower"),
        ("uniform(0,0.2)", "0.001", ""),
        ("32,8,16", "8", "lower"),
        ("32,8,16", "16", ""),
        ("8,16", "16", ""),
        ("lora,dora,full", "full", ""),
    ],
)
def test_an_edge_is_one_beyond_which_there_is_more_to_try(space, value, edge):
    assert edge_of(Dimension.parse("setting", space), value) == edge
