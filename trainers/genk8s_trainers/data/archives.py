"""The members of tar and zip archives, read in place. Nothing is unpacked under a name that an archive chose."""

import bz2
import contextlib
import functools
import gzip
import io
import lzma
import os
import shutil
import struct
import tarfile
import tempfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from pathlib import PureWindowsPath
from typing import IO, Any

from genk8s_trainers.data.files import BrokenItem, SourceFile, unreadable
from genk8s_trainers.errors import UserError
from genk8s_trainers.utils.cache_dir import cache_folder
from genk8s_trainers.utils.range_file import RangeFile

SUFFIXES = (".zip", ".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tbz2", ".tar.xz", ".txz")
MAX_MEMBERS = 20_000_000
MAX_EXPANSION = 200
"""How many times its size a compressed tar may unpack to, beyond the first 64 MiB."""

_MIB = 2**20
_DECOMPRESSORS: dict[bytes, Callable[[Any], Any]] = {b"\x1f\x8b": gzip.open, b"BZh": bz2.open, b"\xfd7zXZ": lzma.open}
_DAMAGE = (tarfile.TarError, zipfile.BadZipFile, EOFError, OSError, zlib.error, lzma.LZMAError, ValueError)
_SIDE_SUFFIXES, _SIDE_FILE_BYTES = (".cls", ".txt", ".json"), 2048
_ZIP_HEADER = struct.Struct("<26xHH")
_ZIP_ENCRYPTED, _ZIP_UTF8 = 0x1, 0x800


def stem(name: str) -> str | None:
    """An archive's name without its extension, or None for another file."""
    return next((name[: -len(suffix)] for suffix in SUFFIXES if name.lower().endswith(suffix)), None)


def members(archive: SourceFile) -> list[SourceFile]:
    found = []
    try:
        start = archive.read_range(0, min(512, archive.size))
        is_zip = start.startswith(b"PK") and start[2:4] in (b"\x03\x04", b"\x05\x06")
        for member in _zip_members(archive) if is_zip else _tar_members(archive, start):
            found.append(member)
            if len(found) > MAX_MEMBERS:
                raise UserError(f"{archive.name} has over {MAX_MEMBERS:,} members. Split it.")
    except (*_DAMAGE, NotImplementedError, RecursionError):
        raise UserError(f"{archive.name} is not a whole tar or zip archive. Copy or download it again.") from None
    except BrokenItem as error:
        raise UserError(f"Cannot read {archive.name}: {error}. Check the file.") from None
    return found


def _checked_name(archive: SourceFile, name: str) -> str:
    parts = [part for part in name.replace("\\", "/").split("/") if part not in ("", ".")]
    if ".." in parts or name.startswith(("/", "\\")) or PureWindowsPath(name).is_absolute():
        raise UserError(f"The member {name[:200]!r} of {archive.name} points outside the archive. Pack it again.")
    return "/".join(parts)


def _tar_members(archive: SourceFile, start: bytes) -> Iterator[SourceFile]:
    decompress = next((opener for magic, opener in _DECOMPRESSORS.items() if start.startswith(magic)), None)
    plain = _decompressed(archive, decompress) if decompress and start[257:262] != b"ustar" else archive
    places: dict[str, tuple[int, int]] = {}
    kept: dict[int, bytes] = {}
    with _as_file(plain) as file, tarfile.open(fileobj=file, mode="r:", tarinfo=_TarHeader) as tar:
        while (member := tar.next()) is not None:
            # tarfile keeps every header that it has read, which for millions of members would fill the memory.
            tar.members.clear()  # type: ignore[attr-defined]
            name = _checked_name(archive, member.name)
            if member.isreg() and not member.issparse():
                places[name] = member.offset_data, member.size
                # Labels and captions pass through the buffer now, and would later cost a request each.
                if plain.remote and member.size <= _SIDE_FILE_BYTES and name.lower().endswith(_SIDE_SUFFIXES):
                    file.seek(member.offset_data)
                    kept[member.offset_data] = file.read(member.size)
            elif member.islnk() and (target := _checked_name(archive, member.linkname)) in places:
                places[name] = places[target]
            elif member.issym() or member.issparse():
                yield SourceFile(name, 0, archive.version, unreadable("it is a link or a sparse file"))
        # tarfile treats a truncated or damaged header as the end, so check that the end-of-archive zeros follow.
        if tar.offset >= plain.size or plain.read_range(tar.offset, min(512, plain.size - tar.offset)).strip(b"\0"):
            raise EOFError
    for name, (offset, size) in places.items():
        if offset in kept:
            yield SourceFile(name, size, archive.version, functools.partial(_read_kept, kept[offset]))
        else:
            yield SourceFile(name, size, archive.version, functools.partial(_read_within, plain, offset), plain.remote)


