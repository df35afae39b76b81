"""What a launcher tells a worker. After the commission, each order is a line of JSON on their socket."""

import dataclasses
from enum import StrEnum
from typing import Any

from genk8s_trainers.family.pinning import PinnedCode
from genk8s_trainers.runs.causes import Cause


class Order(StrEnum):
    WARM_UP = "warm_up"
    """Build and compile for a `rank` and `world_size`, and report."""
    TRAIN = "train"
    """Take part in the attempt of an `Assignment`, and report its ending."""
    CLAIMED = "claimed"
    """The `attempt` has got its number."""
    STOP = "stop"
    """End with the step under way, and `must_save` it or `must_hurry`, as `engine.orders.Orders` explains."""
    BREAK = "break"
    """The group is broken, so wait for it no longer."""
    GIVE_UP = "give_up"
    """The same for a worker that hangs, and so cannot go on."""
    SAVE = "save"
    """After an attempt: store the last step alone, because no group goes on from it yet."""
    HURRY = "hurry"
    """This node is about to go, so do not wait for a store that is down."""
    EXIT = "exit"


@dataclasses.dataclass(frozen=True)
class Commission:
    """What holds for a worker's whole life."""

    job: str
    family: str
    code: PinnedCode
    config: dict[str, Any]
    out: str
    world_sizes: list[int]
    local_rank: int
    local_size: int
    address: str
    """The node's own."""
    meeting_file: str
    """Where the workers that share a sharded model find each other."""


@dataclasses.dataclass(frozen=True)
class Assignment:
    rank: int
    world_size: int
    round: str
    first_address: str
    first_port: int
    is_in_place: bool
    attempt: int | None
    after: Cause | None
    fault: str | None
