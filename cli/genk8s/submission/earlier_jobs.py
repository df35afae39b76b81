"""`submit --after`: the jobs that a new one waits for, and what they have yet to write."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from genk8s.cluster import labels
from genk8s.cluster.client import TRAINING_RUNTIME, Cluster
from genk8s.operate.chain import find_earlier
from genk8s.operate.job import Job, no_such_job
from genk8s.operate.job_snapshot import glance
from genk8s.submission.manifests import worker_template
from genk8s_trainers.config import Config
from genk8s_trainers.config.best import BEST, WantedStep
from genk8s_trainers.config.settings import flatten
from genk8s_trainers.errors import UserError
from genk8s_trainers.family import MAIN_PRESET, Family
from genk8s_trainers.family.run_spec import Parser, split_args
from genk8s_trainers.inputs import default_data_path
from genk8s_trainers.runs.run import is_script


@dataclasses.dataclass(frozen=True)
class Promise:
    """What an earlier job will have written by the time that the new one starts."""

    job: str
    location: str
    task: str
    family: str
    arguments: Sequence[str] = ()
    """Those of its launcher, if it trains."""
    before: "Promise | None" = None
    """Of the job whose run this one continues."""

    @property
    def is_run(self) -> bool:
        return self.task == "train"

    def covers(self, location: str) -> bool:
        """Prepared data and a family's run are used whole. Of other results a job may take any part."""
        location = location.rstrip("/")
        is_whole = self.task == "prepare" or (self.is_run and not is_script(self.family))
        return location == self.location or (not is_whole and location.startswith(f"{self.location}/"))

    def settings(self, family: Family, own: dict[str, Any] | None, bucket: str | None) -> dict[str, Any]:
        """The settings that the run will have. `own` holds those that it has so far."""
        if family.name != self.family:
            raise UserError(f"The job {self.job} trains {self.family} at {self.location}, and not {family.name}.")
        own = self.before.settings(family, own, bucket) if self.before else own
        words = [word.replace("$$", "$") for word in self.arguments]
        parser = Parser("launcher", None)
        parser.add_run_options()
        # The launcher's other options all follow the family's settings.
        given, _ = parser.parse_known_args(words)
        config = family.resolve(given.preset or MAIN_PRESET, None, given.overrides, own)
        default_data_path(config, bucket)
        return flatten(dataclasses.asdict(config), family.schema)

    def restore(
        self, family: Family, own: dict[str, Any] | None, bucket: str | None, step: WantedStep, overrides: Sequence[str]
    ) -> Config | None:
        """The config with which a job will load this step of the run, or None if that cannot be told yet."""
        if not self.is_run:
            return None
        config = family.restore(self.settings(family, own, bucket), overrides)
        if isinstance(step, int) and step > (last := config.train.steps or step):
            raise UserError(f"The job {self.job} trains only to step {last}. Correct --step.")
        if step == BEST and not config.checkpoint.keep_best:
            raise UserError(
                f"The job {self.job} keeps no best checkpoint. Give a step, or give it checkpoint.keep_best."
            )
        return config


def promised(promises: Sequence[Promise], location: str) -> Promise | None:
    return next((promise for promise in promises if promise.covers(location)), None)


def pin(cluster: Cluster, after: Sequence[str]) -> list[str]:
    """The jobs that have yet to finish, as NAME/JOB_ID. Raises `UserError` for one that never will."""
    entries = []
    for entry in after:
        if (job := find_earlier(cluster, entry)) is None:
            raise UserError(f"--after: {no_such_job(cluster, entry)}")
        if (now := glance(cluster, job)).has_succeeded:
            continue
        if now.has_ended or job.is_deleted:
            fate = "is being cancelled" if job.is_deleted else f"has failed; `genk8s status {job.name}` says why"
            raise UserError(f"The job {job.name} {fate}. Submit it again first, or leave out --after.")
        entries.append(f"{job.name}/{job.id}")
    return list(dict.fromkeys(entries))


def promises_of(cluster: Cluster, after: Sequence[str]) -> list[Promise]:
    """Of these jobs and of all that they wait for in turn, the nearest first."""
    waiting, seen, promises = list(after), set(), []
    while waiting:
        job = find_earlier(cluster, waiting.pop(0))
        if job is None or job.uid in seen or job.has_ended:
            continue
        seen.add(job.uid)
        waiting += job.after
        if location := job.run or job.annotations.get(labels.OUT):
            task, family = (job.annotations.get(key, "") for key in (labels.TASK, labels.FAMILY))
            arguments = _launcher_arguments(cluster, job) if task == "train" else ()
            promises.append(Promise(job.name, location.rstrip("/"), task, family, arguments))
    return linked(promises)


def linked(promises: Sequence[Promise]) -> list[Promise]:
    """Tell each job that continues a run of the one before it."""
    chain: list[Promise] = []
    for promise in reversed(promises):
        before = next((other for other in chain if other.is_run and other.location == promise.location), None)
        chain.insert(0, dataclasses.replace(promise, before=before))
    return chain


def promises_before(after: Sequence[str] | None, namespace: str | None, context: str | None) -> list[Promise]:
    """The same for the names that the user typed."""
    if not after:
        return []
    cluster = Cluster(namespace, context)
    return promises_of(cluster, pin(cluster, after))


def _launcher_arguments(cluster: Cluster, job: Job) -> list[str]:
    runtime = cluster.get(TRAINING_RUNTIME, job.name) if job.kind == "trainjob" else None
    if job.kind == "trainjob" and runtime is None:
        raise UserError(f"The job {job.name} has lost its TrainingRuntime. Cancel it, and submit it again.")
    container = worker_template([job.manifest, runtime or {}])["spec"]["containers"][0]
    return split_args(container["args"])[0][2:]
