"""The rows of a text table as a spreadsheet saves it: its encoding, separator, title and header."""

import codecs
import collections
import csv
import io
import itertools
import json
import logging
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from genk8s_trainers.errors import UserError
from genk8s_trainers.families.jump.data_config import SEPARATORS, TableConfig
from genk8s_trainers.families.jump.sources.cells import is_missing, is_number, is_quantity
from genk8s_trainers.families.jump.sources.table import CELLS_AT_ONCE, check_size, damaged

log = logging.getLogger(__name__)

_SAMPLE_ROWS, _FEWEST_SAMPLE_ROWS, _SEPARATOR_CELLS = 500, 12, 2**14
_LONGEST_CELL = 2**24
_DECLARED = re.compile(r'"?sep=(.)"?\s*', re.IGNORECASE)
_YEARS = range(1800, 2200)


class Row(NamedTuple):
    number: int
    """As a spreadsheet counts: from 1, with the title and empty rows."""
    cells: list[str]

    @property
    def filled(self) -> list[str]:
        return [cell for cell in self.cells if cell]


def encoding_of(content: bytes) -> str:
    """UTF-8, 16 or 32 if it is that, and otherwise what Windows writes in the West."""
    encoding = json.detect_encoding(content)
    decoder = codecs.getincrementaldecoder(encoding)()
    try:
        for start in range(0, len(content), 2**20):
            decoder.decode(content[start : start + 2**20], start + 2**20 >= len(content))
    except UnicodeDecodeError:
        return "cp1252" if encoding == "utf-8" else encoding
    return encoding


