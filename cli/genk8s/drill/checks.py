"""The drill's checks, in their order. Each raises `Genk8sError` with the cause and the fix if it fails."""

import time
from collections.abc import Callable, Collection
from typing import Any

from genk8s.drill import hardware
from genk8s.drill.recovery import measure
from genk8s.drill.results import Outcome, Result
from genk8s.drill.site import Site
from genk8s.drill.watch import Watch
from genk8s_trainers.drill.cues import Cue, Victim
from genk8s_trainers.errors import Genk8sError
from genk8s_trainers.runs.attempts import AttemptRecord
from genk8s_trainers.runs.causes import LOSSES, Cause
from genk8s_trainers.runs.summary import summarize
from genk8s_trainers.utils.formatting import counted

_LEFT = (Cause.PREEMPTED, *LOSSES)
_SAME_VERSION = "Check that the image is that of this version of genk8s. If it is, report this as a bug."


class Checks:
    def __init__(self, site: Site) -> None:
        self._site, self._plan = site, site.plan
        self._watch = Watch(site, "disturbed")
        self._undisturbed: dict[str, Any] = {}
        self._attempt: AttemptRecord
        """The attempt that trains, between two checks."""

    def in_order(self) -> dict[str, Callable[[], Outcome]]:
        site = self._site
        return {
            "access": lambda: Outcome(Result.OK, site.check_access()),
            "store": lambda: Outcome(Result.OK, site.claim_store()),
            "train": self._train_undisturbed,
            "nodes": lambda: hardware.judge_nodes(self._undisturbed),
            "driver": lambda: hardware.judge_driver(self._undisturbed, self._plan),
            "network": lambda: hardware.judge_network(self._undisturbed, self._plan),
            "train again": self._train_again,
            f"delete a {site.member}": self._delete,
            "kill a worker": self._kill,
            "shrink": lambda: self._resize(self._plan.fewer_nodes, _LEFT),
            "grow": lambda: self._resize(self._plan.nodes, [Cause.RESIZED]),
            "suspend": self._suspend,
            "same weights": self._compare,
        }

    def _train_undisturbed(self) -> Outcome:
        plan, watch = self._plan, Watch(self._site, "undisturbed")
        self._site.start("undisturbed", plan.nodes, plan.overrides)
        self._undisturbed = self._finished(watch)
        self._site.remove_job()
        return Outcome(Result.OK, f"{plan.steps} steps on {counted(plan.nodes, 'node')}, undisturbed.")

    def _train_again(self) -> Outcome:
        plan, site = self._plan, self._site
        site.start("disturbed", plan.fewer_nodes, [*plan.overrides, f"cues={site.store.url}"])
        self._attempt = self._watch.until_training(plan.nodes)
        sizes = f"{plan.fewer_nodes} to {plan.nodes} nodes" if plan.nodes > 1 else "1 node"
        return Outcome(Result.OK, f"The same model, in a job of {sizes}.")

    def _delete(self) -> Outcome:
        began, name = time.time(), self._site.delete_member()
        return self._recover(began, self._plan.nodes, _LEFT, f"{self._site.member.capitalize()} {name} left")

    def _kill(self) -> Outcome:
        self._watch.killed_attempt = self._attempt.number
        Cue(must_kill=True).give(self._site.store)
        return self._recover(time.time(), self._plan.nodes, [Cause.CRASH], "A worker got SIGKILL", has_victim=True)

    def _resize(self, nodes: int, causes: Collection[Cause]) -> Outcome:
        if reason := self._site.why_not_resizable():
            return Outcome(Result.SKIPPED, reason)
        began = time.time()
        self._site.resize(nodes)
        return self._recover(began, nodes, causes, f"It went to {counted(nodes, 'node')}")

    def _suspend(self) -> Outcome:
        began = time.time()
        self._site.suspend()
        self._site.resume()
        return self._recover(began, self._plan.nodes, _LEFT, f"All {self._site.member}s left", from_store=True)

    def _compare(self) -> Outcome:
        Cue(is_released=True).give(self._site.store)
        ours, theirs = (summary["weights_sha256"] for summary in (self._finished(self._watch), self._undisturbed))
        if ours != theirs:
            raise Genk8sError(
                f"The disturbances changed the weights: their SHA-256 is {ours[:16]}, not {theirs[:16]}. If the nodes "
                f"have several models of CPU or GPU, choose one with --node-selector. {_SAME_VERSION}"
            )
        return Outcome(Result.OK, f"Both runs end with SHA-256 {ours[:16]}.")

    def _finished(self, watch: Watch) -> dict[str, Any]:
        watch.until_finished()
        summary = summarize(watch.run) if watch.run.exists() else {}
        if (summary.get("state"), summary.get("step")) != ("finished", self._plan.steps):
            raise Genk8sError(
                f"The job has finished, but {watch.run.url} does not hold its last step. "
                "Check that AWS_ENDPOINT_URL names the same store here as in the pods."
            )
        return summary

    def _recover(
        self,
        began: float,
        nodes: int,
        causes: Collection[Cause],
        what: str,
        has_victim: bool = False,
        from_store: bool = False,
    ) -> Outcome:
        """Wait until the job trains on `nodes`, and check that it was disturbed as intended and lost nothing."""
        run, first = self._watch.run, self._attempt.number
        self._attempt = self._watch.until_training(nodes, after=first)
        attempts = [attempt for attempt in run.attempts() if first <= attempt.number <= self._attempt.number]
        victim = Victim.read(self._site.store) if has_victim else None
        recovery = measure(run, attempts, victim)
        has_restarted = any(attempt.claim.kept_step is None for attempt in attempts[1:])
        if recovery.cause not in causes or (has_victim and not victim) or (from_store and not has_restarted):
            raise Genk8sError(
                f"The run does not show this disturbance: attempt {first} ended as {recovery.cause}. "
                "If something else disturbed the job, such as a pre-emption, run the drill again."
            )
        what, lost = f"{what} after step {recovery.step}", counted(recovery.lost_steps, "step")
        if recovery.lost_steps and not (has_victim and self._plan.ranks == 1):
            raise Genk8sError(f"{what}, and {lost} had to be trained again. {self._advice_on_loss(recovery.cause)}")
        kept = (
            f"It was the only one, so {lost} since the last save were lost"
            if recovery.lost_steps
            else "No step was lost"
        )
        seconds = max(recovery.back_at - (victim.time if victim else began), 0.0)
        return Outcome(Result.OK, f"{what}. {kept}.", round(recovery.stalled_seconds, 2), round(seconds, 2))

    def _advice_on_loss(self, cause: str | None) -> str:
        if cause in LOSSES:
            return "A node was killed before it had saved. Check that pods get their grace period, and reach the store."
        return _SAME_VERSION
