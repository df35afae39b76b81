"""The report's script, in Chromium."""

import pytest

from tests.support.browser import start_browser
from tests.support.programs import invoke
from tests.support.written_runs import write_run, write_study

pytestmark = pytest.mark.browser

MARKUP = '"><img src=x onerror=alert(1)><!--<script>{{ 7*7 }}'
FIRST, SECOND = "#curves figure:nth-child(1)", "#curves figure:nth-child(2)"


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    with start_browser(tmp_path_factory.mktemp("browser")) as started:
        yield started


def show(browser, folder):
    invoke("report", folder, "--out", folder / "report.html")
    browser.open(folder / "report.html")


@pytest.mark.parametrize("count", [1, 16, 50])
def test_pointing_smoothing_and_the_log_scale(browser, tmp_path, count):
    write_study(tmp_path, count)
    show(browser, tmp_path)
    assert len(browser.each(f"{FIRST} .line")) == count
    browser.point(f"{FIRST} svg", x=300, y=150)
    assert browser.each("#tip div") == ["Step 2,000"] or count == 1
    (name,), (value,) = browser.each("#tip .chosen .key"), browser.each("#tip .chosen td:last-child")
    assert browser.each("#ranking .lit label") == [name]
    if count > 1:
        assert float(value) == pytest.approx(
            float(browser.each("#ranking .lit .metric", "node.dataset.value")[0]), rel=1e-4
        )

    def lengths():
        return browser.each(f"{SECOND} .ticked .line", "node.getTotalLength()")

    rough = lengths()
    browser.point("#smoothing", x=45, click=True)
    assert all(after < before for before, after in zip(rough, lengths(), strict=True))
    labels = browser.each(f"{SECOND} text")
    browser.point(f"{SECOND} input", click=True)
    assert browser.each(f"{SECOND} text") != labels
    assert browser.errors() == []


def test_sorting_and_ticking(browser, tmp_path):
    write_study(tmp_path, 50)
    show(browser, tmp_path)
    for is_reversed in (False, True):
        browser.point("#ranking th:nth-child(5) button", click=True)
        cells = browser.each("#ranking td:nth-child(5)", "node.dataset.value")
        scores = [float(cell) for cell in cells if cell != "-"]
        assert (scores, cells[-1]) == (sorted(scores, reverse=is_reversed), "-")
    browser.point("#ranking tbody input", click=True)
    browser.point("#only-ticked", click=True)
    assert len(browser.each(f"{FIRST} .line")) == len(browser.each("#legend .key")) == 9
    assert browser.errors() == []


def test_users_text_stays_text_and_any_values_can_be_drawn(browser, tmp_path):
    extremes = [0, -1e300, 1e300, 5e-324, None, 1]
    for name in (MARKUP, "__proto__", "long " * 45):
        rows = [
            {"step": step, "loss": 1.0, f"</script>{MARKUP}": value, "none": None}
            for step, value in enumerate(extremes)
        ]
        write_run(tmp_path / name, rows, {"data.path": f"</script>{name}"})
    show(browser, tmp_path)
    assert MARKUP in browser.each("#legend .key")
    assert f"</script>{MARKUP}" in browser.each("figcaption strong")
    for number in range(1, 4):
        browser.point(f"#curves figure:nth-child({number}) input", click=True)
        browser.point(f"#curves figure:nth-child({number}) svg")
    browser.point("#scatters svg")
    assert browser.each("#tip div")[0].startswith("data.path = </script>")
    assert (browser.each("img"), browser.errors()) == ([], [])
    assert browser.each("html", "node.scrollWidth <= node.clientWidth") == [True]
