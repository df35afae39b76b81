"""The manual's figures are those of the benchmarks' data file, and comparisons are made fairly."""

import os
import random
import sys
import time

import pytest

from benchmarks import _pages, _time_sharing
from benchmarks._results import NAMES, read_results
from benchmarks._turns import comparison, ratio, take_turns

HINT = "Run `python -m benchmarks --pages-only`."


def test_the_benchmarks_page_is_written_from_the_data_file():
    assert _pages.PAGE.read_text() == _pages.page(read_results()), HINT


def test_the_readmes_table_is_written_from_the_data_file():
    text = _pages.README.read_text()
    assert text == _pages.readme(text, read_results()), HINT


def test_each_benchmark_is_under_one_topic_and_no_result_is_left_over():
    assert sorted(name for names in _pages.TOPICS.values() for name in names) == NAMES
    assert set(read_results()) <= set(NAMES)


def test_the_readme_has_every_headline_of_the_benchmarks_that_were_measured():
    results, text = read_results(), _pages.README.read_text()
    assert [label for label, (name, _) in _pages.HEADLINES.items() if name in results and label not in text] == []


def test_a_new_result_reaches_both_pages_and_each_machine_is_named_once():
    row = comparison("Time lost to a SIGKILL, vs. torchrun", [2, 2], [16, 20])
    results = {name: {"machine": "an abacus", "rows": [["Time", "1 s"]]} for name in ("loader", "prepare")}
    results["recovery"] = {"machine": "a slide rule", "rows": [row]}
    page = _pages.page(results)
    readme = _pages.readme(f"before\n{_pages.START}stale\n{_pages.END}after\n", results)
    for text in (page, readme):
        assert "| 2 s | 18 s | 0.11x (0.10 to 0.12) |\n" in text
        assert text.count("a slide rule") == 1
    assert page.count("an abacus") == 1 and "an abacus" not in readme
    assert readme.startswith("before\n") and readme.endswith("after\n") and "stale" not in readme


@pytest.mark.parametrize(
    ("ours", "expected"),
    [
        ([0.9, 0.95, 1.02], "parity (0.90 to 1.02)"),
        ([1.01, 1.02, 1.02], "parity (1.01 to 1.02)"),
        ([0.99, 1.08, 1.1], "1.08x (0.99 to 1.10)"),
        ([1.07, 1.08, 1.1], "1.08x (1.07 to 1.10)"),
        ([0.5, 9, 0.6, 0.1, 0.7], "0.60x (0.50 to 0.70)"),
    ],
)
def test_a_difference_within_the_noise_is_parity(ours, expected):
    assert ratio(ours, [1] * len(ours)) == expected


def test_no_contender_has_a_fixed_place(monkeypatch):
    monkeypatch.setattr(random, "sample", random.Random(0).sample)
    places = iter([0, 1, 2] * 20)
    results = take_turns(dict.fromkeys("abc", lambda: next(places)), 20)
    assert {name: set(found) for name, found in results.items()} == {name: {0, 1, 2} for name in "abc"}


def test_a_program_runs_and_is_charged_only_in_its_own_turns(tmp_path, monkeypatch):
    monkeypatch.setattr(_time_sharing, "TURN_SECONDS", 0.05)
    script = "import time\nprint('ready')\nwhile True:\n print('tick')\n time.sleep(0.01)"
    program = _time_sharing.Program([sys.executable, "-uc", script], tmp_path / "log")
    try:
        _time_sharing.pause_at([program], "ready")
        os.waitpid(program.popen.pid, os.WUNTRACED)
        begun, printed = time.time(), program.output
        time.sleep(0.1)
        assert program.output == printed
        _time_sharing.take_turns_until([program], printed + "tick")
        assert 0.05 <= program.own_seconds(begun, time.time()) <= time.time() - begun - 0.1

        program.kill()
        with pytest.raises(AssertionError, match="ended without"):
            _time_sharing.take_turns_until([program], "never printed")
    finally:
        program.kill()
