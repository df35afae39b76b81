import base64
import hashlib
import json
import re
from html.parser import HTMLParser

import pytest
from hypothesis import given
from hypothesis import strategies as st

from genk8s.report.curves import Series
from genk8s.report.page import render
from genk8s_trainers.errors import UserError
from genk8s_trainers.runs import Run
from genk8s_trainers.runs.attempts import Attempt, Failure
from genk8s_trainers.runs.causes import Cause
from tests.support.programs import assert_refused, genk8s, invoke
from tests.support.training import train
from tests.support.written_runs import write_run, write_study

MARKUP = '"><script>alert(1)</script>{{ 7*7 }}'


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(text)
        data, self.script = re.findall(r"<script[^>]*>(.*?)</script>", text, re.DOTALL)
        self.data = json.loads(data)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data

    def all(self, wanted):
        return [attributes for tag, attributes in self.tags if tag == wanted]


def test_two_runs_share_their_charts_and_their_text_stays_text(tmp_path, bucket):
    first, second = tmp_path / "<b>one", f"{bucket}/two"
    train(first, "train.stop_at=10", f"track.wandb_project={MARKUP}")
    train(first, "preview.every_steps=2", f"track.wandb_project={MARKUP}")
    train(second, "optim.lr=0.02")
    run = Run(str(first))
    Attempt(run.store, 1).end(Cause.ERROR, Failure(MARKUP, 0, 3, MARKUP))
    run.write_preview(30, "<i>.txt", MARKUP.encode())
    run.write_preview(30, "grid.PNG", b"picture")
    run.write_preview(30, "active.svg", b"<svg onload='alert(1)'/>")

    genk8s("report", first, second, cwd=tmp_path)
    text = (tmp_path / "report.html").read_text()
    page = Page(text)
    assert not (page.all("b") or page.all("i") or page.all("link"))
    assert page.all("script") == [{"id": "data", "type": "application/json"}, {}]
    digest = base64.b64encode(hashlib.sha256(page.script.encode()).digest()).decode()
    assert page.all("meta")[-1]["content"].endswith(f"script-src 'sha256-{digest}'")
    assert page.text.count(MARKUP) >= 3
    assert [image["src"] for image in page.all("img")] == ["data:image/png;base64,cGljdHVyZQ=="]
    assert [curve["title"] for curve in page.data["curves"]] == ["loss", "error", "grad_norm", "lr", "step_seconds"]
    assert [len(line["points"]) for curve in page.data["curves"] for line in curve["lines"]] == [30] * 10
    differing = {setting["title"]: setting["values"] for setting in page.data["settings"]}
    assert list(differing) == ["optim.lr", "preview.every_steps", "track.wandb_project"]
    assert differing["track.wandb_project"][page.data["names"].index("<b>one")] == MARKUP
    assert re.findall(r"step (\d+)</figcaption>", text)[:6] == ["12", "14", "18", "22", "26", "30"]
    assert "0 to 10" in page.text
    assert "10 to 30" in page.text


def test_a_run_of_100000_steps_gives_a_small_page_that_keeps_its_spike(tmp_path):
    train(tmp_path, "train.steps=1")
    losses = {50_001: 40.0, 70_000: None}
    rows = (json.dumps({"step": step, "loss": losses.get(step, 1.0)}) for step in range(1, 100_001))
    (tmp_path / "attempts/000001/history/000001.jsonl").write_text("\n".join(rows))
    text = render([Run(str(tmp_path))])
    (line,) = Page(text).data["curves"][0]["lines"]
    assert len(text) < 50_000
    assert max(point[-1] for point in line["points"]) == 40
    assert line["gaps"] == [pytest.approx(70_000, abs=200)]


@given(
    st.lists(st.none() | st.floats(allow_nan=False, allow_infinity=False), min_size=1, max_size=40),
    st.integers(1, 1000),
)
def test_a_curve_has_few_points_and_keeps_its_extremes(values, every):
    series = Series(most_points=8)
    for number, value in enumerate(values):
        series.add(number * every, value)
    line = json.loads(json.dumps(series.to_json(), allow_nan=False))
    finite = [value for value in values if value is not None] or [0]
    shown = [value for point in line["points"] for value in point[1:] if value is not None] or [0]
    assert len(line["points"]) <= 8
    assert (min(shown), max(shown)) == pytest.approx((min(finite), max(finite)), rel=1e-4)
    assert bool(line["gaps"]) == (None in values)


def ranked(*arguments, out):
    invoke("report", *arguments, "--out", out / "report.html")
    return Page((out / "report.html").read_text())


def test_the_runs_below_a_prefix_are_ranked_and_one_that_is_damaged_is_a_row(tmp_path):
    scores = {"a/0": (1.0, 0.3, 20.0), "b/0": (2.0, 0.2, 30.0), "b/1": (0.5, None, 10.0)}
    for name, values in scores.items():
        write_run(tmp_path / name, [{"step": 10, **dict(zip(("loss", "eval/loss", "eval/psnr"), values, strict=True))}])
    Run(str(tmp_path / "a/0")).store.write_json(
        "evaluations/0000000010-0123abcd.json", {"step": 10, "scores": {"fid": 7.5}}
    )
    (write_run(tmp_path / "cut", []) / "run.json").write_text("{")
    orders = {
        "": "b/0 a/0 b/1",
        "--metric loss": "b/1 a/0 b/0",
        "--metric loss --maximize": "b/0 a/0 b/1",
        "--metric psnr": "b/0 a/0 b/1",
        "--metric eval/psnr --minimize": "b/1 a/0 b/0",
        "--metric fid": "a/0 b/0 b/1",
    }
    for options, order in orders.items():
        page = ranked(tmp_path, tmp_path / "b", *options.split(), out=tmp_path)
        assert page.data["names"] == [*order.split(), "cut"]
    assert page.data["values"][0] == 7.5
    assert "run.json is damaged" in page.text
    with pytest.raises(UserError, match="eval/psnr"):
        ranked(tmp_path, "--metric", "eval/pnsr", out=tmp_path)


def test_fifty_runs_give_a_small_page_with_its_parts_in_order(tmp_path):
    write_study(tmp_path, 50)
    for step in (10, 20):
        Run(str(tmp_path / "trials/001")).write_preview(step, "note.txt", f"drawn at {step}".encode())
    page = ranked(tmp_path, out=tmp_path)
    assert (tmp_path / "report.html").stat().st_size < 1_000_000
    parts = ("Ranked by the latest eval/loss", "Curves", "Each setting against", "drawn at 20", "Attempts", "Goodput")
    assert sorted(parts, key=page.text.index) == list(parts)
    assert "drawn at 10" not in page.text


def test_a_run_without_steps_has_a_page_and_a_mistake_has_none(tmp_path):
    Run(str(tmp_path / "new")).create("toy")
    assert "No step has been logged yet" in render([Run(str(tmp_path / "new"))])
    assert_refused(genk8s("report", tmp_path / "none", check=False, cwd=tmp_path), "no run")
    assert_refused(genk8s("report", tmp_path / "new", "--out", tmp_path / "new/run.json", check=False), ".html")
    assert not (tmp_path / "report.html").exists()
