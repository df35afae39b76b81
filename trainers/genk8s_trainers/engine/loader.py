"""Loading a rank's micro-batches of each step, ahead of time if there are loader processes."""

import dataclasses
import signal
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch
import torch.utils.data

from genk8s_trainers.config import Config
from genk8s_trainers.config.schema import TrainConfig
from genk8s_trainers.engine.batches import map_tensors, on_device
from genk8s_trainers.engine.datasets import Collated, Dataset
from genk8s_trainers.engine.sampler import MicroBatch, sample_indices
from genk8s_trainers.engine.seeding import seed_cpu, seed_of
from genk8s_trainers.runs.manifest import DataOrigin


@dataclasses.dataclass
class _Step:
    """Torch's loader would turn the batches' tuples into lists and their arrays into tensors. This hides them."""

    batches: list[Any]

    def pin_memory(self) -> "_Step":
        return _Step(map_tensors(torch.Tensor.pin_memory, self.batches))


@dataclasses.dataclass
class _Steps(torch.utils.data.Dataset[_Step]):
    dataset: Dataset
    train: TrainConfig
    micro_batches: list[MicroBatch]
    origin: DataOrigin | None

    def __getitem__(self, step: int) -> _Step:
        return _Step([self._batch(step, part) for part in self.micro_batches])

    def _batch(self, step: int, part: MicroBatch) -> Any:
        indices = sample_indices(self.train, len(self.dataset), step, part, self.origin)
        if isinstance(self.dataset, Collated):
            # A sample's place in the global batch is the same at any number of ranks.
            places = range(part.start, part.start + part.size)
            return self.dataset.seeded_batch(indices, (seed_of(self.train.seed, "data", step, p) for p in places))
        seed_cpu(seed := seed_of(self.train.seed, "data", step, part.start))
        return self.dataset.batch(indices, np.random.default_rng(seed))


def load_steps(
    dataset: Dataset,
    config: Config,
    micro_batches: list[MicroBatch],
    steps: range,
    device: torch.device,
    origin: DataOrigin | None = None,
) -> Iterator[list[Any]]:
    source = _Steps(dataset, config.train, micro_batches, origin)
    loaded: Iterable[_Step] = (source[step] for step in steps)
    if config.data.workers or device.type == "cuda":
        loaded = torch.utils.data.DataLoader(
            source,
            batch_size=None,
            sampler=steps,
            num_workers=config.data.workers,
            pin_memory=device.type == "cuda",
            worker_init_fn=_ignore_stop_signals,
            multiprocessing_context="fork" if config.data.workers else None,
        )
    yield from _copied_aside(loaded, device) if device.type == "cuda" else (step.batches for step in loaded)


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
