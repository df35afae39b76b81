import json
import math
import re
from html.parser import HTMLParser

from hypothesis import given
from hypothesis import strategies as st

from genk8s.report import curves
from genk8s.report.page import render
from genk8s_trainers.runs import Run
from genk8s_trainers.runs.attempts import Attempt, Failure
from genk8s_trainers.runs.causes import Cause
from tests.support.programs import assert_refused, genk8s
from tests.support.training import train

MARKUP = '"><script>alert(1)</script>{{ 7*7 }}'


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(text)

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
    assert not (page.all("script") or page.all("b") or page.all("i") or page.all("link"))
    assert page.text.count(MARKUP) >= 3
    assert [image["src"] for image in page.all("img")] == ["data:image/png;base64,cGljdHVyZQ=="]
    assert [chart["aria-label"].split()[0] for chart in page.all("svg")] == [
        "loss",
        "error",
        "grad_norm",
        "lr",
        "step_seconds",
    ]
    assert len(page.all("polyline")) == 10
    differing = re.findall(r"<tr><th>([\w.]+)<td>", text.partition('id="differing"')[2].partition("</table>")[0])
    assert differing == ["optim.lr", "preview.every_steps", "track.wandb_project"]
    assert re.findall(r"step (\d+)</figcaption>", text)[:6] == ["12", "14", "18", "22", "26", "30"]
    assert "0 to 10" in page.text
    assert "10 to 30" in page.text


def test_a_run_of_100000_steps_gives_a_small_page_that_keeps_its_spike(tmp_path):
    train(tmp_path, "train.steps=1")
    losses = {50_001: 40.0, 70_000: None}
    rows = (json.dumps({"step": step, "loss": losses.get(step, 1.0)}) for step in range(1, 100_001))
    (tmp_path / "attempts/000001/history/000001.jsonl").write_text("\n".join(rows))
    text = render([Run(str(tmp_path))])
    page = Page(text)
    assert len(text) < 50_000
    assert f",{curves.TOP} " in page.all("polygon")[0]["points"]
    assert sum(path.get("class") == "gap" for path in page.all("path")) == 1


@given(st.lists(st.none() | st.floats(width=32, allow_nan=False, allow_infinity=False), min_size=1, max_size=20))
def test_any_values_stay_inside_the_frame(values):
    series = curves.Series()
    for step, value in enumerate(values):
        series.add(step, value)
    chart = curves.chart("loss", [series, curves.Series()])
    points = [tuple(map(float, point.split(","))) for line in chart.lines for point in line.band.split()]
    assert len(points) == 2 * sum(value is not None for value in values)
    assert all(curves.LEFT <= x <= curves.RIGHT and curves.TOP <= y <= curves.BOTTOM for x, y in points)
    assert 1 <= len(chart.y_ticks) <= 7
    assert all(math.isfinite(y) for y, _ in chart.y_ticks)


def test_a_run_without_steps_has_a_page_and_a_mistake_has_none(tmp_path):
    Run(str(tmp_path / "new")).create("toy")
    assert "No step has been logged yet" in render([Run(str(tmp_path / "new"))])
    assert_refused(genk8s("report", tmp_path / "none", check=False, cwd=tmp_path), "no run")
    assert_refused(genk8s("report", tmp_path / "new", "--out", tmp_path / "new/run.json", check=False), ".html")
    assert not (tmp_path / "report.html").exists()
