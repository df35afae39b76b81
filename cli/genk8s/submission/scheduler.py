"""The TorchX scheduler `genk8s`: an app becomes a PyTorchJob, an Indexed Job or a TrainJob."""

import dataclasses
import itertools
import secrets
import sys
from collections.abc import Iterable, Mapping
from datetime import datetime
from pathlib import Path
from types import TracebackType
from typing import Any

from torchx.schedulers.api import DescribeAppResponse, ListAppResponse, Scheduler, Stream
from torchx.specs import AppDef, AppDryRunInfo, runopts

from genk8s.cluster import labels
from genk8s.cluster.client import Cluster, KubeObject, NoClusterError, RefusedError, check_namespace
from genk8s.operate.control import cancel
from genk8s.submission import creation, earlier_jobs, helm, manifests, torchx_status
from genk8s.submission.app import completed, spec_of
from genk8s.submission.checks.finding import Finding, Level
from genk8s.submission.defaults import Defaults, fitted_to_queue
from genk8s.submission.job_spec import new_name
from genk8s.submission.placement import OPTIONS, Placement
from genk8s.submission.pods import JobPlan
from genk8s.terminal.run_summary import note, printable
from genk8s_trainers.errors import Genk8sError, UserError

_QUICK_LOOKUP_SECONDS = 3.0


@dataclasses.dataclass
class Submission:
    job: JobPlan
    objects: list[KubeObject]
    options: Mapping[str, Any]
    missed_defaults: Genk8sError | None
    """Why the namespace's defaults could not be read. The objects can then be shown, but not created."""
    app: AppDef


class Genk8sScheduler(Scheduler):  # type: ignore[misc]  # TorchX ships no types.
    """An app's id is NAMESPACE:NAME."""

    def __init__(self, session_name: str) -> None:
        super().__init__("genk8s", session_name)
        self._context: str | None = None

    def _run_opts(self) -> runopts:
        options = runopts()
        for name, (kind, meaning) in OPTIONS.items():
            options.add(name, kind, meaning)
        return options

    def _validate(self, app: AppDef, scheduler: str) -> None:
        """Accept every app. TorchX would reject a role without resources, but this scheduler has defaults for them."""

    def _submit_dryrun(self, app: AppDef, cfg: Mapping[str, Any]) -> AppDryRunInfo[Submission]:
        placement, spec = Placement.from_options(cfg), spec_of(app)
        if spec and not spec.trains:
            if placement.kind not in ("", "job"):
                raise UserError(f"A job that is to {spec.task} is always a plain Job. Leave --kind out.")
            placement = dataclasses.replace(placement, kind="job")
        if spec and not spec.trains and cfg.get("via") == "helm":
            raise UserError("The job chart only trains. Leave --via out.")
        name = spec.name if spec else new_name(app.name)
        labels.check_job_name(name, placement.kind or "job")
        namespace, defaults, missed = cfg.get("namespace"), Defaults(), None
        if namespace:
            check_namespace(namespace)
        needs_defaults = (spec is not None and not (spec.image and spec.out)) or bool(placement.after)
        try:
            cluster = Cluster(namespace, cfg.get("context"), *(() if needs_defaults else (_QUICK_LOOKUP_SECONDS,)))
            namespace = cluster.namespace
            defaults = Defaults.read(cluster) or defaults
            defaults = fitted_to_queue(cluster, defaults, placement.queue or defaults.queue)
        except (NoClusterError, RefusedError) as error:
            if needs_defaults:
                raise
            missed = error
        placement = placement.completed(defaults)
        if placement.after:
            placement = dataclasses.replace(placement, after=earlier_jobs.pin(cluster, placement.after))
        labels.check_job_name(name, placement.kind)
        if spec:
            spec = spec.completed(defaults, namespace)
            app = completed(app, spec)
        job = JobPlan(name, spec.job_id if spec else secrets.token_hex(8), namespace, spec, placement, defaults)
        objects = manifests.render(job, app)
        return AppDryRunInfo(Submission(job, objects, cfg, missed, app), _as_yaml)

    def schedule(self, dryrun_info: AppDryRunInfo[Submission]) -> str:
        submission = dryrun_info.request
        if submission.missed_defaults:
            raise submission.missed_defaults
        job = submission.job
        cluster = Cluster(job.namespace, submission.options.get("context"))
        _check(cluster, submission)
        if job.spec:
            _upload(submission)
        if submission.options.get("via") == "helm":
            helm.install(cluster, submission.job, submission.objects)
        else:
            creation.create(cluster, submission.objects)
        self._context = cluster.context
        return f"{job.namespace}:{job.name}"

    def describe(self, app_id: str) -> DescribeAppResponse | None:
        return torchx_status.describe_job(*self._locate(app_id))

    def list(self) -> list[ListAppResponse]:
        return torchx_status.list_jobs(Cluster(None, self._context))

    def log_iter(
        self,
        app_id: str,
        role_name: str,
        k: int = 0,
        regex: str | None = None,
        since: datetime | None = None,
        until: datetime | None = None,
        should_tail: bool = False,
        streams: Stream | None = None,
    ) -> Iterable[str]:
        if until or streams not in (None, Stream.COMBINED):
            raise UserError("Kubernetes keeps one stream of a pod's log, and reads it to its end.")
        return torchx_status.replica_lines(*self._locate(app_id), k, regex, since, should_tail)

    def _cancel_existing(self, app_id: str) -> None:
        cancel(*self._locate(app_id))

    def _locate(self, app_id: str) -> tuple[Cluster, str]:
        namespace, _, name = app_id.rpartition(":")
        return Cluster(namespace, self._context), name


