"""How the first node of a round claims its attempt in the run: before the workers begin, or while they train."""

import asyncio
import logging
import time
from typing import NamedTuple

from genk8s_trainers.errors import Genk8sError, UserError
from genk8s_trainers.launcher.group import AgentContext, Group
from genk8s_trainers.launcher.rendezvous.protocol import Round
from genk8s_trainers.runs.claiming import STORE_PATIENCE_SECONDS, begin_attempt
from genk8s_trainers.runs.run import Outcome
from genk8s_trainers.store import StoreError

log = logging.getLogger(__name__)

_PAUSE_SECONDS = 1.0


class Kept(NamedTuple):
    """The step that this node's workers hold for a round in place, and when they stopped training."""

    step: int
    since: float


class Claims:
    def __init__(self, context: AgentContext) -> None:
        self._context = context
        self._store_down_since: float | None = None

    async def before(self, group: Round, kept: Kept | None) -> int | None:
        """Try once, and end the job if the store has been down for too long."""
        async with self._context.claiming:
            return await self._try(group, kept, may_give_up=True)

    async def meanwhile(self, group: Round, part: Group, kept: Kept) -> None:
        """Keep trying for as long as the round lasts."""
        async with self._context.claiming:
            while part.number is None and not self._context.outcome:
                own = self._context.rendezvous.node_state
                if not (own.is_busy and own.round and own.round.id == group.id):
                    break
                if number := await self._try(group, kept, may_give_up=False):
                    part.note_claim(number)
        self._context.changed.set()

    async def _try(self, group: Round, kept: Kept | None, may_give_up: bool) -> int | None:
        context, spec, job = self._context, self._context.spec, self._context.rendezvous.node_state.job
        kept_step, held_since = kept or (None, group.members[0].since)
        details = (spec.family.name, spec.config, job, group.world_size, held_since, context.code.digests, kept_step)
        try:
            # The claim judges the job by how its attempts have ended.
            await asyncio.to_thread(context.records.flush_ends)
            attempt = await asyncio.to_thread(begin_attempt, context.run, *details)
        except Genk8sError as error:
            self._store_down_since = self._store_down_since or time.monotonic()
            is_mistake = isinstance(error, UserError)
            # A refusal by a store that has accepted this job before is probably passing, as when credentials are being
            # rotated.
            may_pass = isinstance(error, StoreError) and (context.rendezvous.view.has_begun or not is_mistake)
            if may_pass and not (may_give_up and time.monotonic() - self._store_down_since > STORE_PATIENCE_SECONDS):
                log.warning("%s", error)
                await asyncio.sleep(_PAUSE_SECONDS)
            else:
                await context.end_job(Outcome(False, str(error), is_mistake))
            return None
        self._store_down_since = None
        return attempt.number
