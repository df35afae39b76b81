"""The numbers in a Parquet, .npy or .npz file."""

import io
import zipfile
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from genk8s_trainers.errors import UserError
from genk8s_trainers.families.jump.data_config import TableConfig
from genk8s_trainers.families.jump.sources.cells import DOT, is_missing, is_quantity, number
from genk8s_trainers.families.jump.sources.table import (
    CELLS_AT_ONCE,
    MAX_UNPACKED_BYTES,
    Matrix,
    Table,
    check_size,
    checked,
    chosen_columns,
    damaged,
    joined,
    label,
)

_ROWS_TO_JUDGE = 500


def read_array(source: str, content: bytes, settings: TableConfig) -> Table:
    try:
        values = _npz(source, content) if content.startswith(b"PK") else _npy(source, content)
    except (UserError, MemoryError):
        raise
    except Exception:
        # The readers raise nearly every type on damaged files.
        raise damaged(source, ".npy or .npz") from None
    names = list(values.dtype.names or ())
    if values.ndim == 1 and not names:
        values = values.reshape(-1, 1)
    if values.ndim != 2 - bool(names) or not (names or values.dtype.kind in "biuf"):
        raise UserError(
            f"{source} holds {values.dtype} of shape {values.shape}. Save real numbers, as rows by columns."
        )
    check_size(source, values.shape[0], len(names) or values.shape[1])
    is_numeric = [values.dtype[name].kind in "biuf" for name in names] or [True] * values.shape[1]
    columns = chosen_columns(source, names or [""] * len(is_numeric), is_numeric, settings)
    if names:
        values = np.column_stack([_as_floats(source, names, column, values[names[column]], 0) for column in columns])
    elif sparse.issparse(values):
        values = sparse.csr_array(values)
    size = max(1, values.shape[0] if sparse.issparse(values) else CELLS_AT_ONCE // len(columns))
    blocks = (values[first : first + size] for first in range(0, values.shape[0], size))
    is_cut = values.shape[1] > len(columns)
    return _table(source, (block[:, columns] if is_cut else block for block in blocks), names, columns)


def read_parquet(source: str, content: bytes, settings: TableConfig) -> Table:
    import pyarrow as pa

    def blocks() -> Iterator[NDArray[np.float64]]:
        first = 0
        for batch in file.iter_batches(max(1, CELLS_AT_ONCE // len(names))):
            arrays = ((column, batch.column(column).to_numpy(zero_copy_only=False)) for column in columns)
            yield np.column_stack([_as_floats(source, names, column, array, first) for column, array in arrays])
            first += batch.num_rows

    try:
        file = open_parquet(source, content)
        names, head = file.schema_arrow.names, next(file.iter_batches(_ROWS_TO_JUDGE), None)
        if head is None:
            return _table(source, iter(()), names, [])
        columns = chosen_columns(source, names, [_holds_numbers(column.to_pylist()) for column in head], settings)
        return _table(source, blocks(), names, columns)
    except (pa.ArrowException, OSError):
        raise damaged(source, "Parquet") from None


def open_parquet(source: str, content: bytes) -> Any:
    import pyarrow as pa
    import pyarrow.parquet

    try:
        file = pyarrow.parquet.ParquetFile(pa.BufferReader(content))
    except (pa.ArrowException, OSError):
        raise damaged(source, "Parquet") from None
    check_size(source, file.metadata.num_rows, file.metadata.num_columns)
    return file


def _table(source: str, blocks: Iterator[Any], names: list[str], columns: list[int]) -> Table:
    matrices: list[Matrix] = []
    first = 0

    def place(row: int, column: int) -> str:
        return f"{source}, row {first + row + 1}, {label(names, columns[column])}"

    for block in blocks:
        matrices.append(checked(block, place))
        first += block.shape[0]
    return Table(joined(source, matrices), names and [names[column] for column in columns])


def _holds_numbers(values: list[Any]) -> bool:
    present = [value for value in values if not is_missing(str(value))]
    return 2 * sum(isinstance(value, bool | float) or is_quantity(str(value)) for value in present) >= len(present)


def _as_floats(source: str, names: list[str], column: int, values: NDArray[Any], first: int) -> NDArray[np.float64]:
    """A column may hold its numbers as text or as decimals."""
    if values.dtype.kind in "biuf":
        return values.astype(np.float64)
    cells = [str(int(value) if isinstance(value, bool) else value).strip() for value in values]
    numbers = np.array([number(cell, DOT) for cell in cells])
    for row in np.flatnonzero(np.isnan(numbers)):
        if not is_missing(cells[row]):
            raise UserError(
                f"{source}, row {first + row + 1}, {label(names, column)}: {cells[row][:40]!r} is not a number.\n"
                "Correct it, or leave the column out with data.table.ignore."
            )
    return numbers


def _npy(source: str, content: bytes) -> NDArray[Any]:
    """A view of the bytes, so that a header cannot claim more memory than the file has."""
    file, npy = io.BytesIO(content), np.lib.format
    read_header = npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0
    shape, is_fortran, dtype = read_header(file)
    if dtype.hasobject:
        raise UserError(
            f"{source} holds Python objects, and loading those could run code. Save it with a number dtype."
        )
    return np.ndarray(shape, dtype, content, file.tell(), order="F" if is_fortran else "C")


def _npz(source: str, content: bytes) -> Any:
    with zipfile.ZipFile(io.BytesIO(content)) as archive:
        names = archive.namelist()
        if sum(member.file_size for member in archive.infolist()) > MAX_UNPACKED_BYTES:
            raise UserError(f"{source} unpacks to over {MAX_UNPACKED_BYTES // 2**30} GiB. Split it into several files.")
        if "format.npy" not in names:
            if len(names) != 1:
                raise UserError(f"{source} holds {len(names)} arrays. Save only the table, or use scipy's save_npz.")
            return _npy(source, archive.read(names[0]))
        for name in names:
            _npy(source, archive.read(name))
    matrix = sparse.load_npz(io.BytesIO(content))
    if hasattr(matrix, "check_format"):
        matrix.check_format()
    return matrix
