"""Loading a rank's micro-batches of each step, ahead of time if there are loader processes."""

import dataclasses
import signal
from collections.abc import Iterable, Iterator

import numpy as np
import torch
import torch.utils.data

from genk8s_trainers.config import Config
from genk8s_trainers.config.schema import TrainConfig
from genk8s_trainers.engine.sampler import MicroBatch, sample_indices
from genk8s_trainers.engine.seeding import seed_of
from genk8s_trainers.engine.task import Batch, Dataset
from genk8s_trainers.runs.manifest import DataOrigin


@dataclasses.dataclass
class _Steps(torch.utils.data.Dataset[list[Batch]]):
    dataset: Dataset
    train: TrainConfig
    micro_batches: list[MicroBatch]
    origin: DataOrigin | None

    def __getitem__(self, step: int) -> list[Batch]:
        return [
            self.dataset.batch(
                sample_indices(self.train, len(self.dataset), step, part, self.origin),
                np.random.default_rng(seed_of(self.train.seed, "data", step, part.start)),
            )
            for part in self.micro_batches
        ]


def load_steps(
    dataset: Dataset,
    config: Config,
    micro_batches: list[MicroBatch],
    steps: range,
    device: torch.device,
    origin: DataOrigin | None = None,
) -> Iterator[list[Batch]]:
    source = _Steps(dataset, config.train, micro_batches, origin)
    loaded: Iterable[list[Batch]] = (source[step] for step in steps)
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
    yield from _copied_aside(loaded, device) if device.type == "cuda" else loaded


def _copied_aside(loaded: Iterable[list[Batch]], device: torch.device) -> Iterator[list[Batch]]:
    """Copy batches to the GPU on a stream of their own. The host runs ahead, so this overlaps the step before."""
    copying, computing = torch.cuda.Stream(device), torch.cuda.current_stream(device)
    for batches in loaded:
        with torch.cuda.stream(copying):
            copies = [on_device(batch, device) for batch in batches]
        computing.wait_stream(copying)
        for batch in copies:
            for tensor in batch.values():
                tensor.record_stream(computing)
        yield copies


def on_device(batch: Batch, device: torch.device) -> Batch:
    return {name: tensor.to(device, non_blocking=True) for name, tensor in batch.items()}


def _ignore_stop_signals(_: int) -> None:
    # Slurm and a terminal signal every process, and the step under way still needs its data.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)
