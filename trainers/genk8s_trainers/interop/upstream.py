"""What a user brings from a family's original project: its config file, its flags and its weights.

A family takes each key and flag, or drops it with a reason. Whatever it leaves is an error, so none is lost in silence.
"""

import fnmatch
import re
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from genk8s_trainers.config.files import parse_yaml, read_config_file
from genk8s_trainers.config.merge import parse_overrides
from genk8s_trainers.errors import UserError, unknown

if TYPE_CHECKING:
    from genk8s_trainers.interop.weights import Weights

MAX_KEYS = 10_000
_FLAG = re.compile(r"--?[A-Za-z]")


class Original:
    def __init__(self, config_file: Path | None, flags: Sequence[str], weights: "Weights | None") -> None:
        """Keys are named with dots, and flags as `--some-flag`. Values are text or lists, as they were written."""
        self.weights = weights
        self.notes: list[str] = []
        """What the user should know, such as a size that was assumed."""
        self.dropped: dict[str, str] = {}
        self._required: dict[str, str] = {}
        self._left = _parse_flags(flags)
        self._known: set[str] = set()
        # A pasted command line names its config file itself.
        named = self._left.pop("--config", None)
        config_file = config_file or (Path(str(named)) if named else None)
        self.has_config = False
        if config_file:
            self.read_config(config_file)

    def read_config(self, path: Path) -> None:
        if self.has_config:
            raise UserError("Two config files are given. Leave out --config, or the original's flag that names one.")
        self.has_config = True
        _flatten(read_config_file(path), "", self._left, [])

    def override(self, words: Sequence[str]) -> None:
        """The original's own `key=value` words, which win over its config file."""
        self._left |= {key: parse_yaml(value, key) or "" for key, value in parse_overrides(words).items()}

    def take(self, name: str, default: Any = None) -> Any:
        self._known.add(name)
        return self._left.pop(name, default)

    def rename(self, ours: Mapping[str, str]) -> dict[str, Any]:
        """Take those of these keys and flags that were given, as our settings."""
        self._known |= ours.keys()
        return {key: self._left.pop(name) for name, key in ours.items() if name in self._left}

    def drop(self, reason: str, *patterns: str) -> None:
        """Ignore the keys and flags that match, and record the reason to show to the user."""
        self._known.update(pattern for pattern in patterns if "*" not in pattern)
        for name in [name for name in self._left if any(fnmatch.fnmatchcase(name, each) for each in patterns)]:
            del self._left[name]
            self.dropped[name] = reason

    def require(self, key: str, meaning: str) -> None:
        """Make the user give this setting, because the weights do not reveal it and a preset's value could be wrong."""
        self._required[key] = meaning

    def check_required(self, given: Collection[str]) -> None:
        if missing := [f"{key}= ({meaning})" for key, meaning in self._required.items() if key not in given]:
            raise UserError(f"The weights do not tell how they were trained. Add {', '.join(missing)}.")

    def check_all_read(self) -> None:
        if name := next(iter(self._left), None):
            kind = "flag" if name.startswith("-") else "key"
            raise unknown(
                f"original {kind}", name, self._known, "Correct or remove it; our own settings go as key=value."
            )


def whole_number(value: object, name: str) -> int:
    if not re.fullmatch(r"[0-9]{1,15}(\.0*)?([eE][0-9])?", str(value)):
        raise UserError(f"{name} must be a whole number, not {str(value)[:80]!r}.")
    return int(float(str(value)))


def split_flags(words: Sequence[str]) -> tuple[Sequence[str], Sequence[str]]:
    """Our `key=value` overrides, and from the first flag on, the original's."""
    first = next((index for index, word in enumerate(words) if _FLAG.match(word)), len(words))
    return words[:first], words[first:]


def _parse_flags(words: Sequence[str]) -> dict[str, Any]:
    """A flag without a value is `true`, and one with several has a list."""
    flags: dict[str, list[str]] = {}
    values: list[str] = []
    for word in words:
        if _FLAG.match(word):
            name, *values = word.split("=", 1)
            flags[name.replace("_", "-")] = values
        else:
            values.append(word)
    return {name: given if len(given) > 1 else next(iter(given), "true") for name, given in flags.items()}


def _flatten(nested: Mapping[str, Any], prefix: str, flat: dict[str, Any], seen: list[str]) -> None:
    # The keys are counted in `seen`, because YAML aliases let a small file expand to a huge one.
    for name, value in nested.items():
        seen.append(name)
        if len(seen) > MAX_KEYS:
            raise UserError(f"The config has over {MAX_KEYS:,} keys. Check --config.")
        if isinstance(value, Mapping):
            _flatten(value, f"{prefix}{name}.", flat, seen)
        else:
            flat[f"{prefix}{name}"] = value
