"""Drawing samples into a folder, in place of the earlier draw."""

import contextlib
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import Any

from torch import nn

from genk8s_trainers.engine.previews import evaluating
from genk8s_trainers.engine.seeding import seed_all
from genk8s_trainers.engine.task import Task
from genk8s_trainers.store import Store, is_remote, open_store
from genk8s_trainers.store.ledger import Ledger


def open_ledger(task: Task[Any], out: Store) -> Ledger:
    """Where a new draw goes. It must not replace the samples that it starts from."""
    ledger = Ledger(out)
    if source := task.config.sample.input:
        given, folder = (
            PurePosixPath(url) if is_remote(url) else Path(url).resolve() for url in (open_store(source).url, out.url)
        )
        if given.is_relative_to(folder):
            ledger.check_not_input("/".join(given.relative_to(folder).parts))
    return ledger


@contextlib.contextmanager
def drawing(task: Task[Any], model: nn.Module) -> Iterator[None]:
    """The random numbers and the mode with which a task is asked for its samples."""
    seed_all(task.config.sample.seed, "sample", 0)
    with evaluating(model):
        yield


def write_samples(task: Task[Any], model: nn.Module, count: int, out: Store) -> list[str]:
    """Draw `count` samples in place of the earlier draw, and return the keys written."""
    ledger = open_ledger(task, out)
    with drawing(task, model):
        keys = ledger.write(task.sample(model, count))
    if keys:
        ledger.finish(keys)
    return keys
