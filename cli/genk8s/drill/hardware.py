"""The rows about the hardware. They show what every job's launchers and ranks find out when it starts."""

import collections
from collections.abc import Iterable, Mapping
from typing import Any

from genk8s.drill.plan import Plan
from genk8s.drill.results import CheckError, Outcome, Result
from genk8s_trainers.errors import Genk8sError
from genk8s_trainers.utils.formatting import counted, describe_network, some_of

_REMEDY = "Have it repaired, or keep jobs off it with `kubectl cordon`."


def refuse_bad_nodes(nodes: list[dict[str, Any]]) -> None:
    """`nodes` is that list of `genk8s inspect --json`."""
    faults = {node["name"]: fault for node in nodes if (fault := node["cause"] or node["evicted"] or node["suspected"])}
    if faults:
        first, *others = faults
        also = f" Also at fault: {some_of(others)}." if others else ""
        # A node finds no device at all when its driver is missing or too old.
        if not any(node["devices"] for node in nodes if node["name"] == first):
            raise CheckError("driver", f"{faults[first]}{also}")
        raise CheckError("nodes", f"{faults[first]} {_REMEDY}{also}")


def judge_nodes(summary: Mapping[str, Any]) -> Outcome:
    names = sorted({node["name"] for node in summary["nodes"]})
    if not names:
        raise Genk8sError("No node has recorded its check. Check that the image is that of this version of genk8s.")
    return Outcome(Result.OK, f"Memory and arithmetic are right on {counted(len(names), 'machine')}: {some_of(names)}.")


def judge_driver(summary: Mapping[str, Any], plan: Plan) -> Outcome:
    if not plan.gpus:
        return Outcome(Result.SKIPPED, "No GPU was asked for. Give --gpus.")
    drivers = _kinds(node["driver"] or "unknown" for node in summary["nodes"])
    models = _kinds(device for node in summary["nodes"] for device in node["devices"])
    found = f"Driver {some_of(drivers)}, with {some_of(models)}."
    if len(models) > 1:
        return Outcome(
            Result.WARNING, f"{found} Exact mode holds for one model of GPU; choose it with --node-selector."
        )
    return Outcome(Result.OK, found)


def judge_network(summary: Mapping[str, Any], plan: Plan) -> Outcome:
    if plan.ranks == 1:
        return Outcome(Result.SKIPPED, "One process has nothing to send. Give --nodes 2 or more.")
    if not (network := summary["network"]):
        raise Genk8sError("No all-reduce was timed. Check that the image is that of this version of genk8s.")
    found = f"{describe_network(network)}."
    if plan.gpus and network["transport"].endswith("TCP"):
        return Outcome(Result.WARNING, f"{found} If the nodes have RDMA, ask for it with --resource.")
    return Outcome(Result.OK, found)


def _kinds(names: Iterable[str]) -> list[str]:
    """The commonest first."""
    return [name for name, _ in collections.Counter(names).most_common()]
