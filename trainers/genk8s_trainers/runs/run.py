"""A run: a prefix in a store that can be understood after its pods are gone."""

import dataclasses
import hashlib
import time
import uuid
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any
from urllib.parse import quote

from genk8s_trainers.errors import UserError
from genk8s_trainers.runs.attempts import Attempt, AttemptRecord
from genk8s_trainers.runs.checkpoint_index import SAVED_MARKER, CheckpointIndex
from genk8s_trainers.runs.history import Row, read_history
from genk8s_trainers.runs.leases import Leases
from genk8s_trainers.runs.manifest import SNAPSHOTS, Manifest
from genk8s_trainers.runs.output import FOLDER as SCRIPT_OUTPUT
from genk8s_trainers.runs.output import Output
from genk8s_trainers.runs.record_cache import NEWEST_LEFT_OUT, RecordCache
from genk8s_trainers.secrets import mask
from genk8s_trainers.store import CLIENT_RETRY_SECONDS, Store, open_store
from genk8s_trainers.store.records import check_format, read_all, read_record

FORMAT_VERSION = 1
SWEEP_FILE = "sweep.json"
WRITTEN_FIRST = frozenset({"code", "jobs", "leases"})
"""What a job may write before it has created its run."""
RUN_ENTRIES = WRITTEN_FIRST | {
    *("run.json", SAVED_MARKER, "attempts", "checkpoints", "snapshots", "index"),
    *("previews", "samples", "evaluations", "trackers", "compiled", "profiles", SCRIPT_OUTPUT),
}
BEING_DELETED = "is_being_deleted"
"""The field of `run.json` that `genk8s delete` sets before it removes anything."""
PREVIEW_NAMES = "previews/names/"


def preview_name_key(name: str) -> str:
    """A family chooses the names of its previews, so an empty file at this key says that it has used this one."""
    return PREVIEW_NAMES + hashlib.sha256(name.encode(errors="surrogateescape")).hexdigest()[:16]


def is_script(family: str) -> bool:
    """A script's file name stands where a family's name would, and no family's name has a dot."""
    return family.lower().endswith(".py")


@dataclasses.dataclass
class Outcome:
    """How a job ended, for its pods that start later."""

    succeeded: bool
    message: str
    is_users_mistake: bool = False


@dataclasses.dataclass
class StartupFailure:
    """Why a pod could not join its job."""

    message: str
    host: str
    time: float


