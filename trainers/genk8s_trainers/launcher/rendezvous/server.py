"""The server at which a job's nodes meet."""

import asyncio
import contextlib
import logging
import socket
import time

from genk8s_trainers.launcher.rendezvous import protocol
from genk8s_trainers.launcher.rendezvous.protocol import RendezvousState
from genk8s_trainers.launcher.rendezvous.state import RoundPlanner
from genk8s_trainers.utils.formatting import counted

log = logging.getLogger(__name__)

_TICK_SECONDS = 0.5
"""The server acts on each message at once. This tick only lets it notice deadlines."""


class RendezvousServer:
    def __init__(self, job: str, is_quiet: bool = False) -> None:
        self.rounds = RoundPlanner()
        self._job, self._is_quiet = job, is_quiet
        self._connections: dict[str, asyncio.StreamWriter] = {}
        self._view = RendezvousState()

    @property
    def has_nodes(self) -> bool:
        return bool(self._connections)

    async def serve(self, listener: socket.socket) -> None:
        """Runs until it is cancelled."""
        server = await asyncio.start_server(self._talk, sock=listener, limit=protocol.MAX_LINE_BYTES, backlog=1024)
        try:
            while True:
                self._publish()
                await asyncio.sleep(_TICK_SECONDS)
        finally:
            server.close()

    async def _talk(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        node, silence = None, protocol.LONGEST_SILENCE_SECONDS
        heartbeats = asyncio.create_task(protocol.send_heartbeats(writer))
        with contextlib.suppress(*protocol.BROKEN, asyncio.CancelledError):
            # A pod of an earlier job with the same name may still be running.
            while (node_state := protocol.decode_node_state(await protocol.receive(reader, silence))).job == self._job:
                if node_state.only_asks:
                    writer.write(protocol.encode(self._view))
                    continue
                is_new, node, silence = node is None, node_state.member.node, node_state.silence_seconds
                self.rounds.hear(node_state, time.monotonic())
                self._publish()
                if is_new:
                    self._connections[node] = writer
                    writer.write(protocol.encode(self._view))
                    self._log("%s is here; %s in all.", node, counted(len(self._connections), "node"))
        heartbeats.cancel()
        writer.transport.abort()
        # A closed connection means a lost node, unless the node has connected again or this server is being stopped.
        is_stopping = (task := asyncio.current_task()) is not None and task.cancelling()
        if node and self._connections.get(node) is writer and not is_stopping:
            del self._connections[node]
            self.rounds.lose(node)
            self._log("%s has gone; %s left.", node, counted(len(self._connections), "node"))
            self._publish()

    def _publish(self) -> None:
        view, before = self.rounds.decide(time.monotonic()), self._view
        if view == before:
            return
        self._view, line = view, protocol.encode(view)
        for writer in self._connections.values():
            writer.write(line)
        for finding in view.evictions[len(before.evictions) :]:
            self._log("Node %s is refused. %s", finding.node, finding.reason)
        if view.round and (before.round is None or before.round.id != view.round.id):
            self._log("A group of %s trains.", counted(len(view.round.members), "node"))

    def _log(self, message: str, *values: object) -> None:
        if not self._is_quiet:
            log.info(message, *values)
