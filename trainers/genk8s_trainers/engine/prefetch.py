"""Choosing the order that suits a data set, and telling its cache which blocks a rank will read next."""

import collections
import dataclasses
import itertools
from collections.abc import Iterable, Iterator
from typing import TypeVar

import numpy as np

from genk8s_trainers.config import Config
from genk8s_trainers.data import Records
from genk8s_trainers.engine.block_order import in_blocks
from genk8s_trainers.engine.datasets import Dataset
from genk8s_trainers.engine.sampler import MicroBatch, planned_steps, rounds_ahead
from genk8s_trainers.runs.manifest import DataOrigin

T = TypeVar("T")

_ROUNDS_AHEAD = 3


def records_of(dataset: Dataset) -> Records | None:
    """The prepared split that a data set is, or has as its `records`. Each gives the same number of samples."""
    records = getattr(dataset, "records", dataset)
    return records if isinstance(records, Records) and len(records) and len(dataset) % len(records) == 0 else None


def with_order(origin: DataOrigin, dataset: Dataset, step: int) -> DataOrigin:
    """A run that has trained keeps its order, unless it now has data whose blocks are no fair samples."""
    records = records_of(dataset)
    if records is None or not records.shuffled_items:
        return dataclasses.replace(origin, block=0, lanes=1, window=1)
    return origin if step else in_blocks(origin, records.shuffled_items, records.size)


class Prefetcher:
    """Make it before loader processes are forked, so that they look for the same pieces in the cache."""

    def __init__(self, dataset: Dataset, config: Config, origin: DataOrigin | None) -> None:
        self._train, self._origin, self._set_size = config.train, origin, len(dataset)
        self._records: Records | None = None
        if origin and origin.block and (records := records_of(dataset)):
            self._in_record = len(dataset) // len(records)
            if records.stream(np.arange(0, len(dataset), origin.block) // self._in_record):
                self._records = records

    def following(self, loaded: Iterable[T], steps: range, parts: list[MicroBatch]) -> Iterator[T]:
        """Pass on each of the `loaded` steps, and keep the cache's plan some rounds ahead of it."""
        if not (self._records and self._origin and steps):
            yield from loaded
            return
        # The plan goes beyond these steps, as the single step of a warm-up is followed by the rest of the run.
        end = max(steps.stop, planned_steps(self._train, self._set_size, self._origin))
        future = rounds_ahead(self._train.seed, self._set_size, range(steps.start, end), parts, self._origin)
        rounds = collections.deque[tuple[int, list[int]]]()
        self._move_on(rounds, future, steps.start)
        for step, batches in zip(steps, loaded, strict=True):
            if rounds and rounds[0][0] <= step:
                self._move_on(rounds, future, step + 1)
            yield batches

    def _move_on(
        self, rounds: collections.deque[tuple[int, list[int]]], future: Iterator[tuple[int, list[int]]], step: int
    ) -> None:
        assert self._records
        while rounds and rounds[0][0] < step:
            rounds.popleft()
        # A large batch spans several rounds.
        while sum(last > step for last, _ in rounds) <= _ROUNDS_AHEAD and (following := next(future, None)):
            rounds.append(following)
        spans = [[self._span(block) for block in blocks] for _, blocks in rounds]
        self._records.expect(itertools.chain(*spans[:1]), itertools.chain(*spans[1:]))

    def _span(self, block: int) -> range:
        """The records of a block."""
        assert self._origin
        first, end = block * self._origin.block, min((block + 1) * self._origin.block, self._set_size)
        return range(first // self._in_record, -(-end // self._in_record))
