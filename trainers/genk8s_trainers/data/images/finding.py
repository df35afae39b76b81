"""Which of a source's files make up its images, with their labels and captions."""

import collections
import contextlib
import posixpath
import re
from collections.abc import Sequence

from genk8s_trainers.data import archives
from genk8s_trainers.data.files import BrokenItem, SourceFile, for_each, spread
from genk8s_trainers.data.images.formats import IMAGE_SUFFIXES
from genk8s_trainers.data.images.parquet import PARQUET_SUFFIXES, holds_images
from genk8s_trainers.data.images.side_files import SIDE_SUFFIXES, side_files_of
from genk8s_trainers.data.names import is_description
from genk8s_trainers.errors import UserError

SOURCE_SUFFIXES = IMAGE_SUFFIXES | {".parquet"}
UNREAD_SUFFIXES = (
    frozenset(
        [
            ".3fr",
            ".arw",
            ".cr2",
            ".cr3",
            ".crw",
            ".dng",
            ".nef",
            ".nrw",
            ".orf",
            ".pef",
            ".raf",
            ".rw2",
            ".srw",
            ".x3f",
            ".dcm",
            ".dds",
            ".dicom",
            ".exr",
            ".fits",
            ".hdr",
            ".heic",
            ".heif",
            ".hif",
            ".j2k",
            ".jp2",
            ".jpx",
            ".jxl",
            ".jxr",
            ".pcx",
            ".psd",
            ".qoi",
            ".tga",
            ".xcf",
        ]
    )
    - IMAGE_SUFFIXES
)
"""Images that are not decoded. They count as broken, as they would otherwise vanish from the data unnoticed."""

_NOT_IMAGES = SIDE_SUFFIXES | PARQUET_SUFFIXES | {".csv", ".jsonl", ".md", ".npy", ".npz", ".tar", ".xml", ".zip"}
_LEFTOVERS = frozenset({".bak", ".crdownload", ".old", ".orig", ".part", ".thm", ".tmp", ".jpg_original"})
_SIGNATURE = re.compile(
    rb"\xff\xd8\xff|\x89PNG|GIF8[79]a|RIFF....WEBP|II\*\0|MM\0\*|BM....\0\0\0\0|....ftyp(avi[fs]|hei[cx]|mif1)",
    re.DOTALL,
)
_PROBES, _LARGEST_UNNAMED = 8, 64 * 2**20
_MOST_FIGURES = 16
"""Up to this many loose images beside packed ones may be the figures of a README."""


def image_files(files: Sequence[SourceFile]) -> list[SourceFile]:
    """The images or Parquet files, and the files that describe them. It is empty if they are still in archives."""
    images, tables = _images_among(files), _image_tables(files)
    if tables and len(images) <= _MOST_FIGURES:
        images = []
    if not tables and (not images or (len(images) <= _MOST_FIGURES and _are_more_packed(images, files))):
        return []
    taken = set(map(id, tables))
    descriptions = [file for file in files if is_description(file.name) and id(file) not in taken]
    rest = [file for file in files if not is_description(file.name)]
    return tables + images + side_files_of(images, rest) + descriptions


def _images_among(files: Sequence[SourceFile]) -> list[SourceFile]:
    by_suffix = collections.defaultdict(list)
    for file in files:
        by_suffix[file.suffix].append(file)
    images = [file for suffix in sorted(IMAGE_SUFFIXES) for file in by_suffix.pop(suffix, ())]
    if unread := [file for suffix in sorted(UNREAD_SUFFIXES) for file in by_suffix.pop(suffix, ())]:
        # A camera's raw file beside its JPEG is the same photograph.
        stems = {posixpath.splitext(file.name)[0] for file in images}
        images += [file for file in unread if posixpath.splitext(file.name)[0] not in stems]
    # Downloads often have no extension, or one like .jpg_large. A few of each kind tell whether to look at all.
    unknown = [found for suffix, found in by_suffix.items() if suffix not in _NOT_IMAGES | _LEFTOVERS]
    for found in unknown:
        if any(for_each(_looks_like_image, spread(sorted(found, key=lambda file: file.name), _PROBES))):
            images += [
                file for file, is_image in zip(found, for_each(_looks_like_image, found), strict=True) if is_image
            ]
    return images


def _looks_like_image(file: SourceFile) -> bool:
    with contextlib.suppress(BrokenItem):
        return 16 <= file.size <= _LARGEST_UNNAMED and bool(_SIGNATURE.match(file.read_range(0, 16)))
    return False


def _image_tables(files: Sequence[SourceFile]) -> list[SourceFile]:
    tables = [file for file in files if file.suffix in PARQUET_SUFFIXES]
    # img2dataset leaves a table of URLs beside each shard.
    shards = {archives.stem(file.name) for file in files} if tables else set()
    tables = [file for file in tables if posixpath.splitext(file.name)[0] not in shards]
    return [file for file, holds in zip(tables, for_each(holds_images, tables), strict=True) if holds]


def _are_more_packed(images: Sequence[SourceFile], files: Sequence[SourceFile]) -> bool:
    """Whether the archives hold the set, and the loose images neither came out of them nor are nearly as many."""
    if not (packed := [file for file in files if archives.stem(file.name) is not None]):
        return False
    try:
        members = archives.members(max(packed, key=lambda file: (file.size, file.name)))
    except UserError:
        # Opening them again reports the damage, if it is likely to be the set's.
        return sum(file.size for file in packed) > 10 * sum(file.size for file in images) + 2**20
    inside = [file for file in members if file.suffix in IMAGE_SUFFIXES or archives.stem(file.name)]
    is_unpacked = {posixpath.basename(file.name) for file in images} <= {posixpath.basename(f.name) for f in inside}
    return not is_unpacked and len(inside) * len(packed) > 2 * len(images)
