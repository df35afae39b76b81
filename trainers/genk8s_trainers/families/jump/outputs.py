"""Drawn rows in the user's terms: a CSV with their column names, top words, and histograms over the data."""

import csv
import io
from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from genk8s_trainers.families.jump.metadata import DOCUMENTS, TABLE, DataMetadata
from genk8s_trainers.families.jump.sources.table import Matrix
from genk8s_trainers.families.jump.statistics import Values, shares_not_zero, sums
from genk8s_trainers.viz.charts import Histogram

_FORMULA_STARTS = ("=", "+", "-", "@", "\uff1d", "\uff0b", "\uff0d", "\uff20")
_SHOWN_COLUMNS = 6
_ROWS_AT_ONCE = 1024


def in_users_units(x: NDArray[np.float32], metadata: DataMetadata, ranges: NDArray[np.float32] | None = None) -> Matrix:
    """Convert samples to the data's units, clip them to the data's bounds, and round the integer columns.

    `ranges` holds each column's least and greatest value, as [2, columns].
    """
    values = x * np.array(metadata.scales or 1, np.float32)
    values = values.clip(-np.inf if metadata.floor is None else metadata.floor, metadata.ceiling)
    values = values if ranges is None else values.clip(*ranges)
    # A predicted rate is never exactly 0, so a few stray jumps occur. Set values below half the smallest real one to 0.
    values[np.abs(values) < np.array(metadata.gaps or 0) / 2] = 0
    return sparse.csr_array(np.where(metadata.whole or False, values.round(), values))


def as_text(name: str) -> str:
    """Guard against CSV injection: a spreadsheet runs a cell that starts like a formula, unless an apostrophe comes
    first.
    """
    return f"'{name}" if name.lstrip().startswith(_FORMULA_STARTS) or name.startswith(("\t", "\r")) else name


def as_csv(rows: Matrix, metadata: DataMetadata, numbers: Sequence[int]) -> bytes:
    """Write a table with its own columns.

    Documents and ratings are mostly 0, so they get one line per non-zero value.
    """
    file = io.StringIO()
    writer = csv.writer(file)
    names = [as_text(metadata.name(column)) for column in range(rows.shape[1])]
    if metadata.form == TABLE:
        writer.writerow(names)
        for first in range(0, rows.shape[0], _ROWS_AT_ONCE):
            writer.writerows(map(_number, row) for row in rows[first : first + _ROWS_AT_ONCE].toarray().tolist())
    else:
        writer.writerow(("document", "word", "value") if metadata.form == DOCUMENTS else ("user", "movie", "rating"))
        for number, entries in zip(numbers, _entries(rows), strict=True):
            writer.writerows((number, names[column], _number(value)) for column, value in entries)
    return file.getvalue().encode()


def top_words(rows: Matrix, metadata: DataMetadata, numbers: Sequence[int], count: int) -> bytes:
    """A line for each document, with its strongest word first."""
    lines = []
    for number, entries in zip(numbers, _entries(rows), strict=True):
        strongest = sorted(entries, key=lambda entry: -entry[1])[:count]
        words = ", ".join(f"{metadata.name(column)} ({value:.3g})" for column, value in strongest)
        lines.append(f"{number}: {words or '(empty)'}\n")
    return "".join(lines).encode()


def histograms(
    real: Matrix, drawn: Matrix, metadata: DataMetadata, curve: Callable[[Values], Values] | None
) -> list[Histogram]:
    panels = []
    if metadata.form == TABLE:
        varying = np.flatnonzero(real.max(axis=0).toarray() > real.min(axis=0).toarray())
        varying = varying if len(varying) else np.arange(1)
        for column in varying[np.linspace(0, len(varying) - 1, min(len(varying), _SHOWN_COLUMNS)).astype(int)]:
            data, samples = (rows[:, [column]].toarray().ravel() for rows in (real, drawn))
            panels.append(Histogram(metadata.name(column), data, samples, curve))
    if real.shape[1] > 1:
        panels.append(Histogram("Sum of a row", sums(real, 1), sums(drawn, 1)))
        counts = (np.round(shares_not_zero(rows) * real.shape[1]) for rows in (real, drawn))
        panels.append(Histogram("Values above 0 in a row", next(counts), next(counts)))
    return panels


def _entries(rows: Matrix) -> Iterator[Iterable[tuple[int, float]]]:
    for start, end in zip(rows.indptr[:-1], rows.indptr[1:], strict=True):
        yield zip(rows.indices[start:end].tolist(), rows.data[start:end].tolist(), strict=True)


def _number(value: float) -> str:
    return str(int(value)) if value.is_integer() else f"{value:.7g}"
