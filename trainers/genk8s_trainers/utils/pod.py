"""How a pod's first process ends, so that Kubernetes knows whether to start it again and `genk8s status` knows why."""

import contextlib
import os
import signal
import socket
import sys
from pathlib import Path

from genk8s_trainers.secrets import mask

FAILED, TRY_AGAIN, LEFT = 2, 128, 128 + signal.SIGTERM
_TERMINATION_LOG = Path("/dev/termination-log")


def machine_name() -> str:
    """The Kubernetes node, or the host outside a cluster."""
    return os.environ.get("GENK8S_NODE") or socket.gethostname()


def node_name() -> str:
    """This machine, as the subject of a sentence. In a pod the host's name is the pod's."""
    node = os.environ.get("GENK8S_NODE")
    return f"Node {node} (pod {socket.gethostname()})" if node else f"Node {socket.gethostname()}"


def leave_on_sigterm() -> None:
    """Leaving by an exception gives claimed work back at once. A second signal must not break that off."""

    def leave(*_: object) -> None:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        sys.exit(LEFT)

    signal.signal(signal.SIGTERM, leave)


def fail(message: str, code: int) -> int:
    message = mask(message)
    print(f"genk8s: {message}", file=sys.stderr)
    if _TERMINATION_LOG.exists():
        with contextlib.suppress(OSError):
            _TERMINATION_LOG.write_text(message)
    return code
