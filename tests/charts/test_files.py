import json
import shutil
import subprocess
import sys
import zipfile

import pytest

from charts.generate import generated_files
from tests.support.programs import ROOT, program


def test_the_generated_files_are_current():
    stale = [str(path.relative_to(ROOT)) for path, content in generated_files() if path.read_text() != content]
    assert not stale, "Run `make charts`."


def open_objects(schema, path=""):
    if schema.get("type") == "object" and schema.get("additionalProperties", True) is True:
        yield path
    for name, child in [
        *schema.get("properties", {}).items(),
        *([("[]", schema["items"])] if "items" in schema else []),
    ]:
        yield from open_objects(child, f"{path}/{name}")


@pytest.mark.parametrize(
    ("chart", "passed_on"), [("genk8s", []), ("genk8s-job", ["/podPatch/metadata", "/podPatch/spec"])]
)
def test_the_schema_is_closed_at_every_level(chart, passed_on):
    schema = json.loads((ROOT / "charts" / chart / "values.schema.json").read_text())
    assert list(open_objects(schema)) == [*passed_on, "/global"]


@pytest.mark.parametrize(
    ("chart", "values"),
    [("genk8s", "s3.enabled=true,image.registry=r"), ("genk8s-job", "image=a,out=s3://b/r,nodes=2")],
)
def test_helm_lint_has_no_complaint(chart, values):
    command = [program("helm"), "lint", "--strict", ROOT / "charts" / chart, "--set", values]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr


def test_the_charts_work_from_a_wheel(tmp_path):
    subprocess.run([program("hatchling"), "build", "--target", "wheel", "--directory", tmp_path], cwd=ROOT, check=True)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall(tmp_path / "site")

    def genk8s(*arguments):
        command = [sys.executable, "-m", "genk8s", *arguments]
        return subprocess.run(command, cwd=tmp_path / "site", capture_output=True, text=True, check=True).stdout

    assert genk8s("chart").strip() == str(tmp_path / "site/genk8s/charts/genk8s")
    assert "genk8s-defaults" in subprocess.check_output(
        [shutil.which("helm"), "template", genk8s("chart").strip()], text=True
    )
    shown = genk8s(
        "submit", "randar", "--via", "helm", "--kind", "job", "--dry-run", "--image", "a", "--out", "s3://b/r"
    )
    assert "completionMode: Indexed" in shown
