"""Who trains with whom: the coordinator's decisions, with no network and no clock of their own."""

import dataclasses
import math
import statistics
import uuid

from genk8s_trainers.launcher.protocol import Presence, Round, View
from genk8s_trainers.runs.causes import Cause, weightiest
from genk8s_trainers.runs.run import Outcome

LAST_CALL_SECONDS = 3.0
"""How long after the latest arrival a group that is not full waits for more."""


class Rounds:
    def __init__(self) -> None:
        self.outcome: Outcome | None = None
        self._kind: str | None = None
        """That of the job's first attempt. Nodes of another kind never take over, however many they are."""
        self._round: Round | None = None
        self._nodes: dict[str, Presence] = {}
        self._done: set[str] = set()
        self._past_rounds: set[str] = set()
        self._last_arrival = -math.inf
        self._awaited: dict[str, float] = {}

    def hear(self, presence: Presence, now: float) -> None:
        node, own = presence.member.node, presence.round
        if node not in self._nodes:
            self._last_arrival = now
        self._nodes[node] = presence
        self.outcome = self.outcome or presence.outcome
        if own and own.start and self._kind is None:
            self._kind = presence.member.kind
        if own and presence.is_busy and self._round is None and own.id not in self._past_rounds:
            self._adopt(own, now + presence.silence_seconds)
        self._awaited.pop(node, None)
        self._merge(presence)

    def lose(self, node: str) -> None:
        self._nodes.pop(node, None)

    def decide(self, now: float) -> View:
        if self._round:
            self._review(self._round, now)
        if self._round is None and self.outcome is None:
            self._form(now)
        return View(self._round, self.outcome, has_begun=self._kind is not None)

    def _adopt(self, running: Round, deadline: float) -> None:
        """Take over from an earlier coordinator without disturbing the workers. Members get time to reconnect."""
        self._begin(running)
        self._awaited = {member.node: deadline for member in running.members if member.node not in self._nodes}
        for presence in self._nodes.values():
            self._merge(presence)

    def _merge(self, presence: Presence) -> None:
        current, own = self._round, presence.round
        if current and own and own.id == current.id:
            ending = weightiest(current.ending, own.ending)
            self._round = dataclasses.replace(current, start=current.start or own.start, ending=ending)
            if not presence.is_busy:
                self._done.add(presence.member.node)

    def _review(self, current: Round, now: float) -> None:
        ending = current.ending
        for node in (member.node for member in current.members if member.node not in self._done):
            if node in self._nodes:
                ending = weightiest(ending, Cause.PREEMPTED if self._nodes[node].is_leaving else None)
            elif now >= self._awaited.get(node, now):
                ending = weightiest(ending, Cause.NODE_LOST)
                self._done.add(node)
        members = {member.node for member in current.members}
        spares = [presence for presence in self._ready() if presence.member.node not in members]
        if spares and len(members) < spares[0].max_nodes and self._may_close(len(members) + len(spares), spares, now):
            ending = weightiest(ending, Cause.RESIZED)
        # The next round waits for every member, so that it finds the checkpoint that this one leaves.
        self._round = None if self._done >= members else dataclasses.replace(current, ending=ending)

    def _form(self, now: float) -> None:
        ready = self._ready()
        if ready and len(ready) >= ready[0].min_nodes and self._may_close(len(ready), ready, now):
            self._begin(Round(uuid.uuid4().hex, tuple(presence.member for presence in ready[: ready[0].max_nodes])))

    def _begin(self, group: Round) -> None:
        self._round, self._done, self._awaited = group, set(), {}
        self._past_rounds.add(group.id)

    def _ready(self) -> list[Presence]:
        """Those of the job's kind, or else the commonest. The oldest come first, because their caches are warm."""
        staying = [presence for presence in self._nodes.values() if not presence.is_leaving]
        staying.sort(key=lambda presence: (presence.member.since, presence.member.node))
        kind = self._kind
        if kind is None and staying:
            kind = statistics.mode(presence.member.kind for presence in staying)
        return [presence for presence in staying if presence.member.kind == kind and not presence.is_busy]

    def _may_close(self, count: int, ready: list[Presence], now: float) -> bool:
        return count >= ready[0].max_nodes or now - self._last_arrival >= LAST_CALL_SECONDS
