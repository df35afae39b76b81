"""Recognise what genk8s wrote inside a user's data folder (runs, samples, prepared data, caches), to leave it out."""

import json
import posixpath
from collections.abc import Iterable

from genk8s_trainers.data.files import BrokenItem, SourceFile
from genk8s_trainers.runs.run import RUN_ENTRIES
from genk8s_trainers.store.ledger import LEDGER, RECORD_NAME, RECORDS, parse_ledger

# Only these entries, and those of a run, are left out, because the user's own files may lie in the same folder.
CACHE_ENTRIES = frozenset(
    {"code", "compiled", "families", "features", "hub", "inputs", "prepared", "scratch", "shards"}
)
CONTACT_SHEET = "contact-sheet.png"
_PREPARED_MARKS = ("genk8s-data.json", "genk8s-prepare.json")
_PREPARED_ENTRIES = frozenset({*_PREPARED_MARKS, "broken.json", CONTACT_SHEET, "shards", "work", "code"})
MARKS = frozenset({"run.json", *_PREPARED_MARKS})
"""A folder with one of these files also holds other output of genk8s."""
CACHE_TAG = "CACHEDIR.TAG"
"""The usual mark of a cache, which the model hub's client writes too."""
WANDB_PREFIX = "offline-run-"
_LARGEST_HEADER_BYTES = 2**20


def entries_marked_by(mark: SourceFile) -> frozenset[str]:
    """Return the names that genk8s writes in the same folder as this file, which is one of `MARKS`."""
    if posixpath.basename(mark.name) in _PREPARED_MARKS:
        return _PREPARED_ENTRIES
    try:
        header = json.loads(mark.read()) if mark.size < _LARGEST_HEADER_BYTES else None
    except (BrokenItem, ValueError, RecursionError):
        return frozenset()
    # Other tools write a run.json too.
    return RUN_ENTRIES if isinstance(header, dict) and {"format_version", "family"} <= header.keys() else frozenset()


def without_outputs(files: list[SourceFile]) -> list[SourceFile]:
    """A flat listing without the runs, prepared data, caches and W&B segments in it."""
    ours = set[str]()
    for file in files:
        folder, slash, name = file.name.rpartition("/")
        if name in MARKS:
            ours.update(folder + slash + entry for entry in entries_marked_by(file))
        elif name == CACHE_TAG and folder:
            ours.add(folder)
        if WANDB_PREFIX in folder:
            ours.update(path for path in _paths_to(folder) if posixpath.basename(path).startswith(WANDB_PREFIX))
    return [file for file in files if ours.isdisjoint(_paths_to(file.name))] if ours else files


def _paths_to(name: str) -> Iterable[str]:
    while name:
        yield name
        name = name.rpartition("/")[0]


def ledger_folder(name: str) -> str | None:
    """For a ledger or one of its records, the folder of its samples: empty, or ending in a slash."""
    if ".genk8s" not in name:
        return None
    folder, slash, base = name.rpartition("/")
    if base == LEDGER:
        return folder + slash
    is_record = RECORD_NAME.fullmatch(base) and f"/{folder}/".endswith(f"/{RECORDS}")
    return f"{folder}/".removesuffix(RECORDS) if is_record else None


def samples_among(files: list[SourceFile], location: str) -> dict[str, str]:
    """The files that a ledger among them lists, each with that ledger's folder.

    A file of another size has been replaced by the user. Checksums are not compared, which would read every sample.
    """
    listed: dict[tuple[str, int | None], str] = {}
    for file in files:
        if (folder := ledger_folder(file.name)) is None:
            continue
        try:
            entries = parse_ledger(file.read(), f"{file.name} in {location}")
        except BrokenItem:
            # The record is gone if a sampling job has finished since the listing.
            continue
        listed |= {(folder + key, digest[0] if digest else None): folder for key, digest in entries.items()}
    pairs = (pair for file in files for pair in ((file.name, file.size), (file.name, None))) if listed else ()
    return {pair[0]: listed[pair] for pair in pairs if pair in listed}
