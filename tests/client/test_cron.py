"""Translating a Unix cron line into KFP's."""

import pytest

from kfp_finetune.client.cron import kfp_cron
from kfp_finetune.errors import (
    SettingsError,
)


@pytest.mark.parametrize(
    ("unix", "kfp"),
    [
        ("0 2 * * *", "0 0 2 * * *"),
        ("*/15 1-3 1 JAN */2", "0 */15 1-3 1 jan */2"),
        ("0 2 * * 5-7", "0 0 2 * * 0,5,6"),
        ("0 2 * * fri-sun", "0 0 2 * * 0,5,6"),
        ("30 0 2 * * mon", "30 0 2 * * 1"),
    ],
)
def test_a_cron_line_means_what_it_does_in_unix(unix, kfp):
    assert kfp_cron(unix) == kfp


@pytest.mark.parametrize("cron", ["nightly", "0 24 * * *", "0 2 0 * *", "*/0 * * * *", "0 2 * * 8"])
def test_a_wrong_cron_line_is_refused(cron):
    with pytest.raises(SettingsError, match="cron"):
        kfp_cron(cron)
