"""Read a YAML or JSON config file. Scalars stay text, so that a setting's type decides if `no` or `007` is a word."""

import json
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import yaml

from genk8s_trainers.errors import UserError
from genk8s_trainers.utils.text import decode_text

MAX_BYTES = 256 * 1024
MAX_DEPTH = 16
MAX_MERGED_KEYS = 100_000
# Text copied from a web page has these where YAML needs a space, and YAML would take them for part of a word.
_NO_BREAK_SPACE = re.compile(r"^ *(?:[\w.]+:|-)?\xa0", re.MULTILINE)


class Unquoted(str):
    """Text that was written without quotes. Where a setting allows several types, it may be a number or null."""


class _TextLoader(yaml.BaseLoader):
    depth = merged_keys = 0

    def scan_plain(self) -> Any:
        # PyYAML would blame only the last of these lines, although the fault is often in the first.
        token = super().scan_plain()
        if (last := token.end_mark.line) > token.start_mark.line and self.peek() == ":" and not self.flow_level:
            problem = f"it lacks the `: ` after its key, or line {last + 1} is indented too far"
            raise yaml.MarkedYAMLError(problem=problem, problem_mark=token.start_mark)
        return token

    def compose_node(self, parent: yaml.Node | None, index: Any) -> yaml.Node:
        _check_depth(self.depth)
        self.depth += 1
        node = super().compose_node(parent, index)
        self.depth -= 1
        return node

    def construct_scalar(self, node: Any) -> str:
        # PyYAML leaves the two escaped halves of a character such as an emoji apart.
        text = _checked(node.value.encode("utf-16", "surrogatepass").decode("utf-16", "surrogatepass"))
        return text if node.style else Unquoted(text)

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        """With merge keys applied: a mapping's own keys win over merged ones, and earlier merges over later ones."""
        own, seen = super().construct_mapping(node, deep), set()
        for key, _ in node.value:
            if key.value in seen:
                raise yaml.MarkedYAMLError(problem=f"it repeats the key {key.value!r}", problem_mark=key.start_mark)
            seen.add(key.value)
        merges = own.pop("<<") if any(key.value == "<<" and not key.style for key, _ in node.value) else []
        for merged in merges if isinstance(merges, list) else [merges]:
            if not isinstance(merged, dict):
                raise yaml.MarkedYAMLError(problem="`<<` needs a mapping, such as *name", problem_mark=node.start_mark)
            self.merged_keys += len(own := merged | own)
            if self.merged_keys > MAX_MERGED_KEYS:
                raise ValueError(f"it merges over {MAX_MERGED_KEYS:,} keys")
        return own


def parse_yaml(text: str, source: str) -> Any:
    """Parse YAML into dictionaries, lists and text."""
    if space := _NO_BREAK_SPACE.search(text):
        raise _invalid(source, "YAML", "a no-break space stands where a space belongs", _line_at(text, space.end()))
    try:
        return yaml.load(text, _TextLoader)
    except yaml.MarkedYAMLError as error:
        # A quote, bracket or key that is left open is noticed only further down, so the line is where it began.
        is_open = re.search("quoted scalar|flow (mapping|sequence)|simple key", error.context or "")
        mark = error.context_mark if is_open else error.problem_mark
        cause = ", ".join(filter(None, (error.context, error.problem)))
        cause = "it has a tab where YAML allows only spaces" if "'\\t'" in cause else cause
        raise _invalid(source, "YAML", cause, mark.line + 1 if mark else None) from None
    except yaml.reader.ReaderError as error:
        cause = f"it has the control character {chr(error.character)!r}"
        raise _invalid(source, "YAML", cause, _line_at(text, error.position)) from None
    except ValueError as error:
        raise _invalid(source, "YAML", str(error)) from None


def _parse_json(text: str, source: str) -> Any:
    try:
        return _as_text(json.loads(text, parse_int=Unquoted, parse_float=Unquoted, object_pairs_hook=_without_repeats))
    except json.JSONDecodeError as error:
        if comma := re.search(r",\s*[]}]$", text[: error.pos + 1]):
            raise _invalid(source, "JSON", "a comma follows the last item", _line_at(text, comma.start())) from None
        cause = "JSON has no comments" if text.startswith(("//", "/*", "#"), error.pos) else error.msg
        raise _invalid(source, "JSON", f"{cause} (column {error.colno})", error.lineno) from None
    except RecursionError:
        raise _invalid(source, "JSON", f"it is nested more than {MAX_DEPTH} deep") from None
    except ValueError as error:
        raise _invalid(source, "JSON", str(error)) from None


def read_config_file(path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            content = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise UserError(f"Cannot read the config file {path}: {error.strerror}. Check --config.") from None
    if len(content) > MAX_BYTES:
        raise UserError(f"{path} is over {MAX_BYTES // 1024} KiB, too large for a config file. Check --config.")
    text = decode_text(content, str(path))
    if not text.strip():
        raise UserError(f"{path} is empty. Put settings in it, or leave out --config.")
    is_json = path.suffix.lower() == ".json" or re.match(r'\s*{\s*"', text)
    layer = (_parse_json if is_json else parse_yaml)(text, str(path)) or {}
    if not isinstance(layer, dict):
        raise UserError(f"{path} must hold `key: value` lines, as `genk8s config FAMILY` prints them.")
    return layer


def _without_repeats(pairs: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    mapping: dict[str, Any] = {}
    for key, value in pairs:
        if key in mapping:
            raise ValueError(f"it repeats the key {key!r}")
        mapping[key] = value
    return mapping


def _as_text(value: Any, depth: int = 0) -> Any:
    _check_depth(depth)
    if isinstance(value, dict):
        return {key: _as_text(item, depth + 1) for key, item in value.items()}
    if isinstance(value, list):
        return [_as_text(item, depth + 1) for item in value]
    return _checked(value) if isinstance(value, str) else Unquoted(json.dumps(value))


def _checked(text: str) -> str:
    # The surrogates from DC80 to DCFF are how Python holds the bytes of a file name that is not UTF-8.
    if half := re.search("[\ud800-\udc7f\udd00-\udfff]", text):
        raise ValueError(f"the escape {half[0]!r} is only half of a character")
    return text


def _check_depth(depth: int) -> None:
    if depth >= MAX_DEPTH:
        raise ValueError(f"it is nested more than {MAX_DEPTH} deep")


def _line_at(text: str, position: int) -> int:
    return text.count("\n", 0, position) + 1


def _invalid(source: str, language: str, cause: str, line: int | None = None) -> UserError:
    place = f" on line {line}" if line else ""
    return UserError(f"{source} is not valid {language}{place}: {cause}. Correct it and try again.")
