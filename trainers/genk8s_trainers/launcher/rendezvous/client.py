"""A node's connection to the rendezvous server. Training goes on while the server is down."""

import asyncio
import contextlib
import dataclasses
import logging
from typing import Any

from genk8s_trainers.launcher.rendezvous import protocol
from genk8s_trainers.launcher.rendezvous.protocol import NodeState, RendezvousState

log = logging.getLogger(__name__)

_RECONNECT_SECONDS = 0.5
_CONNECT_SECONDS = 5.0


class RendezvousClient:
    def __init__(self, node_state: NodeState, changed: asyncio.Event) -> None:
        self.node_state, self.view = node_state, RendezvousState()
        self.interruptions = 0
        self._changed = changed
        self._writer: asyncio.StreamWriter | None = None

    @property
    def is_connected(self) -> bool:
        return self._writer is not None

    def update(self, **changes: Any) -> None:
        before, self.node_state = self.node_state, dataclasses.replace(self.node_state, **changes)
        if self._writer and self.node_state != before:
            self._writer.write(protocol.encode(self.node_state))

    async def stay_connected(self, host: str, port: int) -> None:
        """Runs until it is cancelled. The name is resolved for each try, as a new pod has a new address."""
        has_logged = False
        while True:
            with contextlib.suppress(*protocol.BROKEN):
                await self._talk(host, port)
            if self._writer or not has_logged:
                log.warning("Waiting for the rendezvous at %s:%d.", host, port)
            self._writer, has_logged = None, True
            self.interruptions += 1
            await asyncio.sleep(_RECONNECT_SECONDS)

    async def _talk(self, host: str, port: int) -> None:
        async with asyncio.timeout(_CONNECT_SECONDS):
            reader, writer = await asyncio.open_connection(host, port, limit=protocol.MAX_LINE_BYTES)
        heartbeats = asyncio.create_task(protocol.send_heartbeats(writer))
        try:
            if not self.node_state.member.address:
                self.update(
                    member=dataclasses.replace(self.node_state.member, address=writer.get_extra_info("sockname")[0])
                )
            sent = self.node_state
            writer.write(protocol.encode(sent))
            while True:
                self.view = protocol.decode_rendezvous_state(
                    await protocol.receive(reader, self.node_state.silence_seconds)
                )
                if self._writer is None:
                    self._writer = writer
                    if self.node_state != sent:
                        writer.write(protocol.encode(self.node_state))
                self._changed.set()
        finally:
            heartbeats.cancel()
            writer.close()
