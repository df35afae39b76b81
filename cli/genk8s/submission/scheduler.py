"""The TorchX scheduler `genk8s`: an app becomes a PyTorchJob, an Indexed Job or a TrainJob."""

import dataclasses
import secrets
import sys
from collections.abc import Callable, Mapping
from typing import Any

from torchx.schedulers.api import DescribeAppResponse, ListAppResponse, Scheduler
from torchx.specs import AppDef, AppDryRunInfo, runopts

from genk8s.cluster import labels
from genk8s.cluster.client import Cluster, Manifest, NoClusterError, RefusedError, check_namespace
from genk8s.submission import creation, manifests
from genk8s.submission.app import completed, work_of
from genk8s.submission.defaults import Defaults
from genk8s.submission.placement import OPTIONS, Placement
from genk8s.submission.pods import Job
from genk8s.submission.work import new_name
from genk8s_trainers.errors import Genk8sError

_GLANCE_SECONDS = 3.0


@dataclasses.dataclass
class Submission:
    job: Job
    objects: list[Manifest]
    options: Mapping[str, Any]
    missed_defaults: Genk8sError | None
    """Why the namespace's defaults could not be read. The objects can then be shown, but not created."""


def _to_stderr(warning: str) -> None:
    print(f"genk8s: warning: {warning}", file=sys.stderr)


class Genk8sScheduler(Scheduler):  # type: ignore[type-arg]
    """An app's id is NAMESPACE:NAME."""

    def __init__(self, session_name: str, warn: Callable[[str], None] = _to_stderr) -> None:
        super().__init__("genk8s", session_name)
        self._warn = warn

    def _run_opts(self) -> runopts:
        options = runopts()
        for name, (kind, meaning) in OPTIONS.items():
            options.add(name, kind, meaning)
        return options

    def _validate(self, app: AppDef, scheduler: str) -> None:
        """A role needs no resources: there are defaults."""

    def _submit_dryrun(self, app: AppDef, cfg: Mapping[str, Any]) -> AppDryRunInfo[Submission]:
        placement, work = Placement.from_options(cfg), work_of(app)
        name = work.name if work else new_name(app.name)
        labels.check_job_name(name, placement.kind or "job")
        namespace, defaults, missed = cfg.get("namespace"), Defaults(), None
        if namespace:
            check_namespace(namespace)
        needs_defaults = work is not None and not (work.image and work.out)
        try:
            cluster = Cluster(namespace, cfg.get("context"), *(() if needs_defaults else (_GLANCE_SECONDS,)))
            namespace = cluster.namespace
            defaults = Defaults.read(cluster) or defaults
        except (NoClusterError, RefusedError) as error:
            if needs_defaults:
                raise
            missed = error
        placement = placement.completed(defaults)
        labels.check_job_name(name, placement.kind)
        if work:
            work = work.completed(defaults, namespace)
            app = completed(app, work)
        job = Job(name, work.job_id if work else secrets.token_hex(8), namespace, work, placement, defaults)
        objects = manifests.render(job, app)
        return AppDryRunInfo(Submission(job, objects, cfg, missed), lambda request: manifests.to_yaml(request.objects))

    def schedule(self, dryrun_info: AppDryRunInfo[Submission]) -> str:
        submission = dryrun_info.request
        if submission.missed_defaults:
            raise submission.missed_defaults
        job = submission.job
        cluster = Cluster(job.namespace, submission.options.get("context"))
        creation.create(cluster, submission.objects)
        return f"{job.namespace}:{job.name}"

    def describe(self, app_id: str) -> DescribeAppResponse | None:
        raise NotImplementedError

    def list(self) -> list[ListAppResponse]:
        raise NotImplementedError

    def _cancel_existing(self, app_id: str) -> None:
        raise NotImplementedError


def create_scheduler(session_name: str, **_: object) -> Genk8sScheduler:
    return Genk8sScheduler(session_name)
