"""Turn the columns of a CSV file, a workbook or a Parquet file into numbers."""

import re
from collections.abc import Callable
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray
from scipy import sparse

from genk8s_trainers.errors import UserError
from genk8s_trainers.families.jump.data_config import MARKS, JumpDataConfig
from genk8s_trainers.families.jump.sources.cells import COMMA, DOT, is_missing, is_quantity, marks_of, number
from genk8s_trainers.families.jump.sources.sheet import Sheet, is_text, read_sheet
from genk8s_trainers.families.jump.sources.table import Table, checked, chosen_columns, is_total, label, without_total

_CELLS_TO_JUDGE, _TOTALS_TO_CHECK = 500, 10
_TOTAL = r"(?i)total|totaal|\bsum\b|summe|gesamt|ergebnis"
_UNIT = re.compile(r"\s\D{1,4}$")


def read_table(source: str, content: bytes, settings: JumpDataConfig) -> Table:
    sheet = read_sheet(source, content, settings)
    names, is_numeric = sheet.names, list(map(_holds_numbers, sheet.columns))
    is_skipped = _rows_equal(sheet, [""] * len(is_numeric))
    # A repeat of the header is skipped, unless it is all numbers, as pandas writes it, and so may be values.
    if any(name and not marks_of(name) for name in names):
        is_skipped |= _rows_equal(sheet, names)
    if not len(rows := np.flatnonzero(~is_skipped)):
        raise UserError(f"{source} has no row of numbers. Check the file.")
    chosen = chosen_columns(source, names or [""] * len(is_numeric), is_numeric, settings.table)
    columns = [sheet.columns[at].take(rows) for at in chosen]

    def place(row: int, column: int) -> str:
        return f"{source}, row {sheet.row_numbers[rows[row]]}, {label(names, chosen[column])}"

    def describe(row: int, column: int) -> str:
        cell = str(columns[column][row].as_py())
        fault = "has another decimal mark than the rest" if marks_of(cell) else "is not a number"
        return "the value is missing" if is_missing(cell) else f"{cell[:40]!r} {fault}"

    mark = MARKS.get(settings.table.decimal or "") or _decimal_mark(columns, sheet.is_dot_likely, place)
    values = without_total(source, _sparse(columns, mark))
    # A row may equal the sum above it by chance. So one that is labelled as a total is reported, not dropped.
    labels = (column for column, holds in zip(sheet.columns, is_numeric, strict=True) if not holds)
    for text in (column.take(rows[: values.shape[0]]) for column in labels):
        for row in np.flatnonzero(pc.match_substring_regex(text, _TOTAL))[:_TOTALS_TO_CHECK]:
            if is_total(values[: row + 1], is_labelled=True):
                raise UserError(
                    f"{source}, row {sheet.row_numbers[rows[row]]}: {text[row].as_py()[:40]!r} holds the sums of the "
                    "rows above it. Remove the rows of totals, or change that label if it is a sample."
                )
    return Table(checked(values, place, describe), names and [names[column] for column in chosen])


def _holds_numbers(column: Any) -> bool:
    """Whether most cells are numbers.

    `$5` and `5 kg` count, so that they cause an error instead of a dropped column.
    """
    if not is_text(column):
        return True
    cells = column.filter(pc.not_equal(column, ""))[:_CELLS_TO_JUDGE].to_pylist()
    votes = {cell: 0 if is_missing(cell) else 1 if is_quantity(_UNIT.sub("", cell)) else -1 for cell in set(cells)}
    return bool(cells) and sum(map(votes.__getitem__, cells)) >= 0


def _rows_equal(sheet: Sheet, cells: list[str]) -> NDArray[np.bool_]:
    equal = np.ones(len(sheet.row_numbers), bool)
    for column, cell in zip(sheet.columns, cells, strict=True):
        equal &= np.asarray(pc.equal(column, cell)) if is_text(column) and equal.any() else False
    return equal


def _decimal_mark(columns: list[Any], is_dot_likely: bool, place: Callable[[int, int], str]) -> str:
    """Detect the decimal mark from the first number that can be read in only one way."""
    doubtful = None
    for at, column in enumerate(columns):
        for cell in (scalar.as_py() for scalar in (column.unique() if is_text(column) else ())):
            marks = marks_of(cell) if DOT in cell or COMMA in cell else []
            if len(marks) == 1:
                return marks[0]
            if marks and not doubtful and (COMMA in cell or not is_dot_likely):
                doubtful = f"{place(pc.index(column, cell).as_py(), at)}: {cell!r}"
    if doubtful:
        raise UserError(
            f"{doubtful} could be thousands or a fraction.\n"
            "Name the decimal mark: add data.table.decimal=dot or data.table.decimal=comma."
        )
    return DOT


def _sparse(columns: list[Any], mark: str) -> sparse.csr_array:
    """Parse the columns into a sparse matrix, with NaN where a cell holds no number."""
    parts = []
    for column in columns:
        if is_text(column):
            cells = column.unique()
            meanings = np.array([number(cell, mark) for cell in cells.to_pylist()])
            values = meanings[np.asarray(pc.index_in(column, cells))]
        else:
            values = np.asarray(column.cast(pa.float64(), safe=False))
        parts.append((values[rows := np.flatnonzero(values)], rows.astype(np.int32)))
    data, indices = map(np.concatenate, zip(*parts, strict=True))
    ends = np.cumsum([0, *(len(rows) for _, rows in parts)])
    return sparse.csc_array((data, indices, ends), shape=(len(columns[0]), len(columns))).tocsr()
