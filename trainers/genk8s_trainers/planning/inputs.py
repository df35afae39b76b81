"""The data of a plan: the real ones where they are at hand, and otherwise the task's made-up sample."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from torch import Tensor

from genk8s_trainers.config import Config
from genk8s_trainers.data.opening import is_prepared
from genk8s_trainers.engine.datasets import Collated, Dataset
from genk8s_trainers.engine.seeding import seed_all
from genk8s_trainers.engine.setup import load_dataset
from genk8s_trainers.engine.task import Task
from genk8s_trainers.errors import Genk8sError, UserError
from genk8s_trainers.inputs import exists
from genk8s_trainers.store import StoreError, is_remote
from genk8s_trainers.utils.tracebacks import located


@dataclasses.dataclass
class Inputs:
    derived: Mapping[str, Tensor]
    dataset: Dataset
    size: int | None
    """The samples of the real training set, if that is known."""
    is_made_up: bool


@dataclasses.dataclass
class _Repeated:
    sample: Any
    count: int

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, index: int) -> Any:
        return self.sample


def inputs_of(task_type: type[Task[Any]], config: Config) -> Inputs:
    """It never prepares data, which may take hours."""
    path, made_up, has_preparer = config.data.path, task_type.made_up_data(config), bool(task_type.preparer(config))
    # Of prepared data only a few records are read, but a task's own `load_data` may download everything.
    is_costly = made_up is not None and not has_preparer and is_remote(path or "")
    is_at_hand = path is not None and not is_costly and _is_at_hand(path, must_be_prepared=has_preparer)
    if made_up and not is_at_hand:
        samples = _Repeated(made_up.sample, config.train.global_batch)
        return Inputs(
            made_up.derived, Collated(samples, task_type(config, made_up.derived).collate), made_up.size, True
        )
    if not is_at_hand and "data.path" in config.inputs():
        raise UserError(
            f"The model's shapes depend on its data, and {path or 'data.path'} holds none that are ready.\n"
            "Give data.path what `genk8s prepare` has written, or give a task of your own a made_up_data method."
        )
    seed_all(config.train.seed, "derive")
    try:
        derived = task_type.derive(config)
        dataset = load_dataset(task_type(config, derived))
    except Genk8sError:
        raise
    except Exception as error:
        raise UserError(
            f"The task's data could not be loaded here: {located(error)}\n"
            "If only the cluster has them, give the task a made_up_data method (docs/planning.md)."
        ) from None
    return Inputs(derived, dataset, len(dataset), False)


def _is_at_hand(path: str, must_be_prepared: bool) -> bool:
    try:
        return exists(path) and (not must_be_prepared or is_prepared(path))
    except StoreError:
        # Often only the pods can reach the bucket.
        return False
