"""Reading what `genk8s drill --json` prints."""

import json

from tests.support.programs import ROOT

BROKEN = ROOT / "tests/drill/broken"


def rows_of(output):
    return {row["check"]: row for row in json.loads(output)["checks"]}


def assert_passed(result, *skipped):
    assert result.returncode == 0, result.stdout + result.stderr
    rows = rows_of(result.stdout)
    assert json.loads(result.stdout)["passed"]
    assert {name: row["result"] for name, row in rows.items() if row["result"] != "ok"} == dict.fromkeys(
        skipped, "skipped"
    )
    timed = [row for row in rows.values() if row["recovery_seconds"] is not None]
    assert len(timed) == 5 - len({"shrink", "grow"} & set(skipped))
    assert all(row["recovery_seconds"] > 0 and "No step was lost" in row["message"] for row in timed)
    assert rows["suspend"]["stalled_seconds"] > 0
    return rows


def assert_failed(result, check, *words):
    """Only this check has failed, with these words. The clean-up has not."""
    assert result.returncode == 1 and result.stdout, result.stdout + result.stderr
    rows = rows_of(result.stdout)
    assert not json.loads(result.stdout)["passed"]
    assert [name for name, row in rows.items() if row["result"] == "failed"] == [check], result.stdout
    for word in words:
        assert word in rows[check]["message"]
    return rows
