"""Where a drill takes place. The drill has one job at a time there."""

from abc import ABC, abstractmethod
from typing import NamedTuple

from genk8s.drill.plan import Plan
from genk8s_trainers.errors import Genk8sError
from genk8s_trainers.store import Store
from genk8s_trainers.store.records import read_all


class Sighting(NamedTuple):
    has_finished: bool
    reason: str | None
    """What the job waits for, with the fix."""


class Site(ABC):
    plan: Plan
    store: Store
    """A prefix that holds the drill's runs and cues, and nothing else."""
    job_id: str
    member: str
    """What a node is here: a pod, or a launcher."""
    _owns_store = False

    @abstractmethod
    def check_access(self) -> str:
        """Say where the drill is, or raise if it could not do its work there."""

    @abstractmethod
    def _check_store(self) -> None: ...

    def claim_store(self) -> str:
        self._check_store()
        if self.store.children():
            raise Genk8sError(f"{self.store.url} is in use. Run the drill again, which chooses another name.")
        self._owns_store = True
        return f"{self.store.url} is writable."

    @abstractmethod
    def start(self, name: str, least: int, overrides: list[str]) -> None:
        """Start a job of `least` to `plan.nodes` nodes, which trains the run `name` in the store."""

    @abstractmethod
    def look(self) -> Sighting:
        """Raise `Genk8sError` if the job has failed."""

    @abstractmethod
    def recent_log(self) -> list[str]: ...

    @abstractmethod
    def delete_member(self) -> str:
        """End the first node as an eviction would, and return its name."""

    def why_not_resizable(self) -> str | None:
        return "The job has one node. Give --nodes 2 or more." if self.plan.nodes == 1 else None

    @abstractmethod
    def resize(self, nodes: int) -> None: ...

    @abstractmethod
    def suspend(self) -> None:
        """Return once all nodes have left."""

    @abstractmethod
    def resume(self) -> None: ...

    @abstractmethod
    def remove_job(self) -> None:
        """Return once nothing of the job is left, if there is one."""

    def remove_files(self) -> None:
        if self._owns_store:
            read_all(lambda key: self.store.delete([key]), self.store.sizes())
            if self.store.sizes():
                raise Genk8sError(f"Something still writes to {self.store.url}.")
            self._owns_store = False

    def remains(self) -> list[str]:
        """How to remove by hand each thing that may be left."""
        return [f"Remove the folder {self.store.url}."] if self._owns_store else []
