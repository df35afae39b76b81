"""One attempt: a stretch of a run with one group of processes."""

import collections
import contextlib
import dataclasses
import json
import time
from collections.abc import Iterable, Iterator
from concurrent.futures import Future
from typing import Any

from genk8s_trainers.errors import Genk8sError
from genk8s_trainers.runs.causes import Cause
from genk8s_trainers.runs.journal import Journal, read_lines
from genk8s_trainers.secrets import mask
from genk8s_trainers.store import MissingKeyError, Store, StoreError
from genk8s_trainers.store.records import from_fields, read_record

PROGRESS_SECONDS = 5.0
"""How often a running attempt writes its progress."""
_SILENCE_SECONDS = 60.0
_PARTS_READ_AT_ONCE = 8
_CLAIM_SECONDS = 10.0


class SupersededError(Genk8sError):
    """A later attempt has claimed the run, so this one may not commit."""


@dataclasses.dataclass
class Claim:
    job: str
    world_size: int
    started: float
    held_since: float
    """When its devices began to count towards the run's time.

    If a node lived through the attempt before, that is the end of that attempt.
    """
    config: dict[str, Any]
    code_version: str
    nonce: str
    """Tells two claims apart that are otherwise equal."""
    code: dict[str, str] | None = None
    """A digest of each file and package that trains."""
    forked_from: dict[str, Any] | None = None
    """In a fork's first attempt, the settings of the checkpoint that it copied."""
    kept_step: int | None = None
    """The step from which it goes on in memory, as its first node knows it. None if it starts from the store."""


@dataclasses.dataclass
class AttemptProgress:
    time: float = 0.0
    start_step: int | None = None
    step: int | None = None
    total_steps: int | None = None
    seconds: dict[str, float] = dataclasses.field(default_factory=dict)
    """Wall time since `held_since`, by part of the goodput."""
    metrics: dict[str, Any] = dataclasses.field(default_factory=dict)
    checkpoint_failures: int = 0
    checkpoint_error: str | None = None
    """Why the latest save failed, if it did."""
    evaluation_failures: dict[str, int] = dataclasses.field(default_factory=dict)
    """How often the `preview` and the `evaluation` failed."""
    evaluation_errors: dict[str, str] = dataclasses.field(default_factory=dict)
    """For each of the two, why the latest one failed, if it did."""
    network: dict[str, Any] | None = None
    """The job's timing of an all-reduce. A single rank has none."""


@dataclasses.dataclass
class End:
    cause: str
    time: float


@dataclasses.dataclass
class Failure:
    message: str
    rank: int | None = None
    step: int | None = None
    traceback: str = ""

    def __post_init__(self) -> None:
        self.message, self.traceback = mask(self.message), mask(self.traceback)


@dataclasses.dataclass
class Ending:
    """How a worker ended."""

    cause: Cause | None
    """None if the worker only lost its peers. Another worker then reports the cause."""
    failure: Failure | None = None
    is_users_mistake: bool = False
    is_fatal: bool = False
    """Whether another attempt would only end in the same way."""
    is_culprit: bool = False
    """Whether the other ranks have found this one's state corrupt."""


@dataclasses.dataclass
class AttemptRecord:
    number: int
    claim: Claim
    progress: AttemptProgress
    cause: str | None
    """None while it runs."""
    last_seen: float
    failure: Failure | None

    @property
    def has_stepped(self) -> bool:
        return (self.progress.step or 0) > (self.progress.start_step or 0)

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> "AttemptRecord":
        parts = {"claim": Claim, "progress": AttemptProgress, "failure": Failure}
        read: dict[str, Any] = {name: stored[name] and from_fields(kind, stored[name]) for name, kind in parts.items()}
        return from_fields(cls, stored | read)


def evaluation_failures_of(attempts: Iterable[AttemptRecord]) -> dict[str, int]:
    totals = collections.Counter({"preview": 0, "evaluation": 0})
    for record in attempts:
        totals.update(record.progress.evaluation_failures)
    return dict(totals)


def number_when_claimed(attempt: Future[int], retry_seconds: float) -> int:
    """Wait for the number of an attempt that trains while it is being claimed, as for any request to the store."""
    try:
        return attempt.result(max(retry_seconds, _CLAIM_SECONDS))
    except TimeoutError:
        raise StoreError("The store has not taken the claim of this attempt yet.") from None


@dataclasses.dataclass
class Attempt:
    store: Store
    number: int

    def claim(self, claim: Claim) -> bool:
        return self.store.create_json(self._key("claim.json"), dataclasses.asdict(claim))

    def check_current(self) -> None:
        with contextlib.suppress(MissingKeyError):
            self.store.read(Attempt(self.store, self.number + 1)._key("claim.json"))
            raise SupersededError(f"Attempt {self.number + 1} has taken over {self.store.url}, so this one stops.")

    def write_progress(self, progress: AttemptProgress) -> None:
        self.store.write_json(self._key("progress.json"), dataclasses.asdict(progress))

    def end(self, cause: Cause, failure: Failure | None = None) -> None:
        """Any node may report the end. The first cause and the first failure stand."""
        if failure:
            self.store.create_json(self._key("error.json"), dataclasses.asdict(failure))
        self.store.create_json(self._key("end.json"), dataclasses.asdict(End(cause, time.time())))

    def read(self, is_latest: bool) -> AttemptRecord | None:
        claim = read_record(self.store, self._key("claim.json"), Claim)
        if claim is None:
            return None
        progress = self.read_progress()
        end = read_record(self.store, self._key("end.json"), End)
        last_seen = max(claim.started, progress.time, end.time if end else 0.0)
        is_live = is_latest and time.time() - last_seen < _SILENCE_SECONDS
        cause = end.cause if end else None if is_live else Cause.LOST
        failure = read_record(self.store, self._key("error.json"), Failure)
        return AttemptRecord(self.number, claim, progress, cause, last_seen, failure)

    def read_progress(self) -> AttemptProgress:
        return read_record(self.store, self._key("progress.json"), AttemptProgress) or AttemptProgress()

    def history_journal(self) -> Journal:
        return Journal(self.store, self._key("history/"), ".jsonl")

    def log_journal(self, rank: int) -> Journal:
        return Journal(self.store, self._key(f"logs/rank-{rank:05d}-"), ".log")

    def history(self, after: int = -1) -> Iterator[dict[str, Any]]:
        """Its rows in order, without the parts that end at or before the step `after`."""
        keys = [key for key in self.store.sizes(self._key("history/")) if key.endswith(".jsonl")]
        first = len(keys) - 1 if after >= 0 else 0
        while first > 0 and all(row["step"] > after for row in self._rows([keys[first]])):
            first -= 1
        for start in range(max(first, 0), len(keys), _PARTS_READ_AT_ONCE):
            yield from self._rows(keys[start : start + _PARTS_READ_AT_ONCE])

    def logs(self, rank: int | None) -> list[str]:
        prefix = self._key("logs/rank-" if rank is None else f"logs/rank-{rank:05d}-")
        return read_lines(self.store, [key for key in self.store.sizes(self._key("logs/")) if key.startswith(prefix)])

    def _rows(self, keys: list[str]) -> Iterator[dict[str, Any]]:
        for line in read_lines(self.store, keys):
            with contextlib.suppress(ValueError):
                if isinstance(row := json.loads(line), dict) and "step" in row:
                    yield row

    def _key(self, name: str) -> str:
        return f"attempts/{self.number:06d}/{name}"
