"""The first node's task: joining what all nodes have uploaded into versions of the output, and deleting older ones."""

import collections
import dataclasses
import logging
import re
import time
from collections.abc import Iterator, Sequence

from genk8s_trainers.launcher.script.file_kinds import is_log, is_weights, without_numbers
from genk8s_trainers.launcher.script.uploader import NODES, Changes, changes_key
from genk8s_trainers.runs.attempts import Attempt
from genk8s_trainers.runs.output import PARTS, Files, Output, Version, folders_of
from genk8s_trainers.store import DamagedError

log = logging.getLogger(__name__)


@dataclasses.dataclass
class NodeReport:
    """What a node tells the first one, through the store."""

    uploads: list[tuple[int, float, float]]
    """Its latest uploads, each with the first and the last time at which the folder was in that state."""
    has_ended: bool = False
    has_finished: bool = False
    time: float = 0.0


def report_key(attempt: int, node: int) -> str:
    return f"{NODES}{attempt}-{node}-report.json"


def begin_version(output: Output, attempt: int) -> Version:
    """Fix what every node of the attempt restores, whatever an earlier attempt may still store."""
    version = dataclasses.replace(output.newest() or Version(), attempt=attempt, number=0)
    output.write(version)
    return version


class Committer:
    def __init__(self, output: Output, base: Version, nodes: int, patience_seconds: float) -> None:
        self.version = base
        self._output, self._base, self._patience = output, base, patience_seconds
        self._attempt = Attempt(output.store, base.attempt)
        self._committed = (0,) * nodes
        self._changes = {(node, 0): Changes() for node in range(nodes)}
        self._refused: set[tuple[int, ...]] = set()
        self._doubted: dict[str, tuple[float, Files]] = {}

    def commit(self, reports: Sequence[NodeReport]) -> None:
        """Store the latest state that all nodes were in at one moment, unless it looks like half a save."""
        has_finished = all(report.has_finished for report in reports)
        for uploads in _common_states(reports):
            if uploads == self._committed or any(new < old for new, old in zip(uploads, self._committed, strict=True)):
                return
            if has_finished or uploads not in self._refused:
                changes = [self._changes_of(node, upload) for node, upload in enumerate(uploads)]
                files = merge(self._base.files, changes)
                if has_finished or self._accepts(files, is_running=not any(each.has_ended for each in reports)):
                    self._write(files, uploads)
                    self._prune(changes)
                    return
                self._refused.add(uploads)

    def _changes_of(self, node: int, upload: int) -> Changes:
        if (node, upload) not in self._changes:
            if (stored := self._output.store.read_json(key := changes_key(self._base.attempt, node, upload))) is None:
                self._attempt.check_current()
                raise DamagedError(f"{self._output.store.url}/{key} has been removed.")
            self._changes[node, upload] = Changes.from_json(stored)
        return self._changes[node, upload]

    def _accepts(self, files: Files, is_running: bool) -> bool:
        before = self.version.files
        if not _has_news(before, files):
            # Some scripts make room before they save.
            return all(map(is_log, before.keys() - files.keys()))
        for folder, earlier in incomplete_folders(before, files, self._base.files):
            if (series := without_numbers(folder)) not in self._doubted:
                log.info("Waiting for %s to have as many files as %s before the output is stored.", folder, earlier)
            since, first_seen = self._doubted.setdefault(series, (time.monotonic(), files))
            # A script that writes on for this long is not in the middle of a save. Its saves have become smaller.
            if not (is_running and time.monotonic() - since > self._patience and _has_news(first_seen, files)):
                return False
        return True

    def _write(self, files: Files, uploads: tuple[int, ...]) -> None:
        before = self.version
        advanced_in = before.attempt if _has_news(before.files, files) else before.advanced_in
        version = Version(before.attempt, before.number + 1, time.time(), advanced_in, files)
        self._attempt.check_current()
        self._output.write(version)
        self.version, self._committed, self._refused, self._doubted = version, uploads, set(), {}
        self._changes = {(node, n): each for (node, n), each in self._changes.items() if n >= uploads[node]}

    def _prune(self, changes: Sequence[Changes]) -> None:
        # An attempt that begins after this check restores the version just written, or a later one.
        self._attempt.check_current()
        store, kept = self._output.store, (self._base.files, *(each.written for each in changes))
        needed = {part for files in kept for file in files.values() for part in file.parts}
        unused = [key for key in self._output.version_keys() if key < self.version.key and key != self._base.key]
        unused += [PARTS + name for name in store.children(PARTS) if name not in needed and self._is_past(name)]
        unused += [NODES + name for name in store.children(NODES) if self._is_past(name)]
        store.delete(unused)

    def drop_first_version(self) -> None:
        """Delete all that the newest version does not need. Call it only when every node has ended."""
        self._base = self.version
        self._prune([])

    def _is_past(self, name: str) -> bool:
        """Whether an object is of an earlier attempt, or of an upload that has been committed or overtaken."""
        if not (found := re.match(r"(\d+)-(\d+)-(?:(\d+)-)?", name)):
            return False
        if int(found[1]) != self._base.attempt:
            return int(found[1]) < self._base.attempt
        return found[3] is not None and int(found[3]) <= self._committed[int(found[2])]


