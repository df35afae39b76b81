"""A job's log: that of its pods, merged, or the one stored in its run."""

import contextlib
import heapq
import math
import queue
import re
import threading
import time
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

from genk8s.cluster.client import Cluster, RefusedError
from genk8s.operate.job import Job, Pod
from genk8s.operate.job_snapshot import JobSnapshot, observe
from genk8s.operate.pod_logs import Line, read_log
from genk8s.operate.progress import JobProgress
from genk8s.operate.status import JobState, judge, status_of
from genk8s.operate.watching import poll, refresh
from genk8s.terminal.run_summary import note
from genk8s_trainers.errors import Genk8sError
from genk8s_trainers.runs import Run
from genk8s_trainers.runs.attempts import Attempt
from genk8s_trainers.secrets import LineMasker
from genk8s_trainers.store.records import read_all
from genk8s_trainers.sweeps.record import Sweep, trial_name

_POLL_SECONDS = 1.0
_LAST_LINES_SECONDS = 5.0
_MOST_WAITING_LINES = 10_000
_HOUR, _DAY = 3600, 86400
_RANK = re.compile(r"\[rank (\d+)\] ")


def stored_lines(run: Run, rank: int | None) -> Iterator[str]:
    """Yield the run's stored log one attempt after another, with the ranks of each merged by time.

    A sweep has the logs of its trials, one after another.
    """
    if sweep := Sweep.at(run.url):
        for trial in sweep.begun():
            yield from (f"[trial {trial_name(trial)}] {line}" for line in stored_lines(sweep.run_of(trial), rank))
    for attempt in run.attempts():
        ranks = [one for one in range(attempt.claim.world_size) if rank in (None, one)]
        logs = read_all(Attempt(run.store, attempt.number).logs, ranks)
        yield from merge_by_clock(dict(zip(ranks, logs, strict=True)))


def merge_by_clock(logs: dict[int, list[str]]) -> Iterator[str]:
    """Merge the ranks' logs by each line's time of day. A line without a time stays after the line before it."""
    clocks = (_clock(line) for lines in logs.values() for line in lines)
    start = next((clock for clock in clocks if clock is not None), 0)

    def timed(rank: int) -> Iterator[tuple[float, str]]:
        latest, place = start, -math.inf
        for line in map(LineMasker(), logs[rank]):
            if (clock := _clock(line)) is not None:
                # A step back of up to an hour is skew between threads or nodes. A larger one means that midnight has
                # passed.
                place = latest = latest + (clock - latest + _HOUR) % _DAY - _HOUR
            yield place, f"[rank {rank}] {line}"

    return (line for _, line in heapq.merge(*map(timed, logs), key=lambda entry: entry[0]))


def _clock(line: str) -> int | None:
    found = re.match(r"(\d\d):(\d\d):(\d\d) ", line)
    return int(found[1]) * _HOUR + int(found[2]) * 60 + int(found[3]) if found else None


def pod_lines(cluster: Cluster, pods: list[Pod], rank: int | None, tail: int | None) -> list[str]:
    def read(pod: Pod) -> list[Line]:
        lines = read_log(cluster, pod, tail=tail if rank is None else None)
        return [Line(line.time, text) for line in lines if (text := _shown(pod, line, rank)) is not None]

    with ThreadPoolExecutor(8) as pool:
        return [line.text for line in heapq.merge(*pool.map(read, pods), key=lambda line: line.time)]


def _shown(pod: Pod, line: Line, rank: int | None) -> str | None:
    if of_rank := _RANK.match(line.text):
        return line.text if rank in (None, int(of_rank[1])) else None
    return f"[node {pod.index}] {line.text}" if rank is None else None


def follow_lines(cluster: Cluster, job: Job, rank: int | None, tail: int | None = None) -> Iterator[str]:
    """Yield the lines of the job's present and future pods until it ends. While it waits, the reason goes to stderr."""
    lines: queue.Queue[str | RefusedError] = queue.Queue(_MOST_WAITING_LINES)
    streams: dict[str, _Stream] = {}
    said, is_first_poll = None, True

    def look() -> JobSnapshot | None:
        current = refresh(cluster, job)
        return observe(cluster, [current])[0] if current else None

    def drain(seconds: float) -> Iterator[str]:
        deadline = time.monotonic() + seconds
        with contextlib.suppress(queue.Empty):
            while (left := deadline - time.monotonic()) > 0:
                line = lines.get(timeout=left)
                if isinstance(line, RefusedError):
                    raise line
                yield line

    for snapshot in poll(look, 0):
        if snapshot is None:
            break
        for pod in (pod for pod in snapshot.workers if pod.has_log):
            if pod.uid not in streams:
                streams[pod.uid] = _Stream(cluster, rank, lines, tail if is_first_poll else None)
            streams[pod.uid].keep_up(pod)
        # A node may die between storing the last step and exiting, and then only the run tells of the end.
        is_unheard = snapshot.is_stranded and any(pod.is_lost for pod in snapshot.workers)
        if snapshot.has_ended or (is_unheard and status_of(cluster, snapshot.job).has_ended):
            break
        state, reason = judge(snapshot, JobProgress(is_training=True))
        remark = f"{state}: {reason}" if reason and state != JobState.RUNNING else None
        if remark and remark != said:
            note(remark)
        said, is_first_poll = remark, False
        yield from drain(_POLL_SECONDS)

    deadline = time.monotonic() + _LAST_LINES_SECONDS
    while (any(stream.is_open for stream in streams.values()) and time.monotonic() < deadline) or not lines.empty():
        yield from drain(0.1)


class _Stream:
    """Follows one pod's log. A proxy may cut the connection at any time, so it reconnects from the last line read."""

    def __init__(
        self, cluster: Cluster, rank: int | None, lines: "queue.Queue[str | RefusedError]", tail: int | None
    ) -> None:
        self._cluster, self._rank, self._lines, self._tail = cluster, rank, lines, tail
        self._thread: threading.Thread | None = None
        self._second: str | None = None
        self._seen: Counter[Line] = Counter()
        """The lines read in the latest second. The API resumes only at whole seconds, so it sends these again."""
        self._is_complete = False

    @property
    def is_open(self) -> bool:
        return self._thread is not None and self._thread.is_alive()

    def keep_up(self, pod: Pod) -> None:
        if not self.is_open and not self._is_complete:
            self._thread = threading.Thread(target=self._read, args=[pod], daemon=True)
            self._thread.start()

    def _read(self, pod: Pod) -> None:
        repeated, tail = self._seen.copy(), None if self._second else self._tail
        try:
            for line in read_log(self._cluster, pod, tail, self._second, follow=True):
                if repeated[line]:
                    repeated[line] -= 1
                    continue
                self._remember(line)
                if (text := _shown(pod, line, self._rank)) is not None:
                    self._lines.put(text)
            self._is_complete = pod.has_ended
        except RefusedError as error:
            self._lines.put(error)
        except Genk8sError:
            pass  # The next poll of the job tries again, and reports an outage.

    def _remember(self, line: Line) -> None:
        second = re.sub(r"\.\d+", "", line.time)
        if self._second is None or second > self._second:
            self._second, self._seen = second, Counter()
        self._seen[line] += 1
