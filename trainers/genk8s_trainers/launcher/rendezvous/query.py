"""Asking a job's rendezvous for its state, without joining a round."""

import asyncio
import contextlib
import socket
import time

from genk8s_trainers.launcher.rendezvous import protocol
from genk8s_trainers.launcher.rendezvous.protocol import Member, NodeState, RendezvousState
from genk8s_trainers.runs.run import Outcome

_ANSWER_SECONDS = 5.0


def query(job: str, host: str, port: int, outcome: Outcome | None = None) -> RendezvousState:
    """An empty state means that it did not answer. An `outcome` ends the job."""
    member = Member(f"{socket.gethostname()}-failing", "", 0, time.time())
    own = NodeState(job, member, 1, 1, _ANSWER_SECONDS, is_leaving=True, outcome=outcome, only_asks=outcome is None)

    async def call() -> RendezvousState:
        async with asyncio.timeout(_ANSWER_SECONDS):
            reader, writer = await asyncio.open_connection(host, port, limit=protocol.MAX_LINE_BYTES)
            with contextlib.closing(writer):
                writer.write(protocol.encode(own))
                return protocol.decode_rendezvous_state(await protocol.receive(reader, _ANSWER_SECONDS))

    with contextlib.suppress(*protocol.BROKEN):
        return asyncio.run(call())
    return RendezvousState()
