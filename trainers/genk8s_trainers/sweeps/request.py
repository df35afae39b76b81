"""What a `sweep` command asks for, checked against the family and against the sweep that it may go on with."""

import dataclasses
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from genk8s_trainers.config import Config
from genk8s_trainers.config.best import BEST, is_higher_better
from genk8s_trainers.config.merge import parse_overrides, with_file
from genk8s_trainers.config.schema import PER_INVOCATION
from genk8s_trainers.config.settings import flatten
from genk8s_trainers.config.values import as_json
from genk8s_trainers.errors import UserError
from genk8s_trainers.family import MAIN_PRESET, Family
from genk8s_trainers.family.run_spec import complete_paths
from genk8s_trainers.runs.scores import full_name
from genk8s_trainers.runs.settings import changes_between, listed
from genk8s_trainers.sweeps.halving import default_rungs
from genk8s_trainers.sweeps.record import Definition, Trial, trial_name
from genk8s_trainers.sweeps.space import Axis, Choices, parse_axes, trials_of

_MOST_RUNGS = 10
_OF_THE_METRIC = ("log.", "eval.", "sample.")
"""These do not change what a trial learns, but they change its score."""


class OtherSweepError(UserError):
    """The stored sweep is not the one that the command describes."""


@dataclasses.dataclass(frozen=True)
class Search:
    """The flags that make a command a sweep."""

    vary: list[str]
    metric: str
    maximize: bool | None = None
    trials: int | None = None
    seed: int = 0
    halving: bool = False
    rungs: int | None = None

    def as_arguments(self) -> list[str]:
        """With `=`, so that no value can pass for a flag."""
        values = [("vary", text) for text in self.vary]
        values += [(name, getattr(self, name)) for name in ("metric", "trials", "seed", "rungs")]
        switches = {None: [], True: ["--maximize"], False: ["--minimize"]}[self.maximize] + ["--halving"] * self.halving
        return [*(f"--{name}={value}" for name, value in values if value is not None), *switches]


