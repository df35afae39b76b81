"""Which samples a step trains on, and how they are cut into micro-batches. It is all computed, so it has no state."""

import dataclasses
import functools
import itertools
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from genk8s_trainers.config.schema import TrainConfig
from genk8s_trainers.engine.block_order import epoch_of, lanes_of
from genk8s_trainers.engine.seeding import seed_of
from genk8s_trainers.hardware.pace import Load
from genk8s_trainers.runs.manifest import DataOrigin

_BLOCK = 4096
_ROUNDS = 8


@dataclasses.dataclass(frozen=True)
class MicroBatch:
    """The part of the global batch that one forward pass takes."""

    start: int
    size: int


def micro_batches_of(train: TrainConfig, rank: int, world_size: int) -> list[MicroBatch]:
    """This rank's micro-batches.

    Exact mode cuts the batch in the same way at any world size, and deals the pieces out. Otherwise each rank takes an
    even share, and cuts that.
    """
    if train.exact:
        edges = [*range(0, train.global_batch, train.micro_batch), train.global_batch]
        first, last = _even_edges(0, len(edges) - 1, world_size)[rank : rank + 2]
        edges = edges[first : last + 1]
    else:
        first, last = _even_edges(0, train.global_batch, world_size)[rank : rank + 2]
        edges = _even_edges(first, last, -(-(last - first) // train.micro_batch))
    return [MicroBatch(start, end - start) for start, end in itertools.pairwise(edges)]


def loads_of(train: TrainConfig, world_size: int) -> list[Load]:
    shares = (micro_batches_of(train, rank, world_size) for rank in range(world_size))
    return [Load(sum(part.size for part in share), len(share)) for share in shares]


def micro_batch_sizes(train: TrainConfig, world_size: int) -> set[int]:
    """Those of all ranks. The first rank has the smallest share, and the last one the largest."""
    return {part.size for rank in (0, world_size - 1) for part in micro_batches_of(train, rank, world_size)}


def origin_after(saved: DataOrigin, step: int, train: TrainConfig, set_size: int) -> DataOrigin:
    """The origin for going on from `step`. It keeps the place in the data if the batch or the set has another size."""
    if step == 0:
        return DataOrigin(train.global_batch, set_size)
    if (saved.batch, saved.set_size or set_size) == (train.global_batch, set_size):
        return dataclasses.replace(saved, set_size=set_size)
    epoch, offset, _ = _locate(saved, saved.set_size or set_size, (step - saved.step) * saved.batch)
    place = (train.global_batch, set_size, step, epoch, min(offset, set_size), saved.schedule_batch or saved.batch)
    return DataOrigin(*place, saved.block, saved.lanes, saved.window)


def planned_steps(train: TrainConfig, set_size: int, origin: DataOrigin | None = None) -> int:
    if train.steps is not None:
        return train.steps
    assert train.epochs is not None
    origin = origin or DataOrigin(train.global_batch)
    whole_epochs = (train.epochs - origin.epoch - 1) * _epoch_length(origin.batch, set_size)
    return max(1, origin.step + (_rest_of_first_epoch(origin, set_size) + whole_epochs) // origin.batch)


def schedule_position(train: TrainConfig, set_size: int, step: int, origin: DataOrigin) -> tuple[float, int]:
    """The step and the total for the learning rate. With `train.epochs` they follow the data, so it never jumps."""
    if train.epochs is None or origin.schedule_batch is None:
        return step, planned_steps(train, set_size, origin)
    epoch, offset, _ = _locate(origin, set_size, (step - origin.step) * origin.batch)
    length = _epoch_length(origin.schedule_batch, set_size)
    total = planned_steps(train, set_size, DataOrigin(origin.schedule_batch))
    return (epoch * length + min(offset, length)) / origin.schedule_batch, total


def sample_indices(
    train: TrainConfig, set_size: int, step: int, part: MicroBatch, origin: DataOrigin | None = None
) -> NDArray[np.int64]:
    """The samples of one micro-batch of update number `step`, counted from 0."""
    origin = origin or DataOrigin(train.global_batch)
    if origin.block:
        return _batch_by_lane(train.seed, set_size, step, origin)[part.start : part.start + part.size].copy()
    position = (step - origin.step) * origin.batch + part.start
    end = position + part.size
    pieces = []
    while position < end:
        epoch, offset, left = _locate(origin, set_size, position)
        block, start = divmod(offset, _BLOCK)
        count = min(end - position, left, _BLOCK - start)
        pieces.append(_shuffled_block(train.seed, epoch, set_size, block)[start : start + count])
        position += count
    return np.concatenate(pieces)


def rounds_ahead(
    seed: int, set_size: int, steps: range, parts: list[MicroBatch], origin: DataOrigin
) -> Iterator[tuple[int, list[int]]]:
    """For each round that these steps draw on: the last step that does, and the blocks that these parts need."""
    lanes = lanes_of(origin, parts[0].start, parts[-1].start + parts[-1].size)
    position, end = ((step - origin.step) * origin.batch for step in (steps.start, steps.stop))
    while position < end:
        number, offset, left = _locate(origin, set_size, position)
        epoch = epoch_of(seed, number, set_size, origin)
        current = epoch.round_at(offset)
        position += min(left, int(epoch.starts[current + 1]) - offset)
        yield origin.step + (position - 1) // origin.batch, epoch.blocks(current, lanes)


@functools.lru_cache(maxsize=1)
def _batch_by_lane(seed: int, set_size: int, step: int, origin: DataOrigin) -> NDArray[np.int64]:
    position = (step - origin.step) * origin.batch
    end, samples, lanes = position + origin.batch, [], []
    while position < end:
        epoch, offset, left = _locate(origin, set_size, position)
        samples.append(piece := epoch_of(seed, epoch, set_size, origin).samples(offset, min(end - position, left)))
        lanes.append(np.arange(offset, offset + len(piece)) % origin.lanes)
        position += len(piece)
    return np.concatenate(samples)[np.argsort(np.concatenate(lanes).astype(np.int16), kind="stable")]


def _locate(origin: DataOrigin, set_size: int, position: int) -> tuple[int, int, int]:
    """For the sample this far from the origin: its epoch, its offset there, and how many are left of that epoch."""
    rest, length = _rest_of_first_epoch(origin, set_size), _epoch_length(origin.batch, set_size)
    if position < rest:
        return origin.epoch, origin.offset + position, rest - position
    epochs, offset = divmod(position - rest, length)
    return origin.epoch + 1 + epochs, offset, length - offset


def _rest_of_first_epoch(origin: DataOrigin, set_size: int) -> int:
    rest = set_size - origin.offset
    return rest if set_size < origin.batch else rest - rest % origin.batch


def _epoch_length(batch: int, set_size: int) -> int:
    """An epoch drops its last partial batch. A set smaller than a batch is shuffled again and again to fill it."""
    return set_size - set_size % batch or set_size


def _even_edges(start: int, end: int, parts: int) -> list[int]:
    return [start + (end - start) * part // parts for part in range(parts + 1)]


@functools.lru_cache(maxsize=8)
def _shuffled_block(seed: int, epoch: int, set_size: int, block: int) -> NDArray[np.int64]:
    """Part of an epoch's permutation: a Feistel cipher, applied again to each value until it falls inside the set."""
    half_bits = max(2, ((set_size - 1).bit_length() + 1) // 2)
    keys = [np.uint64(seed_of(seed, "order", epoch, number)) for number in range(_ROUNDS)]
    values = np.arange(block * _BLOCK, min(set_size, (block + 1) * _BLOCK), dtype=np.uint64)
    pending = np.arange(len(values))
    while len(pending):
        values[pending] = _encipher(values[pending], keys, half_bits)
        pending = pending[values[pending] >= set_size]
    return values.astype(np.int64)


def _encipher(values: NDArray[np.uint64], keys: list[np.uint64], half_bits: int) -> NDArray[np.uint64]:
    left, right = values >> np.uint64(half_bits), values & np.uint64(2**half_bits - 1)
    for key in keys:
        mixed = (right + key) * np.uint64(0x9E3779B97F4A7C15)
        mixed = (mixed ^ (mixed >> np.uint64(32))) * np.uint64(0xBF58476D1CE4E5B9)
        left, right = right, left ^ (mixed >> np.uint64(64 - half_bits))
    return np.asarray(left << np.uint64(half_bits) | right)
