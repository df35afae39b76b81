"""A sparse table, and what every reader of one checks: its size, its values, and which columns are ids or dates."""

import dataclasses
import gzip
import io
import logging
import re
import zlib
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from genk8s_trainers.data import BrokenItem, SourceFile
from genk8s_trainers.data.files import MAX_FILE_BYTES
from genk8s_trainers.errors import UserError, unknown
from genk8s_trainers.families.jump.data_config import TableConfig

log = logging.getLogger(__name__)

Matrix: TypeAlias = Any
"""A `scipy.sparse.csr_array`."""

MAX_ROWS, MAX_COLUMNS, MAX_VALUE = 50_000_000, 1_000_000, 1e15
MAX_UNPACKED_BYTES = 4 * 2**30
CELLS_AT_ONCE = 2**18

_ID = re.compile(r"(?i:(.*[\W_])?(id|uuid)|id[\W_].*)|.*[a-z]I[dD]")
_COUNTER = re.compile(r"|#|index|idx|key|no\.?|nr\.?|row", re.IGNORECASE)
_PANDAS_INDEX = re.compile(r"unnamed: 0(\.\d+)?|__index_level_\d+__", re.IGNORECASE)
_DATE_WORD = "(date|datum|fecha|timestamp)(time)?|time|ts|day|week|month|year|period"
_DATE = re.compile(rf"(?i:(.*[\W_])?({_DATE_WORD})([\W_].*)?|.*_at)|.*[a-z](Date|Time|At)")
# 202401, 20240131 with or without a time, and Unix time in seconds or finer.
_DATE_DIGITS = re.compile(r"(19|20)\d\d(0[1-9]|1[0-2])([0-3]\d(\d\d){0,3})?|1[2-9]\d{8}(\d{3}){0,3}")
_FIRST_YEAR, _SPREADSHEET_DAYS = 1800, (30_000, 60_000)
_FEWEST_RUNNING = 8
_FEWEST_SUMMED_ROWS, _FEWEST_SUMMED_VALUES = 5, 3


@dataclasses.dataclass
class Table:
    values: Matrix
    names: list[str]
    """Empty if the columns have none."""


def content_of(file: SourceFile) -> bytes:
    try:
        content = file.read()
        if content.startswith(b"\x1f\x8b"):
            content = gzip.GzipFile(fileobj=io.BytesIO(content)).read(MAX_FILE_BYTES + 1)
            if len(content) > MAX_FILE_BYTES:
                raise BrokenItem(f"it unpacks to over {MAX_FILE_BYTES // 2**30} GiB")
    except BrokenItem as error:
        raise UserError(f"Cannot use {file.name}: {error}. Replace it, or split it if it is too large.") from None
    except (OSError, EOFError, zlib.error):
        raise damaged(file.name, "gzip") from None
    return content


def damaged(source: str, kind: str) -> UserError:
    return UserError(f"{source} is not a whole {kind} file. Copy or download it again.")


def check_size(source: str, rows: int, columns: int) -> None:
    if rows > MAX_ROWS or columns > MAX_COLUMNS:
        raise UserError(f"{source} has over {MAX_ROWS:,} rows or {MAX_COLUMNS:,} columns. Take a part of it.")


def check_unpacked_size(source: str, size: int) -> None:
    if size > MAX_UNPACKED_BYTES:
        raise UserError(f"{source} unpacks to over {MAX_UNPACKED_BYTES // 2**30} GiB. Split it into several files.")


def label(names: Sequence[str], column: int) -> str:
    return f"column {column + 1}" + (f" ({names[column][:40]!r})" if names and names[column] else "")


def checked(
    values: NDArray[Any] | Matrix,
    place: Callable[[int, int], str],
    describe: Callable[[int, int], str] = lambda row, column: "the value is missing",
) -> Matrix:
    """Check that all values are in range, and return them as sparse float64.

    For an error message, `place` describes a row and a column, and `describe` says why the value there is NaN.
    """
    matrix = sparse.csr_array(values.astype(np.float64))
    matrix.sum_duplicates()
    matrix.eliminate_zeros()
    if len(wrong := np.flatnonzero(~((matrix.data >= 0) & (matrix.data <= MAX_VALUE)))):
        value, column = matrix.data[wrong[0]], int(matrix.indices[wrong[0]])
        row = int(np.searchsorted(matrix.indptr, wrong[0], "right")) - 1
        fault = f"the value is {value:g}, {'below 0' if value < 0 else 'too large'}"
        raise UserError(
            f"{place(row, column)}: {describe(row, column) if np.isnan(value) else fault}.\n"
            f"Give a plain number from 0 to {MAX_VALUE:g}, remove the row, "
            "or leave the column out with data.table.ignore."
        )
    return matrix


