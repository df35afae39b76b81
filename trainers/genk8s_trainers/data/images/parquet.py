"""Images in the rows of Parquet files, as Hugging Face's `datasets` writes them."""

import collections
import contextlib
import functools
import json
import posixpath
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import xxhash

from genk8s_trainers.data.files import BrokenItem, SourceFile, for_each
from genk8s_trainers.data.images.columns import Columns, Reading, chosen, columns_of, distinct, pass_over_columns
from genk8s_trainers.data.images.entries import Entry, entry_of
from genk8s_trainers.data.names import normal_name, series_of
from genk8s_trainers.errors import UserError
from genk8s_trainers.utils.range_file import RangeFile

PARQUET_SUFFIXES = frozenset({".parquet", ".pq"})
BUNDLE_BYTES = 256 * 2**20
"""Images can be read only a row group at a time. Groups of this size in all are held in memory."""

_IMAGE_COLUMNS = ("image", "img", "jpg", "jpeg", "png", "webp", "image_bytes", "picture", "photo")


def holds_images(file: SourceFile) -> bool:
    return bool(_image_columns(_schema(file.name, file.size, file.read_range)))


def rows_of(file: SourceFile) -> list[dict[str, Any]]:
    with _opened(file) as table:
        return list(table.read().to_pylist())


def parquet_entries(files: Sequence[SourceFile], reading: Reading) -> list[Entry]:
    cache, entries, groups = _Cache(), list[Entry](), list[tuple[int, int, list[Entry]]]()
    tables = for_each(functools.partial(_Table, reading=reading, cache=cache), files)
    described = {id(table.file): (table, table.columns()) for table in tables}
    values = for_each(lambda file: _Table.values(*described[id(file)]), files)
    for (table, columns), own in zip(described.values(), values, strict=True):
        for size, found in table.groups(columns, own):
            entries += found
            groups.append((xxhash.xxh3_64_intdigest(f"{table.file.name}\0{len(groups)}".encode()), size, found))
    # The groups are dealt out by a hash, so that the contact sheet, which shows the first bundle, has many classes.
    bundle, filled = 0, 0
    for _, size, found in sorted(groups, key=lambda group: group[0]):
        bundle, filled = (bundle + 1, size) if filled and filled + size > BUNDLE_BYTES else (bundle, filled + size)
        for entry in found:
            entry.bundle = str(bundle or "")
    return entries


class _Table:
    def __init__(self, file: SourceFile, reading: Reading, cache: "_Cache") -> None:
        """Read the footer. It may run on any thread, so it leaves `reading` as it is."""
        self.file, self._reading, self._cache = file, reading, cache
        self.lock = threading.Lock()
        with _opened(file) as table:
            self._footer, self._schema = table.metadata, table.schema_arrow
        images, given = _image_columns(self._schema), reading.source.settings.image_column
        self._image = chosen(file.name, "image", given, images, _IMAGE_COLUMNS, images) or images[0]

    def columns(self) -> Columns:
        others = [name for name in self._schema.names if name != self._image]
        columns = columns_of(self._reading, self.file.name, others, _class_names(self._schema))
        pass_over_columns(self._reading.source, set(others) - set(columns.used))
        return columns

    def values(self, columns: Columns) -> Any:
        """Read these columns and the images' paths, but no image."""
        kind = self._schema.field(self._image).type
        has_paths = _is_struct(kind) and kind.get_field_index("path") >= 0
        with _opened(self.file, self._footer) as table:
            return table.read(columns.used + [f"{self._image}.path"] * has_paths, use_threads=False)

    def groups(self, columns: Columns, values: Any) -> Iterator[tuple[int, list[Entry]]]:
        """The bytes and the entries of each row group."""
        file, rows = self.file, iter(list[dict[str, Any]](values.to_pylist()))
        stem = posixpath.basename(file.name).partition(".")[0]
        # A source that is one file has that file's name as its top folder.
        folders = tuple("" if name.endswith(posixpath.basename(file.name)) else name for name in entry_of(file).folders)
        folders, number = (*folders, stem if (series := series_of(stem)) is None else series), 0
        for group in range(self._footer.num_row_groups):
            entries, about = [], self._footer.row_group(group)
            for position in range(about.num_rows):
                row, number = next(rows, {}), number + 1
                path = normal_name(((row.get(self._image) or {}).get("path") or "").replace("\\", "/"))
                name = f"{file.name} row {number}" + (f"/{posixpath.basename(path)}" if path else "")
                reader = functools.partial(self._read, group, position)
                entry = Entry(
                    _Row(name, 0, file.version, reader, file.remote), folders, True, self._reading.takes_labels
                )
                columns.describe(entry, row)
                entries.append(entry)
            yield about.total_byte_size, entries

    def images(self, group: int) -> Any:
        with _opened(self.file, self._footer) as table:
            return table.read_row_group(group, [self._image], use_threads=False).column(0)

    def _read(self, group: int, position: int, start: int, length: int) -> bytes:
        value = self._cache.images(self, group)[position].as_py()
        content = value["bytes"] if isinstance(value, dict) else value
        if content is None:
            has_path = isinstance(value, dict) and value.get("path")
            raise BrokenItem("its row holds only a path; embed the images" if has_path else "its row holds no image")
        return bytes(content)


