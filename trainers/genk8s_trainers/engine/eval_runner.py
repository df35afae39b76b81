"""Previews and evaluation during training. One that fails is recorded, and training goes on."""

import functools
import logging
import sys
from collections.abc import Callable

from genk8s_trainers.distributed.work_sharing import RankFailedError, agree
from genk8s_trainers.distributed.world import World
from genk8s_trainers.engine.best_keeper import BestKeeper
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
_MOST_FAULTS_AT_ONE_STEP = 2


class EvalRunner:
    """All ranks call its methods together."""

    def __init__(self, training: Training, recorder: Recorder, world: World, clock: Clock, keeper: BestKeeper) -> None:
        self._training, self._recorder, self._world, self._clock = training, recorder, world, clock
        self._keeper = keeper
        every = {PREVIEW: training.config.preview.every_steps, EVALUATION: training.config.eval.every_steps}
        self._every = {kind: steps for kind, steps in every.items() if steps}

    @property
    def is_contest_due(self) -> bool:
        """Whether the present step competes for the best checkpoint."""
        step = self._training.state.step
        return bool(self._keeper.name and step) and is_due(step, self._every[EVALUATION])

    def try_out(self) -> None:
        """Fetch and try what they need, so that a mistake shows at the start and not hours later."""
        if self._every:
            with self._clock.during(Phase.STARTUP), self._training.state.dry_running(self._world):
                self._try_out()

    def _try_out(self) -> None:
        training, trials = self._training, dict[str, Callable[[], object]]()
        reported: set[str] = set()
        if PREVIEW in self._every:
            trials[PREVIEW] = functools.partial(self._preview, is_stored=False)
        if EVALUATION in self._every:
            evaluator = evaluator_of(training.task, training.model, self._world, self._note_progress)
            self._guard(evaluator.load_inputs, fatal=(UserError, ImportError))
            trials[EVALUATION] = lambda: reported.update(evaluator.try_one_batch(self._keeper.name))
        for kind, trial in trials.items():
            if (error := self._guard(trial, fatal=(ImportError,))) and self._world.rank == 0:
                log.warning("A trial of the %s failed, and training goes on: %s", kind, error)
            if kind == EVALUATION and self._keeper.name and not error:
                self._keeper.check_name(reported)

    def catch_up(self, prior: PriorAttempts) -> None:
        """The attempt before may have ended at a step that competes for the best, and not have judged it."""
        if self.is_contest_due and not self._keeper.has_judged:
            self._run_again([EVALUATION], prior)

    def run_due(self) -> None:
        self._run([kind for kind, every in self._every.items() if is_due(self._training.state.step, every)])

    def run_final(self, prior: PriorAttempts, start_step: int) -> None:
        """Call it once the last step is stored. An attempt that is broken off here leaves the work to the next."""
        step, kinds = self._training.state.step, list(self._every)
        if step != start_step:
            self._run(kinds, is_final=True)
        elif step != prior.evaluated_step:
            self._run_again(kinds, prior, is_final=True)

    def _run_again(self, kinds: list[str], prior: PriorAttempts, is_final: bool = False) -> None:
        if len(prior.faults) < min(_MOST_FAULTS_AT_ONE_STEP, self._training.config.recovery.max_failures):
            self._run(kinds, is_final)
            return
        for kind in kinds:
            self._recorder.note_evaluation(kind, f"It ended the worker each time: {prior.faults[0]}")

    def _run(self, kinds: list[str], is_final: bool = False) -> None:
        if not kinds:
            return
        scores: dict[str, float] = {}
        with self._clock.during(Phase.EVALUATION):
            for kind in kinds:
                work = self._preview if kind == PREVIEW else functools.partial(self._evaluate, scores, is_final)
                self._recorder.note_evaluation(kind, error := self._guard(work))
        if self._keeper.name and kinds[-1] == EVALUATION:
            with self._clock.during(Phase.CHECKPOINT):
                # After a failure, some ranks may lack the scores.
                self._keeper.judge(self._world.from_rank_0(lambda: scores) if error else scores)

    def _preview(self, is_stored: bool = True) -> None:
        training = self._training
        if self._world.rank == 0:
            files = draw_previews(training.task, training.model, training.dataset, self._world.device)
            if is_stored:
                self._recorder.previews(files)

    def _evaluate(self, scores: dict[str, float], is_final: bool) -> None:
        scores |= evaluate(self._training.task, self._training.model, self._world, self._note_progress)
        self._recorder.scores(scores)
        if is_final:
            self._recorder.store_history()
        if self._keeper.name:
            self._keeper.check_name(scores)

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
