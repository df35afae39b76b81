"""The settings that a sweep varies, and the trials that follow from them."""

import dataclasses
import hashlib
import itertools
import math
from collections.abc import Iterator, Sequence

from genk8s_trainers.config.merge import refuse_secret
from genk8s_trainers.config.settings import settings_of
from genk8s_trainers.errors import UserError
from genk8s_trainers.utils.formatting import quoted

MAX_TRIALS = 1000
USAGE = "KEY=A,B,C, KEY=log:LOW:HIGH or KEY=uniform:LOW:HIGH"
_DRAWS_A_TRIAL = 200
_DIGITS = 3


@dataclasses.dataclass(frozen=True)
class Choices:
    key: str
    values: tuple[str, ...]

    def at(self, share: float) -> str:
        return self.values[int(share * len(self.values))]


@dataclasses.dataclass(frozen=True)
class Range:
    key: str
    low: float
    high: float
    is_log: bool
    is_whole: bool

    @property
    def values(self) -> tuple[str, ...]:
        """The two ends, which stand for the whole range when it is checked."""
        return tuple(str(int(end) if self.is_whole else end) for end in (self.low, self.high))

    def at(self, share: float) -> str:
        low, high = self.low, self.high + self.is_whole
        value = low * (high / low) ** share if self.is_log else low + (high - low) * share
        if self.is_whole:
            return str(math.floor(min(value, self.high)))
        # Few digits are easier to read and to type again, but a narrow range needs more of them.
        digits = _DIGITS + max(0, round(math.log10(max(abs(low), abs(high)) / (high - low))))
        return str(min(max(float(f"{value:.{digits}g}"), low), high))


Axis = Choices | Range


def parse_axes(texts: Sequence[str], schema: type) -> list[Axis]:
    if not texts:
        raise UserError(f"A sweep needs something to vary. Add --vary with {USAGE}.")
    axes = [_parse(text, schema) for text in texts]
    keys = [axis.key for axis in axes]
    if twice := next((key for key in keys if keys.count(key) > 1), None):
        raise UserError(f"--vary names {twice} twice. Give all its values at once, as in {twice}=A,B,C.")
    return axes


def trials_of(axes: Sequence[Axis], count: int | None, seed: int) -> list[dict[str, str]]:
    """Each trial's values by key: the whole grid, or `count` different draws, of which more never change the first."""
    keys = [axis.key for axis in axes]
    if count is None:
        if drawn := next((axis for axis in axes if isinstance(axis, Range)), None):
            raise UserError(f"{drawn.key} has a range, which makes no grid. Add --trials N, or list its values.")
        if (size := math.prod(len(axis.values) for axis in axes)) > MAX_TRIALS:
            raise UserError(
                f"The grid has {size:,} trials, and the limit is {MAX_TRIALS:,}. Draw some with --trials N."
            )
        return [dict(zip(keys, values, strict=True)) for values in itertools.product(*(axis.values for axis in axes))]
    if not 1 <= count <= MAX_TRIALS:
        raise UserError(f"--trials must be from 1 to {MAX_TRIALS:,}, not {count}.")
    found: dict[tuple[str, ...], None] = {}
    for number in range(_DRAWS_A_TRIAL * count):
        found[tuple(axis.at(_share(seed, number, axis.key)) for axis in axes)] = None
        if len(found) == count:
            return [dict(zip(keys, values, strict=True)) for values in found]
    raise UserError(f"These values give only {len(found)} different trials. Lower --trials, or vary more.")


def _share(seed: int, number: int, key: str) -> float:
    """Evenly spread over [0, 1), and the same on every machine."""
    return int.from_bytes(hashlib.sha256(ascii((seed, number, key)).encode()).digest()[:6]) / 2**48


def _parse(text: str, schema: type) -> Axis:
    key, _, values = (part.strip() for part in text.partition("="))
    refuse_secret(key, values)
    if not (key and values):
        raise UserError(f"--vary {quoted(text)} has no values. Write {USAGE}.")
    scale, colon, ends = values.partition(":")
    if colon and scale.lower() in ("log", "uniform"):
        setting = settings_of(schema).get(key)
        return _range(key, ends, scale.lower() == "log", is_whole=setting is not None and setting.kind is int)
    choices = tuple(_split(values))
    if "" in choices:
        raise UserError(f"--vary {key} has an empty value. Write its values with commas between them and no spaces.")
    if len(choices) > MAX_TRIALS:
        raise UserError(f"--vary {key} has over {MAX_TRIALS:,} values. Give a range, as in {key}=uniform:LOW:HIGH.")
    return Choices(key, choices)


def _range(key: str, ends: str, is_log: bool, is_whole: bool) -> Range:
    try:
        low, high = map(float, ends.split(":"))
    except ValueError:
        low = high = math.nan
    if not -(2**63) < low < high < 2**63:
        raise UserError(f"The range of {key} needs two numbers, the lower first, as in {key}=log:1e-5:1e-2.")
    if is_log and low <= 0:
        raise UserError(f"A log range cannot reach {low:g}. Begin above 0, or write {key}=uniform:{low:g}:{high:g}.")
    if is_whole and not (low.is_integer() and high.is_integer()):
        raise UserError(f"{key} is a whole number, so the ends of its range must be too.")
    return Range(key, low, high, is_log, is_whole)


def _split(values: str) -> Iterator[str]:
    """At the commas outside brackets, so that a value may be a list or a dictionary."""
    depth = start = 0
    for place, character in enumerate(values):
        depth += (character in "[{") - (character in "]}")
        if character == "," and depth <= 0:
            yield values[start:place].strip()
            start = place + 1
    yield values[start:].strip()
