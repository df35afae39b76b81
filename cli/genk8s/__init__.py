"""The client: the `genk8s` command, `genk8s.load`, the TorchX component and scheduler, and access to the cluster."""

import os
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from genk8s_trainers.config.best import WantedStep
    from genk8s_trainers.engine.task import Task
    from genk8s_trainers.inference.loaded import LoadedRun

__all__ = ["load"]


def load(
    run: str | os.PathLike[str], step: "WantedStep" = None, family: "str | type[Task[Any]] | None" = None
) -> "LoadedRun":
    """The model of a run in a folder or at an s3:// URL, with its `config`, its `step` and `sample(count)`.

    `step` is that of a checkpoint or a snapshot, or "best"; by default the newest. `family` is `path/to/file.py:Name`
    or the `Task` class, for a family that is not installed: a run never chooses code to execute.
    """
    from genk8s_trainers.utils.environment import keeping_environment
    from genk8s_trainers.utils.extras import needing_extra

    with keeping_environment():
        with needing_extra("train"):
            from genk8s_trainers.inference.loaded import load_run

        return load_run(os.fspath(run), step, family)
