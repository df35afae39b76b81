"""A job's status as text for a terminal."""

import time
from collections.abc import Iterator, Sequence

from genk8s.operate.status import JobStatus
from genk8s.terminal.hardware import hardware_facts
from genk8s.terminal.run_summary import describe_output, printable
from genk8s.terminal.tables import table
from genk8s_trainers.sweeps.summary import describe_best, describe_counts
from genk8s_trainers.utils.formatting import counted, duration

_MOST_PODS_SHOWN = 10


def describe_status(status: JobStatus) -> str:
    lines = [f"{name + ':':<13}{' '.join(value.split())}" for name, value in _facts(status)]
    # If there are too many pods to list, prefer those that are not running.
    pods = status.pods
    if len(pods) > _MOST_PODS_SHOWN:
        pods = sorted(pods, key=lambda pod: pod["state"] == "Running")[:_MOST_PODS_SHOWN]
    if pods:
        lines += ["", *table(["pod", "state", "node"], [[pod["name"], pod["state"], pod["node"]] for pod in pods])]
    if hidden := len(status.pods) - len(pods):
        lines.append(f"and {hidden} more")
    return printable("\n".join(lines))


def status_line(status: JobStatus) -> str:
    parts = [f"{status.state}", f"nodes {status.running_nodes}/{status.nodes}"]
    parts += [f"{name} {value}" for name, value in _progress(status)]
    return printable("  ".join([*parts, *([" ".join(status.reason.split())] if status.reason else [])]))


def describe_jobs(statuses: Sequence[JobStatus]) -> str:
    def row(status: JobStatus) -> list[object]:
        nodes, step = f"{status.running_nodes}/{status.nodes}", status.step and f"{status.step}/{status.total_steps}"
        task = status.family if status.task == "train" else " ".join(filter(None, [status.task, status.family]))
        return [status.name, status.kind, task or None, status.state, nodes, status.gpus, step, _age(status)]

    heads = ["job", "kind", "family", "state", "nodes", "gpus", "step", "age"]
    rows = [row(status) for status in statuses]
    if any(status.after for status in statuses):
        heads.append("after")
        rows = [[*cells, ",".join(status.after) or None] for cells, status in zip(rows, statuses, strict=True)]
    return printable("\n".join(table(heads, rows)))


def _facts(status: JobStatus) -> Iterator[tuple[str, str]]:
    yield "job", f"{status.name} ({status.kind} in namespace {status.namespace}, {_age(status)} old)"
    if status.run:
        yield "sweep" if status.task == "sweep" else "run", f"{status.run} ({status.family})"
    yield "state", status.state
    if status.reason:
        yield "why", status.reason
    is_elastic = status.min_nodes < status.max_nodes and status.task != "sweep"
    elastic = f" (may have {status.min_nodes} to {status.max_nodes})" if is_elastic else ""
    gpus = f", with {counted(status.gpus, 'GPU')}" if status.gpus else ""
    yield "nodes", f"{status.running_nodes} of {status.nodes} run{gpus}{elastic}"
    yield from hardware_facts(status.network, status.bad_nodes, is_live=not status.has_ended)
    yield from _progress(status)
    if status.store_error:
        source = "Its trials cannot be shown." if status.task == "sweep" else "Progress comes from the pods' logs."
        yield "note", f"{source} {status.store_error}"


def _progress(status: JobStatus) -> Iterator[tuple[str, str]]:
    if status.step is not None:
        yield "step", f"{status.step}/{status.total_steps or '?'}"
    if status.loss is not None:
        yield "loss", f"{status.loss:.4g}"
    if status.seconds_left is not None:
        yield "time left", duration(status.seconds_left)
    if status.durable_step is not None:
        yield "saved step", str(status.durable_step)
    if status.sweep:
        yield "trials", describe_counts(status.sweep)
        if status.sweep["best"]:
            yield "best" if status.sweep["state"] == "finished" else "best so far", describe_best(status.sweep)
    if status.output:
        yield "output", describe_output(status.output)
    if status.restarts is not None and (status.restarts or status.step is not None):
        yield "restarts", str(status.restarts)


def _age(status: JobStatus) -> str:
    return duration(max(0.0, time.time() - status.created))
