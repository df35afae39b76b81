"""Loading a rank's micro-batches of each step, ahead of time if there are loader processes."""

import contextlib
import dataclasses
import signal
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch
import torch.utils.data

from genk8s_trainers.config import Config
from genk8s_trainers.config.schema import TrainConfig
from genk8s_trainers.distributed.torch_setup import one_thread
from genk8s_trainers.engine.batches import map_tensors, on_device
from genk8s_trainers.engine.datasets import Collated, Dataset
from genk8s_trainers.engine.prefetch import Prefetcher
from genk8s_trainers.engine.sampler import MicroBatch, sample_indices
from genk8s_trainers.engine.seeding import seed_cpu, seed_of
from genk8s_trainers.runs.manifest import DataOrigin


@dataclasses.dataclass
class _Step:
    """Torch's loader would turn the batches' tuples into lists and their arrays into tensors. This hides them."""

    batches: list[Any]

    def pin_memory(self) -> "_Step":
        return _Step(map_tensors(torch.Tensor.pin_memory, self.batches))


_Key = tuple[int, list[MicroBatch]]
"""A step, and the micro-batches of it that are wanted."""


@dataclasses.dataclass
class _Steps(torch.utils.data.Dataset[_Step]):
    dataset: Dataset
    train: TrainConfig
    origin: DataOrigin | None

    def __getitem__(self, key: _Key) -> _Step:
        step, micro_batches = key
        # A loader process has one thread, and a sum may round otherwise with more.
        with one_thread() if self.train.exact else contextlib.nullcontext():
            return _Step([self._batch(step, part) for part in micro_batches])

    def _batch(self, step: int, part: MicroBatch) -> Any:
        indices = sample_indices(self.train, len(self.dataset), step, part, self.origin)
        if isinstance(self.dataset, Collated):
            # A sample's place in the global batch is the same at any number of ranks.
            places = range(part.start, part.start + part.size)
            return self.dataset.seeded_batch(indices, (seed_of(self.train.seed, "data", step, p) for p in places))
        seed_cpu(seed := seed_of(self.train.seed, "data", step, part.start))
        return self.dataset.batch(indices, np.random.default_rng(seed))


class _Plan:
    """A sampler that can be pointed to other steps, without starting the loader's processes anew."""

    steps = range(0)
    micro_batches: list[MicroBatch]

    def __iter__(self) -> Iterator[_Key]:
        return ((step, self.micro_batches) for step in self.steps)


class Loader:
    """It outlives a group, and so do its processes."""

    def __init__(
        self, dataset: Dataset, config: Config, device: torch.device, origin: DataOrigin | None = None
    ) -> None:
        self._source, self._plan, self._device = _Steps(dataset, config.train, origin), _Plan(), device
        self._prefetcher = Prefetcher(dataset, config, origin)
        self._loader: Iterable[_Step] | None = None
        if config.data.workers or device.type == "cuda":
            self._loader = torch.utils.data.DataLoader(
                self._source,
                batch_size=None,
                sampler=self._plan,
                num_workers=config.data.workers,
                pin_memory=device.type == "cuda",
                worker_init_fn=_ignore_stop_signals,
                multiprocessing_context="fork" if config.data.workers else None,
                persistent_workers=config.data.workers > 0,
            )

    def load(self, steps: range, micro_batches: list[MicroBatch]) -> Iterator[list[Any]]:
        """The batches of each step. A later call ends this one."""
        self._plan.steps, self._plan.micro_batches = steps, micro_batches
        loaded: Iterable[_Step] = (self._source[key] for key in self._plan) if self._loader is None else self._loader
        loaded = self._prefetcher.following(loaded, steps, micro_batches)
        is_copied = self._device.type == "cuda"
        yield from _copied_aside(loaded, self._device) if is_copied else (step.batches for step in loaded)


def _copied_aside(loaded: Iterable[_Step], device: torch.device) -> Iterator[list[Any]]:
    """Copy batches to the GPU on a stream of their own. The host runs ahead, so this overlaps the step before."""
    copying, computing = torch.cuda.Stream(device), torch.cuda.current_stream(device)

    def copy(tensor: torch.Tensor) -> torch.Tensor:
        tensor = tensor.to(device, non_blocking=True)
        tensor.record_stream(computing)
        return tensor

    for step in loaded:
        with torch.cuda.stream(copying):
            copies = map_tensors(copy, step.batches)
        computing.wait_stream(copying)
        # Objects that move themselves do so on the computing stream, as their tensors cannot be marked for it.
        yield on_device(copies, device)


def _ignore_stop_signals(_: int) -> None:
    # Slurm and a terminal signal every process, and the step under way still needs its data.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)
