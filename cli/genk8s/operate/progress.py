"""How far a job has trained, read from its run or, if the client cannot reach the run, from its pods' logs."""

import dataclasses
import re
import time
from typing import Any

from genk8s.cluster import labels
from genk8s.cluster.client import Cluster
from genk8s.operate.job import Job, Pod
from genk8s.operate.pod_logs import read_log
from genk8s_trainers.errors import Genk8sError, UserError
from genk8s_trainers.hardware.records import HardwareRecords
from genk8s_trainers.runs import Run
from genk8s_trainers.runs.causes import COMPLETE
from genk8s_trainers.runs.run import StartupFailure, is_script
from genk8s_trainers.runs.summary import summarize
from genk8s_trainers.store import is_remote
from genk8s_trainers.sweeps.record import Sweep
from genk8s_trainers.sweeps.summary import summarize_sweep

_RETRY_SECONDS = 0.0
_STARTUP_FAILURE_SECONDS = 600.0
"""This exceeds Kubernetes' longest back-off for a failing pod, so an older startup failure has been resolved."""
_TAIL_LINES = 500
_MOST_PODS_READ = 8
_UNITS = {"d": 86400, "h": 3600, "m": 60, "s": 1}
_STEP = re.compile(r"\[rank 0\] \S+ step (\d+)/(\d+) .*s/step  (.+) left")
_LOSS = re.compile(r"  loss (-?\d[\d.e+-]*) ")
_SAVED = re.compile(r"\[rank \d+\] \S+ (?:warning: )?Saved step (\d+)")
_BEGUN = re.compile(r"\[rank \d+\] \S+ Rank \d+ of \d+ trains on \S+ from step (\d+) to (\d+)")
_SCRIPT_BEGUN = re.compile(r"\S+ Starting .*\. GENK8S_OUTPUT is ")
_ATTEMPT = re.compile(r"\S+ Attempt (\d+) (of|ended)")


@dataclasses.dataclass
class JobProgress:
    step: int | None = None
    total_steps: int | None = None
    loss: float | None = None
    seconds_left: float | None = None
    durable_step: int | None = None
    restarts: int | None = None
    """How often the job's group of processes has been formed again."""
    is_training: bool = False
    is_complete: bool = False
    began: float = 0.0
    """The start time of the latest attempt that reached training."""
    trouble: str | None = None
    """What went wrong in the latest attempt that ended, or in the latest save."""
    startup_failure: StartupFailure | None = None
    """The latest startup failure, if it is recent. The operator may have removed its pod since."""
    failure: str | None = None
    """Why the run gave up."""
    is_users_mistake: bool = False
    output: dict[str, Any] | None = None
    """What a script has stored: its `files`, `bytes` and `time`."""
    sweep: dict[str, Any] | None = None
    network: dict[str, Any] | None = None
    nodes: list[dict[str, Any]] = dataclasses.field(default_factory=list)
    unread: str | None = None
    """Why the run could not be read. If it is set, the other fields come from the pods' logs."""


def runs_script(job: Job) -> bool:
    return is_script(job.annotations.get(labels.FAMILY, ""))


def open_run_of(job: Job) -> Run:
    if not job.run:
        raise UserError(f"The job {job.name} trains no run.")
    if not is_remote(job.run):
        raise UserError(f"{job.run} is on a volume of the cluster.")
    return Run(job.run, _RETRY_SECONDS)


def read_progress(cluster: Cluster, job: Job, workers: list[Pod]) -> JobProgress:
    if not job.run:
        return JobProgress(is_training=any(pod.is_running for pod in workers))
    try:
        return stored_progress(job)
    except Genk8sError as error:
        if job.is_sweep:
            return JobProgress(is_training=any(pod.is_running for pod in workers), unread=str(error))
        return dataclasses.replace(_logged_progress(cluster, workers, runs_script(job)), unread=str(error))


