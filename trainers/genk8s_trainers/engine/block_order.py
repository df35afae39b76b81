"""An epoch's order for data that were shuffled when they were prepared. It needs only a few blocks at a time.

A block is a run of consecutive samples, which one request reads. An epoch takes the blocks in a random order, a round
of `lanes * window` at a time. Each lane mixes the samples of its `window` blocks, and the lanes take turns in giving
one. A batch is sorted by lane, so a node that computes a part of each batch reads only that part of the blocks.
"""

import dataclasses
import functools

import numpy as np
from numpy.typing import NDArray

from genk8s_trainers.data.permutation import permutation, random_keys
from genk8s_trainers.runs.manifest import DataOrigin

_FEWEST_SAMPLES, _ROUNDS_IN_A_SET = 4096, 32
_ROUND_BYTES, _ROUND_SAMPLES = 4 * 2**30, 2**18
_BLOCK_BYTES, _MOST_BLOCK_BYTES, _FEWEST_BLOCK_SAMPLES = 2 * 2**20, 32 * 2**20, 160
_BLOCKS_IN_A_ROUND, _MOST_LANES = 4, 64
_BATCHES_OF_ITEMS = 16


def in_blocks(origin: DataOrigin, items: int, size: int) -> DataOrigin:
    """Choose the order of a new run on `size` bytes that came from `items` items. No disk or job has a say."""
    assert origin.set_size
    samples, sample_bytes = origin.set_size, max(1, size // origin.set_size)
    # A round is a small part of any set, so that a cache of a tenth of the set holds the next rounds too.
    in_round = min(samples // _ROUNDS_IN_A_SET, _ROUND_BYTES // sample_bytes, _ROUND_SAMPLES)
    # Samples from one item, such as the tiles of an image, are alike. A batch must seldom have two of them.
    are_alike = 2 * samples > 3 * items and in_round * items < _BATCHES_OF_ITEMS * origin.batch * samples
    if samples < _FEWEST_SAMPLES or are_alike:
        return origin
    block = max(_FEWEST_BLOCK_SAMPLES, min(_BLOCK_BYTES // sample_bytes, in_round // _BLOCKS_IN_A_ROUND))
    block = max(1, min(block, _MOST_BLOCK_BYTES // sample_bytes))
    blocks = max(2, in_round // block)
    lanes = max(count for count in range(1, min(blocks, _MOST_LANES) + 1) if origin.batch % count == 0)
    return dataclasses.replace(origin, block=block, lanes=lanes, window=blocks // lanes)


class Epoch:
    """A position is a place in this epoch's order. Its lane is the remainder of its division by `lanes`."""

    def __init__(self, seed: int, number: int, set_size: int, block: int, lanes: int, window: int) -> None:
        self._seed, self._block, self._lanes, self._in_round = (seed, number), block, lanes, lanes * window
        self._blocks = permutation(-(-set_size // block), "blocks", seed, number)
        self._sizes = np.minimum(block, set_size - self._blocks * block)
        self.starts: NDArray[np.int64] = np.append(np.cumsum([0, *self._sizes[:-1]])[:: self._in_round], set_size)
        """The first position of each round, and the end of the last."""
        self._table = functools.lru_cache(2)(self._mixed)

    def round_at(self, position: int) -> int:
        return int(np.searchsorted(self.starts, position, side="right")) - 1

    def samples(self, position: int, count: int) -> NDArray[np.int64]:
        """Up to `count` samples from this position on. They end with its round."""
        number = self.round_at(position)
        return self._table(number)[position - self.starts[number] :][:count]

    def blocks(self, number: int, lanes: range) -> list[int]:
        """The blocks from which these lanes draw in a round."""
        own = slice(number * self._in_round, (number + 1) * self._in_round)
        ends, (first, last) = np.cumsum(self._sizes[own]), self._edges(number)[[lanes.start, lanes.stop]]
        return list(self._blocks[own][(ends > first) & (ends - self._sizes[own] < last) & (first < last)].tolist())

    def _edges(self, number: int) -> NDArray[np.int64]:
        """Where each lane's share of a round's samples begins, and where the last one ends."""
        lanes = np.arange(self._lanes + 1)
        start, end = (
            at // self._lanes * lanes + np.minimum(at % self._lanes, lanes) for at in self.starts[number:][:2]
        )
        return np.asarray(end - start)

    def _mixed(self, number: int) -> NDArray[np.int64]:
        own, edges = slice(number * self._in_round, (number + 1) * self._in_round), self._edges(number)
        firsts, sizes = self._blocks[own] * self._block, self._sizes[own]
        samples = np.repeat(firsts - np.cumsum(sizes) + sizes, sizes) + np.arange(edges[-1])
        keys, table = random_keys(len(samples), "round", *self._seed, number), np.empty(len(samples), np.int64)
        for lane in range(self._lanes):
            share = slice(edges[lane], edges[lane + 1])
            table[(lane - self.starts[number]) % self._lanes :: self._lanes] = samples[share][np.argsort(keys[share])]
        return table


@functools.lru_cache(maxsize=3)
def epoch_of(seed: int, number: int, set_size: int, origin: DataOrigin) -> Epoch:
    return Epoch(seed, number, set_size, origin.block, origin.lanes, origin.window)


def lanes_of(origin: DataOrigin, start: int, end: int) -> range:
    """The lanes that can fill these places of a batch. It is exact if the lanes divide the batch."""
    fewest, most = origin.batch // origin.lanes, -(-origin.batch // origin.lanes)
    return range(start // most, min(origin.lanes, (end - 1) // fewest + 1) if fewest else origin.lanes)