class Run:
    def __init__(self, url: str | Store, retry_seconds: float = CLIENT_RETRY_SECONDS) -> None:
        self.store = url if isinstance(url, Store) else open_store(url, retry_seconds)
        self.url = self.store.url
        self.checkpoints = CheckpointIndex(self.store)
        self.snapshots = CheckpointIndex(self.store, SNAPSHOTS)
        self.output = Output(self.store)
        self.leases = Leases(self.store)
        self._attempts = RecordCache(self.store, "attempts")
        self._preview_names: set[str] = set()

    def catalog_of(self, manifest: Manifest) -> CheckpointIndex:
        return self.snapshots if manifest.kind == SNAPSHOTS else self.checkpoints

    @property
    def name(self) -> str:
        """The last part of its location."""
        return Path(self.url).resolve().name

    def exists(self) -> bool:
        return self._header() is not None

    def check_is_vacant(self) -> None:
        """A new run may share its folder with the user's files, but not with any under a name that it writes to."""
        if SWEEP_FILE in (names := self.store.children()):
            raise UserError(f"{self.url} is a sweep. Go on with it by `genk8s sweep`, or choose another --out.")
        taken = sorted(RUN_ENTRIES.intersection(names) - WRITTEN_FIRST)
        # Another node of the same job may have created the run just now.
        if taken and "run.json" not in taken:
            raise UserError(f"{self.url} holds {', '.join(taken)}, where a run would write. Choose another --out.")

    def create(self, family: str, base_config: dict[str, Any] | None = None, is_seeded: bool = False) -> bool:
        """Begin the run, unless it exists. A fork or an import has a `base_config` that stands in for a preset."""
        header = {"format_version": FORMAT_VERSION, "family": family, "created": time.time()}
        return self.store.create_json("run.json", header | {"base_config": base_config, "is_seeded": is_seeded})

    @property
    def family(self) -> str:
        header = self._header()
        if header is None and SWEEP_FILE in self.store.children():
            raise UserError(f"{self.url} is a sweep. Give one of its trials; `genk8s inspect` names the best.")
        if header is None:
            raise UserError(f"There is no run at {self.url}. Give the folder or s3:// URL that was its --out.")
        return str(header["family"])

    def base_config(self) -> dict[str, Any] | None:
        return (self._header() or {}).get("base_config")

    def lacks_its_seed(self) -> bool:
        """Whether it is a fork or an import that broke off before its first checkpoint."""
        is_seeded = (self._header() or {}).get("is_seeded", False)
        return is_seeded and not self.has_begun() and SAVED_MARKER not in self.store.children()

    def has_begun(self) -> bool:
        """Whether it has weights of its own, so that `Config.starting_inputs` will not be read again."""
        return any(entry.info or entry.damage for entry in self.checkpoints.entries())

    def attempt_numbers(self) -> list[int]:
        return sorted(int(name) for name in self.store.children("attempts/") if name.isdecimal())

    def attempts(self) -> list[AttemptRecord]:
        """Oldest first. The index stands in for the older ones, also where their folders have been removed."""
        indexed, numbers = self._attempts.records, self.attempt_numbers()
        unread = [number for number in numbers if str(number) not in indexed]
        fresh = [r for r in read_all(lambda n: Attempt(self.store, n).read(n == numbers[-1]), unread) if r]
        records = sorted([*map(AttemptRecord.from_json, indexed.values()), *fresh], key=lambda record: record.number)
        if settled := [record for record in fresh if record.number <= numbers[-1] - NEWEST_LEFT_OUT]:
            self._attempts.update(indexed | {str(record.number): dataclasses.asdict(record) for record in settled})
        return records

    def history(self) -> list[Row]:
        return list(self.stream_history())

    def stream_history(self, after: int = -1) -> Iterator[Row]:
        """The logged rows of the steps above `after`, in order."""
        return read_history(self.store, self.attempts(), after)

    def logs(self, rank: int | None = None) -> list[str]:
        return [line for number in self.attempt_numbers() for line in Attempt(self.store, number).logs(rank)]

    def write_preview(self, step: int, name: str, content: bytes) -> None:
        if name not in self._preview_names:
            self.store.write(preview_name_key(name), b"")
            self._preview_names.add(name)
        self.store.write(f"previews/{step:010d}/{name}", content)

    def preview_steps(self) -> list[int]:
        return [int(name) for name in self.store.children("previews/") if name.isdecimal()]

    def previews(self, steps: Iterable[int] | None = None) -> dict[int, list[str]]:
        """The keys of the preview files of these steps, or of all."""
        folders = ["previews/"] if steps is None else [f"previews/{step:010d}/" for step in steps]
        found: dict[int, list[str]] = {}
        for key in (key for keys in read_all(self.store.sizes, folders) for key in keys):
            _, step, *path = key.split("/")
            if step.isdecimal() and path and not path[-1].startswith("."):
                found.setdefault(int(step), []).append(key)
        return found

    def outcome(self, job: str) -> Outcome | None:
        return read_record(self.store, _outcome_key(job), Outcome)

    def record_outcome(self, job: str, outcome: Outcome) -> None:
        fields = dataclasses.asdict(outcome) | {"message": mask(outcome.message)}
        self.store.create_json(_outcome_key(job), fields)

    def note_startup_failure(self, job: str, failure: StartupFailure) -> int:
        """Record it, and return how many its host has had. Every new attempt begins the count anew."""
        self.store.write_json(_startup_failure_key(job), vars(failure) | {"message": mask(failure.message)})
        host = quote(failure.host, safe="")
        folder = f"jobs/{quote(job, safe='')}/false-starts/{len(self.attempt_numbers())}-{host}/"
        self.store.write(folder + uuid.uuid4().hex, b"")
        return len(self.store.children(folder))

    def latest_startup_failure(self, job: str) -> StartupFailure | None:
        return read_record(self.store, _startup_failure_key(job), StartupFailure)

    def _header(self) -> dict[str, Any] | None:
        header = self.stored_header()
        if header and header.get(BEING_DELETED):
            raise UserError(f"{self.url} is partly deleted. Remove the rest with `genk8s delete`.")
        return header

    def stored_header(self) -> dict[str, Any] | None:
        """What `run.json` holds, also if the run is being deleted."""
        header = self.store.read_json("run.json")
        if header is not None:
            if "family" not in header or "format_version" not in header:
                raise UserError(f"{self.url}/run.json was not written by genk8s. Choose another folder.")
            check_format(header["format_version"], FORMAT_VERSION, self.url)
        return header


def _startup_failure_key(job: str) -> str:
    return f"jobs/{quote(job, safe='')}/startup-failure.json"


def _outcome_key(job: str) -> str:
    return f"jobs/{quote(job, safe='')}.json"
