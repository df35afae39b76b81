import pytest

from genk8s_trainers.engine.score_names import UnknownScoreError, find_score
from genk8s_trainers.family import find_family
from tests.support.training import TOY


def find(name, family=TOY, preset="demo", *overrides):
    found = find_family(family)
    return find_score(found.load_task(), found.resolve(preset, None, overrides), name)


def test_a_scalar_of_training_comes_before_the_held_out_score_of_its_name():
    assert [find(name).name for name in ("error", "eval/error", "grad_norm")] == ["error", "eval/error", "grad_norm"]


def test_a_familys_own_score_is_found_without_its_prefix():
    assert find("w1", "jump", "tiny").name == "eval/w1"


def test_a_score_that_is_never_reported_is_refused_with_those_that_are():
    with pytest.raises(UnknownScoreError, match=r"Did you mean 'eval/error'.*eval/loss"):
        find("eval/eror")
    with pytest.raises(UnknownScoreError):
        find("eval/loss", TOY, "demo", "eval.held_out_count=0")
