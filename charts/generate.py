"""Write what derives from the charts' values, the families and the scheduler. `make charts` runs this."""

import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import yaml

from genk8s.submission import manifests
from genk8s.submission.component import train
from genk8s.submission.scheduler import Genk8sScheduler
from genk8s_trainers import __version__, secrets
from genk8s_trainers.config.settings import settings_of
from genk8s_trainers.family import family_names, find_family

CHARTS = Path(__file__).parent
_TYPES = yaml.safe_load((CHARTS / "types.yaml").read_text())
_TYPE_OF_DEFAULT = {str: "string", bool: "boolean", int: "integer", float: "number", list: "array", dict: "object"}
_NOTICE = "# Written by `make charts`.\n"
_VALUES_HEADING = "## Values\n"


def generated_files() -> Iterator[tuple[Path, str]]:
    for chart in (CHARTS / "genk8s", CHARTS / "genk8s-job"):
        yield from _chart_files(chart)
    families = {name: find_family(name) for name in family_names()}
    known = {name: {"presets": each.presets, "keys": list(settings_of(each.schema))} for name, each in families.items()}
    yield CHARTS / "genk8s-job/families.yaml", _NOTICE + yaml.safe_dump(known, default_flow_style=None, width=110)
    rules = secrets.RULES | {"shape": "|".join(f"(?:{shape})" for shape in secrets.SHAPES)}
    yield CHARTS / "genk8s-job/secret-rules.yaml", _NOTICE + yaml.safe_dump(rules, width=2**20)
    for kind in ("pytorchjob", "job", "trainjob"):
        yield CHARTS.parent / f"k8s/examples/{kind}.yaml", _example(kind)


def _chart_files(chart: Path) -> Iterator[tuple[Path, str]]:
    text = (chart / "values.yaml").read_text()
    rows: list[str] = []
    schema = _section(yaml.compose(text), yaml.safe_load(text), text.splitlines(), "", rows)
    # Helm adds this key when the chart is another's dependency.
    schema["properties"]["global"] = {"type": "object"}
    header = {"$schema": "http://json-schema.org/draft-07/schema#"}
    yield chart / "values.schema.json", json.dumps(header | schema, indent=2) + "\n"

    introduction = (chart / "README.md").read_text().partition(_VALUES_HEADING)[0]
    table = "\n| Value | Default | Meaning |\n|---|---|---|\n" + "".join(rows)
    yield chart / "README.md", introduction + _VALUES_HEADING + table

    description = yaml.safe_load((chart / "Chart.yaml").read_text())
    description |= {"version": __version__, "appVersion": __version__}
    yield chart / "Chart.yaml", yaml.safe_dump(description, sort_keys=False, width=120)


def _section(node: Any, values: dict[str, Any], lines: list[str], prefix: str, rows: list[str]) -> dict[str, Any]:
    """The closed schema of a mapping. Adds its values to the table's `rows`."""
    properties = {}
    for key, child in node.value:
        name, default = prefix + key.value, values[key.value]
        meaning, rules = _comment_above(lines, key.start_mark.line)
        if isinstance(default, dict) and default and not rules:
            rows += [f"| `{name}` | | {meaning} |\n"] if meaning else []
            properties[key.value] = _section(child, default, lines, f"{name}.", rows)
        elif not meaning:
            raise ValueError(f"The value {name} has no comment above it.")
        else:
            rows.append(f"| `{name}` | `{json.dumps(default)}` | {meaning} |\n")
            properties[key.value] = {"description": meaning, "type": _TYPE_OF_DEFAULT.get(type(default))} | rules
    return {"type": "object", "additionalProperties": False, "properties": properties}


def _comment_above(lines: list[str], line: int) -> tuple[str, dict[str, Any]]:
    """Read a value's description, and its `@schema` line: a name from types.yaml, or JSON Schema that may use one."""
    words: list[str] = []
    rules: dict[str, Any] = {}
    while line and (text := lines[line - 1].strip()).startswith("# "):
        line -= 1
        if text.startswith("# @schema "):
            given = yaml.safe_load(text.removeprefix("# @schema "))
            given = {"$ref": given} if isinstance(given, str) else given
            rules = (_TYPES[given.pop("$ref")] if "$ref" in given else {}) | given
        else:
            words.insert(0, text.removeprefix("# "))
    return " ".join(words), rules


def _example(kind: str) -> str:
    image, out = f"registry.example.com/team/genk8s-randar:{__version__}", "s3://my-bucket/runs/example"
    data = "data.path=s3://my-bucket/data/imagenet-llamagen-adm-256_codes"
    app = train(data, family="randar", nodes="2:4", gpus=8, name="example", image=image, out=out)
    # The examples must not depend on the defaults of whichever cluster this machine can reach.
    with mock.patch.dict(os.environ, {"KUBECONFIG": os.devnull}, clear=True):
        submission = Genk8sScheduler("example").submit_dryrun(app, {"kind": kind, "secrets": ["s3-keys"]}).request
    command = (
        f"# genk8s submit randar --nodes 2:4 --gpus 8 --kind {kind} --name example --secret s3-keys --dry-run \\\n"
        f"#   --image {image} --out {out} \\\n#   {data}\n"
        "# Replace change-me with a new id each time the job is created: its outcome is stored under that.\n"
    )
    objects = json.loads(json.dumps(submission.objects).replace(submission.job.job_id, "change-me"))
    return _NOTICE + command + manifests.to_yaml(objects)


if __name__ == "__main__":
    for path, content in generated_files():
        path.parent.mkdir(exist_ok=True)
        path.write_text(content)
