"""From rehearsed steps to a job's memory, traffic, time and storage."""

import copy
import dataclasses
import math
from typing import Any

from genk8s_trainers.config import Config
from genk8s_trainers.config.schema import CheckpointConfig, TrainConfig
from genk8s_trainers.config.tracking import TrackConfig
from genk8s_trainers.distributed.torch_setup import one_thread
from genk8s_trainers.engine.sampler import micro_batches_of, planned_steps
from genk8s_trainers.engine.save_stats import SHORTEST_INTERVAL_SECONDS
from genk8s_trainers.errors import UserError
from genk8s_trainers.family import Family
from genk8s_trainers.planning.fitting import largest_fitting
from genk8s_trainers.planning.inputs import inputs_of
from genk8s_trainers.planning.rehearsal import Rehearsal, Stage, Step, rehearsing
from genk8s_trainers.planning.result import USABLE_SHARE, Fit, Hardware, Memory, Plan, Storage, Time, Traffic
from genk8s_trainers.utils.formatting import some_of


# Next to nothing is computed, so more threads would only wait for each other.
@one_thread()
def make_plan(
    family: Family, config: Config, hardware: Hardware, samples: int | None = None, finds_fit: bool = True
) -> Plan:
    """`samples` is the size of the training set, in place of what the data say."""
    rehearsed, train, card = _for_rehearsal(config), config.train, hardware.card
    inputs = inputs_of(family.load_task(), rehearsed)
    stage = Stage(family, inputs, hardware.nodes, hardware.procs, is_gpu=card is not None)
    room = int(USABLE_SHARE * card.gib * 2**30) if card else None
    # The last rank has the largest share.
    parts = micro_batches_of(train, hardware.ranks - 1, hardware.ranks)
    size = max(part.size for part in parts)
    with rehearsing(stage, rehearsed) as rehearsal:
        step, state = rehearsal.step(size, len(parts)), rehearsal.training.state
        files = rehearsal.file_bytes(state.groups)
        snapshots = rehearsal.file_bytes(state.averaged) if config.checkpoint.snapshot_every else [0] * len(files)
        largest = _largest_micro_batch(stage, rehearsal, room, size) if room and finds_fit else None

    buffers = [file + snapshot for file, snapshot in zip(files, snapshots, strict=True)]
    memory = step.memory if card else step.memory | {"save_buffers": max(buffers)}
    # The first ranks get the largest files.
    host = {"save_buffers": sum(buffers[: hardware.procs])} if card else {}
    host |= {"building": hardware.procs * rehearsal.weight_bytes} if train.shard else {}
    steps, flops = _steps_of(train, samples or inputs.size), step.flops_per_sample * train.global_batch
    time = _time_of(flops, steps, train, hardware)
    return Plan(
        family=family.name,
        hardware=hardware,
        parameters=rehearsal.training.parameter_count,
        frozen_parameters=rehearsal.frozen_parameters,
        global_batch=train.global_batch,
        steps=steps,
        memory=Memory(size, len(parts), sum(memory.values()), memory, room),
        fit=_fit_of(stage, rehearsed, room, largest) if room and largest is not None else None,
        host_bytes=host,
        flops_per_step=flops,
        traffic=_traffic_of(step, train.shard, hardware),
        time=time,
        storage=_storage_of(config.checkpoint, sum(files), sum(snapshots), steps, time),
        notes=_notes_on(config, step, stage),
    )


def _for_rehearsal(config: Config, **train: Any) -> Config:
    """Without all that is not the step."""
    config = copy.deepcopy(config)
    config.train = dataclasses.replace(config.train, compile=False, device="cpu", **train)
    config.data.workers, config.eval.every_steps, config.preview.every_steps, config.track = 0, 0, 0, TrackConfig()
    config.checkpoint.keep_best = None
    return config


def _share_of(train: TrainConfig, ranks: int) -> int:
    """The largest micro-batch that is of any use. In exact mode a larger one would leave a rank without work."""
    return train.global_batch // ranks if train.exact else -(-train.global_batch // ranks)


def _largest_micro_batch(stage: Stage, rehearsal: Rehearsal, room: int, first: int) -> int:
    train, ranks = rehearsal.training.config.train, stage.nodes * stage.procs

    def peak_of(size: int) -> int:
        # BatchNorm refuses a single sample, so that stands or falls with two.
        try:
            return rehearsal.step(size, math.ceil(train.global_batch / ranks / size)).peak_bytes
        except UserError:
            if size > 1:
                raise
            return peak_of(2)

    return largest_fitting(peak_of, room, first, _share_of(train, ranks))


