"""A sweep in its store."""

import dataclasses
import re
from pathlib import Path
from typing import Any

from genk8s_trainers.errors import UserError
from genk8s_trainers.runs import Run
from genk8s_trainers.runs.leases import Leases
from genk8s_trainers.runs.run import RUN_ENTRIES, SWEEP_FILE, WRITTEN_FIRST
from genk8s_trainers.secrets import mask
from genk8s_trainers.store import CLIENT_RETRY_SECONDS, DamagedError, open_store
from genk8s_trainers.store.records import check_format, from_fields, read_all, read_record
from genk8s_trainers.sweeps.halving import Result, Results, Standing, Verdict, standing_of

FORMAT_VERSION = 1
TRIALS, RESULTS, CLAIMS = "trials/", "results/", "claims/"
_RESULT = re.compile(r"(\d+)-(\d{3})\.json")


@dataclasses.dataclass
class Trial:
    overrides: dict[str, str]
    """The varied keys, with their values as they are typed."""
    settings: dict[str, Any]
    """The same, as the config holds them."""


@dataclasses.dataclass
class Definition:
    family: str
    preset: str
    settings: dict[str, Any]
    """The first trial's, by dotted key. Every trial starts from these, whatever becomes of the preset."""
    vary: list[str]
    seed: int
    trials: list[Trial]
    metric: str
    maximize: bool
    rungs: int
    created: float

    def standing(self, results: Results) -> Standing:
        return standing_of(results, len(self.trials), self.rungs, self.maximize)


def trial_name(trial: int) -> str:
    return f"{trial:03d}"


class Sweep:
    def __init__(self, url: str, retry_seconds: float = CLIENT_RETRY_SECONDS) -> None:
        self.store, self._retry_seconds = open_store(url, retry_seconds), retry_seconds
        self.url = self.store.url
        self.leases = Leases(self.store)
        self._settled: dict[str, Result] = {}

    @classmethod
    def at(cls, url: str, retry_seconds: float = CLIENT_RETRY_SECONDS) -> "Sweep | None":
        sweep = cls(url, retry_seconds)
        return sweep if SWEEP_FILE in sweep.store.children() else None

    @property
    def name(self) -> str:
        return Path(self.url).resolve().name

    def definition(self) -> Definition | None:
        if (stored := self.store.read_json(SWEEP_FILE)) is None:
            return None
        if "format_version" not in stored or "vary" not in stored:
            raise UserError(f"{self.url}/{SWEEP_FILE} was not written by genk8s. Choose another folder.")
        check_format(stored["format_version"], FORMAT_VERSION, self.url)
        try:
            return from_fields(Definition, stored | {"trials": [from_fields(Trial, each) for each in stored["trials"]]})
        except (TypeError, KeyError, AttributeError):
            raise DamagedError(f"{self.url}/{SWEEP_FILE} is damaged: a field is missing.") from None

    def check_is_vacant(self) -> None:
        """A new sweep may share its folder with the user's files, but not with a run or under a name that it uses."""
        names = set(self.store.children())
        own = {folder.rstrip("/") for folder in (TRIALS, RESULTS, CLAIMS)}
        if "run.json" in names:
            raise UserError(f"{self.url} is a run, and a sweep needs a folder of its own. Choose another --out.")
        # Another pod of the same job may have begun the sweep just now.
        if (taken := sorted(names & (own | RUN_ENTRIES) - WRITTEN_FIRST)) and SWEEP_FILE not in names:
            raise UserError(f"{self.url} holds {', '.join(taken)}, and is no sweep. Choose another --out.")

    def create(self, definition: Definition) -> bool:
        return self.store.create_json(SWEEP_FILE, _as_stored(definition))

    def replace(self, definition: Definition) -> None:
        self.store.write_json(SWEEP_FILE, _as_stored(definition))

    def has_trained(self) -> bool:
        return self.leases.seem_live() or any(self.run_of(trial).has_begun() for trial in self.begun())

    def forget_results(self) -> None:
        self.store.delete(RESULTS + name for name in self.store.children(RESULTS) if _RESULT.fullmatch(name))

    def run_of(self, trial: int) -> Run:
        return Run(self.url_of(trial), self._retry_seconds)

    def url_of(self, trial: int) -> str:
        return f"{self.url}/{TRIALS}{trial_name(trial)}"

    def begun(self) -> list[int]:
        """The trials that have a folder."""
        return [int(name) for name in self.store.children(TRIALS) if re.fullmatch("[0-9]{3}", name)]

    def claimed(self) -> list[int]:
        return [int(name) for name in self.store.children(CLAIMS) if name.isdecimal()]

    def results(self) -> dict[tuple[int, int], Result]:
        """Only a failure can be replaced, so no other result is read twice."""
        places = {name: found for name in self.store.children(RESULTS) if (found := _RESULT.fullmatch(name))}
        unread = [name for name in places if name not in self._settled]
        read = dict(zip(unread, read_all(self._read_result, unread), strict=True))
        self._settled |= {name: result for name, result in read.items() if result and result.verdict != Verdict.FAILED}
        known = read | self._settled
        return {(int(found[1]), int(found[2])): result for name, found in places.items() if (result := known[name])}

    def record(self, rung: int, trial: int, result: Result) -> None:
        fields = dataclasses.asdict(result) | {"reason": result.reason and mask(result.reason)}
        self.store.write_json(f"{RESULTS}{rung}-{trial_name(trial)}.json", fields)

    def _read_result(self, name: str) -> Result | None:
        return read_record(self.store, RESULTS + name, Result)


def _as_stored(definition: Definition) -> dict[str, Any]:
    return {"format_version": FORMAT_VERSION, **dataclasses.asdict(definition)}
