"""What a launcher knows of its own machine's health. It tells the rendezvous, which decides, and keeps the record."""

import asyncio
import functools
import logging
from collections.abc import Sequence

from genk8s_trainers.errors import Genk8sError
from genk8s_trainers.hardware.device_errors import is_device_error
from genk8s_trainers.hardware.records import Defect, Finding, HardwareRecords, NodeCheck
from genk8s_trainers.launcher.group import AgentContext
from genk8s_trainers.launcher.worker_process import WorkerProcess
from genk8s_trainers.runs.attempts import Ending
from genk8s_trainers.utils.formatting import counted

log = logging.getLogger(__name__)

MOST_DEVICE_ERRORS = 2
"""One may be chance. A third would use up the job's retries."""


class NodeHealth:
    def __init__(self, context: AgentContext) -> None:
        self._context, self._machine = context, context.rendezvous.node_state.member.machine
        self._stored = HardwareRecords(context.run.store, context.rendezvous.node_state.job)
        self._findings: dict[str, Finding] = {}
        self._has_recorded_slowness = False

    @property
    def eviction(self) -> Finding | None:
        return next((each for each in self._context.rendezvous.view.evictions if each.node == self._machine), None)

    async def recall(self) -> None:
        """Take over what the job's earlier pods have found, here and elsewhere."""
        findings, evictions = await asyncio.to_thread(lambda: (self._stored.findings(), self._stored.evictions()))
        own = (each for each in findings if each.node == self._machine and each.defect != Defect.SLOW)
        self._findings = {finding.defect: finding for finding in own}
        most = self._context.spec.config.recovery.max_evictions
        self._context.rendezvous.update(evictions=tuple(evictions), max_evictions=most)
        self._report()

    async def note_check(self, check: NodeCheck) -> None:
        """Raises `Genk8sError` if it has failed."""
        self._context.records.add_write(functools.partial(self._stored.write_check, check))
        if check.failure:
            if check.is_defective:
                self._find(Finding(self._machine, Defect.FAILED_CHECK, check.failure))
            if self._context.is_submitted:
                await self._context.flush()
            raise Genk8sError(check.failure)

    def note_ending(self, ending: Ending, workers: Sequence[WorkerProcess]) -> None:
        """Call it before the node says that it is ready for the next round, so that this one is decided first."""
        self._findings.pop(Defect.SLOW, None)
        for own in (worker.ending for worker in workers):
            if own and own.is_culprit and own.failure:
                self._find(Finding(self._machine, Defect.CORRUPT, own.failure.message))
        failure, error = ending.failure, None
        if failure and is_device_error(f"{failure.message}\n{failure.traceback}"):
            error = failure.message.partition("\n")[0]
        elif any(worker.standing and worker.standing.is_device_stuck for worker in workers):
            error = "A device did not finish its work."
        if error:
            count = earlier.count + 1 if (earlier := self._findings.get(Defect.DEVICE_ERRORS)) else 1
            reason = f"Node {self._machine} has had {counted(count, 'device error')}. The latest: {error}"
            self._find(Finding(self._machine, Defect.DEVICE_ERRORS, reason, count))
        self._report()
        self.follow_rendezvous()

    def watch(self, workers: Sequence[WorkerProcess]) -> None:
        """Pass on whether the workers, which train, find this node slow."""
        found = next((worker.status.slowness for worker in workers if worker.status), None)
        self._findings.pop(Defect.SLOW, None)
        if found:
            self._findings[Defect.SLOW] = finding = Finding(**found)
            if not self._has_recorded_slowness:
                self._has_recorded_slowness = True
                log.warning("%s", finding.reason)
                self._find(finding)
        self._report()
        self.follow_rendezvous()

    def follow_rendezvous(self) -> None:
        """Every node stores and repeats an eviction, because the evicted one may be the first to go."""
        rendezvous = self._context.rendezvous
        known = {finding.node for finding in rendezvous.node_state.evictions}
        for finding in (finding for finding in rendezvous.view.evictions if finding.node not in known):
            log.warning("Node %s is put aside. %s", finding.node, finding.reason)
            self._context.records.add_write(functools.partial(self._stored.write_eviction, finding))
            rendezvous.update(evictions=(*rendezvous.node_state.evictions, finding))
        self._context.exporter.evictions = [finding.defect for finding in rendezvous.node_state.evictions]

    def _find(self, finding: Finding) -> None:
        self._findings[finding.defect] = finding
        self._context.records.add_write(functools.partial(self._stored.write_finding, finding))

    def _report(self) -> None:
        """Of several findings the gravest is told, since that decides whether the node may come back."""
        found = (self._findings[defect] for defect in Defect if defect in self._findings)
        enough = (each for each in found if each.defect != Defect.DEVICE_ERRORS or each.count >= MOST_DEVICE_ERRORS)
        self._context.rendezvous.update(finding=next(enough, None))