def _check(cluster: Cluster, submission: Submission) -> None:
    from genk8s.submission.checks.before_submit import examine_job
    from genk8s.submission.checks.cluster import check_is_new

    # Two jobs of one name would share their pods' labels, so that check is never skipped.
    promises = earlier_jobs.promises_of(cluster, submission.job.placement.after)
    findings: Iterable[Finding] = check_is_new(cluster, submission.job, promises)
    if not submission.options.get("skip_checks"):
        findings = itertools.chain(findings, examine_job(cluster, submission.job, submission.objects, promises))
    warnings = []
    for finding in findings:
        if finding.level == Level.FAILED:
            raise UserError(printable(finding.message))
        if finding.level == Level.WARNING:
            warnings.append(finding.message)
    for warning in warnings:
        note(f"warning: {warning}")


def _upload(submission: Submission) -> None:
    """Store the job's code and packages, and point its objects to the lock, whose name is known only now."""
    from genk8s.submission.uploads import gather_uploads

    job = submission.job
    assert job.spec is not None
    uploads = gather_uploads(job.spec, job.defaults, checks_imports=not submission.options.get("skip_checks"))
    uploads.store(job.spec)
    if uploads.lock:
        spec = dataclasses.replace(job.spec, lock_key=uploads.lock.key)
        submission.job = dataclasses.replace(job, spec=spec)
        submission.objects = manifests.render(submission.job, completed(submission.app, spec))


def _as_yaml(submission: Submission) -> str:
    is_chart = submission.options.get("via") == "helm"
    return helm.template(submission.job) if is_chart else manifests.to_yaml(submission.objects)


def create_scheduler(session_name: str, **_: object) -> Genk8sScheduler:
    if Path(sys.argv[0]).name == "torchx":
        sys.excepthook = _report_plainly
    return Genk8sScheduler(session_name)


def _report_plainly(kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
    """Print a `Genk8sError` as a message, where the `torchx` command would show a traceback."""
    if not isinstance(error, Genk8sError):
        sys.__excepthook__(kind, error, trace)
        return
    print(f"genk8s: {error}", file=sys.stderr)
    sys.exit(error.exit_code)
