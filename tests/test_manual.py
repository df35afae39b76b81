"""The manual's links lead somewhere, its reference is current, its commands are valid, and its first ones work."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from scripts.reference import FOLDER, generated_files
from tests.support.manual import Reader, commands_of
from tests.support.programs import ROOT

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
ALL_PAGES = [*PAGES, ROOT / "CONTRIBUTING.md", *sorted(FOLDER.glob("*.md")), *sorted(ROOT.glob("charts/*/README.md"))]
each_page = pytest.mark.parametrize("page", ALL_PAGES, ids=lambda page: str(page.relative_to(ROOT)))


def shell_blocks(page):
    return re.findall(r"```sh\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def faults_of(text, family=None):
    reader, faults = Reader(family), []
    for command in commands_of(text):
        try:
            reader.check(command)
        except Exception as error:
            faults.append((" ".join(command.words), f"{type(error).__name__}: {error}"))
    return faults


def test_every_page_is_in_the_readme():
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in PAGES[0].read_text()] == []


@each_page
def test_a_pages_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists() and (not anchor or anchor in anchors(target)), f"{path}#{anchor}"


def test_the_reference_is_current():
    written = {path: path.read_text() for path in [ROOT / "docs/reference.md", *FOLDER.glob("*.md")]}
    is_current = written == dict(generated_files())
    assert is_current, "Run `make docs`."


@each_page
def test_a_pages_commands_are_valid(page):
    assert faults_of(page.read_text(), page.stem) == []


@pytest.mark.parametrize(
    ("text", "named"),
    [
        ("Use `genk8s trian`.", "trian"),
        ("Use `genk8s status --wach`.", "--wach"),
        ("Use `genk8s run FAMILY train.stepz=N`.", "train.stepz"),
        ("```sh\ngenk8s export runs/a\n```", "MissingParameter"),
        ("```sh\ngenk8s run randr\n```", "randr"),
        ("```sh\ngenk8s run vq \\\n  --preset huge  # a comment\n```", "huge"),
        ("```console\n$ genk8s sample RUN --count many\n```", "BadParameter"),
        ("```sh\ngenk8s submit prepare vq s3://a/b model.ch=33\n```", "multiple of 32"),
        ("```sh\ngenk8s run vq --out a\ngenk8s sample a sample.top_k=5\n```", "sample.top_k"),
        ("```sh\ngenk8s import vq --out a model.dim=8 -- --seed 1\n```", "model.dim"),
    ],
    ids=range(10),
)
def test_a_mistake_in_a_command_is_found(text, named):
    ((_, fault),) = faults_of(text)
    assert named in fault


def test_getting_started_and_then_the_report(tmp_path):
    script = "".join([*shell_blocks("getting-started.md"), shell_blocks("monitoring.md")[0]])
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    subprocess.run(["bash", "-exc", script], cwd=tmp_path, env=os.environ | {"PATH": path}, check=True)
    assert (tmp_path / "samples/first/grid.png").exists()
    assert "Each setting against loss" in (tmp_path / "report.html").read_text()
