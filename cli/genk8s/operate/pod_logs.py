"""Reading the log of one pod."""

import contextlib
from collections.abc import Iterator
from typing import NamedTuple

from genk8s.cluster.client import POD, Cluster, RefusedError
from genk8s.operate.job import Pod
from genk8s_trainers.secrets import LineMasker

_LONGEST_LINE = 2**20
_NOT_STARTED, _GONE = 400, 404


class Line(NamedTuple):
    time: str
    """An RFC 3339 timestamp with nine decimals, so that it sorts correctly as text."""
    text: str


def read_log(
    cluster: Cluster, pod: Pod, tail: int | None = None, since: str | None = None, follow: bool = False
) -> Iterator[Line]:
    """Yield the pod's log and, with `follow`, its new lines. It ends early if the pod goes or the connection breaks."""
    from urllib3.exceptions import HTTPError

    query = {"container": pod.container["name"], "timestamps": "true", "follow": "true" if follow else None}
    try:
        path = f"{cluster.path(POD, pod.name)}/log"
        response = cluster.request("GET", path, query | {"tailLines": tail, "sinceTime": since}, endless=follow)
    except RefusedError as error:
        if error.status not in (_NOT_STARTED, _GONE):
            raise
        return
    rest, mask = b"", LineMasker()
    with contextlib.closing(response), contextlib.suppress(HTTPError, OSError):
        for chunk in response.stream(2**16):
            *lines, rest = (rest + chunk).split(b"\n")
            rest = rest[:_LONGEST_LINE]
            for line in lines:
                time, _, text = line.decode(errors="replace").partition(" ")
                # The kubelet reports a container that has just gone in a line without a time.
                if time[:4].isdecimal():
                    yield Line(time, mask(text.rstrip("\r")))
