"""Whether some node could hold a pod if it were empty. What is free right now is the scheduler's business."""

import re
from collections.abc import Iterator
from decimal import Decimal

from kubernetes.utils import parse_quantity

from genk8s.cluster import labels
from genk8s.cluster.client import NODE, Cluster, KubeObject, RefusedError
from genk8s.submission.checks.finding import Finding, Level
from genk8s.submission.pods import DISK
from genk8s_trainers.utils.formatting import counted

_FLAGS = {"cpu": "--cpu", "memory": "--memory", labels.GPU: "--gpus", DISK: f"it with --resource {DISK}=SIZE"}
_RDMA = re.compile(r"rdma|infiniband|mellanox|mlnx|[/_.-]roce|/(efa|hostdev|ib)(?![a-z])")
"""The names that the device plugins of AWS, Google and NVIDIA, and their usual configurations, give to such devices."""
_PASSING_TAINTS = "node.kubernetes.io/"


def check_nodes(
    cluster: Cluster, pod: KubeObject, count: int, may_change: bool, could_use_rdma: bool
) -> Iterator[Finding]:
    try:
        nodes = cluster.find(NODE)
    except RefusedError:
        yield Finding("nodes", Level.WARNING, "You may not list nodes, so it was not checked that a pod fits one.")
    else:
        yield judge_fit(nodes, pod["spec"], count, may_change)
        if could_use_rdma:
            yield from judge_rdma(nodes, pod["spec"])


def judge_rdma(nodes: list[KubeObject], spec: KubeObject) -> Iterator[Finding]:
    """Say so if the pod asks for no RDMA device, although a GPU node that would take it has one."""
    limits = spec["containers"][0].get("resources", {}).get("limits", {})
    if asked := sorted(filter(_RDMA.search, limits)):
        yield Finding("network", Level.OK, f"The pods ask for RDMA, as {', '.join(asked)}.")
        return
    for node in nodes if labels.GPU in limits else ():
        is_selected = spec.get("nodeSelector", {}).items() <= node["metadata"].get("labels", {}).items()
        if not (is_selected and _has(node, labels.GPU)) or _untolerated(node, spec.get("tolerations", [])):
            continue
        for name in sorted(filter(_RDMA.search, node["status"]["allocatable"])):
            if _has(node, name):
                # Each EFA device is a card of its own. Elsewhere the count is usually that of the pods that may share.
                share = _has(node, name) * parse_quantity(limits[labels.GPU]) // _has(node, labels.GPU)
                amount = max(1, share) if name.endswith("/efa") else 1
                text = (
                    f"The nodes offer RDMA and the pods ask for none, so gradients would cross the slower TCP network. "
                    f"Add --resource {name}={amount} --ipc-lock, or have the administrator set jobs.rdma.resources."
                )
                yield Finding("network", Level.WARNING, text)
                return


def judge_fit(nodes: list[KubeObject], spec: KubeObject, count: int, may_change: bool) -> Finding:
    """Check that `count` such pods fit the nodes.

    With `may_change` a misfit is only a warning, because an autoscaler may add nodes and a queue may add tolerations.
    """
    resources = spec["containers"][0].get("resources", {})
    amounts = resources.get("limits", {}) | resources.get("requests", {})
    wanted = {name: amount for name, amount in amounts.items() if parse_quantity(amount)}
    if labels.GPU in wanted and not any(_has(node, labels.GPU) for node in nodes):
        # A pool of GPU nodes is often scaled to zero.
        text = "No node has GPUs now, so pods that ask for them wait. If one should, check NVIDIA's device plugin."
        return Finding("nodes", Level.WARNING, text)

    def unfit(text: str) -> Finding:
        return Finding("nodes", Level.WARNING if may_change else Level.FAILED, text)

    if not nodes:
        return Finding("nodes", Level.WARNING, "The cluster has no nodes now, so the pods wait for some.")
    for label, value in spec.get("nodeSelector", {}).items():
        nodes = [node for node in nodes if node["metadata"].get("labels", {}).get(label) == value]
        if not nodes:
            return unfit(f"No node matches the selector at {label}={value}. Correct --node-selector.")
    for name in sorted(wanted, key=lambda name: name != labels.GPU):
        most = max(nodes, key=lambda node: _has(node, name))
        nodes = [node for node in nodes if _has(node, name) >= parse_quantity(wanted[name])]
        if not nodes:
            has = _has(most, name)
            amount = f"{has / 2**30:.1f}Gi" if name in ("memory", DISK) else f"{has.normalize():f}"
            return unfit(
                f"A pod asks for {wanted[name]} of {name}, and no suitable node has more than {amount}. "
                f"Lower {_FLAGS.get(name, '--resource')}, and use more --nodes if you need the total."
            )
    barriers = [_untolerated(node, spec.get("tolerations", [])) for node in nodes]
    if all(barriers):
        return unfit(f"Every node that fits is tainted. Add --toleration {barriers[0]}, if that is meant for you.")
    room = sum(
        min((int(_has(node, name) // parse_quantity(amount)) for name, amount in wanted.items()), default=count)
        for node, barrier in zip(nodes, barriers, strict=True)
        if not barrier
    )
    if room < count:
        text = f"The nodes have room for {counted(room, 'pod')} of the {count} needed, so the job waits for more nodes."
        return Finding("nodes", Level.WARNING, f"{text} With --nodes {room}:{count} it would start.")
    return Finding("nodes", Level.OK, f"The nodes have room for {counted(room, 'such pod')}.")


def _has(node: KubeObject, resource: str) -> Decimal:
    return Decimal(parse_quantity(node.get("status", {}).get("allocatable", {}).get(resource, 0)))


def _untolerated(node: KubeObject, tolerations: list[KubeObject]) -> str | None:
    """The first taint that keeps the pod off, as --toleration spells it."""
    for taint in node.get("spec", {}).get("taints") or ():
        is_barrier = taint["effect"] != "PreferNoSchedule" and not taint["key"].startswith(_PASSING_TAINTS)
        if is_barrier and not any(_tolerates(toleration, taint) for toleration in tolerations):
            return f"{taint['key']}{'=' + taint['value'] if taint.get('value') else ''}:{taint['effect']}"
    return None


def _tolerates(toleration: KubeObject, taint: KubeObject) -> bool:
    return (
        toleration.get("key") in (None, "", taint["key"])
        and toleration.get("effect") in (None, "", taint["effect"])
        and (toleration.get("operator") == "Exists" or toleration.get("value", "") == taint.get("value", ""))
    )
