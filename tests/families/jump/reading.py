"""A user's files, read as `prepare` reads them."""

import numpy as np

from genk8s_trainers.data import Source
from genk8s_trainers.families.jump import FAMILY
from genk8s_trainers.families.jump.prepare import JumpPreparer


def read(path, *overrides):
    """What is known of the data, and all of their samples."""
    preparer = JumpPreparer(FAMILY.resolve("tiny", None, overrides).data)
    records = [record for item in preparer.items(Source(str(path))) for record in preparer.load(item)]
    info = preparer.info()
    if info["form"] == "images":
        return info, np.stack([value for record in records for value in record.values()])
    rows = np.zeros((len(records), *info["shape"]))
    for row, record in zip(rows, records, strict=True):
        row[record["columns"]] = record["values"]
    return info, rows
