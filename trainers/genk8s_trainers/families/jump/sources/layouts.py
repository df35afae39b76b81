"""Detect the layout of a user's data from the names of the files."""

import contextlib
import posixpath
import re
from collections.abc import Sequence

from genk8s_trainers.data import BrokenItem, SourceFile, archives
from genk8s_trainers.data.images import IMAGE_SUFFIXES, image_files
from genk8s_trainers.data.images.parquet import PARQUET_SUFFIXES
from genk8s_trainers.data.names import is_description, series_of
from genk8s_trainers.errors import UserError
from genk8s_trainers.families.jump.data_config import JumpDataConfig

TABLE_SUFFIXES = frozenset({".csv", ".tsv", ".tab", ".parquet", ".pq", ".npy", ".npz"})
WORKBOOK_SUFFIXES = frozenset({".xlsx", ".xlsm", ".xlsb", ".xls", ".ods"})
TEXT_SUFFIXES = frozenset({".txt", ".text", ".md", ".rst"})
SUFFIXES = TABLE_SUFFIXES | WORKBOOK_SUFFIXES | TEXT_SUFFIXES | IMAGE_SUFFIXES

_PUBLISHED = {
    "mnist": re.compile(r"(^|/)(train|t10k)-images[-.]idx3-ubyte(\.gz)?$"),
    "cifar10": re.compile(r"(^|/)(data_batch_\d|test_batch)(\.bin)?$"),
    "dsprites": re.compile(r"(^|/)dsprites[^/]*\.npz$"),
    "20news": re.compile(r"(^|/)[a-z]+(\.[a-z-]+)+/\d+$"),
    "nips": re.compile(r"(^|/)papers\.csv$"),
    "movielens": re.compile(r"(^|/)ratings\.(dat|csv)$"),
}
# A user's own table may have one of these names too, so the header is checked as well.
_HEADERS = {"papers.csv": b"paper_text", "ratings.csv": b"movieid"}
_NOTES = re.compile(r"(readme|licen[cs]e|copying|citation|list_\w+|identity_celeba)(\..*)?")
_NAMES_IMAGES = re.compile(rb"(?i)file|image|img|path")
_OUTNUMBERS = 8
"""With more than this many images or texts for each table, the tables are taken for side files, such as label lists."""


def find_layout(files: Sequence[SourceFile], location: str, settings: JumpDataConfig) -> tuple[str, list[SourceFile]]:
    """Return the layout and the files that hold the data. The list is empty if no layout fits."""
    files = [file for file in files if len(files) == 1 or not _NOTES.fullmatch(_base(file))]
    images = _images(files) if settings.layout in (None, "pictures", "celeba") and not settings.text.column else []
    if any(file.suffix in PARQUET_SUFFIXES and not is_description(file.name) for file in images):
        return settings.layout or "pictures", images
    side_files = set() if settings.layout or settings.text.column else set(map(id, _about_images(files, images)))
    tables = [file for file in files if suffix_of(file) in TABLE_SUFFIXES and id(file) not in side_files]
    texts = [file for file in files if suffix_of(file) in TEXT_SUFFIXES and id(file) not in side_files]
    # A workbook next to other data is usually their description, or the file that they were exported from.
    is_alone = len(texts) + len(images) <= 1 or settings.layout == "table" or settings.text.column
    if not tables and is_alone and not any(archives.stem(file.name) for file in files):
        # While a workbook is open, Excel keeps a lock file whose name starts with ~$.
        tables = [file for file in files if suffix_of(file) in WORKBOOK_SUFFIXES and not _base(file).startswith("~$")]
    # Spreadsheets save tab-separated tables as .txt.
    lone = [file for file in files if len(files) == 1 and suffix_of(file) in (".txt", ".dat", ".data")]
    if settings.text.column:
        return "texts", tables or lone
    is_celeba = any("align_celeba" in name.lower() for name in [location, *(file.name for file in images[:1])])
    candidates = {
        "words": _counts_with_vocabulary(files),
        **{layout: _published(files, pattern) for layout, pattern in _PUBLISHED.items()},
        "celeba": images if is_celeba or settings.layout else [],
    }
    plain = {"table": tables or lone, "pictures": images, "texts": texts}
    if settings.layout:
        return settings.layout, (candidates | plain)[settings.layout]
    commonest = max(plain, key=lambda layout: len(plain[layout]) * (_OUTNUMBERS if layout == "table" else 1))
    return next(((layout, found) for layout, found in candidates.items() if found), (commonest, plain[commonest]))


def _images(files: Sequence[SourceFile]) -> list[SourceFile]:
    try:
        return image_files(files)
    except UserError:
        # A damaged Parquet file is reported when it is read as a table.
        return []


def _about_images(files: Sequence[SourceFile], images: Sequence[SourceFile]) -> list[SourceFile]:
    """Metadata and class names beside images or archives, and img2dataset's table of URLs for each shard."""
    stems = {archives.stem(file.name) for file in files} - {None}

    def describes(file: SourceFile) -> bool:
        if (stem := file.name.removesuffix(".parquet")) in stems:
            return series_of(posixpath.basename(stem)) is not None
        if not is_description(file.name):
            return False
        with contextlib.suppress(BrokenItem):
            # A user's own table may be called metadata.csv too.
            return file.suffix not in (".csv", ".tsv") or bool(
                _NAMES_IMAGES.search(file.read_range(0, min(file.size, 1024)))
            )
        return False

    return list(filter(describes, files)) if images or stems else []


def suffix_of(file: SourceFile) -> str:
    return posixpath.splitext(_base(file).removesuffix(".gz"))[1]


def _base(file: SourceFile) -> str:
    return posixpath.basename(file.name).lower()


def _published(files: Sequence[SourceFile], pattern: re.Pattern[str]) -> list[SourceFile]:
    found = {file.name.lower(): file for file in files if pattern.search(file.name.lower()) and _has_header(file)}
    # torchvision leaves MNIST's files both packed and unpacked.
    return [file for name, file in found.items() if not (name.endswith(".gz") and name[:-3] in found)]


def _has_header(file: SourceFile) -> bool:
    with contextlib.suppress(BrokenItem):
        return _base(file) not in _HEADERS or _HEADERS[_base(file)] in file.read_range(0, min(file.size, 256)).lower()
    return False


def _counts_with_vocabulary(files: Sequence[SourceFile]) -> list[SourceFile]:
    for vocabulary in (file for file in files if file.name.endswith("vocab.pkl")):
        stem = vocabulary.name.removesuffix("vocab.pkl")
        counts = [file for file in files if file.name.startswith(stem) and file.suffix == ".npz"]
        if counts:
            return [min(counts, key=lambda file: (file.name != f"{stem}all.npz", -file.size)), vocabulary]
    return []
