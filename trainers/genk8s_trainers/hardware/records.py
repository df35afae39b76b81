"""What a job has found out about its nodes. It is kept in the run, so that new pods and the client know it too."""

import dataclasses
import time
from collections.abc import Iterable
from enum import StrEnum
from typing import Any, TypeVar
from urllib.parse import quote

from genk8s_trainers.secrets import mask
from genk8s_trainers.store import Store
from genk8s_trainers.store.records import read_all, read_record

T = TypeVar("T")


class Defect(StrEnum):
    """The gravest come first."""

    FAILED_CHECK = "failed_check"
    DEVICE_ERRORS = "device_errors"
    CORRUPT = "corrupt"
    SLOW = "slow"


@dataclasses.dataclass
class NodeCheck:
    node: str
    pod: str
    devices: list[str] = dataclasses.field(default_factory=list)
    driver: str | None = None
    failure: str | None = None
    is_defective: bool = False
    """Whether the failure shows a defect. A missing GPU may only have a driver that is still being loaded."""
    time: float = dataclasses.field(default_factory=time.time)


@dataclasses.dataclass(frozen=True)
class Finding:
    """A reason to evict a machine, and with it all of the job's pods there."""

    node: str
    defect: str
    reason: str
    count: int = 1
    is_faster_without: bool = False
    """Whether a step would take less time without this node, even if no other took its place."""


class HardwareRecords:
    def __init__(self, store: Store, job: str) -> None:
        self._store, self._prefix = store, f"jobs/{quote(job, safe='')}/hardware/"

    def write_check(self, check: NodeCheck) -> None:
        fields = dataclasses.asdict(check) | {"failure": check.failure and mask(check.failure)}
        self._store.write_json(self._key("checks", check.node, check.pod), fields)

    def write_finding(self, finding: Finding) -> None:
        self._store.write_json(self._key("findings", finding.node, finding.defect), _fields_of(finding))

    def write_eviction(self, finding: Finding) -> None:
        self._store.write_json(self._key("evictions", finding.node), _fields_of(finding))

    def findings(self) -> list[Finding]:
        return self._read("findings", Finding)

    def evictions(self) -> list[Finding]:
        return self._read("evictions", Finding)

    def describe(self) -> list[dict[str, Any]]:
        """An entry for the latest check of each pod on each node, with what has been found on that node since."""
        suspected, evicted = _reasons(self.findings()), _reasons(self.evictions())
        return [
            {
                "name": check.node,
                "pod": check.pod,
                "devices": check.devices,
                "driver": check.driver,
                "passed": check.failure is None,
                "cause": check.failure,
                "suspected": None if check.node in evicted else suspected.get(check.node),
                "evicted": evicted.get(check.node),
            }
            for check in self._read("checks", NodeCheck)
        ]

    def _key(self, folder: str, *names: str) -> str:
        return f"{self._prefix}{folder}/{','.join(quote(name, safe='') for name in names)}.json"

    def _read(self, folder: str, kind: type[T]) -> list[T]:
        keys = sorted(key for key in self._store.sizes(f"{self._prefix}{folder}/") if key.endswith(".json"))
        return [record for record in read_all(lambda key: read_record(self._store, key, kind), keys) if record]


def _fields_of(finding: Finding) -> dict[str, Any]:
    return dataclasses.asdict(finding) | {"reason": mask(finding.reason)}


def _reasons(findings: Iterable[Finding]) -> dict[str, str]:
    reasons: dict[str, str] = {}
    for finding in findings:
        reasons[finding.node] = f"{reasons.get(finding.node, '')} {finding.reason}".lstrip()
    return reasons
