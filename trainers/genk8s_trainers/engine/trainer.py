"""All that a rank keeps from one attempt to the next, and how it first comes by it."""

import dataclasses
import logging
from collections.abc import Callable
from typing import Any

import torch

from genk8s_trainers.checkpoints.save import Writer
from genk8s_trainers.config import Config
from genk8s_trainers.distributed.node import Node
from genk8s_trainers.distributed.world import World
from genk8s_trainers.engine.best_keeper import stored_contest
from genk8s_trainers.engine.compile_cache import CompiledCode
from genk8s_trainers.engine.dry_run import check_gradients, dry_run
from genk8s_trainers.engine.gradients import Gradients, Share
from genk8s_trainers.engine.loader import Loader
from genk8s_trainers.engine.sampler import MicroBatch, micro_batches_of
from genk8s_trainers.engine.save_stats import Contest, SaveStats
from genk8s_trainers.engine.setup import Place, Training, set_up, set_up_unloaded
from genk8s_trainers.family import Family
from genk8s_trainers.monitoring.phase_clock import Clock
from genk8s_trainers.runs import Run
from genk8s_trainers.runs.prior_attempts import PriorAttempts, prior_attempts_of

log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Job:
    id: str
    family: Family
    config: Config
    run: Run
    world_sizes: tuple[int, ...]
    """The numbers of ranks that it may come to have."""
    node: Node | None = None
    """The processes over which the model is sharded, if it is."""

    @property
    def parts(self) -> int:
        """Into how many the state is cut."""
        return self.node.size if self.node else 1


@dataclasses.dataclass
class Notes:
    """What goes with the state from rank to rank, so that none has to read it from the store."""

    prior: PriorAttempts
    saves: SaveStats
    attempt: int
    """The latest that is known to be claimed."""
    network: dict[str, Any] | None = None
    """The latest timing of an all-reduce."""

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> "Notes":
        saves = SaveStats.from_json(fields["saves"])
        return cls(PriorAttempts(**fields["prior"]), saves, fields["attempt"], fields["network"])


class Trainer:
    notes: Notes
    """Set once it has held the run's state."""

    def __init__(self, job: Job, training: Training, device: torch.device) -> None:
        self.job, self.training, self.state, self.device = job, training, training.state, device
        self.gradients = _gradients_of(training, job.world_sizes)
        self.loader = Loader(training.dataset, job.config, device, training.origin)
        self.flops_per_sample = 0.0
        self.sizes_seen: set[int] = set()

    @property
    def writer(self) -> Writer:
        training = self.training
        facts = (training.total_steps, training.data_fingerprint, training.origin, training.build_seed)
        return Writer(self.job.run, self.notes.attempt, self.job.config, *facts)

    def warm_up(self, micro_batches: list[MicroBatch], clock: Clock, group: World | None = None) -> None:
        """Start the loader, make a first pass and compile, and leave the state as it was.

        Only a `group` that starts together can judge the model, since one rank sees too few samples.
        """
        training, step, alone = self.training, self.state.step, World.alone(self.device)
        if step >= training.last_step:
            return
        batches = next(self.loader.load(range(step, step + 1), micro_batches))
        with self.state.dry_running(group or alone):
            # The model may need what `begin_step` gives it. The first step calls that again, so this is a trial.
            training.begin_step(step, is_trial=True)
            self.flops_per_sample = dry_run(training, self.gradients, batches[0], self.device) / micro_batches[0].size
            if group:
                check_gradients(training.model, group)
            if self.job.config.train.compile:
                share = Share(alone, clock, micro_batches)
                with CompiledCode(self.job.run.store, self.job.id, group or alone, micro_batches).reusing():
                    for updater in training.updaters:
                        self.gradients.compute(share, step, batches, updater.loss_scale, updater.phase)
        training.model.zero_grad()
        self.sizes_seen = {part.size for part in micro_batches}


def _gradients_of(training: Training, world_sizes: tuple[int, ...]) -> Gradients:
    details = (training.config.train, training.updaters.phases, world_sizes)
    if not training.layout.parts:
        return Gradients(training.model, *details)
    from genk8s_trainers.engine.sharding.gradients import ShardedGradients
    from genk8s_trainers.engine.sharding.layout import ShardedLayout

    assert isinstance(training.layout, ShardedLayout)
    return ShardedGradients(training.layout, *details)


def start_from_store(
    job: Job, attempt: int, world: World, clock: Clock, on_built: Callable[[Training], None] = lambda _: None
) -> Trainer:
    """Begin the run, or resume it from its newest checkpoint. All ranks call this together."""
    prior = PriorAttempts(**world.from_rank_0(lambda: dataclasses.asdict(prior_attempts_of(job.run, attempt))))
    clock.count_from(prior.held_since, prior.is_recovery)
    training = set_up(job.family.load_task(), job.config, job.run, world, job.node)
    trainer, first, restored = Trainer(job, training, world.device), training.state.step, training.restored
    on_built(training)
    saves = SaveStats(restored.step, restored.time, restored.bytes) if restored else SaveStats()
    saves.failures, saves.job_has_saved = prior.checkpoint_failures, prior.job_has_saved
    if job.config.checkpoint.best_score:
        saves.contest = Contest(**world.from_rank_0(lambda: vars(stored_contest(job.run, training))))
    trainer.notes = Notes(prior, saves, attempt)
    for change in prior.changes if world.rank == 0 else ():
        log.warning("%s, from step %d.", change, first)
    if first < prior.highest_step and prior.is_recovery and world.rank == 0:
        log.warning("No worker kept the steps after %d, so they are trained again.", first)
    if first >= training.last_step and world.rank == 0:
        log.info("The run is at step %d already. To go on, raise train.steps or train.stop_at.", first)
    for updater in training.updaters if first < training.last_step else ():
        if updater.divergence(first):
            # The user has resumed a run that had diverged, perhaps with a remedy, so it is judged anew.
            updater.health.forget_skips()
        elif prior.learns_otherwise:
            updater.health.suspect(first)
    trainer.warm_up(micro_batches_of(job.config.train, world.rank, world.size), clock, world)
    return trainer


def start_on_standby(job: Job, rank: int, size: int, device: torch.device, clock: Clock) -> Trainer:
    """Get ready alone, while the others train, to be about this rank of this many."""
    trainer = Trainer(
        job, set_up_unloaded(job.family.load_task(), job.config, job.run, Place(device, job.node)), device
    )
    trainer.warm_up(micro_batches_of(job.config.train, rank, size), clock)
    return trainer
