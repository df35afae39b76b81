"""Texts as bags of words, and ratings as a row for each user."""

import dataclasses
import io
import re
import warnings
from collections.abc import Iterable, Iterator, Sequence

import numpy as np
from scipy import sparse

from genk8s_trainers.data import SourceFile
from genk8s_trainers.errors import UserError, unknown
from genk8s_trainers.families.jump.data_config import JumpDataConfig, TableConfig
from genk8s_trainers.families.jump.sources.binary_tables import read_array
from genk8s_trainers.families.jump.sources.pickled import pickled_dict
from genk8s_trainers.families.jump.sources.table import Table, check_size, content_of
from genk8s_trainers.utils.text import decode_text

_FEWEST_DOCUMENTS = {"20news": 0.001, "nips": 50}
_QUOTED = re.compile(r"^[>|]|^In article|^Quoted from|writes in|(writes|wrote|says|said):")
_RATING = re.compile(rb"0*[1-9]\d{0,8},0*[1-9]\d{0,8},\d{1,9}(\.\d*)?(,.*)?")


def read_documents(layout: str, files: Sequence[SourceFile], settings: JumpDataConfig) -> Table:
    from sklearn.feature_extraction.text import CountVectorizer

    text = settings.text
    column = text.column or ("paper_text" if layout == "nips" else None)
    if column:
        documents: Iterable[str] = (cell for file in files for cell in _column(file, column, settings))
    elif layout == "20news":
        documents = (_own_words(decode_text(content_of(file), file.name, "latin-1")) for file in files)
    else:
        documents = (decode_text(content_of(file), file.name, settings.encoding, "data.encoding") for file in files)
    fewest = _FEWEST_DOCUMENTS.get(layout, 2) if text.min_df is None else text.min_df
    counter = CountVectorizer(
        strip_accents="ascii",
        stop_words="english" if text.stop_words else None,
        min_df=int(fewest) if fewest >= 1 else float(fewest),
        max_df=float(text.max_df),
        max_features=text.max_words,
    )
    try:
        counts = counter.fit_transform(documents)
    except ValueError:
        raise UserError(
            f"No word is in at least {fewest:g} documents (data.text.min_df) and at most {text.max_df:.0%} of them "
            "(data.text.max_df).\nWiden those, or add documents. Only Latin letters and digits make words."
        ) from None
    return Table(sparse.csr_array(counts), counter.get_feature_names_out().tolist())


def read_words(files: Sequence[SourceFile]) -> Table:
    """Read word counts in the original's format: a sparse .npz, and a pickled dictionary from word to column."""
    counts, vocabulary = sorted(files, key=lambda file: file.suffix)
    table = read_array(counts.name, content_of(counts), TableConfig())
    words = {
        column if isinstance(column, int) else int.from_bytes(getattr(column, "content", b""), "little"): str(word)
        for word, column in pickled_dict(vocabulary.name, content_of(vocabulary)).items()
    }
    if sorted(words) != list(range(table.values.shape[1])):
        raise UserError(f"{vocabulary.name} does not name each column of {counts.name} once. Give its own vocabulary.")
    return Table(table.values, [word for _, word in sorted(words.items())])


def read_ratings(file: SourceFile, encoding: str) -> Table:
    """Read MovieLens ratings. A row is a user's id minus 1, and a column a film's. Unused ids stay as zeros."""
    content = decode_text(content_of(file), file.name, encoding, "data.encoding").replace("::", ",").encode()
    headers = int(not content.lstrip()[:1].isdigit())
    try:
        with warnings.catch_warnings(action="error"):
            lines = np.loadtxt(io.BytesIO(content), delimiter=",", skiprows=headers, usecols=(0, 1, 2), ndmin=2)
        ids = lines[:, :2]
        if not (np.isfinite(lines).all() and (ids >= 1).all() and (ids % 1 == 0).all() and (lines[:, 2] >= 0).all()):
            raise ValueError
    except (ValueError, UserWarning):
        numbered = enumerate(map(bytes.strip, io.BytesIO(content)), 1)
        wrong = next((n for n, line in numbered if n > headers and line and not _RATING.fullmatch(line)), headers + 1)
        raise UserError(
            f"{file.name}, row {wrong}: give a user's id, a film's id, and a rating of 0 or more."
        ) from None
    shape = int(ids[:, 0].max()), int(ids[:, 1].max())
    check_size(file.name, *shape)
    users, films = ids[::-1].astype(np.int64).T - 1
    _, latest = np.unique(users * shape[1] + films, return_index=True)
    ratings = sparse.csr_array((lines[::-1, 2][latest], (users[latest], films[latest])), shape=shape)
    return Table(ratings, [str(film + 1) for film in range(shape[1])])


def _column(file: SourceFile, name: str, settings: JumpDataConfig) -> Iterator[str]:
    from genk8s_trainers.families.jump.sources.sheet import is_text, read_sheet

    settings = dataclasses.replace(settings, text=dataclasses.replace(settings.text, column=name))
    sheet = read_sheet(file.name, content_of(file), settings)
    if name not in sheet.names:
        raise unknown("column", name, sheet.names, f"Correct data.text.column; {file.name} lacks it.")
    if not is_text(column := sheet.columns[sheet.names.index(name)]):
        raise UserError(f"The column {name[:40]!r} of {file.name} holds no text. Correct data.text.column.")
    return filter(None, (cell.as_py() for cell in column))


def _own_words(post: str) -> str:
    """A newsgroup post without its header, its signature (what follows the last blank or ruled line) and quotations."""
    lines = post.replace("\r\n", "\n").partition("\n\n")[2].strip().split("\n")
    end = max((number for number, line in enumerate(lines) if not line.strip().strip("-")), default=0)
    return "\n".join(line for line in lines[: end or None] if not _QUOTED.search(line))
