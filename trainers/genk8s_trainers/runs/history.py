"""The logged scalars of a whole run, read in step order with little memory."""

import itertools
import math
import operator
from collections.abc import Iterator
from typing import Any

from genk8s_trainers.runs.attempts import Attempt, AttemptRecord
from genk8s_trainers.store import Store

Row = dict[str, Any]


def read_history(store: Store, attempts: list[AttemptRecord], after: int = -1) -> Iterator[Row]:
    """One row for each logged step above `after`. Of steps that were trained twice, the later attempt's rows stand."""
    last_valid, limits = math.inf, []
    for record in reversed(attempts):
        if last_valid <= after:
            break
        limits.append((record.number, last_valid))
        if record.progress.start_step is not None:
            last_valid = min(last_valid, record.progress.start_step)
    rows = (
        row
        for number, limit in reversed(limits)
        for row in Attempt(store, number).history(after)
        if after < row["step"] <= limit
    )
    for _, of_one_step in itertools.groupby(rows, operator.itemgetter("step")):
        yield {name: value for row in of_one_step for name, value in row.items()}
