"""Choosing and ordering the entries of `genk8s runs` by their fields, scores and settings."""

import dataclasses
import json
import operator
import re
import time
from collections.abc import Callable, Sequence
from typing import Any

from genk8s_trainers.errors import UserError, unknown
from genk8s_trainers.runs.catalogue import Listing
from genk8s_trainers.runs.scores import full_name
from genk8s_trainers.utils.formatting import quoted, some_of

Getter = Callable[[Listing], Any]

FIELDS: dict[str, Getter] = {
    "name": lambda run: run.name,
    "family": lambda run: run.family,
    "state": lambda run: run.state,
    "step": lambda run: run.step,
    "best": lambda run: run.best and run.best["value"],
    "size": lambda run: run.bytes,
    "age": lambda run: run.updated and time.time() - run.updated,
}
_COMPARISONS = {
    "=": operator.eq,
    "!=": operator.ne,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
}
_CONDITION = re.compile(r"([^<>=!]+?)\s*(<=|>=|!=|=|<|>)\s*(.*)", re.DOTALL)
_UNITS = {
    "age": {"s": 1, "m": 60, "h": 3600, "d": 86400, "w": 7 * 86400},
    "size": {"b": 1} | {f"{letter}{end}": 1024**n for n, letter in enumerate("kmgt", 1) for end in ("", "i", "ib")},
}


@dataclasses.dataclass(frozen=True)
class Column:
    """A field, a score or a setting."""

    name: str
    of: Getter


def column_for(name: str, runs: Sequence[Listing]) -> Column:
    if name in FIELDS:
        return Column(name, FIELDS[name])
    scores, settings = ({key for run in runs for key in getattr(run, part)} for part in ("scores", "settings"))
    if score := full_name(name, scores):
        return Column(score, lambda run: run.scores.get(score))
    if name not in settings:
        hint = f"Give a setting's key, or one of: {some_of([*FIELDS, *sorted(scores)], 40)}."
        raise unknown("score or setting", name, [*FIELDS, *scores, *settings], hint)
    return Column(name, lambda run: run.settings.get(name))


@dataclasses.dataclass(frozen=True)
class Condition:
    key: str
    sign: str
    value: str | float

    @classmethod
    def parse(cls, text: str) -> "Condition":
        if not (match := _CONDITION.fullmatch(text.strip())):
            raise UserError(f"--where {quoted(text)} compares nothing. Write KEY=VALUE, or as in 'loss<0.5'.")
        key, sign, value = match.groups()
        number = _number(value, _UNITS.get(key, {}))
        if key == "age" and _number(value, {}):
            # The list often decides what is deleted, so a bare 7 must not pass for seconds.
            raise UserError(f"--where {quoted(text)} needs a unit of s, m, h, d or w, as in 'age>7d'.")
        if number is None and (key in _UNITS or sign not in ("=", "!=")):
            raise UserError(f"--where {quoted(text)} needs a number, as in 'loss<0.5', 'age>7d' or 'size>10GiB'.")
        return cls(key, sign, value if number is None or key in ("name", "family") else number)

    def holds(self, found: Any) -> bool:
        if isinstance(self.value, str):
            found = found if isinstance(found, str) else json.dumps(found)
        elif not _is_number(found):
            return self.sign == "!="
        return bool(_COMPARISONS[self.sign](found, self.value))


def ordered(runs: Sequence[Listing], column: Column, reverse: bool) -> list[Listing]:
    """Runs without a value come last, in either direction."""
    valued = [(value, run) for run in runs if (value := column.of(run)) is not None]
    valued.sort(key=lambda pair: (0, pair[0]) if _is_number(pair[0]) else (1, str(pair[0])), reverse=reverse)
    return [run for _, run in valued] + [run for run in runs if column.of(run) is None]


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)


def _number(text: str, units: dict[str, int]) -> float | None:
    match = re.fullmatch(r"([-+]?(?:\d+\.?\d*|\.\d+)(?:e[-+]?\d+)?) ?([a-z]*)", text.lower())
    return float(match[1]) * units.get(match[2], 1) if match and match[2] in ("", *units) else None
