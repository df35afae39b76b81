"""A drill on a cluster. It uses the code of `submit`, `status`, `scale`, `suspend` and `cancel`, and so tests that."""

import contextlib
import dataclasses
import shlex
from collections.abc import Mapping
from typing import Any

from genk8s.cluster import labels
from genk8s.cluster.client import POD, Cluster
from genk8s.drill.plan import GRACE_SECONDS, Plan
from genk8s.drill.site import Sighting, Site
from genk8s.operate import control
from genk8s.operate.job import Job, find_pods, get_job
from genk8s.operate.pod_logs import read_log
from genk8s.operate.status import JobState, status_of
from genk8s.submission import flag_parsing
from genk8s.submission.app import to_app
from genk8s.submission.checks.cluster import check_kind, check_permissions
from genk8s.submission.checks.finding import Level
from genk8s.submission.checks.store import check_bucket
from genk8s.submission.defaults import INSTALL_HINT, Defaults
from genk8s.submission.flags import Flags
from genk8s.submission.placement import Placement
from genk8s.submission.scheduler import Genk8sScheduler
from genk8s.submission.settings import training_spec
from genk8s_trainers.errors import Genk8sError, UserError
from genk8s_trainers.family import DRILL
from genk8s_trainers.store import is_remote, open_store

_PODS_READ, _LINES_READ = 8, 20


class ClusterSite(Site):
    member = "pod"

    def __init__(self, plan: Plan, out: str | None, pod: Mapping[str, Any], options: Mapping[str, Any]) -> None:
        """`pod` holds fields of `Flags`, and `options` those of the scheduler. A mistake in either is raised here."""
        unset = dict.fromkeys((field.name for field in dataclasses.fields(Flags)), None)
        sizes = {"nodes": str(plan.nodes), "gpus": plan.gpus, "procs": plan.procs, "grace": GRACE_SECONDS}
        given: dict[str, Any] = {**unset, **pod, **sizes}
        self.plan, self._flags, self._options = plan, Flags(**given), options
        self._flags.to_spec(DRILL, ())
        placement = Placement.from_options(options)
        self._cluster = Cluster(options.get("namespace"), options.get("context"))
        self._defaults = Defaults.read(self._cluster) or Defaults()
        self._placement = placement.completed(self._defaults)
        if not (out or self._defaults.bucket):
            raise UserError(f"Namespace {self._cluster.namespace} has no bucket. Pass --out, or {INSTALL_HINT}.")
        home = flag_parsing.location(out or f"{self._defaults.bucket}/runs")
        if not is_remote(home):
            raise UserError(f"The drill and its pods must both reach {home}. Give --out an s3:// URL.")
        self.store = open_store(f"{home}/{plan.name}")
        self._name: str | None = None

    def check_access(self) -> str:
        cluster, kind = self._cluster, self._placement.kind
        for finding in (*check_kind(cluster, kind), *check_permissions(cluster, [("list", POD), ("delete", POD)])):
            if finding.level == Level.FAILED:
                raise UserError(finding.message)
        queue = f", in queue {self._placement.queue}" if self._placement.queue else ""
        return f"Namespace {cluster.namespace}, with --kind {kind}{queue}."

    def _check_store(self) -> None:
        for finding in check_bucket(dataclasses.replace(self._defaults, bucket=self.store.url)):
            if finding.level == Level.FAILED:
                raise UserError(finding.message)
            if finding.level == Level.WARNING:
                raise UserError(f"{finding.message} The drill needs the bucket to follow its runs and remove them.")

    def start(self, name: str, least: int, overrides: list[str]) -> None:
        job, out = f"{self.plan.name}-{name}", f"{self.store.url}/{name}"
        flags = dataclasses.replace(self._flags, name=job, out=out, nodes=f"{least}:{self.plan.nodes}")
        scheduler = Genk8sScheduler("genk8s")
        planned = scheduler.submit_dryrun(to_app(training_spec(flags, DRILL, overrides)), dict(self._options))
        # The job is noted first, because Ctrl-C may come between its creation and the answer.
        self._name, self.job_id = job, planned.request.job.job_id
        scheduler.schedule(planned)

    def look(self) -> Sighting:
        status = status_of(self._cluster, self._job())
        if status.state == JobState.FAILED:
            raise Genk8sError(f"The job failed. {status.reason}")
        return Sighting(status.state == JobState.FINISHED, status.reason)

    def recent_log(self) -> list[str]:
        pods = [pod for pod in find_pods(self._cluster, self._name, labels.WORKER) if pod.has_log][:_PODS_READ]
        return [
            line.text for line in sorted(line for pod in pods for line in read_log(self._cluster, pod, _LINES_READ))
        ]

    def delete_member(self) -> str:
        running = [pod for pod in find_pods(self._cluster, self._name, labels.WORKER) if pod.is_running]
        if not running:
            raise Genk8sError(f"No pod runs that could be deleted. {self.look().reason or ''}")
        first = min(running, key=lambda pod: pod.index)
        self._cluster.delete(POD, first.name)
        return first.name

    def why_not_resizable(self) -> str | None:
        if self._placement.kind == "trainjob":
            return "Kubeflow Trainer cannot resize a TrainJob."
        return "A job in a queue cannot be resized." if self._placement.queue else super().why_not_resizable()

    def resize(self, nodes: int) -> None:
        control.scale(self._cluster, self._job(), nodes)

    def suspend(self) -> None:
        control.suspend(self._cluster, self._job())

    def resume(self) -> None:
        control.resume(self._cluster, self._job())

    def remove_job(self) -> None:
        if self._name and self._find():
            control.cancel(self._cluster, self._name)
        elif self._name and not get_job(self._cluster, self._name):
            # An interrupted submission or removal may have left parts. If it has not, there is no such job.
            with contextlib.suppress(UserError):
                control.cancel(self._cluster, self._name)
        self._name = None

    def remains(self) -> list[str]:
        context = ["--context", self._cluster.context] if self._cluster.context else []
        cancel = shlex.join(["genk8s", "cancel", self._name or "", "--namespace", self._cluster.namespace, *context])
        return [f"Run `{cancel}`."] * bool(self._name) + super().remains()

    def _find(self) -> Job | None:
        """The drill's job, and never another of the same name."""
        job = get_job(self._cluster, self._name or "")
        return job if job and job.annotations.get(labels.JOB_ID) == self.job_id else None

    def _job(self) -> Job:
        if job := self._find():
            return job
        raise Genk8sError(f"Someone has cancelled the job {self._name}. Run the drill again.")
