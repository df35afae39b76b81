"""Split a CSV file, a workbook or a Parquet file into named columns. pyarrow and calamine do the parsing."""

import collections
import csv
import io
import logging
import re
import zipfile
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet
from numpy.typing import NDArray
from python_calamine import CalamineError, CalamineWorkbook, SheetVisibleEnum

from genk8s_trainers.errors import UserError, unknown
from genk8s_trainers.families.jump.data_config import MARKS, SEPARATORS, JumpDataConfig
from genk8s_trainers.families.jump.sources.cells import is_missing, is_quantity, marks_of
from genk8s_trainers.families.jump.sources.table import check_size, check_unpacked_size, damaged
from genk8s_trainers.utils.text import decode_text

log = logging.getLogger(__name__)

Rows = dict[int, list[str]]
"""Cells by row number. Rows count as in a spreadsheet: from 1, with the title and the empty ones."""

_HEAD_ROWS, _FEWEST_HEAD_ROWS, _HEAD_CELLS = 100, 12, 2**17
_LONGEST_ROW = 2**26
_LINE = re.compile(r"[^\r\n]*(\r\n?|\n|\Z)")
_YEARS = range(1800, 2200)


class Sheet(NamedTuple):
    names: list[str]
    """Empty if the columns have none."""
    columns: list[Any]
    """Arrow arrays without the title and the header. They hold text, or from Parquet also numbers."""
    row_numbers: NDArray[np.int64]
    is_dot_likely: bool = False
    """Whether `1.250` is a fraction unless other cells say otherwise."""


def read_sheet(source: str, content: bytes, settings: JumpDataConfig) -> Sheet:
    if content.startswith(b"PAR1"):
        return _read_parquet(source, content, settings.text.column)
    if content.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
        return _read_workbook(source, content, settings)
    return _read_csv(source, decode_text(content, source, settings.encoding, "data.encoding"), settings)


def is_text(column: Any) -> bool:
    return bool(pa.types.is_string(column.type))


def _read_parquet(source: str, content: bytes, only: str | None) -> Sheet:
    def plain(column: Any) -> Any:
        column = column.cast(column.type.value_type) if pa.types.is_dictionary(column.type) else column
        if re.match("u?int|(half)?float|double|decimal|bool", str(column.type)):
            return column
        if "string" in str(column.type) and not pa.types.is_nested(column.type):
            return pc.utf8_trim_whitespace(column.cast(pa.string()).fill_null(""))
        # Dates, durations, lists and bytes are no numbers, whatever they would be cast to.
        return pa.repeat(f"<{column.type}>"[:20], len(column))

    try:
        file = pyarrow.parquet.ParquetFile(pa.BufferReader(content))
        check_size(source, file.metadata.num_rows, file.metadata.num_columns)
        names = [name for name in file.schema_arrow.names if name == only] or None
        check_unpacked_size(source, 8 * file.metadata.num_rows * len(names or file.schema_arrow))
        table = file.read(names)
        columns = list(map(plain, table.columns))
    except (pa.ArrowException, OSError):
        raise damaged(source, "Parquet") from None
    return Sheet(table.column_names, columns, np.arange(len(table)) + 1, is_dot_likely=True)


def _read_workbook(source: str, content: bytes, settings: JumpDataConfig) -> Sheet:
    def as_text(value: object) -> str:
        if not isinstance(value, float):
            return str(value).strip()
        # Write 1.125 as 1.1250, so that its dot cannot be taken for a thousands separator later.
        text = repr(value).removesuffix(".0")
        text += "0" * ("." in text and len(marks_of(text)) > 1)
        return text.replace(".", MARKS[settings.table.decimal or "dot"])

    try:
        if content.startswith(b"PK"):
            check_unpacked_size(source, sum(part.file_size for part in zipfile.ZipFile(io.BytesIO(content)).filelist))
        book, name = CalamineWorkbook.from_filelike(io.BytesIO(content)), settings.table.sheet
        if name and name not in book.sheet_names:
            raise unknown("sheet", name, book.sheet_names)
        visible = [sheet.name for sheet in book.sheets_metadata if sheet.visible == SheetVisibleEnum.Visible]
        sheets = [sheet for sheet in map(book.get_sheet_by_name, [name] if name else visible) if sheet.height]
    except (CalamineError, zipfile.BadZipFile) as error:
        raise UserError(f"{source} cannot be read as a workbook ({error}). Save its table as CSV.") from None
    if len(sheets) > 1:
        choices = ", ".join(repr(sheet.name) for sheet in sheets[:10])
        raise UserError(f"{source} has several sheets: {choices}. Choose one with data.table.sheet=NAME.")
    rows = [list(map(as_text, row)) for sheet in sheets for row in sheet.to_python()]
    top = sheets[0].start[0] + 1 if sheets and sheets[0].start else 1
    names, first = _find_header(source, _head(rows, top), settings)
    body = rows[first - top :]
    columns = [pa.array([row[column] for row in body], pa.string()) for column in range(len(rows[0]))]
    return Sheet(names, columns, np.arange(len(body)) + first)


