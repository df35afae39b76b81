"""Joining images with the rows of a `metadata.jsonl`, `.csv`, `.tsv` or `.parquet`, and reading class names."""

import bisect
import collections
import csv
import dataclasses
import functools
import io
import json
import posixpath
import re
from collections.abc import Sequence
from typing import Any

from genk8s_trainers.data.files import BrokenItem, SourceFile
from genk8s_trainers.data.images.columns import Columns, Reading, caption_of, columns_of, distinct, pass_over_columns
from genk8s_trainers.data.images.entries import Entry, entry_of
from genk8s_trainers.data.images.parquet import rows_of
from genk8s_trainers.data.names import normal_name
from genk8s_trainers.errors import UserError
from genk8s_trainers.utils.formatting import quoted, some_of
from genk8s_trainers.utils.text import decode_text

_FILE_COLUMNS = ("filename", "imagefilename", "file", "filepath", "path", "imagepath", "image", "img", "imageid")
_SEPARATORS = ",;\t|"
_HEADER_WITHIN_LINES = 20

Rows = list[dict[str, Any]]


def join_metadata(tables: Sequence[SourceFile], entries: list[Entry], reading: Reading) -> None:
    """Describe the entries by their rows. A row whose image is missing adds a broken entry."""
    images, seen = _Index(entries), dict[int, list[Any]]()
    for table in tables:
        rows = _rows(table, reading.source.settings.image_column)
        if not rows:
            raise UserError(f"{table.name} has no rows. Write it again, or remove it.")
        found = list(dict.fromkeys(name for row in rows for name in row))
        key = _file_column(found, reading.source.settings.image_column)
        if key is None:
            _without_file_column(table, found, reading)
            continue
        columns = columns_of(reading, table.name, [name for name in found if name != key])
        pass_over_columns(reading.source, set(found) - {key, *columns.used})
        folder = posixpath.dirname(table.name)
        for row in rows if columns.used else ():
            if not (name := str(row.get(key) or "").strip()):
                raise UserError(f"{table.name} has a row without a {key}: {quoted(row)}. Add it, or remove the row.")
            path = posixpath.normpath(posixpath.join(folder, normal_name(name.replace("\\", "/"))))
            if (entry := images.find(path, folder, table.name)) is None:
                below = posixpath.join(folder, path.removeprefix(f"{folder}/").lstrip("./"))
                entries.append(entry := entry_of(dataclasses.replace(table, name=below, within=0)))
                entry.break_with(f"it is listed in {table.name}, but is not there")
                entry.is_described = True
            if id(entry) in seen:
                _repeat(entry, seen[id(entry)], row, columns)
            else:
                columns.describe(entry, row)
                seen[id(entry)] = [row.get(name or "") for name in (columns.label, columns.split)]
        if columns.label:
            # The folders of images that the table leaves out are no classes either.
            for entry in images.below(folder):
                entry.is_described = True


def class_names(file: SourceFile) -> list[str]:
    return distinct([line.strip() for line in _text(file).splitlines() if line.strip()])


def _repeat(entry: Entry, earlier: list[Any], row: dict[str, Any], columns: Columns) -> None:
    """A further row of an image may add a caption, as in sets that have five for each."""
    if earlier != [row.get(name or "") for name in (columns.label, columns.split)]:
        raise UserError(
            f"{columns.where} gives {entry.file.name} a second label or split. Keep one row for each image."
        )
    captions = [*(entry.caption().split("\n") if entry.caption else ()), caption_of(row.get(columns.caption or ""))]
    if columns.caption:
        entry.caption = functools.partial(caption_of, list(dict.fromkeys(filter(None, captions))))


def _without_file_column(table: SourceFile, found: list[str], reading: Reading) -> None:
    if columns_of(reading, table.name, found).used:
        raise UserError(
            f"{table.name} does not say which image a row is of; it has {some_of(found)}. "
            "Add a column file_name, or name the one with data.image_column."
        )
    reading.source.pass_over(f"{table.name}, which has no column file_name")