def chosen_columns(source: str, names: Sequence[str], is_numeric: Sequence[bool], settings: TableConfig) -> list[int]:
    """Choose the columns that hold numbers or are in `data.table.keep`, except those in `data.table.ignore`."""
    names = [name or f"column_{column + 1}" for column, name in enumerate(names)]
    for name in {*settings.ignore, *settings.keep} - set(names):
        raise unknown("column", name, names, f"Correct data.table.ignore or data.table.keep; {source} lacks it.")
    wanted = [column for column, name in enumerate(names) if name not in settings.ignore]
    chosen = [column for column in wanted if is_numeric[column] or names[column] in settings.keep]
    if not chosen:
        raise UserError(
            f"{source} has no column of numbers, only {_listed(names)}.\n"
            "If one holds documents, add data.text.column=NAME; otherwise check data.table.separator."
        )
    if len(chosen) < len(wanted):
        left_out = (names[column] for column in sorted(set(wanted) - set(chosen)))
        log.warning("Leaving out %s of %s: text, dates or nothing.", _listed(left_out), source)
    return chosen


def is_total(values: Matrix, is_labelled: bool = False) -> bool:
    """Whether the last row is a total. Half of the columns must add up, since ids and ratios never do."""
    fewest_rows, fewest_values = (2, 2) if is_labelled else (_FEWEST_SUMMED_ROWS, _FEWEST_SUMMED_VALUES)
    if values.shape[0] <= fewest_rows:
        return False
    above, last = values[:-1], values[-1:].toarray().ravel()
    telling = (np.bincount(above.indices, minlength=len(last)) >= fewest_values) & ~np.isnan(last)
    # The tolerance is loose because a spreadsheet saves its numbers rounded.
    are_sums = np.isclose(last, above.sum(axis=0), rtol=1e-3, atol=0)[telling]
    return bool(are_sums.any() and are_sums.mean() >= 0.5)


def without_total(source: str, values: Matrix) -> Matrix:
    if not is_total(values):
        return values
    log.warning("Leaving out the last row of %s, which holds the sums of the others.", source)
    return values[:-1]


def check_no_dates(source: str, table: Table, settings: TableConfig) -> None:
    """A date may be written as a number: 2024, 20240131, Unix time, or a spreadsheet's count of days."""
    for column in np.flatnonzero(table.values.min(axis=0).toarray().ravel() >= _FIRST_YEAR):
        name = (table.names and table.names[column]) or f"column_{column + 1}"
        values = table.values[:1000, [column]].toarray().ravel()
        low, high = _SPREADSHEET_DAYS
        is_sorted = values.tolist() in (sorted(values), sorted(values, reverse=True))
        are_days = is_sorted and low < values.min() <= values.max() < high
        are_digits = all(_DATE_DIGITS.fullmatch(f"{value:.0f}") for value in values)
        is_date = _DATE.fullmatch(name) or are_digits or (are_days and len(set(values)) >= _FEWEST_RUNNING)
        if is_date and name not in settings.keep:
            raise UserError(
                f"The column {name[:40]!r} of {source} looks like dates or times, such as {values[0]:.15g}.\n"
                "Leave it out with data.table.ignore=NAME, or train on it with data.table.keep=NAME."
            )


def without_ids(source: str, table: Table, settings: TableConfig, lengths: Sequence[int]) -> Table:
    """Drop the id columns. `lengths` are the row counts of the joined files, as ids may start again in each."""
    width, ids = table.values.shape[1], []
    if width == 1:
        return table
    names = table.names or [f"column_{column + 1}" for column in range(width)]
    for column, name in enumerate(names):
        is_index = bool(_PANDAS_INDEX.fullmatch(name))
        is_named = is_index or bool(_ID.fullmatch(name) or _COUNTER.fullmatch(name))
        if not (is_named or column in (0, width - 1)) or (name or f"column_{column + 1}") in settings.keep:
            continue
        values = table.values[:, [column]].toarray().ravel()
        parts = np.split(values, np.cumsum(lengths)[:-1])
        # Without a name to go by, a column that starts again within a file may be the hour or the month.
        is_running = _counts_up(values) and (is_named or all((np.diff(part) == 1).all() for part in parts))
        if is_index or is_running or (is_named and all(len(np.unique(part)) == len(part) for part in parts)):
            ids.append(column)
        elif _ID.fullmatch(name):
            raise UserError(
                f"The column {name[:40]!r} of {source} is named like an id, but its values repeat.\n"
                "Leave it out with data.table.ignore=NAME, or train on it with data.table.keep=NAME."
            )
    if not ids:
        return table
    if len(ids) == width:
        raise UserError(f"All columns of {source} look like ids. Name those to train on in data.table.keep.")
    log.warning("Leaving out the ids in %s of %s; data.table.keep keeps them.", _listed(names[c] for c in ids), source)
    kept = np.setdiff1d(np.arange(width), ids)
    return Table(table.values[:, kept], table.names and [names[column] for column in kept])


def _counts_up(values: NDArray[np.float64]) -> bool:
    """Whether the values count up by 1, in long runs from the same start, as ids do in tables that were stacked."""
    starts = values[np.flatnonzero(np.diff(values) != 1) + 1]
    return len(values) >= _FEWEST_RUNNING * (len(starts) + 1) and bool((starts == values[0]).all())


def joined(source: str, blocks: Sequence[Matrix]) -> Matrix:
    if not sum(block.shape[0] for block in blocks):
        raise UserError(f"{source} has no row of numbers. Check the file.")
    return sparse.vstack(blocks, format="csr")


def _listed(names: Iterable[str]) -> str:
    shown = [repr(name[:40]) for name in names]
    return ", ".join(shown[:6]) + (f" and {len(shown) - 6} more" if len(shown) > 6 else "")