def _read_csv(source: str, text: str, settings: JumpDataConfig) -> Sheet:
    # pyarrow needs the separator, the width and the first row, which the csv module finds in the file's head.
    def head(separator: str) -> Rows:
        lines = (line[0] for line in _LINE.finditer(text, 0, _LONGEST_ROW))
        lines = (line.strip("# \r\n") for line in lines) if separator == " " else lines
        return _head(csv.reader(lines, delimiter=separator, skipinitialspace=True))

    csv.field_size_limit(_LONGEST_ROW)
    given = SEPARATORS.get(settings.table.separator or "")
    separator = given or max(SEPARATORS.values(), key=lambda each: _fit(head(each), each))
    rows = head(separator)
    check_size(source, 0, _usual_width(rows))
    names, first = _find_header(source, rows, settings)
    width = len(names) or _usual_width(rows)
    if separator == " ":
        text = re.sub(r"(?m)^ +| +(?=[ \r]|$)", "", text)
    columns, row_numbers = _split(source, text.rstrip("\x1a"), separator, width, first)
    is_split = separator == "," and width == 2 and not (given or all(names or [""]) or settings.table.decimal == "dot")
    if is_split and all(re.fullmatch(r"\d+(,\d+)?", ",".join(cells)) for at, cells in rows.items() if at >= first):
        raise UserError(
            f"{source} could be two columns, or one with decimal commas, as in {','.join(rows[max(rows)])[:40]!r}.\n"
            "Add data.table.separator=comma for two, or data.table.separator=semicolon for one."
        )
    return Sheet(names, columns, row_numbers, is_dot_likely=width > 1 and separator in ", ")


def _split(source: str, text: str, separator: str, width: int, first: int) -> tuple[list[Any], NDArray[np.int64]]:
    """The columns from row `first` on, and the rows' numbers."""
    uneven: dict[int, str] = {}

    def note_uneven(row: Any) -> str:
        uneven[row.number] = row.text.strip(f"{separator} \t\r\n")
        return "skip"

    keys = list(map(str, range(width)))
    try:
        table = pyarrow.csv.read_csv(
            # pyarrow silently lets an open quote run to the end of the file. The empty row added here reveals that.
            pa.BufferReader(f"{text}\n{separator * (width - 1)}\n".encode()),
            pyarrow.csv.ReadOptions(use_threads=False, block_size=_LONGEST_ROW, column_names=keys),
            pyarrow.csv.ParseOptions(
                delimiter=separator, newlines_in_values=True, ignore_empty_lines=False, invalid_row_handler=note_uneven
            ),
            pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(keys, pa.string())),
        )
    except pa.ArrowInvalid:
        raise UserError(f"{source} has a row of over {_LONGEST_ROW >> 20} MiB. Look for a stray quote.") from None
    count = len(table) + len(uneven)
    check_size(source, count, 0)
    numbers = np.setdiff1d(np.arange(count) + 1, list(uneven), assume_unique=True)
    spanning = {at: row for at, row in uneven.items() if re.search("[\r\n]", row)}
    if '"' in text:
        joined = pc.binary_join_element_wise(*table.columns, separator)
        has_break = pc.match_substring_regex(joined, "[\r\n]")
        spanning |= dict(zip(numbers[has_break.to_numpy()].tolist(), joined.filter(has_break).to_pylist(), strict=True))
    for at, row in sorted(spanning.items()):
        if at == count or _are_rows(row.splitlines(), separator, width):
            raise UserError(
                f"{source}, row {at}: a quote opens a cell that swallows the rows below it.\n"
                "Remove that quote, or double it and put quotes around the cell."
            )
    if wrong := [at for at, row in uneven.items() if row and at >= first]:
        raise UserError(
            f"{source}, row {wrong[0]}: it has more or fewer cells than the table's {width}.\n"
            "Remove it if it is a note. Otherwise complete it, or put quotes around a cell that holds the separator."
        )
    above = int(np.searchsorted(numbers, first))
    return [pc.utf8_trim(column[above:], ' \t\r\n\xa0"') for column in table.columns], numbers[above:]


def _head(rows: Iterable[Sequence[str]], top: int = 1) -> Rows:
    """The first rows that are not empty."""
    head: Rows = {}
    for at, row in enumerate(rows, top):
        if "".join(row).strip():
            head[at] = [cell.strip() for cell in row]
        if len(head) >= _HEAD_ROWS or (len(head) >= _FEWEST_HEAD_ROWS and len(head) * len(row) > _HEAD_CELLS):
            break
    return head


