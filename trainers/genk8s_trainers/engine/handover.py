"""Beginning an attempt in place: the rank with the newest whole state gives it to those that are behind or new."""

import collections
import dataclasses
import itertools
import logging
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

from genk8s_trainers.checkpoints.shards import Groups
from genk8s_trainers.checkpoints.transfer import Piece, broadcast_groups
from genk8s_trainers.distributed.world import World
from genk8s_trainers.engine.building import build_model
from genk8s_trainers.engine.frozen import check_frozen, digest_of, quick_sum, same_apart_from_changes
from genk8s_trainers.engine.replicas import Peer, compare_before_handover
from genk8s_trainers.engine.sampler import micro_batches_of
from genk8s_trainers.engine.setup import Place, Training, as_optimizer_state, load_dataset
from genk8s_trainers.engine.task import Task
from genk8s_trainers.engine.trainer import Job, Notes, Trainer
from genk8s_trainers.errors import Genk8sError
from genk8s_trainers.hardware.checksums import rounding_of
from genk8s_trainers.monitoring.phase_clock import Clock, Phase
from genk8s_trainers.runs.manifest import DataOrigin
from genk8s_trainers.utils.formatting import counted
from genk8s_trainers.utils.pod import node_name

log = logging.getLogger(__name__)


class Handover:
    """All ranks make one together, and call `fit` and then `complete`. If all hold the same step, no tensor is sent."""

    def __init__(self, job: Job, trainer: Trainer | None, world: World, clock: Clock) -> None:
        # Each part of a sharded state passes between the ranks that hold that part.
        self._job, self._everyone, self._world, self._clock = job, world, world.replicas, clock
        self._micro_batches = micro_batches_of(job.config.train, world.rank, world.size)
        has_seen = trainer is not None and all(part.size in trainer.sizes_seen for part in self._micro_batches)
        everyone = world.gather({"state": _describe_state(trainer), "has_seen": has_seen, "peer": Peer.own(world)})
        self.peers = [Peer(*rank["peer"]) for rank in everyone]
        self._ranks = _holders_of_part(everyone, world.rank % job.parts, job.parts)
        states = [rank["state"] for rank in self._ranks]
        if not any(states):
            raise Genk8sError("The ranks that held the last step have gone, so the job goes back to its checkpoint.")
        self._newest = _newest_of(states)
        self._source = states.index(self._newest)
        self.writer = self._source * job.parts
        """The rank that has the run's record so far."""
        self._takers = [number for number, state in enumerate(states) if state != self._newest]
        self._is_anyone_behind = any(not state or state["step"] < self.step for state in states)
        if job.config.recovery.compare_bits and _is_anything_sent(everyone, job.parts):
            own = states[self._world.rank]
            holder = trainer if own and own["step"] == self.step else None
            compare_before_handover(holder.state if holder else None, world, not (holder and _has_begin_step(holder)))
        self._blueprint: dict[str, Any] | None = None
        if self._takers:
            self._blueprint = self._world.from_rank(self._source, lambda: _blueprint_of(trainer) if trainer else None)
        self._is_fitting = trainer is not None and (self._world.rank not in self._takers or self._fits(trainer))
        if job.config.train.compile and not all(rank["has_seen"] for rank in everyone):
            clock.expect_compiling()

    @property
    def step(self) -> int:
        return int(self._newest["step"])

    @property
    def must_build(self) -> bool:
        """Whether this rank has no trainer, or has warmed up one that is not like the others'."""
        return not self._is_fitting

    def fit(self, trainer: Trainer | None) -> Trainer:
        """The same trainer, or if this rank `must_build`, a new one like the source's."""
        world, derived = self._world, {}
        if self._takers and any(world.any(self.must_build)):
            sent = {"derived": trainer.state.groups["derived"]} if trainer and world.rank == self._source else {}
            derived = {name: tensor.to("cpu", copy=True) for _, name, tensor in self._broadcast(sent) if not trainer}
        if trainer is None:
            with self._clock.during(Phase.STARTUP):
                trainer = self._build(dict(sorted(derived.items())))
        return trainer

    def complete(self, trainer: Trainer) -> None:
        world, state = self._world, trainer.state
        if self._is_anyone_behind:
            with self._clock.during(Phase.WAITING):
                changing = self._everyone.gather(state.changing)
            state.note_changing(sorted(set(itertools.chain(*changing))))
        notes = Notes.from_json(self._everyone.from_rank(self.writer, lambda: dataclasses.asdict(trainer.notes)))
        if self._takers:
            sent = {**state.groups, "derived": {}} if world.rank == self._source else {}
            pieces = self._broadcast(sent)
            if world.rank in self._takers:
                self._take(trainer, notes, pieces)
            else:
                for _ in pieces:
                    pass
            if self._everyone.rank == self.writer:
                takers = counted(len(self._takers) * self._job.parts, "rank")
                log.info("Gave the state of step %d to %s.", state.step, takers)
        trainer.notes = notes

    def _take(self, trainer: Trainer, notes: Notes, pieces: Iterable[Piece]) -> None:
        state, updaters = trainer.state, trainer.training.updaters
        nodes = [Peer(*rank["peer"]).name for rank in self._ranks]
        behind = (number for number in self._takers if self._ranks[number]["state"])
        if self._world.rank == next((number for number in behind if nodes[number] == nodes[self._world.rank]), None):
            # The source may die midway. So one rank of each node keeps its own step until all of the newer one is here.
            pieces = [(group, name, tensor.to("cpu", copy=True)) for group, name, tensor in pieces]
        with state.replacing(self.step, self._newest["samples"]):
            targets, optimizer = state.groups, {}
            for group, name, tensor in pieces:
                if group == "optimizer" and updaters.are_the_tasks_own:
                    optimizer[name] = as_optimizer_state(tensor, self._world.device)
                else:
                    targets[group][name].copy_(tensor)
            updaters.restore(optimizer, f"rank {self.writer}")
            trainer.notes = notes

    def _fits(self, trainer: Trainer) -> bool:
        assert self._blueprint
        own, wanted = _blueprint_of(trainer), dict(self._blueprint)
        return same_apart_from_changes(own.pop("frozen"), wanted.pop("frozen")) and own == wanted

    def _build(self, derived: dict[str, Tensor]) -> Trainer:
        assert self._blueprint
        job, world, frozen, seed = self._job, self._world, self._blueprint["frozen"], self._blueprint["seed"]
        task, place = job.family.load_task()(job.config, derived), Place(world.device, job.node)
        dataset, model = load_dataset(task), build_model(task, place.building_device, seed)
        check_frozen(model, frozen, f"rank {self.writer}")
        training = Training(task, dataset, model, frozen, DataOrigin(**self._blueprint["origin"]), seed, place)
        if training.data_fingerprint != self._blueprint["data"]:
            raise Genk8sError(f"{node_name()} has other data than rank {self.writer}. Give every node the same.")
        training.state.discard()
        training.state.step = self.step
        trainer = Trainer(job, training, world.device)
        trainer.warm_up(self._micro_batches, self._clock)
        return trainer

    def _broadcast(self, groups: Groups) -> Iterator[Piece]:
        return broadcast_groups(groups, self._world, self._source, self._clock.touch)


