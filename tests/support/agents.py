"""Nodes without workers: each speaks to the real rendezvous, and ends its round as soon as it is told to."""

import asyncio
import time

from genk8s_trainers.launcher.rendezvous.client import RendezvousClient
from genk8s_trainers.launcher.rendezvous.protocol import LONGEST_SILENCE_SECONDS, Member, NodeState


class Agent:
    def __init__(self, name, job, port, least, most):
        self._changed = asyncio.Event()
        node_state = NodeState(job, Member(name, "", 8, time.time()), least, most, LONGEST_SILENCE_SECONDS)
        self.rendezvous = RendezvousClient(node_state, self._changed)
        self._tasks = [asyncio.create_task(self.rendezvous.stay_connected("127.0.0.1", port))]
        self._tasks.append(asyncio.create_task(self._follow()))

    async def _follow(self):
        while await self._changed.wait():
            self._changed.clear()
            group = self.rendezvous.view.round
            if group and group.includes(self.rendezvous.node_state.member.node):
                self.rendezvous.update(round=group, is_busy=not group.ending)

    def vanish(self):
        for task in self._tasks:
            task.cancel()


async def until_one_group(agents):
    """The seconds until all of these, and no others, are in one running round."""
    begun = time.perf_counter()
    async with asyncio.timeout(120):
        while True:
            rounds = [agent.rendezvous.node_state.round for agent in agents]
            if all(r and r.id == rounds[0].id and not r.ending and len(r.members) == len(agents) for r in rounds):
                return time.perf_counter() - begun
            await asyncio.sleep(0.002)


async def form_and_reform(job, port, count):
    """Seconds to form, to re-form without the first member, and to take in a newcomer."""
    agents = [Agent(f"node-{number}", job, port, count // 2, count) for number in range(count)]
    try:
        formed = await until_one_group(agents)
        await asyncio.sleep(3)
        agents.pop(0).vanish()
        shrunk = await until_one_group(agents)
        agents.append(Agent("newcomer", job, port, count // 2, count))
        return formed, shrunk, await until_one_group(agents), agents[0].rendezvous.view.round
    finally:
        for agent in agents:
            agent.vanish()
