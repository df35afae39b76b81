"""The server's decisions on who trains with whom. They use no network and no clock, so tests can drive them."""

import dataclasses
import math
import statistics
import uuid

from genk8s_trainers.launcher.rendezvous.evictions import Evictions
from genk8s_trainers.launcher.rendezvous.protocol import NodeState, RendezvousState, Round
from genk8s_trainers.runs.causes import Cause, most_severe
from genk8s_trainers.runs.run import Outcome

LAST_CALL_SECONDS = 3.0
"""How long after the latest arrival a group that is not full waits for more."""


class RoundPlanner:
    def __init__(self) -> None:
        self.outcome: Outcome | None = None
        self._kind: str | None = None
        """The kind of node that made the job's first attempt. Nodes of another kind never take over from it."""
        self._round: Round | None = None
        self._latest: str | None = None
        """The latest round. Only the state of its members is that of the job."""
        self._nodes: dict[str, NodeState] = {}
        self._done: set[str] = set()
        self._past_rounds: set[str] = set()
        self._last_arrival = -math.inf
        self._awaited: dict[str, float] = {}
        self._evictions = Evictions()

    def hear(self, node_state: NodeState, now: float) -> None:
        node, own = node_state.member.node, node_state.round
        if node not in self._nodes:
            self._last_arrival = now
        self._nodes[node] = node_state
        self._evictions.learn(node_state)
        self.outcome = self.outcome or node_state.outcome
        if own and own.start and self._kind is None:
            self._kind = node_state.member.kind
        if own and node_state.is_busy and self._round is None and own.id not in self._past_rounds:
            self._adopt(own, now + node_state.silence_seconds)
        self._awaited.pop(node, None)
        self._merge(node_state)

    def lose(self, node: str) -> None:
        self._nodes.pop(node, None)

    def decide(self, now: float) -> RendezvousState:
        self._evictions.decide(self._willing(), self._round, self._holds)
        if self._round:
            self._review(self._round, now)
        if self._round is None and self.outcome is None:
            self._form(now)
        goes_on = self._goes_on()
        leaving = [] if goes_on else [node for node, each in self._nodes.items() if each.is_leaving]
        relieved = tuple(leaving) if leaving and self._is_held() else ()
        has_begun, evictions = self._kind is not None, self._evictions.all
        return RendezvousState(self._round, self.outcome, has_begun, goes_on, relieved=relieved, evictions=evictions)

    def _adopt(self, running: Round, deadline: float) -> None:
        """Take over a running round from an earlier server. Its members get until `deadline` to connect again."""
        self._begin(running)
        self._awaited = {member.node: deadline for member in running.members if member.node not in self._nodes}
        for node_state in self._nodes.values():
            self._merge(node_state)

    def _merge(self, node_state: NodeState) -> None:
        current, own = self._round, node_state.round
        if current and own and own.id == current.id:
            ending = most_severe(current.ending, own.ending)
            start = own.start if own.start and own.start.attempt else current.start or own.start
            is_broken = current.is_broken or own.is_broken
            self._round = dataclasses.replace(current, start=start, ending=ending, is_broken=is_broken)
            if not node_state.is_busy:
                self._done.add(node_state.member.node)

    def _review(self, current: Round, now: float) -> None:
        ending, refused = current.ending, {each.member.node for each in self._willing()}
        refused -= {each.member.node for each in self._staying()}
        for node in (member.node for member in current.members if member.node not in self._done):
            if node in self._nodes:
                ending = most_severe(ending, Cause.PREEMPTED if self._nodes[node].is_leaving else None)
                ending = most_severe(ending, Cause.EVICTED if node in refused else None)
            elif now >= self._awaited.get(node, now):
                ending = most_severe(ending, Cause.NODE_LOST)
                self._done.add(node)
        members = {member.node for member in current.members}
        spares = [each for each in self._ready() if each.is_warm and each.member.node not in members]
        # A round that is not full ends when more nodes are ready, so that the next round can include them.
        if spares and len(members) < spares[0].max_nodes and self._may_close(len(members) + len(spares), spares, now):
            ending = most_severe(ending, Cause.RESIZED)
        # The next round waits for every member, because nobody may abort the group before all have stopped using it.
        self._round = None if self._done >= members else dataclasses.replace(current, ending=ending)

    def _form(self, now: float) -> None:
        ready = self._ready()
        if not ready or len(ready) < ready[0].min_nodes:
            return
        is_in_place = any(map(self._keeps_state, ready))
        if is_in_place:
            ready.sort(key=lambda each: (not self._keeps_state(each), not each.is_warm))
            # A node that has yet to build and compile joins later, unless the group cannot do without it.
            warm = [each for each in ready if each.is_warm]
            ready = warm if len(warm) >= ready[0].min_nodes else ready
        elif any(each.is_settling for each in self._nodes.values()) or not self._may_close(len(ready), ready, now):
            # A round that starts from the store must find the checkpoint that the one before leaves.
            return
        members = tuple(each.member for each in ready[: ready[0].max_nodes])
        self._begin(Round(uuid.uuid4().hex, members, is_in_place=is_in_place))

    def _begin(self, group: Round) -> None:
        self._round, self._latest, self._done, self._awaited = group, group.id, set(), {}
        self._past_rounds.add(group.id)

    def _keeps_state(self, node_state: NodeState) -> bool:
        return node_state.keeps_state and node_state.round is not None and node_state.round.id == self._latest

    def _holds(self, node_state: NodeState) -> bool:
        node = node_state.member.node
        is_training = self._round is not None and self._round.includes(node) and node not in self._done
        return is_training or self._keeps_state(node_state)

    def _goes_on(self) -> bool:
        staying = self._staying()
        return self._is_held() and len(staying) >= staying[0].min_nodes

    def _is_held(self) -> bool:
        """Whether a node that stays has the state of a job that has not ended."""
        return any(map(self._holds, self._staying())) and self.outcome is None

    def _ready(self) -> list[NodeState]:
        return [node_state for node_state in self._staying() if not node_state.is_busy]

    def _staying(self) -> list[NodeState]:
        return self._evictions.admitted(self._willing())

    def _willing(self) -> list[NodeState]:
        """Those of the job's kind, or else the commonest. The oldest come first, because their caches are warm."""
        staying = [node_state for node_state in self._nodes.values() if not node_state.is_leaving]
        staying.sort(key=lambda node_state: (node_state.member.since, node_state.member.node))
        kind = self._kind
        if kind is None and staying:
            kind = statistics.mode(node_state.member.kind for node_state in staying)
        return [node_state for node_state in staying if node_state.member.kind == kind]

    def _may_close(self, count: int, ready: list[NodeState], now: float) -> bool:
        return count >= ready[0].max_nodes or now - self._last_arrival >= LAST_CALL_SECONDS