def stored_progress(job: Job) -> JobProgress:
    run, job_id = open_run_of(job), job.annotations.get(labels.JOB_ID, "")
    outcome = run.outcome(job_id)
    progress = JobProgress(restarts=0)
    if outcome and not outcome.succeeded:
        progress.failure, progress.is_users_mistake = outcome.message, outcome.is_users_mistake
    if (failed := run.latest_startup_failure(job_id)) and time.time() - failed.time < _STARTUP_FAILURE_SECONDS:
        progress.startup_failure = failed
    if job.is_sweep and (sweep := Sweep.at(run.url, _RETRY_SECONDS)):
        progress.sweep = {key: value for key, value in summarize_sweep(sweep).items() if key != "trials"}
        progress.is_training, progress.is_complete = progress.sweep["state"] == "running", outcome is not None
        progress.restarts, progress.began = None, time.time() if progress.is_training else 0.0
    progress.nodes = HardwareRecords(run.store, job_id).describe()
    if not run.exists():
        return progress
    summary = summarize(run)
    reached = [attempt["end_step"] for attempt in summary["attempts"] if attempt["end_step"] is not None]
    own = [attempt for attempt in summary["attempts"] if attempt["job"] == job_id]
    ended = [attempt for attempt in own if attempt["cause"]]
    progress.network = summary["network"] if own else None
    progress.durable_step, progress.total_steps = summary["step"], summary["total_steps"]
    # An attempt notes its step only every few seconds, so a checkpoint may be ahead of it.
    progress.step = max((step for step in (*reached[-1:], summary["step"]) if step is not None), default=None)
    progress.loss, progress.restarts = summary["metrics"].get("loss"), max(len(own) - 1, 0)
    progress.is_training = bool(own) and own[-1]["cause"] is None and own[-1]["end_step"] is not None
    progress.is_complete = bool(own) and own[-1]["cause"] in COMPLETE
    progress.began = max((attempt["started"] for attempt in own if attempt["end_step"] is not None), default=0.0)
    progress.seconds_left = summary["seconds_left"] if progress.is_training else None
    if "output" in summary:
        # A script has no first step, so it counts as training from the start of its attempt.
        progress.output, progress.began = summary["output"], own[-1]["started"] if own else 0.0
        progress.is_training = bool(own) and own[-1]["cause"] is None
    if own and summary["checkpoint_error"]:
        progress.trouble = f"The latest save failed: {summary['checkpoint_error']}"
    elif ended and ended[-1]["error"] and not progress.is_training:
        progress.trouble = f"Attempt {ended[-1]['number']} failed: {ended[-1]['error']['message']}"
    elif own and summary["evaluation_errors"]:
        progress.trouble = " ".join(summary["evaluation_errors"].values())
    return progress


def _logged_progress(cluster: Cluster, workers: list[Pod], of_script: bool) -> JobProgress:
    """Search the pods' logs for progress. Only rank 0 logs steps, and it is in one of the oldest running pods."""
    best = JobProgress()
    for pod in sorted((pod for pod in workers if pod.has_log), key=lambda pod: not pod.is_running)[:_MOST_PODS_READ]:
        progress = parse_log([line.text for line in read_log(cluster, pod, tail=_TAIL_LINES)], of_script)
        progress.is_training &= pod.is_running
        if progress.loss is not None:
            return progress
        best = max(best, progress, key=lambda found: (found.is_training, found.step or 0))
    return best


def parse_log(lines: list[str], of_script: bool = False) -> JobProgress:
    # The start of a script that prints much is no longer among the last lines.
    progress = JobProgress(is_training=of_script and any(line.startswith("[rank ") for line in lines[:1]))
    for line in lines:
        if step := _STEP.match(line):
            progress.step, progress.total_steps, progress.is_training = int(step[1]), int(step[2]), True
            progress.loss = float(loss[1]) if (loss := _LOSS.search(line)) else None
            progress.seconds_left = sum(int(n) * _UNITS[unit] for n, unit in re.findall(r"(\d+)([dhms])", step[3]))
        elif saved := _SAVED.match(line):
            progress.durable_step = int(saved[1])
            progress.step = max(progress.step or 0, progress.durable_step)
        elif begun := _BEGUN.match(line):
            progress.step, progress.total_steps, progress.is_training = int(begun[1]), int(begun[2]), True
            progress.durable_step = progress.step or None
        elif _SCRIPT_BEGUN.match(line):
            progress.is_training = True
        elif attempt := _ATTEMPT.match(line):
            progress.restarts, progress.is_training, progress.seconds_left = int(attempt[1]) - 1, False, None
    return progress
