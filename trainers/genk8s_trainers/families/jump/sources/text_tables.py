"""The numbers in a CSV or TSV file."""

import itertools
import logging
import math
import re
from collections.abc import Iterator, Sequence

import numpy as np

from genk8s_trainers.errors import UserError
from genk8s_trainers.families.jump.data_config import TableConfig
from genk8s_trainers.families.jump.sources.cells import COMMA, DOT, is_missing, is_number, is_quantity, marks_of, number
from genk8s_trainers.families.jump.sources.sheet import Row, Sheet
from genk8s_trainers.families.jump.sources.table import (
    CELLS_AT_ONCE,
    Matrix,
    Table,
    check_size,
    checked,
    chosen_columns,
    joined,
    label,
)

log = logging.getLogger(__name__)

_TOTAL_WORD = (
    r"(grand |sub-?)?total[es]?|total (result|général|general)|totaal|sum|"
    r"(gesamt|zwischen)?summe|(ins)?gesamt|gesamtergebnis"
)
_TOTAL = re.compile(rf"({_TOTAL_WORD}):?", re.IGNORECASE)
_MAYBE_TOTAL = re.compile(rf"({_TOTAL_WORD})\W.*|.*\s({_TOTAL_WORD}):?", re.IGNORECASE)
"""`Total sales` is a total below the last row, but `Total Recall` among the others is a film."""
_SPLIT_NUMBER = re.compile(r"\d+(,\d+)*")


def read_text_table(source: str, content: bytes, settings: TableConfig) -> Table:
    return _Reader(Sheet(source, content, settings), settings).read()


