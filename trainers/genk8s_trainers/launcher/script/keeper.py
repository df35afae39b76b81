"""Keeping a node's output folder in the run during one attempt. Three threads watch it, upload it and commit it."""

import dataclasses
import logging
import threading
import time
from collections.abc import Callable, Sequence

from genk8s_trainers.errors import Genk8sError, describe_error
from genk8s_trainers.launcher.script.committer import Committer, NodeReport, report_key
from genk8s_trainers.launcher.script.file_kinds import is_log, is_text_log
from genk8s_trainers.launcher.script.folder import OutputFolder
from genk8s_trainers.launcher.script.process_tree import descendants, open_for_writing
from genk8s_trainers.launcher.script.rank import Rank
from genk8s_trainers.launcher.script.uploader import Uploader
from genk8s_trainers.launcher.script.watcher import LONG_OPEN, LOOK_SECONDS, PATIENCE, Look, Rest, Watcher
from genk8s_trainers.runs.attempts import PROGRESS_SECONDS, Attempt, AttemptProgress, SupersededError
from genk8s_trainers.runs.output import Output, Version
from genk8s_trainers.store.records import read_all, read_record

log = logging.getLogger(__name__)

_FOR_EVER = 1e18
_UPLOADS_REPORTED = 32
_EXCHANGE_SECONDS = 0.5
_WATCHING_SHARE = 0.1
"""The most of one core that is spent on watching a folder with many files."""


