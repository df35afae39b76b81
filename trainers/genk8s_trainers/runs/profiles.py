"""Asking a live run for a profile, and its answer. Both go through the store, which is all that a pod reads."""

import dataclasses
import re
import secrets
import time

from genk8s_trainers.secrets import mask
from genk8s_trainers.store import Store
from genk8s_trainers.store.records import check_format, read_record

FOLDER = "profiles"
FORMAT_VERSION = 1
POLL_SECONDS = 10.0
"""How often rank 0 looks for a request."""
MOST_STEPS = 100
RECORDING, DONE, FAILED = "recording", "done", "failed"
STEP_LABEL = "step "
"""Begins the name of a step's slice in a trace."""

_REQUEST = f"{FOLDER}/request.json"
_ID = re.compile(r"\d{8}-\d{6}-[0-9a-f]{6}")
PROFILE_KEY = re.compile(rf"{FOLDER}/(request\.json|{_ID.pattern}/(profile\.json|trace\.json\.gz))")
_CLOCK_MARGIN_SECONDS = 120.0


@dataclasses.dataclass
class Request:
    steps: int
    rank: int
    expires: float
    """When its client stops waiting. One that was killed leaves the request behind."""
    id: str = dataclasses.field(
        default_factory=lambda: f"{time.strftime('%Y%m%d-%H%M%S', time.gmtime())}-{secrets.token_hex(3)}"
    )
    format_version: int = FORMAT_VERSION

    @property
    def is_valid(self) -> bool:
        """Its id becomes part of a key, and anyone who can write to the run may have made it up."""
        if not all(type(number) in (int, float) for number in (self.steps, self.expires, self.format_version)):
            return False
        is_current = self.format_version <= FORMAT_VERSION and time.time() < self.expires + _CLOCK_MARGIN_SECONDS
        has_id = isinstance(self.id, str) and _ID.fullmatch(self.id) is not None
        return is_current and has_id and type(self.rank) is int and 1 <= self.steps <= MOST_STEPS


@dataclasses.dataclass
class Profile:
    state: str
    error: str | None = None
    rank: int = 0
    world_size: int = 0
    device: str = ""
    first_step: int = 0
    steps: int = 0
    seconds: dict[str, float] = dataclasses.field(default_factory=dict)
    """The host's time in those steps, by phase."""
    format_version: int = FORMAT_VERSION


class Profiles:
    def __init__(self, store: Store) -> None:
        self._store = store

    def ask(self, request: Request) -> bool:
        """False if another request is waiting."""
        if self.waiting():
            return False
        self.clear_request()
        return self._store.create_json(_REQUEST, dataclasses.asdict(request))

    def waiting(self) -> Request | None:
        request = read_record(self._store, _REQUEST, Request)
        return request if request and request.is_valid else None

    def clear_request(self) -> None:
        self._store.delete([_REQUEST])

    def answer(self, name: str, profile: Profile) -> None:
        fields = dataclasses.asdict(profile) | {"error": profile.error and mask(profile.error)}
        self._store.write_json(f"{FOLDER}/{name}/profile.json", fields)

    def read(self, name: str) -> Profile | None:
        if profile := read_record(self._store, f"{FOLDER}/{name}/profile.json", Profile):
            check_format(profile.format_version, FORMAT_VERSION, f"The profile {name}")
        return profile


def trace_key(name: str) -> str:
    return f"{FOLDER}/{name}/trace.json.gz"
