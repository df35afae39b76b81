"""Training one trial up to one rung, under the ordinary launcher, and reading its score."""

import contextlib
import dataclasses
import logging
import signal
import uuid
from collections.abc import Iterator
from urllib.parse import quote

from genk8s_trainers.config import Config
from genk8s_trainers.errors import Genk8sError, MissingGpuError, UserError
from genk8s_trainers.family.run_spec import RunSpec, may_choose_micro_batch
from genk8s_trainers.hardware.device_errors import is_device_error
from genk8s_trainers.launcher.agent import AgentOptions, launch
from genk8s_trainers.runs import Run
from genk8s_trainers.runs.causes import Cause
from genk8s_trainers.runs.leases import LiveRunError
from genk8s_trainers.runs.run import Outcome
from genk8s_trainers.runs.scores import DURING_TRAINING, full_name, scores_of
from genk8s_trainers.runs.settings import changes_between, latest_settings, stages
from genk8s_trainers.store import StoreError
from genk8s_trainers.sweeps.halving import Result, Verdict, step_of
from genk8s_trainers.sweeps.record import Definition, Sweep, trial_name
from genk8s_trainers.sweeps.request import Request
from genk8s_trainers.utils.formatting import some_of
from genk8s_trainers.utils.pod import node_name

log = logging.getLogger(__name__)

_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP)


class LeavingError(Exception):
    """This process was asked to leave. The trial is saved."""


