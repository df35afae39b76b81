"""Previews and evaluation during training. One that fails is recorded, and training goes on."""

import functools
import logging
import sys
from collections.abc import Callable

from genk8s_trainers.distributed.work_sharing import RankFailedError, agree
from genk8s_trainers.distributed.world import World
from genk8s_trainers.engine.evaluation import evaluate, evaluator_of
from genk8s_trainers.engine.previews import draw_previews
from genk8s_trainers.engine.recorder import Recorder
from genk8s_trainers.engine.schedules import is_due
from genk8s_trainers.engine.setup import Training
from genk8s_trainers.errors import Genk8sError, UserError, describe_error
from genk8s_trainers.monitoring.phase_clock import Clock, Phase
from genk8s_trainers.runs.prior_attempts import PriorAttempts
from genk8s_trainers.utils.tracebacks import own_frames_first

log = logging.getLogger(__name__)

PREVIEW, EVALUATION = "preview", "evaluation"
_MOST_FAULTS_AT_THE_END = 2


class EvalRunner:
    """All ranks call its methods together."""

    def __init__(self, training: Training, recorder: Recorder, world: World, clock: Clock) -> None:
        self._training, self._recorder, self._world, self._clock = training, recorder, world, clock
        every = {PREVIEW: training.config.preview.every_steps, EVALUATION: training.config.eval.every_steps}
        self._every = {kind: steps for kind, steps in every.items() if steps}

    def try_out(self) -> None:
        """Fetch and try what they need, so that a mistake shows at the start and not hours later."""
        if self._every:
            with self._clock.during(Phase.STARTUP), self._training.state.dry_running(self._world):
                self._try_out()

    def _try_out(self) -> None:
        training, trials = self._training, dict[str, Callable[[], object]]()
        if PREVIEW in self._every:
            trials[PREVIEW] = functools.partial(self._preview, is_stored=False)
        if EVALUATION in self._every:
            evaluator = evaluator_of(training.task, training.model, self._world, self._note_progress)
            self._guard(evaluator.load_inputs, fatal=(UserError, ImportError))
            trials[EVALUATION] = evaluator.try_one_batch
        for kind, trial in trials.items():
            if (error := self._guard(trial, fatal=(ImportError,))) and self._world.rank == 0:
                log.warning("A trial of the %s failed, and training goes on: %s", kind, error)

    def run_due(self) -> None:
        self._run([kind for kind, every in self._every.items() if is_due(self._training.state.step, every)])

    def run_final(self, prior: PriorAttempts, start_step: int) -> None:
        """Call it once the last step is stored. An attempt that is broken off here leaves the work to the next."""
        step, limit = self._training.state.step, self._training.config.recovery.max_failures
        if step == start_step == prior.evaluated_step:
            return
        if step == start_step and len(prior.faults) >= min(_MOST_FAULTS_AT_THE_END, limit):
            for kind in self._every:
                self._recorder.note_evaluation(kind, f"It ended the worker each time: {prior.faults[0]}")
            return
        self._run(list(self._every), is_final=True)

    def _run(self, kinds: list[str], is_final: bool = False) -> None:
        if not kinds:
            return
        with self._clock.during(Phase.EVALUATION):
            for kind in kinds:
                work: Callable[[], None] = self._preview if kind == PREVIEW else lambda: self._evaluate(is_final)
                self._recorder.note_evaluation(kind, self._guard(work))

    def _preview(self, is_stored: bool = True) -> None:
        training = self._training
        if self._world.rank == 0:
            files = draw_previews(training.task, training.model, training.dataset, self._world.device)
            if is_stored:
                self._recorder.previews(files)

    def _evaluate(self, is_final: bool) -> None:
        self._recorder.scores(evaluate(self._training.task, self._training.model, self._world, self._note_progress))
        if is_final:
            self._recorder.store_history()

    def _note_progress(self) -> None:
        self._clock.touch()
        self._world.check()

    def _guard(self, work: Callable[[], object], fatal: tuple[type[Exception], ...] = ()) -> str | None:
        """Why `work` failed on any rank, if it did. The ranks wait for each other here, where that is not a hang."""
        training, message = self._training, None
        try:
            try:
                with training.layout.evaluating(training.ema.tensors if training.config.sample.ema else {}):
                    work()
            except (Exception, SystemExit) as error:
                if isinstance(error, RankFailedError):
                    raise
                if isinstance(error, fatal):
                    raise UserError(
                        f"{describe_error(error)}\nPreviews or evaluation need this. "
                        "To train without them, set preview.every_steps=0 or eval.every_steps=0."
                    ) from None
                if not isinstance(error, Genk8sError):
                    print(own_frames_first(error), end="", file=sys.stderr)
                message = describe_error(error)
            training.state.reset_buffers()
            agree(self._world, message)
        except RankFailedError as error:
            return str(error)
        return None