def _common_states(reports: Sequence[NodeReport]) -> Iterator[tuple[int, ...]]:
    """For each moment at which every node was at rest, the latest first, the uploads that show it."""
    for moment in sorted({until for report in reports for _, _, until in report.uploads}, reverse=True):
        covering = [[n for n, since, until in report.uploads if since <= moment <= until] for report in reports]
        if all(covering):
            yield tuple(map(max, covering))


def merge(base: Files, changes: Sequence[Changes]) -> Files:
    """The folder as if the nodes shared it. Of two that wrote one file, the one with the lower ranks wins."""
    removed = {path for each in changes for path in each.removed}
    files = {path: file for path, file in base.items() if path not in removed}
    for each in reversed(changes[1:]):
        for path, file in each.written.items():
            # Rank 0 deletes an old checkpoint for all, but reaches only its own node's share.
            if all(file.modified > changes[0].emptied.get(folder, -1) for folder in folders_of(path)):
                files[path] = file
    files |= changes[0].written
    return {path: files[path] for path in sorted(files) if not any(folder in files for folder in folders_of(path))}


def incomplete_folders(before: Files, files: Files, base: Files) -> Iterator[tuple[str, str]]:
    """Each new numbered folder, such as checkpoint-200, that has only some of the files of the one before it."""
    old, new, restored = _numbered_folders(before), _numbered_folders(files), _numbered_folders(base)
    for folder in new.keys() - old.keys():
        series = sorted((each for each in {*old, *new} if without_numbers(each) == without_numbers(folder)), key=_order)
        if len(series) > 1 and series[-1] == folder:
            earlier = old.get(series[-2]) or new[series[-2]]
            counts = is_weights if any(map(is_weights, earlier)) else lambda name: not is_log(name)
            had, has = (collections.Counter(map(without_numbers, filter(counts, n))) for n in (earlier, new[folder]))
            # Another attempt may have had more ranks, each with a file of its own.
            if has.keys() < had.keys() if series[-2] in restored else has < had:
                yield folder, series[-2]


def _numbered_folders(files: Files) -> dict[str, list[str]]:
    found: dict[str, list[str]] = {}
    for path in files:
        for folder in folders_of(path):
            if re.search(r"\d[^/]*$", folder):
                found.setdefault(folder, []).append(path[len(folder) + 1 :])
    return found


def _order(folder: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", folder)]


def _has_news(before: Files, files: Files) -> bool:
    changed = (path for path, file in files.items() if path not in before or file.content != before[path].content)
    return not all(map(is_log, changed))