class Trials:
    """Trains the trials of one sweep, one at a time. All get the code that this process began with."""

    def __init__(self, sweep: Sweep, definition: Definition, request: Request, options: AgentOptions, job: str) -> None:
        self._sweep, self._definition, self._request, self._job = sweep, definition, request, job
        self._code = request.family.pin_code()
        self._options = dataclasses.replace(options, code=self._code)

    def train(self, trial: int, rung: int) -> Result:
        """Raises if the fault is this machine's or the store's, since the next trial would fare no better."""
        run = self._sweep.run_of(trial)
        try:
            spec = self._spec(trial, run)
            outcome = self._to_rung(trial, rung, spec, run)
        except (LiveRunError, MissingGpuError, StoreError):
            raise
        except UserError as error:
            return Result(
                Verdict.FAILED, newest.step if (newest := run.checkpoints.newest()) else None, reason=str(error)
            )
        result, newest = self._judge(run, spec.config, outcome), run.checkpoints.newest()
        if newest:
            result.data, result.weights_sha256 = newest.data_fingerprint, newest.weights_sha256
        return dataclasses.replace(result, code=self._code.digest)

    def _to_rung(self, trial: int, rung: int, spec: RunSpec, run: Run) -> Outcome:
        """Sets the `spec`'s `train.stop_at` to the rung's step."""
        train, rungs = spec.config.train, self._definition.rungs
        trained = stages(run.attempts(), newest) if (newest := run.checkpoints.newest()) else []
        # What came before the latest start from step 0 has left no trace in the weights.
        for stage in trained[max((place for place, each in enumerate(trained) if each.step == 0), default=0) :]:
            if changes := [each for each in changes_between(stage.settings, spec.config) if each.affects_training]:
                keys = some_of([change.key for change in changes])
                return Outcome(
                    False, f"It was trained outside the sweep with another {keys}. Delete it to have it again."
                )
        if rung == rungs - 1:
            return self._launch(trial, spec, run)
        if not (train.steps or run.checkpoints.newest()):
            # Only the data tell how many steps the epochs have, and the first checkpoint records it.
            first = self._spec(trial, run)
            first.config.train.stop_at = 1
            if not (outcome := self._launch(trial, first, run)).succeeded:
                return outcome
            first = self._spec(trial, run)
            spec.config, spec.is_new, spec.may_cut = first.config, first.is_new, first.may_cut
            return self._to_rung(trial, rung, spec, run)
        total = train.steps or ((newest := run.checkpoints.newest()) and newest.total_steps) or 1
        train.stop_at = step_of(rung, rungs, min(total, train.stop_at or total), spec.config.log.every_steps)
        return self._launch(trial, spec, run)

    def _spec(self, trial: int, run: Run) -> RunSpec:
        request, values = self._request, self._definition.trials[trial].overrides
        own = latest_settings(run, request.family.name)
        is_fixed = bool(own and own.get("train.exact"))
        config = request.config_of(values, self._definition.settings)
        if own and is_fixed:
            # The machine that began the trial chose these, and they decide how it rounds.
            config.train.threads, config.train.micro_batch = own["train.threads"], own["train.micro_batch"]
        config.train.use_gpus(self._options.gpus)
        may_cut = may_choose_micro_batch(own, None, [*request.overrides, *(f"{key}=" for key in values)])
        return RunSpec(request.family, config, run.url, is_new=not is_fixed, may_cut=may_cut)

    def _launch(self, trial: int, spec: RunSpec, run: Run) -> Outcome:
        newest, limit = run.checkpoints.newest(), spec.config.recovery.max_failures
        # A trial that takes its whole pod down, as by using all memory, leaves nothing but such a marker.
        folder = f"jobs/{quote(self._job, safe='')}/starts/{trial_name(trial)}-{newest.step if newest else 0}/"
        if len(self._sweep.store.children(folder)) >= limit:
            return Outcome(False, f"Its pod died {limit} times without a new checkpoint. It may need more --memory.")
        marker, has_left = folder + uuid.uuid4().hex, []
        name = f"{self._options.name or self._sweep.name}-{trial_name(trial)}"
        options = dataclasses.replace(self._options, name=name, on_leave=lambda: has_left.append(True))
        self._sweep.store.write(marker, b"")
        try:
            with _keeping_handlers():
                outcome = launch(spec, options)
        finally:
            self._sweep.store.delete([marker])
        if outcome is None or has_left:
            raise LeavingError
        return outcome

    def _judge(self, run: Run, config: Config, outcome: Outcome) -> Result:
        attempts, newest = run.attempts(), run.checkpoints.newest()
        step, metric = newest.step if newest else None, self._definition.metric
        if not outcome.succeeded:
            if is_device_error(outcome.message):
                # A bad GPU would fail one trial after another, and the sweep would name the wrong winner.
                raise Genk8sError(f"{node_name()} has a faulty device, and gives its trial back. {outcome.message}")
            has_diverged = bool(attempts) and attempts[-1].cause == Cause.DIVERGED
            reason = outcome.message.partition("\n")[0] if has_diverged else outcome.message
            return Result(Verdict.DIVERGED if has_diverged else Verdict.FAILED, step, reason=reason)
        # It may be further than the rung, if someone has trained it on by hand.
        step = min(step, config.train.stop_at or step) if step else step
        scores = scores_of(run)
        name = full_name(metric, scores) or metric
        # A pod that dies just after its last save may take the last row with it. Only an evaluation is made up for.
        earlier = (at for at in scores.get(name, ()) if at <= (step or 0))
        logged = step if name.startswith(DURING_TRAINING) else max(earlier, default=None)
        if logged is None or logged not in scores.get(name, ()):
            errors = outcome.message.partition("\n")[2]
            reason = errors or f"It did not report {metric} at step {step}, only {', '.join(sorted(scores))}."
            return Result(Verdict.FAILED, step, reason=reason)
        if (value := scores[name][logged]) is None:
            return Result(Verdict.DIVERGED, step, reason=f"Its {metric} is not finite at step {step}.")
        return Result(Verdict.SCORED, step, value)


@contextlib.contextmanager
def _keeping_handlers() -> Iterator[None]:
    """The launcher's event loop leaves the default handlers behind."""
    handlers = {number: signal.getsignal(number) for number in _SIGNALS}
    try:
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
