"""Check that the run can be written and the data read, as far as the client can reach them."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence

from genk8s.cluster.client import KubeObject
from genk8s.submission import settings
from genk8s.submission.checks.finding import Finding, Level
from genk8s.submission.checks.own_task import try_own_task
from genk8s.submission.defaults import ENDPOINT_VARIABLES, Defaults
from genk8s.submission.earlier_jobs import Promise, promised
from genk8s.submission.job_spec import JobSpec
from genk8s.submission.pods import mount_of
from genk8s.submission.probe import probe
from genk8s.submission.sweeping import request_of
from genk8s_trainers.config import Config
from genk8s_trainers.config.best import WantedStep
from genk8s_trainers.errors import UserError
from genk8s_trainers.family import find_family
from genk8s_trainers.inputs import (
    advice_on,
    check_first_weights,
    default_data_path,
    exists,
    scoring_inputs,
    training_inputs,
)
from genk8s_trainers.runs import Run
from genk8s_trainers.runs.claiming import check_is_idle
from genk8s_trainers.runs.forking import checkpoint_at
from genk8s_trainers.runs.resuming import check_resumable
from genk8s_trainers.runs.scores import DURING_TRAINING
from genk8s_trainers.runs.settings import latest_settings
from genk8s_trainers.store import StoreAccessError, StoreError, is_remote, open_store
from genk8s_trainers.store.base import NoAccessError
from genk8s_trainers.sweeps.beginning import plan, with_distinct_inputs
from genk8s_trainers.sweeps.record import Sweep

_RETRY_SECONDS = 1.0

_Inputs = tuple[Config | None, Mapping[str, str | None]]
"""The job's config, or None if the client cannot read it, and the locations that the job reads."""


class StoreAccess:
    """Tries the store from the client.

    The pods have their own credentials and network, so no access is only a warning.
    """

    def __init__(self, pods_endpoint: str | None, promises: Sequence[Promise] = ()) -> None:
        self.promises = promises
        """What the jobs of --after have yet to write, which therefore need not be there."""
        self.obstacle: str | None = None
        self._is_cut_off = bool(pods_endpoint) and not any(map(os.getenv, ENDPOINT_VARIABLES))
        if self._is_cut_off:
            self.obstacle = f"The pods use {pods_endpoint}; set AWS_ENDPOINT_URL_S3 to its address from here."

    def ask(self, action: Callable[[], object]) -> bool:
        """Run `action`, and return whether the store could be reached and allowed it."""
        if self._is_cut_off:
            return False
        try:
            action()
        except StoreError as error:
            if isinstance(error, StoreAccessError) and not isinstance(error, NoAccessError):
                raise
            self.obstacle, self._is_cut_off = self.obstacle or str(error), not isinstance(error, NoAccessError)
            return False
        return True

    def warning(self, unchecked: str) -> Finding:
        return Finding("bucket", Level.WARNING, f"From here, {unchecked} could not be checked. {self.obstacle}")


def check_bucket(defaults: Defaults) -> Iterator[Finding]:
    access = StoreAccess(defaults.endpoint)
    try:
        is_writable = access.ask(lambda: probe(open_store(defaults.bucket, _RETRY_SECONDS)))
    except UserError as error:
        yield Finding("bucket", Level.FAILED, str(error))
    else:
        yield Finding("bucket", Level.OK, f"{defaults.bucket} is writable.") if is_writable else access.warning("it")


def check_run_and_data(
    spec: JobSpec, defaults: Defaults, pod: KubeObject, promises: Sequence[Promise] = ()
) -> Iterator[Finding]:
    """Raises `UserError` at the first mistake."""
    environment = defaults.environment() | spec.env
    access, unchecked = StoreAccess(defaults.endpoint_for(spec.env), promises), []
    checks = {"train": _training_inputs, "prepare": _preparing_inputs, "sweep": _sweep_inputs}
    check = checks.get(spec.task, _model_inputs)
    config, inputs = check(spec, access, environment.get("GENK8S_BUCKET"))
    if is_remote(spec.out) and not access.ask(lambda: probe(open_store(spec.out, _RETRY_SECONDS))):
        unchecked.append(spec.out)

    for key, location in inputs.items():
        advice = advice_on(config, key)
        if location is None:
            raise UserError(f"This preset needs {key}. {advice or f'Add {key}=s3://..., or a path on a --volume.'}")
        if not is_remote(location):
            if not mount_of(pod, location):
                raise UserError(
                    f"The pods do not have {location}. Put it in the bucket or on a --volume, and correct {key}; "
                    "if it is in the image, add --skip-checks."
                )
        elif promised(promises, location):
            continue
        elif not access.ask(lambda: _check_exists(key, location, advice)):  # noqa: B023  (It is called at once.)
            unchecked.append(location)
    if unchecked:
        yield access.warning(" and ".join(unchecked))


