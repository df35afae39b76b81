"""Writing to a path that the user gives, without replacing a file that genk8s did not write."""

import json
import re
from pathlib import Path

import xxhash

from genk8s_trainers.errors import UserError
from genk8s_trainers.inputs import split_url
from genk8s_trainers.store import MissingKeyError, Store, is_remote, open_store

_SEAL = b"<!-- genk8s report "
# Older reports have no checksum, so they are recognised by their first lines.
_UNSEALED_REPORT = re.compile(rb"<!doctype html>.{,400}default-src 'none'.{,200}<title>[^<]* - genk8s</title>", re.S)
_LARGEST_HEADER_BYTES = 100_000_000
"""The limit of the safetensors format."""


def locate(out: str) -> tuple[Store, str]:
    """Split a file's location into the store that holds it and its name there."""
    if is_remote(out):
        return split_url(out)
    path = Path(open_store(out).url)
    return open_store(str(path.parent)), path.name


def exists(store: Store, name: str) -> bool:
    """Whether the name is taken.

    A listing alone would miss another spelling on a case-insensitive file system, and a read alone would miss a
    dangling link.
    """
    try:
        store.read_range(name, 0, 1)
    except MissingKeyError:
        return name in store.children()
    return True


def sealed(page: bytes) -> bytes:
    """Append the page's checksum as a comment, so that a later `report` can tell that nobody has edited the file."""
    return page + _SEAL + xxhash.xxh3_128_hexdigest(page).encode() + b" -->\n"


def check_report_may_go(store: Store, name: str) -> None:
    if not exists(store, name):
        return
    content = store.read(name)
    page, seal, _ = content.rpartition(_SEAL)
    if not (content == sealed(page) if seal else _UNSEALED_REPORT.match(content)):
        raise UserError(
            f"{store.url}/{name} exists, and is not a report as genk8s wrote it. Move it away, or choose another --out."
        )


def check_export_may_go(store: Store, name: str, force: bool) -> None:
    if not exists(store, name):
        return
    if not _is_export(store, name):
        raise UserError(
            f"{store.url}/{name} exists, and is not an export of genk8s. Move it away, or choose another --out."
        )
    if not force:
        raise UserError(f"{store.url}/{name} exists. Choose another --out, or add --force.")


def _is_export(store: Store, name: str) -> bool:
    try:
        length = int.from_bytes(store.read_range(name, 0, 8), "little")
        return (
            length <= _LARGEST_HEADER_BYTES
            and "genk8s" in json.loads(store.read_range(name, 8, length))["__metadata__"]
        )
    except (MissingKeyError, ValueError, KeyError, TypeError, RecursionError):
        return False
