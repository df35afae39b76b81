"""The messages between nodes and the rendezvous server: lines of JSON, each with the sender's whole state.

So a server that is restarted learns everything from the nodes. An empty line is a heartbeat.
"""

import asyncio
import dataclasses
import json
from collections.abc import Sequence
from typing import Any

from genk8s_trainers.hardware.records import Finding
from genk8s_trainers.runs.causes import Cause
from genk8s_trainers.runs.run import Outcome
from genk8s_trainers.store.records import from_fields

DEFAULT_PORT = 29400
HEARTBEAT_SECONDS = 1.0
LONGEST_SILENCE_SECONDS = 15.0
MAX_LINE_BYTES = 2**20


@dataclasses.dataclass(frozen=True)
class Member:
    node: str
    address: str
    procs: int
    since: float
    kind: str = ""
    """Its code's digest and type of device. Only nodes of one kind can train together."""
    machine: str = ""
    """The name by which it may be refused. Several nodes of a job may be pods on one machine."""


@dataclasses.dataclass(frozen=True)
class Start:
    """What the first member of a round announces, so that the workers can meet."""

    attempt: int | None
    """None while it is being claimed, which a round in place does not wait for."""
    port: int
    config: dict[str, Any] = dataclasses.field(default_factory=dict)
    """All members train with these settings, whatever their own pods were given."""


@dataclasses.dataclass(frozen=True)
class Round:
    """One group of nodes, in the order of their ranks."""

    id: str
    members: tuple[Member, ...]
    start: Start | None = None
    ending: Cause | None = None
    is_in_place: bool = False
    """Whether its first members keep the state of the round before in memory."""
    is_broken: bool = False
    """Whether a worker has stopped waiting for the others, so that they cannot end a step together."""

    @property
    def world_size(self) -> int:
        return sum(member.procs for member in self.members)

    def includes(self, node: str) -> bool:
        return any(member.node == node for member in self.members)


@dataclasses.dataclass(frozen=True)
class NodeState:
    """What a node tells the server about itself."""

    job: str
    member: Member
    min_nodes: int
    max_nodes: int
    silence_seconds: float
    round: Round | None = None
    """The latest round that it took part in, with what it knows of that round's start and ending."""
    is_busy: bool = False
    """Whether its workers may still be waiting for those of that round."""
    is_leaving: bool = False
    outcome: Outcome | None = None
    keeps_state: bool = False
    """Whether a worker can go on from a step that it holds."""
    is_warm: bool = True
    """Whether it could join without keeping the others waiting while it builds and compiles."""
    is_settling: bool = False
    """Whether workers that cannot go on may still have something to store."""
    finding: Finding | None = None
    """What is wrong with its own machine."""
    evictions: tuple[Finding, ...] = ()
    """Those of the job that it knows of."""
    max_evictions: int = 0
    only_asks: bool = False
    """Whether it is no node, and wants the state once."""


@dataclasses.dataclass(frozen=True)
class RendezvousState:
    """What the server tells every node about the job."""

    round: Round | None = None
    outcome: Outcome | None = None
    has_begun: bool = False
    goes_on: bool = False
    """Whether nodes that stay hold the state and are enough for a group. If not, the state must be saved."""
    relieved: Sequence[str] = ()
    """The leaving nodes that need not save it, because a node that stays will. They may be killed at any moment."""
    evictions: tuple[Finding, ...] = ()


def encode(message: NodeState | RendezvousState) -> bytes:
    return json.dumps(dataclasses.asdict(message)).encode() + b"\n"


def decode_node_state(fields: dict[str, Any]) -> NodeState:
    finding = fields.get("finding")
    own = {"member": from_fields(Member, fields["member"]), "finding": finding and from_fields(Finding, finding)}
    return from_fields(NodeState, _with_records(fields) | own)


def decode_rendezvous_state(fields: dict[str, Any]) -> RendezvousState:
    return from_fields(RendezvousState, _with_records(fields))


def _with_records(fields: dict[str, Any]) -> dict[str, Any]:
    group, outcome = fields["round"], fields["outcome"]
    return fields | {
        "round": group
        and Round(
            group["id"],
            tuple(from_fields(Member, member) for member in group["members"]),
            group["start"] and from_fields(Start, group["start"]),
            group["ending"] and Cause(group["ending"]),
            group.get("is_in_place", False),
            group.get("is_broken", False),
        ),
        "outcome": outcome and from_fields(Outcome, outcome),
        "evictions": tuple(from_fields(Finding, finding) for finding in fields.get("evictions", ())),
    }


BROKEN = (OSError, ValueError, KeyError, TypeError, RecursionError)
"""What a connection raises when it is closed, silent, or not of this protocol."""


async def receive(reader: asyncio.StreamReader, silence_seconds: float) -> dict[str, Any]:
    """The next message that is not a heartbeat."""
    line = b"\n"
    while line == b"\n":
        async with asyncio.timeout(silence_seconds):
            line = await reader.readline()
    return dict(json.loads(line))


async def send_heartbeats(writer: asyncio.StreamWriter) -> None:
    while not writer.is_closing():
        writer.write(b"\n")
        await asyncio.sleep(HEARTBEAT_SECONDS)
