import math

import pytest

from genk8s_trainers.config.schema import CheckpointConfig
from genk8s_trainers.engine.save_stats import SaveStats


@pytest.mark.parametrize(
    ("setting", "copy_seconds", "interval"),
    [(None, 0.01, 60), (None, 3, 300), (5, 3, 5), (900, 0, 900), (0, 1, math.inf)],
)
def test_timed_saves_cost_under_one_percent_unless_the_user_sets_their_interval(setting, copy_seconds, interval):
    stats = SaveStats(job_has_saved=True, copy_seconds=copy_seconds)
    assert stats.interval(CheckpointConfig(every_seconds=setting), is_busy=False) == interval
