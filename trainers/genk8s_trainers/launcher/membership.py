"""A node's connection to the coordinator. Training goes on while it is down."""

import asyncio
import contextlib
import dataclasses
import logging
from typing import Any

from genk8s_trainers.launcher import protocol
from genk8s_trainers.launcher.protocol import Presence, View

log = logging.getLogger(__name__)

_RECONNECT_SECONDS = 0.5
_CONNECT_SECONDS = 5.0


class Membership:
    def __init__(self, presence: Presence, changed: asyncio.Event) -> None:
        self.presence, self.view = presence, View()
        self.interruptions = 0
        self._changed = changed
        self._writer: asyncio.StreamWriter | None = None

    @property
    def is_connected(self) -> bool:
        return self._writer is not None

    def tell(self, **changes: Any) -> None:
        before, self.presence = self.presence, dataclasses.replace(self.presence, **changes)
        if self._writer and self.presence != before:
            self._writer.write(protocol.encode(self.presence))

    async def stay_connected(self, host: str, port: int) -> None:
        """Runs until it is cancelled. The name is resolved for each try, as a new pod has a new address."""
        has_said_so = False
        while True:
            with contextlib.suppress(*protocol.BROKEN):
                await self._talk(host, port)
            if self._writer or not has_said_so:
                log.warning("Waiting for the rendezvous at %s:%d.", host, port)
            self._writer, has_said_so = None, True
            self.interruptions += 1
            await asyncio.sleep(_RECONNECT_SECONDS)

    async def _talk(self, host: str, port: int) -> None:
        async with asyncio.timeout(_CONNECT_SECONDS):
            reader, writer = await asyncio.open_connection(host, port, limit=protocol.MAX_LINE_BYTES)
        beating = asyncio.create_task(protocol.keep_beating(writer))
        try:
            if not self.presence.member.address:
                self.tell(
                    member=dataclasses.replace(self.presence.member, address=writer.get_extra_info("sockname")[0])
                )
            sent = self.presence
            writer.write(protocol.encode(sent))
            while True:
                self.view = protocol.decode_view(await protocol.receive(reader, self.presence.silence_seconds))
                if self._writer is None:
                    self._writer = writer
                    if self.presence != sent:
                        writer.write(protocol.encode(self.presence))
                self._changed.set()
        finally:
            beating.cancel()
            writer.close()
