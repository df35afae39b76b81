"""Read a config file as people save it."""

import json
import re
from pathlib import Path
from typing import Any

import yaml

from genk8s_trainers.errors import UserError

MAX_BYTES = 256 * 1024
MAX_DEPTH = 16
# The start of a line, up to its value. Editors put tabs there, and web pages no-break spaces.
_LAYOUT = re.compile(r"^[ \t\xa0]*(?:[\w.]+:\xa0)?", re.MULTILINE)


class _TextLoader(yaml.BaseLoader):
    """Leaves every scalar as text, so that the setting's type decides whether `no` or `007` is a word."""

    depth = 0

    def compose_node(self, parent: yaml.Node | None, index: Any) -> yaml.Node:
        self.depth += 1
        if self.depth > MAX_DEPTH:
            raise yaml.YAMLError(f"it is nested more than {MAX_DEPTH} deep")
        node = super().compose_node(parent, index)
        self.depth -= 1
        return node

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        mapping = super().construct_mapping(node, deep)
        seen = set()
        for key, _ in node.value:
            if key.value in seen:
                raise yaml.YAMLError(f"line {key.start_mark.line + 1} repeats the key {key.value!r}")
            seen.add(key.value)
        return mapping


def parse_yaml(text: str, source: str) -> Any:
    """Parse YAML or JSON into dictionaries, lists and text."""
    if text.lstrip().startswith("{"):
        # JSON may be indented with tabs, which YAML forbids; a raw tab cannot be part of a JSON string.
        text = text.replace("\t", " ")
    try:
        return yaml.load(text, _TextLoader)
    except yaml.MarkedYAMLError as error:
        line = f" on line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise UserError(f"{source} is not valid YAML: {error.problem}{line}. Correct it and try again.") from None
    except yaml.YAMLError as error:
        raise UserError(f"{source} cannot be read: {str(error).splitlines()[0]}. Correct it and try again.") from None


def _with_plain_spaces(layout: re.Match[str]) -> str:
    return layout[0].replace("\xa0", " ").expandtabs()


def read_config_file(path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            content = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise UserError(f"Cannot read the config file {path}: {error.strerror}. Check --config.") from None
    if len(content) > MAX_BYTES:
        raise UserError(f"{path} is over {MAX_BYTES // 1024} KiB, too large for a config file. Check --config.")
    try:
        text = content.decode(json.detect_encoding(content))
    except UnicodeDecodeError:
        raise UserError(f"{path} is not UTF-8 or UTF-16 text. Save it as UTF-8.") from None
    if not text.strip():
        raise UserError(f"{path} is empty. Put settings in it, or leave out --config.")
    layer = parse_yaml(_LAYOUT.sub(_with_plain_spaces, text), str(path)) or {}
    if not isinstance(layer, dict):
        raise UserError(f"{path} must hold `key: value` lines, as `genk8s config FAMILY` prints them.")
    return layer
