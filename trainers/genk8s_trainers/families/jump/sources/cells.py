"""Parse the cells of a text table, in the number formats that spreadsheets write."""

import math
import re

DOT, COMMA = ".", ","

_MISSING = frozenset({"", "-", "--", "\u2013", "\u2014", "?", ".", "na", "n/a", "#n/a", "nan", "null", "none", "<na>"})
_BOOLEANS = {"true": 1.0, "false": 0.0}
_SPACES = " \u00a0\u202f\u2009'\u2019"
_LONGEST = 400


def _pattern(mark: str, other: str) -> re.Pattern[str]:
    whole = rf"\d+|[1-9]\d{{0,2}}(?:[{other}{_SPACES}]\d{{3}})+|[1-9]\d?(?:[{other}]\d\d)+[{other}]\d{{3}}"
    return re.compile(rf"[-+\u2212]?(?:(?:{whole})(?:[{mark}]\d*)?|[{mark}]\d+)(?:[eE][-+]?\d+)?", re.ASCII)


_NUMBERS = {DOT: _pattern(DOT, COMMA), COMMA: _pattern(COMMA, DOT)}
_PLAIN = {
    mark: str.maketrans({mark: ".", "\u2212": "-", **dict.fromkeys(_SPACES + other)})
    for mark, other in ((DOT, COMMA), (COMMA, DOT))
}
_DECORATION = "$\u20ac\u00a3\u00a5%()" + _SPACES


def marks_of(cell: str) -> list[str]:
    """The decimal marks under which a cell is a number."""
    return [mark for mark, pattern in _NUMBERS.items() if len(cell) < _LONGEST and pattern.fullmatch(cell)]


def is_missing(cell: str) -> bool:
    return cell.lower() in _MISSING


def is_quantity(cell: str) -> bool:
    """A number, a boolean, or something meant as a number, such as `$5`."""
    return cell.lower() in _BOOLEANS or bool(marks_of(cell.strip(_DECORATION)))


def number(cell: str, mark: str) -> float:
    """Parse a cell with this decimal mark, or return NaN if it holds no number."""
    if len(cell) < _LONGEST and _NUMBERS[mark].fullmatch(cell):
        return float(cell.translate(_PLAIN[mark]))
    return _BOOLEANS.get(cell.lower(), math.nan)