def _training_inputs(spec: JobSpec, access: StoreAccess, bucket: str | None) -> _Inputs:
    run = Run(spec.out, _RETRY_SECONDS)
    is_visible = is_remote(spec.out) and access.ask(run.exists)
    own = latest_settings(run, spec.family) if is_visible else None
    if (earlier := promised(access.promises, spec.out)) and earlier.is_run and not spec.is_script:
        own = earlier.settings(find_family(spec.local_family), own, bucket)
    config = settings.resolve(spec, own)
    default_data_path(config, bucket)
    if is_visible:
        if not earlier:
            check_is_idle(run)
        check_resumable(run, spec.family, config, spec.is_named)
    if not spec.is_script:
        kept_by = config.checkpoint.best_score
        try_own_task(find_family(spec.local_family), config, DURING_TRAINING + kept_by if kept_by else None)
    inputs = training_inputs(config, run if is_visible else None)
    if (first := inputs.get("init.path")) and is_remote(first) and not promised(access.promises, first):
        access.ask(lambda: check_first_weights(first, config.init.step))
    return config, inputs


def _sweep_inputs(spec: JobSpec, access: StoreAccess, bucket: str | None) -> _Inputs:
    sweep, request = Sweep(spec.out, _RETRY_SECONDS), request_of(spec, bucket)
    if is_remote(spec.out) and access.ask(sweep.store.children):
        _, configs, is_new = plan(sweep, request)
    else:
        (_, configs), is_new = request.define(None, spec.out), True
    try_own_task(request.family, configs[0], request.search.metric if is_new else None)
    first, *others = map(training_inputs, with_distinct_inputs(configs))
    varied = {f"{key}={place}": place for each in others for key, place in each.items() if place != first.get(key)}
    return configs[0], first | varied


def _preparing_inputs(spec: JobSpec, access: StoreAccess, bucket: str | None) -> _Inputs:
    config = settings.resolve(spec, None)
    default_data_path(config, bucket)
    unread = ("data.path", "lpips.", "text.")
    others = {key: location for key, location in config.inputs().items() if location and not key.startswith(unread)}
    sources = {f"SOURCE {number}": location for number, location in enumerate(spec.more_sources, 2)}
    return config, {"SOURCE": spec.source} | sources | others


def _model_inputs(spec: JobSpec, access: StoreAccess, bucket: str | None) -> _Inputs:
    def stored(location: str, flag: str, step: WantedStep = None, overrides: Sequence[str] = ()) -> Config | None:
        run = Run(location, _RETRY_SECONDS)
        is_visible = is_remote(location) and access.ask(run.exists)
        if (earlier := promised(access.promises, location)) and earlier.task not in ("prepare", "sample"):
            own = latest_settings(run) if is_visible and earlier.is_run else None
            return earlier.restore(find_family(spec.local_family), own, bucket, step, overrides)
        if not is_visible:
            return None
        if run.family != spec.family:
            raise UserError(f"{run.url} is a run of {run.family}, not of {spec.family}. Correct {flag}.")
        manifest = checkpoint_at(run, step)
        config = find_family(spec.local_family).restore(manifest.config, overrides)
        if step is not None:
            # Keep the checkpoint from being pruned, as the job may wait in a queue while the run trains on.
            run.catalog_of(manifest).hold(manifest, spec.job_id)
        return config

    others = {f"--with {location}": location for location in spec.companions}
    if (config := stored(spec.source, "--family", spec.step, spec.overrides)) is None:
        return None, {"RUN": spec.source} | others
    if spec.task == "sample":
        for location in spec.companions:
            if other := stored(location, "--with"):
                config.check_companion(other, location)
        return config, others | ({"--input": source} if (source := getattr(config.sample, "input", None)) else {})
    return config, {key: location for key, location in (config.inputs() | scoring_inputs(config)).items() if location}


def _check_exists(key: str, location: str, advice: str | None) -> None:
    if not exists(location):
        how = " with `genk8s prepare`" if key == "data.path" else ""
        raise UserError(f"There is nothing at {location}. {advice or f'Put the data there{how}, or correct {key}.'}")