@dataclasses.dataclass(frozen=True)
class Request:
    family: Family
    preset: str | None
    overrides: Sequence[str]
    search: Search
    default_preset: str
    """For a new sweep without a `preset`."""
    bucket: str | None = None

    def with_file(self, config_file: Path | None) -> "Request":
        """Fold the file into the overrides. A key that is varied takes the place of the file's."""
        if config_file is None:
            return self
        first = [f"{axis.key}={axis.values[0]}" for axis in parse_axes(self.search.vary, self.family.schema)]
        config = self.family.resolve(self.preset or self.default_preset, config_file, [*self.overrides, *first])
        varied = parse_overrides(first).keys() - parse_overrides(self.overrides).keys()
        given = with_file(config, config_file, self.overrides).items()
        return dataclasses.replace(self, overrides=[f"{key}={text}" for key, text in given if key not in varied])

    def config_of(self, values: Mapping[str, str], base: Mapping[str, Any] | None = None) -> Config:
        """`base` takes the place of the preset."""
        overrides = [*self.overrides, *(f"{key}={value}" for key, value in values.items())]
        config = self.family.resolve(self.preset or self.default_preset, None, overrides, base)
        if base and config.init.step == BEST and "init.step" not in values:
            # The sweep has noted which step that was when it began.
            config.init.step = base["init.step"] or BEST
        complete_paths(config, self.bucket)
        return config

    def define(self, stored: Definition | None, url: str) -> tuple[Definition, list[Config]]:
        """The sweep with each trial's config. Raises `UserError` for any mistake that needs no model or data."""
        search, base = self.search, stored.settings if stored else None
        if not search.metric:
            raise UserError("A sweep needs a score to rank its trials by. Add --metric, as in --metric loss.")
        preset = self.preset or (stored.preset if stored else self.default_preset)
        preset = self.family.main_preset if preset == MAIN_PRESET else preset
        if stored and (stored.family, stored.preset) != (self.family.name, preset):
            raise _other_sweep(url, f"it trains {stored.family} with --preset {stored.preset}")
        axes = parse_axes(search.vary, self.family.schema)
        if both := next((axis.key for axis in axes if axis.key in parse_overrides(self.overrides)), None):
            raise UserError(f"{both} is both set and varied. Leave out one of the two.")
        drawn = trials_of(axes, search.trials, search.seed)
        configs = [self._checked(values, base, f"Trial {trial_name(n)}") for n, values in enumerate(drawn)]
        for axis in axes:
            self._check_values(axis, drawn, configs, base)
        trials = [Trial(values, _settings(config, values)) for values, config in zip(drawn, configs, strict=True)]
        first = as_json(flatten(dataclasses.asdict(configs[0]), self.family.schema))
        new = Definition(
            family=self.family.name,
            preset=preset,
            settings={
                key: value for key, value in first.items() if key not in PER_INVOCATION or key == "train.stop_at"
            },
            vary=list(search.vary),
            seed=search.seed,
            trials=trials,
            metric=search.metric,
            maximize=self._direction(stored),
            rungs=self._rungs(len(trials)),
            created=time.time(),
        )
        return (_continued(stored, new, configs[0], url) if stored else new), configs

    def _checked(self, values: Mapping[str, str], base: Mapping[str, Any] | None, what: str) -> Config:
        try:
            return self.config_of(values, base)
        except UserError as error:
            # A message that names a key already says where the mistake is.
            is_clear = str(error).startswith("Unknown key") or any(key in str(error) for key in values)
            typed = " ".join(f"{key}={value}" for key, value in values.items())
            raise UserError(str(error) if is_clear else f"{what} ({typed[:200]}): {error}") from None

    def _check_values(
        self, axis: Axis, drawn: list[dict[str, str]], configs: list[Config], base: Mapping[str, Any] | None
    ) -> None:
        """A value that no trial happened to draw is checked too, since a later --trials may draw it."""
        known = {values[axis.key]: config for values, config in zip(drawn, configs, strict=True)}
        texts: dict[str, str] = {}
        for text in axis.values:
            config = known.get(text) or self._checked(drawn[0] | {axis.key: text}, base, "A value of --vary")
            value = repr(_settings(config, {axis.key: text}))
            if isinstance(axis, Choices) and value in texts:
                raise UserError(f"--vary {axis.key} has the same value twice: {texts[value]} and {text}. Remove one.")
            texts[value] = text

    def _direction(self, stored: Definition | None) -> bool:
        search = self.search
        if search.maximize is not None:
            return search.maximize
        if stored is None and is_higher_better(search.metric):
            raise UserError(f"A higher {search.metric} is usually better. Add --maximize, or --minimize if it is not.")
        return bool(stored and stored.maximize)

    def _rungs(self, trials: int) -> int:
        search = self.search
        if not search.halving:
            if search.rungs is not None:
                raise UserError("--rungs is for successive halving. Add --halving.")
            return 1
        if trials < 2:
            raise UserError("Halving needs two trials or more. Vary more, or leave out --halving.")
        if search.rungs is not None and not 2 <= search.rungs <= _MOST_RUNGS:
            raise UserError(f"--rungs must be from 2 to {_MOST_RUNGS}, not {search.rungs}.")
        return search.rungs or default_rungs(trials)


def _settings(config: Config, values: Mapping[str, str]) -> dict[str, Any]:
    fields = dataclasses.asdict(config)
    # A key may also name one entry of a dictionary, which only the flattening without the schema shows.
    resolved = flatten(fields) | flatten(fields, type(config))
    return {key: as_json(resolved.get(key, text)) for key, text in values.items()}


def _continued(stored: Definition, new: Definition, first: Config, url: str) -> Definition:
    """Trials are compared with each other, so nothing may change that would alter a score. More trials may be drawn."""
    if not full_name(new.metric, [stored.metric]):
        raise _other_sweep(url, f"it has --metric {stored.metric}")
    if stored.rungs != new.rungs:
        raise _other_sweep(url, f"it has --halving --rungs {stored.rungs}" if stored.rungs > 1 else "it has no halving")
    old, now = ([trial.settings for trial in each.trials] for each in (stored, new))
    if old != (now[: len(old)] if stored.rungs == 1 else now):
        vary = " ".join(f"--vary {text}" for text in stored.vary)
        raise _other_sweep(url, f"it has {len(old)} trials from {vary[:300]} --seed {stored.seed}")
    changes = changes_between(stored.settings, first)
    if fixed := [change for change in changes if change.affects_training or change.key.startswith(_OF_THE_METRIC)]:
        raise _other_sweep(url, f"its settings differ in {listed(fixed)}")
    if stored.settings["train.stop_at"] != first.train.stop_at:
        raise _other_sweep(url, f"it has train.stop_at={stored.settings['train.stop_at'] or 'null'}")
    return dataclasses.replace(stored, settings=new.settings, vary=new.vary, trials=new.trials, maximize=new.maximize)


def _other_sweep(url: str, difference: str) -> UserError:
    return OtherSweepError(
        f"{url} is another sweep: {difference}.\nGive the command that began it, or choose another --out."
    )
