"""The numbers in an .npy or .npz file."""

import io
from typing import Any

import numpy as np
from scipy import sparse

from genk8s_trainers.errors import UserError
from genk8s_trainers.families.jump.data_config import TableConfig
from genk8s_trainers.families.jump.sources.table import (
    CELLS_AT_ONCE,
    Matrix,
    Table,
    check_size,
    check_unpacked_size,
    checked,
    chosen_columns,
    damaged,
    joined,
    label,
)


def read_array(source: str, content: bytes, settings: TableConfig) -> Table:
    try:
        values = _load(source, content)
    except UserError:
        raise
    except Exception as error:
        if "Object arrays" in str(error):
            raise UserError(f"{source} holds Python objects, which could run code. Save it as numbers.") from None
        # NumPy and SciPy raise many different exception types for damaged files.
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
        if text := [names[column] for column in columns if not is_numeric[column]]:
            raise UserError(f"The field {text[0][:40]!r} of {source} is not of a number dtype. Save it with one.")
        values = np.column_stack([values[names[column]] for column in columns])
    elif sparse.issparse(values):
        values = sparse.csr_array(values)
    size = max(1, values.shape[0] if sparse.issparse(values) else CELLS_AT_ONCE // len(columns))

    def block(first: int) -> Matrix:
        part = values[first : first + size]
        part = part[:, columns] if part.shape[1] > len(columns) else part
        return checked(part, lambda row, column: f"{source}, row {first + row + 1}, {label(names, columns[column])}")

    matrix = joined(source, [block(first) for first in range(0, values.shape[0], size)])
    return Table(matrix, names and [names[column] for column in columns])


def _load(source: str, content: bytes) -> Any:
    file = np.load(io.BytesIO(content), allow_pickle=False)
    if isinstance(file, np.ndarray):
        return file
    check_unpacked_size(source, sum(member.file_size for member in file.zip.filelist))
    if "format" not in file:
        if len(file) != 1:
            raise UserError(f"{source} holds {len(file)} arrays. Save only the table, or use scipy's save_npz.")
        return file[file.files[0]]
    matrix = sparse.load_npz(io.BytesIO(content))
    if hasattr(matrix, "check_format"):
        matrix.check_format()
    return matrix