class _Index:
    """Finds an image by its path. Failing that, by the end of it, in any letter case, or without its extension."""

    def __init__(self, entries: Sequence[Entry]) -> None:
        self._exact = {entry.file.name: entry for entry in entries}
        self._names = sorted(self._exact)

    def below(self, folder: str) -> list[Entry]:
        first, last = (bisect.bisect_left(self._names, folder + edge) for edge in "/0") if folder else (0, None)
        return [self._exact[name] for name in self._names[first:last]]

    def find(self, path: str, folder: str, where: str) -> Entry | None:
        if path in self._exact:
            return self._exact[path]
        inside = f"{folder}/" if folder else ""
        own = path.removeprefix(inside).casefold().split("/")

        def agrees(name: str) -> bool:
            """A path of another machine ends as the image's does, and that of an archive's member as the row's."""
            folders = zip(name.removeprefix(inside).casefold().split("/")[-2::-1], own[-2::-1], strict=False)
            return name.startswith(inside) and all(ours == theirs for ours, theirs in folders)

        named = [entry for entry in self._by_base.get(own[-1], ()) if agrees(entry.file.name)]
        if len(named) > 1:
            raise UserError(
                f"{path!r} in {where} may be {named[0].file.name} or {named[1].file.name}. "
                "Give each image's path from the folder of that file."
            )
        return named[0] if named else None

    @functools.cached_property
    def _by_base(self) -> dict[str, list[Entry]]:
        found = collections.defaultdict(list)
        for name, entry in self._exact.items():
            base = posixpath.basename(name).casefold()
            for key in {base, posixpath.splitext(base)[0]}:
                found[key].append(entry)
        return found


def _file_column(found: Sequence[str], given: str | None) -> str | None:
    plain = {"".join(filter(str.isalnum, name.lower())): name for name in found}
    return given if given in found else next((plain[name] for name in _FILE_COLUMNS if name in plain), None)


def _text(file: SourceFile) -> str:
    try:
        return decode_text(file.read(), file.name)
    except BrokenItem as error:
        raise UserError(f"Cannot read {file.name}: {error}. Check the file.") from None


def _rows(file: SourceFile, given: str | None) -> Rows:
    if file.suffix == ".parquet":
        return rows_of(file)
    return _json_rows(file) if file.suffix == ".jsonl" else _csv_rows(file, given)


def _json_rows(file: SourceFile) -> Rows:
    rows = []
    for number, line in enumerate(io.StringIO(_text(file), newline=None), 1):
        try:
            row = json.loads(line) if line.strip() else {}
        except (ValueError, RecursionError):
            row = None
        if not isinstance(row, dict):
            raise UserError(f"Line {number} of {file.name} is not a JSON object. Write one on each line.")
        rows += [row] if row else []
    return rows


def _csv_rows(file: SourceFile, given: str | None) -> Rows:
    lines = io.StringIO(_text(file), newline="").readlines()
    # The header is the first line that names the images' column, which also tells the separator.
    heads = ((first, mark) for first in range(min(len(lines), _HEADER_WITHIN_LINES)) for mark in _SEPARATORS)
    first, mark = next((head for head in heads if _is_header(lines[head[0]], head[1], given)), (0, ","))
    reader, rows = csv.reader(lines[first:], delimiter=mark, skipinitialspace=True, strict=True), []
    try:
        names = [name.strip() for name in next(reader, [])]
        if _file_column(names, given) is None:
            return [dict.fromkeys(re.split(f"[{_SEPARATORS}]", line.strip())) for line in lines[:1]]
        for cells in reader:
            if any(cell.strip() for cell in cells[len(names) :]):
                raise csv.Error(f"it has {len(cells)} values for {len(names)} columns")
            if any(cell.strip() for cell in cells) and [cell.strip() for cell in cells] != names:
                rows.append({name: cell for name, cell in zip(names, cells, strict=False) if name})
    except csv.Error as error:
        raise UserError(
            f"Cannot read line {first + reader.line_num} of {file.name}: {error}. "
            f'Put text that holds {mark!r} or " in double quotes, and write each " in it twice.'
        ) from None
    return rows


def _is_header(line: str, separator: str, given: str | None) -> bool:
    names = [name.strip().strip('"') for name in line.split(separator)]
    return len(names) > 1 and _file_column(names, given) is not None
