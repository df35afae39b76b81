"""Which machines the rendezvous refuses. A node is put aside only if the job can go on without it."""

from collections.abc import Callable, Sequence

from genk8s_trainers.hardware.records import Defect, Finding
from genk8s_trainers.launcher.rendezvous.protocol import NodeState, Round


class Evictions:
    def __init__(self) -> None:
        self._by_machine: dict[str, Finding] = {}

    @property
    def all(self) -> tuple[Finding, ...]:
        return tuple(self._by_machine.values())

    def learn(self, node_state: NodeState) -> None:
        """Nodes repeat what they have been told or have read in the run, so a new server knows it too."""
        for finding in node_state.evictions:
            self._by_machine.setdefault(finding.node, finding)

    def admitted(self, nodes: Sequence[NodeState]) -> list[NodeState]:
        """A slow node is better than none, so it comes back for as long as the job would stop without it."""
        good = self._good(nodes)
        if not nodes or len(good) >= nodes[0].min_nodes:
            return good
        slow = {finding.node for finding in self.all if finding.defect == Defect.SLOW}
        return good + [each for each in nodes if each.member.machine in slow and not _is_defective(each)]

    def decide(self, nodes: Sequence[NodeState], running: Round | None, holds: Callable[[NodeState], bool]) -> None:
        """`nodes` are those that could train, and `holds` tells whether one has the job's state."""
        for suspect in nodes:
            finding = suspect.finding
            if finding and finding.node not in self._by_machine and len(self._by_machine) < suspect.max_evictions:
                own = [each for each in nodes if each.member.machine == finding.node]
                rest = [each for each in self._good(nodes) if each.member.machine != finding.node]
                goes_on = len(rest) >= suspect.min_nodes and (any(map(holds, rest)) or not any(map(holds, own)))
                is_worthwhile = finding.defect != Defect.SLOW or _is_no_slower(finding, rest, running)
                if finding.defect == Defect.FAILED_CHECK or (goes_on and is_worthwhile):
                    self._by_machine[finding.node] = finding

    def _good(self, nodes: Sequence[NodeState]) -> list[NodeState]:
        return [each for each in nodes if each.member.machine not in self._by_machine]


def _is_defective(node_state: NodeState) -> bool:
    return node_state.finding is not None and node_state.finding.defect == Defect.FAILED_CHECK


def _is_no_slower(finding: Finding, rest: Sequence[NodeState], running: Round | None) -> bool:
    """The finding holds only for the group in which it was made."""
    if running is None or running.ending:
        return False
    leaving = sum(member.machine == finding.node for member in running.members)
    spares = sum(each.is_warm and not each.finding and not running.includes(each.member.node) for each in rest)
    return leaving > 0 and (finding.is_faster_without or spares >= leaving)