def _holders_of_part(ranks: list[dict[str, Any]], part: int, parts: int) -> list[dict[str, Any]]:
    """The ranks that share this part. A node's parts count only if they are all of one step."""
    holders = []
    for first in range(0, len(ranks), parts):
        steps = {rank["state"] and rank["state"]["step"] for rank in ranks[first : first + parts]}
        holders.append(ranks[first + part] | ({} if len(steps) == 1 else {"state": None}))
    return holders


def _newest_of(states: list[dict[str, Any] | None]) -> dict[str, Any]:
    """Of several of the newest step, the one that most ranks hold."""
    counts = collections.Counter(tuple(state.items()) for state in states if state)
    return dict(max(counts, key=lambda items: (dict(items)["step"], counts[items])))


def _is_anything_sent(ranks: list[dict[str, Any]], parts: int) -> bool:
    of_parts = (_holders_of_part(ranks, part, parts) for part in range(parts))
    return any(holder["state"] != holders[0]["state"] for holders in of_parts for holder in holders)


def _has_begin_step(trainer: Trainer) -> bool:
    """It may change the weights, and only some ranks may have called it for the broken step."""
    return type(trainer.training.task).begin_step is not Task.begin_step


def _describe_state(trainer: Trainer | None) -> dict[str, Any] | None:
    if trainer is None or not trainer.state.is_whole:
        return None
    state, checksum = trainer.state, 0
    if _has_begin_step(trainer):
        sums = [quick_sum(weights) for weights in trainer.training.model.parameters() if weights.requires_grad]
        checksum = int(torch.stack(sums).sum())
    # Devices that round otherwise drift apart, so they begin each attempt from the same state again.
    return {"step": state.step, "samples": state.samples, "checksum": checksum, "rounding": rounding_of(trainer.device)}


def _blueprint_of(trainer: Trainer) -> dict[str, Any]:
    """All that decides what a rank builds, beyond the settings and the code."""
    training = trainer.training
    return {
        "seed": training.build_seed,
        "origin": dataclasses.asdict(training.origin),
        "data": training.data_fingerprint,
        "derived": {name: digest_of(tensor) for name, tensor in training.task.derived.items()},
        "frozen": trainer.state.frozen,
    }