class _TarHeader(tarfile.TarInfo):
    def _proc_member(self, tar: tarfile.TarFile) -> Any:
        # tarfile reads a long name or extended header whole, whatever size it claims.
        if self.size < 0 or (not self.isreg() and self.size > _MIB):
            raise tarfile.ReadError
        return super()._proc_member(tar)  # type: ignore[misc]


def _read_within(archive: SourceFile, offset: int, start: int, length: int) -> bytes:
    return archive.read_range(offset + start, length)


def _read_kept(content: bytes, start: int, length: int) -> bytes:
    return content[start : start + length]


def _decompressed(archive: SourceFile, decompress: Callable[[Any], Any]) -> SourceFile:
    """Decompress a tar into an anonymous temporary file, because a compressed one allows no random access."""
    folder = cache_folder("scratch")
    folder.mkdir(parents=True, exist_ok=True)
    copy = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115
    room = shutil.disk_usage(folder).free - 256 * _MIB
    with _as_file(archive) as file, decompress(file) as stream:
        while chunk := stream.read(_MIB):
            if copy.tell() > 64 * _MIB + MAX_EXPANSION * archive.size:
                raise UserError(f"{archive.name} unpacks to over {MAX_EXPANSION} times its size. Unpack it yourself.")
            if copy.tell() > room:
                raise UserError(
                    f"{folder} has no room to unpack {archive.name}. Give a plain tar, or set GENK8S_CACHE."
                )
            copy.write(chunk)
    copy.flush()
    return SourceFile(
        archive.name, copy.tell(), archive.version, lambda start, length: os.pread(copy.fileno(), length, start)
    )


def _zip_members(archive: SourceFile) -> Iterator[SourceFile]:
    with _as_file(archive) as file, zipfile.ZipFile(file) as listing:
        for member in listing.infolist():
            name = _checked_name(archive, _zip_name(member))
            if member.flag_bits & _ZIP_ENCRYPTED:
                raise UserError(f"{archive.name} has a password. Unpack it yourself.")
            if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED, zipfile.ZIP_BZIP2):
                raise UserError(f"{archive.name} is compressed by an unusual method. Unpack it yourself.")
            if not member.filename.endswith(("/", "\\")):
                reader: Callable[[int, int], bytes] = functools.partial(_read_zipped, archive, member)
                if member.compress_type != zipfile.ZIP_STORED and stem(name) is not None:
                    reader = unreadable("it is an archive, compressed inside a zip; unpack the outer one")
                yield SourceFile(name, member.file_size, archive.version, reader, archive.remote)


def _zip_name(member: zipfile.ZipInfo) -> str:
    """Return a member's name.

    macOS and Linux write UTF-8 names without the UTF-8 flag, so zipfile reads them as cp437.
    """
    if not member.flag_bits & _ZIP_UTF8:
        with contextlib.suppress(UnicodeError):
            return member.filename.encode("cp437").decode()
    return member.filename


def _read_zipped(archive: SourceFile, member: zipfile.ZipInfo, start: int, length: int) -> bytes:
    """Read part of a member without `ZipFile`, whose shared file position would allow only one S3 request at a time."""
    try:
        header = archive.read_range(member.header_offset, _ZIP_HEADER.size)
        offset = member.header_offset + _ZIP_HEADER.size + sum(_ZIP_HEADER.unpack(header))
        if member.compress_type == zipfile.ZIP_STORED and length < member.file_size:
            return archive.read_range(offset + start, length)
        content = archive.read_range(offset, min(member.compress_size, archive.size - offset))
        if member.compress_type != zipfile.ZIP_STORED:
            deflated = member.compress_type == zipfile.ZIP_DEFLATED
            decompressor = zlib.decompressobj(-zlib.MAX_WBITS) if deflated else bz2.BZ2Decompressor()
            content = decompressor.decompress(content, member.file_size + 1)
    except (*_DAMAGE, struct.error):
        raise BrokenItem("it is damaged in the archive") from None
    if len(content) != member.file_size or zlib.crc32(content) != member.CRC:
        raise BrokenItem("it is damaged in the archive")
    return content[start : start + length]


def _as_file(source: SourceFile) -> IO[bytes]:
    return io.BufferedReader(RangeFile(source.size, source.read_range), 8 * _MIB if source.remote else 16 * 1024)
