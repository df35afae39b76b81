"""`checkpoint.keep_best`: storing the weights that have just been evaluated, if their score is the best so far."""

import dataclasses
import logging
import math
from collections.abc import Collection, Mapping
from typing import Any

from genk8s_trainers.config.values import as_json
from genk8s_trainers.engine.save_stats import Contest
from genk8s_trainers.engine.saver import Saver
from genk8s_trainers.engine.setup import Training
from genk8s_trainers.errors import UserError
from genk8s_trainers.runs import Run
from genk8s_trainers.runs.best import Mark, measured_with, read_mark, write_mark
from genk8s_trainers.runs.retention import winners
from genk8s_trainers.runs.scores import DURING_TRAINING
from genk8s_trainers.store import StoreError
from genk8s_trainers.utils.formatting import quoted, some_of

log = logging.getLogger(__name__)


class BestKeeper:
    """All ranks call its methods together."""

    def __init__(self, training: Training, run: Run, saver: Saver, may_log: bool) -> None:
        self._training, self._run, self._saver, self._may_log = training, run, saver, may_log
        self._contest, self._settings = saver.stats.contest, training.config.checkpoint
        self.name = self._settings.best_score

    @property
    def has_judged(self) -> bool:
        return self._contest.judged_step == self._training.state.step

    def check_name(self, reported: Collection[str]) -> None:
        if self.name not in reported:
            advice = "It has no score at all: check data.held_out, eval.held_out_count and eval.count."
            raise UserError(
                f"checkpoint.keep_best names {quoted(self.name)}, which the evaluation does not report.\n"
                + (f"Choose one of: {some_of(sorted(reported), 30)}." if reported else advice)
            )

    def judge(self, scores: Mapping[str, float]) -> None:
        """Training waits until a new best is stored. If a node dies meanwhile, the others still hold these weights."""
        contest, step, value = self._contest, self._training.state.step, scores.get(self.name, math.nan)
        maximize, best = self._settings.is_best_highest, contest.value
        if math.isfinite(value) and (best is None or (value > best if maximize else value < best)):
            mark = Mark(DURING_TRAINING + self.name, value, maximize, _measured_with(self._training))
            self._saver.store_with(lambda attempt: self._mark(step, attempt, mark))
            contest.value = value
            if self._may_log:
                extreme = "highest" if maximize else "lowest"
                log.info("Kept step %d, which has the %s %s so far: %.5g", step, extreme, mark.name, value)
        contest.judged_step = step

    def _mark(self, step: int, attempt: int, mark: Mark) -> None:
        # A later attempt that has taken over may have reached this step with other weights.
        own = (e for e in self._run.checkpoints.entries() if e.is_good and e.step == step and e.attempt <= attempt)
        if (entry := next(own, None)) is None:
            raise StoreError(f"The checkpoint of step {step} has gone from {self._run.url}.")
        write_mark(self._run.store, entry, self._contest.series, mark)


def stored_contest(run: Run, training: Training) -> Contest:
    """The score to beat, for a start from the store."""
    settings = training.config.checkpoint
    for series, entry in list(winners(run.checkpoints.entries()).items())[:1]:
        mark, name = read_mark(run.store, entry, series), DURING_TRAINING + settings.best_score
        if mark and mark.compares_with(name, settings.is_best_highest, _measured_with(training)):
            return Contest(series, mark.value)
        log.warning(
            "The score is now another, or measured otherwise, so the search for the best begins anew. Step %d is kept.",
            entry.step,
        )
        return Contest(series + 1)
    return Contest()


def _measured_with(training: Training) -> dict[str, Any]:
    return measured_with(as_json(dataclasses.asdict(training.config)), training.data_fingerprint)