def _fit_of(stage: Stage, config: Config, room: int, largest: int) -> Fit:
    def largest_with(**settings: bool) -> int:
        changed = _for_rehearsal(config, **settings)
        try:
            changed.check()
            with rehearsing(stage, changed) as rehearsal:
                return _largest_micro_batch(stage, rehearsal, room, config.train.micro_batch)
        except UserError:
            # This model cannot be sharded, or has no blocks to compute again.
            return 0

    train, remedy = config.train, None
    unsharded = largest_with(shard=False) if train.shard else largest
    helps = ["shard"] * (not train.shard and stage.procs > 1)
    helps += ["checkpoint_activations"] * (not train.checkpoint_activations)
    for names in [] if largest else [[name] for name in helps] + [helps] * (len(helps) > 1):
        if size := largest_with(**dict.fromkeys(names, True)):
            remedy = [*(f"train.{name}=true" for name in names), f"train.micro_batch={size}"]
            break
    is_whole_share = largest == _share_of(train, stage.nodes * stage.procs)
    is_mended_otherwise = remedy is not None and not train.shard and "train.shard=true" not in remedy
    return Fit(largest, is_whole_share, not (unsharded or is_mended_otherwise), unsharded, remedy)


def _steps_of(train: TrainConfig, samples: int | None) -> int | None:
    if train.steps is None and samples is None:
        return train.stop_at
    total = planned_steps(train, samples or 0)
    return min(total, train.stop_at or total)


def _traffic_of(step: Step, is_sharded: bool, hardware: Hardware) -> Traffic:
    """In a ring of n, each sends (n - 1) / n of a tensor to gather or scatter it, and twice that to sum it."""
    replicas, rings = (hardware.nodes, hardware.procs) if is_sharded else (hardware.ranks, 1)
    summed = 2 * step.summed_bytes * (replicas - 1) // replicas
    within_node = step.exchanged_bytes * (hardware.procs - 1) // hardware.procs
    return Traffic(summed + within_node, summed * rings * (hardware.nodes > 1))


def _time_of(flops: float, steps: int | None, train: TrainConfig, hardware: Hardware) -> Time | None:
    if hardware.card is None:
        return None
    seconds = flops / (hardware.ranks * hardware.mfu * hardware.card.peak_flops(train))
    hours = None if steps is None else steps * seconds / 3600
    return Time(seconds, hours, None if hours is None else hours * hardware.ranks)


def most_checkpoints(settings: CheckpointConfig, steps: int, saves: int) -> int:
    """How many the run holds at once, with the one that is being written."""
    milestones = steps // settings.keep_every if settings.keep_every else 0
    milestones += sum(step <= steps for step in settings.keep_steps) + bool(settings.keep_best)
    # The trail has up to two for each doubling of age.
    trail = 2 * math.ceil(math.log2(max(1, saves / settings.keep_last))) if settings.keep_trail else 0
    return min(saves, settings.keep_last + trail + 1) + milestones


def _storage_of(settings: CheckpointConfig, each: int, snapshot: int, steps: int | None, time: Time | None) -> Storage:
    if steps is None:
        return Storage(each, snapshot, None, None, None)
    saves = settings.keep_last + 1 + (steps // settings.every_steps if settings.every_steps else 0)
    if interval := SHORTEST_INTERVAL_SECONDS if settings.every_seconds is None else settings.every_seconds:
        saves += int(steps * time.step_seconds / interval) if time else steps
    count = most_checkpoints(settings, steps, min(saves, steps))
    snapshots = steps // settings.snapshot_every if settings.snapshot_every else 0
    return Storage(each, snapshot, count, snapshots, count * each + snapshots * snapshot)


def _notes_on(config: Config, step: Step, stage: Stage) -> list[str]:
    notes = []
    if stage.inputs.is_made_up and config.data.path:
        notes.append(f"The data at {config.data.path} were not read, so the shapes are those of the settings.")
    if step.guesses:
        notes.append(
            f"The model reads values that a plan does not compute, at {some_of(step.guesses, 3)}. Numbers were taken "
            "as 0, and masks as selecting everything. If shapes or branches depend on them, the figures are off."
        )
    if config.train.compile:
        notes.append("The memory is that without train.compile, which usually needs less.")
    return notes
