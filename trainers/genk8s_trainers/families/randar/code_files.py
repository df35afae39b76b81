"""Codes that were extracted before: RandAR's `<label>/<index>.npy`, or LlamaGen's folders of codes and labels."""

import io
import logging
import math
import posixpath
import re
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from genk8s_trainers.data import BrokenItem, Item, Record, SourceFile
from genk8s_trainers.errors import UserError

log = logging.getLogger(__name__)

MAX_CLASSES = 100_000
MAX_FILE_BYTES = 16 * 2**20
_LABEL_FOLDER = re.compile(r"(?:^|/)(\d{1,18})/", re.ASCII)
_FILES_TRIED = 100


class CodeFiles:
    def __init__(self, files: Sequence[SourceFile], vocab_size: int, cells: int | None) -> None:
        self._vocab_size = vocab_size
        self.items = _with_label_files(files) or _in_label_folders(files)
        for item in self.items:
            if not 0 <= item.label < MAX_CLASSES:
                raise UserError(
                    f"{item.name} has the label {item.label}. Number the classes from 0, below {MAX_CLASSES}."
                )
        self.classes = [str(label) for label in range(max(item.label for item in self.items) + 1)]
        self.cells = cells or self._cells_of_first()

    def load(self, item: Item) -> Record:
        codes = _views(item.files[0])
        if codes.shape[1] != self.cells:
            raise UserError(
                f"{item.name} has {codes.shape[1]} codes an image, not {self.cells}. "
                "Keep to one image size, and set model.block_size to match."
            )
        if not 0 <= codes.min() <= codes.max() < self._vocab_size:
            raise UserError(
                f"{item.name} has the code {codes.min() if codes.min() < 0 else codes.max()}, outside the vocabulary "
                f"of {self._vocab_size}. Use the preset or model.vocab_size of the tokenizer that made it."
            )
        return {"codes": packed(codes, self._vocab_size), "label": np.array(item.label, np.int64)}

    def _cells_of_first(self) -> int:
        faults = []
        for item in self.items[:_FILES_TRIED]:
            try:
                return int(_views(item.files[0]).shape[1])
            except BrokenItem as error:
                faults.append(f"{item.name!r}: {error}")
        raise UserError(f"These files are not codes, such as {faults[0]}. Give the folder that the extraction wrote.")


def tokenizer_named_by(location: str) -> str | None:
    """Guess the tokenizer from a folder name like imagenet-llamagen-adm-256_codes. Nothing else records it."""
    named = re.search(r"-(llamagen|maskgit)-", posixpath.basename(location.rstrip("/")).lower())
    return named[1] if named else None


def packed(codes: NDArray[Any], vocab_size: int) -> NDArray[Any]:
    return codes.astype(np.uint16 if vocab_size <= 2**16 else np.uint32)


def _in_label_folders(files: Sequence[SourceFile]) -> list[Item]:
    items = [Item(file.name, (file,), int(found[1])) for file in files if (found := _LABEL_FOLDER.search(file.name))]
    if not items:
        raise UserError(
            f"Codes such as {files[0].name} have no labels. Put them in two or more folders named 0, 1 and so on, and "
            "give the folder above those."
        )
    if len(items) < len(files):
        log.warning("Skipping %d .npy files that are in no numbered folder.", len(files) - len(items))
    return items


def _with_label_files(files: Sequence[SourceFile]) -> list[Item]:
    labels = {file.name.replace("_labels/", "_codes/"): file for file in files if "_labels/" in file.name}
    items = []
    for file in files if labels else ():
        if "_codes/" in file.name:
            try:
                if file.name not in labels:
                    raise BrokenItem("it is missing")
                if (label := _integers(labels[file.name])).size != 1:
                    raise BrokenItem("it is not one number")
            except BrokenItem as error:
                raise UserError(f"Cannot read the label of {file.name}: {error}. Fix it, or remove both.") from None
            items.append(Item(file.name, (file,), label.item()))
    return items


def _views(file: SourceFile) -> NDArray[Any]:
    """Read one image's codes, as [view, cell]."""
    codes = _integers(file)
    if not codes.size or not 1 <= codes.ndim <= 3 or math.isqrt(codes.shape[-1]) ** 2 != codes.shape[-1]:
        raise BrokenItem(f"its shape {list(codes.shape)} is not views by a square number of codes")
    if codes.ndim == 3 and len(codes) != 1:
        raise BrokenItem(f"its shape {list(codes.shape)} is not that of one image's views")
    return codes.reshape(-1, codes.shape[-1])


def _integers(file: SourceFile) -> NDArray[Any]:
    if file.size > MAX_FILE_BYTES:
        raise BrokenItem(f"it is over {MAX_FILE_BYTES // 2**20} MiB")
    content = io.BytesIO(file.read())
    try:
        array = np.lib.format.read_array(content, allow_pickle=False)
    except Exception:
        # NumPy raises many exception types for a damaged header, and MemoryError for a header with a huge shape.
        raise BrokenItem("it is not a whole .npy file of numbers") from None
    if array.dtype.kind not in "iu":
        raise BrokenItem(f"it holds {array.dtype}, not whole numbers")
    return array
