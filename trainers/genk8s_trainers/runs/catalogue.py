"""One run's entry in `genk8s runs`. It takes a few requests, however many attempts and checkpoints the run has."""

import dataclasses
from typing import Any

from genk8s_trainers.config.settings import flatten
from genk8s_trainers.errors import UserError
from genk8s_trainers.runs.attempts import Attempt, AttemptRecord
from genk8s_trainers.runs.best import describe_best
from genk8s_trainers.runs.finding import Found
from genk8s_trainers.runs.run import BEING_DELETED, FORMAT_VERSION, RUN_ENTRIES, Run, is_script
from genk8s_trainers.runs.scores import (
    DURING_TRAINING,
    NOT_SCORES,
    REPORT_KEY,
    REPORTS,
    eval_reports,
    finite,
    scores_in,
)
from genk8s_trainers.runs.summary import state_of, state_of_script
from genk8s_trainers.store import DamagedError, Store, is_remote
from genk8s_trainers.store.listed import ListedStore
from genk8s_trainers.store.records import NewerFormatError, check_format

STATES = ("running", "finished", "stopped", "interrupted", "failed", "diverged", "deleting", "damaged", "newer")
_MOST_EARLIER_ATTEMPTS = 8


@dataclasses.dataclass
class Listing:
    run: str
    name: str
    family: str | None = None
    state: str = "damaged"
    reason: str | None = None
    step: int | None = None
    """That of the newest checkpoint."""
    total_steps: int | None = None
    scores: dict[str, float | None] = dataclasses.field(default_factory=dict)
    """The latest value of each."""
    best: dict[str, Any] | None = None
    bytes: int | None = None
    created: float | None = None
    updated: float | None = None
    settings: dict[str, Any] = dataclasses.field(default_factory=dict)


def listing_of(found: Found) -> Listing:
    """A run that cannot be read is listed too, with the `reason`."""
    listing = Listing(found.store.url, found.name or Run(found.store).name, reason=found.fault)
    if (header := found.header) is None:
        return listing
    listing.family = str(header["family"])
    listing.created = listing.updated = finite(header.get("created"))
    try:
        store = ListedStore(found.store) if is_remote(found.store.url) else found.store
        sizes = store.inventory().items()
        listing.bytes = sum(size or 0 for key, size in sizes if key.partition("/")[0] in RUN_ENTRIES)
        check_format(header["format_version"], FORMAT_VERSION, store.url)
        if header.get(BEING_DELETED):
            listing.state, listing.reason = "deleting", "Run `genk8s delete` again to remove the rest."
        else:
            _fill(listing, Run(store))
    except (DamagedError, UserError) as error:
        listing.state, listing.reason = "newer" if isinstance(error, NewerFormatError) else "damaged", str(error)
    except (TypeError, KeyError, ValueError, AttributeError):
        listing.state, listing.reason = "damaged", f"A record of {listing.run} has a field of the wrong kind."
    return listing


def _fill(listing: Listing, run: Run) -> None:
    numbers = run.attempt_numbers()
    last = Attempt(run.store, numbers[-1]).read(is_latest=True) if numbers else None
    attempts, outcome = ([last], run.outcome(last.claim.job)) if last else ([], None)
    listing.updated = last.last_seen if last else listing.updated
    listing.reason = outcome.message if outcome and not outcome.succeeded else None
    if is_script(listing.family or ""):
        listing.state = state_of_script(attempts, outcome)
        listing.settings = {"args": last.claim.config.get("args")} if last else {}
        return
    entries = run.checkpoints.glance()
    newest = next((run.checkpoints.manifest(entry) for entry in entries if entry.is_good), None)
    listing.state = state_of(attempts, outcome, newest)
    if not newest and (damage := next((entry.damage for entry in entries if entry.damage), None)):
        listing.state, listing.reason = "damaged", damage
    if listing.state == "diverged" and last and last.failure:
        listing.reason = last.failure.message
    is_training = last and (last.has_stepped or not newest)
    listing.settings = flatten(last.claim.config if last and is_training else newest.config if newest else {})
    listing.step = newest.step if newest else None
    total_steps = (last and last.progress.total_steps) or (newest and newest.total_steps)
    listing.total_steps = int(total_steps) if total_steps else None
    listing.best = next(iter(describe_best(run.store, entries)), None)
    listing.scores = (_latest_scores(run.store, last, numbers[:-1]) if last else {}) | _last_scored(run.store)


def _latest_scores(store: Store, last: AttemptRecord, earlier: list[int]) -> dict[str, float | None]:
    """An attempt knows only its own scores, and may not have logged or evaluated yet."""
    metrics, step = dict(last.progress.metrics), last.progress.step
    every = last.claim.config.get("eval", {}).get("every_steps")
    is_evaluated = bool(every) and (step is None or step >= every)
    for number in reversed(earlier[-_MOST_EARLIER_ATTEMPTS:]):
        kinds = {name.startswith(DURING_TRAINING) for name in metrics if name not in NOT_SCORES}
        if kinds >= {False, is_evaluated}:
            break
        metrics = Attempt(store, number).read_progress().metrics | metrics
    return {name: finite(value) for name, value in metrics.items() if name not in NOT_SCORES}


def _last_scored(store: Store) -> dict[str, float | None]:
    """The scores of the highest step that `genk8s eval` has scored."""
    keys = [REPORTS + name for name in store.children(REPORTS) if REPORT_KEY.fullmatch(REPORTS + name)]
    of_last_step = (key for key in keys if key.startswith(keys[-1].partition("-")[0]))
    return {name: value for name, _, value in scores_in(eval_reports(store, of_last_step))}