class Sheet:
    def __init__(self, source: str, content: bytes, settings: TableConfig) -> None:
        self.source, self._content, self._settings = source, content, settings
        self._encoding = encoding_of(content)
        first_line = self._text().readline(4096)
        if content.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")) or "\0" in first_line:
            raise UserError(f"{source} is not text; it may be a workbook. Save it as CSV.")
        declared = _DECLARED.fullmatch(first_line)
        self._skipped = int(bool(declared))
        if settings.separator or declared:
            self.separator = (
                declared[1] if declared and not settings.separator else SEPARATORS[settings.separator or ""]
            )
        else:
            self.separator = max(SEPARATORS.values(), key=self._fit)
        self.sample = self._sample(CELLS_AT_ONCE)
        if not self.sample:
            raise UserError(f"{source} is empty. Check the file.")
        self.width = _usual_width(self.sample)
        check_size(source, 0, self.width)

    def rows(self, trial_separator: str | None = None) -> Iterator[Row]:
        """All that are not empty. Quotes are checked only under the sheet's own separator."""
        separator = trial_separator or self.separator
        lines: Iterator[str] = (line.replace("\x1a", "") for line in self._text())
        if separator == " ":
            lines = (line.strip().removeprefix("#").strip() for line in lines)
        taken: list[str] = []
        is_past_end = False

        def noted() -> Iterator[str]:
            nonlocal is_past_end
            for line in lines:
                taken.append(line)
                yield line
            is_past_end = True

        csv.field_size_limit(_LONGEST_CELL)
        try:
            for number, cells in enumerate(csv.reader(noted(), delimiter=separator, skipinitialspace=True), 1):
                if not trial_separator and (
                    is_past_end or (len(taken) > 1 and _are_rows(taken, separator, len(cells)))
                ):
                    raise UserError(
                        f"{self.source}, row {number}: a quote opens a cell that "
                        f"{'never ends' if is_past_end else f'swallows the next {len(taken) - 1} rows'}.\n"
                        "Remove that quote, or double it and put quotes around the cell."
                    )
                taken.clear()
                cells = [cell.strip() for cell in cells]
                if number > self._skipped and any(cells):
                    yield Row(number, cells)
        except csv.Error:
            raise damaged(self.source, "CSV") from None

    def numeric_columns(self, rows: Sequence[Row]) -> list[bool | None]:
        """Whether most of what a column holds in these rows is numbers; None if it holds nothing."""
        found: list[bool | None] = []
        for cells in zip(*(self.padded(row) for row in rows), strict=False):
            counts = collections.Counter(cells)
            votes = [(1 if is_quantity(cell) else -1) * count for cell, count in counts.items() if not is_missing(cell)]
            found.append(sum(votes) >= 0 if votes else None)
        return found[: self.width] or [None] * self.width

    def padded(self, row: Row) -> list[str]:
        return row.cells + [""] * (self.width - len(row.cells))

    def header(self) -> tuple[list[str], int]:
        """The columns' names, if they have any, and the number of the first row of values."""
        sample = self.sample
        later = [row for row in sample[len(sample) // 2 :] if len(row.cells) == self.width]
        numeric = [column for column, holds in enumerate(self.numeric_columns(later)) if holds]
        usually_filled = max((len(row.filled) for row in later), default=self.width)

        def has_values(row: Row) -> bool:
            cells = self.padded(row)
            return any(is_quantity(cells[column]) for column in numeric) or all(map(is_missing, cells))

        def is_title(row: Row, below: Row) -> bool:
            if all(is_quantity(cell) or is_missing(cell) for cell in row.cells):
                return False
            is_sparse = len(row.filled) <= usually_filled // 2
            if numeric and not has_values(row):
                # Above a row of units, which is refused, this is the header.
                is_smaller = self.width == 1 or len(row.filled) < len(below.filled)
                return (is_smaller and not has_values(below)) or (is_sparse and len(row.cells) < self.width - 1)
            return is_sparse or len(row.cells) > self.width or (bool(numeric) and not has_values(below))

        start = next((at for at, pair in enumerate(itertools.pairwise(sample)) if not is_title(*pair)), len(sample) - 1)
        if start:
            log.warning("Taking what is above row %d of %s for a title.", sample[start].number, self.source)
        first = sample[start]
        if len(first.cells) == self.width - 1 and not any(map(is_quantity, first.cells)):
            # Either R left the column of row names without a name, or the rows end in a separator.
            first = Row(first.number, [*first.cells, ""] if not later[-1].cells[-1] else ["", *first.cells])
        is_header = self._settings.header
        if is_header is None:
            is_header = not numeric or self._names_columns(first, numeric, usually_filled)
        return (self.padded(first)[: self.width], first.number + 1) if is_header else ([], first.number)

    def _names_columns(self, row: Row, numeric: list[int], usually_filled: int) -> bool:
        cells = [self.padded(row)[column] for column in numeric]
        words = [not is_quantity(cell) and not is_missing(cell) for cell in cells]
        numbers = [int(cell) for cell in cells if cell.isascii() and cell.isdecimal() and len(cell) < 10]
        counts_up = len(numbers) >= 3 and numbers == list(range(numbers[0], numbers[0] + len(numbers)))
        are_most = len(numbers) >= len(cells) - 1
        are_years = are_most and len(set(numbers)) == len(numbers) >= 2 and all(n in _YEARS for n in numbers)
        is_ordered = numbers == sorted(numbers) or all(a - b == 1 for a, b in itertools.pairwise(numbers))
        is_series = (counts_up and are_most) or (are_years and is_ordered)
        has_labels = usually_filled > len(numeric)
        if sum(words) > sum(map(is_quantity, cells)) or (is_series and (has_labels or not is_quantity(cells[0]))):
            return True
        if any(words) or is_series or are_years or has_labels:
            raise UserError(
                f"Row {row.number} of {self.source} ({', '.join(row.cells[:4])[:60]}, ...) could be column names or "
                "values.\nSay whether it is names: add data.table.header=true or data.table.header=false."
            )
        return False

    def _text(self) -> io.TextIOWrapper:
        return io.TextIOWrapper(io.BytesIO(self._content), self._encoding, errors="replace", newline="")

    def _sample(self, most_cells: int, trial_separator: str | None = None) -> list[Row]:
        rows, cells = [], 0
        for row in itertools.islice(self.rows(trial_separator), _SAMPLE_ROWS):
            check_size(self.source, 0, len(row.cells))
            rows.append(row)
            if (cells := cells + len(row.cells)) > most_cells and len(rows) >= _FEWEST_SAMPLE_ROWS:
                break
        return rows

    def _fit(self, separator: str) -> tuple[bool, int, float]:
        """Higher for a separator that cuts rows into several cells, and more of their text into numbers."""
        try:
            rows = self._sample(_SEPARATOR_CELLS, separator)[-_FEWEST_SAMPLE_ROWS:]
        except UserError:
            rows = []
        if not rows:
            return False, 0, 0
        width = _usual_width(rows)
        even = sum(len(row.cells) == width for row in rows) / len(rows)
        numbers = sum(len(cell) for row in rows for cell in row.cells if is_number(cell))
        is_spaced_text = separator == " " and not all(map(is_number, rows[-1].cells))
        return width > 1 and even >= 0.5 and not is_spaced_text, numbers, even


def _are_rows(lines: Sequence[str], separator: str, fewest_cells: int) -> bool:
    """Whether the lines that quotes made into one row are rows themselves: equally wide, with a column of numbers."""
    rows = [line.split(None if separator == " " else separator) for line in lines if line.strip()]
    alike = [row for row in rows if len(row) == len(rows[0]) >= max(fewest_cells, 2)]
    # Prose has commas, but hardly tabs.
    agreeing = (
        len(alike)
        if separator == "\t"
        else max((sum(is_number(cell.strip()) for cell in column) for column in zip(*alike, strict=True)), default=0)
    )
    return agreeing > max(len(rows) / 2, 1)


def _usual_width(rows: Sequence[Row]) -> int:
    counts = collections.Counter(len(row.cells) for row in rows)
    return max(counts, key=lambda width: (counts[width], width))