class _Reader:
    def __init__(self, sheet: Sheet, settings: TableConfig) -> None:
        self._sheet, self._settings = sheet, settings
        self._names, self._first = sheet.header()
        sample = [row for row in sheet.sample if row.number >= self._first]
        self._check_not_one_column(sample)
        names, holds = self._names or [""] * sheet.width, sheet.numeric_columns(sample)
        # A header of numbers alone, as pandas writes, cannot be told from a row with those values.
        has_word = any(
            not is_number(name) if name else held is not None for name, held in zip(names, holds, strict=True)
        )
        self._repeated_header = self._names if has_word else None
        chosen = chosen_columns(sheet.source, names, [numeric is not False for numeric in holds], settings)
        empty = self._empty_among({column for column in chosen if holds[column] is None})
        self._columns = [column for column in chosen if column not in empty] or chosen
        if sample and (named := [column for column in sorted(empty) if names[column]]):
            log.warning("Leaving out empty columns of %s, such as %s.", sheet.source, label(names, named[0]))
        self._labels = [column for column, numeric in enumerate(holds) if numeric is False or column == 0]

    def read(self) -> Table:
        mark, rows, blocks, count = self._decimal_mark(), self._rows(log_notes=True), [], 0
        while block := list(itertools.islice(rows, max(1, CELLS_AT_ONCE // len(self._columns)))):
            check_size(self._sheet.source, count := count + len(block), 0)
            blocks.append(self._numbers(block, mark))
        return Table(joined(self._sheet.source, blocks), self._names and [self._names[c] for c in self._columns])

    def _empty_among(self, columns: set[int]) -> set[int]:
        for row in self._sheet.rows():
            if not columns:
                break
            if row.number >= self._first and row.cells != self._repeated_header:
                columns = {column for column in columns if column >= len(row.cells) or not row.cells[column]}
        return columns

    def _rows(self, log_notes: bool = False) -> Iterator[Row]:
        """The chosen cells of each row of values. Notes and totals are passed over only below the last one."""
        sheet, notes, doubtful = self._sheet, list[Row](), list[Row]()
        for row in sheet.rows():
            cells = sheet.padded(row)
            if row.number < self._first or cells == self._repeated_header:
                continue
            labels = [cells[column] for column in self._labels] if sheet.width > 1 else []
            is_total = any(map(_TOTAL.fullmatch, labels))
            if is_total or (len(self._columns) > 1 and cells[0] and not any(cells[1:]) and not is_quantity(cells[0])):
                notes.append(row)
                continue
            if any(map(_MAYBE_TOTAL.fullmatch, labels)):
                (notes or doubtful).append(row)
                continue
            if notes:
                raise UserError(
                    f"{sheet.source}, row {notes[0].number}: {notes[0].filled[0][:40]!r} looks like a note or a total, "
                    "but values follow it. Remove that row, or complete it."
                )
            yield from map(self._chosen_cells, [*doubtful, row])
            doubtful.clear()
        if log_notes and (below := doubtful or notes):
            log.warning("Taking row %d of %s, and any below, for totals or notes.", below[0].number, sheet.source)

    def _chosen_cells(self, row: Row) -> Row:
        cells = self._sheet.padded(row)
        if any(cells[self._sheet.width :]):
            raise UserError(
                f"{self._sheet.source}, row {row.number}: it has more cells than the rows around it. "
                "Remove the extra ones, or put quotes around a cell that holds the separator."
            )
        return Row(row.number, [cells[column] for column in self._columns])

    def _numbers(self, block: Sequence[Row], mark: str) -> Matrix:
        cells = [cell for row in block for cell in row.cells]
        meanings = {cell: number(cell, mark) for cell in set(cells)}
        values = np.fromiter(map(meanings.__getitem__, cells), np.float64, len(cells)).reshape(len(block), -1)
        if words := {cell for cell, value in meanings.items() if math.isnan(value) and not is_missing(cell)}:
            row, column = divmod(next(at for at, cell in enumerate(cells) if cell in words), values.shape[1])
            cell = block[row].cells[column]
            fault = "has another decimal mark than the rest" if marks_of(cell) else "is not a number"
            raise UserError(
                f"{self._place(block[row], column)}: {cell[:40]!r} {fault}.\n"
                "Write a plain number, remove the row, or leave the column out with data.table.ignore."
            )
        return checked(values, lambda row, column: self._place(block[row], column))

    def _decimal_mark(self) -> str:
        """The first number that can be read in only one way decides."""
        if self._settings.decimal:
            return DOT if self._settings.decimal == "dot" else COMMA
        doubtful = None
        # Where commas or spaces part the cells, the writer's decimal mark is a dot.
        is_dot_likely = self._sheet.width > 1 and self._sheet.separator in (COMMA, " ")
        for row in self._rows():
            for column, cell in enumerate(row.cells):
                if DOT in cell or COMMA in cell:
                    if len(marks := marks_of(cell)) == 1:
                        return marks[0]
                    if marks and (COMMA in cell or not is_dot_likely):
                        doubtful = doubtful or f"{self._place(row, column)}: {cell!r}"
        if doubtful:
            raise UserError(
                f"{doubtful} could be thousands or a fraction.\n"
                "Name the decimal mark: add data.table.decimal=dot or data.table.decimal=comma."
            )
        return DOT

    def _check_not_one_column(self, sample: Sequence[Row]) -> None:
        """One column with decimal commas looks like two columns of whole numbers."""
        sheet = self._sheet
        if sheet.separator != COMMA or sheet.width != 2 or self._settings.separator or self._settings.decimal == "dot":
            return
        has_two_names = bool(self._names) and any(row.cells == self._names for row in sheet.sample)
        if sample and not has_two_names and all(_SPLIT_NUMBER.fullmatch(",".join(row.cells)) for row in sample):
            example = ",".join(sample[-1].cells)[:40]
            raise UserError(
                f"{sheet.source} could be two columns, or one with decimal commas, as in {example!r}.\n"
                "Add data.table.separator=comma for two, or data.table.separator=semicolon for one."
            )

    def _place(self, row: Row, column: int) -> str:
        return f"{self._sheet.source}, row {row.number}, {label(self._names, self._columns[column])}"
