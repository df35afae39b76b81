"""Every check of `genk8s check` can fail, and says why."""

import json
from pathlib import Path

from genk8s_trainers.conformance.trials import Trials
from genk8s_trainers.family import find_family
from tests.support.programs import invoke

FILE = Path(__file__).with_name("faulty.py")


def findings_of(name):
    result = invoke("check", f"{FILE}:{name}", "--json")
    assert result.exit_code == 2
    return json.loads(result.stdout)


def test_each_broken_rule_fails_its_check():
    trains, *others, sharding = findings_of("Careless")
    assert sharding["result"] == "refused" and "forward pass changes last" in sharding["message"]
    assert [finding["result"] for finding in (trains, *others)] == ["ok"] + ["failed"] * 5
    starts = ["idle kept", "A resumed run", "`sample` yields no", "last differ", "One process"]
    assert [finding["message"][: len(start)] for finding, start in zip(others, starts, strict=True)] == starts
    assert "The model keeps state that no checkpoint holds, in passes." in others[1]["message"]


def test_augmentation_from_a_generator_of_its_own_is_blamed_on_the_data():
    failed = {finding["check"]: finding["message"] for finding in findings_of("OwnGenerator") if finding["message"]}
    assert list(failed) == ["a resume is identical", "the size does not matter", "it can be sharded"]
    assert all("The data set gives other samples" in message for message in list(failed.values())[:2])


def test_an_error_names_the_familys_own_line():
    first, *others = findings_of("Raising")
    line = FILE.read_text().splitlines().index('        return nn.Linear(2, "two")') + 1
    assert first["message"].startswith("TypeError") and f"{FILE}, line {line}" in first["message"]
    assert [finding["result"] for finding in others] == ["not run"] * 6


def test_a_crash_is_a_finding():
    assert "died of SIGKILL" in findings_of("Dying")[0]["message"]


def test_a_loss_that_is_not_finite_does_not_count_as_training(tmp_path):
    family = find_family(f"{FILE}:Diverging")
    ((check, message),) = Trials(family, family.resolve("demo", None, ["train.steps=8"]), tmp_path).alone()
    assert check == "it trains" and "not finite" in message
