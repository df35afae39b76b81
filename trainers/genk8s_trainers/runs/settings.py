"""The settings of a run over time: those that a resume starts from, those that trained, and what changed when."""

import dataclasses
import itertools
import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from genk8s_trainers.config import Config
from genk8s_trainers.config.data import with_implied
from genk8s_trainers.config.schema import PER_INVOCATION
from genk8s_trainers.config.settings import flatten, nest, settings_of
from genk8s_trainers.config.values import as_json
from genk8s_trainers.runs.attempts import AttemptRecord
from genk8s_trainers.runs.causes import COMPLETE, FAULTS, SEEDED
from genk8s_trainers.runs.manifest import Manifest
from genk8s_trainers.runs.run import Run

LENGTH_KEYS = ("train.steps", "train.epochs")
SCRIPT_KEYS = ("output.settle_seconds", "recovery.max_failures", "checkpoint.retry_seconds", "metrics.port")
"""The only settings that mean something to a script."""
_OPERATIONAL = (
    *("checkpoint.", "recovery.", "log.", "preview.", "eval.", "track.", "sample.", "lpips."),
    *("data.workers", "data.cache_gib", "data.prepare_in", "train.compile", "train.channels_last", "train.micro_batch"),
    *("train.threads", "train.shard", "train.checkpoint_activations"),
)
"""These decide how a run is watched, kept and computed. Every other key decides what it learns."""


@dataclasses.dataclass(frozen=True)
class Change:
    key: str
    old: Any
    new: Any
    is_entry: bool = False
    """Whether only one side has the key."""

    @property
    def affects_training(self) -> bool:
        return not self.key.startswith(_OPERATIONAL)

    def __str__(self) -> str:
        old, new = (value if isinstance(value, str) else json.dumps(value) for value in (self.old, self.new))
        return f"{self.key} ({old}, now {new})"


def listed(changes: Iterable[Change]) -> str:
    return ", ".join(map(str, changes))


def changes_between(old: Mapping[str, Any], new: Config | Mapping[str, Any]) -> list[Change]:
    """A key that `old` lacks was added by later code, so it had its default."""
    if not isinstance(new, Config):
        defaults = dataclasses.asdict(Config())
        before = nest(flatten(defaults) | with_implied(flatten(old)))
        changes = _differences(as_json(before), as_json(nest(new)), defaults)
        return [change for change in changes if change.key not in PER_INVOCATION]
    schema = type(new)
    before = as_json(flatten(dataclasses.asdict(schema()), schema) | with_implied(flatten(old, schema)))
    after = as_json(flatten(dataclasses.asdict(new), schema))
    keys = (key for key in after if key in before and key not in PER_INVOCATION)
    return [Change(key, before[key], after[key]) for key in keys if before[key] != after[key]]


def _differences(
    old: Mapping[str, Any], new: Mapping[str, Any], common: Mapping[str, Any] | None, prefix: str = ""
) -> Iterator[Change]:
    """Compare two stored configs without their class. `common` is this section in the config of all families.

    In such a section a key comes or goes only with the code. Any other mapping may be a dictionary.
    """
    for name in {**new, **old}:
        before, after = old.get(name), new.get(name)
        if name not in old or name not in new:
            if common is None:
                yield Change(prefix + name, before, after, is_entry=True)
        elif isinstance(before, Mapping) and isinstance(after, Mapping):
            yield from _differences(before, after, (common or {}).get(name), f"{prefix}{name}.")
        elif before != after:
            yield Change(prefix + name, before, after)


def changed_fixed_keys(stored: Mapping[str, Any], config: Config, also: Sequence[str] = ()) -> list[Change]:
    """The settings that give the weights their meaning and differ from the stored ones."""
    known, rules = flatten(stored, type(config)), settings_of(type(config))
    changes = (change for change in changes_between(stored, config) if change.key in known)
    return [change for change in changes if rules[change.key].rules.fixed or change.key in also]


def latest_settings(run: Run, family: str | None = None) -> dict[str, Any] | None:
    """By dotted key, what a resume starts from. None for a new run, or one that is not of `family`.

    Settings with which an attempt failed or had nothing to do before its first step never became the run's own.
    """
    if family and run.exists() and run.family != family:
        return None
    attempts, newest = run.attempts(), run.checkpoints.newest()
    accepted = [r for r in attempts if _has_trained(r, newest) or r.cause not in (*FAULTS, *COMPLETE)]
    if newest and not (accepted and accepted[-1].number >= newest.attempt):
        settings = newest.config
    elif accepted and accepted[-1].cause not in SEEDED:
        settings = accepted[-1].claim.config
    else:
        # What was given to `fork` or `import` is meant for the first command that trains, `train.stop_at` included.
        base = accepted[-1].claim.config if accepted else run.base_config()
        return flatten(base) if base else None
    return {key: value for key, value in flatten(settings).items() if key not in PER_INVOCATION}


@dataclasses.dataclass
class Stage:
    """The settings and the code with which one attempt trained."""

    step: int
    attempt: int
    settings: dict[str, Any]
    code: dict[str, str] | None = None


def stages(attempts: Sequence[AttemptRecord], newest: Manifest | None) -> list[Stage]:
    """Oldest first. A fork begins with the settings that trained its source."""
    found = []
    for record in attempts:
        claim = record.claim
        if claim.forked_from:
            found.append(Stage(0, record.number, claim.forked_from))
        elif _has_trained(record, newest):
            found.append(Stage(record.progress.start_step or 0, record.number, claim.config, claim.code))
    if newest and not (found and found[-1].attempt >= newest.attempt):
        # The record of the attempt is lost, and its checkpoint still knows the settings.
        found.append(Stage(newest.step, newest.attempt, newest.config))
    return found


def changed_code(old: Mapping[str, str] | None, new: Mapping[str, str] | None) -> list[str]:
    """The files and packages that differ. Runs of format 1 did not record theirs."""
    return sorted(name for name in {*old, *new} if old.get(name) != new.get(name)) if old and new else []


def change_log(trained: Sequence[Stage]) -> list[dict[str, Any]]:
    """Each change of a setting or of the code, with the step from which it held."""
    entries = []
    for before, after in itertools.pairwise(trained):
        changes = changes_between(before.settings, after.settings) if before.settings != after.settings else []
        old, new = before.code or {}, after.code or {}
        if "genk8s_trainers" in changed_code(old, new):
            # A release adds keys to the sections of its families, which must not pass for entries of a dictionary.
            changes = [change for change in changes if not change.is_entry]
        changes += [Change(f"code of {name}", old.get(name), new.get(name)) for name in changed_code(old, new)]
        entries += [
            {"step": after.step, "attempt": after.attempt, "key": change.key, "old": change.old, "new": change.new}
            for change in changes
        ]
    return entries


def _has_trained(record: AttemptRecord, newest: Manifest | None) -> bool:
    # An attempt that is killed may have stored a checkpoint since it last noted its progress.
    return record.has_stepped or bool(newest and newest.attempt == record.number and record.cause not in SEEDED)