class OutputKeeper:
    def __init__(
        self,
        output: Output,
        folder: OutputFolder,
        base: Version,
        ranks: Sequence[Rank],
        node: int,
        nodes: int,
        settle_seconds: float,
    ) -> None:
        self.failures = 0
        self.error: str | None = None
        """Why the latest upload or commit failed, if it did."""
        self.is_superseded = False
        self.has_done_its_share = False
        """Whether this node's last upload is stored, and on the first node committed if it can be."""
        self.is_done = False
        """The same, except that the first node has also heard the last of every other."""
        self.have_all_finished = False
        self.heard_at = time.monotonic()
        """When the quietest node that has not ended was last heard from."""
        self._store, self._folder, self._ranks, self._settle = output.store, folder, ranks, settle_seconds
        self._node, self._nodes, self._attempt = node, nodes, Attempt(output.store, base.attempt)
        self._closed, self._lock = threading.Event(), threading.Lock()
        self._watcher = Watcher(settle_seconds, {path: stamp for path, (stamp, _) in folder.known.items()}, time.time())
        self._uploader = Uploader(output.store, folder, base, node, self._closed)
        self._committer = Committer(output, base, nodes, PATIENCE * settle_seconds) if node == 0 else None
        self._uploads = [(0, self._watcher.latest.rest)]
        self._writing: dict[str, bool] = {}
        self._open_when_stopped: set[str] = set()
        self._last_look: Look | None = None
        self._has_ended = False
        self._errors: dict[str, str] = {}
        self._uploaded_at = self._warned_at = time.monotonic()
        self._sent_at, self._sent = 0.0, (0, 0.0, False)
        self._heard: dict[int, tuple[float, float]] = {}
        self._threads = [
            threading.Thread(target=self._repeat, args=work, name=work[0].__name__.strip("_"), daemon=True)
            for work in ((self._watch, LOOK_SECONDS), (self._upload, LOOK_SECONDS / 4), (self._exchange, LOOK_SECONDS))
        ]

    @property
    def is_quiet(self) -> bool:
        return self._watcher.is_quiet

    @property
    def version(self) -> Version | None:
        return self._committer.version if self._committer else None

    def start(self) -> None:
        for thread in self._threads:
            thread.start()

    def close(self) -> None:
        self._closed.set()
        for thread in self._threads:
            thread.join()

    def is_at_rest_now(self) -> bool:
        """Call it while the ranks are frozen, just before they are told to stop."""
        self._look(is_thorough=True)
        self._open_when_stopped = set(self._writing)
        return self._watcher.is_quiet

    def end(self) -> None:
        """Decide what the folder is worth, now that all of this node's ranks have exited."""
        self._look(is_thorough=True)
        ranks, watcher, now = self._ranks, self._watcher, time.time()
        has_finished = all(rank.has_finished for rank in ranks)
        cut = {path for rank in ranks for path in rank.cut}
        if has_finished and cut:
            log.warning("Left out %s, which a child was still writing when the script ended.", ", ".join(sorted(cut)))
        if not all(rank.report or rank.has_finished for rank in ranks):
            cut |= self._open_when_stopped
        is_whole = all(rank.has_left_whole_files for rank in ranks) and all(map(watcher.is_incidental, cut))
        # Ranks that only lost their peers, or died of the signal, may have been between two files of a save.
        is_meant = watcher.rest is not None or any(rank.has_ended_itself for rank in ranks)
        if has_finished or (is_whole and is_meant):
            # A node that fell silent may owe its share of a save that the others go on to write.
            is_final = all((rank.report or rank.has_ended_itself) and not rank.has_own_error for rank in ranks)
            rest = Rest(watcher.rest.since if watcher.rest else now, _FOR_EVER if is_final else now)
            if not has_finished:
                logs = filter(is_text_log, cut & watcher.appended_to)
                cut -= {path for path in logs if self._folder.drop_partial_line(path)}
            self._last_look = Look(self._folder.scan(), cut, set(), rest, is_confirmed=True, emptied=watcher.emptied)
        else:
            self._last_look = watcher.latest

    def _repeat(self, work: Callable[[], float | None], seconds: float) -> None:
        pause = 0.0
        while not self._closed.wait(pause):
            try:
                pause = work() or seconds
                self._errors.pop(work.__name__, None)
            except SupersededError:
                self.is_superseded = True
                return
            except Exception as error:
                self.failures, pause = self.failures + 1, min(self._settle, PROGRESS_SECONDS)
                if self._errors.get(work.__name__) != (message := describe_error(error)):
                    log.warning(
                        "The output is not stored yet: %s", message, exc_info=not isinstance(error, Genk8sError)
                    )
                self._errors[work.__name__] = message
            self.error = next(iter(self._errors.copy().values()), None)

    def _watch(self) -> float:
        began = time.thread_time()
        if self._last_look is None:
            self._look(is_thorough=False)
        return max(LOOK_SECONDS, (time.thread_time() - began) / _WATCHING_SHARE)

    def _look(self, is_thorough: bool) -> None:
        with self._lock:
            now, stamps = time.time(), self._folder.scan()
            # Listing the open files costs more than the scan, and an idle folder needs no such list.
            if is_thorough or self._writing or stamps != self._watcher.stamps:
                pids = descendants(rank.parent_pid for rank in self._ranks if rank.parent_pid and not rank.has_exited)
                cut = {path: False for rank in self._ranks for path in rank.cut}
                self._writing = cut | open_for_writing(pids, self._folder.path)
            self._watcher.look(now, stamps, self._writing, all(rank.is_sound for rank in self._ranks))

    def _upload(self) -> float | None:
        if self._has_ended:
            return None
        last = self._last_look
        look, waited = last or self._watcher.latest, time.monotonic() - self._uploaded_at
        is_new = look.rest is not self._uploads[-1][1]
        if not (last or is_new):
            changed = self._uploader.differences(look) if waited > self._settle else set()
            if not changed or (all(map(is_log, changed)) and waited < LONG_OPEN * self._settle):
                self._warn_if_restless()
                return LOOK_SECONDS
        if look.is_confirmed is not False and self._uploader.upload(look):
            while look.is_confirmed is None and not self._closed.wait(LOOK_SECONDS / 4):
                pass
            if look.is_confirmed:
                self._uploads = [*self._uploads[-_UPLOADS_REPORTED:], (self._uploader.number, look.rest)]
                self._uploaded_at = self._warned_at = time.monotonic()
        elif last and last is not self._watcher.latest:
            raise Genk8sError(f"Something still changes {self._folder.path}, although the script has ended.")
        self._warn_if_restless()
        self._has_ended = last is not None
        return None

    def _warn_if_restless(self) -> None:
        if self._watcher.rest is self._uploads[-1][1]:
            self._warned_at = time.monotonic()
        elif time.monotonic() - self._warned_at > 2 * PATIENCE * self._settle:
            self._warned_at = time.monotonic()
            log.warning("The output is not being stored, as the script writes without a pause that allows it.")

    def _exchange(self) -> float | None:
        if self.is_done:
            return None
        has_ended = self._has_ended
        uploads = [(number, rest.since, rest.until) for number, rest in self._uploads]
        own = NodeReport(uploads, has_ended, has_ended and all(r.has_finished for r in self._ranks), time.time())
        is_due = time.monotonic() - self._sent_at > min(PROGRESS_SECONDS, self._settle)
        if self._committer is None:
            if is_due or self._sent != (*uploads[-1][:2], has_ended):
                self._store.write_json(report_key(self._attempt.number, self._node), dataclasses.asdict(own))
                self._sent_at, self._sent = time.monotonic(), (*uploads[-1][:2], has_ended)
            self.is_done = self.has_done_its_share = has_ended
            return None
        if is_due or (has_ended and not self.has_done_its_share):
            self._attempt.check_current()
            progress = AttemptProgress(time.time(), checkpoint_failures=self.failures, checkpoint_error=self.error)
            self._attempt.write_progress(progress)
            self._sent_at = time.monotonic()
        reports = [own, *self._read_reports()]
        self._committer.commit(reports)
        if all(report.has_ended for report in reports):
            self._committer.drop_first_version()
            self.have_all_finished, self.is_done = all(report.has_finished for report in reports), True
        self.has_done_its_share = has_ended
        return _EXCHANGE_SECONDS if self._nodes > 1 else None

    def _read_reports(self) -> list[NodeReport]:
        keys = [report_key(self._attempt.number, node) for node in range(1, self._nodes)]
        reports = [each or NodeReport([]) for each in read_all(lambda k: read_record(self._store, k, NodeReport), keys)]
        for node, report in enumerate(reports):
            if report.has_ended or node not in self._heard or self._heard[node][0] != report.time:
                self._heard[node] = report.time, time.monotonic()
        self.heard_at = min((heard for _, heard in self._heard.values()), default=time.monotonic())
        return reports
