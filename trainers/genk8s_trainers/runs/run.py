"""A run: a prefix in a store that can be understood after its pods are gone."""

import dataclasses
import time
import uuid
from collections.abc import Sequence
from pathlib import Path
from typing import Any
from urllib.parse import quote

from genk8s_trainers.config import Config
from genk8s_trainers.config.settings import flatten, settings_of
from genk8s_trainers.errors import UserError
from genk8s_trainers.runs.attempts import Attempt, AttemptRecord
from genk8s_trainers.runs.catalog import Catalog
from genk8s_trainers.runs.manifest import SNAPSHOTS
from genk8s_trainers.runs.records import check_format, read_all, read_record
from genk8s_trainers.secrets import mask
from genk8s_trainers.store import DESK_RETRY_SECONDS, open_store

FORMAT_VERSION = 1
_EXACT_KEYS = ("train.global_batch", "train.micro_batch")


@dataclasses.dataclass
class Outcome:
    """How a job ended, for its pods that start later."""

    succeeded: bool
    message: str
    is_users_mistake: bool = False


class Run:
    def __init__(self, url: str, retry_seconds: float = DESK_RETRY_SECONDS) -> None:
        self.store = open_store(url, retry_seconds)
        self.url = self.store.url
        self.checkpoints = Catalog(self.store)
        self.snapshots = Catalog(self.store, SNAPSHOTS)

    @property
    def name(self) -> str:
        """The last part of its location."""
        return Path(self.url).resolve().name

    def exists(self) -> bool:
        return self._header() is not None

    def create(self, family: str, base_config: dict[str, Any] | None = None, is_seeded: bool = False) -> bool:
        """Begin the run, unless it exists. A fork or an import has a `base_config` that stands in for a preset."""
        header = {"format_version": FORMAT_VERSION, "family": family, "created": time.time()}
        return self.store.create_json("run.json", header | {"base_config": base_config, "is_seeded": is_seeded})

    @property
    def family(self) -> str:
        header = self._header()
        if header is None:
            raise UserError(f"There is no run at {self.url}. Give the folder or s3:// URL that was its --out.")
        return str(header["family"])

    def base_config(self) -> dict[str, Any] | None:
        return (self._header() or {}).get("base_config")

    def lacks_its_seed(self) -> bool:
        """Whether it is a fork or an import that broke off before its first checkpoint."""
        is_seeded = (self._header() or {}).get("is_seeded", False)
        return is_seeded and not self.has_begun()

    def has_begun(self) -> bool:
        """Whether it has weights of its own, so that `Config.starting_inputs` will not be read again."""
        return any(entry.manifest or entry.damage for entry in self.checkpoints.entries())

    def config(self) -> dict[str, Any]:
        """The settings of the latest attempt."""
        attempts = self.attempts()
        return attempts[-1].claim.config if attempts else {}

    def check_resumable(self, family: str, config: Config) -> None:
        """Raise `UserError` if training with these settings cannot go on from what is stored here."""
        if not self.exists():
            return
        if self.family != family:
            raise UserError(f"{self.url} is a run of {self.family}, not of {family}. Choose another --out.")
        newest = next((entry.manifest for entry in self.checkpoints.entries() if entry.manifest), None)
        if newest is None:
            if self.lacks_its_seed():
                raise UserError(f"The fork or import that began {self.url} did not finish. Run that command again.")
            return
        is_exact = config.train.exact and newest.config["train"]["exact"]
        changed = changed_fixed_keys(newest.config, config, _EXACT_KEYS if is_exact else ())
        if changed:
            raise UserError(
                f"{self.url} was trained with other settings: {', '.join(changed)}.\n"
                "Resume it with the settings it had, or choose another --out."
            )

    def attempt_numbers(self) -> list[int]:
        return sorted(int(name) for name in self.store.children("attempts/") if name.isdecimal())

    def attempts(self) -> list[AttemptRecord]:
        numbers = self.attempt_numbers()
        records = read_all(lambda number: Attempt(self.store, number).read(number == numbers[-1]), numbers)
        return [record for record in records if record]

    def history(self) -> list[dict[str, Any]]:
        """The logged rows in step order. Of steps that were trained twice, the later attempt's rows stand."""
        rows: dict[int, dict[str, Any]] = {}
        for record in self.attempts():
            if (start := record.progress.start_step) is not None:
                while rows and next(reversed(rows)) > start:
                    rows.popitem()
            for row in Attempt(self.store, record.number).history():
                rows.setdefault(row["step"], {}).update(row)
        return [rows[step] for step in sorted(rows)]

    def logs(self, rank: int | None = None) -> list[str]:
        return [line for number in self.attempt_numbers() for line in Attempt(self.store, number).logs(rank)]

    def write_preview(self, step: int, name: str, content: bytes) -> None:
        self.store.write(f"previews/{step:010d}/{name}", content)

    def previews(self) -> dict[int, list[str]]:
        """The keys of the preview files, by step."""
        found: dict[int, list[str]] = {}
        for key in self.store.sizes("previews/"):
            _, step, *path = key.split("/")
            if step.isdecimal() and path and not path[-1].startswith("."):
                found.setdefault(int(step), []).append(key)
        return found

    def outcome(self, job: str) -> Outcome | None:
        return read_record(self.store, _outcome_key(job), Outcome)

    def record_outcome(self, job: str, outcome: Outcome) -> None:
        fields = dataclasses.asdict(outcome) | {"message": mask(outcome.message)}
        self.store.create_json(_outcome_key(job), fields)

    def note_false_start(self, job: str, host: str) -> int:
        """Count a start that failed on this host. Every new attempt begins the count anew."""
        folder = f"jobs/{quote(job, safe='')}/false-starts/{len(self.attempt_numbers())}-{quote(host, safe='')}/"
        self.store.write(folder + uuid.uuid4().hex, b"")
        return len(self.store.children(folder))

    def _header(self) -> dict[str, Any] | None:
        header = self.store.read_json("run.json")
        if header is not None:
            if "family" not in header or "format_version" not in header:
                raise UserError(f"{self.url}/run.json was not written by genk8s. Choose another folder.")
            check_format(header["format_version"], FORMAT_VERSION, self.url)
        return header


def changed_fixed_keys(stored: dict[str, Any], config: Config, also: Sequence[str] = ()) -> list[str]:
    """The settings that give the weights their meaning and differ from the stored ones, with both values."""
    old, new = flatten(stored), flatten(dataclasses.asdict(config))
    fixed = [key for key, leaf in settings_of(type(config)).items() if leaf.rules.fixed or key in also]
    return [f"{key} ({old[key]}, now {new[key]})" for key in fixed if old.get(key, new[key]) != new[key]]


def _outcome_key(job: str) -> str:
    return f"jobs/{quote(job, safe='')}.json"
