"""A job's network and its bad nodes as text for a terminal."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from genk8s_trainers.utils.formatting import describe_network


def hardware_facts(
    network: Mapping[str, Any] | None, nodes: Sequence[Mapping[str, Any]], is_live: bool = False
) -> Iterator[tuple[str, str]]:
    if network:
        yield "network", describe_network(network)
    facts = {}
    for node in nodes:
        if node["evicted"]:
            remedy = f" Its pods stay idle. To replace them, `kubectl cordon {node['name']}` and delete them."
            facts[node["name"]] = "put aside", node["evicted"] + remedy * is_live
        elif node["cause"]:
            facts[node["name"]] = "bad node", node["cause"]
        elif node["suspected"]:
            facts.setdefault(node["name"], ("suspect", f"{node['suspected']} It has not been put aside."))
    yield from facts.values()