def _usual_width(rows: Rows) -> int:
    counts = collections.Counter(map(len, rows.values()))
    return max(counts, key=lambda width: (counts[width], width), default=1)


def _fit(rows: Rows, separator: str) -> tuple[bool, int, int]:
    """Score a separator. It is better if it gives most rows the same width, and makes more of their text numbers."""
    width = _usual_width(rows)
    even = [cells for cells in rows.values() if len(cells) == width]
    is_prose = separator == " " and not all(marks_of(cell) for cells in even[-1:] for cell in cells)
    digits = sum(len(cell) for cells in even[-12:] for cell in cells[:1000] if marks_of(cell))
    return width > 1 and 2 * len(even) >= len(rows) and not is_prose, digits, len(even)


def _are_rows(lines: Sequence[str], separator: str, width: int) -> bool:
    """Whether the lines that quotes made into one row are rows themselves: as wide, and with a column of numbers."""
    rows = [cells for line in lines if len(cells := line.split(separator)) == max(width, 2)]
    numbers = [sum(bool(marks_of(cell.strip())) for cell in column) for column in zip(*rows, strict=True)]
    # Prose has commas, but hardly ever tabs.
    return (len(rows) if separator == "\t" else max(numbers, default=0)) > max(len(lines) / 2, 1)


def _find_header(source: str, rows: Rows, settings: JumpDataConfig) -> tuple[list[str], int]:
    """The columns' names, if they have any, and the number of the first row of values."""
    if not rows:
        raise UserError(f"{source} is empty. Check the file.")
    if named := [at for at, cells in rows.items() if settings.text.column in cells]:
        return rows[named[0]], named[0] + 1
    width, is_header = _usual_width(rows), settings.table.header
    padded = {at: cells + [""] * (width - len(cells)) for at, cells in rows.items()}
    later = list(padded.values())[len(rows) // 2 :][:12]
    present = ([cells[at] for cells in later if not is_missing(cells[at])] for at in range(width))
    numeric = [at for at, cells in enumerate(present) if cells and 2 * sum(map(is_quantity, cells)) >= len(cells)]

    def has_values(at: int) -> bool:
        found = [padded[at][column] for column in numeric if not is_missing(padded[at][column])]
        is_mostly_numbers = len(rows[at]) >= width and 2 * sum(map(is_quantity, found)) >= max(len(found), 1)
        return is_mostly_numbers or all(is_quantity(cell) or is_missing(cell) for cell in rows[at])

    def as_names(at: int) -> list[str]:
        # R gives the column of row names no cell in the header.
        is_shifted = 1 < len(rows[at]) == width - 1 and all(rows[at]) and any(cells[-1] for cells in later)
        return ["", *rows[at]] if is_shifted else padded[at][:width]

    def fullness(at: int) -> tuple[bool, int, bool]:
        """Rank a row as the header. A title has fewer cells or an empty row below it, and `sep=;` is Excel's hint."""
        cells = rows[at]
        return not cells[0].startswith("sep="), sum(map(bool, cells)) * (not any(cells[width:])), at + 1 in rows

    # The header is above the first values and names most columns of numbers. The first may be an index with no name.
    values, wanted = next(filter(has_values, rows), max(rows) + 1), numeric[1:] or numeric
    above = [at for at in rows if at < values and 2 * sum(bool(as_names(at)[c]) for c in wanted) > len(wanted)]
    above = above if numeric else list(rows)
    first = max(above, key=fullness, default=min(values, max(rows)))
    if is_header is None:
        is_header = bool(above) or _is_header(source, first, padded[first], numeric)
    if first > min(rows):
        log.warning("Taking what is above row %d of %s for a title.", first, source)
    return (as_names(first), first + 1) if is_header else ([], first)


def _is_header(source: str, number: int, cells: list[str], numeric: list[int]) -> bool:
    """Decide whether a mostly numeric first row is a header, or ask the user if that is unclear.

    Only a label followed by consecutive years is certain to be a header.
    """
    whole = [int(cells[column]) for column in numeric if re.fullmatch("[0-9]{1,9}", cells[column])]
    are_most, steps = len(whole) >= len(numeric) - 1, set(np.diff(whole).tolist())
    are_years = are_most and len(set(whole)) == len(whole) > 1 and all(year in _YEARS for year in whole)
    has_word = any(not is_quantity(cell) and not is_missing(cell) for cell in cells)
    if are_years and has_word and steps in ({1}, {-1}):
        return True
    if has_word or are_years or (are_most and steps == {1} and len(whole) + (not cells[0]) > 2):
        raise UserError(
            f"Row {number} of {source} ({', '.join(cells[:4])[:60]}, ...) could be column names or values.\n"
            "Say whether it is names: add data.table.header=true or data.table.header=false."
        )
    return False
