"""The lock: the exact packages that a job's pods install beside the image's, as it is stored with the run."""

import dataclasses
import hashlib
import json

from genk8s_trainers.errors import UserError
from genk8s_trainers.family.code_bundle import FOLDER
from genk8s_trainers.store import MissingKeyError, Store, open_store
from genk8s_trainers.store.records import check_format, from_fields

FORMAT_VERSION = 1
_LATEST = f"{FOLDER}/genk8s-requirements.json"


@dataclasses.dataclass(frozen=True)
class Package:
    name: str
    version: str
    url: str
    """The file with its hash, if the requirement was a URL. Otherwise empty, and each pod picks its own wheel."""
    hashes: list[str]
    """Those that the user's file gave with `--hash`."""
    modules: list[str] | None
    """The top-level names that it makes importable. None for a source package, as only its build decides them."""


@dataclasses.dataclass(frozen=True)
class Lock:
    source: str
    """A digest of what the user's file asked for, with the files that it includes."""
    python: str
    packages: list[Package]
    index: dict[str, list[str]]
    """pip's options that say where the packages are, by their long name. They hold no credentials."""

    @property
    def content(self) -> bytes:
        fields = {"format_version": FORMAT_VERSION, **dataclasses.asdict(self)}
        return json.dumps(fields, indent=1, sort_keys=True).encode() + b"\n"

    @property
    def key(self) -> str:
        """Named after its content, so that a later submission cannot change the packages under a job that runs."""
        return _key_of(self.content)


def upload_lock(lock: Lock, run: str, *, is_latest: bool) -> str:
    """Store the lock once all checks have passed, and return the URL for `use_requirements`: `RUN/{lock.key}`.

    With `is_latest`, later jobs on the run start from this lock. A job that only reads the run passes False.
    """
    store = open_store(run)
    store.write(lock.key, lock.content)
    if is_latest:
        store.write_json(_LATEST, {"format_version": FORMAT_VERSION, "key": lock.key})
    return f"{store.url}/{lock.key}"


def latest_lock(run: str) -> Lock | None:
    store = open_store(run)
    if (latest := store.read_json(_LATEST)) is None:
        return None
    check_format(latest.get("format_version"), FORMAT_VERSION, f"{store.url}/{_LATEST}")
    return read_lock(store, str(latest.get("key")))


def read_lock(store: Store, key: str) -> Lock:
    try:
        content = store.read(key)
    except MissingKeyError:
        content = b""
    if _key_of(content) != key:
        raise UserError(
            f"{store.url}/{key} is missing, or is not the lock that was submitted. "
            f"Restore it, or delete {store.url}/{_LATEST} and submit again with --requirements."
        )
    fields = json.loads(content)
    check_format(fields.get("format_version"), FORMAT_VERSION, f"{store.url}/{key}")
    return from_fields(Lock, fields | {"packages": [from_fields(Package, entry) for entry in fields["packages"]]})


def _key_of(content: bytes) -> str:
    return f"{FOLDER}/{hashlib.sha256(content).hexdigest()[:32]}.lock.json"
