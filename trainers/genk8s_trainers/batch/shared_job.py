"""Where the processes that sample or score one model agree on its step, share parts and leave the report."""

import dataclasses
import itertools
from collections.abc import Callable, Sequence
from typing import Any
from urllib.parse import unquote

from genk8s_trainers.batch.processes import configure_process
from genk8s_trainers.config.best import WantedStep
from genk8s_trainers.config.schema import TrainConfig
from genk8s_trainers.distributed.work_sharing import ThroughStore
from genk8s_trainers.distributed.world import World
from genk8s_trainers.errors import UserError
from genk8s_trainers.family import find_family, find_stored_family
from genk8s_trainers.inference.load import ON_THIS_MACHINE, Trained, add_companions, load_trained
from genk8s_trainers.inputs import RETRY_SECONDS
from genk8s_trainers.runs import Run
from genk8s_trainers.runs.forking import checkpoint_at
from genk8s_trainers.runs.settings import latest_settings
from genk8s_trainers.store import MissingKeyError, open_store

Report = dict[str, Any]
_REPORT, _STEP, _WORK = "report.json", "step.json", "work/"


class _Over(Exception):
    """Another process has finished the whole."""


@dataclasses.dataclass
class StoredModel:
    run: str
    step: WantedStep
    overrides: list[str]
    family_file: str | None = None
    companions: Sequence[str] = ()
    """The runs of `--with`."""

    def train_settings(self) -> TrainConfig:
        """The run's `train` settings, with the device and exact mode chosen for this machine."""
        if self.family_file:
            find_family(self.family_file)
        run = Run(self.run)
        family = find_stored_family(run.family)
        return family.restore(latest_settings(run) or {}, [*ON_THIS_MACHINE, *self.overrides]).train

    def hold(self, holder: str, step: WantedStep, companion_steps: Sequence[int] = ()) -> list[int]:
        """Keep the checkpoints of these steps, or else the newest, from being pruned. Returns their steps."""
        steps = []
        for url, wanted in itertools.zip_longest((self.run, *self.companions), (step, *companion_steps)):
            run = Run(url, RETRY_SECONDS)
            manifest = checkpoint_at(run, wanted)
            run.catalog_of(manifest).hold(manifest, holder)
            steps.append(manifest.step)
        return steps

    def release(self, holder: str) -> None:
        for run in map(Run, (self.run, *self.companions)):
            run.checkpoints.release(holder)
            run.snapshots.release(holder)

    def load(self, step: WantedStep, companion_steps: Sequence[int] = ()) -> Trained:
        world = World.alone(configure_process(self.train_settings()))
        run, *others = (Run(url, RETRY_SECONDS) for url in (self.run, *self.companions))
        trained = load_trained(run, step, self.overrides, world)
        add_companions(trained, run.family, others, companion_steps)
        return trained


class SharedJob:
    def __init__(self, url: str) -> None:
        """`url` is the folder through which the processes cooperate. It must be new for each job."""
        self._store = open_store(url, RETRY_SECONDS)
        self._holder = unquote(url.rpartition("/")[2])

    def is_over(self) -> bool:
        return self._store.read_json(_REPORT) is not None

    def hold(self, model: StoredModel, work: Callable[[Trained, ThroughStore], Report]) -> Report:
        """Do `work` together with the other processes, or return their report if they have finished."""
        try:
            self._leave_if_over()
            report = work(self._load(model), ThroughStore(self._store, _WORK, self._leave_if_over))
        except (_Over, MissingKeyError):
            # The first to finish has cleared away the parts.
            if (finished := self._store.read_json(_REPORT)) is None:
                raise
            report = finished
        except (UserError, KeyboardInterrupt):
            # These end the whole work. After any other error a new pod comes, and needs the checkpoint.
            model.release(self._holder)
            raise
        else:
            self._store.create_json(_REPORT, report)
            self._store.delete(self._store.sizes(_WORK))
        model.release(self._holder)
        return report

    def _load(self, model: StoredModel) -> Trained:
        """Load the step that all processes use. The first to come chooses it, because the run may still be training."""
        while True:
            if agreed := self._store.read_json(_STEP):
                model.hold(self._holder, agreed["step"], agreed.get("with", ()))
                return model.load(agreed["step"], agreed.get("with", ()))
            # The newest is held first, as the run may move on during a long load.
            held = model.hold(self._holder, model.step)
            trained = model.load(model.step)
            if [trained.step, *trained.companion_steps] != held:
                model.hold(self._holder, trained.step, trained.companion_steps)
            others = {"with": trained.companion_steps} if model.companions else {}
            if self._store.create_json(_STEP, {"step": trained.step, **others}):
                return trained

    def _leave_if_over(self) -> None:
        if self.is_over():
            raise _Over