class _Row(SourceFile):
    """An image in a row. Its size is unknown until it is read, so it can only be read whole."""

    __slots__ = ()

    def read(self) -> bytes:
        return self.read_range(0, 0)


class _Cache:
    """The row groups that were read last: those of the current bundle, and of the one before."""

    def __init__(self) -> None:
        self._groups: collections.OrderedDict[tuple[_Table, int], Any] = collections.OrderedDict()
        self._lock, self._bytes = threading.Lock(), 0

    def images(self, table: _Table, group: int) -> Any:
        with table.lock:
            if (images := self._groups.get((table, group))) is not None:
                return images
            images = table.images(group)
            with self._lock:
                self._groups[table, group] = images
                self._bytes += images.nbytes
                while self._bytes > 2 * BUNDLE_BYTES and len(self._groups) > 2:
                    self._bytes -= self._groups.popitem(last=False)[1].nbytes
            return images


@contextlib.contextmanager
def _opened(file: SourceFile, footer: Any = None) -> Iterator[Any]:
    # Most sources have no Parquet, and should not wait for pyarrow to load.
    import pyarrow
    import pyarrow.parquet

    try:
        yield pyarrow.parquet.ParquetFile(RangeFile(file.size, file.read_range), metadata=footer, pre_buffer=False)
    except (pyarrow.ArrowException, OSError, BrokenItem):
        raise UserError(f"{file.name} is not a whole Parquet file. Copy or download it again.") from None


@functools.lru_cache(maxsize=4096)
def _schema(name: str, size: int, read_range: Callable[[int, int], bytes]) -> Any:
    with _opened(SourceFile(name, size, "", read_range)) as table:
        return table.schema_arrow


def _is_struct(kind: Any) -> bool:
    return str(kind).startswith("struct")


def _image_columns(schema: Any) -> list[str]:
    """Structs with `bytes` that are not declared as sound or the like, and bytes under a name that images have."""
    features = _features(schema)
    return [
        field.name
        for field in schema
        if (_is_struct(field.type) and field.type.get_field_index("bytes") >= 0)
        or (str(field.type).endswith(("binary", "binary_view")) and field.name.lower() in _IMAGE_COLUMNS)
        if features.get(field.name, {}).get("_type", "Image") in ("Image", "Value")
    ]


def _features(schema: Any) -> dict[str, dict[str, Any]]:
    try:
        features = json.loads((schema.metadata or {})[b"huggingface"])["info"]["features"]
        return {name: feature for name, feature in features.items() if isinstance(feature, dict)}
    except (KeyError, ValueError, TypeError, AttributeError):
        return {}


def _class_names(schema: Any) -> dict[str, list[str]]:
    """The names of each `ClassLabel` column."""
    found = {}
    for column, feature in _features(schema).items():
        if feature.get("_type") == "ClassLabel" and column in schema.names:
            found[column] = distinct(list(map(str, feature.get("names") or ())))
    return found
